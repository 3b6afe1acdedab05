"""A program follows whatever its `forward` depends on, and leaves no side effect out."""

import dataclasses
import gc
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from native import is_native
from oracle import loop, members
from parallel_nets import Ensemble
from parallel_nets._math import kernel
from parallel_nets._paths.native import programs

GAIN = 2.0
CALLS = 0
LOG = []
config = types.ModuleType("config")
config.shift = 1.0


def helper(x, slope=0.5):
    return x * slope


def closure():
    value = 1.0

    def setter(new):
        nonlocal value
        value = new

    return (lambda x: x * value), setter


enclosed, set_enclosed = closure()


@dataclasses.dataclass
class Options:
    gains: list
    named: dict

    def total(self):
        return sum(self.gains) * self.named.get("last", 3) + self.gains[0]


class Model(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 5), nn.Linear(5, 2, bias=False)
        self.act, self.drop = nn.LeakyReLU(0.1), nn.Dropout(0.0)
        self.register_buffer("offset", torch.randn(2))
        self.rate, self.options = 1.0, Options([1.0, 2.0], {"last": 1.0})

    def forward(self, x):
        h = enclosed(helper(self.drop(self.act(self.a(x))))) * GAIN + config.shift
        h = self.b(F.silu(h) * self.factor * self.rate) + self.offset * self.options.total()
        return h if self.a.training else -h


def double(module, args, output):
    return 2 * output


HERE = sys.modules[__name__]
CHANGES = {
    "a global": lambda e, patch: patch.setattr(HERE, "GAIN", 3.0),
    "a module's entry": lambda e, patch: patch.setattr(config, "shift", 2.0),
    "a helper": lambda e, patch: patch.setattr(HERE, "helper", torch.tanh),
    "its code": lambda e, patch: patch.setattr(helper, "__code__", (lambda x, s: x + s).__code__),
    "its default": lambda e, patch: patch.setattr(helper, "__defaults__", (4.0,)),
    "a closure": lambda e, patch: set_enclosed(torch.rand(()).item() + 2),
    "a class attribute": lambda e, patch: patch.setattr(Model, "factor", 5.0),
    "forward": lambda e, patch: patch.setattr(Model, "forward", lambda m, x: m.b(m.a(x))),
    "torch's function": lambda e, patch: patch.setattr(F, "silu", torch.sin),
    "torch's layer": lambda e, patch: patch.setattr(nn.LeakyReLU, "forward", lambda m, x: x),
    "a setting": lambda e, patch: setattr(e, "rate", 7.0),
    "a field": lambda e, patch: setattr(e.options, "gains", [4.0]),
    "a list's order": lambda e, patch: e.options.gains.reverse(),
    "a list's length": lambda e, patch: e.options.gains.append(1.0),
    "a dict's value": lambda e, patch: e.options.named.update(last=2.0),
    "a dict's keys": lambda e, patch: e.options.named.clear(),
    "a method": lambda e, patch: patch.setattr(Options, "total", lambda _: 9),
    "a layer's setting": lambda e, patch: setattr(e.act, "negative_slope", 0.9),
    "a layer's mode": lambda e, patch: e.a.eval(),
    "a hook": lambda e, patch: e.a.register_forward_hook(double),
    "a weight's values": lambda e, patch: e.a.weight.data.mul_(2),
    "a weight's memory": lambda e, patch: setattr(e.a.weight, "data", torch.randn(3, 5, 4)),
    "a weight's strides": lambda e, patch: setattr(e.a.weight, "data", torch.randn(3, 4, 5).mT),
    "a weight": lambda e, patch: setattr(e.a, "weight", nn.Parameter(torch.randn(3, 5, 4))),
    "a new bias": lambda e, patch: setattr(e.b, "bias", nn.Parameter(torch.randn(3, 2))),
    "a buffer": lambda e, patch: setattr(e, "offset", torch.randn(3, 2)),
    "a member": lambda e, patch: e.set_member(1, Model()),
    "the members": lambda e, patch: e.select_([2, 0, 1, 1]),
    "a state": lambda e, patch: e.load_state_dict(made().state_dict(), assign=True),
}


def made():
    return Ensemble(Model() for _ in range(3))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_in_the_next_call(name, monkeypatch):
    ensemble, x = made(), torch.randn(8, 4)
    before = ensemble(x)
    assert is_native(ensemble)
    CHANGES[name](ensemble, monkeypatch)
    after = ensemble(x)
    assert after.shape != before.shape or not torch.allclose(after, before)
    torch.testing.assert_close(after, loop(members(ensemble), x))


def test_dropout_is_taken_only_while_it_does_nothing():
    ensemble, x = made(), torch.randn(80, 4)
    ensemble.drop.p = 0.5
    for _ in range(2):
        assert not torch.equal(ensemble.train()(x), ensemble(x))
        torch.testing.assert_close(ensemble.eval()(x), loop(members(ensemble), x))
        assert is_native(ensemble)


def test_other_dtypes_and_back():
    ensemble, x = made(), torch.randn(8, 4)
    expected = ensemble(x)
    with pytest.raises(RuntimeError, match="type"):
        ensemble.double()(x)
    torch.testing.assert_close(ensemble(x.double()).float(), expected)
    assert torch.equal(ensemble.float()(x), expected)
    with torch.autocast("cpu"):
        assert not torch.equal(ensemble(x).float(), expected)


def test_a_hook_on_every_module_is_called():
    ensemble, x, seen = made(), torch.randn(8, 4), []
    ensemble(x)
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        ensemble(x)
    assert nn.Linear in seen


def counting(m, x):
    global CALLS
    CALLS += 1
    return m.b(m.a(x))


@pytest.mark.parametrize("effect", [counting, lambda m, x: LOG.append(1) or m.b(m.a(x))])
def test_side_effects_happen_in_every_call(effect, monkeypatch):
    monkeypatch.setattr(Model, "forward", effect)
    ensemble, x, start = made(), torch.randn(8, 4), CALLS + len(LOG)
    for _ in range(3):
        ensemble(x)
    assert CALLS + len(LOG) == start + 3


def test_a_global_that_changes_in_every_call_is_not_traced_every_time(monkeypatch):
    ensemble, x, traces = made(), torch.randn(8, 4), []
    monkeypatch.setattr(programs, "Graph", lambda new=programs.Graph: traces.append(1) or new())
    models = members(ensemble)
    for step in range(100):
        monkeypatch.setattr(HERE, "GAIN", step / 50)
        torch.testing.assert_close(ensemble(x), loop(models, x))
    assert len(traces) < 40


def test_an_ensemble_is_freed_without_the_collector():
    ensemble = made()
    gc.disable()
    try:
        ensemble(torch.randn(8, 4)).sum().backward()
        assert is_native(ensemble)
        weight = weakref.ref(ensemble.a.weight)
        del ensemble
        assert weight() is None
    finally:
        gc.enable()


def test_a_missing_kernel_warns_once(monkeypatch):
    monkeypatch.setattr(kernel, "isa", -1)
    monkeypatch.setattr(kernel, "_unannounced", ["no module"])
    ensemble, x = made(), torch.randn(8, 4)
    with pytest.warns(RuntimeWarning, match=r"no native kernel \(no module\)"):
        ensemble(x)
    assert made()(x).shape == (8, 3, 2)
    torch.testing.assert_close(ensemble(x), loop(members(ensemble), x))


class Asking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)])

    def by_class(self, x, y):
        for layer in self.layers:
            x = layer(x).tanh() if layer.__class__.__name__ == "Linear" else layer(x)
        return x

    def by_identity(self, x, y):
        return self.layers[2](self.layers[0](x if x is y else x - y))


@pytest.mark.parametrize("method", ["by_class", "by_identity"])
def test_questions_about_classes_and_identity_get_true_answers(method):
    models, x = [Asking() for _ in range(3)], torch.randn(5, 4)
    ensemble = Ensemble(models)
    for y in (x, x.clone(), x):
        expected = loop([getattr(model, method) for model in models], x, y)
        torch.testing.assert_close(ensemble.call(method, x, y), expected)

"""Which members are accepted, and whose their attributes are."""

import collections
import copy
import dataclasses
import functools
import logging
import pickle
import queue
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import zoo
from fixtures.v1 import histories
from oracle import assert_matches, loop, members, randn, unbatched
from parallel_nets import Ensemble
from unusual import Slotted

Box = types.SimpleNamespace


def holding(value, body=lambda m, x: m.fc(x)):
    return zoo.Custom(body, fc=nn.Linear(5, 5).double(), held=value)


class Space:
    def __init__(self, n, seed):
        self.n, self.seed, self.random = n, seed, np.random.default_rng(seed)

    def __eq__(self, other):
        return self.n == other.n


@pytest.mark.parametrize(
    "make",
    [
        lambda k: Space(2, k),
        lambda k: {"spaces": [Space(2, k)]},
        lambda k: float("nan"),
        lambda k: np.array([np.nan]),
        lambda k: dict([("a", 1), ("b", 2)][:: 1 if k else -1]),
        lambda k: Slotted(1),
        lambda k: {1, 2},
        lambda k: queue.Queue(),
        lambda k: logging.getLogger("members"),
        lambda k: torch.Generator().manual_seed(k),
        lambda k: collections.deque([torch.randn(2)]),
        lambda k: torch.distributions.Normal(torch.zeros(2), 1.0),
    ],
)
def test_equal_settings_are_accepted_and_stay_batched(make):
    models = [holding(make(k)) for k in range(3)]
    ensemble = Ensemble(models)
    assert_matches(ensemble, models, randn(4, 5))
    assert not unbatched(ensemble)


@pytest.mark.parametrize(("field", "batched"), [("n", True), ("seed", False)])
def test_a_field_that_equality_leaves_out_is_each_members_own(field, batched):
    def body(m, x):
        try:
            return m.fc(x) * getattr(m.held, field)
        except RuntimeError:
            return x

    models = [holding(Space(2, k), body) for k in range(3)]
    ensemble = Ensemble(models)
    assert_matches(ensemble, models, randn(4, 5))
    assert bool(unbatched(ensemble)) != batched
    assert [member.held.seed for member in members(ensemble)] == [0, 1, 2]


def test_set_member_keeps_a_field_that_equality_leaves_out():
    body = lambda m, x: m.fc(x) * m.held.seed  # noqa: E731
    models = [holding(Space(2, 1), body) for _ in range(3)]
    ensemble = Ensemble(models)
    assert_matches(ensemble, models, randn(4, 5))
    models[1] = holding(Space(2, 5), body)
    assert_matches(ensemble.set_member(1, models[1]), models, randn(4, 5))


@dataclasses.dataclass
class Options:
    rate: float


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda k: Box(inner=Box(path=f"run{k}")),
            r"held\.inner\.path: 'run0' in member 0, 'run1'",
        ),
        (lambda k: {"a": [1, Options(k)]}, r"held\['a'\]\[1\]\.rate: 0 in member 0, 1 in"),
        (lambda k: Slotted(zoo.Pair(0, k)), r"held\.value\.spread: 0 in"),
        (lambda k: Space(k, 0), r"held\.n: 0 in"),
        (lambda k: [0] * (k + 1), r"held\[1\]: missing in member 0, 0 in"),
        (lambda k: [torch.zeros(k)], r"held\[0\]: shape \[0\].* shape \[1\]"),
        (lambda k: lambda x: x * k, r"held\.<closure>\.k: 0 in"),
    ],
)
def test_a_refusal_names_the_innermost_field(make, message):
    with pytest.raises(ValueError, match=message):
        Ensemble([holding(make(k)) for k in range(2)])


def writes(m, x):
    m.held.append(x.detach().sum(0))
    return m.fc(x)


def reads(m, x):
    return m.fc(x) + sum(m.held)


def assert_follows(make):
    torch.manual_seed(0)
    ensemble = Ensemble(make())
    torch.manual_seed(0)
    models, x = make(), randn(4, 5)
    torch.testing.assert_close(ensemble.subset([1])(x), loop(models[1:2], x))
    for _ in range(2):
        assert_matches(ensemble, models, randn(4, 5))
    return ensemble, models


def test_layers_of_one_member_go_on_sharing_an_object():
    def member(past):
        return nn.Sequential(holding(past, reads), holding(past, writes), holding(past, reads))

    ensemble, _ = assert_follows(lambda: [member([]) for _ in range(3)])
    copied = ensemble.select_([0, 0]).member(1)
    assert copied[0].held is copied[1].held


def test_an_object_that_all_members_were_given_stays_common():
    def make():
        past = []
        return [nn.Sequential(holding(past, writes), holding(past, reads)) for _ in range(3)]

    assert_follows(make)


def test_one_module_given_three_times_makes_three_members():
    model = nn.Sequential(holding([], lambda m, x: reads(m, writes(m, x))))
    ensemble, models = Ensemble([model] * 3), [copy.deepcopy(model) for _ in range(3)]
    for _ in range(2):
        assert_matches(ensemble, models, randn(4, 5))
    assert not model[0].held


def test_a_queue_that_the_members_were_given_is_the_callers_own():
    results = queue.Queue()
    body = lambda m, x: m.held.put(x.sum().item()) or x  # noqa: E731
    Ensemble(holding(results, body) for _ in range(3))(torch.ones(2))
    assert [results.get_nowait() for _ in range(3)] == [2.0] * 3


def test_a_weak_reference_leads_to_the_members_own_layer_and_not_the_original():
    def member():
        model = holding(None, lambda m, x: m.held[0]()(x))
        model.held = (weakref.ref(model.fc),)
        return model

    ensemble, models = assert_follows(lambda: [member() for _ in range(3)])
    copied = ensemble.member(1)
    assert copied.held[0]() is copied.fc
    assert copy.deepcopy(models[0].held)[0]() is models[0].fc  # as ever, for everyone else


def test_a_reference_that_forward_makes_follows_the_weights():
    def body(m, x):
        if m.held is None:
            m.held = Box(layer=m.fc, weak=weakref.ref(m))
        return m.held.weak().fc(m.held.layer(x))

    assert_follows(lambda: [holding(None, body) for _ in range(3)])


def test_a_call_that_fails_leaves_no_members_state_to_the_others():
    models = [holding({"calls": torch.zeros(())}, counting) for _ in range(3)]
    ensemble = Ensemble(models)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ensemble(randn(4, 6))
    assert_matches(ensemble, models, randn(4, 5))


def counting(m, x):
    m.held["calls"] += 1
    return m.fc(x) * m.held["calls"]


def test_state_that_is_first_edited_in_inference_mode_stays_usable():
    models = [holding({"calls": torch.zeros(())}, counting) for _ in range(3)]
    ensemble, x = Ensemble(models), randn(4, 5)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert_matches(ensemble, models, x)


def test_tracing_does_not_count_as_a_call():
    models = [holding({"calls": torch.zeros(())}, counting) for _ in range(3)]
    ensemble, x = Ensemble(models), randn(4, 5).detach()
    with pytest.raises(RuntimeError, match="forward edits held"):
        torch.export.export(ensemble, (x,))
    torch.compiler.reset()
    call = torch.compile(ensemble, backend="aot_eager")
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(call(x), loop(models, x))


def test_a_nested_setting_can_be_edited_through_the_ensemble():
    def body(m, x):
        return x * m.held.gain if x.sum() > 0 else x

    ensemble = Ensemble(holding(Box(gain=1), body) for _ in range(2))
    for gain in (2, 3):
        ensemble.held.gain = gain
        assert ensemble(torch.ones(1)).tolist() == [[gain] * 2]


class Smooths:
    def __init__(self):
        self.last = 0

    def __call__(self, module, args, output):
        output, self.last = output + self.last, output.detach()
        return output


def remembering():
    past = []
    return lambda module, args, output: past.append(output.detach()) or output + sum(past)


@pytest.mark.parametrize("hook", [Smooths, remembering])
def test_a_hooks_state_is_each_members_own(hook):
    def member():
        model = zoo.mlp().double()
        model[0].register_forward_hook(hook())
        return model

    ensemble, _ = assert_follows(lambda: [member() for _ in range(3)])
    if hook is Smooths:
        assert_matches(ensemble.set_member(0, ensemble.member(0)), members(ensemble), randn(4, 5))


class Switches(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.log = Box(switches=0, scales=[])

    def train(self, mode=True):
        self.log.switches += 1
        self.log.scales.append(self.bias.sum().item())
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.log.switches + sum(self.log.scales)


def test_what_train_edits_is_each_members_own():
    models = [Switches().double() for _ in range(3)]
    ensemble = Ensemble(models)
    for mode in (False, True):
        assert_matches(ensemble.train(mode), [m.train(mode) for m in models], randn(4, 5))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_members_of_a_stored_pickle_each_have_their_own_list(version):
    ensemble = pickle.loads((histories.PATH.parents[1] / version / "histories.pickle").read_bytes())
    assert ensemble(torch.ones(1)).tolist() == [[1, 2, 1]]
    assert ensemble(torch.ones(1)).tolist() == [[2, 3, 2]]


class Config:
    width = 4

    @functools.cached_property
    def scale(self):
        return self.width**-0.5


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.config, self.factors = Config(), collections.defaultdict(float)

    def forward(self, x, key="a"):
        return super().forward(x) * self.config.scale + self.factors[key]


def test_a_cache_that_all_members_fill_alike_stays_a_setting():
    models, x = [Caching().double() for _ in range(3)], randn(5, 4)
    ensemble = Ensemble(models)
    assert_matches(ensemble, models, x)
    assert ensemble.config.scale == 0.5
    for model in (ensemble, *models):
        model.factors["a"] = 3.0
    assert_matches(ensemble, models, x)
    ensemble(x, "b")
    with pytest.raises(AttributeError, match=r"its own 'factors'; read it through member\(i\)"):
        _ = ensemble.factors
    assert ensemble.member(2).factors == {"a": 3, "b": 0}

"""`torch.export` and `torch.jit.trace` give programs that equal the loop, at any batch size."""

import collections
import dataclasses
import functools
import io
import types

import pytest
import torch
from torch import nn
from torch.jit import _trace

import zoo
from oracle import assert_same_state, loop, randn, tensors
from parallel_nets import EncodingNetwork, Ensemble, ParallelEncodingNetwork, PerMember, TensorSpec
from test_zoo import build, inputs

NAMES = ["mlp", "mlp_on_sequences", "cnn", "resnet", "batch_norm", "linked", "embedding", "sdpa"]
# The second is about torch's own checks of sizes, and importing torch.jit sets the same filter.
deprecated = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*(deprecated|not supported)",
    "ignore:Converting a tensor::torch.nn.functional",
)


def plain(shapes, batch):
    return tuple(x.detach() for x in inputs(shapes, batch, 3, False))


def export(module, args, strict=False):
    batch = torch.export.Dim("batch", min=2)
    shapes = torch.export.ShapesCollection()
    for x in args:
        shapes[x] = {0: batch}
    return torch.export.export(module, args, dynamic_shapes=shapes, strict=strict)


def trace(module, args):
    return _trace.trace(module, args)


recorders = pytest.mark.parametrize(
    "record",
    [lambda *a: export(*a).module(), lambda *a: export(*a, strict=True).module(), trace],
    ids=["export", "strict", "trace"],
)
strictness = pytest.mark.parametrize("strict", [False, True])


@deprecated
@recorders
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_recorded_program_serves_any_batch(name, record):
    factory, shapes = zoo.BATCHED[name]
    ensemble, models = build(lambda: factory().eval(), 3)
    program = record(ensemble, plain(shapes, 4))
    for batch in (3, 50):
        args = plain(shapes, batch)
        expected = loop(models, *args)
        torch.testing.assert_close(program(*args), expected)
        torch.testing.assert_close(ensemble(*args), expected)


@strictness
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch 2.11's export.load
def test_an_exported_program_updates_buffers_and_can_be_saved(strict):
    ensemble, models = build(zoo.BATCHED["batch_norm"][0], 3)
    saved, x = io.BytesIO(), randn(6, 5).detach()
    torch.export.save(export(ensemble, (x,), strict), saved)
    assert_same_state(ensemble, models)
    saved.seek(0)
    program = torch.export.load(saved).module()
    torch.testing.assert_close(program(x), loop(models, x))
    state = program.state_dict()
    expected = torch.stack([model[1].running_mean for model in models])
    torch.testing.assert_close(state["1.running_mean"], expected)


@strictness
def test_export_of_a_forward_that_sets_an_attribute_leaves_the_ensemble_usable(strict):
    ensemble, models = build(lambda: zoo.LOOPED["spectral_norm"][0]().eval(), 3)
    x = randn(6, 5).detach()
    torch.testing.assert_close(export(ensemble, (x,), strict).module()(x), loop(models, x))
    torch.testing.assert_close(ensemble(x), loop(models, x))


@deprecated
@recorders
def test_subsets_and_inputs_for_each_member_inside_a_recorded_model(record):
    ensemble, models = build(zoo.Critic, 3)

    def body(self, obs, action):
        return self.all.subset([2, 0])(obs, PerMember(action))["q"]

    program = record(
        zoo.Custom(body, all=ensemble), (randn(4, 5).detach(), randn(4, 2, 2).detach())
    )
    obs, action = randn(7, 5), randn(7, 2, 2)
    expected = loop(models[::-2], obs, PerMember(action))["q"]
    torch.testing.assert_close(program(obs, action), expected)


@strictness
def test_a_parallel_network_exports(strict):
    network = EncodingNetwork(TensorSpec((5,)), fc_layer_params=(4,)).make_parallel(3)
    program, x = export(network, (torch.randn(4, 5),), strict).module(), torch.randn(30, 5)
    torch.testing.assert_close(tensors(program(x)), tensors(network(x)))


@deprecated
def test_a_traced_program_can_be_saved_and_trained():
    ensemble, models = build(zoo.BATCHED["batch_norm"][0], 3)
    x = randn(6, 5).detach()
    program = _trace.trace(ensemble, (x,), check_trace=False)
    assert program.save_to_buffer()
    loop(models, x)
    program(x).square().sum().backward()
    loop(models, x).square().sum().backward()
    assert_same_state(ensemble, models)
    expected = torch.stack([model[0].weight.grad for model in models])
    torch.testing.assert_close(ensemble.get_parameter("0.weight").grad, expected)


Pair = collections.namedtuple("Pair", "first second")


@strictness
def test_export_keeps_nests_constants_and_each_members_tensors(strict):
    def body(m, nest, gain, nothing):
        y = m.a(nest["x"][0]) * gain + m.own + m.held["offset"]
        return {"pair": Pair(y, nothing), "rest": [y.sum(-1), 3]}

    def factory():
        own, offset = torch.randn(2, 5, dtype=torch.float64)
        return zoo.Custom(body, a=nn.Linear(5, 5), own=own.clone(), held={"offset": offset.clone()})

    ensemble, models = build(factory, 3)
    args = ({"x": [randn(4, 5).detach()]}, 2.0, None)
    program = torch.export.export(ensemble, args, strict=strict)
    actual, expected = program.module()(*args), loop(models, *args)
    assert type(actual["pair"]) is Pair
    torch.testing.assert_close(actual, expected)


@dataclasses.dataclass
class Record:
    value: torch.Tensor


@strictness
def test_export_of_two_ensembles_that_return_different_classes(strict):
    first, firsts = build(zoo.around(lambda m, x: Pair(m.a(x), 1)), 3)
    second, seconds = build(zoo.around(lambda m, x, rows: Record(m.a(x).view(rows, -1))), 3)

    def body(self, x):
        return self.second(PerMember(self.first(x).first), x.shape[0]).value

    model = zoo.Custom(body, first=first, second=second)
    program, x = export(model, (randn(4, 5).detach(),), strict).module(), randn(7, 5)
    expected = [b(a(x).first, 7).value for a, b in zip(firsts, seconds, strict=True)]
    torch.testing.assert_close(program(x), torch.stack(expected, 1))


@strictness
def test_export_with_a_preprocessor_that_all_members_share(strict):
    spec = TensorSpec((5,))
    shared = EncodingNetwork(spec, fc_layer_params=(5,)).singleton()
    network = ParallelEncodingNetwork(spec, 3, input_preprocessors=shared, fc_layer_params=(4,))
    program, x = export(network, (torch.randn(4, 5),), strict).module(), torch.randn(30, 5)
    torch.testing.assert_close(tensors(program(x)), tensors(network(x)))


class Table:
    @functools.cached_property
    def steps(self):
        return torch.arange(5.0)


class Caching(nn.Module):
    def __init__(self, common):
        super().__init__()
        self.fc, self.table, self.common = nn.Linear(5, 5), Table(), common
        self.gains = collections.defaultdict(lambda: 2.0)
        self.state = types.SimpleNamespace(shift=None)

    @functools.cached_property
    def doubled(self):
        return self.fc.bias.detach() * 2

    def forward(self, x):
        if self.state.shift is None:
            self.state.shift = self.fc.bias.detach().sin()
        first = self.common.setdefault("bias", self.fc.bias.detach().cos())
        y = self.fc(x) * self.gains["a"] + self.table.steps
        return y + self.doubled + self.state.shift + first


@strictness
@pytest.mark.parametrize("filled", [False, True])
def test_export_of_a_forward_that_fills_caches(filled, strict):
    common = {}
    models = [Caching(common) for _ in range(3)]
    ensemble, x = Ensemble(models), torch.randn(4, 5)
    if filled:
        ensemble(x)
    program, x = export(ensemble, (x,), strict).module(), torch.randn(7, 5)
    torch.testing.assert_close(program(x), loop(models, x))
    torch.testing.assert_close(ensemble(x), loop(models, x))


@strictness
@pytest.mark.parametrize(
    "edit", [lambda held: held["seen"].append(1), lambda held: held.update(calls=held["calls"] + 1)]
)
def test_export_refuses_a_forward_that_keeps_a_history(edit, strict):
    def body(m, x):
        edit(m.held)
        return m.a(x)

    factory = lambda: zoo.Custom(body, a=nn.Linear(5, 5), held={"seen": [], "calls": 0})  # noqa: E731
    ensemble, _ = build(factory, 3)
    with pytest.raises(RuntimeError, match="forward edits held"):
        export(ensemble, (randn(4, 5).detach(),), strict)
    assert ensemble.held == {"seen": [], "calls": 0}

"""An ensemble whose members run on lstm-ops: one kernel call for all, with a loop's results."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import lstm_ops
from lstm_ops._backends import native
from parallel_nets import Ensemble, PerMember, optim

N, T, B = 3, 5, 4
CORES = {
    "LSTM": lambda: lstm_ops.LSTM(3, 6),
    "GRU": lambda: lstm_ops.GRU(3, 6),
    "RNN": lambda: lstm_ops.RNN(3, 6, nonlinearity="relu", bias=False),
    "LSTM with options": lambda: lstm_ops.LSTM(3, 9, proj_size=6, peephole=True, layer_norm=True),
    **{
        f"accelerated {kind.__name__}": lambda kind=kind: lstm_ops.accelerate(kind(3, 6))
        for kind in (nn.LSTM, nn.GRU, nn.RNN)
    },
}
each_core = pytest.mark.parametrize("core", CORES.values(), ids=CORES)


class Model(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.core, self.head = core(), nn.Linear(6, 2)

    def forward(self, x, state=None, **options):
        y, state = self.core(x, state, **options)
        return self.head(y), state


@pytest.fixture
def kernel_calls(monkeypatch):
    """Each call of the native kernel, with the number of members that it served."""
    calls = []
    for name in ("forward", "backward"):

        def spy(*args, name=name, entry=getattr(native._kernel, name)):  # noqa: B008
            calls.append((name, args[-2]))
            entry(*args)

        monkeypatch.setattr(native._kernel, name, spy)
    torch.manual_seed(0)
    return calls


def build(core, model=Model):
    models = [model(core) for _ in range(N)]
    return Ensemble(models), models


def stacked(results):
    if isinstance(results[0], tuple):
        return tuple(map(stacked, zip(*results, strict=True)))
    return torch.stack(results, 1)


def loss(results):
    return sum(map(loss, results)) if isinstance(results, tuple) else results.sin().sum()


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def assert_same_grads(ensemble, models):
    for name, ours in ensemble.named_parameters():
        close(ours.grad, torch.stack([model.get_parameter(name).grad for model in models]))


def assert_batched(ensemble):
    assert {row.reason for row in ensemble.plan()} == {"its forward runs once for all members"}


@each_core
@pytest.mark.parametrize("per_member", [False, True])
def test_each_pass_is_one_kernel_call(kernel_calls, core, per_member):
    ensemble, models = build(core)
    x = torch.randn(T, *[N] * per_member, B, 3, requires_grad=True)
    actual = ensemble(PerMember(x) if per_member else x)
    loss(actual).backward()
    assert kernel_calls == [("forward", N), ("backward", N)]
    assert_batched(ensemble)
    d_x, x.grad = x.grad, None
    expected = stacked([m(x[:, i] if per_member else x) for i, m in enumerate(models)])
    loss(expected).backward()
    close((actual, d_x), (expected, x.grad))
    assert_same_grads(ensemble, models)


@pytest.mark.parametrize(
    "core",
    [*CORES.values(), lambda: lstm_ops.freeze(nn.LSTM(3, 6), dtype=torch.int8)],
    ids=[*CORES, "frozen"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_single_steps_with_a_carried_state(kernel_calls, core, mode):
    (ensemble, models), xs, state, ys = build(core), torch.randn(T, 1, 3), None, []
    with mode():
        for x in xs.split(1):
            y, state = ensemble(x, state if state is None else PerMember(state))
            ys.append(y)
        assert kernel_calls == [("forward", N)] * T
        close((torch.cat(ys), state), stacked([model(xs) for model in models]))


def test_a_stack_makes_a_call_for_each_layer_and_direction(kernel_calls):
    ensemble, models = build(lambda: lstm_ops.LSTM(3, 3, 2, batch_first=True, bidirectional=True))
    x, options = torch.randn(B, T, 3), {"lengths": [5, 0, 2, 3], "reset": torch.rand(B, T) < 0.3}
    actual = ensemble(x, **options)
    assert kernel_calls == [("forward", N)] * 4
    expected = stacked([model(x, **options) for model in models])
    close(actual, expected)
    (loss(actual) + loss(expected)).backward()
    assert_same_grads(ensemble, models)


@pytest.mark.parametrize("length", [-1, T + 1])
@pytest.mark.slow
def test_a_length_out_of_range_is_refused(length):
    ensemble, _ = build(CORES["LSTM"])
    with pytest.raises(ValueError, match="lengths must be within"):
        ensemble(torch.randn(T, B, 3), lengths=[1, 2, 3, length])


class Packing(Model):
    def forward(self, x):
        packed = pack_padded_sequence(x, [2, 5, 1, 3], enforce_sorted=False)
        return self.head(pad_packed_sequence(self.core(packed)[0])[0])


@each_core
def test_packed_sequences(core):
    (ensemble, models), x = build(core, Packing), torch.randn(T, B, 3)
    actual, expected = ensemble(x), stacked([model(x) for model in models])
    close(actual, expected)
    (loss(actual) + loss(expected)).backward()
    assert_same_grads(ensemble, models)


@each_core
@pytest.mark.slow
def test_a_gradient_penalty(core):
    (ensemble, models), x = build(core), torch.randn(T, B, 3, requires_grad=True)
    for results in (ensemble(x), stacked([model(x) for model in models])):
        (slope,) = torch.autograd.grad(loss(results), x, create_graph=True)
        slope.square().mean().backward()
    assert_same_grads(ensemble, models)


def test_members_draw_their_own_masks(kernel_calls):
    model = Model(lambda: lstm_ops.LSTM(3, 6, recurrent_dropout=0.5, zoneout=0.3))
    y, _ = Ensemble([model] * N)(torch.randn(T, B, 3))
    assert kernel_calls == [("forward", N)]
    assert not torch.allclose(y[:, 0], y[:, 1])


def test_a_subset_trains_as_its_members_would(kernel_calls):
    (ensemble, models), x = build(CORES["accelerated LSTM"]), torch.randn(T, B, 3)
    optimizer = optim.SGD(ensemble, 0.1)
    loss(ensemble.subset([2, 0])(x)).backward()
    optimizer.step()
    assert kernel_calls == [("forward", 2), ("backward", 2)]
    for i, model in enumerate(models):
        stock = lstm_ops.accelerate(copy.deepcopy(model), enabled=False)
        loss(stock(x)).backward()
        torch.optim.SGD(stock.parameters(), 0.0 if i == 1 else 0.1).step()
        close(ensemble.member(i).state_dict(), stock.state_dict())

import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_sequence

import lstm_ops
from lstm_ops._modules import takeover
from spec_core.comparing import timing


@pytest.fixture(autouse=True)
def _one_call_a_turn(monkeypatch):
    monkeypatch.setattr(timing, "_RACE_S", 0)
    monkeypatch.setattr(timing, "_TURN_S", 1e-6)


class Tagger(nn.Module):
    def __init__(self, kind=nn.GRU):
        super().__init__()
        self.rnn = kind(8, 16, num_layers=2, dropout=0.5)
        self.head = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))

    def forward(self, x, *, scale=1):
        return {"logits": self.head(self.rnn(x.mul_(scale))[0][-1])}


@pytest.mark.parametrize("is_accelerated", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_model_is_equal_and_nothing_of_the_users_changes(kind, is_accelerated, kernel_calls):
    model, x = lstm_ops.accelerate(Tagger(kind), enabled=is_accelerated), torch.randn(20, 6, 8)
    before, layer = copy.deepcopy((model.state_dict(), x, torch.get_rng_state())), type(model.rnn)
    with torch.no_grad():
        found = lstm_ops.compare(model, x, scale=-1)
    assert found.equal, found
    assert list(found.speedups) == ["forward", "training"]
    assert set(kernel_calls) == {"forward", "backward"}
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before)
    assert (type(model.rnn), model.rnn.dropout, model.rnn.weight_hh_l0.grad) == (layer, 0.5, None)


def test_a_pruned_layer_and_packed_input():
    layer = prune.random_unstructured(nn.LSTM(8, 16), "weight_hh_l0", 0.5)
    assert lstm_ops.compare(layer, pack_sequence([torch.randn(n, 8) for n in (20, 9)])).equal


def test_a_frozen_model_has_only_a_forward_pass():
    found = lstm_ops.compare(nn.GRU(8, 16).requires_grad_(False), torch.randn(20, 6, 8))
    assert (found.equal, list(found.speedups)) == (True, ["forward"])


@pytest.mark.parametrize(
    ("spoil", "where"),
    [
        (lambda y: y * 2, r"output['logits']"),
        (lambda y: y * 2 - y.detach(), "gradient['rnn."),
    ],
)
def test_a_wrong_kernel_would_be_seen(spoil, where, monkeypatch):
    take = takeover.layer
    monkeypatch.setattr(takeover, "layer", lambda *given: (spoil(take(*given)[0]), None))
    found = lstm_ops.compare(Tagger().eval(), torch.randn(20, 6, 8))
    assert not found.equal
    assert "DIFFERENT" in str(found)
    assert where in str(found)


def test_refusals():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        lstm_ops.compare([])
    with pytest.raises(ValueError, match=r"one of torch's nn\.LSTM.*got lstm_ops's LSTM with none"):
        lstm_ops.compare(lstm_ops.LSTM(2, 2), torch.randn(1, 1, 2))


class Scaled(Tagger):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return super().forward(x * self.factor())


def test_draws_from_python_and_numpy_are_seeded_and_put_back():
    before = random.getstate(), np.random.get_state()[1].tolist()
    model = Scaled(lambda: random.random() + np.random.rand())
    assert lstm_ops.compare(model, torch.randn(20, 6, 8)).equal
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_a_model_that_does_not_repeat_is_not_compared():
    factors = iter(range(1000))
    found = lstm_ops.compare(Scaled(lambda: next(factors)), torch.randn(20, 6, 8))
    assert not found.equal
    assert "training: not compared, since torch's own output does not repeat" in str(found)


def test_autocast_inside_the_model_widens_the_allowance():
    class Mixed(Tagger):
        def forward(self, x):
            y = self.rnn(x)[0].flatten(0, 1)
            with torch.autocast("cpu"):
                return self.head[2](y).float()

    torch.manual_seed(0)
    assert lstm_ops.compare(Mixed(), torch.randn(200, 60, 8)).equal


def test_a_model_that_cannot_be_copied_whole_is_refused_untouched():
    model = Scaled(lambda: model.head(torch.randn(4, 16)).sum())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"uses the original's 'head\.0\..*a closure"):
        lstm_ops.compare(model, torch.randn(20, 6, 8))
    torch.testing.assert_close(model.state_dict(), before)
    with pytest.raises(TypeError, match=r"model and its arguments must allow copy\.deepcopy.*lock"):
        lstm_ops.compare(Scaled(threading.Lock()), torch.randn(20, 6, 8))

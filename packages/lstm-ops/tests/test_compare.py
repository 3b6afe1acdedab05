import copy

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
    with pytest.raises(ValueError, match=r"one of torch's nn\.LSTM.*got a LSTM with none"):
        lstm_ops.compare(lstm_ops.LSTM(2, 2), torch.randn(1, 1, 2))

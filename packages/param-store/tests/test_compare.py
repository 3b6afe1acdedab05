import copy

import pytest
import torch
from torch import nn

import param_store as ps
from spec_core.comparing import timing


@pytest.fixture(autouse=True)
def _one_call_a_turn(monkeypatch):
    monkeypatch.setattr(timing, "_RACE_S", 0)
    monkeypatch.setattr(timing, "_TURN_S", 1e-6)


class Recommender(nn.Module):
    def __init__(self, mode="mean"):
        super().__init__()
        self.users = nn.Embedding(100, 8, padding_idx=0)
        self.items = nn.EmbeddingBag(200, 8, mode=mode)
        self.also_users, self.fixed = self.users, nn.Embedding(100, 8).requires_grad_(False)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(8, 1))

    def forward(self, users, *, items):
        own = self.users(users) + self.also_users(users.flip(0)) + self.fixed(users)
        return self.head(own * self.items(items))


def batch():
    return torch.arange(64) % 20, torch.randint(200, (64, 5))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_model_is_equal_and_nothing_of_the_users_changes(store, mode):
    model, (users, items) = Recommender(mode), batch()
    store.table("theirs", 4).pull([1])
    before, stats = copy.deepcopy((model.state_dict(), torch.get_rng_state())), store.stats()
    found = ps.compare(model, users, items=items, store=store)
    assert found.equal, found
    assert list(found.speedups) == ["forward", "training"]
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before)
    assert (store.stats(), model.users.sparse, model.users.weight.grad) == (stats, False, None)


@pytest.mark.parametrize(
    ("name", "peer"),
    [("SGD", "SGD"), ("RowWiseAdagrad", "Adagrad"), ("AdamW", "Adam"), ("FTRL", "Adagrad")],
)
def test_a_lone_layer_meets_torchs_nearest_optimizer(name, peer):
    found = ps.compare(nn.Embedding(20, 8), batch()[0], optimizer=getattr(ps.optim, name)())
    assert found.equal, found
    assert f" {peer} (" in str(found).splitlines()[1]


def test_a_frozen_layer_has_only_a_forward_pass():
    found = ps.compare(nn.Embedding.from_pretrained(torch.randn(20, 8)), batch()[0])
    assert (found.equal, list(found.speedups)) == (True, ["forward"])


@pytest.mark.parametrize(
    ("spoil", "where"),
    [(lambda y: y * 2, "at output"), (lambda y: y * 1.1 - y.detach() / 10, "the rows of model")],
)
def test_a_wrong_layer_would_be_seen(spoil, where, monkeypatch):
    forward = ps.Embedding.forward
    monkeypatch.setattr(ps.Embedding, "forward", lambda *given: spoil(forward(*given)))
    found = ps.compare(nn.Embedding(20, 8), batch()[0])
    assert not found.equal
    assert where in str(found)


def test_a_table_of_the_users_is_not_trained(local):
    table = local.table("live", 8, optimizer=ps.optim.SGD(lr=0.1))
    model = Recommender()
    model.fixed, before = ps.Embedding(table), table.pull(torch.arange(20))
    with pytest.raises(ValueError, match=r"model\.fixed is in a store already"):
        ps.compare(model, batch()[0], items=batch()[1])
    torch.testing.assert_close(table.pull(torch.arange(20)), before)


class Projecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8)

    def forward(self, ids):
        return self.words(ids) @ self.words.weight.T


def test_refusals_leave_no_table(local):
    tied = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    tied[1].weight = tied[0].weight
    normed = Recommender()
    normed.fixed.max_norm = 1
    for model, options, error, message in [
        ([], {}, TypeError, "model must be a torch.nn.Module, got list"),
        (nn.Linear(2, 2), {}, ValueError, "got a Linear with none"),
        (tied, {}, ValueError, "layer '0' shares its weight"),
        (normed, {"items": batch()[1]}, ValueError, "model.fixed: .*max_norm=1"),
        (tied[0], {"optimizer": torch.optim.SGD}, TypeError, "one of param_store.optim's"),
        (tied[0], {"store": "host:1"}, TypeError, "store must come from"),
        (nn.Embedding(2, 8), {}, IndexError, "out of range"),
        (Projecting(), {}, ValueError, "model.words.weight is read by the model"),
    ]:
        with pytest.raises(error, match=message):
            ps.compare(model, batch()[0], **{"store": local} | options)
        assert local.stats() == {}

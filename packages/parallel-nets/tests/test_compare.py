import copy
import random

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from parallel_nets import Ensemble, PerMember, _compare, compare
from spec_core.comparing import timing


@pytest.fixture(autouse=True)
def _one_call_a_turn(monkeypatch):
    monkeypatch.setattr(timing, "_RACE_S", 0)
    monkeypatch.setattr(timing, "_TURN_S", 1e-6)


class Agent(nn.Module):
    def __init__(self, name=""):
        super().__init__()
        self.name, self.body, self.unused = name, nn.Linear(4, 3), nn.Linear(1, 1)

    def forward(self, x):
        return Normal(self.body(x), 1.0), Categorical(logits=self.body(x))

    def score(self, x, own, *, scale):
        return {"score": scale * self.body(x + own["shift"]).sum()}

    def act(self, x):
        return self(x)[0].rsample()


def mlps(*middle):
    layers = nn.Linear(4, 8), *middle, nn.Linear(8, 2)
    models = [copy.deepcopy(nn.Sequential(*layers)) for _ in range(3)]
    for parameter in nn.ModuleList(models).parameters():
        nn.init.normal_(parameter)
    return models


def test_models_are_equal_and_nothing_of_the_users_changes():
    models, x = mlps(nn.BatchNorm1d(8), nn.Tanh()), torch.randn(16, 4)

    def state():
        return copy.deepcopy(([model.state_dict() for model in models], x, torch.get_rng_state()))

    before, found = state(), compare(iter(models), x)
    assert found.equal, found
    assert list(found.speedups) == ["forward", "training"]
    assert len(str(found).splitlines()) == 2
    torch.testing.assert_close(state(), before)
    assert models[0][0].weight.grad is None


def test_distributions_methods_ignored_attributes_and_own_inputs():
    agents, x = [Agent(name) for name in "abc"], torch.randn(5, 4)
    assert compare(agents, x, ignore=["name"]).equal
    own = PerMember({"shift": torch.randn(5, 3, 4)})
    assert compare(agents, x, own, scale=2, method="score", ignore=["name"]).equal


def test_dropout_is_compared_in_eval_and_a_sample_is_not_compared():
    found = compare(models := mlps(nn.Dropout()), torch.randn(16, 4))
    assert (found.equal, models[0].training) == (True, True)
    assert "compared in eval()" in str(found)
    found = compare([Agent(), Agent()], torch.randn(5, 4), method="act")
    assert not found.equal
    assert "training: not compared, since the output is random" in str(found)


def test_vmap_is_a_peer_where_it_works(monkeypatch):
    peers = []
    monkeypatch.setattr(_compare, "rows", lambda ours, them, *_: peers.append(list(them)) or [])
    compare(mlps(), PerMember(torch.randn(16, 3, 4)))
    compare([nn.LSTM(4, 4), nn.LSTM(4, 4)], torch.randn(5, 2, 4))
    assert peers == [["a loop", "vmap"], ["a loop"]]


def test_a_model_that_loops_is_said_to_and_a_frozen_one_is_not_trained():
    class Branching(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y if y.sum() > 0 else -y

    found = compare([Branching(4, 2).requires_grad_(False) for _ in range(2)], torch.randn(5, 4))
    assert (found.equal, list(found.speedups)) == (True, ["forward"])
    assert "plan() says why" in str(found)


@pytest.mark.parametrize(
    ("spoil", "where"),
    [(lambda y: y.flip(1), "at output"), (lambda y: y * 2 - y.detach(), "'s gradient['")],
)
def test_a_wrong_ensemble_would_be_seen(spoil, where, monkeypatch):
    forward = Ensemble.forward
    monkeypatch.setattr(Ensemble, "forward", lambda *given: spoil(forward(*given)))
    found = compare(mlps(), torch.randn(16, 4))
    assert not found.equal
    assert where in str(found)


def test_refusals_are_an_ensembles():
    with pytest.raises(TypeError, match="members must be a list of modules, got Sequential"):
        compare(mlps()[0])
    with pytest.raises(ValueError, match=r"ignore=\('name',\)"):
        compare([Agent("a"), Agent("b")], torch.randn(5, 4))
    with pytest.raises(ValueError, match=r"must have shape \[B, 3, \.\.\.\]"):
        compare(mlps(), PerMember(torch.randn(16, 2, 4)))


def test_a_trunk_that_members_train_together_is_different_and_a_frozen_one_is_not():
    trunk, x = nn.Linear(4, 4), torch.randn(16, 4)
    models = [nn.Sequential(trunk, head) for head in mlps()]
    found = compare(models, x)
    assert not found.equal
    assert "training: DIFFERENT at member 1's '0.weight', which is shared" in str(found)
    assert compare(models[:1] * 3, x).equal
    trunk.requires_grad_(False)
    assert compare(models, x).equal


def test_a_rare_draw_from_python_counts_as_random():
    class Skipping(nn.Linear):
        def forward(self, x):
            return x if self.training and random.random() < 0.01 else super().forward(x)

    found = compare([Skipping(4, 4), Skipping(4, 4)], torch.randn(5, 4))
    assert found.equal
    assert "compared in eval()" in str(found)

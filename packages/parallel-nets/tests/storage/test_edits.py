"""An edit outdates the plans and graphs that were made from the edited layer, and no others."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import zoo
from fixtures.v1 import samples
from oracle import assert_matches, loop, members, randn, reasons
from parallel_nets import Ensemble, register_rule
from parallel_nets._paths import engine
from test_zoo import build


@pytest.fixture
def plans(monkeypatch):
    """Gains an item whenever an ensemble plans."""
    made, chain_of = [], engine.chain_of
    monkeypatch.setattr(engine, "chain_of", lambda *a, **k: made.append(1) or chain_of(*a, **k))
    return made


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def compiled(function, compiler):
    return torch.compile(function, backend=compiler, fullgraph=True)


class Remembers(nn.Identity):
    def forward(self, x):
        self.last = x.detach()
        return x


class Leaks(nn.LeakyReLU):
    def train(self, mode=True):
        self.negative_slope = 0.5
        return super().train(mode)


def factory():
    class Ruled(nn.Identity):
        pass

    return lambda: nn.Sequential(nn.Linear(5, 4), nn.Sequential(Leaks(), Remembers(), Ruled()))


def add_a_rule(ensemble):
    register_rule(type(ensemble.member(0)[1][2]))(lambda layer, x: x)


EDITS = {
    "setting": lambda e: setattr(e.get_submodule("1.0"), "negative_slope", 0.2),
    "new attribute": lambda e: setattr(e, "note", 1),
    "parameter": lambda e: setattr(e.get_submodule("0"), "bias", None),
    "child": lambda e: setattr(e.get_submodule("1"), "1", nn.Tanh()),
    "train sets an attribute": lambda e: e.train(),
    "forward sets an attribute": lambda e: e(randn(3, 5)),
    "a subset sets an attribute": lambda e: e.subset([1])(randn(3, 5)),
    "rule": add_a_rule,
}


@pytest.mark.parametrize("edit", EDITS)
def test_only_the_edited_ensemble_plans_again(edit, plans):
    edited, other = build(factory(), 2)[0], build(factory(), 2)[0]
    edited.plan(), other.plan()
    plans.clear()
    EDITS[edit](edited)
    edited.plan()
    assert len(plans) == 1
    other.plan(), edited.plan()
    assert len(plans) == 1


def test_a_compiled_ensemble_keeps_its_graph_when_another_is_edited(compiler):
    ensemble, models = build(zoo.mlp, 2)
    call = compiled(ensemble, compiler)
    for edit in (None, *EDITS.values()):
        if edit:
            edit(build(factory(), 2)[0])
        assert_matches(ensemble, models, randn(3, 5), call=call)
    assert compiler.frame_count == 1


def flattening():
    return nn.Sequential(nn.Sequential(nn.Flatten()))


def follows_edits(call, layer):
    """A chain holds another step for a `Flatten` with other settings, so a stale one shows."""
    x = torch.ones(2, 3, 4, 5)
    for start, last in ((1, 60), (2, 20), (1, 60), (3, 5)):
        layer.start_dim = start
        assert call(x).shape[-1] == last


SOURCES = {
    "itself": lambda e: e,
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda e: pickle.loads(pickle.dumps(e)),
    "member of an ensemble": lambda e: Ensemble([e, copy.deepcopy(e)]).member(1),
}


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("subset", [False, True])
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.slow
def test_a_call_follows_edits_to_an_inner_layer(source, subset, compiles, compiler):
    original = Ensemble([flattening()] * 2)
    original.plan()
    ensemble = SOURCES[source](original)
    target = ensemble.subset([1]) if subset else ensemble
    call = compiled(lambda x: target(x), compiler) if compiles else target
    follows_edits(call, ensemble.get_submodule("0.0"))


@pytest.mark.parametrize("source", ["deepcopy", "pickle"])
def test_a_copy_and_its_original_do_not_outdate_each_other(source, plans):
    original = Ensemble([flattening()] * 2)
    original.plan()
    copied = SOURCES[source](original)
    for edited, other in ((original, copied), (copied, original)):
        other.plan()
        plans.clear()
        edited.get_submodule("0.0").start_dim = 2
        other.plan()
        assert not plans


def test_every_ensemble_that_holds_a_layer_follows_its_edits():
    first, second = (Ensemble([flattening()] * 2) for _ in range(2))
    layer = first.get_submodule("0.0")
    setattr(second.get_submodule("0"), "0", layer)
    shallow = copy.copy(first)
    follows_edits(lambda x: first(x) + second(x) + shallow(x), layer)


def test_edited_ensembles_are_still_alike_as_members():
    inner = [Ensemble([flattening()] * 2) for _ in range(2)]
    follows_edits(inner[0], inner[0].get_submodule("0.0"))
    inner[1].get_submodule("0.0").start_dim = 3
    assert Ensemble(inner)(torch.ones(2, 3, 4, 5)).shape == (2, 2, 2, 3, 4, 5)


def test_a_graph_follows_edits_to_an_ensemble_that_the_members_share(compiler):
    outer, shared = Ensemble([nn.Sequential(nn.Identity())] * 2), Ensemble([flattening()] * 2)
    setattr(outer, "0", shared)
    follows_edits(compiled(outer, compiler), shared.get_submodule("0.0"))


class Alternates(nn.Module):
    sign = 1

    def train(self, mode=True):
        self.sign = -self.sign
        return super().train(mode)

    def forward(self, x):
        return x * self.sign


def test_a_graph_follows_edits_to_an_ensemble_inside_the_members(compiler):
    outer = Ensemble([Ensemble([Alternates()] * 2)])
    call, x = compiled(outer, compiler), torch.ones(3)
    for sign in (1, -1, 1):
        assert call(x).unique().tolist() == outer(x).unique().tolist() == [sign]
        outer.train()


def test_a_rule_outdates_a_chain_and_a_graph(compiler, monkeypatch):
    ensemble, x = Ensemble([nn.Sequential(nn.Mish())] * 2), torch.ones(3)
    calls = ensemble, compiled(ensemble, compiler)
    assert all(call(x).gt(0).all() for call in calls)
    monkeypatch.setitem(engine.USER_RULES, nn.Mish, None)  # so that the rule is taken away again
    register_rule(nn.Mish)(lambda layer, x: -x)
    assert all(call(x).eq(-1).all() for call in calls)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ["chain", "unused chain"])
@pytest.mark.slow
def test_an_ensemble_from_release_0_1_plans_afresh_and_follows_edits(
    name, compiles, compiler, plans
):
    """The used one had been edited once and then called, so it had a count and a current plan."""
    stored = (samples.FOLDER / "objects.pickle").read_bytes()
    ensemble, other = (pickle.loads(stored)["objects"][name][0] for _ in range(2))
    assert reasons(ensemble) == reasons(other) == {"part of a chain of known layers"}
    assert len(plans) == 2
    call, x = compiled(ensemble, compiler) if compiles else ensemble, randn(5, 4)
    ensemble.plan()  # `torch.compile` may have set an attribute, which is an edit
    plans.clear()
    for activation in (nn.Tanh(), nn.Sigmoid()):
        torch.testing.assert_close(call(x), loop(members(ensemble), x))
        setattr(ensemble, "1", activation)
    torch.testing.assert_close(call(x), loop(members(ensemble), x))
    other(x)
    assert len(plans) == 2

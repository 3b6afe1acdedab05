"""Generated forwards and attributes against a loop by hand, over a sequence of calls and edits."""

import copy
import pickle
import random

import pytest
import torch

import unusual
from oracle import loop
from parallel_nets import Ensemble, PerMember
from unusual import HOLDERS, ROWS, STATES, STEPS, UNCOPYABLE, WIDTH

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse CSR tensor support is in beta",
    "ignore:Sparse invariant checks are implicitly disabled",  # torch 2.11's unpickling
)
CALLS = ("shared", "subset", "per member", "no_grad", "eval", "zero_grad")
EDITS = ("deepcopy", "pickle", "select", "set_member", "member")


def dense(tensor, like):
    return torch.zeros_like(like) if tensor is None else tensor.to_dense()


class Twins:
    """An ensemble, and lone members that are put through the same."""

    def __init__(self, recipe, seed=0):
        self.recipe, self.random = recipe, random.Random(seed)
        self.ensemble, self.models = Ensemble(unusual.build(recipe)), unusual.build(recipe)

    def do(self, action):
        ensemble, models = self.ensemble, self.models
        if action == "eval":
            for module in (ensemble, *models):
                module.train(not module.training)
        elif action == "zero_grad":
            to_none = self.random.random() < 0.5 or any(
                p.grad is None for model in models for p in model.parameters()
            )
            for module in (ensemble, *models):
                module.zero_grad(to_none)
        elif action in EDITS:
            for module in (ensemble, *models):
                module.zero_grad()
            self.edit(action)
        with torch.set_grad_enabled(action != "no_grad"):
            self.call([2, 0] if action == "subset" else None, action == "per member")

    def edit(self, action):
        ensemble, models = self.ensemble, self.models
        if action == "deepcopy":
            self.ensemble = copy.deepcopy(ensemble)
        elif action == "pickle":
            self.ensemble = pickle.loads(pickle.dumps(ensemble))
        elif action == "select":
            ensemble.select_([1, 0, 1])
            self.models = [models[1], models[0], pickle.loads(pickle.dumps(models[1]))]
        elif action == "member":
            ensemble.set_member(0, ensemble.member(2))
            ensemble.member(1)(torch.ones(ROWS, WIDTH, dtype=torch.float64))
            models[0] = pickle.loads(pickle.dumps(models[2]))
        else:
            first, second = (unusual.build(self.recipe, [7])[0] for _ in range(2))
            ensemble.set_member(1, first.train(ensemble.training))
            models[1] = second.train(ensemble.training)

    def call(self, indices, per_member):
        generator = unusual.seeded(self.random.randrange(2**30))
        shape = (ROWS, 3, WIDTH) if per_member else (ROWS, WIDTH)
        x = torch.randn(shape, dtype=torch.float64, generator=generator)
        x = PerMember(x) if per_member else x
        torch.manual_seed(0)
        actual = (self.ensemble.subset(indices) if indices else self.ensemble)(x)
        torch.manual_seed(0)
        expected = loop([self.models[i] for i in indices or range(3)], x)
        torch.testing.assert_close(actual, expected)
        if expected.requires_grad:
            actual.sin().sum().backward()
            expected.sin().sum().backward()
        for name, ours in self.ensemble.named_parameters():
            theirs = [model.get_parameter(name) for model in self.models]
            assert {p.requires_grad for p in theirs} == {ours.requires_grad}
            grads = torch.stack([dense(p.grad, p) for p in theirs])
            torch.testing.assert_close(dense(ours.grad, ours), grads)
        for name, ours in self.ensemble.named_buffers():
            theirs = [model.get_buffer(name).to_dense() for model in self.models]
            torch.testing.assert_close(ours.to_dense(), torch.stack(theirs))


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.slow
def test_each_kind_of_forward(name):
    twins = Twins([(), ([name],), ()])
    for action in ("shared", *CALLS, "select", "member"):
        twins.do(action)


@pytest.mark.parametrize("first", ["shared", "subset"])
@pytest.mark.parametrize("kind", STATES)
@pytest.mark.slow
def test_each_kind_of_state(kind, first):
    twins = Twins([((), kind, ["dict"]), (["branch"],)])
    for action in (first, "shared", "eval", *(["set_member"] if kind in UNCOPYABLE else EDITS)):
        twins.do(action)


@pytest.mark.parametrize("kind", ["inner_list", "running_sum", "torch_generator"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_each_kind_of_holder(holder, kind):
    twins = Twins([((), kind, [holder])])
    for action in ("subset", "shared", "select", "set_member"):
        twins.do(action)


def test_a_sparse_buffer_is_restored_when_a_later_layer_fails_the_attempt():
    Twins([(["scales_a_sparse_buffer"],), (["branch"],), (["counts"],)]).do("shared")


def generate(seed):
    draw = random.Random(seed)
    steps = sorted(STEPS)
    recipe = [
        (
            draw.sample(steps, draw.randrange(3)),
            draw.choice([None, draw.choice(list(STATES))]),
            draw.choices(list(HOLDERS), k=draw.randrange(4)),
        )
        for _ in range(draw.randint(1, 3))
    ]
    edits = () if any(kind in UNCOPYABLE for _, kind, _ in recipe) else EDITS
    return recipe, draw.choices(CALLS * 2 + edits, k=5)


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.slow
def test_generated_models(seed):
    recipe, actions = generate(seed)
    twins = Twins(recipe, seed)
    for action in actions:
        twins.do(action)

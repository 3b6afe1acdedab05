"""Inductor folds constants and rewrites sums, and must leave the sign of the mark alone."""

import pytest
import torch
from torch import nn

from oracle import assert_same_state, loop
from parallel_nets import Ensemble, optim

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is")


@pytest.fixture
def inductor():
    """Compiles a function, and at the end checks that a graph was made."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    before = counters["aot_autograd"]["ok"]
    yield lambda function: torch.compile(function, backend="inductor", fullgraph=True)
    assert counters["aot_autograd"]["ok"] > before


def assert_trains_as_lone_models(ensemble, models, compiled, reference, steps):
    optimizer = optim.AdamW(ensemble, 0.1)
    lone = [torch.optim.AdamW(model.parameters(), 0.1) for model in models]
    for _ in range(2):
        x = torch.randn(4, 5, dtype=torch.float64)
        loss = compiled(x)
        assert loss.grad_fn.name() == "CompiledFunctionBackward"
        loss.backward()
        reference(x).backward()
        for each in (optimizer, *lone):
            each.step()
            each.zero_grad()
    assert [optimizer.state[p]["step"].tolist() for p in ensemble.parameters()] == steps
    assert_same_state(ensemble, models)


@pytest.mark.parametrize(
    ("groups", "weight"), [([[2, 0]], 1.0), ([[0], [2]], 1.0), ([[2, 0]], -0.0)], ids=str
)
@pytest.mark.slow
def test_members_outside_a_subset_are_not_stepped(inductor, groups, weight):
    models = [nn.Linear(5, 1).double() for _ in range(3)]
    ensemble = Ensemble(models)
    assert_trains_as_lone_models(
        ensemble,
        models,
        inductor(lambda x: sum(ensemble.subset(group)(x).sum() * weight for group in groups)),
        lambda x: loop(models[::2], x).sum() * weight,
        [[2, 0, 2]] * 2,
    )


class Optional(nn.Module):
    """Its members come to differ in a Python value, so they loop, and still compile."""

    def __init__(self, shifts):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(5, dtype=torch.float64))
        self.gain = nn.Parameter(torch.randn(5, dtype=torch.float64))
        self.register_buffer("switch", torch.tensor(shifts))

    def train(self, mode=True):
        self.shifts = bool(self.switch)
        return super().train(mode)

    def forward(self, x):
        return x * self.gain + self.shift if self.shifts else x * self.gain


@pytest.mark.parametrize(
    ("chosen", "steps"),
    [
        (None, [[2, 0, 2], [2, 2, 2]]),
        ([0, 1], [[2, 0, 0], [2, 2, 0]]),
    ],
    ids=str,
)
def test_a_parameter_that_a_looped_member_skips_is_not_stepped(inductor, chosen, steps):
    models = [Optional(shifts) for shifts in (True, False, True)]
    ensemble = Ensemble(models).train()
    call = ensemble if chosen is None else ensemble.subset(chosen)
    assert_trains_as_lone_models(
        ensemble,
        models,
        inductor(lambda x: call(x).square().sum()),
        lambda x: loop([models[i].train() for i in chosen or range(3)], x).square().sum(),
        steps,
    )
    assert ensemble.plan()[0].method == "loop"

"""Programs inside a `forward` that is batched as a whole."""

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.utils.checkpoint import checkpoint

from native import assert_as_in_float64, shaken
from oracle import loop, unbatched
from parallel_nets import Ensemble, PerMember


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        h = self.block(x)
        return h, h[..., :2]


class Policy(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 8), nn.ELU(), nn.Linear(8, 4))
        self.halves, self.body = Halves(), body

    def forward(self, x):
        return self.body(self, x)

    def log_prob(self, x, action):
        return Normal(self(x), 1.0).log_prob(action)


def in_programs(ensemble):
    return {row.name for row in ensemble.plan() if "native" in row.reason}


TRUNK = {"trunk", "trunk.0", "trunk.1", "trunk.2"}


@pytest.mark.parametrize("own", [False, True])
def test_a_trunk_between_other_functions(own):
    models = shaken(lambda: Policy(lambda m, x: m.trunk(m.trunk(x).sin()).mul_(2).softmax(-1)))
    x = torch.randn(9, *[3] * own, 4, requires_grad=True)
    ensemble = assert_as_in_float64(models, PerMember(x) if own else x, native=False)
    assert in_programs(ensemble) == TRUNK
    assert ensemble.plan()[0].reason.endswith("it is not one program, since it uses .sin")
    picked = ensemble.subset([2, 0])(x[:, 0] if own else x)
    torch.testing.assert_close(picked, loop(models[::-2], x[:, 0] if own else x))


def test_a_method_that_calls_the_model():
    models = shaken(lambda: Policy(lambda m, x: m.trunk(x) + x))
    ensemble, (x, action) = Ensemble(models), torch.randn(2, 9, 4)
    expected = loop([model.log_prob for model in models], x, action)
    torch.testing.assert_close(ensemble.call("log_prob", x, action), expected)
    assert "" in in_programs(ensemble)


def with_another_setting(m, x):
    m.trunk[1].alpha = 3.0
    y = m.trunk(x)
    m.trunk[1].alpha = 1.0
    return y + m.trunk(x)


def through_a_view(m, x):
    h, half = m.halves(x)
    half.mul_(0)
    return h


@pytest.mark.parametrize("body", [with_another_setting, through_a_view])
def test_what_the_caller_does_to_a_block_is_seen(body):
    models, x = shaken(lambda: Policy(body)), torch.randn(9, 4)
    ensemble = Ensemble(models)
    with torch.no_grad():
        torch.testing.assert_close(ensemble(x), loop(models, x))
    assert not unbatched(ensemble)


def test_a_checkpointed_block():
    models = shaken(lambda: Policy(lambda m, x: checkpoint(m.trunk, x, use_reentrant=False)))
    assert_as_in_float64(models, torch.randn(9, 4), native=False)

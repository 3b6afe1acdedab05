"""Runs of convolutions for a team of members at a time, against the loop."""

import pytest
import torch
from torch import nn

from oracle import gradients, loop, nodes
from parallel_nets import Ensemble, PerMember
from parallel_nets._math import conv_teams

MODELS = {
    "with a head": lambda: nn.Sequential(
        *(nn.Conv2d(4, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 2, bias=False), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(8 * 2 * 2, 5), nn.ReLU(), nn.Linear(5, 2)),
    ),
    "grouped": lambda: nn.Sequential(
        nn.Conv2d(4, 8, 3, padding="same", dilation=2, groups=2), nn.Conv2d(8, 8, 3, groups=8)
    ),
    "thin": lambda: nn.Sequential(nn.Conv2d(4, 3, 1), nn.Sigmoid(), nn.Conv2d(3, 5, (3, 2))),
}


@pytest.mark.parametrize("per_member", [False, True])
@pytest.mark.parametrize("limit", [1, 500, 2000, 2**18])
@pytest.mark.parametrize("n", [1, 5])
@pytest.mark.parametrize("name", MODELS)
def test_any_size_of_team_gives_the_loops_results(monkeypatch, name, n, limit, per_member):
    monkeypatch.setattr(conv_teams, "_TEAM_MAX_SIZE", limit)
    models = [MODELS[name]() for _ in range(n)]
    ensemble = Ensemble(models)
    x = torch.randn(3, *[n] * per_member, 4, 6, 6, requires_grad=True)
    given = PerMember(x) if per_member else x
    actual, expected = ensemble(given), loop(models, given)
    torch.testing.assert_close(actual, expected)
    assert actual.is_contiguous()
    ours = gradients(actual, [x, *ensemble.parameters()])
    d_x, *each = gradients(expected, [x, *(p for model in models for p in model.parameters())])
    count = len(ours) - 1
    theirs = [d_x, *(torch.stack(each[k::count]) for k in range(count))]
    torch.testing.assert_close(list(ours), theirs, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(ensemble(given), expected)


@pytest.mark.parametrize(("side", "teams"), [(16, 1), (64, 2), (128, 6)])
def test_teams_shrink_as_the_images_grow(side, teams):
    ensemble = Ensemble(nn.Conv2d(3, 8, 1) for _ in range(6))
    assert nodes(ensemble(torch.randn(2, 3, side, side))).count("ConvolutionBackward0") == teams


def test_a_member_that_is_nan_leaves_its_team_as_it_was():
    ensemble, x = Ensemble(MODELS["with a head"]() for _ in range(3)), torch.randn(3, 4, 6, 6)
    before = ensemble(x)
    with torch.no_grad():
        next(ensemble.parameters())[1] = torch.nan
    assert torch.equal(ensemble(x)[:, ::2], before[:, ::2])


def test_the_wrong_number_of_channels_is_explained():
    with pytest.raises(ValueError, match=r"the input must be \[B, 4\]"):
        Ensemble(MODELS["grouped"]() for _ in range(2))(torch.randn(3, 8, 6, 6))

"""The kernel's arithmetic, on every instruction set, against torch's own layers."""

import itertools
import math
import random

import pytest
import torch
from torch import nn

from native import assert_as_in_float64, each_isa, is_native, shaken  # noqa: F401
from oracle import loop
from parallel_nets import Ensemble, PerMember
from parallel_nets._math import kernel
from parallel_nets._math.program import Kind, Op

pytestmark = pytest.mark.usefixtures("each_isa")
SMOOTH = [nn.Tanh, nn.Sigmoid, nn.SiLU, nn.Mish, nn.GELU, lambda: nn.GELU("tanh"), nn.Softplus]
KINKED = [nn.ReLU, lambda: nn.LeakyReLU(0.2), lambda: nn.ELU(0.5), lambda: nn.Softplus(2, 1)]
CLAMPS = [lambda x: x.clamp(-1, 2), lambda x: x.clamp(max=2), lambda x: x.clip(min=0)]


def chain(widths, activation, *, bias=True, norm=False):
    layers = []
    for a, b in itertools.pairwise(widths):
        layers += [nn.Linear(a, b, bias), *[nn.LayerNorm(b)] * (norm and b > 2), activation()]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_random_chains(seed):
    draw = random.Random(seed)
    torch.set_num_threads(draw.choice([1, 2, 3, 5]))
    widths = draw.choices([1, 2, 3, 7, 8, 15, 16, 17, 33, 50, 64, 100], k=draw.randint(2, 4))
    options = {"bias": draw.random() < 0.8, "norm": draw.random() < 0.4}
    activation, n = draw.choice(SMOOTH), draw.choice([1, 2, 3, 7])
    rows = draw.choice([1, 2, 5, 6, 7, 15, 16, 17, 64, 65, 300, 530])
    models = shaken(lambda: chain(widths, activation, **options), n)
    own = draw.random() < 0.5
    x = torch.randn(widths[0], *[n] * own, rows).permute(*range(1 + own, -1, -1))
    x = (x.contiguous() if draw.random() < 0.7 else x).requires_grad_(draw.random() < 0.7)
    assert_as_in_float64(models, PerMember(x) if own else x)


@pytest.mark.parametrize("rows", [3, 70])
def test_layers_that_are_cut_into_panels(rows):
    torch.set_num_threads(2)
    models = shaken(lambda: chain([700, 650, 9], nn.Tanh, norm=True), 1)
    assert_as_in_float64(models, torch.randn(rows, 700, requires_grad=True))


class Function(nn.Module):
    """`function` of exactly the input."""

    def __init__(self, function):
        super().__init__()
        self.function, self.unit = function, nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.unit.weight)

    def forward(self, x):
        return self.function(self.unit(x))


@pytest.mark.parametrize(
    "make", [*SMOOTH, *KINKED, lambda: torch.exp, *(lambda f=f: f for f in CLAMPS)]
)
def test_functions_over_the_whole_range(make):
    edges = torch.tensor([0, 1e-30, 1e-6, 0.5, 1, 2, 20, 87, 88.5, 89, 100, 1e4])
    x = torch.cat([torch.linspace(-30, 30, 4001), edges, -edges, torch.tensor([math.nan])])
    x = x[:, None].requires_grad_()
    model = Function(make())
    ensemble = Ensemble([model])
    y = ensemble(x)[:, 0]
    assert is_native(ensemble)
    expected = model.double()(x.double())
    close = {"rtol": 2e-6, "atol": 5e-7, "equal_nan": True}
    torch.testing.assert_close(y, expected.float(), **close)
    ours, theirs = (torch.autograd.grad(out.sum(), x)[0][:-1] for out in (y, expected))
    torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=3e-6)


@pytest.mark.parametrize("function", [torch.relu, torch.tanh, torch.sigmoid, torch.exp])
def test_infinities(function):
    x, model = torch.tensor([[math.inf], [-math.inf]]), Function(function)
    assert torch.equal(Ensemble([model])(x), loop([model], x))


@pytest.mark.parametrize("rows", [2, 20])
def test_a_norm_keeps_its_digits_under_a_large_offset(rows):
    models = shaken(lambda: nn.Sequential(nn.LayerNorm(300), nn.Linear(300, 4)))
    assert_as_in_float64(models, (torch.randn(rows, 300) + 1e4).requires_grad_())


def test_padding_rows_do_not_reach_the_gradients():
    """A row of zeros would be NaN here."""
    models = shaken(lambda: nn.Sequential(nn.LayerNorm(5, eps=0), nn.Linear(5, 3)))
    assert_as_in_float64(models, torch.randn(9, 5))


@pytest.mark.parametrize("rows", [1, 40, 300])
@pytest.mark.parametrize("threads", [1, 2])
def test_neighbours_of_a_nan_member_keep_every_bit(rows, threads):
    torch.set_num_threads(threads)
    ensemble = Ensemble(chain([9, 70, 50, 2], nn.ReLU, norm=True) for _ in range(5))
    x = torch.randn(rows, 9)

    def results():
        y = ensemble(x)
        return y.transpose(0, 1), *torch.autograd.grad(y.square().sum(), [*ensemble.parameters()])

    before = results()
    with torch.no_grad():
        for parameter in ensemble.parameters():
            parameter[2] = math.nan
    for old, new in zip(before, results(), strict=True):
        assert new[2].isnan().all()
        assert torch.equal(old[[0, 1, 3, 4]], new[[0, 1, 3, 4]])


@pytest.mark.parametrize(
    "op",
    [
        Op(Kind.LINEAR, 1, 0, weight=0),
        Op(Kind.LINEAR, 2, 0, weight=0),
        Op(Kind.SLICE, 0, 1, place=2),
        Op(Kind.ADD, 0, 0, 1),
        Op(Kind.OUTPUT, a=0, place=3),
    ],
)
def test_an_operation_that_would_reach_outside_is_refused(op):
    with pytest.raises(ValueError, match="does not fit"):
        kernel.Program([op], [3, 4], [(4, 4)])

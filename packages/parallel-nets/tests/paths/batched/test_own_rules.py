"""An `autograd.Function` is batched if its author wrote its `vmap` rule."""

import torch

import zoo
from oracle import assert_matches, randn, unbatched
from test_zoo import build

SHAPES = []


class Generated(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        SHAPES.append(x.shape)
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = 3

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * grad


class Written(Generated):
    generate_vmap_rule = False

    @staticmethod
    def vmap(info, dims, x):
        return Written.apply(x), dims[0]


def test_a_written_rule_serves_all_members():
    ensemble, models = build(zoo.around(lambda m, x: Written.apply(m.a(x))), 3)
    SHAPES.clear()
    assert_matches(ensemble, models, randn(4, 5))
    assert SHAPES == [(3, 4, 5), (4, 5), (4, 5), (4, 5)]
    assert not unbatched(ensemble)


def test_a_generated_rule_is_not_trusted():
    ensemble, models = build(zoo.around(lambda m, x: Generated.apply(m.a(x))), 3)
    assert_matches(ensemble, models, randn(4, 5))
    assert "once for each member" in unbatched(ensemble)[""]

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


class Several(torch.autograd.Function):
    """Its rule puts the members last in one result, and shares another."""

    @staticmethod
    def forward(x, shared, factor):
        return factor * x, shared + 1, x + shared

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[2]

    @staticmethod
    def backward(ctx, scaled, moved, both):
        return ctx.factor * scaled + both, None, None

    @staticmethod
    def vmap(info, dims, x, shared, factor):
        assert (info.batch_size, info.randomness, dims) == (3, "different", (0, None, None))
        scaled, moved, both = Several.apply(x, shared, factor)
        return (scaled.movedim(0, 2), moved, both), (2, None, 0)


def test_each_result_of_a_rule_has_its_own_axis():
    body = zoo.around(lambda m, x: Several.apply(m.a(x), x.detach()[:, :1], 2.5))
    ensemble, models = build(body, 3)
    assert_matches(ensemble, models, randn(4, 5))
    assert not unbatched(ensemble)


def test_a_generated_rule_is_not_trusted():
    ensemble, models = build(zoo.around(lambda m, x: Generated.apply(m.a(x))), 3)
    assert_matches(ensemble, models, randn(4, 5))
    assert "once for each member" in unbatched(ensemble)[""]

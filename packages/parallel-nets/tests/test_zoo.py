"""Outputs, gradients and buffers against the loop, on many kinds of model."""

import pytest
import torch

import zoo
from oracle import assert_matches, loop, randn, tensors, unbatched
from parallel_nets import Ensemble, PerMember


def build(factory, n):
    models = [factory().double() for _ in range(n)]
    with torch.no_grad():
        for model in models:
            for parameter in model.parameters():  # norms all start from the same values
                parameter.add_(0.1 * torch.randn_like(parameter))
    return Ensemble(models), models


def inputs(shapes, batch, n, per_member):
    """If `per_member`, the last input is."""
    made = []
    for k, shape in enumerate(shapes):
        marked = per_member and k == len(shapes) - 1
        outer = (batch, n) if marked else (batch,)
        x = torch.randint(6, (*outer, 4)) if shape == zoo.IDS else randn(*outer, *shape)
        made.append(PerMember(x) if marked else x)
    return made


def exercise(ensemble, models, shapes, batch, per_member):
    for training in (True, True, False):
        for module in (ensemble, *models):
            module.train(training)
        assert_matches(ensemble, models, *inputs(shapes, batch, len(models), per_member))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_matches(ensemble, models, *inputs(shapes, batch, len(models), per_member))


@pytest.mark.parametrize("per_member", [False, True])
@pytest.mark.parametrize(("n", "batch"), [(3, 3), (2, 20), (1, 2)])
@pytest.mark.parametrize("name", zoo.BATCHED)
@pytest.mark.slow
def test_batched(name, n, batch, per_member):
    factory, shapes = zoo.BATCHED[name]
    ensemble, models = build(factory, n)
    exercise(ensemble, models, shapes, batch, per_member)
    assert not unbatched(ensemble)
    assert not unbatched(ensemble.train())


@pytest.mark.parametrize("per_member", [False, True])
@pytest.mark.parametrize("name", zoo.LOOPED)
def test_what_cannot_be_batched_loops_and_the_plan_says_so(name, per_member):
    factory, layer = zoo.LOOPED[name]
    ensemble, models = build(factory, 3)
    exercise(ensemble, models, [(5,)], 3, per_member)
    assert next(iter(unbatched(ensemble.train()))) == layer
    assert "loop" in str(ensemble.plan())


@pytest.mark.parametrize("per_member", [False, True])
@pytest.mark.parametrize("name", zoo.EITHER)
def test_writes_in_place(name, per_member):
    ensemble, models = build(zoo.EITHER[name], 3)
    x = randn(4, 5)
    torch.testing.assert_close(ensemble.subset([2, 0])(x), loop(models[::-2], x))
    for batch in (4, 20):
        exercise(ensemble, models, [(5,)], batch, per_member)


@pytest.mark.parametrize("name", ["mlp", "resnet", "transformer", "batch_norm_cumulative", "lstm"])
def test_subsets_of_the_zoo(name):
    factory, shapes = zoo.BATCHED[name]
    ensemble, models = build(factory, 4)
    chosen = [models[3], models[1]]
    for per_member in (False, True):
        assert_matches(
            ensemble,
            models,
            *inputs(shapes, 2, 2, per_member),
            call=ensemble.subset([3, 1]),
            reference=lambda *args: loop(chosen, *args),
        )


@pytest.mark.parametrize("name", sorted(zoo.BATCHED.keys() - {"linked"}))
def test_autocast_gives_the_dtypes_of_the_loop(name):
    factory, shapes = zoo.BATCHED[name]
    models = [factory() for _ in range(2)]
    ensemble = Ensemble(models)
    args = [x.float() if x.is_floating_point() else x for x in inputs(shapes, 16, 2, False)]
    with (
        torch.autocast("cpu", torch.bfloat16),
        torch.backends.mkldnn.flags(False, None, None, None),
    ):
        actual, expected = tensors(ensemble(*args)), tensors(loop(models, *args))
    torch.testing.assert_close(actual, expected, rtol=0.1, atol=0.15)
    sum(y.float().sum() for y in actual).backward()
    assert next(ensemble.parameters()).grad.dtype == torch.float32

"""What the tests of the native kernel share."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map, tree_structure

from oracle import gradients, loop, tensors
from parallel_nets import Ensemble, PerMember
from parallel_nets._math import kernel

assert kernel.INSTRUCTION_SETS, "parallel-nets was installed without its native kernel"


@pytest.fixture(params=kernel.INSTRUCTION_SETS)
def each_isa(request, monkeypatch):
    monkeypatch.setattr(kernel, "isa", kernel.INSTRUCTION_SETS.index(request.param))


def is_native(ensemble, method=None):
    return all("native" in row.reason for row in ensemble.plan(method=method))


def shaken(factory, n=3):
    """Members whose gains and shifts are not the ones and zeros that would hide a fault."""
    models = [factory() for _ in range(n)]
    with torch.no_grad():
        for model in models:
            for parameter in model.parameters():
                parameter += 0.2 * torch.randn_like(parameter) if parameter.ndim < 2 else 0
    return models


def _widened(value):
    if isinstance(value, PerMember):
        return PerMember(_widened(value.value))
    if not torch.is_tensor(value):
        return value
    return value.detach().double().requires_grad_(value.requires_grad)


def assert_near(actual, expected, digits=5e-5):
    assert actual.shape == expected.shape
    scale = max(expected.abs().max().item(), 1e-2)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=digits * scale)


def assert_as_in_float64(models, *args, native=True, ensemble=None):
    """Outputs with and without a graph, and all gradients, against a loop in double precision."""
    ensemble = Ensemble(models) if ensemble is None else ensemble
    wide, wide_args = [copy.deepcopy(m).double() for m in models], tree_map(_widened, args)
    expected = loop(wide, *wide_args)
    with torch.no_grad():
        inferred = ensemble(*args)
    actual = ensemble(*args)
    assert is_native(ensemble) == native, ensemble.plan()
    assert tree_structure(actual) == tree_structure(expected)
    for y, quick, wanted in zip(*map(tensors, (actual, inferred, expected)), strict=True):
        assert y.is_contiguous()
        assert y.requires_grad == wanted.requires_grad
        assert_near(y, wanted)
        assert_near(quick, wanted)
    names = [name for name, p in models[0].named_parameters() if p.requires_grad]
    inputs, wide_inputs = ([x for x in tensors(a) if x.requires_grad] for a in (args, wide_args))
    ours = gradients(actual, [*map(ensemble.get_parameter, names), *inputs])
    theirs = gradients(expected, [m.get_parameter(k) for k in names for m in wide] + wide_inputs)
    n = len(models)
    stacked = [torch.stack(theirs[k * n : (k + 1) * n]) for k in range(len(names))]
    for grad, wanted in zip(ours, [*stacked, *theirs[len(names) * n :]], strict=True):
        assert_near(grad, wanted)
    return ensemble

import copy

import pytest
import torch
from torch import nn

import zoo
from oracle import assert_matches, loop, members, randn
from parallel_nets import EncodingNetwork, Ensemble, PerMember, TensorSpec
from test_zoo import build, inputs


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(module):
    return torch.compile(module, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("name", ["mlp", "critic", "batch_norm", "linked", "gru", "transformer"])
@pytest.mark.slow
def test_fullgraph(name):
    factory, shapes = zoo.BATCHED[name]
    ensemble, models = build(factory, 3)
    assert_matches(ensemble, models, *inputs(shapes, 3, 3, True), call=compiled(ensemble))


def test_a_looped_layer_compiles():
    ensemble, models = build(zoo.LOOPED["buffer_replaced"][0], 2)
    assert_matches(ensemble, models, randn(4, 5), call=compiled(ensemble))


def test_the_graph_follows_modes_settings_batch_sizes_and_copies():
    ensemble, models = build(lambda: zoo.mlp(nn.Dropout(1.0)), 2)
    call = compiled(ensemble)
    assert_matches(ensemble, models, randn(4, 5), call=call)
    for module in (ensemble, *models):
        module.get_submodule("1").p = 0.0
    assert_matches(ensemble, models, randn(4, 5), call=call)
    for module in (ensemble, *models):
        module.eval().get_submodule("1").p = 1.0
    assert_matches(ensemble, models, randn(7, 5), call=call)
    copied = copy.deepcopy(ensemble).init_members(lambda m: m.zero_grad()).train()
    assert_matches(copied, members(copied), randn(7, 5), call=compiled(copied))


def test_make_parallel_and_subsets_compile():
    parallel = EncodingNetwork(TensorSpec((5,)), fc_layer_params=(4,)).make_parallel(3).double()
    assert_matches(parallel, members(parallel), PerMember(randn(4, 3, 5)), call=compiled(parallel))
    models = [zoo.mlp().double() for _ in range(3)]
    ensemble = Ensemble(models)
    call = compiled(lambda x: ensemble.subset([2, 0])(x))
    assert_matches(
        ensemble, models, randn(4, 5), call=call, reference=lambda x: loop(models[::-2], x)
    )


# Dynamo reads `.grad` of the tensors that it resumes with, which warns.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.slow
def test_what_breaks_the_graph_runs_eagerly():
    ensemble, models = build(zoo.wrapped(zoo.Gate), 3)
    call = torch.compile(ensemble, backend="aot_eager")
    for _ in range(2):
        assert_matches(ensemble, models, randn(3, 5), call=call)
    ensemble, _ = build(zoo.Linked, 3)
    x = torch.randn(3, 5, dtype=torch.float64)
    with torch.no_grad():
        routed = torch.compile(lambda x: ensemble.route([0, 2, 2], x), backend="aot_eager")
        torch.testing.assert_close(routed(x), ensemble.route([0, 2, 2], x))

import functools
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oracle import assert_matches, gradients, members, randn, unbatched
from parallel_nets import (
    BoundedTensorSpec,
    EncodingNetwork,
    NaiveParallelNetwork,
    NestConcat,
    NestMultiply,
    NestSum,
    Network,
    ParallelEncodingNetwork,
    PerMember,
    TensorSpec,
    add_n,
    identity,
)

WARNING = " ``NaiveParallelNetwork`` is used by ``make_parallel()`` !"
VECTOR = TensorSpec((6,))


def alf_network(output_spec=None, **options):
    return EncodingNetwork(
        TensorSpec((1, 10, 10)),
        output_spec,
        conv_layer_params=((2, 3, 2), (5, 3, 1)),
        fc_layer_params=(256, 256),
        last_layer_size=1,
        last_activation=identity,
        last_kernel_initializer=nn.init.xavier_uniform_,
        **options,
    )


@pytest.mark.parametrize(
    ("spec", "shape"), [(None, (1,)), (TensorSpec(()), ()), (TensorSpec((1,)), (1,))]
)
def test_make_parallel_shapes_names_and_parameters(spec, shape):
    network = alf_network(spec)
    x = torch.randn(128, 1, 10, 10)
    assert network(x)[0].shape == (128, *shape)
    assert sum(p.numel() for p in network.parameters()) == 71_540
    batched, naive = network.make_parallel(2), NaiveParallelNetwork(network, 2)
    assert type(batched) is ParallelEncodingNetwork
    assert batched.name == "parallel_EncodingNetwork"
    assert naive.name == "naive_parallel_EncodingNetwork"
    assert naive.member(1).name == "naive_parallel_EncodingNetwork_1"
    for parallel in (batched, naive):
        assert [p.shape for p in parallel.parameters()] == [
            (2, *p.shape) for p in network.parameters()
        ]
        assert len(list(parallel.parameters())) == 10
        output, state = parallel(x)
        assert (output.shape, state) == ((128, 2, *shape), ())
        assert parallel._output_spec.shape == output.shape[1:]
        assert parallel.input_tensor_spec == network.input_tensor_spec
    assert not unbatched(batched)
    assert len(unbatched(naive)) == len(naive.plan())


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("naive", [False, True])
def test_a_network_without_layers_repeats_its_input(n, naive):
    network = EncodingNetwork(TensorSpec((100,)))
    parallel = NaiveParallelNetwork(network, n) if naive else network.make_parallel(n)
    shared, own = torch.randn(128, 100), torch.randn(128, n, 100)
    assert torch.equal(parallel(shared)[0], shared[:, None].expand(-1, n, -1))
    assert torch.equal(parallel(own)[0], own)
    assert parallel._output_spec.shape == own.shape[1:]
    with pytest.raises(ValueError, match=rf"\[B, 100\] or \[B, {n}, 100\], got \[128, 5, 100\]"):
        parallel(torch.randn(128, 5, 100))


@pytest.mark.parametrize("per_member", [False, True])
@pytest.mark.parametrize(("n", "batch"), [(1, 4), (3, 3), (2, 5)])
@pytest.mark.parametrize(
    "options", [{}, {"use_fc_bn": True}, {"use_fc_ln": True}, {"activation": torch.sin}]
)
@pytest.mark.slow
def test_batched_and_looped_forms_agree(options, n, batch, per_member):
    network = alf_network(TensorSpec(()), **options).double()
    batched, naive = network.make_parallel(n), NaiveParallelNetwork(network, n)
    naive.load_state_dict(batched.state_dict())
    x = randn(batch, *[n] * per_member, 1, 10, 10)
    for parallel in (batched, naive):
        marked = PerMember(x) if per_member else x
        assert_matches(parallel, members(parallel), marked, call=lambda _, p=parallel: p(x))
    results = [gradients(p(x), [x, *p.parameters()]) for p in (batched, naive)]
    torch.testing.assert_close(*results)
    with torch.no_grad():
        torch.testing.assert_close(batched(x)[0], naive(x)[0])
    batched.load_state_dict(naive.state_dict())
    assert not unbatched(batched)


def test_the_single_network_follows_its_equations():
    network = alf_network(TensorSpec(()))
    w = [nn.init.normal_(p, std=0.1) for p in network.parameters()]
    x = torch.randn(4, 1, 10, 10)
    y = F.conv2d(F.conv2d(x, *w[0:2], stride=2).relu(), *w[2:4]).relu().flatten(1)
    y = F.linear(F.linear(F.linear(y, *w[4:6]).relu(), *w[6:8]).relu(), *w[8:])
    torch.testing.assert_close(network(x)[0], y[:, 0])


def test_replicas_get_new_and_independent_weights():
    network = EncodingNetwork(VECTOR, fc_layer_params=[4])
    weights = [next(network.parameters()), *next(network.make_parallel(2).parameters())]
    assert len({float(w.detach().sum()) for w in weights}) == 3


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (VECTOR, {"input_preprocessors": EncodingNetwork(VECTOR, fc_layer_params=(3,))}),
        ((VECTOR, VECTOR), {"preprocessing_combiner": NestMultiply()}),
        ([VECTOR, VECTOR], {"preprocessing_combiner": add_n}),
    ],
)
def test_the_fallback_is_logged_once_for_each_call_site(spec, options, caplog):
    network = EncodingNetwork(spec, fc_layer_params=(4,), **options)
    with caplog.at_level(logging.WARNING):
        parallel, _ = (network.make_parallel(2) for _ in range(2))
    assert type(parallel) is NaiveParallelNetwork
    assert [record.msg for record in caplog.records] == [WARNING]
    assert WARNING in str(caplog.records[0])
    x = torch.randn(5, 6)
    assert parallel(x if spec is VECTOR else (x, x))[0].shape == (5, 2, 4)


@pytest.mark.parametrize(
    ("combiner", "combine"),
    [
        (NestConcat(), lambda a, b: torch.cat([a, b], 1)),
        (NestConcat(dim=0), lambda a, b: torch.cat([a, b], 1)),
        (NestSum(), torch.add),
        (NestSum(average=True, activation=torch.relu_), lambda a, b: ((a + b) / 2).relu()),
        (NestMultiply(torch.tanh), lambda a, b: (a * b).tanh()),
    ],
)
def test_combiners_take_specs_and_tensors_and_are_batched(combiner, combine):
    specs = {"b": VECTOR, "a": VECTOR}
    a, b = randn(5, 6), randn(5, 6)
    single = EncodingNetwork(specs, preprocessing_combiner=combiner)
    torch.testing.assert_close(single({"b": b, "a": a})[0], combine(a, b))
    assert combiner(specs) == single.output_spec
    parallel = ParallelEncodingNetwork(
        specs, 3, preprocessing_combiner=combiner, fc_layer_params=[4]
    ).double()
    assert_matches(parallel, members(parallel), {"a": a, "b": PerMember(randn(5, 3, 6))})
    assert not unbatched(parallel)
    assert parallel.name == "ParallelEncodingNetwork"


def test_preprocessors_of_every_kind():
    linear, inner = nn.Linear(6, 6), EncodingNetwork(VECTOR, fc_layer_params=(2,))
    options = {
        "input_preprocessors": [None, torch.tanh, linear, inner, nn.Embedding(4, 3)],
        "preprocessing_combiner": NestConcat(),
    }
    specs = (*[VECTOR] * 4, TensorSpec((), torch.int64))
    network = EncodingNetwork(specs, **options)
    x, ids = torch.randn(5, 6), torch.randint(4, (5,))
    output, _ = network((x, x, x, x, ids))
    assert network.output_spec == TensorSpec((23,))
    assert torch.equal(output[:, :12], torch.cat([x, x.tanh()], 1))
    assert not torch.allclose(output[:, 12:18], linear(x))
    assert not torch.allclose(output[:, 18:20], inner(x)[0])
    parallel = ParallelEncodingNetwork(specs, 2, **options).double()
    assert_matches(parallel, members(parallel), (*[randn(5, 6)] * 4, ids))
    assert not unbatched(parallel)


@pytest.mark.parametrize("naive", [False, True])
def test_a_singleton_preprocessor_stays_shared(naive):
    shared = EncodingNetwork(VECTOR, fc_layer_params=(3,)).singleton()
    assert shared.copy() is shared
    options = {"input_preprocessors": shared, "fc_layer_params": (4,)}
    if naive:
        parallel = NaiveParallelNetwork(EncodingNetwork(VECTOR, **options), 2)
    else:
        parallel = ParallelEncodingNetwork(VECTOR, 2, **options)
    assert set(shared.parameters()) < set(parallel.parameters())
    for x in (torch.randn(5, 6), torch.randn(5, 2, 6)):
        rows = [x, x] if x.ndim == 2 else x.unbind(1)
        expected = torch.stack([parallel.member(i)(rows[i])[0] for i in range(2)], 1)
        results = [gradients(y, list(shared.parameters())) for y in (parallel(x), expected)]
        torch.testing.assert_close(*results)


def test_output_tensor_spec_only_reshapes():
    spec = BoundedTensorSpec((2, 3), torch.int64)
    network = EncodingNetwork(TensorSpec((6,), torch.float64), spec, fc_layer_params=(6,))
    assert network.output_spec == TensorSpec((2, 3), torch.float64)
    assert network.make_parallel(4)(randn(5, 6))[0].shape == (5, 4, 2, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"output_tensor_spec": TensorSpec((5,))}, ValueError, "6 elements"),
        ({"last_layer_size": 3}, ValueError, "given together"),
        ({"last_activation": identity}, ValueError, "given together"),
        ({"last_use_fc_bn": True}, ValueError, "need last_layer_size"),
        ({"fc_layer_params": 3}, TypeError, "fc_layer_params must be a tuple"),
        ({"fc_layer_params": (0,)}, ValueError, "at least 1"),
        ({"conv_layer_params": ((2, 3, 1),)}, ValueError, r"\(C, H, W\)"),
        ({"input_tensor_spec": TensorSpec((2, 3))}, ValueError, r"\(N,\)"),
        ({"input_tensor_spec": (VECTOR, VECTOR)}, ValueError, "preprocessing_combiner"),
        ({"input_tensor_spec": (6,)}, TypeError, "TensorSpec"),
        ({"input_preprocessors": [None, None]}, ValueError, "2 items"),
        (
            {"input_tensor_spec": TensorSpec((1, 2, 2)), "conv_layer_params": [(2, 3, 1)]},
            ValueError,
            "leaves nothing",
        ),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        EncodingNetwork(**{"input_tensor_spec": VECTOR, **options})


def test_bad_inputs():
    network = EncodingNetwork(VECTOR, fc_layer_params=(4,))
    with pytest.raises(ValueError, match=r"inputs must have shape \[B, 6\], got \[2, 3, 6\]"):
        network(torch.randn(2, 3, 6))
    with pytest.raises(ValueError, match="n must be at least 1"):
        network.make_parallel(0)
    with pytest.raises(TypeError, match="inputs must be a tensor"):
        network.make_parallel(2)([1.0])


class Accumulator(Network):
    def __init__(self, spec, scale=1.0):
        super().__init__(spec, state_spec={"total": spec}, name="Accumulator")
        self.fc, self.scale = nn.Linear(spec.numel, spec.numel), scale

    def forward(self, inputs, state=()):
        total = state["total"] + self.scale * self.fc(inputs)
        return {"sum": total.sum(1), "parts": [total]}, {"total": total}


def test_a_custom_network_loops_silently_with_nested_output_and_state(caplog):
    network = Accumulator(VECTOR, scale=2.0)
    assert network.output_spec == {"sum": TensorSpec(()), "parts": [VECTOR]}
    assert network.training
    assert not network.is_distribution_output
    parallel = network.make_parallel(3).double()
    assert type(parallel) is NaiveParallelNetwork
    assert not caplog.records
    assert parallel.state_spec == {"total": TensorSpec((3, 6))}
    assert parallel.output_spec["sum"].shape == (3,)
    x, state = randn(4, 6), {"total": randn(4, 3, 6)}
    assert_matches(
        parallel, members(parallel), x, PerMember(state), call=lambda *_: parallel(x, state)
    )


def test_copy_rebuilds_from_the_arguments():
    network = Accumulator(VECTOR, 2.0)
    assert network.saved_args == {"spec": VECTOR, "scale": 2.0}
    assert (network.copy().scale, network.copy(scale=3.0).scale) == (2.0, 3.0)
    assert not torch.equal(network.copy().fc.weight, network.fc.weight)
    parallel = EncodingNetwork(VECTOR, fc_layer_params=(4,)).make_parallel(2)
    assert parallel.copy(name="target").name == "target"
    assert parallel.copy(n=3, fc_layer_params=(5,)).output_spec == TensorSpec((3, 5))


def test_linear_heads_on_a_shared_batch():
    initializer = functools.partial(nn.init.uniform_, a=-0.1, b=0.1)
    heads = EncodingNetwork(
        TensorSpec((128,)),
        last_layer_size=66,
        last_activation=identity,
        last_kernel_initializer=initializer,
    ).make_parallel(4)
    assert next(heads.parameters()).abs().max() <= 0.1
    assert_matches(heads.double(), members(heads), randn(2048, 128))

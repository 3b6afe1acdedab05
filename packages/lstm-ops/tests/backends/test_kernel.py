"""The kernels against the plain twin in float64, over shapes, options and thread counts."""

import random

import pytest
import torch

from cuda_backends import CUDA_BACKENDS
from lstm_ops._base.packed_weights import pack
from lstm_ops._base.problem import Operands, Options
from lstm_ops._run.layer import run_layer
from problems import check_half_precision, random_problem, run
from support import on_the_twin


def check(p, options, kernel, threads, kind="LSTM"):
    """Our error against float64 is at most a small multiple of plain torch's."""
    torch.set_num_threads(1)
    with on_the_twin():
        exact, plain = run(p, options, torch.float64, kind), run(p, options, kind=kind)
    for count in threads[:1] if kernel in CUDA_BACKENDS else threads:
        torch.set_num_threads(count)
        results = run(p, options, kind=kind)
        torch.set_num_threads(1)
        for k, (ours, theirs, truth) in enumerate(zip(results, plain, exact, strict=True)):
            allowed = 5 * (theirs - truth).abs().max() + 2e-6 * (1 + truth.abs().max())
            assert ours.shape == truth.shape
            assert (ours - truth).abs().max() <= allowed, f"result {k}, {count} threads"


@pytest.mark.interpret_every(6)
@pytest.mark.parametrize("seed", range(60))
def test_any_combination_of_options(kernel, seed):
    draw = random.Random(seed)
    shape = [draw.choice(c) for c in ([1, 2, 7], [1, 2, 5, 13], [1, 7, 16, 35], [1, 5, 16, 33, 70])]
    check(*random_problem(seed, *shape), kernel, threads=[1, 2])


@pytest.mark.interpret_every(5)
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("kind", ["GRU", "RNN_TANH", "RNN_RELU"])
def test_the_cells_with_one_state(kernel, kind, seed):
    draw = random.Random(seed)
    shape = [draw.choice(c) for c in ([1, 2, 7], [1, 2, 5, 13], [1, 7, 16, 35], [1, 5, 16, 33, 70])]
    check(*random_problem(seed, *shape, kind=kind), kernel, [1, 2], kind)


@pytest.mark.cudnn
@pytest.mark.parametrize("seed", range(8))
def test_few_options(kernel, seed):
    """On CUDA these take the one-launch kernel, and with no masks or peepholes cuDNN."""
    p, options = random_problem(seed, 3, [3, 19][seed % 2], 6, [5, 64, 33][seed % 3], chance=0)
    full, _ = random_problem(seed, *p.x.shape, p.c0.shape[-1], chance=1)
    names = random.Random(seed).sample(["b_ih", "b_hh"], seed % 3)
    names += random.Random(seed).sample(["peephole", "lengths", "reset"], seed % 4)
    p = p._replace(**{name: getattr(full, name) for name in names})
    check(p, options._replace(return_cells=False), kernel, threads=[2])


@pytest.mark.parametrize(("units", "chance"), [(20, 0), (70, 0), (9, 0.5), (20, 1), (260, 1)])
def test_float16_is_close_to_float64(kernel, units, chance):
    check_half_precision(torch.float16, 3, 2, units, chance)


@pytest.mark.interpret_every(0)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 150, 200),  # dot products on the unpacked weights
        (1, 3, 131, 177),
        (6, 2, 40, 190),  # one team that splits the units
        (5, 9, 600, 165),  # more depth than one panel holds
        (45, 30, 20, 40),  # a team per thread, and several chunks in both passes
        (28, 25, 17, 162),  # one team, and several chunks
        (2, 700, 9, 161),  # more rows in a step than in a chunk
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("kind", "chance"), [("LSTM", 0), ("LSTM", 0.5), ("LSTM", 1), ("GRU", 0.5), ("RNN_TANH", 0.5)]
)
@pytest.mark.slow
def test_every_way_of_dividing_the_work(kernel, shape, kind, chance):
    p, options = random_problem(sum(shape), *shape, chance, kind)
    # Among this many values, rounding would put some on the other side of a clip.
    options = options._replace(straight_through=kind == "LSTM", proj_clip=None)
    check(p, options, kernel, [1, 2, 3], kind)


@pytest.mark.interpret_every(6)
@pytest.mark.parametrize("seed", range(6))
def test_packed_weights_give_the_same_results(backend, seed):
    p, options = random_problem(seed, 3, 5, 21, 37, chance=0.6)
    options = options._replace(tf_order=False)
    packed = p._replace(
        w_ih=pack(p.w_ih, 4), w_hh=pack(p.w_hh, 4), w_hr=None if p.w_hr is None else pack(p.w_hr, 1)
    )
    torch.testing.assert_close(run_layer(packed, options)[:3], run_layer(p, options)[:3])


@pytest.mark.interpret_every(0)
@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("units", [40, 170])
def test_results_repeat_bit_for_bit(kernel, threads, units):
    torch.set_num_threads(threads)
    problem = random_problem(0, 12, 20, 30, units, chance=1)
    first = run(*problem)
    run(*random_problem(1, 3, 50, 70, 90, chance=1))  # leaves other values in the scratch memory
    torch.testing.assert_close(run(*problem), first, rtol=0, atol=0)


def test_nan_from_an_earlier_call_reaches_no_later_one(native):
    problem = random_problem(0, 5, 9, 7, 19, chance=1)
    first = run(*problem)
    p, options = random_problem(1, 9, 40, 70, 90, chance=0)
    run(Operands(*(t if t is None else torch.full_like(t, torch.nan) for t in p)), options)
    torch.testing.assert_close(run(*problem), first, rtol=0, atol=0)


def test_activations_are_accurate_over_their_whole_range(native):
    """With c0 = 0 and the input gate open, c is tanh(x); with g = 1 instead, it is sigmoid(x)."""
    magnitudes = torch.cat([torch.logspace(-30, 1.9, 3000), torch.linspace(0, 12, 3000)])
    x = torch.cat([magnitudes, -magnitudes])
    zeros = torch.zeros(len(x), 1)
    for gate, other, function in ((2, 0, torch.tanh), (0, 2, torch.sigmoid)):
        w_ih, bias = torch.eye(4)[:, [gate]], 100 * torch.eye(4)[other]
        p = Operands(x[None, :, None], zeros, zeros, w_ih, torch.zeros(4, 1), b_ih=bias)
        c = run_layer(p, Options())[2][:, 0]
        torch.testing.assert_close(c.double(), function(x.double()), rtol=4e-7, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"w_hh": torch.zeros(20, 4)},
            r"recurrent weight must be .* \[20, 5\] .* got .* \[20, 4\]",
        ),
        ({"b_ih": torch.zeros(20).double()}, "input bias must be torch.float32 .* torch.float64"),
        ({"h0": torch.zeros(3, 5)}, r"h0 must be .* \[2, 5\]"),
        ({"c0": torch.zeros(2, 2, 5)}, r"c0 must be .* \[1, 2, 5\]"),
        ({"lengths": torch.tensor([1, 4])}, r"lengths must be within 0\.\.3, got 4"),
        ({"lengths": torch.tensor([-1, 2])}, "got -1"),
        ({"gate_norm": torch.ones(2, 20)}, "given together"),
    ],
)
def test_nothing_unchecked_reaches_the_pointers(change, message):
    p, options = random_problem(0, 3, 2, 4, 5, chance=0)
    with pytest.raises(ValueError, match=message):
        run_layer(p._replace(**change), options)


@pytest.mark.parametrize("name", Operands._fields[1:])
def test_an_operand_of_the_wrong_size_is_refused(engine, name):
    p, options = random_problem(0, 3, 2, 4, 5, chance=1)
    with pytest.raises(ValueError, match=r"must be torch.* of shape .* got torch.* of shape"):
        run_layer(p._replace(**{name: getattr(p, name)[:-1]}), options)

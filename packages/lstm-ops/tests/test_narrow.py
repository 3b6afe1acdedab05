"""`freeze` with a dtype, and products in bfloat16 under autocast."""

import copy
import io
import pickle
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lstm_ops import GRU, LSTM, RNN, _kernel, freeze
from lstm_ops._backends import choice
from lstm_ops._base.cell import KINDS
from lstm_ops._base.packed_weights import pack_bfloat16, pack_int8
from lstm_ops._base.problem import Operands, Options
from lstm_ops._run.layer import run_layer
from problems import random_problem, run
from support import close, on_the_twin, spread_weights, tensors, with_gradients

DTYPES = [torch.int8, torch.bfloat16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["int8", "bfloat16"])


@pytest.fixture(params=[True, False], ids=["own", "portable"])
def dots(request):
    """With the CPU's dot-product instructions, if it has them, and without."""
    _kernel.allow_dot_instructions(request.param)
    yield
    _kernel.allow_dot_instructions(True)


@each_dtype
@pytest.mark.parametrize(
    ("rows", "depth", "units"),
    [(1, 1, 1), (2, 7, 16), (7, 64, 70), (13, 131, 33), (400, 35, 20), (60, 3001, 17)],
)
def test_products_of_whole_numbers_are_exact(native, dots, dtype, rows, depth, units):
    """Rows at the extremes would saturate a sum of 16 bits."""
    x, w = torch.randint(-127, 128, (rows, depth)), torch.randint(-127, 128, (units, depth))
    x[:, 0] = x[0, :999] = w[0, :999] = 127
    w[-1, :999] = -127
    w_ih = pack_int8(w.to(torch.int8), torch.ones(units), 1)
    w_ih = w_ih if dtype is torch.int8 else pack_bfloat16(w.float(), 1)
    h = torch.zeros(rows, units)

    def rectified(x):
        p = Operands(x[None].float(), h, h, w_ih, torch.zeros(units, units))
        return run_layer(p, Options(), KINDS["RNN_RELU"])[0][0]

    exact = (x @ w.T).float()
    torch.testing.assert_close(rectified(x) - rectified(-x), exact, rtol=2e-7, atol=0)


def test_the_cpus_own_instructions_pass_their_check():
    flags = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else []
    assert choice.has_bfloat16_products() == ("avx512_bf16" in flags)


@each_dtype
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_the_kernels_equal_the_twin_and_stay_near_float32(native, dots, dtype, seed):
    draw = random.Random(seed)
    inputs, units = draw.choice([3, 18, 47]), draw.choice([5, 33, 170])
    make, extras = [
        (LSTM, {}), (GRU, {"zoneout": 0.1}), (RNN, {}), (LSTM, {"proj_size": 4, "peephole": True}),
    ][seed % 4]  # fmt: skip
    layer = make(inputs, units, draw.choice([1, 2]), bidirectional=seed % 3 == 0, **extras).eval()
    x = torch.randn(5, draw.choice([1, 9]), inputs)
    call = {"lengths": torch.randint(1, 6, x.shape[1:2])} if seed % 2 else {}
    frozen = freeze(layer, dtype=dtype)
    with on_the_twin():
        twin, exact = tensors(frozen(x, **call)), tensors(layer(x, **call))
    for ours, theirs, truth in zip(tensors(frozen(x, **call)), twin, exact, strict=True):
        assert ours.dtype is torch.float32
        error = (theirs - truth).abs().mean()
        assert 0 < error < 0.02 * truth.abs().mean()
        assert (ours - theirs).abs().mean() < 0.2 * error  # a tie may round the other way


@each_dtype
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_is_scaled_alone(backend, dtype, value):
    frozen, x = freeze(GRU(20, 20), dtype=dtype), torch.randn(3, 4, 20)
    x[:, 3] = 0
    expected = frozen(x)[0]
    x[1, 0, 5], x[:, 1] = value, x[:, 1] * 1e6
    y = frozen(x)[0]
    close(y[:, 2:], expected[:, 2:], 0)
    assert y[:, 1:].isfinite().all()
    assert value == torch.inf or y[1:, 0].isnan().all()


@pytest.mark.slow
def test_int8_keeps_what_a_trained_model_learnt():
    """It adds up the marked inputs of a sequence. One narrow feature has a large scale."""
    model, head = LSTM(2, 48, 2), nn.Linear(48, 1)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 0.01)

    def error(layer, batch):
        values, marks = torch.randn(12, batch), (torch.rand(12, batch) < 0.3).float()
        sums = head(layer(torch.stack([values, 40 * marks], 2))[0][-1])[:, 0]
        return F.mse_loss(sums, (values * marks).sum(0))

    for _ in range(300):
        optimizer.zero_grad()
        error(model, 64).backward()
        optimizer.step()
    errors = []
    for layer in (model, freeze(model, dtype=torch.int8)):
        torch.manual_seed(1)
        errors.append(error(layer, 2000).item())
    assert errors[0] < 0.4  # of a variance of 3.6
    assert errors[1] == pytest.approx(errors[0], abs=0.005)


def test_outliers_in_a_narrow_first_matrix_cost_little():
    lstm, x = spread_weights(nn.LSTM(40, 128, 3), 0.1), torch.rand(30, 8, 40) ** 8 * 0.5
    lstm.weight_ih_l0.data[:, ::13] *= 40
    frozen = freeze(lstm, dtype=torch.int8)
    assert frozen.state_dict()["weight_ih_l0"].dtype is torch.float32
    assert F.cosine_similarity(frozen(x)[1][0][-1], lstm(x)[1][0][-1]).min() > 0.999


def test_an_int8_state_holds_integers_scales_and_a_version():
    gru = nn.GRU(21, 19)
    state = freeze(gru, dtype=torch.int8).state_dict()
    scales = ["weight_ih_l0_scale", "weight_hh_l0_scale"]
    assert set(state) == {*gru.state_dict(), *scales, "int8_version"}
    integers, scale = state["weight_ih_l0"], state["weight_ih_l0_scale"][:, None]
    assert (integers.dtype, integers.shape, int(state["int8_version"])) == (torch.int8, (57, 21), 1)
    assert (integers.abs().amax(1) == 127).all()
    assert ((integers * scale - gru.weight_ih_l0).abs() <= scale * 0.5001).all()


@each_dtype
@pytest.mark.parametrize("make", [lambda: nn.LSTM(3, 19, 2, proj_size=5), lambda: RNN(9, 6, 2)])
def test_saving_loading_and_copying(dtype, make):
    source, file = make(), io.BytesIO()
    frozen, x = freeze(source, dtype=dtype), torch.randn(4, 2, source.input_size)
    torch.save(frozen.state_dict(), file)
    loaded, from_float, wide = (
        freeze(make(), dtype=dtype),
        freeze(make(), dtype=dtype),
        freeze(make()),
    )
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    from_float.load_state_dict(source.state_dict())
    copies = [copy.deepcopy(frozen).float(), pickle.loads(pickle.dumps(frozen))]
    for twin in (loaded, from_float, *copies):
        close(twin(x), frozen(x), 0)
    wide.load_state_dict(frozen.state_dict())
    close(wide(x), frozen(x), 0.02)
    assert repr(frozen).endswith(f"dtype={dtype})")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"int8_version": torch.tensor(2)}, ValueError, "int8_version must be 1, got 2"),
        ({"weight_hh_l0_scale": None}, TypeError, "weight_hh_l0_scale must be a tensor"),
        ({"weight_hh_l0": torch.zeros(12, 3)}, RuntimeError, r"shape \[12, 4\], got \[12, 3\]"),
        ({"weight_hh_l0": torch.full((12, 4), 0.5)}, ValueError, "must hold int8 values"),
    ],
)
def test_a_bad_state_changes_nothing(change, error, message):
    frozen, other = (freeze(GRU(3, 4), dtype=torch.int8) for _ in range(2))
    before = copy.deepcopy(frozen.state_dict())
    with pytest.raises(error, match=message):
        frozen.load_state_dict(other.state_dict() | change)
    torch.testing.assert_close(frozen.state_dict(), before, rtol=0, atol=0)


@each_dtype
def test_a_narrow_layer_compiles_and_exports(dtype):
    torch.compiler.reset()
    frozen, x = freeze(GRU(9, 10, 2), dtype=dtype), torch.randn(4, 2, 9)
    exported = torch.export.export(frozen, (x,)).module()
    for traced in (exported, torch.compile(frozen, backend="aot_eager", fullgraph=True)):
        close(traced(x), frozen(x), 0)


@pytest.mark.parametrize("base", [LSTM, GRU, nn.LSTM, nn.RNN])
@pytest.mark.parametrize("dtype", [None, torch.int8])
def test_a_forward_that_would_be_left_out_is_refused(base, dtype):
    class Doubled(base):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    with pytest.raises(TypeError, match=r"must not have a forward of its own, .* got Doubled"):
        freeze(Doubled(3, 4), dtype=dtype)


def test_hooks_and_a_forward_on_the_instance_are_not_dropped_silently():
    gru = nn.GRU(3, 4)
    with gru.register_forward_hook(lambda *_: None), pytest.warns(UserWarning, match="left out"):
        freeze(gru)
    gru.forward = lambda x: 2 * nn.GRU.forward(gru, x)[0]
    with pytest.raises(TypeError, match="forward of its own"):
        freeze(gru)


def test_an_int8_state_that_was_cast_to_floats_loads():
    frozen, other = (freeze(GRU(3, 4), dtype=torch.int8) for _ in range(2))
    frozen.load_state_dict({key: value.float() for key, value in other.state_dict().items()})
    torch.testing.assert_close(frozen.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_bad_dtypes():
    with pytest.raises(ValueError, match=r"None, torch.int8 or torch.bfloat16, got torch.float16"):
        freeze(LSTM(3, 4), dtype=torch.float16)
    with pytest.raises(ValueError, match="weight_ih_l0 must be finite"):
        freeze(spread_weights(LSTM(3, 4), torch.inf), dtype=torch.int8)
    with pytest.raises(TypeError, match="weight_ih_l0 must be real"):
        freeze(LSTM(3, 4, dtype=torch.complex64), dtype=torch.int8)
    with pytest.raises(ValueError, match=r"torch.float32, got torch.float64"):
        freeze(LSTM(3, 4).double(), dtype=torch.int8)(torch.zeros(1, 1, 3).double())


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(
    "shape", [(1, 3, 1, 2), (7, 5, 35, 33), (5, 9, 1100, 165), (45, 31, 20, 40), (2, 700, 9, 70)]
)
@pytest.mark.slow
def test_both_passes_with_bfloat16_products(native, dots, kind, shape):
    p, options = random_problem(sum(shape), *shape, 0.3, kind)
    p = p._replace(gate_norm=None, cell_norm=None)
    options = options._replace(cell_clip=None, proj_clip=None)
    exact = run(p, options, kind=kind)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        results = run(p, options._replace(bfloat16_products=True), kind=kind)
        assert not torch.equal(results[0], exact[0])
        for ours, truth in zip(results, exact, strict=True):
            assert (ours - truth).norm() <= 0.02 * truth.norm() + 1e-3


def test_autocast_is_as_accurate_as_torchs():
    ours, x = LSTM(64, 128, 2), torch.randn(20, 8, 64, requires_grad=True)
    theirs = nn.LSTM(64, 128, 2)
    theirs.load_state_dict(ours.state_dict())
    exact = with_gradients(theirs(x), [x, *theirs.parameters()])
    with torch.autocast("cpu", torch.bfloat16):
        results = ours(x)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # it may lack bfloat16
        peer = with_gradients(theirs.bfloat16()(x.bfloat16()), [x, *theirs.parameters()])
    assert {t.dtype for t in tensors(results)} == {torch.bfloat16}
    actual = with_gradients(results, [x, *ours.parameters()])
    for mine, other, truth in zip(actual, peer, exact, strict=True):
        assert (mine - truth).norm() <= 1.1 * (other - truth).norm()

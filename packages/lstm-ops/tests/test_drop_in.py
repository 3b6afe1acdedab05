"""`LSTM` against `nn.LSTM`."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lstm_ops import LSTM, freeze
from support import close, spread_weights, tensors, with_gradients

# torch remarks on its own slow path.
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")


def twins(*args, **kwargs):
    theirs = spread_weights(nn.LSTM(*args, **kwargs))
    ours = LSTM(*args, **kwargs)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.cudnn
@pytest.mark.interpret_every(19)
@pytest.mark.parametrize("form", ["batched", "unbatched", "strided", "packed", "sorted"])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_every_argument_and_input_form(backend, seed, form):
    draw = random.Random(seed)
    layers, both, proj, first = (draw.choice(c) for c in ([1, 3], [0, 1], [0, 4], [False, True]))
    dropout = draw.choice([0, 0.4]) if layers > 1 else 0
    if backend == "cudnn":  # where nn.LSTM's masks are cuDNN's own
        dropout = 0
    pair = twins(5, 7, layers, seed % 3 > 0, first, dropout, bool(both), proj)
    x = torch.randn(4, 6, 5) if first else torch.randn(6, 4, 5)
    x = {"unbatched": x[0], "strided": x.permute(2, 1, 0).contiguous().permute(2, 1, 0)}.get(
        form, x
    )
    outer = (layers * (1 + both), *([] if form == "unbatched" else [4]))
    state = [torch.randn(*outer, width, requires_grad=True) for width in (proj or 7, 7)]
    given = x.requires_grad_()

    results = []
    for lstm in pair:
        if form in ("packed", "sorted"):
            lengths = [6, 3, 3, 1] if form == "sorted" else [3, 6, 1, 3]
            given = pack_padded_sequence(x, lengths, first, enforce_sorted=form == "sorted")
        torch.manual_seed(seed)  # the dropout masks agree too
        output, final = lstm(given, tuple(state) if seed % 2 else None)
        assert type(output) is type(given)
        padded = output if torch.is_tensor(output) else pad_packed_sequence(output)[0]
        inputs = [x, *lstm.parameters(), *(state if seed % 2 else [])]
        results.append(with_gradients((padded, final), inputs))
    close(*results, 5e-5)


@pytest.mark.parametrize("extras", [{}, {"peephole": True, "layer_norm": True}])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"bidirectional": True, "proj_size": 2}])
def test_the_same_seed_draws_the_same_weights(options, extras):
    torch.manual_seed(3)
    theirs = nn.LSTM(3, 4, 2, **options).state_dict()
    torch.manual_seed(3)
    ours = LSTM(3, 4, 2, **options, **extras).state_dict()
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, rtol=0, atol=0)
    if not extras:
        assert list(ours) == list(theirs)
        nn.LSTM(3, 4, 2, **options).load_state_dict(ours)


def test_the_rest_of_the_interface():
    ours, theirs = twins(3, 4, 2, batch_first=True, proj_size=2)
    ours.flatten_parameters()
    close(ours.all_weights, theirs.all_weights, 0)
    assert repr(ours) == "LSTM(3, 4, num_layers=2, batch_first=True, proj_size=2)"
    with pytest.warns(UserWarning, match="does nothing with num_layers=1"):
        LSTM(3, 4, dropout=0.5)


@pytest.mark.slow
def test_lengths_equal_packing_and_hide_the_padding(backend):
    ours, theirs = twins(3, 20, 2, bidirectional=True)
    lengths = torch.tensor([2, 7, 1, 5, 7, 3, 4, 4, 6])
    x = torch.randn(8, 9, 3)
    x[torch.arange(8)[:, None] >= lengths] = torch.nan
    x.requires_grad_()
    packed, state = theirs(pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False))
    expected = (pad_packed_sequence(packed, total_length=8)[0], state)
    close(
        with_gradients(ours(x, lengths=lengths), [x, *ours.parameters()]),
        with_gradients(expected, [x, *theirs.parameters()]),
        1e-4,
    )


@pytest.mark.interpret_every(3)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
@pytest.mark.parametrize("where", ["x", "c0", "h0", "bias", "weight"])
@pytest.mark.slow
def test_nan_and_infinity_propagate_as_in_torch(backend, where, value):
    ours, _ = twins(3, 5)
    x, h0, c0 = torch.randn(4, 2, 3), torch.randn(1, 2, 5), torch.randn(1, 2, 5)
    target = {"x": x[1], "c0": c0, "h0": h0, "bias": ours.bias_ih_l0, "weight": ours.weight_ih_l0}
    target[where].data.view(-1)[1] = value
    theirs = nn.LSTM(3, 5).double()  # torch's own loop: oneDNN has rules of its own
    theirs.load_state_dict(ours.state_dict())
    x.requires_grad_()
    actual = with_gradients(ours(x, (h0, c0)), [x, *ours.parameters()])
    wide = theirs(x.double(), (h0.double(), c0.double()))
    expected = with_gradients(wide, [x, *theirs.parameters()])
    if value == 1e30:  # float32 saturates the gates that float64 only nearly does
        actual, expected = actual[:3], expected[:3]
    torch.testing.assert_close(
        actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True, check_dtype=False
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_float32_rounded_once(native, dtype, kernel_calls):
    lstm = LSTM(3, 8, 2, dtype=dtype, peephole=True, zoneout=0.1).eval()
    x = torch.randn(5, 2, 3, dtype=dtype, requires_grad=True)
    results = tensors(lstm(x))
    results[0].sum().backward()
    assert kernel_calls == ["forward"] * 2 + ["backward"] * 2
    assert x.grad.dtype == lstm.weight_hh_l0.grad.dtype == dtype
    expected = [t.to(dtype) for t in tensors(lstm.float()(x.float()))]
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.cpu_only
def test_float16_autocast_computes_in_float32(backend):
    lstm, x = LSTM(3, 8, 2), torch.randn(5, 2, 3).half()
    state = (torch.randn(2, 2, 8), torch.randn(2, 2, 8))
    with torch.autocast("cpu", torch.float16):
        results = tensors(lstm(x, state))
    expected = [t.half() for t in tensors(lstm(x.float(), state))]
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_float64_and_other_devices_use_the_twin(kernel_calls):
    ours, theirs = (lstm.double() for lstm in twins(3, 4))
    x = torch.randn(5, 2, 3, dtype=torch.float64)
    close(ours(x), theirs(x), 1e-12)
    assert ours.to("meta")(x.to("meta"), lengths=[1, 2])[0].shape == (5, 2, 4)
    assert kernel_calls == []


@pytest.mark.cudnn
def test_weights_changed_in_place_are_seen_at_once(backend):
    ours, theirs = twins(3, 4)
    x = torch.randn(5, 2, 3)
    ours(x)
    for lstm in (ours, theirs):
        lstm.weight_hh_l0.data.add_(1)
    close(ours(x), theirs(x))


@pytest.mark.interpret_every(0)
def test_freeze_is_a_snapshot(backend):
    options = {"bidirectional": True, "proj_size": 3, "peephole": True, "layer_norm": True}
    lstm = LSTM(5, 19, 2, dropout=0.5, zoneout=0.2, **options)
    frozen, x = freeze(lstm).train(), torch.randn(4, 3, 5)
    expected, saved = lstm.eval()(x, lengths=[4, 0, 2]), frozen.state_dict()
    torch.testing.assert_close(saved, lstm.state_dict(), rtol=0, atol=0)
    spread_weights(lstm)
    close(frozen(x, lengths=[4, 0, 2]), expected)
    assert list(frozen.parameters()) == []
    frozen.load_state_dict(lstm.state_dict())
    close(frozen(x), lstm(x))
    with pytest.raises(ValueError, match="a frozen LSTM has no gradient"):
        frozen(x.requires_grad_())


MODEL, X, H = LSTM(3, 4), torch.zeros(5, 2, 3), torch.zeros(1, 2, 4)
PACKED = pack_padded_sequence(X, [5, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: LSTM(0, 4), ValueError, "input_size must be at least 1, got 0"),
        (lambda: LSTM(3, 4.0), TypeError, "hidden_size must be an int, got 4.0"),
        (lambda: LSTM(3, 4, bias=1), TypeError, "bias must be a bool"),
        (lambda: LSTM(3, 4, 2, dropout=1.5), ValueError, r"dropout must be within \[0, 1\]"),
        (lambda: LSTM(3, 4, 2, dropout="0"), ValueError, "dropout must be a number, got '0'"),
        (lambda: LSTM(3, 4, proj_size=4), ValueError, "proj_size must be below hidden_size=4"),
        (lambda: LSTM(3, 4, cell_clip=0), ValueError, "cell_clip must be positive"),
        (lambda: LSTM(3, 4, zoneout=(0.1,)), TypeError, "zoneout must be a pair"),
        (lambda: LSTM(3, 4, zoneout=float("nan")), ValueError, "zoneout must be within"),
        (lambda: MODEL(X.numpy()), TypeError, "input must be a tensor, got ndarray"),
        (lambda: MODEL(X[..., :2]), ValueError, r"input_size=3, got shape \[5, 2, 2\]"),
        (lambda: MODEL(X.long()), ValueError, "torch.float32, got torch.int64"),
        (lambda: MODEL(X.to("meta")), ValueError, "input must be on cpu like the weights"),
        (lambda: MODEL(X, H), TypeError, r"hx must be a pair \(h_0, c_0\), got Tensor"),
        (lambda: MODEL(X, (H, H[0])), ValueError, r"c_0 must have shape \[1, 2, 4\], got \[2, 4\]"),
        (lambda: MODEL(X, (H, None)), TypeError, "c_0 must be a tensor, got NoneType"),
        (lambda: MODEL(X, (H.double(), H)), ValueError, "h_0 must have the weights'"),
        (lambda: MODEL(X, lengths=[1, 6]), ValueError, r"lengths must be within 0\.\.5"),
        (lambda: MODEL(X, lengths="12"), TypeError, "lengths must be a tensor"),
        (lambda: MODEL(X, reset=torch.zeros(2, 5)), ValueError, r"reset .* \[5, 2\], got \[2, 5\]"),
        (lambda: MODEL(X, reset=X[..., 0] + 0.5), ValueError, "only 0 and 1, got 0.5"),
        (lambda: MODEL(PACKED, lengths=[5, 1]), ValueError, "lengths must be None for a Packed"),
        (lambda: freeze(nn.Linear(3, 4)), TypeError, "must be an lstm_ops.LSTM"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_subclass_may_keep_a_module_under_the_name_of_a_setting():
    class Normed(LSTM):
        def __init__(self):
            super().__init__(3, 4)
            self.layer_norm = torch.nn.LayerNorm(4)

    model = Normed()
    assert model.layer_norm(model(torch.ones(2, 1, 3))[0]).shape == (2, 1, 4)

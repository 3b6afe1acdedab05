"""`GRU` and `RNN` against torch's."""

import copy
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import grad, jvp, vmap
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lstm_ops import GRU, RNN, freeze, keras_weights, load_keras_weights, load_torch, to_torch
from support import close, spread_weights, with_gradients

CLASSES = {
    "gru": (GRU, nn.GRU),
    "tanh": (RNN, nn.RNN),
    "relu": (partial(RNN, nonlinearity="relu"), partial(nn.RNN, nonlinearity="relu")),
}
each_kind = pytest.mark.parametrize("kind", CLASSES)


def twins(kind, *args, **kwargs):
    ours, theirs = (make(*args, **kwargs) for make in CLASSES[kind])
    ours.load_state_dict(spread_weights(theirs, 0.3).state_dict())
    return ours, theirs


@pytest.mark.cudnn
@pytest.mark.interpret_every(11)
@pytest.mark.parametrize("form", ["batched", "unbatched", "packed"])
@pytest.mark.parametrize("seed", range(6))
@each_kind
@pytest.mark.slow
def test_every_argument_and_input_form(backend, kind, seed, form):
    draw = random.Random(seed)
    layers, both, first = (draw.choice(c) for c in ([1, 3], [False, True], [False, True]))
    dropout = draw.choice([0, 0.4]) if layers > 1 and backend != "cudnn" else 0
    settings = {"bias": seed % 3 > 0, "batch_first": first, "bidirectional": both}
    pair = twins(kind, 5, 7, layers, dropout=dropout, **settings)
    x = torch.randn(4, 6, 5) if first else torch.randn(6, 4, 5)
    given = x = (x[0] if form == "unbatched" else x).requires_grad_()
    state = torch.randn(layers * (1 + both), *[4] * (form != "unbatched"), 7, requires_grad=True)
    results, without_gradients = [], []
    for layer in pair:
        if form == "packed":
            given = pack_padded_sequence(x, [3, 6, 1, 3], first, enforce_sorted=False)
        torch.manual_seed(seed)  # the dropout masks agree too
        output, final = layer(given, state if seed % 2 else None)
        assert type(output) is type(given)
        padded = output if torch.is_tensor(output) else pad_packed_sequence(output)[0]
        inputs = [x, *layer.parameters(), *[state] * (seed % 2)]
        results.append(with_gradients((padded, final), inputs))
        with torch.no_grad():
            without_gradients.append(layer.eval()(given, state if seed % 2 else None))
    close(*results, 5e-5)
    close(*without_gradients)


@each_kind
def test_the_same_seed_draws_the_same_weights(kind):
    states = []
    for make in CLASSES[kind]:
        torch.manual_seed(3)
        layer = make(3, 4, 2, bidirectional=True)
        states.append((layer.state_dict(), list(layer.state_dict()), layer.mode, layer.all_weights))
    assert states[0][1:3] == states[1][1:3]
    torch.testing.assert_close(states[0][::3], states[1][::3], rtol=0, atol=0)


def test_repr():
    assert repr(GRU(3, 4, 2, batch_first=True)) == "GRU(3, 4, num_layers=2, batch_first=True)"
    assert repr(RNN(3, 4, 1, "relu")) == "RNN(3, 4, nonlinearity='relu')"


@pytest.mark.interpret_every(2)
@each_kind
def test_lengths_and_resets_equal_running_each_piece(backend, kind):
    ours, theirs = twins(kind, 3, 20, bidirectional=True)
    x, lengths, cuts = torch.randn(6, 3, 3), [6, 4, 5], [2, 3, 1]
    x[torch.arange(6)[:, None] >= torch.tensor(lengths)] = torch.nan
    reset = torch.arange(6)[:, None] == torch.tensor(cuts)
    x.requires_grad_()
    rows = [
        torch.cat([theirs(x[:cut, b])[0], theirs(x[cut:end, b])[0], x.new_zeros(6 - end, 40)])
        for b, (cut, end) in enumerate(zip(cuts, lengths, strict=True))
    ]
    close(
        with_gradients(ours(x, lengths=lengths, reset=reset)[0], [x, *ours.parameters()]),
        with_gradients(torch.stack(rows, 1), [x, *theirs.parameters()]),
        1e-4,
    )


def test_recurrent_dropout_and_zoneout_follow_their_equations(backend):
    gru, x = spread_weights(GRU(3, 5, recurrent_dropout=0.5, zoneout=0.3)), torch.randn(4, 2, 3)
    torch.manual_seed(1)
    actual = gru(x)[0]
    torch.manual_seed(1)
    mask, keeps = (torch.rand(2, 5) >= 0.5) * 2.0, torch.rand(4, 2, 5) < 0.3
    (w_ih, w_hh, b_ih, b_hh), h, steps = gru.all_weights[0], torch.zeros(2, 5), []
    for step, keep in zip(x, keeps, strict=True):
        of_x, of_h = (step @ w_ih.T + b_ih).chunk(3, 1), ((h * mask) @ w_hh.T + b_hh).chunk(3, 1)
        r, z = ((of_x[k] + of_h[k]).sigmoid() for k in (0, 1))
        h = torch.where(keep, h, (1 - z) * (of_x[2] + r * of_h[2]).tanh() + z * h)
        steps.append(h)
    close(*(with_gradients(y, gru.parameters()) for y in (actual, torch.stack(steps))))


@pytest.mark.interpret_every(3)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@each_kind
def test_nan_and_infinity_stay_in_their_row(backend, kind, value):
    (ours, theirs), x = twins(kind, 3, 5), torch.randn(4, 2, 3)
    x[1, 0, 1] = value
    torch.testing.assert_close(ours(x), theirs(x), equal_nan=True)


@pytest.mark.cudnn
@pytest.mark.interpret_every(3)
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
@each_kind
def test_second_derivatives_and_transforms(engine, kind):
    def results(layer, x):
        def loss(x):
            return layer(x)[0].square().sum()

        penalty = grad(lambda x: grad(loss)(x).square().sum())(x)
        rows = torch.stack([grad(loss)(row) for row in x])
        mapped = vmap(grad(loss))(x) if isinstance(layer, GRU | RNN) else rows
        return penalty, mapped, jvp(loss, (x,), (x,))[1]

    ours, x = twins(kind, 3, 4, 2)[0], torch.randn(3, 2, 3)
    with torch.device("cpu"):  # cuDNN has none of these
        expected = results(to_torch(ours).cpu().double(), x.cpu().double())
    close(results(ours, x), expected, 1e-4)


@pytest.mark.interpret_every(3)
@each_kind
@pytest.mark.slow
def test_compile_and_export_serve_any_size(engine, kind):
    torch.compiler.reset()
    ours, theirs = twins(kind, 3, 4, 2, bidirectional=True)
    free = torch.export.Dim.DYNAMIC
    exported = torch.export.export(
        ours, (torch.randn(6, 4, 3),), dynamic_shapes=[{0: free, 1: free}]
    )
    x = torch.randn(5, 2, 3, requires_grad=True)
    expected = with_gradients(theirs(x), [x, *theirs.parameters()])
    for traced in (torch.compile(ours, backend="aot_eager", fullgraph=True), exported.module()):
        close(with_gradients(traced(x), [x, *traced.parameters()]), expected, 1e-4)


@each_kind
def test_copies_and_conversions(kind):
    (ours, theirs), x = twins(kind, 3, 4, 2, bidirectional=True), torch.randn(4, 2, 3)
    loaded, from_keras = (CLASSES[kind][0](3, 4, 2, bidirectional=True) for _ in range(2))
    load_torch(loaded, theirs)
    load_keras_weights(from_keras, keras_weights(ours))
    copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), freeze(ours), freeze(theirs)]
    for layer in (*copies, to_torch(ours), loaded, from_keras):
        close(layer(x), theirs(x))
    assert type(to_torch(ours)) is type(theirs)


def test_keras_arrays_follow_its_equations():
    kernel, recurrent, bias = (np.random.default_rng(0).normal(size=(n, 12)) for n in (3, 4, 2))
    gru, x, h = GRU(3, 4, dtype=torch.float64), torch.randn(5, 2, 3).double(), np.zeros((2, 4))
    load_keras_weights(gru, [kernel, recurrent, bias])
    for step in x.numpy():
        of_x, of_h = (
            np.split(step @ kernel + bias[0], 3, 1),
            np.split(h @ recurrent + bias[1], 3, 1),
        )
        z, r = (1 / (1 + np.exp(-of_x[k] - of_h[k])) for k in (0, 1))
        h = z * h + (1 - z) * np.tanh(of_x[2] + r * of_h[2])
    close(gru(x)[1][0], torch.from_numpy(h), 1e-12)
    np.testing.assert_array_equal(
        np.vstack(keras_weights(gru)), np.vstack([kernel, recurrent, bias])
    )


MODEL, X, H = GRU(3, 4), torch.zeros(5, 2, 3), torch.zeros(1, 2, 4)
KERAS = [np.zeros((3, 12)), np.zeros((4, 12))]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GRU(0, 4), ValueError, "input_size must be at least 1, got 0"),
        (lambda: GRU(3, 4, zoneout=2), ValueError, r"zoneout must be within \[0, 1\]"),
        (lambda: RNN(3, 4, 1, "gelu"), ValueError, "must be 'tanh' or 'relu', got 'gelu'"),
        (lambda: MODEL(X[..., :2]), ValueError, r"input_size=3, got shape \[5, 2, 2\]"),
        (lambda: MODEL(X, (H, H)), TypeError, "hx must be a tensor, got tuple"),
        (lambda: MODEL(X, H[0]), ValueError, r"hx must have shape \[1, 2, 4\], got \[2, 4\]"),
        (lambda: MODEL(X, H.double()), ValueError, "hx must have the weights'"),
        (lambda: MODEL(X, lengths=[1, 6]), ValueError, r"lengths must be within 0\.\.5"),
        (lambda: load_torch(MODEL, nn.LSTM(3, 4)), TypeError, "must be a torch.nn.GRU, got LSTM"),
        (lambda: load_torch(RNN(3, 4, 1, "relu"), nn.RNN(3, 4)), ValueError, "mode=RNN_RELU"),
        (lambda: load_keras_weights(MODEL, [*KERAS, np.zeros(12)]), ValueError, "reset_after=True"),
        (lambda: load_keras_weights(MODEL, [*KERAS, np.zeros((3, 12))]), ValueError, "two rows"),
        (lambda: to_torch(GRU(3, 4, zoneout=0.1)), ValueError, "zoneout, which nn.GRU"),
    ],
)
@pytest.mark.parametrize("with_grad", [False, True])
def test_bad_input(call, error, message, with_grad):
    with pytest.raises(error, match=message), torch.set_grad_enabled(with_grad):
        call()

"""Weights to and from TensorFlow, Keras and `nn.LSTM`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from lstm_ops import (
    LSTM,
    BasicLSTMCell,
    LSTMBlockCell,
    LSTMBlockFusedCell,
    LSTMCell,
    MultiRNNCell,
    dynamic_rnn,
    keras_weights,
    load_keras_weights,
    load_tf_variables,
    load_torch,
    tf_variables,
    to_torch,
)
from support import close, spread_weights

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")
SECOND = "rnn/multi_rnn_cell/cell_1/lstm_cell/"


def stack(**options):
    width = options.get("num_proj", 4)
    cells = [LSTMCell(4, forget_bias=0.7, input_size=n, **options) for n in (3, width)]
    return spread_weights(MultiRNNCell(cells))


def outputs(module, x):
    is_cell = not isinstance(module, LSTM | nn.LSTM)
    return dynamic_rnn(module, x, time_major=True)[0] if is_cell else module(x)[0]


def test_tf_variables_load_under_any_cell_name_and_scope():
    source, x = spread_weights(BasicLSTMCell(4, input_size=3)), torch.randn(5, 2, 3)
    named = tf_variables(source, "model/fw")
    assert list(named) == ["model/fw/basic_lstm_cell/kernel", "model/fw/basic_lstm_cell/bias"]
    for name in ("basic_lstm_cell", "lstm_cell", "lstm_fused_cell"):
        arrays = {
            f"{k.replace('basic_lstm_cell', name)}:0": v.detach().numpy() for k, v in named.items()
        }
        cell = LSTMBlockFusedCell(4)
        load_tf_variables(cell, arrays | {"global_step": np.int64(9)}, scope="model/fw")
        close(cell(x)[0], outputs(source, x), 0)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (SECOND + "bias", None, f"missing {SECOND}bias; it has rnn/multi_rnn_cell/cell_0"),
        (SECOND + "bias", np.zeros(15), rf"{SECOND}bias must have shape \[16\], got \[15\]"),
        (SECOND + "kernel", np.zeros((7, 16)), rf"{SECOND}kernel must have shape \[8, 16\]"),
        (SECOND + "bias", np.array(["a"]), f"{SECOND}bias must be an array of floats"),
        (SECOND + "w_i_diag", np.zeros(4), "w_i_diag, but cell was built without it"),
        (SECOND.replace("1", "2") + "bias", np.zeros(16), "but cell has 2 layers"),
    ],
)
def test_a_bad_variable_is_named_and_nothing_changes(name, value, message):
    cell = stack()
    before = copy.deepcopy(cell.state_dict())
    variables = {k: v for k, v in (tf_variables(stack()) | {name: value}).items() if v is not None}
    with pytest.raises((ValueError, TypeError), match=message):
        load_tf_variables(cell, variables)
    torch.testing.assert_close(cell.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        stack,
        lambda: stack(num_proj=2),
        lambda: LSTMBlockCell(4, input_size=3),
        lambda: LSTM(3, 4, 2, False, True, bidirectional=True),
    ],
)
def test_to_torch_and_back(make):
    module, x = spread_weights(make()), torch.randn(5, 2, 3)
    rng_state = torch.get_rng_state()
    converted = to_torch(module)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert type(converted) is nn.LSTM
    close(outputs(converted, x), outputs(module, x))
    load_torch(module, spread_weights(converted))
    close(outputs(module, x), outputs(converted, x))


def test_torch_weights_size_a_cell_and_need_no_bias():
    source, cell, x = nn.LSTM(3, 4, bias=False), LSTMBlockCell(4), torch.randn(5, 2, 3)
    load_torch(cell, source)
    close(outputs(cell, x), outputs(source, x))


def keras_layer(x, kernel, recurrent_kernel, bias):
    """Keras's equations, in NumPy."""
    h = c = np.zeros((x.shape[1], len(recurrent_kernel)))
    ys = []
    for step in x:
        i, f, g, o = np.split(step @ kernel + h @ recurrent_kernel + bias, 4, axis=1)
        c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
        ys.append(h)
    return np.stack(ys)


@pytest.mark.parametrize("make", [stack, lambda: LSTM(3, 4, 2)])
def test_keras_arrays(make):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(3, 16), (4, 16), 16, (4, 16), (4, 16), 16]]
    module, x = make(), torch.randn(5, 2, 3)
    load_keras_weights(module, arrays)
    expected = keras_layer(keras_layer(x.numpy(), *arrays[:3]), *arrays[3:])
    close(outputs(module, x), torch.from_numpy(expected))
    for back, array in zip(keras_weights(module), arrays, strict=True):
        np.testing.assert_allclose(back, array, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: load_torch(m, nn.LSTM(3, 4)), "expected 2 layers and directions, got 1"),
        (lambda m: load_torch(m, nn.LSTM(3, 5, 2)), r"weight_ih of layer 0.* \[16, 3\], got \[20"),
        (lambda m: load_torch(m, nn.LSTM(3, 4, bidirectional=True)), "bidirectional=False"),
        (lambda m: load_keras_weights(m, keras_weights(m)[:5]), "for each of 2 layers"),
        (lambda m: load_keras_weights(m, keras_weights(stack())[:3] * 2), "weight_ih of layer 1"),
        (lambda m: load_torch(LSTM(3, 4, bias=False), nn.LSTM(3, 4)), "bias_ih .* None, got"),
        (lambda m: to_torch(stack(use_peepholes=True, cell_clip=1)), "uses peepholes, cell_clip"),
        (lambda m: to_torch(LSTM(3, 4, layer_norm=True)), "uses layer_norm"),
        (lambda m: to_torch(MultiRNNCell([m, LSTMCell(5, input_size=4)])), "differ in size"),
        (lambda m: load_torch(LSTM(3, 4), nn.LSTM(3, 4, batch_first=True)), "batch_first=False"),
        (
            lambda m: load_torch(MultiRNNCell([m.cells[1]] * 2), nn.LSTM(4, 4, 2)),
            "share one kernel",
        ),
        (lambda m: load_torch(weight_norm(LSTM(3, 4), "weight_hh_l0"), nn.LSTM(3, 4)), "computed"),
        (lambda m: load_torch(weight_norm(stack().cells[0], "kernel"), nn.LSTM(3, 4)), "computed"),
        (lambda m: to_torch(LSTMBlockCell(4)), "no size yet"),
        (lambda m: keras_weights(stack(num_proj=2)), "Keras has no projection"),
    ],
)
def test_what_cannot_be_converted_is_refused_whole(call, message):
    module = stack()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=message):
        call(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)

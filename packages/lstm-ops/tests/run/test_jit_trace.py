"""`torch.jit.trace` with its defaults, which trace twice and compare the graphs."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.jit._serialization import load, save
from torch.jit._trace import trace  # later releases of torch have no public name for it
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lstm_ops import GRU, LSTM, BasicLSTMCell, LSTMCell, MultiRNNCell, dynamic_rnn, freeze, to_torch
from support import close, on_the_twin, run_python, spread_weights, with_gradients

pytestmark = pytest.mark.filterwarnings(
    r"ignore:`torch\.jit\.\w+` is",
    "ignore:Converting a tensor to a Python boolean",  # pytest drops the package's own filter
    "ignore:LSTM with projections is not supported",
)


class Calling(nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, x, lengths):
        return self.call(self.module, x, lengths)


def inputs(steps, batch, dtype=torch.float32):
    lengths = torch.arange(batch, device="cpu") * 2 % steps + 1
    return torch.randn(steps, batch, 4, dtype=dtype), lengths


def packed(lstm, x, lengths):
    y, state = lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))
    return pad_packed_sequence(y)[0], state


AS_TORCH = {
    "batched": lambda lstm, x, _: lstm(x),
    "unbatched": lambda lstm, x, _: lstm(x[0]),
    "continued": lambda lstm, x, _: lstm(x, lstm(x)[1]),
    "packed": packed,
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("call", AS_TORCH.values(), ids=AS_TORCH)
@pytest.mark.slow
def test_a_trace_equals_torch_at_other_sizes_and_trains(backend, call, dtype):
    ours = LSTM(4, 5, 2, bidirectional=True, proj_size=3, dtype=dtype)
    theirs = to_torch(spread_weights(ours))
    traced = trace(Calling(ours, call), inputs(6, 3, dtype))
    for sizes in [(9, 2), (2, 5), (7, 4)]:  # the third call runs an optimised graph
        args = inputs(*sizes, dtype)
        actual = with_gradients(traced(*args), ours.parameters())
        close(actual, with_gradients(call(theirs, *args), theirs.parameters()), 1e-4)


def stack():
    return MultiRNNCell([LSTMCell(5, True, num_proj=3, input_size=4), LSTMCell(2, input_size=3)])


BEYOND_TORCH = {
    "options": (
        lambda: LSTM(4, 5, peephole=True, cell_clip=0.4, layer_norm=True, zoneout=0.1),
        lambda m, x, lengths: m(x, lengths=lengths, reset=x[..., 0] > 0, return_cells=True),
    ),
    "frozen": (lambda: freeze(LSTM(4, 5)), lambda m, x, _: m(x)),
    "dynamic_rnn": (stack, lambda m, x, lengths: dynamic_rnn(m, x, lengths, time_major=True)),
    "one step": (stack, lambda m, x, _: m(x[0])),
    "zero_state": (stack, lambda m, x, _: m(x[0], m.zero_state(x.shape[1]))),
    "activation": (
        lambda: BasicLSTMCell(5, activation=torch.relu, input_size=4),
        lambda m, x, _: m(x[0]),
    ),
}


@pytest.mark.parametrize(("make", "call"), BEYOND_TORCH.values(), ids=BEYOND_TORCH)
def test_a_saved_trace_keeps_what_torch_lacks(make, call):
    model, file = Calling(spread_weights(make()), call).eval(), io.BytesIO()
    save(trace(model, inputs(6, 3)), file)
    args = inputs(9, 2)
    actual = load(io.BytesIO(file.getvalue()))(*args)
    with on_the_twin():
        close(actual, model(*args))


def test_a_version_1_trace_opens_and_trains():
    stored = load(Path(__file__).parents[1] / "fixtures" / "trace-v1" / "lstm.pt")
    stock, x = nn.LSTM(4, 5, 2, bidirectional=True), torch.randn(9, 2, 4)
    stock.load_state_dict(stored.state_dict())
    stored.to(x.device)
    close(*(with_gradients(lstm(x), lstm.parameters()) for lstm in (stored, stock)))


@pytest.mark.cudnn
def test_a_trace_on_cuda(cuda_path):
    lstm, x = LSTM(4, 5), torch.randn(3, 2, 4)
    actual = with_gradients(trace(lstm, torch.randn(2, 1, 4))(x), lstm.parameters())
    with on_the_twin():
        close(actual, with_gradients(lstm(x), lstm.parameters()))


def test_a_trace_made_without_gradients_trains_on_one_pass_each_way(kernel_calls):
    lstm, x = LSTM(4, 5), torch.randn(6, 3, 4)
    with torch.no_grad():
        traced = trace(lstm, x)
    kernel_calls.clear()
    traced(x)[0].sum().backward()
    assert kernel_calls == ["forward", "backward"]


@pytest.mark.slow
def test_tracing_gives_no_tracer_warning():
    source = """
        import warnings, torch, lstm_ops
        warnings.filterwarnings("ignore", "`torch.jit")
        x = torch.randn(6, 3, 4)
        print(len(torch.jit._trace.trace(lstm_ops.LSTM(4, 5), x)(x)[0]))
    """
    assert run_python(source) == ["6"]


@pytest.mark.parametrize("make", [GRU, lambda *sizes: freeze(GRU(*sizes), dtype=torch.int8)])
def test_other_cells_and_narrow_weights_are_traced_for_any_size(make):
    layer, x = make(4, 5, 2), torch.randn(3, 2, 4)
    close(trace(layer, torch.randn(6, 3, 4))(x), layer(x))

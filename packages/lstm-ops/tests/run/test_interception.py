"""Programs that come between a layer and its weights, its memory or torch's functions."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from lstm_ops import GRU, accelerate, freeze
from support import close, run_python

X = torch.linspace(-2, 2, 9 * 3 * 8).view(9, 3, 8).sin()
either_way = pytest.mark.parametrize("with_grad", [False, True])


def ours(stock):
    layer = GRU(8, 8)
    layer.load_state_dict(stock.state_dict())
    return layer


def accelerated(stock):
    return accelerate(copy.deepcopy(stock))


@either_way
@pytest.mark.parametrize("make", [ours, accelerated, freeze])
def test_a_graph_recorded_before_dispatch_holds_the_layer(make, with_grad):
    stock = nn.GRU(8, 8)
    layer = make(stock)
    with torch.set_grad_enabled(with_grad):
        graph = make_fx(lambda x: layer(x)[0], pre_dispatch=True)(X)
    close(graph(2 * X), stock(2 * X)[0])


class Rounding(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.gru, torch.lstm, torch.gru_cell, torch.lstm_cell):
            args = (args[0].round(), *args[1:])
        return function(*args, **(kwargs or {}))


@either_way
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell])
def test_a_function_mode_meets_torchs_function(kind, with_grad):
    stock = kind(8, 8)
    layer, x = accelerated(stock), X if isinstance(stock, nn.RNNBase) else X[0]
    with torch.set_grad_enabled(with_grad), Rounding():
        got = layer(x)
    close(got, stock(x.round()))


def test_a_default_device_does_not_cost_the_kernel(kernel_calls):
    with torch.device("cpu"):
        accelerate(nn.GRU(8, 8))(X)
    assert kernel_calls == ["forward"]


@either_way
@pytest.mark.parametrize("make", [ours, accelerated])
def test_functionalize(make, with_grad):
    stock = nn.GRU(8, 8)
    with torch.set_grad_enabled(with_grad):
        got = torch.func.functionalize(make(stock))(X)
    close(got, stock(X))


@either_way
@pytest.mark.parametrize("make", [ours, accelerated, freeze])
@pytest.mark.parametrize("start", [0, 1])
def test_zeros_without_memory(make, start, with_grad):
    stock, x = nn.GRU(8, 8), X.clone().requires_grad_()
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert not zeros.data_ptr()
    with torch.set_grad_enabled(with_grad):
        close(make(stock)(zeros[start:]), stock(0 * X[start:]))


def test_a_gradient_without_memory():
    layer = GRU(8, 8)
    torch.stack([X, layer(X)[0]]).sgn().sum().backward()
    assert not any(weight.grad.any() for weight in layer.parameters())


@either_way
def test_a_weight_whose_memory_was_freed_is_refused(with_grad):
    layer = GRU(8, 8)
    layer.bias_hh_l0.untyped_storage().resize_(0)
    with torch.set_grad_enabled(with_grad), pytest.raises(ValueError, match="storage is empty"):
        layer(X)


def by_property(layer, name):
    masked = property(lambda self: self._parameters[name].tril())
    layer.__class__ = type("Masked", (type(layer),), {name: masked})


def by_getattr(layer, name):
    def lookup(self, asked):
        value = nn.Module.__getattr__(self, asked)
        return value.tril() if asked == name else value

    layer.__class__ = type("Masked", (type(layer),), {"__getattr__": lookup})


def by_instance(layer, name):
    vars(layer)[name] = getattr(layer, name).tril()


@either_way
@pytest.mark.parametrize("hide", [by_property, by_getattr, by_instance])
@pytest.mark.parametrize("case", ["ours", "layer", "cell"])
def test_a_weight_is_what_its_attribute_gives(case, hide, with_grad):
    is_cell = case == "cell"
    stock = nn.GRUCell(8, 8) if is_cell else nn.GRU(8, 8)
    name, x = ("weight_ih", X[0]) if is_cell else ("weight_ih_l0", X)
    layer = ours(stock) if case == "ours" else copy.deepcopy(stock)
    hide(layer, name)
    getattr(stock, name).detach().tril_()
    with torch.set_grad_enabled(with_grad):
        close((layer if case == "ours" else accelerate(layer))(x), stock(x))


@pytest.mark.parametrize("dtype", [None, torch.int8, torch.bfloat16])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.channels_last_3d])
def test_a_memory_format_leaves_packed_weights_alone(dtype, memory_format):
    frozen = freeze(nn.LSTM(8, 8), dtype=dtype)
    expected = frozen(X)
    close(frozen.to(memory_format=memory_format)(X), expected, 0)
    assert all(buffer.is_contiguous() for buffer in frozen.buffers())


@pytest.mark.slow
def test_another_thread_may_give_the_parameters_new_memory():
    source = """
        import concurrent.futures, time, torch, lstm_ops
        torch.set_num_threads(1)
        layer, x = lstm_ops.GRU(512, 512).requires_grad_(False), torch.randn(2, 4, 512)
        values, expected = torch.nn.utils.parameters_to_vector(layer.parameters()), layer(x)[0]

        def serve(lengths):
            return all(torch.equal(layer(x, lengths=lengths)[0], expected) for _ in range(100))

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for lengths in (None, [2] * 4):  # the short way and the long one
                served = pool.submit(serve, lengths)
                while not served.done():
                    torch.nn.utils.vector_to_parameters(values.clone(), layer.parameters())
                    torch.full_like(values, torch.nan)  # into the memory that was given up
                    time.sleep(0.001)
                print(served.result())
    """
    assert run_python(source) == ["True", "True"]

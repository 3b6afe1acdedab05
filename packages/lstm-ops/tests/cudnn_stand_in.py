"""CPU implementations of torch's three cuDNN RNN operators, as strict as the real ones.

Calls reach them through torch's own bindings and schemas. Weights are read from the buffer alone,
which has room for biases whether or not there are any; the backward pass needs a training-mode
reserve, spoils it, and cannot be differentiated; and the weights' gradients share one buffer.
"""

import functools
import math
from typing import NamedTuple

import torch

_FRESH, _SPOILT = 1, 2


class Settings(NamedTuple):
    mode: int
    units: int
    proj_size: int
    layers: int
    batch_first: bool
    dropout: float
    train: bool
    bidirectional: bool
    batch_sizes: list
    dropout_state: object


@functools.cache
def install():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_cudnn_rnn_flatten_weight", _flatten, "CPU")
    library.impl("_cudnn_rnn", _forward, "CPU")
    library.impl("_cudnn_rnn_backward", _backward, "CPU")
    return library


def _layout(inputs, units, proj_size, layers, bidirectional):
    """Each of nn.LSTM's weights' offset and shape, and the size: all matrices, then all biases."""
    outputs, shapes = proj_size or units, []
    for layer in range(layers):
        width = outputs * (1 + bidirectional) if layer else inputs
        one = [(4 * units, width), (4 * units, outputs), (4 * units,), (4 * units,)]
        shapes += [*one, *[(outputs, units)] * bool(proj_size)] * (1 + bidirectional)
    places, size = {}, 0
    for k in sorted(range(len(shapes)), key=lambda k: len(shapes[k]) == 1):
        places[k] = (size, shapes[k])
        size += math.prod(shapes[k])
    return [places[k] for k in range(len(shapes))], size


def _views(buffer, places, per_direction=4):
    views = [buffer[at : at + math.prod(shape)].view(shape) for at, shape in places]
    return [view for view in views if view.ndim == 2 or per_direction >= 4]


def _flatten(weights, per_direction, inputs, mode, units, proj_size, layers, batch_first, both):
    places, size = _layout(inputs, units, proj_size, layers, both)
    buffer = weights[0].new_zeros(size)
    for weight, view in zip(weights, _views(buffer, places, per_direction), strict=True):
        weight.set_(view.copy_(weight))
    return buffer


def _run(x, buffer, h0, c0, s):
    assert (s.mode, s.batch_first, s.dropout, s.dropout_state) == (2, False, 0, None)
    assert h0.is_contiguous()
    assert c0.is_contiguous()
    assert x.numel()
    assert s.proj_size < s.units
    places, size = _layout(x.shape[-1], s.units, s.proj_size, s.layers, s.bidirectional)
    assert buffer.shape == (size,)
    given = [x.double(), *([torch.tensor(s.batch_sizes)] if s.batch_sizes else [])]
    rest = [True, s.layers, 0.0, False, s.bidirectional, *([] if s.batch_sizes else [False])]
    results = torch.lstm(*given, (h0.double(), c0.double()), _views(buffer.double(), places), *rest)
    return [result.to(x.dtype) for result in results], places


def _forward(x, weights, per_direction, buffer, h0, c0, *settings):
    s = Settings(*settings)
    assert not torch.is_autocast_enabled("cpu")
    assert len(weights) == per_direction * s.layers * (1 + s.bidirectional)
    assert {t.dtype for t in (buffer, h0, c0, *weights)} == {x.dtype}
    reserve = torch.full((int(s.train),), _FRESH, dtype=torch.uint8)
    return *_run(x, buffer, h0, c0, s)[0], reserve, buffer


def _backward(x, weights, per_direction, buffer, h0, c0, y, dy, dh, dc, *rest):
    *settings, reserve, wanted = rest
    s = Settings(*settings)
    assert s.train
    assert reserve.tolist() == [_FRESH]
    reserve.data.fill_(_SPOILT)
    with torch.inference_mode(False):
        leaves = [t.detach().requires_grad_() for t in (x, buffer, h0, c0)]
        results, places = _run(*leaves, s)
        assert torch.equal(results[0], y)
        pairs = zip(results, (dy, dh, dc), strict=True)
        given = [torch.zeros_like(result) if grad is None else grad for result, grad in pairs]
        dx, dbuffer, dh0, dc0 = torch.autograd.grad(results, leaves, given)
    return dx, dh0, dc0, _views(dbuffer, places, per_direction) if wanted[3] else []

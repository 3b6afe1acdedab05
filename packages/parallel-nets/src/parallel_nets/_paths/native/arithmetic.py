"""Torch's arithmetic on traced values. Arguments have torch's names, and any other gives up."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from parallel_nets._math.program import Kind
from parallel_nets._paths.native.graph import Held, Node, Shape, Value
from parallel_nets._paths.native.stand_ins import require


def _number(value: Any) -> float:
    require(type(value) in (int, float), "it computes with something that is not a number")
    require(abs(value) < torch.finfo().max or math.isinf(value), "a number is out of range")
    return float(value)


def _held(value: Any, shape: Shape) -> Held | None:
    if value is None:
        return None
    source: Held = value.source
    require(isinstance(source, Held), "it computes its weights")
    require(value.shape == source.shape == shape, "a weight has another shape than its input needs")
    return source


def _with_rows(value: Value) -> Node:
    require(value.has_rows() and value.shape, "it applies a layer to a tensor of its own")
    return value.node()


def linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    x, width = _with_rows(input), weight.shape[0]
    held = _held(weight, (width, x.width)), _held(bias, (width,))
    return input.computed((*input.shape[:-1], width), Node(Kind.LINEAR, width, x.rows, (x,), *held))


def layer_norm(
    input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    x = _with_rows(input)
    require(tuple(normalized_shape) == (x.width,), "it normalises more than the features")
    y = _elementwise(Kind.NORMALISE, input, eps)
    if weight is None:
        require(bias is None, "a norm has a shift and no gain")
        return y
    held = _held(weight, (x.width,)), _held(bias, (x.width,))
    return y.computed(y.shape, Node(Kind.AFFINE, x.width, x.rows, (y.node(),), *held))


def _elementwise(
    kind: Kind,
    input: Value,
    alpha: Any = 0,
    beta: Any = 0,
    *,
    inplace: bool = False,
    place: int = 0,
) -> Value:
    x = input.node(any_width=True)
    node = Node(kind, x.width, x.rows, (x,), place=place, alpha=_number(alpha), beta=_number(beta))
    result = input.computed(input.shape, node)
    return input.overwrite(result) if inplace else result


def plain(kind: Kind) -> Callable[..., Value]:
    return lambda input, inplace=False: _elementwise(kind, input, inplace=inplace)


def in_place(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda input, *args, **kwargs: input.overwrite(function(input, *args, **kwargs))


def leaky_relu(input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return _elementwise(Kind.LEAKY_RELU, input, negative_slope, inplace=inplace)


def elu(input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    return _elementwise(Kind.ELU, input, alpha, inplace=inplace)


def gelu(input: Value, *, approximate: str = "none") -> Value:
    return _elementwise({"none": Kind.GELU, "tanh": Kind.GELU_TANH}[approximate], input)


def softplus(input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return _elementwise(Kind.SOFTPLUS, input, beta, threshold)


def clamp(input: Value, min: float | None = None, max: float | None = None) -> Value:
    require(min is not None or max is not None, "it clamps with no bound")
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    require(_number(low) < _number(high), "it clamps to a point")
    return _elementwise(
        Kind.CLAMP, input, low, high, place=_clamp_passes_at_bound(min is None, max is None)
    )


@functools.cache
@torch.inference_mode(False)
@torch.enable_grad()
def _clamp_passes_at_bound(no_min: bool, no_max: bool) -> int:
    """Whether a gradient passes where a value is just at a bound. Releases of torch differ."""
    x = torch.zeros((), device="cpu", requires_grad=True)
    y = x.clamp(None, 0) if no_min else x.clamp(0, None if no_max else 1)
    return int(torch.autograd.grad(y, x)[0])


def dropout(input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    require(0 <= p <= 1 and not (training and p), "it drops values at random")
    return input


def scaled(input: Value, factor: float, shift: float = -0.0) -> Value:
    """A shift of negative zero changes nothing, not even the sign of a zero."""
    return _elementwise(Kind.SCALE, input, factor, shift)


def _pairwise(kind: Kind, input: Any, other: Any) -> Value:
    if not isinstance(other, Value):
        number = _number(other)
        if kind in (Kind.ADD, Kind.SUBTRACT):
            return scaled(input, 1, number if kind is Kind.ADD else -number)
        return scaled(input, number if kind is Kind.MULTIPLY else 1 / number)
    if not isinstance(input, Value):
        require(kind is not Kind.DIVIDE, "it divides a number by a tensor")
        return scaled(other, -1, input) if kind is Kind.SUBTRACT else _pairwise(kind, other, input)
    shape = tuple(torch.broadcast_shapes(input.shape, other.shape))
    batched = [x for x in (input, other) if x.has_rows()]
    require(all(x.shape == shape for x in batched), "it broadcasts along the rows")
    has_vector = any(math.prod(x.shape) > 1 for x in (input, other) if not x.has_rows())
    nodes = [x.node(any_width=not has_vector) for x in (input, other)]
    width = next((x.width for x in nodes if x.rows), max(x.width for x in nodes))
    rows = nodes[0].rows or nodes[1].rows
    operands = tuple(input.graph.widened(x, width) for x in nodes)
    return input.computed(shape, Node(kind, width, rows, operands))


add = functools.partial(_pairwise, Kind.ADD)
subtract = functools.partial(_pairwise, Kind.SUBTRACT)
multiply = functools.partial(_pairwise, Kind.MULTIPLY)
divide = functools.partial(_pairwise, Kind.DIVIDE)

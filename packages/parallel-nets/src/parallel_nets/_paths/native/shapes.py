"""Torch's views and joins on traced values. Only the features can be cut or joined.

A trace serves inputs of any batch size, unless something here sets `reads_batch`.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from parallel_nets._math.program import Kind
from parallel_nets._paths.native.graph import Node, Value
from parallel_nets._paths.native.stand_ins import require


def size(input: Value, dim: int | None = None) -> Any:
    input.graph.reads_batch |= input.has_rows() and (dim is None or input.axis(dim) == 0)
    return torch.Size(input.shape) if dim is None else input.shape[input.axis(dim)]


def _reshaped(input: Value, shape: Sequence[int], *, keeps_batch: bool) -> Value:
    input.graph.reads_batch |= input.has_rows() and not keeps_batch
    return input.viewed(shape)


def reshape(input: Value, *sizes: Any) -> Value:
    given = list(sizes[0] if len(sizes) == 1 and type(sizes[0]) is not int else sizes)
    require(all(type(x) is int and (x > 0 or x == -1) for x in given), "a size is not a number")
    total = math.prod(input.shape)
    shape = [total // -math.prod(given) if x == -1 else x for x in given]
    require(given.count(-1) < 2 and math.prod(shape) == total, "a shape does not fit")
    return _reshaped(input, shape, keeps_batch=given[:1] == [-1] and shape[0] == input.shape[0])


def flatten(input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, end, shape = input.axis(start_dim), input.axis(end_dim) + 1, input.shape
    require(start < end, "a shape does not fit")
    joined = (*shape[:start], math.prod(shape[start:end]), *shape[end:])
    return _reshaped(input, joined, keeps_batch=start > 0 or math.prod(shape[1:end]) == 1)


def squeeze(input: Value, dim: int | None = None) -> Value:
    axes = range(len(input.shape)) if dim is None else [input.axis(dim)]
    shape = [x for axis, x in enumerate(input.shape) if x != 1 or axis not in axes]
    return _reshaped(input, shape, keeps_batch=0 not in axes)


def unsqueeze(input: Value, dim: int) -> Value:
    axis, shape = input.axis(dim, extra=1), input.shape
    return _reshaped(input, (*shape[:axis], 1, *shape[axis:]), keeps_batch=axis > 0)


def expand_as(input: Value, other: Value) -> Value:
    require(other.has_rows() and not input.has_rows(), "it repeats something other than a vector")
    require(torch.broadcast_shapes(input.shape, other.shape) == other.shape, "a shape does not fit")
    like = other.node()
    vector = input.graph.widened(input.node(), like.width)
    copy = Node(Kind.SCALE, like.width, like.rows, (vector,), alpha=1, beta=-0.0)
    return input.viewed(other.shape, copy)


def _features(input: Value, dim: int) -> Node:
    is_last = input.axis(dim) == len(input.shape) - 1
    require(is_last and input.has_rows(), "it cuts or joins something other than the features")
    input.graph.reads_batch |= len(input.shape) < 2
    return input.node()


def cat(tensors: Sequence[Value], dim: int = 0, *, axis: int | None = None) -> Value:
    nodes = tuple(_features(x, dim if axis is None else axis) for x in tensors)
    outer, width = tensors[0].shape[:-1], sum(x.width for x in nodes)
    require(all(x.shape[:-1] == outer for x in tensors), "a shape does not fit")
    return tensors[0].computed((*outer, width), Node(Kind.PLACE, width, nodes[0].rows, nodes))


def _part(input: Value, dim: int, start: int, width: int) -> Value:
    x = _features(input, dim)
    part = Node(Kind.SLICE, width, x.rows, (x,), place=start)
    return input.viewed((*input.shape[:-1], width), part)


def split(input: Value, sizes: int | Sequence[int], /, dim: int = 0) -> tuple[Value, ...]:
    total = _features(input, dim).width
    if isinstance(sizes, int):
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    require(sum(sizes) == total and all(type(x) is int for x in sizes), "a shape does not fit")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(_part(input, dim, *part) for part in zip(starts, sizes, strict=False))


def chunk(input: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    return split(input, -(-_features(input, dim).width // chunks), dim)


def index(input: Value, key: Any) -> Value:
    """`x[..., features]`, with `:` for the other axes if need be."""
    require(type(key) is tuple and key, "it indexes the rows")
    *outer, last = key
    whole = [slice(None)] * (len(input.shape) - 1)
    require(outer in ([...], whole) and type(last) in (int, slice), "it indexes the rows")
    picked = range(input.shape[-1])[last]
    if isinstance(picked, int):
        return squeeze(_part(input, -1, picked, 1), -1)
    require(picked.step == 1, "it skips features")
    return _part(input, -1, picked.start, len(picked))

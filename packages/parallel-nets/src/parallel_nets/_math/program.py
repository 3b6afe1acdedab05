"""A small network as a list of operations, and its plain twin in torch's operations.

A value is [rows, width] for each member. Operations name values and stacked tensors by number.
"""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_nets._math import layers

# In the order of `Kind` in csrc/kernels.h.
Kind = enum.IntEnum(
    "Kind",
    "INPUT OUTPUT VECTOR LINEAR NORMALISE AFFINE PLACE SLICE ADD SUBTRACT MULTIPLY DIVIDE "
    "RELU TANH SIGMOID EXP LEAKY_RELU ELU SILU MISH GELU GELU_TANH SOFTPLUS CLAMP SCALE",
    start=0,
)
MOST_VALUES = MOST_TENSORS = 512


class Op(NamedTuple):
    kind: Kind
    out: int = -1
    a: int = -1
    b: int = -1  # NORMALISE keeps its scale there
    weight: int = -1
    bias: int = -1
    # An input's or output's number; a first feature; or if CLAMP's gradient passes at a bound.
    place: int = 0
    alpha: float = 0
    beta: float = 0


class Program(NamedTuple):
    ops: tuple[Op, ...]
    widths: tuple[int, ...]  # of the values
    shapes: tuple[tuple[int, ...], ...]  # of one member's tensors
    flat: tuple[bool, ...]  # for each output: whether it has one feature and no axis for it


_PAIRWISE: dict[Kind, Callable[[Tensor, Tensor], Tensor]] = {
    Kind.ADD: torch.add,
    Kind.SUBTRACT: torch.sub,
    Kind.MULTIPLY: torch.mul,
    Kind.DIVIDE: torch.div,
}
_ELEMENTWISE: dict[Kind, Callable[[Tensor, float, float], Tensor]] = {
    Kind.RELU: lambda x, alpha, beta: x.relu(),
    Kind.TANH: lambda x, alpha, beta: x.tanh(),
    Kind.SIGMOID: lambda x, alpha, beta: x.sigmoid(),
    Kind.EXP: lambda x, alpha, beta: x.exp(),
    Kind.LEAKY_RELU: lambda x, alpha, beta: F.leaky_relu(x, alpha),
    Kind.ELU: lambda x, alpha, beta: F.elu(x, alpha),
    Kind.SILU: lambda x, alpha, beta: F.silu(x),
    Kind.MISH: lambda x, alpha, beta: F.mish(x),
    Kind.GELU: lambda x, alpha, beta: F.gelu(x),
    Kind.GELU_TANH: lambda x, alpha, beta: F.gelu(x, approximate="tanh"),
    Kind.SOFTPLUS: F.softplus,
    Kind.CLAMP: torch.clamp,
    Kind.SCALE: lambda x, alpha, beta: x * alpha + beta,
    Kind.NORMALISE: lambda x, alpha, beta: F.layer_norm(x, x.shape[-1:], eps=alpha),
}


def run_plainly(
    program: Program, rows: int, inputs: Sequence[Tensor], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Inputs are [rows, width] or [n, rows, width], tensors [n, ...], outputs [rows, n, width]."""
    n = len(tensors[0])
    values: dict[int, Tensor] = {}
    outputs = []
    for op in program.ops:
        if op.kind is Kind.OUTPUT:
            y = values[op.a].transpose(0, 1)
            outputs.append(y.squeeze(2) if program.flat[op.place] else y)
            continue
        width, bias = program.widths[op.out], tensors[op.bias] if op.bias >= 0 else None
        if op.kind is Kind.INPUT:
            y = inputs[op.place].expand(n, rows, width)
        elif op.kind is Kind.VECTOR:
            y = tensors[op.weight].reshape(n, 1, -1).expand(n, rows, width)
        elif op.kind is Kind.LINEAR:
            y = layers.linear(values[op.a], tensors[op.weight], bias)
        elif op.kind is Kind.AFFINE:
            y = layers.scale_and_shift(values[op.a], tensors[op.weight], bias)
        elif op.kind is Kind.PLACE:  # they come in the order of their places
            y = torch.cat([values[op.out], values[op.a]], 2) if op.place else values[op.a]
        elif op.kind is Kind.SLICE:
            y = values[op.a].narrow(2, op.place, width)
        elif op.kind in _PAIRWISE:
            y = _PAIRWISE[op.kind](values[op.a], values[op.b])
        else:
            y = _ELEMENTWISE[op.kind](values[op.a], op.alpha, op.beta)
        values[op.out] = y
    return outputs

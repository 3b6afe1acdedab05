"""Hands tensors to the kernel, which trusts what it gets: sizes and dtypes are checked here."""

import contextlib
import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from lstm_ops._backend import NATIVE
from lstm_ops._packing import BLOCK, blocks_of
from lstm_ops._problem import DIFFERENTIABLE, Operands, Options

with contextlib.suppress(ImportError):
    from lstm_ops import _kernel

# `Results`, then the records that the backward pass reads: [T, B, 0] if they were not asked for.
Outputs: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
# The gradients of `Results`; None is zero.
Cotangents: TypeAlias = Sequence[Tensor | None]

_FLOAT = torch.float32


def forward(backend: str, p: Operands, options: Options, save: bool) -> Outputs:
    """Runs a sequence. Records past a row's length are left unwritten."""
    call = _Call(p, options)
    outputs = y, h, c, cells, records = empty_outputs(p, options.return_cells, save)
    buffers = (
        call.dense("h0", p.h0, call.state_shape(p.h0)),
        call.dense("c0", p.c0, call.state_shape(p.c0)),
        y.data_ptr(),
        h.data_ptr(),
        c.data_ptr(),
        cells.data_ptr() if options.return_cells else None,
        records.data_ptr() if save else None,
    )
    threads = torch.get_num_threads()
    _kernel.forward(NATIVE.index(backend), threads, call.layer, buffers, records.shape[2])
    return outputs


def backward(
    backend: str,
    p: Operands,
    options: Options,
    records: Tensor,
    cotangents: Cotangents,
    needs: Sequence[bool],
) -> list[Tensor]:
    """The gradient of each differentiable operand; an empty tensor where none is needed."""
    call = _Call(p, options)
    steps, batch, _ = p.x.shape
    dy, dh, dc, dcells = cotangents
    # The kernel always writes the state's gradients.
    grads = empty_gradients(p, (needs[0], True, True, *needs[3:]))
    dx, dh0, dc0, dw_ih, dw_hh, dw_hr, db_ih, db_hh, *rest = (
        grad.data_ptr() if grad.numel() else None for grad in grads
    )
    if p.w_ih.ndim != 2 or p.w_hh.ndim != 2 or (p.w_hr is not None and p.w_hr.ndim != 2):
        raise ValueError("a frozen LSTM has no gradient; use the LSTM that it was made from")
    buffers = (
        call.dense("records", records, (steps, batch, record_width(p))),
        call.sequence("the gradient of y", dy, (steps, batch, p.h0.shape[-1])),
        call.sequence("the gradient of cells", dcells, (steps, batch, p.c0.shape[-1])),
        call.dense("the gradient of h", dh, call.state_shape(p.h0)),
        call.dense("the gradient of c", dc, call.state_shape(p.c0)),
        *(dx, dh0, dc0, dw_ih, dw_hh, dw_hr, db_ih or db_hh, *rest),
    )
    call.dense("h0", p.h0, call.state_shape(p.h0))
    call.dense("c0", p.c0, call.state_shape(p.c0))
    threads = torch.get_num_threads()
    _kernel.backward(NATIVE.index(backend), threads, call.layer, buffers, records.shape[2])
    if db_ih and db_hh:
        grads[7].copy_(grads[6])
    return [
        g if need or not g.numel() else g.new_empty(0) for g, need in zip(grads, needs, strict=True)
    ]


def record_width(p: Operands) -> int:
    """Floats per step and row. It follows `Records` in csrc/parameters.h, which checks it."""
    units, outputs = blocks_of(p.c0.shape[-1]), blocks_of(p.h0.shape[-1])
    blocks = 5 * units + outputs
    if p.w_hr is not None:
        blocks += outputs
    if p.gate_norm is not None:
        blocks += 8 * units + 1
    return blocks * BLOCK


def empty_outputs(p: Operands, return_cells: bool, save: bool) -> Outputs:
    x, h0, c0 = p.x, p.h0, p.c0
    steps, batch, _ = x.shape
    return (
        x.new_empty((steps, batch, h0.shape[-1])),
        x.new_empty(h0.shape),
        x.new_empty(c0.shape),
        x.new_empty((steps, batch, c0.shape[-1] if return_cells else 0)),
        x.new_empty((steps, batch, record_width(p) if save else 0)),
    )


def empty_gradients(p: Operands, needs: Sequence[bool]) -> list[Tensor]:
    return [
        p.x.new_empty(value.shape if need and value is not None else 0)
        for value, need in zip(p[:DIFFERENTIABLE], needs, strict=True)
    ]


class _Call:
    """The fields of csrc/lstm.h's `Layer`, and the copies that they point into."""

    __slots__ = ("_batch", "_copies", "layer")

    def __init__(self, p: Operands, options: Options) -> None:
        steps, batch, inputs = shape = p.x.shape
        units, outputs = p.c0.shape[-1], p.h0.shape[-1]
        if 0 in (inputs, units, outputs) or (p.w_hr is None and units != outputs):
            raise ValueError(f"x, h0 and c0 cannot have widths {inputs}, {outputs} and {units}")
        if (p.gate_norm is None) != (p.cell_norm is None):
            raise ValueError("gate_norm and cell_norm must be given together, got only one")
        if options.tf_order and (p.w_ih.ndim, p.w_hh.ndim) != (2, 2):
            raise ValueError("packed weights must be in torch's gate order, got tf_order=True")
        self._batch = batch
        self._copies: list[Tensor] = []
        dense, sequence, matrix = self.dense, self.sequence, self.matrix
        self.layer = (
            *(steps, batch, inputs, units, outputs),
            sequence("x", p.x, shape),
            matrix("the input weight", p.w_ih, 4, units, inputs),
            matrix("the recurrent weight", p.w_hh, 4, units, outputs),
            matrix("the projection", p.w_hr, 1, outputs, units),
            dense("the input bias", p.b_ih, (4 * units,)),
            dense("the recurrent bias", p.b_hh, (4 * units,)),
            dense("the peepholes", p.peephole, (3, units)),
            dense("gate_norm", p.gate_norm, (2, 4 * units)),
            dense("cell_norm", p.cell_norm, (2, units)),
            dense("lengths", p.lengths, (batch,), torch.int64),
            dense("reset", p.reset, (steps, batch), torch.bool),
            dense("dropout", p.dropout, (batch, outputs)),
            sequence("keep_h", p.keep_h, (steps, batch, outputs)),
            sequence("keep_c", p.keep_c, (steps, batch, units)),
            options.reverse,
            options.tf_order,
            options.forget_bias,
            math.inf if options.cell_clip is None else options.cell_clip,
            options.straight_through,
            math.inf if options.proj_clip is None else options.proj_clip,
        )

    def state_shape(self, state: Tensor) -> tuple[int, ...]:
        shape = (self._batch, state.shape[-1])
        return shape if state.ndim == 2 else (1, *shape)

    def dense(
        self, name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype = _FLOAT
    ) -> int | None:
        if tensor is None:
            return None
        if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu:
            raise _mismatch(name, tensor, shape, dtype)
        if not tensor.is_contiguous():
            tensor = tensor.contiguous()
            self._copies.append(tensor)
        return tensor.data_ptr()

    def sequence(
        self, name: str, tensor: Tensor | None, shape: tuple[int, ...]
    ) -> tuple[int, ...] | None:
        if tensor is None:
            return None
        if tensor.shape != shape or tensor.dtype is not _FLOAT or not tensor.is_cpu:
            raise _mismatch(name, tensor, shape, _FLOAT)
        return (tensor.data_ptr(), *tensor.stride())

    def matrix(
        self, name: str, tensor: Tensor | None, gates: int, rows: int, columns: int
    ) -> tuple[int | None, ...] | None:
        if tensor is not None and tensor.ndim == 4:
            return (self.dense(name, tensor, (blocks_of(rows), gates, columns, BLOCK)),)
        return self.sequence(name, tensor, (gates * rows, columns))


def _mismatch(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> ValueError:
    return ValueError(
        f"{name} must be {dtype} of shape {list(shape)} on the CPU, "
        f"got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
    )

"""The autograd nodes between a stacked parameter and slices that last.

None of them saves a tensor, so they serve any number of graphs. A large gradient is moved into its
row of the stacked one as soon as a member has it, and the next gradient then takes its memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._math import custom_backward
from parallel_nets._storage import sparse
from parallel_nets._storage.reused_memory import ReusedMemory
from parallel_nets._storage.selection import allow_marks
from spec_core.locks import Lock

# A node for each member costs about as much as copying a gradient of this size from main memory.
_OWN_NODE_MIN_BYTES = 2**17


class Cut:
    """`pieces` are like `unstack`'s. `version` is the stacked tensor's in the latest call."""

    def __init__(self, stacked: Tensor) -> None:
        self.stacked, self.version = stacked, compat.version(stacked)
        self._memory, self._lock = ReusedMemory(), Lock()
        self._whole: Tensor | None = None
        self._rows: dict[int, int] = {}  # the addresses of those that have been handed out

    def pieces(self) -> Sequence[Tensor]:
        pieces: Sequence[Tensor] = _Unbind.apply(self.stacked, self)
        if pieces[0].nbytes < _OWN_NODE_MIN_BYTES:
            return pieces
        return [self._with_own_node(piece, index) for index, piece in enumerate(pieces)]

    def _with_own_node(self, piece: Tensor, index: int) -> Tensor:
        alias: Tensor = _IntoRow.apply(piece, self, index)
        compat.run_when_ready(alias.grad_fn)
        return alias

    def take_row(self, index: int) -> Tensor:
        """No row is handed out twice, so backward passes that overlap or fail do no harm."""
        return self._lock.run(self._hand_out, index)

    def _hand_out(self, index: int) -> Tensor:
        if self._whole is None or index in self._rows:
            self._forget()
            self._whole = self._memory.empty_like(self.stacked)
        row = self._whole[index]
        self._rows[index] = row.data_ptr()
        return row

    def _forget(self) -> tuple[Tensor | None, dict[int, int]]:
        held = self._whole, self._rows
        self._whole, self._rows = None, {}
        return held

    def take_whole(self, grads: Sequence[Tensor | None]) -> Tensor | None:
        """The stacked gradient, if `grads` are just the rows that have been handed out."""
        if self._whole is None:
            return None
        whole, rows = self._lock.run(self._forget)
        given = {i: grad for i, grad in enumerate(grads) if grad is not None}
        if whole is None or not _are_plain(*given.values()):
            return None
        if rows != {index: grad.data_ptr() for index, grad in given.items()}:
            return None
        for index in range(len(grads)):
            if index not in given:
                whole[index] = -0.0
        return whole


def _are_plain(*grads: Tensor) -> bool:
    dense = all(type(grad) is Tensor and grad.layout is torch.strided for grad in grads)
    return dense and not custom_backward.needs_twin(*grads)


class _Unbind(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stacked: Tensor, cut: Cut) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.cut = cut
        return tuple(piece.data for piece in stacked.unbind())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, None]:
        cut, given = ctx.cut, [grad for grad in grads if grad is not None]
        if not given:
            return None, None
        if compat.version(cut.stacked) != cut.version:
            raise RuntimeError(
                f"a parameter of shape {list(cut.stacked.shape)} has been modified by an inplace "
                "operation between forward and backward"
            )
        if len(given) < len(grads):
            allow_marks(cut.stacked)
        whole = cut.take_whole(grads)
        if whole is not None:
            return whole, None
        like = given[0]
        dense = like.layout is torch.strided
        if len(given) < len(grads):
            mark = torch.full_like(like, -0.0) if dense else torch.zeros_like(like)
            grads = tuple(mark if grad is None else grad for grad in grads)
        return torch.stack(grads) if dense else sparse.stack(grads), None


class _IntoRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Tensor, cut: Cut, index: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.cut, ctx.index = cut, index
        return piece.data

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None, None]:
        (grad,) = grads
        if grad is not None and _are_plain(grad):
            grad = ctx.cut.take_row(ctx.index).copy_(grad)
        return grad, None, None

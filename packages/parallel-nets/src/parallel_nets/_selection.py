"""Picks some members' tensors for a call, and sends gradients and buffer updates back.

A member that was not picked gets a gradient of negative zero. That adds to any other gradient
without changing it, and it stays negative zero under scaling and averaging, so the optimizers can
tell from the gradient alone which members no backward reached.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_nets import _compat
from parallel_nets._stacked import StackedLayer, stacked_tensors
from parallel_nets._twins import Members


def as_index(value: Any, n: int, name: str) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        index = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not -n <= index < n:
        raise IndexError(f"{name} must be a member from 0 to {n - 1}, got {index}")
    return index % n


def as_indices(values: Any, n: int) -> list[int]:
    items = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(items, Sequence):
        raise TypeError(f"indices must be a list or a 1-D tensor of members, got {values!r}")
    if not items:
        raise ValueError("indices must name at least one member, got none")
    return [as_index(item, n, "each of indices") for item in items]


class _Pick(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(index: Tensor, *stacked: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.index_select(0, index.to(tensor.device)) for tensor in stacked)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.n = inputs[1].shape[0]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (index,) = ctx.saved_tensors

        def scatter(grad: Tensor) -> Tensor:
            full = grad.new_full((ctx.n, *grad.shape[1:]), -0.0)
            rows = index.to(grad.device)
            return full.index_fill_(0, rows, 0.0).index_add_(0, rows, grad)

        return None, *(None if grad is None else scatter(grad) for grad in grads)


class _Unstack(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(stacked: Tensor) -> tuple[Tensor, ...]:
        return stacked.unbind()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        like = next((grad for grad in grads if grad is not None), None)
        if like is None:
            return None
        return torch.stack([torch.full_like(like, -0.0) if g is None else g for g in grads])


def unstack(stacked: Tensor) -> tuple[Tensor, ...]:
    """`unbind`, where a member that does not use its slice counts as not reached."""
    learns = stacked.requires_grad and torch.is_grad_enabled()
    return _Unstack.apply(stacked) if learns else stacked.unbind()


class Selection:
    """The tensors of the members `indices`, out of those that `source` stands for."""

    def __init__(self, layers: Sequence[StackedLayer], indices: list[int], source: Members) -> None:
        parameters = stacked_tensors(layers, "_parameters")
        self._buffers = stacked_tensors(layers, "_buffers")
        self._source, self._parameters = source, parameters
        self._index = index = torch.tensor(indices, device="cpu")
        picked: dict[int, Tensor] = {}
        if torch.is_grad_enabled():
            learning = [p for p in parameters if p.requires_grad]
            if learning:
                outputs = _Pick.apply(index, *map(source.of, learning))
                picked.update(zip(map(id, learning), outputs, strict=True))
        for tensor in (*parameters, *self._buffers):
            if id(tensor) not in picked:
                picked[id(tensor)] = source.of(tensor).index_select(0, index.to(tensor.device))
        self.members = Members(indices, source.tensors | picked, compiled=source.compiled)

    def write_back(self) -> None:
        unsure = self.members.may_have_written
        written = [p for p in self._parameters if unsure or _compat.version(self.members.of(p))]
        for stacked in (*self._buffers, *written):
            target, values = self._source.of(stacked), self.members.of(stacked).detach()
            # As with BatchNorm's own update, graphs that saved the tensor must stay usable.
            target = target if _compat.is_traced(target) else target.data
            target.index_copy_(0, self._index.to(target.device), values)

"""What the operators do under `vmap`. Each rule is one call of the native kernel if it can be."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lstm_ops._backends import native
from lstm_ops._base import compat
from lstm_ops._base.problem import OPERANDS, Operands
from lstm_ops._run import operators

_Batched = tuple[tuple[Tensor, ...], tuple[int, ...]]
# Where B stands in each operand that has it.
_BATCH_AXES = {
    "x": 1, "h0": -2, "c0": -2, "lengths": 0, "reset": 1, "dropout": 0, "keep_h": 1, "keep_c": 1,
}  # fmt: skip
_AXES = [_BATCH_AXES.get(name) for name in Operands._fields]


def register() -> None:
    operators.forward.register_vmap(_forward)
    operators.backward.register_vmap(_backward)


def shares_weights(dims: Sequence[Any]) -> bool:
    """Whether only operands that have a batch axis are mapped."""
    return all(dim is None or axis is not None for dim, axis in zip(dims, _AXES, strict=False))


def _forward(info: Any, dims: Sequence[Any], *args: Any) -> _Batched:
    size = info.batch_size
    if shares_weights(dims):
        return _in_one_batch(size, dims, _AXES, args)
    cell, p, options, (save,) = operators.split(by_member(size, dims, args), operators.FORWARD_OWN)
    if _may_bypass_operator(size, args):
        backend = operators.backend_for(cell, p, options, True)
        if isinstance(backend, native.Native):
            outputs = operators.filled(backend.forward(cell, p, options, save, members=True))
            return outputs, (0,) * len(outputs)
    return _one_by_one(operators.forward, size, dims, args)


def _backward(info: Any, dims: Sequence[Any], *args: Any) -> _Batched:
    """Each member has weight gradients of its own, so they cannot share a batch."""
    size = info.batch_size
    cell, p, options, own = operators.split(by_member(size, dims, args), operators.BACKWARD_OWN)
    if _may_bypass_operator(size, args):
        backend = operators.backend_for(cell, p, options, True)
        if isinstance(backend, native.Native):
            grads = backend.backward(cell, p, options, own[0], own[1:-1], own[-1], members=True)
            return tuple(grads), (0,) * len(grads)
    return _one_by_one(operators.backward, size, dims, args)


def _may_bypass_operator(size: int, args: Sequence[Any]) -> bool:
    """Whether no tracer, outer transform or autograd needs to see the call."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    needs_graph = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    plain = compat.are_plain_under_vmap(tensors) and not compat.in_forward_mode()
    return size > 0 and tensors[0].is_cpu and plain and not needs_graph


def _leading(size: int, dim: int | None, tensor: Tensor) -> Tensor:
    if dim is None:
        return tensor.expand(size, *tensor.shape)
    return tensor.movedim(dim, 0) if dim else tensor


def by_member(size: int, dims: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    return [
        _leading(size, dim, arg) if isinstance(arg, Tensor) else arg
        for arg, dim in zip(args, dims, strict=True)
    ]


def _in_one_batch(
    size: int, dims: Sequence[Any], axes: Sequence[int | None], args: Sequence[Any]
) -> _Batched:
    """With shared weights the mapped axis joins the batch."""

    def join(tensor: Tensor | None, dim: int | None, axis: int | None) -> Tensor | None:
        if tensor is None or axis is None:
            return tensor
        tensor = _leading(size, dim, tensor)
        axis %= tensor.ndim - 1
        return tensor.movedim(0, axis).flatten(axis, axis + 1)

    joined = [join(*each) for each in zip(args, dims, axes, strict=False)]
    outputs = operators.forward(*joined, *args[OPERANDS:])
    return (
        tuple(out.unflatten(-2, (size, out.shape[-2] // size)) for out in outputs),
        tuple(out.ndim - 2 for out in outputs),
    )


def _one_by_one(
    op: Callable[..., Any], size: int, dims: Sequence[Any], args: Sequence[Any]
) -> _Batched:
    def member(index: int) -> list[Any]:
        return [
            arg.select(dim, index) if isinstance(dim, int) else arg
            for arg, dim in zip(args, dims, strict=True)
        ]

    results = [op(*member(index)) for index in range(size)]
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])

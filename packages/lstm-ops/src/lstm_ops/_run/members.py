"""A layer under a single `vmap`, as an ensemble runs it: each pass is one call of the CPU kernel.

The rule is written out, where `autograd.Layer` has a generated one. That saves mapping the
operators in both passes, and it tells whoever runs the `vmap` that the rule can be trusted.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lstm_ops._base import compat
from lstm_ops._base.problem import OPERANDS, Operands
from lstm_ops._run import autograd, mapping, operators
from lstm_ops._run.autograd import Call


class MappedLayer(autograd.Layer):
    """Takes `Operands`, and a `Call` of the native backend."""

    generate_vmap_rule = False

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
        *operands, call = args
        if mapping.shares_weights(dims) or not (info.batch_size and compat.are_plain(operands)):
            return torch.vmap(autograd.Layer.apply, tuple(dims))(*args), 0
        p = Operands._make(mapping.by_member(info.batch_size, dims[:OPERANDS], operands))
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in p):
            return _Members.apply(*p, call), 0
        return call.backend.forward(call.cell, p, call.options, False, members=True), 0


class _Members(torch.autograd.Function):
    """`autograd.PlainLayer`, where every tensor has a leading member axis."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> operators.Outputs:
        p, call = Operands(*args[:-1]), args[-1]
        outputs = call.backend.forward(call.cell, p, call.options, True, members=True)
        filled = operators.filled(outputs)
        autograd.keep(ctx, call, p, filled[-1])
        return filled

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return autograd.backward_with(_gradients, ctx, grads)


def _gradients(call: Any, tensors: Sequence[Any]) -> Sequence[Tensor | None]:
    if torch.is_grad_enabled() or compat.in_forward_mode() or not compat.are_plain(tensors):
        return _mapped_gradients(call, tensors)
    p, (records, *cotangents) = Operands(*tensors[:OPERANDS]), tensors[OPERANDS:]
    grads: list[Tensor] = call.backend.backward(
        call.cell, p, call.options, records, cotangents, call.needs, members=True
    )
    return grads


def _mapped_gradients(call: Call, tensors: Sequence[Any]) -> list[Tensor | None]:
    """For a backward pass that is itself differentiated, mapped or traced."""

    def needed(*member: Tensor | None) -> list[Tensor | None]:
        grads = autograd.gradients(call, member)
        return [grad for grad, need in zip(grads, call.needs, strict=True) if need]

    dims = tuple(None if tensor is None else 0 for tensor in tensors)
    found = iter(torch.vmap(needed, dims)(*tensors))
    return [next(found) if need else None for need in call.needs]

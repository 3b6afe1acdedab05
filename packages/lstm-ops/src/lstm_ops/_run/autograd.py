"""Derivatives of the kernel: the first is native, and higher ones go through the plain twin.

The backward pass is itself a `Function`, so `create_graph=True` (which `torch.func.grad` always
sets) is as fast as without, until the gradient is differentiated in turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lstm_ops._backends import reference
from lstm_ops._backends.contract import Backend
from lstm_ops._base import compat
from lstm_ops._base.cell import CellKind
from lstm_ops._base.problem import DIFFERENTIABLE, OPERANDS, Operands, Options
from lstm_ops._run import operators

_MASKS = OPERANDS - DIFFERENTIABLE


@dataclass(slots=True)
class Call:
    """All but the tensors. `vmap` would take a tuple apart."""

    cell: CellKind
    options: Options
    backend: Backend | None  # it runs both passes; an operator chooses again
    save: bool = True
    needs: Sequence[bool] = ()


def keep(ctx: Any, call: Call, operands: Sequence[Any], records: Tensor) -> None:
    ctx.call = call
    ctx.save_for_backward(*operands, records)
    ctx.mark_non_differentiable(records)
    ctx.set_materialize_grads(False)


def _run_backward(call: Call, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """`tensors` are the operands, the records and the cotangents."""
    cell, options, needs = call.cell, call.options, list(call.needs)
    p, (records, *cotangents) = Operands(*tensors[:OPERANDS]), tensors[OPERANDS:]
    if not compat.are_plain(tensors):
        args = operators.flat(cell, p, options, records, *cotangents, needs)
        return tuple(operators.backward(*args))
    backend = call.backend or operators.backend_for(cell, p, options, records.shape[-1] > 0)
    return tuple(backend.backward(cell, p, options, records, cotangents, needs))


def gradients(call: Call, tensors: Sequence[Any]) -> Sequence[Tensor | None]:
    """`_run_backward`, in a way that whatever is now differentiating can follow."""
    operands, cotangents = tensors[:OPERANDS], tensors[OPERANDS + 1 :]
    if torch.compiler.is_compiling():
        return _run_backward(call, tensors)
    if compat.in_forward_mode() or (
        torch.is_grad_enabled() and any(map(compat.is_batched_gradient, cotangents))
    ):
        return reference.gradients(call.cell, call.options, call.needs, *operands, *cotangents)
    if torch.is_grad_enabled():
        results: Sequence[Tensor] = _LayerGradient.apply(*tensors, call)
        return results
    return _run_backward(call, tensors)


def backward_with(
    find: Callable[[Call, Sequence[Any]], Sequence[Tensor | None]],
    ctx: Any,
    grads: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    """The backward pass after `keep`, where `find` is like `gradients`."""
    cell, options, needs = ctx.call.cell, ctx.call.options, ctx.needs_input_grad[:DIFFERENTIABLE]
    dy, dh, dc, dcells, _ = grads
    cotangents = (dy, dh, dc if cell.has_c else None, dcells if options.return_cells else None)
    call = Call(cell, options, ctx.call.backend, True, needs)
    results = find(call, (*ctx.saved_tensors, *cotangents))
    wanted = [grad if need else None for grad, need in zip(results, needs, strict=True)]
    return (*wanted, *[None] * (len(ctx.needs_input_grad) - DIFFERENTIABLE))


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return backward_with(gradients, ctx, grads)


class Layer(torch.autograd.Function):
    """Takes `Operands` and a `Call`, under any `torch.func` transform."""

    generate_vmap_rule = True
    backward = staticmethod(_backward)

    @staticmethod
    def forward(*args: Any) -> operators.Outputs:
        p, call = Operands(*args[:-1]), args[-1]
        if compat.are_plain(p):
            return operators.filled(call.backend.forward(call.cell, p, call.options, call.save))
        outputs: operators.Outputs
        outputs = operators.forward(*operators.flat(call.cell, p, call.options, call.save))
        return outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: operators.Outputs) -> None:
        keep(ctx, inputs[-1], inputs[:-1], output[-1])


class PlainLayer(torch.autograd.Function):
    """`Layer` for plain tensors. With a `setup_context`, torch binds a signature in every call."""

    backward = staticmethod(_backward)

    @staticmethod
    def forward(ctx: Any, *args: Any) -> operators.Outputs:
        p, call = Operands(*args[:-1]), args[-1]
        outputs = operators.filled(call.backend.forward(call.cell, p, call.options, call.save))
        keep(ctx, call, p, outputs[-1])
        return outputs


class _LayerGradient(torch.autograd.Function):
    """Takes `Operands`, the records, the cotangents and a `Call`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return _run_backward(args[-1], args[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, ...]) -> None:
        ctx.call = inputs[-1]
        ctx.save_for_backward(*inputs[:OPERANDS], *inputs[OPERANDS + 1 : -1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted, call = ctx.needs_input_grad, ctx.call
        second = reference.pull_back(
            partial(reference.gradients, call.cell, call.options, call.needs),
            ctx.saved_tensors,
            [*wanted[:DIFFERENTIABLE], *[False] * _MASKS, *wanted[OPERANDS + 1 : -1]],
            [grad if need else None for grad, need in zip(grads, call.needs, strict=True)],
        )
        return *second[:OPERANDS], None, *second[OPERANDS:], None


def _keep_for_operator(ctx: Any, inputs: Sequence[Any], output: operators.Outputs) -> None:
    cell, p, options, _ = operators.split(inputs, operators.FORWARD_OWN)
    keep(ctx, Call(cell, options, None), p, output[-1])


operators.forward.register_autograd(_backward, setup_context=_keep_for_operator)

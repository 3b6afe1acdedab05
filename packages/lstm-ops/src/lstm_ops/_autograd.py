"""Derivatives of the kernel: the first is native, and higher ones go through the plain twin.

The backward pass is itself a `Function`, so `create_graph=True` (which `torch.func.grad` always
sets) is as fast as without, until the gradient is differentiated in turn.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lstm_ops import _compat, _native, _ops, _twin
from lstm_ops._problem import DIFFERENTIABLE, Operands


def _forward(*args: Any) -> _native.Outputs:
    run = _ops.run_forward if _compat.are_plain(args[: _ops.OPERANDS]) else _ops.forward
    return run(*args)


def _backward(*args: Any) -> tuple[Tensor, ...]:
    plain = _compat.are_plain([arg for arg in args if isinstance(arg, Tensor)])
    return (_ops.run_backward if plain else _ops.backward)(*args)


class Layer(torch.autograd.Function):
    """Takes the arguments of `_ops.forward`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> _native.Outputs:
        return _forward(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: _native.Outputs) -> None:
        p, ctx.options, _ = _ops.split(inputs)
        ctx.save_for_backward(*p, output[-1])
        ctx.mark_non_differentiable(output[-1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        *operands, records = ctx.saved_tensors
        needs = list(ctx.needs_input_grad[:DIFFERENTIABLE])
        dy, dh, dc, dcells, _ = grads
        cotangents = (dy, dh, dc, dcells if ctx.options.return_cells else None)
        args = (*operands, *ctx.options, records, *cotangents)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            results = _LayerGradient.apply(*args, *needs)
        else:
            results = _backward(*args, needs)
        wanted = [grad if need else None for grad, need in zip(results, needs, strict=True)]
        return (*wanted, *[None] * (len(ctx.needs_input_grad) - DIFFERENTIABLE))


class _LayerGradient(torch.autograd.Function):
    """Takes the arguments of `_ops.backward`, with the last one spread out."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return _backward(*args[:-DIFFERENTIABLE], list(args[-DIFFERENTIABLE:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, ...]) -> None:
        p, ctx.options, (_, *rest) = _ops.split(inputs)
        ctx.needs = rest[-DIFFERENTIABLE:]
        ctx.save_for_backward(*p, *rest[:-DIFFERENTIABLE])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        p = Operands(*saved[: _ops.OPERANDS])
        names = Operands._fields[:DIFFERENTIABLE]
        needed = [name for name, need in zip(names, ctx.needs, strict=True) if need]
        values = {name: v for name, v in zip(names, p, strict=False) if v is not None}
        given = {k: v for k, v in enumerate(saved[_ops.OPERANDS :]) if v is not None}

        def twin(values: dict[str, Tensor]) -> dict[int, Tensor]:
            results = _twin.run(p._replace(**values), ctx.options)
            return {k: results[k] for k in given}

        def gradient(values: dict[str, Tensor], cotangents: dict[int, Tensor]) -> list[Tensor]:
            (first,) = torch.func.vjp(twin, values)[1](cotangents)
            return [first[name] for name in needed]

        if not given:
            return (None,) * len(ctx.needs_input_grad)
        with torch.autocast("cpu", enabled=False):
            pull_back = torch.func.vjp(gradient, values, given)[1]
            d_values, d_given = pull_back([grads[names.index(name)] for name in needed])
        return (
            *(d_values.get(name) for name in Operands._fields),
            *[None] * (len(ctx.options) + 1),
            *(d_given.get(k) for k in range(4)),
            *[None] * DIFFERENTIABLE,
        )


_ops.forward.register_autograd(Layer.backward, setup_context=Layer.setup_context)

"""Derivatives of the kernel: the first is native, and higher ones go through the plain twin.

The backward pass is itself a `Function`, so `create_graph=True` (which `torch.func.grad` always
sets) is as fast as without, until the gradient is differentiated in turn.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lstm_ops import _compat, _ops, _twin
from lstm_ops._problem import DIFFERENTIABLE, Operands, Options

_MASKS = _ops.OPERANDS - DIFFERENTIABLE
_COTANGENTS = 4


def _forward(*args: Any) -> _ops.Outputs:
    run = _ops.run_forward if _compat.are_plain(args[: _ops.OPERANDS]) else _ops.forward
    return run(*args)


def _backward(*args: Any) -> tuple[Tensor, ...]:
    plain = _compat.are_plain([arg for arg in args if isinstance(arg, Tensor)])
    return (_ops.run_backward if plain else _ops.backward)(*args)


class Layer(torch.autograd.Function):
    """Takes the arguments of `_ops.forward`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> _ops.Outputs:
        return _forward(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: _ops.Outputs) -> None:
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
        results: Sequence[Tensor | None]
        if torch.compiler.is_compiling():
            results = _backward(*args, needs)
        elif _compat.in_forward_mode() or (
            torch.is_grad_enabled() and any(map(_compat.is_batched_gradient, cotangents))
        ):
            results = _twin_gradients(ctx.options, needs, *operands, *cotangents)
        elif torch.is_grad_enabled():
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
        wanted = ctx.needs_input_grad
        first = len(wanted) - DIFFERENTIABLE - _COTANGENTS
        second = _pull_back(
            partial(_twin_gradients, ctx.options, ctx.needs),
            ctx.saved_tensors,
            [*wanted[:DIFFERENTIABLE], *[False] * _MASKS, *wanted[first:][:_COTANGENTS]],
            [grad if need else None for grad, need in zip(grads, ctx.needs, strict=True)],
        )
        return (
            *second[: _ops.OPERANDS],
            *[None] * (first - _ops.OPERANDS),
            *second[_ops.OPERANDS :],
            *[None] * DIFFERENTIABLE,
        )


def _twin_gradients(options: Options, needs: Sequence[bool], *args: Any) -> list[Tensor | None]:
    """What `_ops.backward` gives for the operands and cotangents in `args`, but differentiable."""
    with torch.autocast("cpu", enabled=False):
        return _pull_back(
            lambda *operands: _twin.run(Operands(*operands), options),
            args[: _ops.OPERANDS],
            [*needs, *[False] * _MASKS],
            args[_ops.OPERANDS :],
        )[:DIFFERENTIABLE]


def _pull_back(
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    needs: Sequence[bool],
    cotangents: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """The gradient of each input that needs one, given those of some of the function's results."""
    places = [k for k, need in enumerate(needs) if need]
    given = {k: cotangent for k, cotangent in enumerate(cotangents) if cotangent is not None}

    def restricted(*values: Tensor) -> dict[int, Tensor]:
        chosen = dict(zip(places, values, strict=True))
        results = function(*(chosen.get(k, value) for k, value in enumerate(inputs)))
        return {k: results[k] for k in given}

    if not places or not given:
        return [None] * len(inputs)
    values = [inputs[k] for k in places]
    if _compat.in_transform():
        grads = torch.func.vjp(restricted, *values)[1](given)
    else:  # torch.func refuses to run under saved-tensor hooks
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # An alias each, so that no input's gradient includes what flows through another.
            values = [
                v.view_as(v) if v.requires_grad else v.detach().requires_grad_() for v in values
            ]
            results = {k: r for k, r in restricted(*values).items() if r.requires_grad}
        grads = torch.autograd.grad(
            list(results.values()),
            values,
            [given[k] for k in results],
            retain_graph=True,
            create_graph=create_graph,
            materialize_grads=True,
        )
    found = dict(zip(places, grads, strict=True))
    return [found.get(k) for k in range(len(inputs))]


_ops.forward.register_autograd(Layer.backward, setup_context=Layer.setup_context)

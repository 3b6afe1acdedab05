"""Keeps `torch.distributions` batched: its draws, its algebra, and the checks of its arguments.

The rules are as those of `function_rules`, but serve only calls that have a batched argument.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._base.outputs import PARTS
from parallel_nets._math.layers import spread
from parallel_nets._paths.batched.function_rules import Batch


def common_answer(func: Any, checks: Tensor) -> Any:
    """What `func` gives for every member's `checks`, if it is a distribution's test; else None.

    A branch of the model's own is left to loop, since its members would seldom agree for long.
    """
    if func is compat.all_true():
        passed = func(checks)
        return passed if passed else None
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith("parallel_nets."):
        frame = frame.f_back
    if not isinstance(frame.f_locals.get("self"), PARTS) or checks[0].numel() != 1:
        return None
    return True if checks.all() else None if checks.any() else False


def _aligned(n: int, *values: Any) -> list[Any]:
    """Tensors with n members and one number of axes, so that they broadcast as a member's do."""
    rank = max(x.ndim for x in values if isinstance(x, Tensor))
    return [
        spread(x, n)[(slice(None), *[None] * (rank - x.ndim))] if isinstance(x, Tensor) else x
        for x in values
    ]


def _normal(batch: Batch, mean: Any, std: Any = 1.0, *more: Any, **options: Any) -> Any:
    if more or options or len({x.dtype for x in (mean, std) if isinstance(x, Tensor)}) > 1:
        return NotImplemented
    return torch.normal(*_aligned(batch.n, mean, std))


def _multinomial(batch: Batch, input: Tensor, *args: Any, **options: Any) -> Any:
    if input.ndim not in (2, 3):
        return NotImplemented
    return torch.multinomial(input.flatten(0, -2), *args, **options).unflatten(0, input.shape[:-1])


def _along_last(func: Any, axes: int, batch: Batch, *args: Any, **options: Any) -> Any:
    """For a function of one tensor that treats all but its last `axes` axes as a batch."""
    if len(args) != 1 or args[0].ndim <= axes or _has_tensor(options.values()):
        return NotImplemented
    return func(args[0].contiguous(), **options)


def _in_place(func: Any, batch: Batch, input: Tensor, *args: Any, **options: Any) -> Any:
    if _has_tensor((*args, *options.values())):
        raise RuntimeError(f"{func.__name__}() takes a tensor and works in place")
    batch.before_writing(input)
    return func(input, *args, **options)


def _has_tensor(values: Any) -> bool:
    return any(isinstance(value, Tensor) for value in values)


def _new(batch: Batch, input: Tensor, *args: Any, **options: Any) -> Any:
    if options or len(args) != 1 or not isinstance(args[0], torch.Size):
        return NotImplemented
    return input.new_empty((batch.n, *args[0]))


def _as_tensor(batch: Batch, data: Any, *args: Any, **options: Any) -> Any:
    return torch.as_tensor(data, *args, **options) if isinstance(data, Tensor) else NotImplemented


def _isclose(batch: Batch, input: Tensor, other: Tensor, *args: Any, **options: Any) -> Any:
    input, other = _aligned(batch.n, input, other)
    return torch.isclose(input, other, *args, **options)


def _one_hot(batch: Batch, tensor: Tensor, num_classes: Any = -1) -> Any:
    known = isinstance(num_classes, int) and num_classes >= 0
    return F.one_hot(tensor, num_classes) if known else NotImplemented


def _cross_entropy(batch: Batch, input: Tensor, target: Tensor, **options: Any) -> Any:
    given = {name: value for name, value in options.items() if value is not None}
    if list(given) != ["reduction"] or given["reduction"] != "none":
        return NotImplemented
    pair = spread(input, batch.n), spread(target, batch.n)
    return F.binary_cross_entropy_with_logits(*pair, reduction="none")


def _solve_triangular(batch: Batch, *matrices: Tensor, **options: Any) -> Any:
    if len(matrices) != 2 or min(x.ndim for x in matrices) < 3:
        return NotImplemented
    return torch.linalg.solve_triangular(*_aligned(batch.n, *matrices), **options)


_LAST_AXES = {
    torch.bernoulli: 0,
    torch.poisson: 0,
    torch.linalg.cholesky: 2,
    torch.linalg.cholesky_ex: 2,
    compat.gamma_sampler(): 0,
}
RULES: dict[Any, Callable[..., Any]] = {
    torch.as_tensor: _as_tensor,
    torch.isclose: _isclose,
    torch.normal: _normal,
    torch.multinomial: _multinomial,
    Tensor.multinomial: _multinomial,
    Tensor.new: _new,
    F.one_hot: _one_hot,
    F.binary_cross_entropy_with_logits: _cross_entropy,
    torch.linalg.solve_triangular: _solve_triangular,
    **{func: functools.partial(_along_last, func, axes) for func, axes in _LAST_AXES.items()},
    **{
        func: functools.partial(_in_place, func)
        for func in (Tensor.cauchy_, Tensor.clamp_, Tensor.exponential_, Tensor.geometric_)
    },
}

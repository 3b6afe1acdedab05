"""The calls for which their author has written a `vmap` rule.

That is how another library, such as lstm-ops, computes for all members in one call without either
knowing the other. A generated rule does not count: it runs on all of vmap's, trusted or not.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_nets._base import compat


class _Info(NamedTuple):
    batch_size: int
    randomness: str = "different"


def has_own_rule(func: Any, args: Any) -> bool:
    """Whether this is the `apply` of an `autograd.Function` that defines `vmap`.

    A function mode sees that as a call of an operator whose first argument is the class.
    """
    kind = args[0] if args else None
    return (
        isinstance(kind, type)
        and issubclass(kind, torch.autograd.Function)
        and kind.vmap is not torch.autograd.Function.vmap
        and func.__name__ == "custom_function_call"
    )


def by_own_rule(func: Any, args: Any, kwargs: dict[str, Any], n: int, level: int) -> Any:
    """Flat operands go straight to the rule: torch's way there takes longer than a small layer."""
    kind, *operands = args
    is_nested = any(isinstance(x, tuple | list | Mapping) for x in operands)
    if kwargs or is_nested or kind.generate_vmap_rule:
        return func(*args, **kwargs)
    shown = [compat.reveal_axis(x, level) if isinstance(x, Tensor) else (x, None) for x in operands]
    inputs, dims = zip(*shown, strict=True) if shown else ((), ())
    if all(dim is None for dim in dims):
        return func(*args)
    suspended = compat.suspend_vmap()
    try:
        outputs, out_dims = kind.vmap(_Info(n), dims, *inputs)
    finally:
        compat.resume_vmap(suspended)
    given = dict(zip(map(id, inputs), operands, strict=True))  # one that comes back stays itself

    def hide(output: Any, dim: Any) -> Any:
        if type(output) is tuple:
            each = dim if isinstance(dim, tuple | list) else [dim] * len(output)
            return tuple([hide(*pair) for pair in zip(output, each, strict=True)])
        if isinstance(output, Tensor) and dim is not None and id(output) not in given:
            return compat.hide_axis(output, dim, level)
        if isinstance(output, tuple | list | Mapping):
            raise TypeError(f"the vmap rule of {kind.__name__} returns a {type(output).__name__}")
        return given.get(id(output), output)

    return hide(outputs, out_dims)

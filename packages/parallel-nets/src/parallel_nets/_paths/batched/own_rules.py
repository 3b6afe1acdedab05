"""Recognises the calls for which their author has written a `vmap` rule.

That is how another library, such as lstm-ops, computes for all members in one call without either
knowing the other. A generated rule does not count: it runs on all of vmap's, trusted or not.
"""

from typing import Any

import torch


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

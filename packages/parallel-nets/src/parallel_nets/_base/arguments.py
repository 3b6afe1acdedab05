"""The arguments and results of a call, and the marks on those that hold a value for each member."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from spec_core.containers import MismatchError, map_leaves


class PerMember:
    """Marks a tensor `[B, n, ...]`, or a nest of them, as holding an input for each member."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerMember({self.value!r})"


class Stack:
    """An argument with a leading member axis. A bare tensor is shared."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def as_stack(tensor: Any, n: int, name: str = "a PerMember input") -> Stack:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor or a nest of them, got {type(tensor).__name__}")
    axis = min(tensor.ndim - 1, 1)
    if axis < 0 or tensor.shape[axis] != n:
        raise ValueError(
            f"{name} must have shape [B, {n}, ...] for {n} members, got {list(tensor.shape)}"
        )
    return Stack(tensor.transpose(0, axis))


def as_method(method: Any) -> str:
    if not isinstance(method, str):
        raise TypeError(f"method must be a method's name, as a str, got {type(method).__name__}")
    if "" in method.split("."):
        raise ValueError(
            f"method must be a name such as 'get_value' or 'actor.get_action', got {method!r}"
        )
    return method


def entry_point(model: Any, method: str) -> Any:
    """What a call runs: the method at a path such as "actor.get_action", or for "" the model."""
    target = model
    for name in method.split(".") if method else ():
        try:
            target = getattr(target, name)
        except AttributeError as error:
            raise AttributeError(
                f"method must name a method of {type(model).__name__}, got {method!r}: {error}"
            ) from None
    if not callable(target):
        raise TypeError(
            f"method must name a method of {type(model).__name__}, "
            f"but {method!r} is a {type(target).__name__}"
        )
    return target


def map_members(function: Callable[..., Any], results: list[Any]) -> Any:
    """Joins the members' results, leaf by leaf."""
    try:
        return map_leaves(function, *results)
    except MismatchError as error:
        raise ValueError(f"every member must return the same structure, got {error}") from None


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    if isinstance(nest, Tensor):
        return function(nest)
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []

    def visit(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(visit, nest)
    return found

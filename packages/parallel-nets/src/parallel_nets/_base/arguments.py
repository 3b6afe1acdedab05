"""The arguments and results of a call, and the marks on those that hold a value for each member."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from parallel_nets._base.outputs import map_outputs
from parallel_nets._base.tables import as_table, is_tensor_mapping, with_mappings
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


class WithTables(NamedTuple):
    """The only argument of a call whose own arguments have mappings of tensors among them."""

    args: Any
    kwargs: dict[str, Any]


def marked(n: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of one member's call, with each per-member tensor as a `Stack`."""
    tables = False

    def own(leaf: Any) -> Any:
        nonlocal tables
        if not isinstance(leaf, Tensor) and is_tensor_mapping(leaf):
            tables = True
            return map_leaves(own, as_table(leaf, per_member=True))
        return None if leaf is None else as_stack(leaf, n)

    def mark(leaf: Any) -> Any:
        nonlocal tables
        if isinstance(leaf, PerMember):
            return map_leaves(own, leaf.value)
        if isinstance(leaf, Tensor) or not is_tensor_mapping(leaf):
            return leaf
        tables = True
        return as_table(leaf)

    args, kwargs = map_leaves(mark, args), kwargs and map_leaves(mark, kwargs)
    return ((WithTables(args, kwargs),), {}) if tables else (args, kwargs)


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
    return functools.partial(_enter, target)


def _enter(target: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is WithTables:
        args, kwargs = with_mappings(args[0])
    return target(*args, **kwargs)


def map_members(function: Callable[..., Any], results: list[Any]) -> Any:
    """Joins the members' results, leaf by leaf."""
    try:
        return map_outputs(function, *results)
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

"""Walks what members return, into distributions and mappings of tensors too.

A distribution is copied field by field. Until `member_axis` finishes it, the copy has one member's
batch shape, and tensors with a leading member axis. A tensor that is both returned and held by a
distribution stays one object, since a transform knows the sample in its cache by identity.
"""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from parallel_nets._base import compat, objects
from parallel_nets._base.tables import as_table, is_tensor_mapping
from spec_core.containers import map_leaves

PARTS = (Distribution, Transform, Constraint)  # what a distribution is made of
_PLAIN = objects.ATOMS | {torch.Size}
_NUMBERS = (torch.Size, torch.SymInt, np.generic)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)


def cannot_stack(where: str, why: str) -> TypeError:
    return TypeError(
        f"the members' {where} cannot be stacked: {why}. Return its tensors, and build it outside"
    )


class Walk:
    """One pass of `function` over the leaves of a nest, or of several that are alike."""

    __slots__ = ("_function", "_held", "_returned")

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # By the ids of the members' values: the result, and the values, so that the ids last.
        self._returned: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._held: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def replace(self, value: Any, result: Any) -> None:
        """Makes `result` the outcome for `value`, which is then not looked into."""
        self._held[(id(value),)] = result, value

    def leaf(self, *values: Any) -> Any:
        """For `map_leaves`. `function` gets tensors, and whatever this class does not open."""
        first = values[0]
        if isinstance(first, Tensor):
            key = tuple(map(id, values))
            if key in self._held:
                return self._held[key][0]
            result = self._function(*values)
            self._returned[key] = result, values
            return result
        if isinstance(first, Distribution):
            return self.part(type(first).__name__, *values)
        if all(map(is_tensor_mapping, values)):
            if any(other is first for other in values[1:]):
                raise cannot_stack(type(first).__name__, "all members return the same object")
            return map_leaves(self.leaf, *map(as_table, values))
        return self._function(*values)

    def part(self, where: str, *values: Any) -> Any:
        """The same inside a distribution, where `function` gets only tensors."""
        first = values[0]
        if len(values) == 1 and type(first) in _PLAIN:
            return first
        key = tuple(map(id, values))
        if known := self._held.get(key):
            return known[0]
        if all(isinstance(value, Tensor) for value in values):
            self._held[key] = self._returned.get(key) or (self._function(*values), values)
            return self._held[key][0]
        kind: Any = type(first)
        if any(type(value) is not kind for value in values):
            kinds = sorted({type(value).__name__ for value in values})
            raise cannot_stack(where, f"it is a {' in one and a '.join(kinds)} in another")
        if is_constant(first):
            if any(value is not first and value != first for value in values):
                raise cannot_stack(where, f"it is not a tensor, and differs: {list(values)}")
            return first
        if kind in (tuple, list) and all(len(value) == len(first) for value in values):
            rows = enumerate(zip(*values, strict=True))
            return kind(self.part(f"{where}[{i}]", *row) for i, row in rows)
        if kind is dict and all(value.keys() == first.keys() for value in values):
            return {k: self.part(f"{where}[{k!r}]", *(x[k] for x in values)) for k in first}
        if not isinstance(first, PARTS) or isinstance(first, nn.Module) or objects.slots(kind):
            raise cannot_stack(where, f"it is a {kind.__name__}")
        fields = list(map(compat.distribution_fields, values))
        for held in fields[1:]:
            if odd := held.keys() ^ fields[0].keys():
                raise cannot_stack(f"{where}.{min(odd)}", "only some members have it")
        copy = object.__new__(kind)
        self._held[key] = copy, values
        for name in fields[0]:
            vars(copy)[name] = self.part(f"{where}.{name}", *[held[name] for held in fields])
        return copy


def is_constant(value: Any) -> bool:
    if isinstance(value, _FUNCTIONS):
        return all(map(objects.is_fixed, objects.parts(value)))
    return objects.is_fixed(value) or isinstance(value, _NUMBERS)


def is_flat(output: Any) -> bool:
    """Whether `output` is a tuple of plain tensors, which needs no walk."""
    return type(output) is tuple and {Tensor}.issuperset(map(type, output))


def map_outputs(function: Callable[..., Any], output: Any, *others: Any) -> Any:
    if isinstance(output, Tensor):
        return function(output, *others)
    if not others and is_flat(output):
        return tuple(map(function, output))
    return map_leaves(Walk(function).leaf, output, *others)

"""Finds the names that a model's own code uses, without running it.

It follows functions through their globals, closures and imports, and a class or a module through
those of its entries that the code found so far names. Torch, NumPy, the standard library and this
package are not entered. So it finds too much, rather than too little, but for computed names.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

from parallel_nets._base import objects

_LIBRARIES = frozenset(("torch", "numpy", "parallel_nets", "spec_core", *sys.stdlib_module_names))
_CALLED_BY_TORCH = ("forward", "backward", "setup_context", "jvp", "train", "eval")
_NOT_IN_A_CALL = ("__init__", "__getstate__", "__setstate__", "__reduce_ex__", "__deepcopy__")
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType)


def is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    quoted = [x for x in code.co_consts if isinstance(x, str) and x.isidentifier()]
    return frozenset(code.co_names).union(quoted, *inner)


def _is_implicit(name: str) -> bool:
    return name.startswith("__") and name not in _NOT_IN_A_CALL


def names_used(roots: Iterable[Any], called: Iterable[str] = ()) -> set[str]:
    """The names in the code that `roots` lead to: classes, functions, and objects that hold any."""
    names: set[str] = {*_CALLED_BY_TORCH, *called}
    scopes: list[tuple[Mapping[str, Any], bool]] = []  # and whether it is a class's
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        while pending:
            value = pending.pop()
            if type(value) not in objects.ATOMS and id(value) not in seen:
                seen[id(value)] = value
                with contextlib.suppress(Exception):  # a global may be a proxy that cannot be read
                    pending += _visit(value, names, scopes)
        pending = [
            entry
            for scope, is_class in scopes
            for name, entry in list(scope.items())
            if name in names or (is_class and callable(entry) and _is_implicit(name))
            if type(entry) not in objects.ATOMS and id(entry) not in seen
        ]
    return names


def _visit(value: Any, names: set[str], scopes: list[tuple[Mapping[str, Any], bool]]) -> list[Any]:
    """Adds to `names` and `scopes`, and returns what `value` leads to."""
    kind = type(value)
    if issubclass(kind, type):
        scopes += [(vars(base), True) for base in value.__mro__ if not is_library(base.__module__)]
        return []
    if issubclass(kind, types.ModuleType):
        if not is_library(vars(value).get("__name__")):
            scopes.append((vars(value), False))
        return []
    if kind in _NATIVE:  # it may have been imported under another name
        names.add(value.__name__)
        return []
    if kind is property:
        return [value.fget, value.fset]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is types.FunctionType:
        scope = value.__globals__
        if is_library(scope.get("__name__")):
            return objects.parts(value)
        used = _names_in(value.__code__)
        names |= used
        package = scope.get("__package__")
        imported = [sys.modules.get(path) for name in used for path in (name, f"{package}.{name}")]
        return [*objects.parts(value), *map(scope.get, used), *imported]
    if objects.is_fixed(value):
        return []
    return [kind] if objects.is_opaque(value) else [kind, *objects.parts(value)]

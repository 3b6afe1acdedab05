"""Walks and copies the Python objects that a member keeps in plain attributes."""

import array
import collections
import contextlib
import copy
import dis
import enum
import functools
import io
import logging
import pathlib
import random
import socket
import threading
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from parallel_nets._base import compat
from spec_core import TensorSpec

Graph: TypeAlias = dict[int, tuple[Any, list[Any]]]  # by id: an object, and what it refers to

ATOMS = frozenset(
    (type(None), bool, int, float, complex, str, bytes, object, torch.dtype, torch.device)
)
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator)
BYTES = (np.ndarray, bytearray, array.array)
COLLECTIONS = (list, set, collections.deque)
EMPTY: Any = object()  # what a slot or a cell holds before it is set


class Inert:
    """The base of stand-ins that must not be looked into."""

    __slots__ = ()


_FIXED = (Inert, type, types.ModuleType, enum.Enum, logging.Logger, pathlib.PurePath, TensorSpec)
_BUILT_IN = frozenset((dict, list, tuple, set))  # the common cases, which need no further checks
_FUNCTIONS = (types.FunctionType, types.BuiltinMethodType)
_TRANSPARENT = (dict, list, tuple, functools.partial, nn.Module, Tensor, *_FUNCTIONS)
_MUTABLE = (dict, Tensor, types.CellType, *COLLECTIONS, *BYTES, *GENERATORS)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_RESOURCES = (threading.Thread, io.IOBase, socket.socket)
_LIVE = (*_LOCKS, *_RESOURCES)
_GLOBAL_GENERATORS = frozenset(
    id(getattr(draw, "__self__", draw))
    for draw in (random.random, np.random.rand, torch.default_generator)
)


def is_fixed(value: Any) -> bool:
    """Whether `value` cannot change, or belongs to the whole process and not to a member."""
    kind = type(value)
    return kind in ATOMS or issubclass(kind, _FIXED) or id(value) in _GLOBAL_GENERATORS


@functools.lru_cache(1024)
def slots(kind: type) -> tuple[Any, ...]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    found = (item for scope in declared for item in scope.values())
    return tuple(item for item in found if isinstance(item, types.MemberDescriptorType))


def slot_value(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return EMPTY


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY


@functools.lru_cache(1024)
def _assigns_nonlocal(code: types.CodeType) -> bool:
    steps = dis.get_instructions(code)
    return any(step.opname == "STORE_DEREF" and step.argval in code.co_freevars for step in steps)


def instance_dict(value: Any) -> dict[str, Any] | None:
    held = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    return held if isinstance(held, dict) else None


def parts(value: Any) -> list[Any]:
    """What `value` refers to: its items, then its slots, then its `__dict__`."""
    if type(value) in _BUILT_IN:
        return [*value, *value.values()] if type(value) is dict else list(value)
    if isinstance(value, dict):
        found = [*dict.keys(value), *dict.values(value)]
        if isinstance(value, collections.OrderedDict):  # whose order the dict below does not know
            found = [*value.keys(), *value.values()]
    elif isinstance(value, (tuple, frozenset, *COLLECTIONS)):
        found = list(value)
    elif isinstance(value, types.FunctionType):
        cells: Iterable[Any] = value.__closure__ or ()
        if cells and not _assigns_nonlocal(value.__code__):
            cells = map(cell_value, cells)
        return [*cells, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    elif isinstance(value, types.CellType):
        return [cell_value(value)]
    elif isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    elif isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    elif isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, weakref.ref):
        return [value()] if isinstance(value(), nn.Module | Tensor) else []
    elif isinstance(value, np.random.Generator):
        return [value.bit_generator]
    elif isinstance(value, (Tensor, *BYTES, *GENERATORS)):
        return []
    elif compat.is_wrapped_hook(value):
        return list(value.__getstate__().values())
    else:
        found = []
    found += [slot_value(slot, value) for slot in slots(type(value))]  # type: ignore[arg-type]
    held = instance_dict(value)
    return found if held is None else [*found, held]


def _holds(value: Any, kinds: tuple[type, ...]) -> bool:
    held = instance_dict(value) or {}
    return any(issubclass(kind, kinds) for kind in {type(value), *map(type, held.values())} - ATOMS)


def is_live(value: Any) -> bool:
    """Whether `value` is or has a lock, a thread or a file, and so may be in use elsewhere."""
    return not isinstance(value, nn.Module) and _holds(value, _LIVE)


def is_opaque(value: Any) -> bool:
    """Whether a change to `value` cannot be seen or safely undone: an iterator, a queue, a file."""
    if isinstance(value, _TRANSPARENT):
        return False
    return is_live(value) or (isinstance(value, Iterator) and instance_dict(value) is None)


def is_mutable(value: Any) -> bool:
    if isinstance(value, _MUTABLE):
        return True
    return bool(slots(type(value))) or is_opaque(value)  # type: ignore[arg-type]


def has_fields(value: Any) -> bool:
    return instance_dict(value) is not None and not isinstance(
        value, (*_FUNCTIONS, functools.partial)
    )


def is_layer(value: Any) -> bool:
    return isinstance(value, nn.Module) and "_blueprint" in vars(value)


def reach(roots: Iterable[Any], stop: Container[int] = (), *, enter_opaque: bool = False) -> Graph:
    """All that `roots` lead to. Stacked layers, and the objects in `stop`, are not entered."""
    graph: Graph = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        key, built_in = id(value), type(value) in _BUILT_IN
        if key in graph or (not built_in and is_fixed(value)):
            continue
        closed = key in stop or (not built_in and is_layer(value))
        if not (closed or built_in) and is_opaque(value):
            closed = not enter_opaque or _holds(value, _RESOURCES)
        found = [] if closed else parts(value)
        graph[key] = value, found
        pending += [part for part in found if type(part) not in ATOMS]
    return graph


def mutables(roots: Iterable[Any], stop: Container[int] = ()) -> dict[int, Any]:
    """The objects that `roots` lead to and that can change, by id."""
    found = reach(roots, stop).items()
    return {key: value for key, (value, _) in found if key not in stop and is_mutable(value)}


def leading_to(graph: Graph, targets: Iterable[int]) -> set[int]:
    """The ids in `graph` from which one of `targets` is reached, these included."""
    parents = collections.defaultdict(list)
    for key, (_, found) in graph.items():
        for part in found:
            parents[id(part)].append(key)
    seen = set(targets)
    pending = list(seen)
    while pending:
        fresh = set(parents.get(pending.pop(), ())) - seen
        seen |= fresh
        pending += fresh
    return seen


def enclosed(graph: Graph, stop: Container[int] = ()) -> dict[int, Any]:
    """What functions hold. A function is never copied, so neither is that."""
    return mutables((value for value, _ in graph.values() if isinstance(value, _FUNCTIONS)), stop)


def copy_values(values: list[Any], memo: dict[int, Any]) -> list[Any]:
    """Deep copies, in which `memo` gives the replacements. What cannot be copied is shared."""
    graph = reach(values, memo, enter_opaque=True)
    for key, value in enclosed(graph, memo).items():
        memo.setdefault(key, value)
    memo.setdefault(id(memo), []).append(graph)  # as `deepcopy` does, so that no id is used again
    for key, (value, found) in graph.items():
        memo.update((id(part), part) for part in found if is_fixed(part))
        if key in memo:
            continue
        if isinstance(value, Tensor) and not (value.is_leaf and value.layout is torch.strided):
            memo[key] = value.detach().clone()
        elif isinstance(value, weakref.ref) and found and id(found[0]) in memo:
            _redirect(value, memo[id(found[0])], memo)
        elif isinstance(value, _LOCKS) or _holds(value, _RESOURCES):
            memo[key] = value
        elif not found:
            _copy(value, memo)
    return [value if is_fixed(value) else _copy(value, memo) for value in values]


def _redirect(reference: weakref.ref[Any], target: Any, memo: dict[int, Any]) -> None:
    """Has copies that are made with `memo` refer to `target` instead.

    Python 3.14's `deepcopy` returns a weak reference without a look at the memo. It gets the
    earlier rule back, which differs only for a reference that is in a memo.
    """
    memo[id(reference)] = weakref.ref(target)
    if weakref.ref in (unseen := vars(copy).get("_atomic_types", set())):
        vars(copy)["_deepcopy_dispatch"][weakref.ref] = lambda value, _: value
        unseen.discard(weakref.ref)


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    with contextlib.suppress(TypeError):
        return copy.deepcopy(value, memo)
    memo[id(value)] = value
    return value


def relink(values: list[Any], replacements: dict[int, Any]) -> list[Any]:
    """`values` with the objects in `replacements` exchanged. Only what leads to one is copied."""
    graph = reach(values, replacements)
    if graph.keys().isdisjoint(replacements):
        return values
    changing = leading_to(graph, graph.keys() & replacements.keys())
    memo = {key: value for key, (value, _) in graph.items() if key not in changing} | replacements
    for key in changing:
        value, found = graph[key]
        memo.update((id(part), part) for part in found if is_fixed(part))
        if isinstance(value, weakref.ref) and id(found[0]) in replacements:
            _redirect(value, replacements[id(found[0])], memo)
    return [_copy(value, memo) if id(value) in changing else value for value in values]


def generator_state(generator: Any) -> Any:
    """A value that compares with `==`."""
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    legacy = isinstance(generator, np.random.RandomState)
    return _listed(generator.get_state(legacy=False) if legacy else generator.state)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.state = state


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state

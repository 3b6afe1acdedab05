"""What batched code sees of the attributes that are stored for each member.

Tensors are stacked, and values that are alike are handed over as they are. Anything else is
withheld. When the code uses a withheld object, the next attempt opens it: the code gets a new
object of that class, whose fields are treated in the same way. What it writes into an ignored
attribute is dealt out to the members once the call has succeeded. Any other edit needs the loop.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Container, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor, nn

from parallel_nets._base import objects
from parallel_nets._base.compare import Comparison
from parallel_nets._base.outputs import Walk
from parallel_nets._base.snapshot import is_unchanged
from parallel_nets._paths.batched.function_mode import BatchMode, Changed, Unbatchable
from parallel_nets._paths.batched.withheld import (
    Withheld,
    WithheldCallable,
    guard_reads,
    needs_guard,
)
from parallel_nets._storage.blueprint import Unset
from parallel_nets._storage.selection import Members

Path: TypeAlias = tuple[str, ...]  # an attribute, and the fields that lead on from it


class _Opened(NamedTuple):
    name: str  # of the attribute that it lies in
    now: Any  # the dict or list that the code may edit
    before: Any
    originals: list[Any]  # the members'


class OwnValues:
    def __init__(
        self, mode: BatchMode, members: Members, ignored: Container[str], opened: Container[Path]
    ) -> None:
        self._mode, self._members, self._ignored, self._to_open = mode, members, ignored, opened
        self.held: list[tuple[str, Any]] = []  # handed over as they are, and not to be edited
        self.wanted: set[Path] = set()  # what the code used, and might be given opened
        self._guarded: set[int] = set()
        self._opened: list[_Opened] = []
        self._given: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}  # by the members' ids

    def attribute(self, name: str, values: list[Any], is_label: bool) -> Any:
        members = self._members
        if is_label:
            return values[members.indices[0]]
        return self._value((name,), [members.of(values[i]) for i in members.indices])

    def withhold(self, values: list[Any], reason: str, path: Path | None = None) -> Any:
        mode, wanted = self._mode, self.wanted

        def refuse() -> NoReturn:
            wanted.update([path] if path else ())
            mode.failure = Unbatchable(reason)
            raise mode.failure

        return (WithheldCallable if any(map(callable, values)) else Withheld)(values, refuse)

    def guard(self, owners: Iterable[Any]) -> None:
        """Makes even reading a field a use, where `is None` could tell the members apart."""
        for owner in owners if self._guarded else ():
            guard_reads(owner, [name for name, x in vars(owner).items() if id(x) in self._guarded])

    def _value(self, path: Path, values: list[Any]) -> Any:
        first = values[0]
        are_tensors = all(isinstance(value, Tensor) for value in values)
        mixed = any(type(value) is not type(first) for value in values)
        if not are_tensors and (mixed or objects.is_fixed(first)):
            return self._constant(path, values)
        key = tuple(map(id, values))
        if key not in self._given:
            made = self._stacked(path, values) if are_tensors else self._object(path, values)
            self._given[key] = made, values
        return self._given[key][0]

    def _constant(self, path: Path, values: list[Any]) -> Any:
        first, name = values[0], ".".join(path)
        if all(value is first or Comparison({}, {}).same(first, value) for value in values):
            return first
        if len(path) == 1 and name not in self._ignored:
            raise Changed(f"the members have come to differ in {name}", name)
        return self._differing(name, values)

    def _differing(self, name: str, values: list[Any]) -> Any:
        withheld = self.withhold(values, f"it uses {name}, in which the members differ")
        self._given[(id(withheld),)] = withheld, values
        if needs_guard(values):
            self._guarded.add(id(withheld))
        return withheld

    def _stacked(self, path: Path, values: list[Tensor]) -> Any:
        forms = {(x.shape, x.dtype, x.device, x.layout) for x in values}
        unseen = len(path) > 1 and self._members.compiled  # it is no input of the graph
        if len(forms) > 1 or values[0].layout is not torch.strided or unseen:
            return self.withhold(values, f"it uses {'.'.join(path)}, which cannot be stacked")
        self._mode.copies.append(torch.stack(values))
        return self._mode.hide(self._mode.copies[-1])

    def _object(self, path: Path, values: list[Any]) -> Any:
        first = values[0]
        editable = type(first) in (dict, list) or objects.has_fields(first)
        writable = editable and path[0] in self._ignored
        if not (writable or path in self._to_open) and _are_alike(values):
            self.held.append((path[0], first))
            return first
        if inspect.isroutine(first):
            return self._differing(".".join(path), values)
        reason = f"it uses {'.'.join(path)}, of which each member has its own"
        if not _can_open(values):
            return self.withhold(values, reason)
        if path in self._to_open or (len(path) > 1 and type(first) in (dict, list, tuple)):
            return self._open(path, values)
        return self.withhold(values, reason, path)

    def _open(self, path: Path, values: list[Any]) -> Any:
        kind, items = type(values[0]), (*path, "item")
        if kind is tuple:
            parts = tuple(self._value(items, list(row)) for row in zip(*values, strict=True))
            return self._unless_told_apart(parts, path, values)
        made: Any = kind() if kind in (dict, list, SimpleNamespace) else object.__new__(kind)
        self._given[tuple(map(id, values))] = made, values  # its fields may lead back to it
        now, *originals = (x if kind in (dict, list) else vars(x) for x in (made, *values))
        if kind is list:
            now += [self._value(items, list(row)) for row in zip(*values, strict=True)]
        else:
            for key in {key: None for held in originals for key in held}:
                row = [held.get(key, Unset) for held in originals]
                now[key] = self._value(items if kind is dict else (*path, key), row)
        if kind in (dict, list):
            if (given := self._unless_told_apart(now, path, values)) is not now:
                return given
        else:
            self.guard([made])
        self._opened.append(_Opened(path[0], now, now.copy(), originals))
        return made

    def _unless_told_apart(self, container: Any, path: Path, values: list[Any]) -> Any:
        """Reading an item cannot be guarded, as reading a field can."""
        if any(id(x) in self._guarded for x in objects.parts(container)):
            return self.withhold(values, f"it uses {'.'.join(path)}, whose items differ")
        return container

    def edited(self) -> list[_Opened]:
        """The opened objects that the code has edited, which must lie in ignored attributes."""
        found = [x for x in self._opened if not _same_parts(x.now, x.before)]
        for name, _, _, originals in found:
            if name not in self._ignored or len(set(map(id, originals))) < len(originals):
                raise Changed(f"it edits {name}", name)
        return found

    def writes(
        self, assigned: list[tuple[str, Any, Callable[[int, Any], None]]], foreign: Container[int]
    ) -> list[Callable[[], None]]:
        """The steps that give each member what the code wrote. Nothing is changed yet.

        `assigned` has an attribute's name, its new value, and what stores that for a member.
        The objects in `foreign` belong to all members, or to this call.
        """
        edited, steps = self.edited(), list[Callable[[], None]]()
        name = (edited or assigned)[0][0]
        shared = any(id(x.originals[0]) in foreign for x in edited)
        if self._members.compiled or shared:
            raise Changed(f"it edits {name}", name)
        for position, index in enumerate(self._members.indices):
            walk = Walk(functools.partial(self._piece, position, foreign))
            for made, values in self._given.values():
                walk.replace(made, values[position])
            try:
                for name, now, before, originals in edited:
                    own = walk.part(name, _changes(now, before))
                    steps.append(functools.partial(_update, originals[position], own))
                for name, value, store in assigned:
                    steps.append(functools.partial(store, index, walk.part(name, value)))
            except TypeError:
                raise Changed(f"it puts in {name} what is not a tensor", name) from None
        return steps

    def _piece(self, position: int, foreign: Container[int], tensor: Tensor) -> Tensor:
        if id(tensor) in foreign or tensor.layout is not torch.strided:
            raise TypeError("a copy would not follow the original")
        if not self._mode.is_batched(tensor):
            return tensor.clone()
        return self._mode.reveal(tensor)[position]  # type: ignore[no-any-return]


def _are_alike(values: list[Any]) -> bool:
    first = values[0]
    held = objects.mutables([first]).values()
    return not any(isinstance(x, Tensor) or objects.is_opaque(x) for x in held) and all(
        Comparison({}, {}).same(first, value) for value in values[1:]
    )


def _can_open(values: list[Any]) -> bool:
    first, kind = values[0], values[0].__class__
    if kind is dict:
        return all(list(value) == list(first) for value in values)
    if kind in (list, tuple):
        return all(len(value) == len(first) for value in values)
    if isinstance(first, nn.Module) or objects.slots(kind) or objects.is_opaque(first):
        return False
    return kind is SimpleNamespace or (objects.has_fields(first) and _is_made_of_fields(kind))


@functools.lru_cache(1024)
def _is_made_of_fields(kind: type) -> bool:
    if hasattr(kind, "__del__"):
        return False
    try:
        object.__new__(kind)
    except TypeError:  # it has state in C
        return False
    return True


def _same_parts(now: Any, before: Any) -> bool:
    a, b = objects.parts(now), objects.parts(before)
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(is_unchanged, a, b)))


def _changes(now: Any, before: Any) -> Any:
    if isinstance(now, list):
        return now.copy()
    added = {key: value for key, value in now.items() if value is not before.get(key, Unset)}
    return added | dict.fromkeys(before.keys() - now.keys(), Unset)


def _update(original: Any, changes: Any) -> None:
    if isinstance(original, list):
        original[:] = changes
        return
    for key, value in changes.items():
        if value is Unset:
            original.pop(key, None)
        else:
            original[key] = value

"""Tells what a call did to the objects that members hold, and undoes it."""

import operator
import types
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_nets._base import compat, objects
from parallel_nets._base.compare import same_values
from parallel_nets._base.contents import Contents


class Snapshot:
    """The state of all that `roots` lead to, apart from the objects in `stop`.

    Without `values`, no tensor is copied, so one that was written to cannot be restored.
    """

    def __init__(self, roots: Iterable[Any], stop: Container[int], *, values: bool) -> None:
        self.graph = objects.reach(roots, stop)
        self.tensors: dict[int, tuple[Tensor, int | None, Tensor | None]] = {}
        self.opaque: list[Any] = []
        self._states: list[tuple[Any, list[Any], Any]] = []
        for key, (value, parts) in self.graph.items():
            if key in stop or not objects.is_mutable(value):
                continue
            if isinstance(value, Tensor):
                copied = _copy(value) if values and not compat.is_traced(value) else None
                self.tensors[key] = value, compat.version(value), copied
            elif objects.is_opaque(value):
                self.opaque.append(value)
            else:
                self._states.append((value, parts, _content(value)))
        self._contents: Contents | None = None

    def is_surely_unchanged(self) -> bool:
        """A quick answer for the usual settings, which are lists and dicts. False for any other."""
        if self._contents is None:
            values = [value for value, _, _ in self._states]
            usual = not (self.tensors or self.opaque) and set(map(type, values)) <= {list, dict}
            if not usual or self._edited():
                return False
            self._contents = Contents([*values, *(x.values() for x in values if type(x) is dict)])
        return self._contents.are_intact()

    def changed(self) -> set[int]:
        """The ids of the objects that have changed, and of those that led to one."""
        found = [id(state[0]) for state in self._edited()] + self.written()
        return objects.leading_to(self.graph, found) if found else set()

    def only_filled(self) -> bool:
        """Whether every change was a cache's: a new entry or field, or a value in place of None."""
        return not self.written() and all(_was_filled(x, parts) for x, parts, _ in self._edited())

    def written(self) -> list[int]:
        return [
            key
            for key, (tensor, version, before) in self.tensors.items()
            if compat.version(tensor) != version or not (before is None or _same(tensor, before))
        ]

    def restore(self) -> None:
        for key in self.written():
            tensor, _, before = self.tensors[key]
            if before is not None:
                tensor.data = _copy(before)
        self.put_back(self._edited())

    def rewind(self) -> list[tuple[Any, list[Any], Any]]:
        """Restores all but the tensors, and returns what `put_back` needs to redo the changes."""
        edited = self._edited()
        later = [(value, objects.parts(value), _content(value)) for value, _, _ in edited]
        self.put_back(edited)
        return later

    @staticmethod
    def put_back(states: list[tuple[Any, list[Any], Any]]) -> None:
        for state in states:
            _write(*state)

    def _edited(self) -> list[tuple[Any, list[Any], Any]]:
        return [
            (value, parts, content)
            for value, parts, content in self._states
            if not _same_parts(objects.parts(value), parts) or _content(value) != content
        ]


def _copy(tensor: Tensor) -> Tensor:
    with compat.without_tracers(), torch.inference_mode(tensor.is_inference()):
        return tensor.detach().clone()


def _same(tensor: Tensor, before: Tensor) -> bool:
    with compat.without_tracers():
        return same_values(tensor, before)


def _same_parts(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and (
        all(map(operator.is_, now, before)) or all(map(is_unchanged, now, before))
    )


def _was_filled(value: Any, before: list[Any]) -> bool:
    now = objects.parts(value)
    if isinstance(value, set):
        return set(map(id, before)) <= set(map(id, now))
    if isinstance(value, dict):
        (keys, before), (later_keys, now) = _entries(value, before), _entries(value, now)
        if not _same_parts(later_keys[: len(keys)], keys):
            return False
        now = now[: len(keys)]
    elif isinstance(value, (*objects.GENERATORS, *objects.BYTES)):
        return False
    return len(now) == len(before) and all(
        old is None or old is objects.EMPTY or is_unchanged(new, old)
        for new, old in zip(now, before, strict=True)
    )


def _entries(value: Any, parts: list[Any]) -> tuple[list[Any], list[Any]]:
    """The keys and the values among a dict's `parts`."""
    slots = objects.slots(type(value))  # type: ignore[arg-type]
    count = (len(parts) - len(slots) - (objects.instance_dict(value) is not None)) // 2
    return parts[:count], parts[count : 2 * count]


def is_unchanged(a: Any, b: Any) -> bool:
    """Whether `a` is `b`, or an equal constant."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (tuple, torch.Size):
        return len(a) == len(b) and all(map(is_unchanged, a, b))
    return type(a) in objects.ATOMS and bool(a == b)


def _content(value: Any) -> Any:
    if isinstance(value, objects.GENERATORS):
        return objects.generator_state(value)
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject or not value.flags.writeable:
            return None
        return value.tobytes()
    return value[:] if isinstance(value, objects.BYTES) else None


def _write(value: Any, parts: list[Any], content: Any) -> None:
    if isinstance(value, objects.GENERATORS):
        objects.set_generator_state(value, content)
    elif isinstance(value, np.ndarray):
        value[...] = np.frombuffer(content, value.dtype).reshape(value.shape)
    elif isinstance(value, objects.BYTES):
        value[:] = content
    elif isinstance(value, types.CellType):
        value.cell_contents = parts[0]
    else:
        items = parts[: len(parts) - (objects.instance_dict(value) is not None)]
        for slot in reversed(objects.slots(type(value))):  # type: ignore[arg-type]
            if (held := items.pop()) is not objects.EMPTY:
                slot.__set__(value, held)
            elif objects.slot_value(slot, value) is not objects.EMPTY:
                slot.__delete__(value)
        _refill(value, items)


def _refill(value: Any, items: list[Any]) -> None:
    if isinstance(value, dict):
        value.clear()
        half = len(items) // 2
        for key, item in zip(items[:half], items[half:], strict=True):
            value[key] = item
    elif isinstance(value, objects.COLLECTIONS):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(items)

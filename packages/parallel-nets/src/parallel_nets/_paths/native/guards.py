"""Records what a trace has read, so that each call can check it in a microsecond or two."""

from collections.abc import Sized
from operator import is_
from typing import Any

MISSING: Any = object()


class Guards:
    def __init__(self) -> None:
        self._known: set[tuple[int, str, str]] = set()
        self._entries: tuple[list[Any], ...] = [], [], [], []  # arguments, and then the result
        self._attributes: tuple[list[Any], ...] = [], [], [], []
        self._containers: list[Sized] = []
        self._lengths: list[int] = []
        self._empty: list[Sized] = []
        self._contents: list[tuple[Any, list[Any]]] = []

    def entry(self, held: dict[str, Any], name: str) -> Any:
        return self._note(self._entries, "entry", held, name, dict.get(held, name, MISSING))

    def attribute(self, owner: Any, name: str) -> Any:
        """It must be one that gives the same object each time."""
        return self._note(self._attributes, "attribute", owner, name, getattr(owner, name, MISSING))

    def length(self, container: Sized) -> int:
        is_new = self._is_new(container, "length", "")
        if is_new and not container:
            self._empty.append(container)
        elif is_new:
            self._containers.append(container)
            self._lengths.append(len(container))
        return len(container)

    def items(self, container: list[Any] | dict[str, Any]) -> list[Any]:
        """A list's items or a dict's keys."""
        if self.length(container) and self._is_new(container, "items", ""):
            self._contents.append((container, list(container)))
        return list(container)

    def hold(self) -> bool:
        dicts, keys, defaults, entries = self._entries
        owners, names, fallbacks, attributes = self._attributes
        for container, items in self._contents:
            if not all(map(is_, container, items)):
                return False
        return (
            all(map(is_, map(dict.get, dicts, keys, defaults), entries))
            and all(map(is_, map(getattr, owners, names, fallbacks), attributes))
            and list(map(len, self._containers)) == self._lengths
            and not any(self._empty)
        )

    def _note(self, columns: Any, sort: str, owner: Any, name: str, value: Any) -> Any:
        if self._is_new(owner, sort, name):
            for column, item in zip(columns, (owner, name, MISSING, value), strict=True):
                column.append(item)
        return value

    def _is_new(self, owner: Any, sort: str, name: str) -> bool:
        count = len(self._known)
        self._known.add((id(owner), sort, name))
        return len(self._known) > count

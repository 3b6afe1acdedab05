"""Tells quickly whether some dicts and lists still hold the very objects that they did."""

import operator
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

_END = (object(),)  # so that a change in length shows as a difference


class Contents:
    """A record of what `holders` hold. Each is a list, a dict, or a live view of its values."""

    __slots__ = ("_empty", "_filled", "_items")

    def __init__(self, holders: Iterable[Collection[Any]]) -> None:
        self._empty: list[Collection[Any]] = []
        self._filled: list[Collection[Any]] = []
        for holder in holders:
            (self._filled if holder else self._empty).append(holder)
        self._filled.append(_END)
        self._items = list(chain.from_iterable(self._filled))

    def are_intact(self) -> bool:
        now = chain.from_iterable(self._filled)
        return all(map(operator.is_, now, self._items)) and not any(self._empty)

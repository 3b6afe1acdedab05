"""What a save needs to know about one set of rows: what they were, and which have changed.

Time is cut into *epochs* by saves. Each record carries the low 16 bits of the epoch of its last
write, so a row that is 65,536 epochs old is written once more, needlessly. Only erased ids are
listed. Each open `View` is told of a change before it happens.
"""

import array
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from param_store._base.arrays import Array, raw_bytes
from param_store._base.interrupts import Step
from param_store._kernels.reference import PlainRows
from param_store._shard.view import EPOCHS, View

_MIN_ERASED = 2**16  # ids that are remembered, or a quarter of the rows if that is more


class Tracker:
    """Must hear of each overwrite and erasure before it happens. Its owner holds the engine."""

    def __init__(self, rows: PlainRows) -> None:
        self.rows = rows
        self._views: list[weakref.ref[View]] = []
        self._epoch = 0
        self._known_from: int | None = None  # the first epoch whose changes are all known
        self._erased: dict[int, array.array[int]] = {}  # by epoch, oldest first
        self._erased_count = 0

    def view(self, record: np.dtype[Any]) -> View:
        self._open_views()
        self._views.append(weakref.ref(view := View(self.rows, record)))
        return view

    def _open_views(self) -> list[View]:
        views = [view for ref in self._views if (view := ref()) is not None and view.is_open]
        self._views = [weakref.ref(view) for view in views]
        return views

    def begin_epoch(self, epoch: int) -> None:
        self.rows.epoch, self._epoch = epoch % EPOCHS, epoch
        if self._known_from is None:
            self._known_from = epoch

    def knows(self, epochs: range) -> bool:
        return self._known_from is not None and self._known_from <= epochs.start

    def erased_in(self, epochs: range) -> list["array.array[int]"]:
        """Those of epochs that are over never change."""
        return [ids for epoch, ids in self._erased.items() if epoch in epochs]

    def plan_write(self, ids: Array) -> list[Step]:
        """What must come before these ids' rows are overwritten: nothing, unless a save is on."""
        return [partial(self._before_write, ids)] if self._views else []

    def _before_write(self, ids: Array) -> None:
        if views := self._open_views():
            places = self._locate(ids)
            for view in views:
                view.keep(places)

    def erase(self, ids: Array) -> None:
        """Safe to repeat."""
        is_listing = self._known_from is not None and self._known_from <= self._epoch
        if is_listing or self._views:
            places = self._locate(ids)
            ids, places, size = ids[places >= 0], places[places >= 0], len(self.rows)
            for view in self._open_views():
                view.keep(places)
                view.keep(np.arange(size - len(places), size))  # these move into the gaps
            if is_listing and len(ids):
                self._list(ids)
        self.rows.erase(ids)

    def _list(self, ids: Array) -> None:
        self._erased.setdefault(self._epoch, array.array("q")).frombytes(raw_bytes(ids))
        self._erased_count += len(ids)
        while self._erased and self._erased_count > max(_MIN_ERASED, len(self.rows) // 4):
            oldest = next(iter(self._erased))
            self._known_from = oldest + 1
            self._erased_count -= len(self._erased.pop(oldest))

    def _locate(self, ids: Array) -> Array:
        places = np.empty(len(ids), np.int64)
        self.rows.locate(ids, places)
        return places


def erased_blocks(lists: list["array.array[int]"], count: int) -> Iterator[Array]:
    """The distinct ids of `Tracker.erased_in`, at most `count` at a time."""
    if lists:
        ids = np.unique(np.concatenate([np.frombuffer(own, np.int64) for own in lists]))
        for start in range(0, len(ids), count):
            yield ids[start : start + count]

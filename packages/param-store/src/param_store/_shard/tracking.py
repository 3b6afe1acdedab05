"""What a save needs to know about one set of rows: what they were, and which have changed.

Time is cut into *epochs* by saves. Each record carries the low 16 bits of the epoch of its last
write, so a row that is 65,536 epochs old is written once more, needlessly. Only erased ids are
listed. A `View` copies a record aside just before it changes, unless the save has read it already.
"""

import array
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from param_store._base.arrays import Array, raw_bytes
from param_store._base.interrupts import Step
from param_store._kernels import choice as kernels
from param_store._kernels.reference import PlainRows

EPOCHS = 2**16
_MIN_ERASED = 2**16  # ids that are remembered, or a quarter of the rows if that is more
_BLOCK_BYTES = 2**22  # of records that are copied aside at once


class View:
    """The records as they were when this was made, read once and in order.

    Its owner holds the engine for every call but `close`.
    """

    def __init__(self, rows: PlainRows, record: np.dtype[Any]) -> None:
        self.size, self.position = len(rows), 0
        self._record, self._words = record, record.itemsize // 8
        self._rows: PlainRows | None = rows
        self._kept: PlainRows | None = None  # by place: the record, and then its epoch
        self._unsure: Array | None = None  # places whose copying was cut short

    @property
    def is_open(self) -> bool:
        return self._rows is not None and self.position < self.size

    def close(self) -> None:
        self._rows = self._kept = None

    def keep(self, places: Array) -> None:
        """Comes before these records change. Safe to repeat. Without memory, the save fails."""
        try:
            places = places[(places >= self.position) & (places < self.size)]
            count = max(1, _BLOCK_BYTES // self._record.itemsize)
            for start in range(0, len(places), count):
                self._keep(places[start : start + count])
        except MemoryError:
            self.close()

    def _keep(self, places: Array) -> None:
        rows, kept = self._rows, self._kept
        if rows is None:
            return
        if kept is None:
            kept = self._kept = kernels.make_map(self._words + 1)
        if self._unsure is not None:
            kept.erase(self._unsure)
        self._unsure = places = places[~kernels.contains(kept, places)]
        copies = np.empty((len(places), self._words + 1), np.int64)
        copies[:, :-1], copies[:, -1] = self._take(rows, places), _epochs(rows, places)
        kept.reserve(len(places))
        kept.assign(places, copies.view(np.float64), 0)
        self._unsure = None

    def read(self, count: int, epochs: range | None = None) -> Array:
        """The next `count` records, or those of them that were last written in these epochs."""
        rows, kept = self._rows, self._kept
        if rows is None:
            raise MemoryError("there was no memory for the rows that changed during the save")
        places = np.arange(self.position, min(self.size, self.position + count))
        self.position += len(places)
        is_kept = np.zeros(len(places), np.bool_)
        if kept is not None:
            is_kept = kernels.contains(kept, places)
        live, moved = places[~is_kept], places[is_kept]
        copies = np.empty((len(moved), self._words + 1), np.int64)
        if kept is not None:
            kept.read(moved, copies.view(np.float64), np.empty(len(moved), np.bool_), 1)
            kept.erase(moved)
        if epochs is not None:
            live = live[_within(_epochs(rows, live), epochs)]
            copies = copies[_within(copies[:, -1], epochs)]
            words = np.concatenate([self._take(rows, live), copies[:, :-1]])
        elif len(moved):
            # A kept place may be past the end by now, so any record stands in for it.
            words = np.empty((len(places), self._words), np.int64)
            if len(live):
                rows.take(np.where(is_kept, live[0], places), words.view(np.uint8))
            words[is_kept] = copies[:, :-1]
        else:
            words = self._take(rows, live)
        if self.position == self.size:
            self.close()
        return words.reshape(-1).view(self._record)

    def _take(self, rows: PlainRows, places: Array) -> Array:
        words = np.empty((len(places), self._words), np.int64)
        rows.take(places, words.view(np.uint8))
        return words


def _epochs(rows: PlainRows, places: Array) -> Array:
    epochs = np.empty(len(places), np.int64)
    rows.epochs(places, epochs)
    return epochs


def _within(stamps: Array, epochs: range) -> Array:
    found: Array = (stamps - epochs.start) % EPOCHS < len(epochs)
    return found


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

"""One set of rows as it was at one instant, read in order while it goes on changing.

A record is copied aside just before it changes, unless it has been read or copied already. What
happens with the engine held takes no longer in a large table than in a small one: a change only
queues its copies, and the reader sorts them into a map, whose growth so holds up nobody.
"""

import collections
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from param_store._base.arrays import Array
from param_store._kernels import choice as kernels
from param_store._kernels.reference import PlainRows

Guard: TypeAlias = Callable[[Callable[[], Any]], Any]  # calls it with the engine held

EPOCHS = 2**16
_BLOCK_BYTES = 2**22  # of records that are copied aside at once
_STEP = 1  # the word of a record that holds its step, which has 16 bits to spare


class _Copies:
    """Records by place, each with its epoch below its step. One thread adds, and one takes."""

    def __init__(self, size: int, words: int) -> None:
        self._bits, self._words = np.zeros(-(-size // 8), np.uint8), words
        self._queue: collections.deque[tuple[Array, Array]] = collections.deque()
        self._map: PlainRows | None = None

    def __len__(self) -> int:
        return len(self._map or ()) + sum(len(places) for places, _ in list(self._queue))

    def has(self, places: Array) -> Array:
        """Whether each was ever added."""
        found: Array = self._bits[places >> 3] & _bit(places) != 0
        return found

    def add(self, rows: PlainRows, places: Array) -> None:
        """Safe to repeat while the records stay as they are."""
        records = np.empty((len(places), self._words), np.int64)
        rows.take(places, records.view(np.uint8))
        records[:, _STEP] = records[:, _STEP] * EPOCHS + _epochs(rows, places)
        self._queue.append((places, records))
        np.bitwise_or.at(self._bits, places >> 3, _bit(places))

    def take(self, places: Array) -> tuple[Array, Array]:
        """Gives up these records, and their epochs."""
        if self._map is None:
            self._map = kernels.make_map(self._words)
        for _ in range(len(self._queue)):
            added, records = self._queue.popleft()
            self._map.reserve(len(added))
            self._map.assign(added, records.view(np.float64), 0)
        records = np.empty((len(places), self._words), np.int64)
        self._map.read(places, records.view(np.float64), np.empty(len(places), np.bool_), 1)
        self._map.erase(places)
        records[:, _STEP], epochs = np.divmod(records[:, _STEP], EPOCHS)
        return records, epochs


class View:
    """Made with the engine held, as `keep` is called."""

    def __init__(self, rows: PlainRows, record: np.dtype[Any]) -> None:
        self.size, self.position = len(rows), 0
        self.record, self._words = record, record.itemsize // 8
        self._rows: PlainRows | None = rows
        self._kept: _Copies | None = None

    @property
    def is_open(self) -> bool:
        return self._rows is not None and self.position < self.size

    def close(self) -> None:
        self._rows = self._kept = None

    def keep(self, places: Array) -> None:
        """Comes before these records change. Safe to repeat. Without memory, the save fails."""
        rows, kept = self._rows, self._kept
        try:
            places = places[(places >= self.position) & (places < self.size)]
            if rows is None or not len(places):
                return
            if kept is None:
                kept = self._kept = _Copies(self.size, self._words)
            places, count = places[~kept.has(places)], max(1, _BLOCK_BYTES // self.record.itemsize)
            for start in range(0, len(places), count):
                kept.add(rows, places[start : start + count])
        except MemoryError:
            self.close()

    def read(self, out: Array, scan: int, epochs: range | None, guard: Guard) -> int:
        """Copies the next records to `out`, and returns how many there were.

        With `epochs`, they are those among the next `scan` that were last written in these.
        """
        words = out.view(np.int64).reshape(len(out), self._words)
        places, is_kept, kept = guard(partial(self._read_unchanged, words, scan, epochs))
        if not is_kept.any():
            return len(places)
        copies, stamps = kept.take(places[is_kept])
        if epochs is None:
            words[: len(places)][is_kept] = copies
            return len(places)
        start, copies = len(places) - len(copies), copies[_within(stamps, epochs)]
        words[start : start + len(copies)] = copies
        return start + len(copies)

    def _read_unchanged(
        self, words: Array, scan: int, epochs: range | None
    ) -> tuple[Array, Array, _Copies | None]:
        """The places, and which of them are kept. Without `epochs`, those leave gaps in `words`."""
        kept, rows = self._kept, self._rows
        if rows is None:
            raise MemoryError("there was no memory for the rows that changed during the save")
        room = len(words)
        end = min(self.size, self.position + (room if epochs is None else scan))
        places = np.arange(self.position, end)
        is_kept = np.zeros(len(places), np.bool_) if kept is None else kept.has(places)
        if epochs is not None:
            is_wanted = is_kept.copy()
            is_wanted[~is_kept] = _within(_epochs(rows, places[~is_kept]), epochs)
            places, is_kept = places[is_wanted], is_kept[is_wanted]
            if len(places) > room:
                end, places, is_kept = int(places[room]), places[:room], is_kept[:room]
        live = places[~is_kept]
        if epochs is None and len(live):
            # A kept place may be past the end by now, so any record stands in for it.
            live = np.where(is_kept, live[0], places)
        rows.take(live, words[: len(live)].view(np.uint8))
        self.position = end
        return places, is_kept, kept


def _bit(places: Array) -> Array:
    return (1 << (places & 7)).astype(np.uint8)


def _epochs(rows: PlainRows, places: Array) -> Array:
    epochs = np.empty(len(places), np.int64)
    rows.epochs(places, epochs)
    return epochs


def _within(stamps: Array, epochs: range) -> Array:
    found: Array = (stamps - epochs.start) % EPOCHS < len(epochs)
    return found

"""Threads that share a shard's large pulls, which mostly wait for memory.

A push gets none, since its trainer does not wait while it is applied.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from functools import partial

from param_store._base.arrays import Array
from param_store._shard.table import ShardTable

_MAX_THREADS = 4  # with the request's own; a machine may run several shards
_PIECE_BYTES = 2**19  # less does not repay waking a thread
_MISS_BYTES = 128  # finding a row costs as much as moving this


class _Piece:
    """Is done once, by whichever thread comes first."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()

    def do(self, *, wait: bool) -> None:
        if self._lock.acquire(wait):
            try:
                if self._work is not None:
                    self._work()
                    self._work = None
            finally:
                self._lock.release()

    def withdraw(self) -> None:
        with self._lock:
            self._work = None


class Readers:
    """The threads start at the first large pull. One that is busy or missing delays nothing."""

    def __init__(self) -> None:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        self._count = self._unstarted = min(_MAX_THREADS, cores) - 1
        self._offers: queue.SimpleQueue[list[_Piece] | None] = queue.SimpleQueue()

    def read(self, pulls: list[tuple[ShardTable, Array]]) -> list[tuple[Array, Array]]:
        """`ShardTable.read` of each. No thread reads any more once this has returned or raised."""
        sizes = [len(ids) * (table.row_bytes + _MISS_BYTES) for table, ids in pulls]
        if (helpers := min(self._count, sum(sizes) // _PIECE_BYTES - 1)) < 1:
            return [table.read(ids) for table, ids in pulls]
        results, pieces = [], []
        for (table, ids), size in zip(pulls, sizes, strict=True):
            rows, absent = table.room_to_read(len(ids))
            results.append((rows, absent))
            count = size // _PIECE_BYTES + 1
            for index in range(count):
                own = slice(len(ids) * index // count, len(ids) * (index + 1) // count)
                pieces.append(_Piece(partial(table.read_into, ids[own], rows[own], absent[own])))
        try:
            self._offer(pieces, helpers)
            for wait in (False, True):
                for piece in pieces:
                    piece.do(wait=wait)
        except BaseException:
            for piece in pieces:
                piece.withdraw()
            raise
        return results

    def _offer(self, pieces: list[_Piece], helpers: int) -> None:
        while self._unstarted > 0:
            self._unstarted -= 1
            try:
                threading.Thread(target=self._help, name="param-store reader", daemon=True).start()
            except RuntimeError:  # the process may have no more
                self._count -= 1
        for _ in range(min(helpers, self._count)):
            self._offers.put(pieces)

    def _help(self) -> None:
        while (pieces := self._offers.get()) is not None:
            with contextlib.suppress(Exception):  # the request's own thread tries it again
                for piece in reversed(pieces):
                    piece.do(wait=False)
        self._offers.put(None)

    def close(self) -> None:
        self._count = 0
        self._offers.put(None)

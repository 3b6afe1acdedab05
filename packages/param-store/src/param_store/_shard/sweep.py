"""Evicting rows by age, in memory that was set aside before the change began."""

from collections.abc import Iterator

import numpy as np

from param_store._base.arrays import Array
from param_store._shard.tracking import Tracker

_BLOCK = 2**14  # rows looked at together, which bounds what a sweep allocates as it runs


class Sweep:
    """One `choose_` method, then `erase`. Each is safe to repeat.

    The rows may grow by `extra` first. `choose_oldest` needs `ranks`.
    """

    def __init__(self, tracker: Tracker, extra: int, *, ranks: bool) -> None:
        self._tracker, self._rows = tracker, tracker.rows
        self._room = np.empty((2 + ranks, len(self._rows) + extra), np.int64)
        self._count = 0  # how many rows there were to choose from
        self._last = 0, 0  # the step and id of the last row to go, in that order

    def choose_until(self, step: int) -> None:
        """The rows last written at `step` or before."""
        self._read_ages()
        self._last = step, 2**63 - 1

    def choose_oldest(self, cap: int, keep: int) -> None:
        """All but `keep` rows, if there are more than `cap`. Among equals, lower ids go first."""
        if len(self._rows) <= cap:
            return
        self._read_ages()
        _, touched, ranked = self._room[:, : self._count]
        place = self._count - keep - 1
        ranked[:] = touched
        ranked.partition(place)
        step, ties = int(ranked[place]), 0
        for ids, touched in self._blocks():
            tied = ids[touched == step]
            ranked[ties : ties + len(tied)] = tied
            ties += len(tied)
            place -= int(np.count_nonzero(touched < step))
        ranked[:ties].partition(place)
        self._last = step, int(ranked[place])

    def erase(self) -> None:
        step, last_id = self._last
        for ids, touched in self._blocks():
            self._tracker.erase(ids[(touched < step) | ((touched == step) & (ids <= last_id))])

    @property
    def erased(self) -> int:
        return self._count and self._count - len(self._rows)

    def _read_ages(self) -> None:
        self._count = len(self._rows)
        self._rows.ages(self._room[0, : self._count], self._room[1, : self._count])

    def _blocks(self) -> Iterator[tuple[Array, Array]]:
        for start in range(0, self._count, _BLOCK):
            block = slice(start, min(start + _BLOCK, self._count))
            yield self._room[0, block], self._room[1, block]

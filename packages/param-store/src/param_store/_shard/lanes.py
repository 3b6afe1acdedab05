"""Lets a shard's requests on different tables run side by side.

A request on rows passes the engine's lock as a gate, and then holds only its tables' lanes. All
other work keeps that lock, and waits for the requests that are past it.

A change may leave its steps in the lanes, and be acknowledged before they have run. Whoever next
takes a lane, or the whole engine, runs them first, so nobody can see a table without them.
"""

import _thread
from collections.abc import Callable, Collection
from typing import TypeVar

from param_store._base.errors import BusyError
from param_store._base.interrupts import Mutex, Steps

_T = TypeVar("_T")


class Lanes:
    """Not for the main thread, since an interrupt could leave a lane taken."""

    def __init__(self, gate: Mutex) -> None:
        self.unfinished: dict[str, Steps] = {}  # by table
        self._gate = gate
        self._lanes: dict[str, _thread.LockType] = {}
        self._past_gate: set[_thread.LockType] = set()  # each is held until its request ends

    def run(self, names: Collection[str], work: Callable[[], _T], patience_s: float) -> _T:
        """Calls `work` with these tables to itself. Raises BusyError after `patience_s`."""
        in_order = sorted(names)
        taken: list[_thread.LockType | None] = [None] * len(in_order)
        with (ticket := _thread.allocate_lock()):
            try:
                self._gate.acquire(patience_s)
                self._past_gate.add(ticket)
                self._gate.release()
                for place, name in enumerate(in_order):
                    lane = self._lanes.get(name)
                    if lane is None:
                        lane = self._lanes.setdefault(name, _thread.allocate_lock())
                    if not lane.acquire(True, patience_s):
                        raise BusyError
                    taken[place] = lane
                self.finish(in_order)
                return work()
            finally:
                self._gate.release()
                while taken:
                    if (lane := taken.pop()) is not None:
                        lane.release()
                self._past_gate.discard(ticket)

    def in_use(self) -> list[str]:
        lanes = list(self._lanes.items())
        return [name for name, lane in lanes if lane.locked() or name in self.unfinished]

    def wait(self, patience_s: float) -> None:
        """With the gate held, waits until no lane is in use."""
        if not (self._past_gate or self._lanes):
            return
        for ticket in list(self._past_gate):
            if not ticket.acquire(True, patience_s):
                raise BusyError
            ticket.release()
        self._lanes.clear()  # so that none outlives its table

    def finish(self, names: Collection[str]) -> None:
        """For a thread that has these tables to itself."""
        for name in names:
            if (steps := self.unfinished.get(name)) is not None:
                complete(steps)
                del self.unfinished[name]


def complete(steps: Steps) -> None:
    """Goes on with a change that can no longer be refused."""
    try:
        steps()
    except MemoryError as error:
        raise MemoryError(
            "the shard ran out of memory while applying a change, which it keeps, and completes "
            f"before its next answer: {error}"
        ) from None

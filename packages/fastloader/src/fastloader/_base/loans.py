"""Borrowing the global generators, which all threads share, for a seeded batch or order.

Borrowers take turns. Any other thread that draws during a loan spoils the batch and has its own
draws rewound. That cannot be prevented, so it is looked for, and only if such a thread ran.
"""

import sys
import threading
import time
import warnings
import weakref

from fastloader._base import seeds
from fastloader._base.plain_data import same
from fastloader._base.turns import Turn, cpu_s
from spec_core.global_generators import get_globals, set_globals

_MAIN_QUIET_S = 10.0  # a main thread that borrowed more recently is busy with its own loader
_PROBE_S = 0.01
_MAX_PROBE_GAP_S = 2.0
_BUSY_SHARE = 0.2  # of a core: more than a thread takes that only polls
_BUSY_LOANS = 3  # a thread that starts another and joins it is busy for a moment, too


class _Neighbour:
    """What one borrowing thread knows of another thread."""

    probe_at = 0.0
    gap_s = _PROBE_S
    busy_loans = 0


class _Borrower(threading.local):
    def __init__(self) -> None:
        self.neighbours: weakref.WeakKeyDictionary[threading.Thread, _Neighbour]
        self.neighbours = weakref.WeakKeyDictionary()


_borrower = _Borrower()
_main_borrowed_at = -_MAIN_QUIET_S


class Loan:
    """Puts the generators' states back afterwards, and warns if another thread was using them."""

    _clocks: dict[threading.Thread, float] | None = None

    def __init__(self, *, stream: bool = False) -> None:
        self._turn = Turn(stream=stream)

    def __enter__(self) -> None:
        global _main_borrowed_at
        try:
            if not self._turn.take():
                _warn("a loader in another thread has not given them back")
            if threading.active_count() > 1:
                self._clocks, self._started = _clocks(), time.monotonic()
                if threading.current_thread() is threading.main_thread():
                    _main_borrowed_at = self._started
            self._states = get_globals()
        except BaseException:
            self._turn.leave()
            raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            try:
                clashed = self._turn.finish() and seeds.drawn_since_reseeding()
                due, beside_busy_main = self._suspects() if kind is None else ([], False)
            finally:
                set_globals(self._states)
            if clashed:
                _warn("a loader that was waiting in another thread went on during this one's turn")
                return
            if due:  # only a draw while this thread holds still is proof
                time.sleep(_PROBE_S)
                if not same(get_globals(), self._states):
                    _warn("another thread draws from them too")
                    return
            if beside_busy_main:
                _warn("the main thread, which is busy meanwhile, may draw from them too")
        finally:
            self._turn.leave()

    def _suspects(self) -> tuple[list[threading.Thread], bool]:
        """The threads that ran and are due a probe, and whether to warn without proof."""
        if not self._clocks:
            return [], False
        due, unproven, now = [], False, time.monotonic()
        for thread, before in self._clocks.items():
            if (used_s := cpu_s(thread) - before) <= 0:
                continue
            neighbour = _borrower.neighbours.setdefault(thread, _Neighbour())
            if now >= neighbour.probe_at:
                due.append(thread)
                neighbour.probe_at = now + neighbour.gap_s
                neighbour.gap_s = min(2 * neighbour.gap_s, _MAX_PROBE_GAP_S)
            if (
                thread is threading.main_thread()
                and sys.platform == "linux"
                and neighbour.busy_loans < _BUSY_LOANS
                and used_s > _BUSY_SHARE * (now - self._started)
                and now - _main_borrowed_at > _MAIN_QUIET_S
                and seeds.drawn_since_reseeding()
            ):
                neighbour.busy_loans += 1
                unproven = neighbour.busy_loans == _BUSY_LOANS
        return due, unproven


def _clocks() -> dict[threading.Thread, float]:
    """Worker threads are left out: that they share the generators is part of their contract."""
    current = threading.current_thread()
    return {
        thread: cpu_s(thread)
        for thread in threading.enumerate()
        if thread is not current and not thread.name.startswith("fastloader-")
    }


def _warn(problem: str) -> None:
    warnings.warn(
        f"fastloader's seed= reseeds the global random generators in this process, but {problem}. "
        "Then batches do not repeat, and that thread's draws are rewound. Load with worker "
        "processes, and give a sampler that draws a torch.Generator named `generator`.",
        RuntimeWarning,
        stacklevel=1,
    )

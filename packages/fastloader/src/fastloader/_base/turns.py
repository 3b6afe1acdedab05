"""Whose turn it is with the global generators.

Turns form a stack, and only the top one runs. A thread may take its turn on top of another that is
blocked, since that one may be a stream waiting for this thread's batches. Each puts back the states
that it found, so both get their own draws, provided that the lower one stays blocked meanwhile.
"""

import os
import queue
import sys
import threading
import time
from pathlib import Path
from threading import Thread
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from spec_core.locks import Lock

_POLL_S = 0.002
_WAITING_S = 0.25  # for a thread that waits on a queue, event or future: it may not be for us
_BLOCKED_S = 1.0  # for one that is blocked in any other call, which may be a slow read
_LIMIT_S = 10.0  # for one that keeps running


class _Halt(NamedTuple):
    """Equal for as long as a thread stays blocked in one call."""

    place: tuple[Any, ...]  # its stack, innermost first
    wait: FrameType | None  # of `threading.Condition.wait`, if that is the call
    cpu_s: float

    @property
    def patience_s(self) -> float:
        return _WAITING_S if self.wait else _BLOCKED_S

    @property
    def on_queue(self) -> bool:
        return self.wait is not None and self.place[1][0] is queue.Queue.get.__code__

    def continues(self, earlier: "_Halt") -> bool:
        """A thread that asks a queue again after a timeout is still waiting."""
        return self == earlier or (
            self.place == earlier.place
            and earlier.wait is not None
            and self.on_queue
            and earlier.wait.f_locals.get("gotit") is False
        )


class _Board:
    def __init__(self) -> None:
        # Not a Condition, whose Python code Ctrl-C may leave with the lock in the wrong state.
        self.lock = Lock()
        self.turns: list[Turn] = []
        self._passed: WeakKeyDictionary[Thread, WeakKeyDictionary[Thread, dict[Any, float]]]
        self._passed = WeakKeyDictionary()

    def passed(self, thread: Thread, other: Thread) -> dict[Any, float]:
        """How long `thread` still waits at each place where it has gone ahead of `other` before.

        The place None is for when `other` keeps running.
        """
        return self._passed.setdefault(thread, WeakKeyDictionary()).setdefault(other, {})


_board = _Board()
os.register_at_fork(after_in_child=lambda: _Board.__init__(_board))


class Turn:
    """`take`, `finish` and `leave`, in that order."""

    _finished = False
    _below: tuple[Thread, _Halt] | None = None  # the blocked thread that we went ahead of

    def __init__(self, *, stream: bool) -> None:
        """A `stream` may wait for another thread in any way. Others are taken to use a queue."""
        self._thread = threading.current_thread()
        self._stream = stream
        self._lasting = threading.Lock()  # held until `leave`, to wake those who wait
        self._lasting.acquire()

    def take(self) -> bool:
        """False if it had to go ahead of a thread that is still running."""
        return self._wait(begun=False)

    def finish(self) -> bool:
        """Waits for any turn above. True if the thread below did not stay blocked."""
        if self in _board.turns:  # not in a forked child
            self._wait(begun=True)
        if self._below is None:
            return False
        thread, halt = self._below
        now = _halt_of(thread)
        if now is None and halt.wait:  # it may be between two waits
            time.sleep(_POLL_S)
            now = _halt_of(thread)
        woke = now is None or not now.continues(halt)
        _board.lock.run(self._learn, thread, halt, woke)
        return woke

    def leave(self) -> None:
        _board.lock.run(self._leave)

    def _learn(self, thread: Thread, halt: _Halt, woke: bool) -> None:
        known = _board.passed(self._thread, thread)
        if not woke:
            known[halt.place] = _POLL_S
        elif known.get(halt.place) != _POLL_S:  # it was not waiting for us after all
            known.pop(halt.place, None)

    def _leave(self) -> None:
        if self in _board.turns:
            _board.turns.remove(self)
            self._lasting.release()

    def _wait(self, *, begun: bool) -> bool:
        """Takes the turn, or finishes it if `begun`. False if it gave up waiting."""
        top: Turn | None = None
        last: _Halt | None = None
        top_since = halt_since = 0.0

        def attempt() -> bool | None:
            nonlocal top, last, top_since, halt_since
            if not _board.turns or _board.turns[-1]._thread is self._thread:
                self._go(begun, None)
                return True
            now = time.monotonic()
            if top is not _board.turns[-1]:
                top, last, top_since = _board.turns[-1], None, now
            known = _board.passed(self._thread, top._thread)
            # A thread that has gone ahead of us probably feeds us, so it is not waiting for us.
            feeds_us = not begun and bool(_board.passed(top._thread, self._thread))
            halt = None if top._finished or feeds_us else _halt_of(top._thread)
            if halt and (top._stream or halt.on_queue):
                if last is None or not halt.continues(last):
                    halt_since = now
                if now - halt_since >= known.get(halt.place, halt.patience_s):
                    known.setdefault(halt.place, halt.patience_s)
                    self._go(begun, (top._thread, halt))
                    return True
                last = halt
            if now - top_since >= known.get(None, _LIMIT_S):
                known[None] = _WAITING_S
                self._go(begun, None)
                return False
            return None

        while (outcome := _board.lock.run(attempt)) is None:
            if top and top._lasting.acquire(timeout=_POLL_S):  # if it stays held, others only poll
                top._lasting.release()
        return outcome

    def _go(self, begun: bool, below: tuple[Thread, _Halt] | None) -> None:
        if begun:
            self._finished = True
        else:
            self._below = below
            _board.turns.append(self)


def cpu_s(thread: Thread) -> float:
    """A clock that advances if the thread runs."""
    if sys.platform != "linux" or thread.native_id is None:
        return time.monotonic()
    try:  # the id that pthread_getcpuclockid would give, which is unsafe once a thread has ended
        return time.clock_gettime(~thread.native_id << 3 | 6)
    except OSError:
        return 0.0


def _halt_of(thread: Thread) -> _Halt | None:
    """None if the thread can run."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return None
    if frame.f_code is threading.Condition.wait.__code__:
        names = frame.f_locals
        if (waiter := names.get("waiter")) is not None:
            waits = waiter.locked() and not names.get("gotit")
            return _Halt(_place(frame), frame, 0.0) if waits else None
    try:
        status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
    except OSError:
        return None
    asleep = status.rpartition(b")")[2].split()[0] == b"S"
    return _Halt(_place(frame), None, cpu_s(thread)) if asleep else None


def _place(frame: FrameType | None) -> tuple[Any, ...]:
    calls = []
    while frame is not None:
        calls.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(calls)

"""A lock that Ctrl-C cannot leave held.

Python 3.14 may run a signal handler after `with lock:` has taken the lock, but before the block
that would release it has begun.
"""

import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")


class Lock:
    """The thread that holds it may take it again."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def run(self, work: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T:
        try:
            self._lock.acquire()
            return work(*arguments)
        finally:
            try:  # noqa: SIM105, since a call before the release could be interrupted
                self._lock.release()
            except RuntimeError:  # the wait for another thread was interrupted
                pass

"""Code that survives an exception at any point, such as Ctrl-C or a failed allocation.

Python runs a signal handler on entering a function, after a call and at the end of a loop. So a
context manager written in Python can be interrupted with its resource taken and nobody to free it.
"""

import _thread
import collections
import operator
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

from param_store._base.errors import BusyError

_T = TypeVar("_T")

# A step that raises is run again. A native one has done nothing then; one in Python must be safe
# to repeat from any line.
Step: TypeAlias = Callable[[], object]


def ensure(work: Callable[[], _T], cleanup: Callable[[], object]) -> _T:
    """`try` and `finally`, with a second try for the cleanup, which must be safe to repeat."""
    try:
        try:
            return work()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise


def raise_hidden_interrupt(error: BaseException) -> None:
    """Raises the interrupt that `error` came in place of, if there is one.

    An interrupt can end `Condition.wait` without its lock, which the `with` then fails to release.
    """
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    in_release = codes[-1:] == [threading.Condition.__exit__.__code__]
    if in_release and isinstance(error, RuntimeError) and error.__context__ is not None:
        raise error.__context__ from None


class Errand(Generic[_T]):
    """Work for another thread. Waiting for it takes only a lock that is written in C."""

    def __init__(self, work: Callable[[], _T]) -> None:
        self._work = work
        self._outcome: _T | BaseException
        self._unfinished = _thread.allocate_lock()
        self._unfinished.acquire()

    def run(self) -> None:
        try:
            self._outcome = self._work()
        except BaseException as error:
            self._outcome = error
        del self._work  # and all that it holds
        self._unfinished.release()

    def wait(self) -> _T | BaseException:
        if hasattr(self, "_work"):  # on Python 3.14, an interrupted wait may have kept the lock
            with self._unfinished:
                pass
        return self._outcome

    def result(self) -> _T:
        if isinstance(outcome := self.wait(), BaseException):
            raise outcome
        return outcome


class Steps:
    """A step that runs others in order, and when repeated goes on from the one that raised.

    Given a function in place of the steps, it asks for them when their turn comes.
    """

    def __init__(self, steps: list[Step] | Callable[[], list[Step]]) -> None:
        self._source = steps
        self._steps: list[Step] = []
        self._undone: Iterator[Step] | None = None

    def __call__(self) -> None:
        if self._undone is None:
            self._steps = self._source if isinstance(self._source, list) else self._source()
            self._undone = iter(self._steps)
        rest = self._steps[len(self._steps) - operator.length_hint(self._undone) :]
        # `zip` moves `_undone` on as each step returns, with no bytecode and no allocation between.
        collections.deque(zip(map(operator.call, rest), self._undone, strict=False), maxlen=0)


class Mutex:
    """A lock that knows its holder, so that it can be released without knowing if it was taken."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()

    @property
    def held_here(self) -> bool:
        return bool(self._lock._is_owned())

    def acquire(self, patience_s: float = -1) -> None:
        """Raises BusyError after `patience_s`; by default it waits for ever."""
        if not self._lock.acquire(True, patience_s):
            raise BusyError

    def run(self, work: Callable[[], _T], patience_s: float = -1) -> _T:
        """Calls `work` with the lock held. This thread may hold it already."""

        def locked() -> _T:
            self.acquire(patience_s)
            return work()

        return work() if self.held_here else ensure(locked, self.release)

    def release(self) -> None:
        if self._lock._is_owned():
            self._lock.release()

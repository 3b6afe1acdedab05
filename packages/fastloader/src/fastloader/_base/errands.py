"""Running calls on another thread, in a way that Ctrl-C cannot leave half done.

`concurrent.futures` takes and releases locks in Python, where an interrupt may leave one held or
surface as a RuntimeError. A `SimpleQueue` waits in one native call.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_GRACE_S = 1.0  # for a call that nobody waits for: the interpreter must not exit in the middle


class Errand:
    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self._outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run(self) -> None:
        try:
            self._outcome.put((self._call(), None))
        except BaseException as error:
            self._outcome.put((None, error))

    def result(self) -> Any:
        value, error = outcome = self._outcome.get()
        self._outcome.put(outcome)
        if error is not None:
            raise error
        return value


class Runner:
    """One thread that runs errands in order."""

    def __init__(self, name: str) -> None:
        self._inbox: SimpleQueue[Errand | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], Any]) -> Errand:
        self._inbox.put(errand := Errand(call))
        return errand

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread is not threading.current_thread():  # the collector may run there
            self._thread.join(_GRACE_S)

    def _work(self) -> None:
        while errand := self._inbox.get():
            errand.run()
            del errand  # it refers to a batch

"""Worker threads, for map-style datasets whose decoders release the GIL."""

import sys
import threading
import traceback
from queue import Empty, SimpleQueue
from time import monotonic, perf_counter
from typing import Any

from fastloader._base.iteration import owned
from fastloader._base.stats import Meter
from fastloader._batches.fetch import Job, MapFetcher
from fastloader._memory.buffers import Buffers
from fastloader._workers.failure import Failure
from fastloader._workers.pool import Answer, Begin, Pool

_GRACE_S = 0.5  # a thread cannot be killed; a stuck one is left to end by itself


class ThreadPool(Pool):
    def __init__(self, job: Job, meter: Meter) -> None:
        super().__init__(job.num_workers, meter)
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in self.tasks]
        self._outbox: SimpleQueue[tuple[int, int, Answer, float, float]] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._run, args=(job, i), name=f"fastloader-{i}", daemon=True)
            for i in range(job.num_workers)
        ]
        for thread in self._threads:
            thread.start()

    def begin(self, worker: int, message: Begin) -> None:
        """Threads share the parent's dataset, which knows the epoch already."""

    def collect(self, wait_s: float) -> None:
        try:
            self._file(*self._outbox.get(timeout=wait_s))
            while not self._outbox.empty():
                self._file(*self._outbox.get())
        except Empty:
            pass

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.answers.clear()
        for inbox in self._inboxes:
            inbox.put(None)
        deadline = monotonic() + _GRACE_S
        for thread in self._threads:
            if thread is not threading.current_thread():  # the collector may run in a worker
                thread.join(max(0.0, deadline - monotonic()))
        self._outbox = SimpleQueue()

    def _send(self, worker: int, ticket: int, index: Any, seed: int | None) -> None:
        self._inboxes[worker].put((ticket, owned(index)))

    def _stack(self, worker: int) -> str:
        frame = sys._current_frames().get(self._threads[worker].ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def _run(self, job: Job, worker: int) -> None:
        where = f"in DataLoader worker thread {worker}"
        fetcher = MapFetcher(job, Buffers())
        broken = None
        try:
            if job.worker_init_fn is not None:
                job.worker_init_fn(worker)
        except BaseException as error:
            broken = Failure.of(error, where)
        while (task := self._inboxes[worker].get()) and not self.closed:
            started = perf_counter()
            try:
                value = broken or fetcher.fetch(task[1])
            except BaseException as error:
                value = Failure.of(error, where)
            busy_s = perf_counter() - started
            self._outbox.put((worker, task[0], Answer(value), busy_s, busy_s))
            del value

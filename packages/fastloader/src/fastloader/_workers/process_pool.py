"""Worker processes. The thread that iterates does all the talking; there is no other."""

import contextlib
import os
import select
import warnings
from collections import Counter
from time import monotonic
from typing import Any

from fastloader._base.stats import Meter
from fastloader._batches.fetch import Job, Mark
from fastloader._memory.parcels import Packer, unpack
from fastloader._workers.failure import Failure
from fastloader._workers.pool import Answer, Begin, Pool, listed
from fastloader._workers.process_handle import WorkerProcess

_MAX_DEATHS_PER_TASK = 3
_MAX_RESTARTS_PER_EPOCH = 10
_CHECK_EVERY_S = 0.05  # a dead worker's channel stays open if a child of its own holds it
_IDLE_GRACE_S = 2.0  # for a worker to run its finalisers
_BUSY_GRACE_S = 0.2  # for one to finish a batch that nobody wants


class ProcessPool(Pool):
    def __init__(
        self,
        job: Job,
        context: Any,
        base_seed: int,
        max_lent: int | None,
        meter: Meter,
        *,
        persistent: bool,
    ) -> None:
        super().__init__(job.num_workers, meter)
        self._job = job
        self._context = context
        self._base_seed = base_seed
        self._max_lent = max_lent
        self._persistent = persistent
        self._done: set[int] = set()  # workers whose streams have ended, and that get no other
        self._packer = Packer(None)  # indices may be tensors, which pickle their whole storage
        self._poller = select.poll()
        self._workers: dict[int, WorkerProcess] = {}
        self._by_fd: dict[int, WorkerProcess] = {}
        self._begun: dict[int, Begin] = {}
        self._deaths: Counter[int | None] = Counter()  # in this epoch, by ticket; None if idle
        self._check_at = 0.0
        try:
            for number in range(job.num_workers):
                self._start(number)
        except BaseException:
            self.close()
            raise

    def abandon(self, keep_from: int | None = None) -> None:
        super().abandon(keep_from)
        self._deaths.clear()

    def begin(self, worker: int, message: Begin) -> None:
        self._begun[worker] = message
        self._post(self._workers[worker], message)

    def collect(self, wait_s: float) -> None:
        for fd, events in self._poller.poll(min(wait_s, _CHECK_EVERY_S) * 1000):
            worker = self._by_fd[fd]
            try:
                messages = worker.channel.receive()
                if events & select.POLLOUT:
                    self._flush(worker)
            except ConnectionError:
                pass
            else:
                for message in messages:
                    self._accept(worker, message)
                continue
            self._bury(worker)
            return
        if (now := monotonic()) > self._check_at:
            self._check_at = now + _CHECK_EVERY_S
            for worker in list(self._workers.values()):
                if not worker.is_alive():
                    self._bury(worker)

    def report(self) -> str:
        text = super().report()
        if self._context.get_start_method() == "fork":
            text += (
                "\nThe workers were forked. If one waits for a lock or a thread pool of the "
                "parent's, try multiprocessing_context='spawn'."
            )
        return text

    def close(self) -> None:
        if self.closed or os.getpid() != self.owner:
            return
        self.closed = True
        self.answers.clear()
        started = monotonic()

        def stop(worker: WorkerProcess) -> None:
            grace_s = _BUSY_GRACE_S if self.tasks[worker.number] else _IDLE_GRACE_S
            worker.stop(max(0.0, started + grace_s - monotonic()))

        with contextlib.ExitStack() as stack:  # stops them all, even if interrupted
            while self._workers:
                worker = self._workers.popitem()[1]
                worker.channel.socket.close()
                stack.callback(stop, worker)
        self._by_fd.clear()

    def _start(self, number: int) -> WorkerProcess:
        worker = WorkerProcess(self._context, self._job, number, self._base_seed, self._max_lent)
        self._workers[number] = self._by_fd[worker.channel.socket.fileno()] = worker
        self._poller.register(worker.channel.socket, select.POLLIN)
        return worker

    def _send(self, worker: int, ticket: int, index: Any, seed: int | None) -> None:
        if worker not in self._workers:
            self._file(worker, ticket, Answer(StopIteration))
            return
        self._packer.start()
        try:
            parcel = self._packer.finish(index)
        except Exception as error:
            failure = Failure.of(error, f"sending indices to DataLoader worker process {worker}")
            self._file(worker, ticket, Answer(failure))
            return
        process = self._workers[worker]
        freed = process.slots.reclaim() if process.slots else []
        self._post(process, (ticket, seed, freed, parcel))

    def _stack(self, worker: int) -> str:
        return self._workers[worker].stack()

    def _post(self, worker: WorkerProcess, message: Any) -> None:
        try:
            worker.channel.send(message)
        except ConnectionError:
            return  # `collect` finds the worker dead
        if worker.channel.unsent:
            self._poller.modify(worker.channel.socket, select.POLLIN | select.POLLOUT)

    def _flush(self, worker: WorkerProcess) -> None:
        worker.channel.flush()
        if not worker.channel.unsent:
            self._poller.modify(worker.channel.socket, select.POLLIN)

    def _accept(self, worker: WorkerProcess, message: tuple[Any, ...]) -> None:
        ticket, parcel, mark, busy_s, fetch_s, shortage = message
        try:
            value = StopIteration if parcel is None else unpack(parcel, worker.slots)
        except Exception as error:
            value = Failure.of(error, f"unpickling a batch of DataLoader worker {worker.number}")
        self._file(worker.number, ticket, Answer(value, mark and Mark(*mark)), busy_s, fetch_s)
        if parcel is None and not self._persistent:
            self._done.add(worker.number)
        if shortage and self._max_lent is not None:
            self._max_lent = None
            warnings.warn(
                f"fastloader has no room for shared memory ({shortage}), so batches now travel "
                "through a socket, which is slower",
                RuntimeWarning,
                stacklevel=2,
            )

    def _remove(self, worker: WorkerProcess) -> None:
        self._poller.unregister(worker.channel.socket)
        del self._workers[worker.number], self._by_fd[worker.channel.socket.fileno()]
        worker.stop(0.0)

    def _bury(self, worker: WorkerProcess) -> None:
        """Replaces a dead worker if its batches can be redone exactly, and raises otherwise."""
        number, news = worker.number, worker.obituary()
        tasks = self.tasks[number]
        if number in self._done:  # torch would have stopped it already
            self._remove(worker)
            for owed in list(tasks):
                self._file(number, owed, Answer(StopIteration))
            return
        ticket = next(iter(tasks), None)
        self._deaths[ticket] += 1
        if ticket is not None and not self._job.iterable:
            news += f"\nIt was loading indices {listed(tasks[ticket][0])!r}."
        if (
            not self._job.seeded
            or self._job.iterable
            or (tasks and self._deaths[ticket] >= _MAX_DEATHS_PER_TASK)
            or self._deaths.total() > _MAX_RESTARTS_PER_EPOCH
        ):
            for other in self._workers.values():
                other.kill()
            raise RuntimeError(news)
        self._remove(worker)
        replacement = self._start(number)
        if number in self._begun:
            self._post(replacement, self._begun[number])
        for ticket, task in list(tasks.items()):
            if ticket < self._first_wanted:
                del tasks[ticket]
            else:
                self._send(number, ticket, *task)
        self._meter.restarts += 1
        warnings.warn(f"{news}\nA new worker redoes its batches.", RuntimeWarning, stacklevel=2)

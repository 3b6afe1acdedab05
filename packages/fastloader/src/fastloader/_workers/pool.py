"""The contract that process and thread workers share."""

import os
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from fastloader._base.stats import Meter
from fastloader._batches.fetch import Mark


class Begin(NamedTuple):
    """Sent to a worker ahead of an epoch's tasks."""

    epoch: int | None  # for the dataset's `set_epoch`
    seed: int | None  # for a seeded iterable dataset
    start: Mark


class Answer(NamedTuple):
    value: Any  # a batch, a `Failure`, or `StopIteration` itself at the end of a stream
    mark: Mark | None = None


class Pool(ABC):
    """Workers that answer their tasks in order. A ticket names a task; tickets only grow.

    Nothing here runs by itself: answers move into `answers` during `collect`.
    """

    def __init__(self, size: int, meter: Meter) -> None:
        self.answers: dict[int, Answer] = {}  # in order of arrival
        # For each worker, the index and seed of every ticket that it has yet to answer.
        self.tasks: list[dict[int, tuple[Any, int | None]]] = [{} for _ in range(size)]
        self.closed = False
        self.owner = os.getpid()  # a forked child inherits the pool, but not its workers
        self._meter = meter
        self._next_ticket = 0
        self._first_wanted = 0

    def submit(self, worker: int, index: Any, seed: int | None) -> int:
        ticket = self._next_ticket
        self._next_ticket += 1
        self.tasks[worker][ticket] = index, seed
        self._send(worker, ticket, index, seed)
        return ticket

    def abandon(self, keep_from: int | None = None) -> None:
        """Drops the answers to earlier tasks, or all. They are still worked on, as in torch."""
        self._first_wanted = self._next_ticket if keep_from is None else keep_from
        for ticket in [ticket for ticket in self.answers if ticket < self._first_wanted]:
            del self.answers[ticket]

    def report(self) -> str:
        """What each busy worker is doing."""
        return "\n".join(
            f"Worker {worker} is loading {_describe(next(iter(tasks.values()))[0])}.\n"
            + self._stack(worker).rstrip()
            for worker, tasks in enumerate(self.tasks)
            if tasks
        )

    def _file(
        self, worker: int, ticket: int, answer: Answer, busy_s: float = 0.0, fetch_s: float = 0.0
    ) -> None:
        del self.tasks[worker][ticket]
        self._meter.busy_s += busy_s
        self._meter.fetch_s += fetch_s
        if ticket >= self._first_wanted:
            self.answers[ticket] = answer

    @abstractmethod
    def begin(self, worker: int, message: Begin) -> None: ...

    @abstractmethod
    def collect(self, wait_s: float) -> None:
        """Files the answers that have come, waiting up to `wait_s` for the first."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _send(self, worker: int, ticket: int, index: Any, seed: int | None) -> None: ...

    @abstractmethod
    def _stack(self, worker: int) -> str: ...


def listed(index: Any) -> Any:
    """For a message, where an array would be abridged."""
    return index.tolist() if isinstance(index, np.ndarray) else index


def _describe(index: Any) -> str:
    if index is None:
        return "its next batch"
    text = repr(listed(index))
    return f"indices {text if len(text) <= 4000 else text[:4000] + '...'}"

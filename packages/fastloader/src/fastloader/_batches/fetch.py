"""Reading one batch from a dataset, the same way in the parent, a thread or a worker process."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import default_collate

from fastloader._base import compat, seeds
from fastloader._base.indices import Tables
from fastloader._base.iteration import is_stateful, only_next
from fastloader._base.plain_data import from_plain, to_plain
from fastloader._batches.collation import Collate, Collator, accelerated
from fastloader._batches.gathering import Gatherer
from fastloader._batches.rows import Rows
from fastloader._batches.vectorized import read_batch
from fastloader._memory.buffers import Buffers
from fastloader._memory.layouts import Allocate


class Job(NamedTuple):
    """The part of a loader's settings that its workers need. Fixed for their lifetime."""

    dataset: Any
    collate_fn: Collate
    worker_init_fn: Callable[[int], None] | None
    iterable: bool
    batched: bool
    batch_size: int | None
    drop_last: bool
    num_workers: int
    seeded: bool
    vectorized: bool
    whole: bool  # batches are vectorized, or can be gathered
    drawn_as_arrays: bool  # an array of indices stands for the list that the sampler would give


class MapFetcher:
    """`fetch` is `gather`, and `load` if that gives None."""

    def __init__(
        self, job: Job, memory: Allocate | Buffers, collate: Collate | None = None
    ) -> None:
        """`memory` is a worker process's slot, or private buffers."""
        self._job = job
        self._dataset = job.dataset
        self._collate = collate or accelerated(job.collate_fn, memory)
        private = isinstance(memory, Buffers)
        # With workers, a list's copy would be made in each and would outlive its pass.
        self._tables = Tables(copies=not job.num_workers)
        self._gatherer = None
        if job.whole and not job.vectorized and isinstance(self._collate, Collator):
            allocate = memory.empty if isinstance(memory, Buffers) else memory
            rows = Rows(allocate, in_worker=not private)
            self._gatherer = Gatherer(job.dataset, rows, self._tables, drawn=job.drawn_as_arrays)
            self._is_stock = self._collate.is_stock

    def fetch(self, index: Any) -> Any:
        batch = self.gather(index)
        return self.load(index) if batch is None else batch

    def gather(self, index: Any) -> Any:
        """It runs none of the user's code, and draws nothing."""
        return self._gatherer.gather(index) if self._gatherer and self._is_stock() else None

    def load(self, index: Any) -> Any:
        dataset, job = self._dataset, self._job
        if not job.batched:
            return self._collate(dataset[index])
        if job.vectorized:
            batch = read_batch(dataset, index, self._tables)
            return batch if job.collate_fn is default_collate else job.collate_fn(batch)
        if job.drawn_as_arrays and type(index) is np.ndarray:
            index = index.tolist()
        if getitems := getattr(dataset, "__getitems__", None):
            return self._collate(getitems(index))
        return self._collate([dataset[i] for i in index])


class Mark(NamedTuple):
    """How far one copy of an iterable dataset has been read in an epoch."""

    batches: int = 0
    ended: bool = False
    state: Any = None  # the dataset's own in plain form, or None if the batches must be read again
    iterator_state: Any = None  # a dataset that is its own iterator has only this one

    def carried(self) -> "Mark":
        """The start of the next epoch, for a copy that has reached this mark."""
        return Mark(state=self.state, iterator_state=self.iterator_state)


class StreamFetcher:
    """One pass over an iterable dataset, from `start` on. `fetch` ends it with StopIteration.

    With `seed`, the generators are reseeded for each batch, so that a pass can be repeated.
    """

    def __init__(
        self,
        job: Job,
        start: Mark,
        seed: int | None,
        collate: Collate,
        *,
        unread: bool = False,
    ) -> None:
        """`unread` is that attribute of the last pass over this copy of the dataset."""
        dataset = self._dataset = job.dataset
        self._batch_size = job.batch_size
        self._drop_last = job.drop_last
        self._collate = collate
        self._seed = seed
        self._start = start
        self._ended = start.ended
        self._stateful = is_stateful(dataset)
        self._iterator: Any = None
        self._iterator_stateful = False
        self._samples: Iterator[Any] = iter(())
        self._reseed(-1)
        self._loaded = self._load(start)
        self._batches = start.batches if self._loaded or start.ended else 0
        self._to_skip = start.batches - self._batches
        self.unread = unread or self._loaded  # the dataset has not acted on a state it was given

    def _load(self, start: Mark) -> bool:
        """In torchdata's order: the dataset's state, `iter`, the iterator's state."""
        dataset, inner = self._dataset, start.iterator_state
        loaded = self._stateful and start.state is not None
        if loaded:
            dataset.load_state_dict(from_plain(start.state))
        if not start.ended or inner is not None:
            self._open()
        if self._iterator is dataset and inner is None and start.batches:
            inner = start.state  # version 1 kept it there
        if inner is not None and is_stateful(self._iterator):
            self._iterator.load_state_dict(from_plain(inner))
            loaded = True
            if not start.batches and not start.ended:  # that was the last epoch's iterator
                self._reseed(-1)
                self._open()
        if loaded and start.ended:
            compat.forget_loaded_state(dataset)
        return loaded

    def _open(self) -> None:
        self._iterator = iter(self._dataset)
        self._samples = only_next(self._iterator)
        self._iterator_stateful = is_stateful(self._iterator)

    def _reseed(self, number: int) -> None:
        if self._seed is not None:
            seeds.reseed(seeds.nth_seed(self._seed, number))

    def skip(self) -> None:
        """Reads again, and drops, the batches that came before `start`."""
        count, self._to_skip = self._to_skip, 0
        for _ in range(count):
            samples = self._read()
            with suppress(Exception):  # the first run raised it too, and went on
                self._collate(samples)  # for its random draws

    def fetch(self, index: None) -> Any:
        if self._to_skip:
            self.skip()
        return self._collate(self._read())

    def _read(self) -> Any:
        """The next batch's samples. They count as read even if collating them fails."""
        if self._ended:
            raise StopIteration
        self._reseed(self._batches)
        size = self._batch_size or 1
        samples = list(islice(self._samples, size))
        if self.unread:
            self.unread = False
            compat.forget_loaded_state(self._dataset)
            # A state from the end of the last epoch may mean "exhausted" to the dataset.
            if not samples and not self._batches:
                self._reseed(-1)
                self._open()
                return self._read()
        if len(samples) < size:
            self._ended = True
            if not samples or self._drop_last:
                raise StopIteration
        self._batches += 1
        return samples if self._batch_size else samples[0]

    def mark(self) -> Mark:
        if self.unread and self._loaded:  # many datasets report a loaded state only once read
            return self._start
        state = inner = None
        if not self._to_skip:
            try:
                if self._stateful and self._iterator is not self._dataset:
                    state = to_plain(self._dataset.state_dict())
                if self._iterator_stateful:
                    inner = to_plain(self._iterator.state_dict())
            except Exception:  # the count of batches still gives the position
                state = inner = None
        return Mark(self._batches + self._to_skip, self._ended, state, inner)

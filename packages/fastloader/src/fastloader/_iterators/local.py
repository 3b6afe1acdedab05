"""Loading with no workers."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from fastloader._base import seeds
from fastloader._base.loans import Loan
from fastloader._batches.collation import accelerated
from fastloader._batches.fetch import MapFetcher, Mark, StreamFetcher
from fastloader._iterators.base import LoaderIterator
from fastloader._memory.buffers import Buffers
from fastloader._position.progress import Cursor


class _LocalIterator(LoaderIterator):
    """Borrows the loader's buffers, since new ones would fault in again in every epoch."""

    _buffers: Buffers

    def _borrow(self) -> Buffers:
        self._end()
        self._buffers = self._settings.spare.take()
        return self._buffers

    def _end(self) -> None:
        if buffers := vars(self).pop("_buffers", None):
            self._settings.spare.give_back(buffers)

    def __del__(self) -> None:
        self._end()


class LocalMapIterator(_LocalIterator):
    def _open(self, cursor: Cursor) -> None:
        settings = self._settings
        self._work = settings.work(cursor)
        self._seed = settings.epoch_seed(cursor.epoch)
        self._fetcher = MapFetcher(settings.job, self._borrow())

    def _next(self, cursor: Cursor) -> Any:
        task = next(self._work, None)
        if task is None:
            return StopIteration
        number, index = task
        self._buffers.batch += 1
        try:
            batch = self._fetcher.gather(index)
            if batch is None and self._seed is None:
                batch = self._fetcher.load(index)
            elif batch is None and self._seed is not None:
                with Loan():
                    seeds.reseed(seeds.nth_seed(self._seed, number))
                    batch = self._fetcher.load(index)
        except Exception:  # the error takes the batch's turn; Ctrl-C leaves it owed
            cursor.deliver(number)
            raise
        cursor.deliver(number)
        return batch


class LocalStreamIterator(_LocalIterator):
    def _open(self, cursor: Cursor) -> None:
        settings, draws = self._settings, cursor.draws
        seed = settings.epoch_seed(cursor.epoch)
        generators: AbstractContextManager[None]
        if seed is not None:
            seed, generators = seeds.derive(seed, 0), Loan(stream=True)
        elif draws.opening and cursor.position:
            generators = settings.order.rewound(draws.opening)
        else:
            draws.base_seed = settings.order.draw_base_seed()
            draws.opening, draws.first = settings.order.snapshot(), None
            generators = nullcontext()
        start = cursor.marks[0] if cursor.marks else Mark()
        with generators, suppress(StopIteration):
            unread = self._progress.stream_unread
            collate = accelerated(settings.job.collate_fn, self._borrow())
            self._fetcher = StreamFetcher(settings.job, start, seed, collate, unread=unread)
            self._progress.stream_unread = self._fetcher.unread
            cursor.stream, cursor.carries = self._fetcher, True
            if draws.first:
                settings.order.restore(draws.first)
            self._fetcher.skip()

    def _next(self, cursor: Cursor) -> Any:
        self._buffers.batch += 1
        try:
            if self._settings.seed is None:
                cursor.draws.first = cursor.draws.first or self._settings.order.snapshot()
                batch = self._fetcher.fetch(None)
            else:
                with Loan(stream=True):
                    batch = self._fetcher.fetch(None)
        except StopIteration:
            return StopIteration
        finally:
            self._progress.stream_unread = self._fetcher.unread
        cursor.position += 1
        return batch

    def __del__(self) -> None:
        # The position outlives us, but must not keep the dataset's iterator and its files open.
        if self._cursor and self._cursor.stream:
            self._cursor.marks, self._cursor.stream = [self._cursor.stream.mark()], None
        super().__del__()

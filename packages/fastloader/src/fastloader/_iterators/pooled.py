"""Loading with workers."""

import math
import multiprocessing
import os
import weakref
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

from fastloader._base import seeds
from fastloader._batches.fetch import Mark
from fastloader._batches.staging import Stager
from fastloader._iterators.base import LoaderIterator
from fastloader._iterators.feeds import Feed, MapFeed, StreamFeed
from fastloader._position.progress import Cursor
from fastloader._workers.failure import Failure
from fastloader._workers.pool import Begin, Pool
from fastloader._workers.process_pool import ProcessPool
from fastloader._workers.thread_pool import ThreadPool
from spec_core.global_generators import GlobalsKept

_WAIT_S = 0.05
_SLOW_S = 0.002  # a batch this late lets idle workers run further ahead,
_MAX_WINDOWS = 4  # by up to this many times the usual number of batches
_SPARE_LEASES = 16  # batches of one worker that the caller may hold before we start to copy


class _Guess(NamedTuple):
    """Work begun for an epoch that has not. It is used if the epoch turns out as expected."""

    key: Any
    feed: MapFeed


class PooledIterator(LoaderIterator):
    _pool: Pool | None = None
    _guess: _Guess | None = None
    _marks: Sequence[Mark] = ()  # of the last epoch that these workers read
    _feed: Feed

    @property
    def closed(self) -> bool:
        return self._pool is not None and (self._pool.closed or self._pool.owner != os.getpid())

    def _anticipate(self) -> None:
        cursor = self._progress.upcoming()
        pool = self._running(self._settings.epoch_seed(cursor.epoch))
        if (key := self._key(cursor)) is not None and not cursor.finished:
            if self._guess is None or self._guess.key != key:
                pool.abandon()
                self._guess = _Guess(key, self._seeded_feed(pool, cursor))
            self._fill_guess(self._guess, self._settings.window)

    def _open(self, cursor: Cursor) -> None:
        settings, job, draws = self._settings, self._settings.job, cursor.draws
        seed, fresh = settings.epoch_seed(cursor.epoch), self._pool is None
        if seed is None and not job.iterable:
            work = settings.work(cursor, base_seed=fresh, twice=fresh)
        elif seed is None and fresh and not (cursor.position and draws.base_seed is not None):
            draws.base_seed = settings.order.draw_base_seed()
        pool = self._running(draws.base_seed if seed is None else seed)
        guess, self._guess = self._guess, None
        if guess and guess.key == self._key(cursor):
            pool.abandon(next(iter(guess.feed.pending), None))
            self._feed = guess.feed
            self._feed.fill(settings.window)
            return
        pool.abandon()
        starts = cursor.marks or [Mark()] * job.num_workers
        if job.iterable:
            # Until a worker delivers, its dataset's state is the one from the last epoch's end.
            carried = [mark.carried() if mark.ended else Mark() for mark in self._marks]
            self._marks = cursor.marks = cursor.marks or carried or starts
            cursor.carries = settings.persistent
            self._feed = StreamFeed(pool, settings, cursor.turn)
        elif seed is None:
            self._feed = MapFeed(pool, settings, work, None)
        else:
            self._feed = self._seeded_feed(pool, cursor)
        for worker, start in enumerate(starts):
            pool.begin(worker, Begin(self._dataset_epoch(cursor), seed, start))
        self._feed.fill(settings.window)
        self._feed.raise_error()

    def _next(self, cursor: Cursor) -> Any:
        pool, feed = self._pool, self._feed
        if pool is None or pool.closed:
            raise RuntimeError("this iterator's workers stopped on an error; call iter() again")
        if not feed.pending:  # a sampler may go on after an error
            feed.fill(self._settings.window)
        while feed.pending:
            try:
                ticket = self._await(pool, feed)
            except BaseException:
                pool.close()
                raise
            value = feed.take(ticket, cursor).value
            feed.fill(self._settings.window)
            if feed.exhausted and self._settings.persistent and self._settings.seed is not None:
                self._run_into_next_epoch(pool, cursor)
            if type(value) is Failure:
                raise value.exception()
            if value is not StopIteration:
                return value
        feed.raise_error()
        return StopIteration

    def _await(self, pool: Pool, feed: Feed) -> int:
        """The ticket that is due, once it has been answered."""
        ticket = feed.due()
        if ticket is not None:
            pool.collect(0.0)  # to notice a death, and to see which workers are free
            return ticket
        settings, started = self._settings, monotonic()
        deadline = started + (settings.timeout_s or math.inf)
        elastic = isinstance(feed, MapFeed) and settings.seed is not None
        wait_s = _SLOW_S if elastic else _WAIT_S
        while True:
            pool.collect(min(wait_s, max(0.0, deadline - monotonic())))
            if (ticket := feed.due()) is not None:
                return ticket
            now = monotonic()
            if now >= deadline:
                raise RuntimeError(
                    f"DataLoader timed out after {settings.timeout_s} seconds\n{pool.report()}"
                )
            if elastic and now - started >= _SLOW_S:
                wait_s = _WAIT_S
                idle = sum(not tasks for tasks in pool.tasks)
                feed.fill(min(len(feed.pending) + idle, _MAX_WINDOWS * settings.window))

    def _run_into_next_epoch(self, pool: Pool, cursor: Cursor) -> None:
        if self._guess is None:
            following = Cursor(cursor.epoch + 1)
            if (key := self._key(following)) is None:
                return
            self._guess = _Guess(key, self._seeded_feed(pool, following))
        self._fill_guess(self._guess, self._settings.window - len(self._feed.pending))

    def _fill_guess(self, guess: _Guess, window: int) -> None:
        guess.feed.fill(window)
        if guess.feed.errors:  # if the sampler still fails when its epoch begins, it is raised then
            self._guess = None

    def _key(self, cursor: Cursor) -> Any:
        """What an epoch's work depends on, or None if it must not be started early."""
        settings = self._settings
        if settings.job.iterable or settings.threads or hasattr(settings.job.dataset, "set_epoch"):
            return None
        order = settings.order.fingerprint()
        return order and (cursor.epoch, cursor.position, cursor.missing.copy(), order)

    def _seeded_feed(self, pool: Pool, cursor: Cursor) -> MapFeed:
        settings = self._settings
        return MapFeed(pool, settings, settings.work(cursor), settings.epoch_seed(cursor.epoch))

    def _running(self, base_seed: int | None) -> Pool:
        if self._pool is None:
            settings = self._settings
            if base_seed is None:  # the state came from persistent workers, which drew none
                with GlobalsKept():
                    base_seed = seeds.draw_base_seed(None)
            if settings.threads:
                self._pool = ThreadPool(settings.job, self._meter)
            else:
                context = settings.context or multiprocessing.get_context()
                max_lent = settings.window + _SPARE_LEASES if settings.shared_memory else None
                self._pool = ProcessPool(
                    settings.job,
                    context,
                    base_seed,
                    max_lent,
                    self._meter,
                    persistent=settings.persistent,
                )
            weakref.finalize(self, self._pool.close)
        return self._pool

    def _stage_next(self, stager: Stager) -> None:
        if self._settings.stage_ahead and self._pool and (ticket := self._feed.due()) is not None:
            value = self._pool.answers[ticket].value
            if type(value) is not Failure and value is not StopIteration:
                stager.prefetch(value)

    def _end(self) -> None:
        if self._stager:
            self._stager.close()
        if self._pool and not self._settings.persistent:
            self._pool.close()
            self._pool, self._marks = None, ()

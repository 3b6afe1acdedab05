"""One table on one shard: its rows, its step, and the rules for admission and eviction."""

import logging
import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from param_store._base.arrays import Array
from param_store._base.interrupts import Step, Steps
from param_store._base.optimizers import RowOptimizer
from param_store._base.settings import MAX_CALL_BYTES, Settings
from param_store._kernels import choice as kernels
from param_store._protocol.requests import Chunk
from param_store._shard.sweep import Sweep
from param_store._shard.tracking import Tracker
from spec_core.checks import integer

CHUNK_BYTES = 2**23  # how much of a table is in flight while it is saved or loaded
MAX_STEP = 2**46  # a record has 48 bits for one
_REPORT_S = 60.0  # between two lines about one table's evictions

_logger = logging.getLogger("param_store")


def chunk_rows(settings: Settings) -> int:
    return max(1, CHUNK_BYTES // settings.record.itemsize)


def empty_chunk(settings: Settings) -> Chunk:
    records = np.empty(0, settings.record)
    return Chunk(settings.name, False, *(records[name] for name in records.dtype.names or ()))


def fresh_slots(settings: Settings, count: int) -> Array:
    """The slots [count, width] of rows that were never pushed."""
    slots = np.zeros((count, *settings.record["slots"].shape), settings.real)
    slots[:, : settings.dim] = settings.optimizer._first_slot
    return slots


def check_rows(
    settings: Settings, ids: Array, rows: Array, what: str, finite: bool = False
) -> None:
    """`what` is "gradients" or "rows". With `finite`, the values are known to be."""
    dtype = settings.real if what == "gradients" else settings.storage
    if rows.shape != (len(ids), settings.dim) or rows.dtype != dtype:
        raise ValueError(
            f"{what} for {settings.label} must be {dtype} {[len(ids), settings.dim]}, "
            f"got {rows.dtype} {list(rows.shape)}"
        )
    if not (finite or kernels.all_finite(rows)):
        raise ValueError(f"{what} for {settings.label} must be finite, got NaN or infinity")


def check_size(settings: Settings, count: int) -> int:
    """The bytes that `count` rows take in a call."""
    size = count * (8 + settings.dim * settings.real.itemsize)
    if size > MAX_CALL_BYTES:
        raise ValueError(
            f"a call may move at most {MAX_CALL_BYTES} bytes, got {count} ids for "
            f"{settings.label}, which is {size}"
        )
    return size


class ShardTable:
    """Trusts its arguments and takes no lock; its owner does both.

    A `plan_` method changes nothing. It takes the memory that a write needs, and returns the steps
    that make it, which hold only until the next write.
    """

    def __init__(self, settings: Settings, shard: int = 0, num_shards: int = 1) -> None:
        self.settings = settings
        self.row_bytes = settings.dim * settings.storage.itemsize
        self.step = 0
        self.evicted_idle = self.evicted_full = 0
        self._rows = kernels.make_rows(settings)
        self.tracker = Tracker(self._rows)
        self._noun: str = "rows"
        self._reported = -math.inf
        self.waiting: ShardTable | None = None
        if settings.admit_after > 1:
            self.waiting = ShardTable(settings.counter(), shard, num_shards)
            self.waiting._noun = "waiting ids"
        self._cap = settings.max_rows
        if self._cap is not None:
            self._cap = self._cap // num_shards + (shard < self._cap % num_shards)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def nbytes(self) -> int:
        return len(self) * self.settings.record.itemsize

    def ids(self) -> Array:
        """In the order of `chunks`."""
        ids = np.empty(len(self), np.int64)
        self._rows.ages(ids, np.empty_like(ids))
        return ids

    def contains(self, ids: Array) -> Array:
        return kernels.contains(self._rows, ids)

    def parts(self) -> list[tuple[bool, "ShardTable"]]:
        """This and its waiting ids, if any, each after whether it is the latter."""
        return [(False, self)] + ([] if self.waiting is None else [(True, self.waiting)])

    def reconfigured(self, settings: Settings, shard: int, num_shards: int) -> "ShardTable":
        """The table to take this one's place. It shares the records, unless it needs new slots."""
        new = ShardTable(settings, shard, num_shards)
        new._take_counts(self)
        if new.waiting is not None and self.waiting is not None:
            new.waiting._take_counts(self.waiting)
            new.waiting._rows, new.waiting.tracker = self.waiting._rows, self.waiting.tracker
        if settings.optimizer == self.settings.optimizer:
            new._rows, new.tracker = self._rows, self.tracker
            return new
        new._rows.reserve(len(self))
        for old in self.chunks(min(chunk_rows(settings), chunk_rows(self.settings))):
            records = np.zeros(len(old), settings.record)
            for name in ("ids", "touched", "rows"):
                records[name] = old[name]
            records["slots"] = fresh_slots(settings, 1)
            new.put(records)
        return new

    def _take_counts(self, other: "ShardTable") -> None:
        self.step = other.step
        self.evicted_idle, self.evicted_full = other.evicted_idle, other.evicted_full

    def reserve(self, extra: int) -> None:
        self._rows.reserve(extra)
        if self.waiting is not None:
            self.waiting.reserve(extra)

    def read(self, ids: Array) -> tuple[Array, Array]:
        """The rows [n, dim], and which of the ids [n] are not stored."""
        rows, absent = self.room_to_read(len(ids))
        self._rows.read(ids, rows, absent, kernels.threads())
        return rows, absent

    def room_to_read(self, count: int) -> tuple[Array, Array]:
        return np.empty((count, self.settings.dim), self.settings.storage), np.empty(
            count, np.bool_
        )

    def read_into(self, ids: Array, rows: Array, absent: Array) -> None:
        """As `read`. Several threads may call it at once."""
        self._rows.read(ids, rows, absent, 1)

    def create(self, ids: Array) -> None:
        self.reserve(len(ids))
        Steps(self.plan_create(ids))()

    def assign(self, ids: Array, rows: Array) -> None:
        self.reserve(len(ids))
        Steps(self.plan_assign(ids, rows))()

    def plan_create(self, ids: Array) -> list[Step]:
        return [partial(self._rows.create, ids, self.step), *self.plan_cap(len(ids))]

    def plan_assign(self, ids: Array, rows: Array) -> list[Step]:
        steps = self.tracker.plan_write(ids)
        steps.append(partial(self._rows.assign, ids, rows, self.step))
        if self.waiting is not None:
            steps.append(partial(self.waiting.tracker.erase, ids))
        return steps + self.plan_cap(len(ids))

    def plan_delete(self, ids: Array) -> list[Step]:
        return [partial(part.tracker.erase, ids) for _, part in self.parts()]

    def plan_push(self, ids: Array, grads: Array, optimizer: RowOptimizer) -> list[Step]:
        """One step. The ids are distinct, and may be none."""
        step = self.step + 1
        steps: list[Step] = [partial(setattr, self, "step", step)]
        if self.waiting is not None:
            admitted, counting = self._plan_admission(ids, self.waiting, step)
            ids, grads, steps = ids[admitted], grads[admitted], steps + counting
        coefficients = optimizer._coefficients(step)
        steps += self.tracker.plan_write(ids)
        steps.append(partial(self._rows.update, ids, grads, coefficients, step, kernels.threads()))
        return steps + self._plan_idle(len(ids), step) + self.plan_cap(len(ids))

    def _plan_admission(
        self, ids: Array, waiting: "ShardTable", step: int
    ) -> tuple[Array, list[Step]]:
        """Which of the ids [n] are stored or now admitted, and the steps that count the others."""
        absent = self.read(ids)[1]
        new = ids[absent]
        counts = waiting.read(new)[0] + 1
        ready = counts[:, 0] >= self.settings.admit_after
        admitted = ~absent
        admitted[absent] = ready
        return admitted, [
            partial(setattr, waiting, "step", step),
            partial(waiting.tracker.erase, new[ready]),
            *waiting.tracker.plan_write(new),
            partial(waiting._rows.assign, new[~ready], counts[~ready], step),
            *waiting.plan_cap(len(new)),
            *waiting._plan_idle(len(new), step),
        ]

    def _plan_idle(self, extra: int, step: int) -> list[Step]:
        # A sweep reads every row, so it runs only eight times in the limit's span. It depends on
        # the step alone, which keeps the result the same on any shard count and after a resume.
        limit = self.settings.max_idle_steps
        if limit is None or step % max(1, limit // 8):
            return []
        sweep = Sweep(self.tracker, extra, ranks=False)
        return self._sweeping(sweep, partial(sweep.choose_until, step - limit), "evicted_idle")

    def plan_cap(self, extra: int = 0) -> list[Step]:
        """Evicts the rows written longest ago, and a 32nd of the cap more to make sweeps rare."""
        if self._cap is None or len(self) + extra <= self._cap:
            return []
        sweep = Sweep(self.tracker, extra, ranks=True)
        choose = partial(sweep.choose_oldest, self._cap, self._cap - self._cap // 32)
        return self._sweeping(sweep, choose, "evicted_full")

    def plan_caps(self) -> list[Step]:
        """For a table that has new rows or new limits."""
        return self.plan_cap() + ([] if self.waiting is None else self.waiting.plan_cap())

    def _sweeping(self, sweep: Sweep, choose: Step, count: str) -> list[Step]:
        before = getattr(self, count)
        return [
            choose,
            sweep.erase,
            lambda: setattr(self, count, before + sweep.erased),
            partial(self._report, sweep),
        ]

    def _report(self, sweep: Sweep) -> None:
        """Gives totals, since it leaves out the sweeps that follow another closely."""
        if sweep.erased and (now := time.monotonic()) - self._reported >= _REPORT_S:
            self._reported = now
            _logger.info(
                "evicted %d %s of %s; so far %d as idle and %d for room",
                *(sweep.erased, self._noun, self.settings.label),
                *(self.evicted_idle, self.evicted_full),
            )

    def chunks(self, count: int | None = None) -> Iterator[Array]:
        """Copies of all records, a bounded number at a time."""
        record, count = self.settings.record, count or chunk_rows(self.settings)
        for start in range(0, len(self), count):
            records = np.empty(min(count, len(self) - start), record)
            self._rows.get(start, records.view(np.uint8))
            yield records

    def put(self, records: Array) -> None:
        self._rows.put(records.view(np.uint8))

    def describe(self) -> dict[str, Any]:
        return {
            "settings": self.settings.to_json(),
            "step": self.step,
            "rows": len(self),
            "waiting": len(self.waiting or ()),
            "evicted_idle": self.evicted_idle,
            "evicted_full": self.evicted_full,
        }

    @classmethod
    def described(cls, data: dict[str, Any], shard: int, num_shards: int) -> "ShardTable":
        """An empty table with the settings and counts of `describe()`."""
        table = cls(Settings.from_json(data["settings"]), shard, num_shards)
        for count in ("step", "evicted_idle", "evicted_full"):
            most = MAX_STEP if count == "step" else 2**62
            setattr(table, count, integer(data.get(count, 0), count, 0, most))
        return table

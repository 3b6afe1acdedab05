"""The plain twin of the native module: its test oracle, and the fallback without a compiler."""

import numpy as np

from param_store._base import random
from param_store._base.arrays import Array, widen
from param_store._base.optimizers import Coefficients, Rule
from param_store._base.random import Initializer
from param_store._base.settings import STORAGE, record_dtype
from param_store._kernels.reference_rules import apply_rule


class PlainRows:
    """The rows of one table on one shard: records without gaps, and a dict from id to place.

    A write that an exception cut short is completed by calling it again with the same arguments.
    """

    def __init__(
        self,
        dim: int,
        dtype: int,
        rule: int,
        first_slot: float,
        initializer: int,
        scale: float,
        key: int,
    ) -> None:
        self._dim, self._dtype, self._rule = dim, list(STORAGE)[dtype], Rule(rule)
        self._first_slot, self._scale, self._key = first_slot, scale, key
        self._initializer = Initializer(initializer)
        self._records = np.zeros(0, record_dtype(dim, self._dtype, self._rule))
        self._places: dict[int, int] = {}
        self.epoch = 0  # of 16 bits; each write marks its record with it
        self._epochs: dict[int, int] = {}  # by id
        self._updated: tuple[int, Array, Array] | None = None  # the last step, places and records

    def __len__(self) -> int:
        return len(self._places)

    def reserve(self, extra: int) -> None:
        """Makes room, so that storing `extra` more rows cannot fail."""
        if len(self) + extra > len(self._records):
            grown = np.zeros(max(len(self) + extra, 2 * len(self)), self._records.dtype)
            grown[: len(self)] = self._records[: len(self)]
            self._records = grown

    def read(self, ids: Array, out: Array, absent: Array, threads: int) -> None:
        """Fills `out` [n, dim]. An absent id gives its initial value, and is marked [n]."""
        places = self._find(ids)
        absent[:] = places < 0
        out[~absent] = self._records["rows"][places[~absent]]
        out[absent] = self._initial_values(ids[absent])

    def contains(self, ids: Array, found: Array) -> None:
        found[:] = self._find(ids) >= 0

    def create(self, ids: Array, step: int) -> None:
        """Stores the absent ids."""
        new = np.array(list(dict.fromkeys(ids[self._find(ids) < 0].tolist())), np.int64)
        self.reserve(len(new))
        records = self._records[len(self) : len(self) + len(new)]
        records["ids"], records["touched"] = new, step
        records["rows"], records["slots"] = self._initial_values(new), 0
        records["slots"][:, : self._dim] = self._first_slot
        self._stamp(new)
        self._places.update(zip(new.tolist(), range(len(self), len(self) + len(new)), strict=True))

    def assign(self, ids: Array, values: Array, step: int) -> None:
        """Overwrites rows and keeps their slots. The last row of a repeated id wins."""
        self.create(ids, step)
        places, last = np.unique(self._find(ids)[::-1], return_index=True)
        self._records["rows"][places] = values[::-1][last]
        self._records["touched"][places] = step
        self._stamp(ids)

    def update(
        self, ids: Array, grads: Array, coefficients: Coefficients, step: int, threads: int
    ) -> None:
        """One optimizer step. The ids are distinct, and each step has its own number."""
        if self._updated is None or self._updated[0] != step:
            self.create(ids, step)
            places = self._find(ids)
            self._updated = step, places, self._stepped(places, grads, coefficients, step)
        self._records[self._updated[1]] = self._updated[2]
        self._stamp(ids)

    def _stepped(self, places: Array, grads: Array, coefficients: Coefficients, step: int) -> Array:
        records: Array = self._records[places]
        rows, slots = records["rows"].copy(), records["slots"].copy()
        if self._dtype == "bfloat16":
            rows = widen(rows)
        with np.errstate(all="ignore"):
            apply_rule(self._rule, coefficients, rows, slots, grads)
        if self._dtype == "bfloat16":
            noise = random.draw(~random.row_keys(self._key, records["ids"].copy()), step)
            rows = random.round_at_random(rows, random.draw(noise, np.arange(self._dim)))
        records["rows"], records["slots"], records["touched"] = rows, slots, step
        return records

    def erase(self, ids: Array) -> None:
        """The last record moves into each gap."""
        for key in ids.tolist():
            if (place := self._places.get(key)) is not None:
                self._records[place] = self._records[len(self) - 1]
                self._places[int(self._records["ids"][place])] = place
                del self._places[key]
            self._epochs.pop(key, None)

    def ages(self, ids: Array, touched: Array) -> None:
        """Writes every id, and the step at which its row was last written."""
        records = self._records[: len(self)]
        ids[:], touched[:] = records["ids"], records["touched"]

    def get(self, start: int, out: Array) -> None:
        """Fills the bytes `out` with whole records, from number `start` on."""
        records = out.view(self._records.dtype)
        records[:] = self._records[start : start + len(records)]

    def put(self, data: Array) -> None:
        """Stores the whole records in the bytes `data`."""
        records = data.view(self._records.dtype)
        ids = np.ascontiguousarray(records["ids"])
        self.create(ids, 0)
        self._records[self._find(ids)] = records
        self._stamp(ids)

    def locate(self, ids: Array, places: Array) -> None:
        """Writes the number of each id's record, or -1."""
        places[:] = self._find(ids)

    def take(self, places: Array, out: Array) -> None:
        """Fills the bytes `out` with the records of these numbers."""
        out.reshape(-1).view(self._records.dtype)[:] = self._records[places]

    def epochs(self, places: Array, out: Array) -> None:
        """Writes the epoch in which each of these records was last written."""
        out[:] = [self._epochs[key] for key in self._records["ids"][places].tolist()]

    def _stamp(self, ids: Array) -> None:
        self._epochs.update(dict.fromkeys(ids.tolist(), self.epoch))

    def _find(self, ids: Array) -> Array:
        return np.array([self._places.get(key, -1) for key in ids.tolist()], np.int64)

    def _initial_values(self, ids: Array) -> Array:
        keys = random.row_keys(self._key, ids)
        values = self._scale * random.unit_values(self._initializer, keys, self._dim)
        return random.round_to_nearest(values) if self._dtype == "bfloat16" else values


class PlainKernels:
    """What every backend provides. Results go into arrays that the caller made."""

    rows = PlainRows

    def unique(self, ids: Array, distinct: Array, inverse: Array) -> int:
        """The distinct ids in order of first appearance, and each id's place among them."""
        values, first, places = np.unique(ids, return_index=True, return_inverse=True)
        order = np.argsort(first)
        distinct[: len(values)] = values[order]
        inverse[:] = np.argsort(order)[places]
        return len(values)

    def sum_rows(self, rows: Array, targets: Array, group: int, out: Array, threads: int) -> None:
        """out[targets[i]] += rows[i // group], in order of i and from zero."""
        out[:] = 0
        with np.errstate(all="ignore"):
            np.add.at(out, targets, np.repeat(rows, group, axis=0))

    def gather_rows(
        self, rows: Array, sources: Array, group: int, out: Array, threads: int
    ) -> None:
        """out[i // group] += rows[sources[i]], in order of i."""
        out[:] = rows[sources[::group]]
        with np.errstate(all="ignore"):
            for k in range(1, group):
                out += rows[sources[k::group]]

    def all_finite(self, values: Array) -> bool:
        return bool(np.isfinite(values).all())

"""Everything that a shard holds, and the changes that can be made to it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from param_store._base.arrays import Array
from param_store._base.interrupts import Step, Steps
from param_store._base.settings import Settings
from param_store._kernels import choice as kernels
from param_store._protocol import requests
from param_store._protocol.message import Message, need
from param_store._shard.instant import Instant
from param_store._shard.readers import Readers
from param_store._shard.table import MAX_STEP, ShardTable, check_rows, check_size


class State:
    def __init__(self, shard: int, num_shards: int) -> None:
        self.shard, self.num_shards = shard, num_shards
        self.tables: dict[str, ShardTable] = {}
        self.notes: dict[str, Any] = {}
        # Tables that count only if every shard has them: those being imported or dropped.
        self.provisional: set[str] = set()

    def table(self, name: str) -> ShardTable:
        if name not in self.tables:
            raise KeyError(f"there is no table {name!r}; the store has {sorted(self.tables)}")
        return self.tables[name]

    def mark(self, name: str, provisional: bool) -> None:
        if provisional and name in self.tables:
            self.provisional.add(name)
        else:
            self.provisional.discard(name)

    def check_ids(self, settings: Settings, ids: Array, *, moves_rows: bool = True) -> None:
        if ids.ndim != 1 or ids.dtype != np.int64:
            raise ValueError(f"ids must be a vector of int64, got {ids.dtype} {list(ids.shape)}")
        if moves_rows:
            check_size(settings, len(ids))
        if self.num_shards > 1:
            foreign = ids[settings.shards_of(ids, self.num_shards) != self.shard]
            if len(foreign):
                raise ValueError(
                    f"id {foreign[0]} of {settings.label} does not belong on shard {self.shard} "
                    f"of {self.num_shards}; list all shards, in order"
                )
        if settings.shape is not None and len(ids):
            count = len(settings.dense_ids)
            if ids.min() < 0 or ids.max() >= count:
                raise ValueError(
                    f"indices into {settings.label} must be from 0 to {count - 1}, "
                    f"got {ids.min()} to {ids.max()}"
                )

    def read(
        self, pulls: list[requests.Wanted], readers: Readers | None = None
    ) -> tuple[list[Array], list[requests.Action]]:
        """The rows, and the change that stores those of them that are new."""
        reads = [(self.table(wanted.name), wanted.ids) for wanted in pulls]
        for table, ids in reads:
            self.check_ids(table.settings, ids)
        found = (
            [table.read(ids) for table, ids in reads] if readers is None else readers.read(reads)
        )
        results = []
        creations: list[requests.Action] = []
        for wanted, (table, ids), (rows, absent) in zip(pulls, reads, found, strict=True):
            results.append(rows)
            if wanted.create and table.waiting is None and np.count_nonzero(absent):
                creations.append(requests.Create(wanted.name, ids[absent]))
        return results, creations

    def plan(self, actions: list[requests.Action]) -> list[Step]:
        """Checks a change whole, reserves its memory, and returns the steps that apply it."""
        defined: dict[str, ShardTable] = {}
        steps: list[Step] = [partial(self.tables.update, defined)]
        growth: dict[ShardTable, int] = {}
        for action in actions:
            match action:
                case requests.Push() | requests.Create() | requests.Assign():
                    name = action.table
                    table = defined[name] if name in defined else self.table(name)
                    self.check_ids(table.settings, action.ids)
                    planner = _planner(table, action)
                    # A second write to a table depends on what the first leaves.
                    steps += [Steps(planner)] if table in growth else planner()
                    growth[table] = growth.get(table, 0) + len(action.ids)
                    if name in self.provisional and not isinstance(action, requests.Create):
                        steps.append(partial(self.provisional.discard, name))
                case requests.Define():
                    self._define(action.settings, defined)
                case requests.Note():
                    if not all(isinstance(value, int) for value in action.values.values()):
                        raise ValueError(f"notes must be ints, got {action.values!r:.100}")
                    steps.append(partial(self.notes.update, action.values))
                case _:
                    raise ValueError("an action that manages a table cannot follow the others")
        for table, extra in growth.items():
            table.reserve(extra)
        return steps

    def _define(self, settings: Settings, defined: dict[str, ShardTable]) -> None:
        known = self.tables.get(settings.name, defined.get(settings.name))
        if known is None:
            defined[settings.name] = ShardTable(settings, self.shard, self.num_shards)
        else:
            known.settings.require_same(settings)

    def describe(self, only: str | None = None) -> dict[str, Any]:
        names = self.tables if only is None else [only] * (only in self.tables)
        provisional = [name for name in names if name in self.provisional]
        return {
            "shard": self.shard,
            "num_shards": self.num_shards,
            "tables": {name: self.tables[name].describe() for name in names},
            "notes": dict(self.notes),
        } | ({"provisional": provisional} if provisional else {})

    def summary(self) -> str:
        rows = sum(map(len, self.tables.values()))
        return f"{rows} rows in {len(self.tables)} tables"

    def dump(self) -> Iterator[Message]:
        """For a caller that lets no change in until it is over."""
        return Instant(self.describe(), self.tables).dump()

    @classmethod
    def described(cls, description: dict[str, Any], shard: int, num_shards: int) -> "State":
        """A state without rows yet, from the first message of a dump."""
        state = cls(shard, num_shards)
        state.notes = dict(need(description, "notes", dict))
        for data in need(description, "tables", dict).values():
            need(data, "settings", dict)
            table = ShardTable.described(data, shard, num_shards)
            state.tables[table.settings.name] = table
        state.provisional = state.tables.keys() & description.get("provisional", ())
        return state

    def put(self, chunk: requests.Chunk, into: ShardTable | None = None) -> None:
        whole = self.table(chunk.table) if into is None else into
        table = whole.waiting if chunk.waiting else whole
        if table is None:
            raise ValueError(f"the chunk does not fit {whole.settings.label}")
        self.check_ids(table.settings, chunk.ids)
        count, record = len(chunk.ids), table.settings.record
        records = np.zeros(count, record)
        for name, array in chunk.arrays.items():
            if array.shape != (count, *record[name].shape) or array.dtype != record[name].base:
                raise ValueError(
                    f"{name} of {table.settings.label} must be {count} of {record[name]}, "
                    f"got {array.dtype} {list(array.shape)}"
                )
            records[name] = array
        if len(wild := chunk.touched[(chunk.touched > MAX_STEP) | (chunk.touched < -MAX_STEP)]):
            raise ValueError(
                f"touched of {table.settings.label} must be steps up to {MAX_STEP}, got {wild[0]}"
            )
        table.put(records)


def _planner(
    table: ShardTable, action: requests.Push | requests.Create | requests.Assign
) -> Callable[[], list[Step]]:
    """Checks the action's rows or gradients."""
    settings, ids = table.settings, action.ids
    if isinstance(action, requests.Create):
        return partial(table.plan_create, ids)
    if isinstance(action, requests.Assign):
        check_rows(settings, ids, action.rows, "rows")
        return partial(table.plan_assign, ids, action.rows)
    grads, checked = action.grads, isinstance(action, requests.CheckedPush)
    check_rows(settings, ids, grads, "gradients", finite=checked)
    if not checked:
        ids, grads = kernels.coalesce(ids, grads)
    if grads is not action.grads:
        check_rows(settings, ids, grads, "gradients")  # a sum can overflow
    optimizer = settings.optimizer
    if action.meant_for is None or action.meant_for == optimizer:
        optimizer = optimizer._with(action.options)
    return partial(table.plan_push, ids, grads, optimizer)

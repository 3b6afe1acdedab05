"""The tables of a group of shards, on NumPy arrays: describing them, and routing ids."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from param_store._base.arrays import Array
from param_store._base.settings import Settings
from param_store._connection import descriptions
from param_store._connection.prefetch import Prefetch
from param_store._connection.session import Session
from param_store._connection.transport import Transport
from param_store._kernels import choice as kernels
from param_store._protocol import requests
from param_store._shard.table import check_rows, check_size


class TablePull(NamedTuple):
    settings: Settings
    ids: Array
    create: bool


class TablePush(NamedTuple):
    settings: Settings
    ids: Array
    grads: Array
    options: dict[str, Any]
    distinct: bool = False  # whether the ids are known to be
    scheduled: bool = False  # whether the options lapse if the table gets another optimizer


class Client(Session):
    """A session that knows the tables, and which shard holds each id."""

    def __init__(self, transport: Transport, *, read_only: bool = False) -> None:
        super().__init__(transport, read_only=read_only)
        self.settings: dict[str, Settings] = {}
        self.outdated: set[str] = set()  # names whose settings may have changed on the shards
        self.drops: dict[str, int] = {}  # how often this client has dropped each name
        # What tells a rank that loads late from one that rolls back; see `_shard/lineage.py`.
        self.connected_at = 0
        self.changed_at: dict[str, int] = {}
        self.restored: dict[str, tuple[str, int]] = {}  # the last digest, and how often in a row

    def _notice_revision(self) -> None:
        self.outdated.update(self.settings)

    def note_change(self, name: str) -> None:
        self.changed_at[name] = self.seen()

    def forget(self, name: str) -> None:
        """Ends this client's handles to a table that it has dropped."""
        self.drops[name] = self.drops.get(name, 0) + 1
        self.settings.pop(name, None)

    def describe(
        self, only: str | None = None, *, watch: bool = True, **options: Any
    ) -> list[descriptions.Description]:
        """Each shard's description: of all tables, or of at least the one named `only`."""
        replies = self.call(self.to_all(requests.Describe(only)), watch=watch, **options)
        return [replies[shard].header for shard in self.shards]

    def refresh(self, only: str | None = None) -> dict[str, Any]:
        """Describes the whole store, or the table named `only`, and learns the settings."""
        with self.changing:
            whole = descriptions.merge(self.describe(only))
            tables = whole["tables"]
            if only is None:
                self.settings = {k: Settings.from_json(t["settings"]) for k, t in tables.items()}
                self.outdated.clear()
                return whole
            if only in tables:
                self.settings[only] = Settings.from_json(tables[only]["settings"])
            else:
                self.settings.pop(only, None)
            self.outdated.discard(only)
            return whole

    def losses(self) -> list[str]:
        """What the shards are known to have lost, perhaps before this client connected."""
        shards = self.describe()
        found = [shard["lost"] for shard in shards if shard.get("lost")]
        used = {
            name
            for shard in shards
            for name, table in shard["tables"].items()
            if table["settings"]["sharding"] == "mix" and (table["step"] or table["rows"])
        } - descriptions.remnants(shards)
        if any(used - shard["tables"].keys() for shard in shards):
            for shard in self.describe():  # again, in case they were made during the first call
                if names := sorted(used - shard["tables"].keys()):
                    found.append(f"shard {shard['shard']} has lost all its rows of {names}")
        return found

    def holders(self, settings: Settings) -> Sequence[int]:
        return self.shards if settings.shape is None else [settings.home(len(self.shards))]

    def route(self, settings: Settings, ids: Array) -> dict[int, Array | slice]:
        """Which of `ids` each shard gets. Every shard of a table is listed, even with none."""
        count = len(self.shards)
        if settings.shape is not None or count == 1:
            return {0 if count == 1 else settings.home(count): slice(None)}
        owners = settings.shards_of(ids, count)
        return {shard: (owners == shard).nonzero()[0] for shard in self.shards}

    def split(self, settings: Settings, *arrays: Array) -> Iterator[tuple[int, Sequence[Array]]]:
        """Each shard of a table, and its rows of the `arrays`, of which the first holds the ids."""
        for shard, places in self.route(settings, arrays[0]).items():
            if isinstance(places, slice):
                yield shard, arrays
            else:
                yield shard, [array.take(places, axis=0) for array in arrays]

    def pull(self, pulls: Sequence[TablePull], *, writable: bool = True) -> list[Array]:
        """The rows of several tables, in one call to each shard that holds any.

        Without `writable`, a result may be a read-only view of a reply.
        """
        wanted: dict[int, list[requests.Wanted]] = {}
        sources: list[list[tuple[int, int, Array | slice]]] = []
        size = 0
        for settings, ids, create in pulls:
            size += check_size(settings, len(ids))
            sources.append([])
            for shard, places in self.route(settings, ids).items():
                if len(part := ids[places]):
                    own = wanted.setdefault(shard, [])
                    sources[-1].append((shard, len(own), places))
                    own.append(requests.Wanted(settings.name, create and not self.read_only, part))
        operations = {shard: requests.Pull(own) for shard, own in wanted.items()}
        replies = self.call(operations, reply_bytes=size)
        results = []
        for (settings, ids, _), parts in zip(pulls, sources, strict=True):
            blocks = [(places, replies[shard].arrays[index]) for shard, index, places in parts]
            results.append(_assemble(settings, len(ids), blocks, writable))
        return results

    def prefetch(self, pulls: Sequence[TablePull]) -> Prefetch:
        with self.changing:
            return self._prefetcher.submit(partial(self.pull, pulls))

    def push(self, pushes: Sequence[TablePush]) -> None:
        """One step of several tables, checked whole and then sent in one call to each shard."""
        actions: dict[int, list[requests.Action]] = {}
        for settings, ids, grads, options, distinct, scheduled in pushes:
            check_size(settings, len(ids))
            if not distinct:
                ids, grads = kernels.coalesce(ids, grads)
            check_rows(settings, ids, grads, "gradients")
            given: dict[str, Any] = {}
            if options:
                checked = settings.optimizer._with(options)._options()
                given = {key: checked[key] for key in options}
            meant_for = settings.optimizer if options and scheduled else None
            for shard, (own_ids, own_grads) in self.split(settings, ids, grads):
                push = requests.CheckedPush(given, settings.name, own_ids, own_grads, meant_for)
                actions.setdefault(shard, []).append(push)
        self.change({shard: requests.Change(own) for shard, own in actions.items()})
        seen = self.seen()
        for table in pushes:
            self.changed_at[table.settings.name] = seen

    def assign(self, settings: Settings, ids: Array, rows: Array) -> None:
        check_size(settings, len(ids))
        check_rows(settings, ids, rows, "rows")
        name, parts = settings.name, self.split(settings, ids, rows)
        self.change({s: requests.Change([requests.Assign(name, *part)]) for s, part in parts})
        self.note_change(name)

    def define(self, settings: Settings) -> None:
        operations = self.to_all(requests.Change([requests.Define(settings)]))
        # Shard 0 goes first, so that it alone decides between two clients that disagree.
        self.change({0: operations.pop(0)})
        self.change(operations)

    def define_dense(self, settings: Settings, rows: Array) -> None:
        """Makes the parameter unless its shard already has one of that name."""
        ids = settings.dense_ids
        check_size(settings, len(ids))
        check_rows(settings, ids, rows, "rows")
        actions = [requests.Define(settings), requests.Assign(settings.name, ids, rows)]
        self.change({settings.home(len(self.shards)): requests.Change(actions, settings.name)})


def _assemble(
    settings: Settings, count: int, blocks: list[tuple[Array | slice, Array]], writable: bool
) -> Array:
    for _, block in blocks:
        if block.shape[1] != settings.dim or block.dtype != settings.storage:
            raise ValueError(f"{settings.label} was replaced by another client; attach to it again")
    if len(blocks) == 1 and (blocks[0][1].flags.writeable or not writable):
        return blocks[0][1]
    rows = np.empty((count, settings.dim), settings.storage)
    for places, block in blocks:
        rows[places] = block
    return rows

"""One table whole, as arrays: taking it from the shards, restoring it, and importing a new one."""

import hashlib
import json
import logging
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from param_store._base.arrays import Array, raw_bytes
from param_store._base.interrupts import ensure
from param_store._base.settings import Settings
from param_store._connection import descriptions, installing
from param_store._connection.agreement import Agreement
from param_store._connection.client import Client
from param_store._connection.session import TOO_OLD, through_restarts
from param_store._connection.transport import LocalTransport
from param_store._protocol.message import Message
from param_store._protocol.requests import Chunk
from param_store._shard.table import check_rows, chunk_rows, fresh_slots
from spec_core.checks import integer

_logger = logging.getLogger("param_store")


class Records(NamedTuple):
    ids: Array  # int64 [n]
    touched: Array  # int64 [n]
    rows: Array  # [n, dim]
    slots: Array  # [n, width]


class Snapshot(NamedTuple):
    settings: Settings
    step: int
    evicted_idle: int
    evicted_full: int
    stored: Records
    waiting: Records  # of `settings.counter()`: each row is an id's count of pushes


def empty_records(settings: Settings, count: int = 0) -> Records:
    """Arrays of the right dtypes and widths, not filled in."""
    fields = (settings.record[name] for name in Records._fields)
    return Records(*(np.empty((count, *field.shape), field.base) for field in fields))


def take(client: Client, name: str) -> Snapshot:
    """The table in new arrays, sorted by id. Each shard's part is of one instant."""
    agreement = Agreement(client, name)
    return agreement.reach(partial(through_restarts, partial(_take, client, name, agreement)))


def _take(client: Client, name: str, agreement: Agreement) -> Snapshot:
    dumps: list[Generator[Message, None, None]] = []

    def close_dumps() -> None:
        for dump in dumps:
            dump.close()

    def read() -> Snapshot:
        shards = client.uninterrupted(lambda: [next(dump).header for dump in dumps])
        agreement.check(shards, are_dumps=True)
        return client.uninterrupted(partial(_read, name, shards, dumps))

    with client.changing:
        client.settle()
        dumps += (client.dump(shard, name) for shard in client.shards)
        return ensure(read, partial(client.uninterrupted, close_dumps))


def _read(
    name: str, shards: Sequence[descriptions.Description], dumps: Sequence[Iterator[Message]]
) -> Snapshot:
    if (table := descriptions.merge(shards)["tables"].get(name)) is None:
        raise KeyError(f"there is no table {name!r}")
    descriptions.require_everywhere(shards, name)
    settings = Settings.from_json(table["settings"])
    listings = [next(dump, Message()) for dump in dumps]
    if not all(listing.header.get("listing") for listing in listings):
        raise ValueError(TOO_OLD)
    parts: list[Records] = []
    places: list[Array] = []  # where each record goes, in the order of their coming
    for index, own in enumerate((settings, settings.counter())):
        order = np.argsort(np.concatenate([listing.arrays[index] for listing in listings]))
        places.append(np.empty_like(order))
        places[index][order] = np.arange(len(order))
        parts.append(empty_records(own, len(order)))
    del listings, order
    for dump in dumps:
        for message in dump:
            index, count = int(message.header["waiting"]), len(message.arrays[0])
            for whole, piece in zip(parts[index], message.arrays, strict=True):
                whole[places[index][:count]] = piece
            places[index] = places[index][count:]
    counts = table["step"], table["evicted_idle"], table["evicted_full"]
    return Snapshot(settings, *counts, parts[0], parts[1])


def restore(client: Client, snapshot: Snapshot, *, rank: tuple[int, int] | None = None) -> bool:
    """Replaces the table of that name, unless another rank has made this same load: then False.

    `rank` is this process's rank and the world size. `_shard/lineage.py` has the rule.
    """
    client.require_writable()
    settings, name = snapshot.settings, snapshot.settings.name
    _check(settings, snapshot.stored, "")
    _check(settings.counter(), snapshot.waiting, "the waiting ")
    if len(snapshot.waiting.ids) and settings.admit_after == 1:
        raise ValueError(f"{settings.label} admits every id at once, got ids that wait")
    counts = {key: integer(getattr(snapshot, key), key, 0, 2**62) for key in Snapshot._fields[1:4]}
    table = {"settings": settings.to_json(), **counts}
    digest = _digest(client, table, *snapshot.stored, *snapshot.waiting)

    def chunks() -> Iterator[Chunk]:
        for waiting, records in ((False, snapshot.stored), (True, snapshot.waiting)):
            for block in _blocks(settings, len(records.ids)):
                yield Chunk(name, waiting, *(np.ascontiguousarray(a[block]) for a in records))

    with client.changing:
        last, repeats = client.restored.get(name, ("", 0))
        repeats = repeats + 1 if last == digest else 1
        load = installing.Load(digest, repeats=repeats, rank=rank or (0, 0))
        done = installing.install(client, {name: table}, chunks, load)
        client.restored[name] = digest, repeats
        client.changed_at.pop(name, None)
    if not done and (step := client.refresh(name)["tables"][name]["step"]) != snapshot.step:
        _logger.warning(
            "%s stays at step %d, since another rank has already loaded this state of step %d",
            *(settings.label, step, snapshot.step),
        )
    return done


def create(client: Client, settings: Settings, ids: Array, rows: Array) -> bool:
    """Makes a table of these rows, whole or not at all. False if one of that name exists."""
    name = settings.name
    if name in client.refresh(name)["tables"]:
        return False
    client.require_writable()
    _check_ids(settings, ids, "")
    if len(rows) != len(ids):
        raise ValueError(
            f"{settings.label} needs a row for each of {len(ids)} ids, got {len(rows)}"
        )
    for block in _blocks(settings, len(ids)):
        check_rows(settings, ids[block], np.ascontiguousarray(rows[block]), "rows")

    def chunks() -> Iterator[Chunk]:
        for block in _blocks(settings, len(ids)):
            own, values = np.ascontiguousarray(ids[block]), np.ascontiguousarray(rows[block])
            slots = fresh_slots(settings, len(own))
            yield Chunk(name, False, own, np.zeros_like(own), values, slots)

    table = {"settings": settings.to_json(), "step": 0}
    load = installing.Load(_digest(client, table, ids, rows), creates=True)
    return installing.install(client, {name: table}, chunks, load)


def _blocks(settings: Settings, count: int) -> Iterator[slice]:
    size = chunk_rows(settings)
    return (slice(start, start + size) for start in range(0, count, size))


def _check(settings: Settings, records: Records, kind: str) -> None:
    _check_ids(settings, records.ids, kind)
    for name, array, like in zip(Records._fields, records, empty_records(settings), strict=True):
        shape = len(records.ids), *like.shape[1:]
        if array.shape != shape or array.dtype != like.dtype:
            raise ValueError(
                f"{kind}{name} of {settings.label} must be {like.dtype} {list(shape)}, "
                f"got {array.dtype} {list(array.shape)}"
            )


def _check_ids(settings: Settings, ids: Array, kind: str) -> None:
    what = f"{kind}ids of {settings.label}"
    if ids.ndim != 1 or ids.dtype != np.int64:
        raise ValueError(f"{what} must be a vector of int64, got {ids.dtype} {list(ids.shape)}")
    if not (ids[1:] > ids[:-1]).all():
        ordered = np.sort(ids)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            raise ValueError(f"{what} must be distinct, got {repeated[0]} more than once")


def _digest(client: Client, table: dict[str, Any], *arrays: Array) -> str:
    """Empty for a store in process, which no other client can load into."""
    if isinstance(client.transport, LocalTransport):
        return ""
    head = json.dumps([table, [array.shape for array in arrays]], sort_keys=True)
    digest = hashlib.sha256(head.encode())
    for array in arrays:
        digest.update(raw_bytes(array))
    return digest.hexdigest()

"""Moving a whole store: from checkpoints, to named ones, and out to one safetensors file."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from param_store._base.arrays import raw_bytes
from param_store._base.settings import Settings, replacements
from param_store._connection import descriptions, installing
from param_store._connection.agreement import Agreement, records_loads
from param_store._connection.client import Client
from param_store._connection.session import TOO_OLD
from param_store._protocol import requests
from param_store._protocol.requests import Chunk
from param_store._shard import safetensors
from param_store._shard.manifest import MANIFEST
from param_store._shard.replay import Saved
from spec_core import files

Warn: TypeAlias = Callable[[str], None]
Source: TypeAlias = tuple[dict[str, Any], Iterator[Chunk]]  # a description, and its rows
_T = TypeVar("_T")

_LIMITS = {"max_idle_steps", "max_rows"}
_MAX_EFFECTS = 20  # named in one warning


def open_checkpoint(
    paths: Sequence[Path],
    warn: Warn,
    only: Collection[str] | None = None,
    *,
    name_bases: bool = False,
) -> Source:
    """One checkpoint, which may lie in a directory per shard. `only` limits the chunks.

    With `name_bases`, `warn` is also told which other checkpoints this one needs.
    """
    readers = [Saved(path) for path in paths]
    shards = [shard for reader in readers for shard in reader.shards]
    names = ", ".join(str(reader.path / MANIFEST) for reader in readers)
    found = sorted((shard["shard"], shard["num_shards"]) for shard in shards)
    if found != [(index, len(found)) for index in range(len(found))]:
        raise ValueError(
            f"the checkpoint is incomplete: {names} hold shards {[index for index, _ in found]} "
            f"of {found[0][1]}; give each shard's directory once"
        )
    if len({reader.save_id for reader in readers if not reader.is_latest}) > 1:
        raise ValueError(f"{names} come from different saves")
    for reader in readers:
        for omission in reader.omissions:
            warn(omission)
        if name_bases and reader.bases:
            warn(f"{reader.path} is a delta, and needs {', '.join(map(str, reader.bases))}")
    _reconcile(sorted(shards, key=lambda shard: shard["shard"]), only, warn)
    description = descriptions.merge(shards)
    names_read = {name for name in description["tables"] if only is None or name in only}
    return description, (chunk for reader in readers for chunk in reader.chunks(names_read))


def _reconcile(shards: list[dict[str, Any]], only: Collection[str] | None, warn: Warn) -> None:
    """Where a `configure` is in some shards' files alone, the first one's limits stand for all."""
    first: dict[str, Any] = {}
    remnants = descriptions.remnants(shards)
    for shard in shards:
        for name, table in shard["tables"].items():
            if name in remnants:
                continue
            chosen, own = first.setdefault(name, table["settings"]), table["settings"]
            differing = {key for key in chosen | own if chosen.get(key) != own.get(key)}
            if differing and (only is None or name in only):
                if not differing <= _LIMITS:
                    raise ValueError(
                        f"the shards hold different definitions of table {name!r}, in "
                        f"{sorted(differing)}; start shards on their directories, and repeat the "
                        "configure or the load that did not finish"
                    )
                limits = {key: chosen.get(key) for key in sorted(differing)}
                warn(f"shard {shard['shard']} has other limits for table {name!r}; taking {limits}")
            table["settings"] = chosen


def _in_phases(client: Client, work: Callable[[str], _T]) -> _T:
    """Gives `work` an id for its phases. If it fails, the shards drop what it began."""
    client.require_writable()
    name = secrets.token_hex(8)
    loads = client.loads
    try:
        return work(name)
    except BaseException as error:
        # Neither Ctrl-C nor the news of a silent shard should wait long for the tidying.
        brief = isinstance(error, ConnectionError) or not isinstance(error, Exception)
        with contextlib.suppress(Exception):
            client.call(client.to_all(requests.Abort(name)), watch=False, brief=brief)
            if client.loads != loads:
                client.refresh()
        raise


def _commit(client: Client, name: str, shards: list[descriptions.Description]) -> dict[str, Any]:
    kind = requests.CommitOnAll if records_loads(shards) else requests.Commit
    client.loads += 1
    client.change(client.to_all(kind(name)), watch=False, slow=True)
    return client.refresh()


def _announce(effects: Iterable[str], action: str, warn: Warn) -> None:
    if distinct := list(dict.fromkeys(effects)):
        rest = len(distinct) - _MAX_EFFECTS
        shown = distinct[:_MAX_EFFECTS] + [f"drops or redefines {rest} more"] * (rest > 0)
        warn(f"{action} replaces the whole store, so it {', and '.join(shown)}")


def load(client: Client, description: dict[str, Any], chunks: Iterable[Chunk], warn: Warn) -> None:
    """Warns before the swap of the tables that it drops or redefines, and after it of evictions."""
    tables = description["tables"]
    settings = {name: Settings.from_json(table["settings"]) for name, table in tables.items()}

    def work(name: str) -> dict[str, Any]:
        _stage(client, name, description, settings, chunks)
        # Shards may disagree, as after a swap that failed, and a load is the way out of that.
        for shard in (shards := client.describe(watch=False)):
            held = {k: Settings.from_json(t["settings"]) for k, t in shard["tables"].items()}
            effects.extend(replacements(held, settings))
        _announce(effects, "load", warn)
        return _commit(client, name, shards)

    effects: list[str] = []
    with client.changing:
        loaded = _in_phases(client, work)
    evicted = {
        name: count
        for name, table in loaded["tables"].items()
        if name in tables and (count := table["evicted_full"] - tables[name].get("evicted_full", 0))
    }
    if evicted:
        warn(f"load evicted rows, since each shard keeps only its share of max_rows: {evicted}")


def load_tables(client: Client, source: Callable[[], Source], names: list[str], warn: Warn) -> None:
    """Replaces or makes these tables, and leaves the rest. A retry opens the `source` again."""
    client.require_writable()
    saved, first_chunks = source()
    if missing := [name for name in names if name not in saved["tables"]]:
        raise KeyError(f"tables must be among {sorted(saved['tables'])}, got {missing}")
    tables = {name: saved["tables"][name] for name in names}
    unread = [first_chunks]

    def chunks() -> Iterator[Chunk]:
        description, found = (saved, unread.pop()) if unread else source()
        if description != saved:
            raise ValueError("the checkpoint was replaced while it was being loaded")
        return (chunk for chunk in found if chunk.table in tables)

    with client.changing:
        loaded = {name: Settings.from_json(table["settings"]) for name, table in tables.items()}
        effects = []
        for shard in client.describe():
            own = {k: t for k, t in shard["tables"].items() if k in tables}
            held = {name: Settings.from_json(table["settings"]) for name, table in own.items()}
            effects += replacements(held, loaded)
            for name, settings in held.items():
                is_other_kind = (settings.shape is None) != (loaded[name].shape is None)
                if is_other_kind or client.holders(settings) != client.holders(loaded[name]):
                    raise ValueError(
                        f"the store's {settings.label} is of another kind than the checkpoint's; "
                        "drop it first"
                    )
        if effects:
            warn(f"load {', and '.join(list(dict.fromkeys(effects))[:_MAX_EFFECTS])}")
        installing.install(client, tables, chunks, installing.Load())


def _stage(
    client: Client,
    name: str,
    description: dict[str, Any],
    settings: dict[str, Settings],
    chunks: Iterable[Chunk],
) -> None:
    stages = {}
    for shard in client.shards:
        own = {}
        for key, table in description["tables"].items():
            dense = settings[key].shape is not None
            if not dense or settings[key].home(len(client.shards)) == shard:
                own[key] = installing.share(table, is_first=dense or shard == 0)
        stages[shard] = requests.Stage(name, {"tables": own, "notes": description["notes"]})
    client.call(stages, watch=False)
    for chunk in chunks:
        place = chunk.table, chunk.waiting
        parts = client.split(settings[chunk.table], *chunk.arrays.values())
        own_rows = {
            shard: requests.StageRows(*place, ids, touched, rows, slots, name)
            for shard, (ids, touched, rows, slots) in parts
        }
        client.call(own_rows, watch=False)


def save_named(client: Client, name: str) -> None:
    def work(save_id: str) -> None:
        # This client's changes wait only until every shard has its instant.
        with client.changing:
            before = client.describe()
            if (instants := _freeze(client, save_id)) is None:
                client.call(client.to_all(requests.Prepare(save_id, name)), slow=True)
            agreement.check(instants or before, are_dumps=False)
        if instants is not None:
            client.call(client.to_all(requests.PrepareFrozen(save_id, name)), slow=True)
        with client.changing:
            client.deliver(client.to_all(requests.Publish(save_id)), slow=True)

    agreement = Agreement(client)
    agreement.reach(partial(_in_phases, client, work))


def _freeze(client: Client, save_id: str) -> list[descriptions.Description] | None:
    """None if some shard cannot, and so will write what it has when it is asked to."""
    try:
        replies = client.call(client.to_all(requests.Freeze(save_id)))
    except ValueError as error:
        if TOO_OLD not in str(error):
            raise
        return None
    return [replies[shard].header for shard in client.shards]


def restore_named(client: Client, name: str, warn: Warn) -> None:
    def work(load_id: str) -> None:
        stages = client.to_all(requests.StageCheckpoint(load_id, name))
        replies = client.call(stages, watch=False, slow=True).values()
        if len({reply.header["save_id"] for reply in replies}) > 1:
            raise ValueError(f"the shards' checkpoints named {name!r} come from different saves")
        effects = [effect for reply in replies for effect in reply.header.get("effects", ())]
        _announce(effects, "restore", warn)
        _commit(client, load_id, client.describe(watch=False))

    with client.changing:
        _in_phases(client, work)


def export(settings: Settings, chunks: Iterable[Chunk], path: Path) -> int:
    """Writes the tensors `ids` and `rows` of one table, atomically. Returns the row count."""
    with tempfile.TemporaryDirectory(dir=path.absolute().parent, prefix=".export-") as folder:
        ids, rows, whole = (Path(folder, name) for name in ("ids", "rows", "whole"))
        count = 0
        with open(ids, "wb") as ids_file, open(rows, "wb") as rows_file:
            for chunk in chunks:
                if chunk.table == settings.name and not chunk.waiting:
                    ids_file.write(raw_bytes(chunk.ids))
                    rows_file.write(raw_bytes(chunk.rows))
                    count += len(chunk.ids)
        specs: dict[str, Any] = {
            "ids": (settings.record["ids"], (count,)),
            "rows": (settings.storage, (count, settings.dim)),
        }
        with open(whole, "wb") as file:
            file.write(safetensors.header(specs))
            for part in (ids, rows):
                with open(part, "rb") as source:
                    shutil.copyfileobj(source, file)
            file.flush()
            files.sync(file.fileno())
        os.replace(whole, path)
    files.sync_directory(path.absolute().parent)
    return count

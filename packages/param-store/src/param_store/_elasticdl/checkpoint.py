"""Reads ElasticDL's `version-V/variables-I-of-N.ckpt` files as a dump, one file at a time."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from param_store._base.arrays import Array
from param_store._base.optimizers import RowOptimizer
from param_store._base.settings import Settings
from param_store._elasticdl import messages, rules
from param_store._elasticdl.rules import INITIALIZED, VERSION
from param_store._protocol.requests import Chunk
from param_store._shard.manifest import MANIFEST
from param_store._shard.table import ShardTable, chunk_rows, fresh_slots

_FILE = re.compile(r"variables-\d+-of-(\d+)\.ckpt")


def find(path: Path) -> Path | None:
    """The folder of files that `path` means: itself, or its highest version."""
    if (path / MANIFEST).exists():
        return None
    versions = [p for p in path.glob("version-*") if p.name.removeprefix("version-").isdecimal()]
    if versions:
        return max(versions, key=lambda p: int(p.name.removeprefix("version-")))
    return path if any(path.glob("variables-*.ckpt")) else None


def read(folder: Path, optimizer: RowOptimizer) -> tuple[dict[str, Any], Iterator[Chunk]]:
    counts = {int(match[1]) for p in folder.iterdir() if (match := _FILE.fullmatch(p.name))}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(f"{folder} must hold the files of one shard count, got {sorted(counts)}")
    count = counts.pop()
    files = [folder / f"variables-{index}-of-{count}.ckpt" for index in range(count)]
    tables: dict[str, dict[str, Any]] = {}
    versions = set()
    for file in files:
        version, blocks = _read_file(file, optimizer)
        versions.add(version)
        if len(versions) > 1:
            raise ValueError(f"{file} has version {version}, unlike the files before it")
        for settings, ids, _ in blocks:
            table = tables.setdefault(settings.name, ShardTable(settings).describe())
            table["rows"] += len(ids)

    def chunks() -> Iterator[Chunk]:
        for file in files:
            for settings, ids, rows in _read_file(file, optimizer)[1]:
                yield from _chunks(settings, ids, rows)

    return {"tables": tables, "notes": {VERSION: versions.pop(), INITIALIZED: True}}, chunks()


def _read_file(
    file: Path, optimizer: RowOptimizer
) -> tuple[int, list[tuple[Settings, Array, Array]]]:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing, so the checkpoint is incomplete")
    try:
        model, blocks = messages.parse("Model", file.read_bytes()), []
        infos = {info.name: info for info in model.embedding_table_infos}
        # ElasticDL writes both for every table, so this catches a file cut between two fields.
        if infos.keys() != set(model.embedding_tables):
            raise ValueError("its tables' descriptions and rows do not match")
        for name, info in infos.items():
            pb = model.embedding_tables[name]
            settings = rules.declared_settings(info, optimizer)
            block = messages.Tensor(name, np.empty((0, info.dim)), np.empty(0, np.int64))
            if pb.ids:
                rules.check_grad(block := messages.to_slices(pb, name), {}, infos)
            blocks.append((settings, block.indices, block.values))
        blocks += [rules.dense_block(k, pb, optimizer) for k, pb in model.dense_parameters.items()]
    except ValueError as error:
        raise ValueError(f"{file} is damaged or unsupported: {error}") from None
    return model.version, blocks


def _chunks(settings: Settings, ids: Array, rows: Array) -> Iterator[Chunk]:
    size = chunk_rows(settings)
    for start in range(0, len(ids), size):
        part = ids[start : start + size]
        slots = fresh_slots(settings, len(part))
        values = rows[start : start + size].astype(settings.storage)
        yield Chunk(settings.name, False, part, np.zeros_like(part), values, slots)

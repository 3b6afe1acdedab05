"""The `inspect` and `export` commands, on live shards or a checkpoint."""

import argparse
import contextlib
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from param_store._base.optimizers import real
from param_store._base.settings import Settings
from param_store._connection import grpc_transport, link, save_load
from param_store._connection.client import Client
from param_store._elasticdl import checkpoint as elasticdl_checkpoint
from param_store._protocol.requests import Chunk
from param_store._shard.handler import ELASTICDL_OPTIMIZER


def _is_live(sources: list[str]) -> bool:
    return all(re.fullmatch(r"[^/]+:\d+", name) and not Path(name).exists() for name in sources)


def _warn(text: str) -> None:
    print(f"param-store: {text}", file=sys.stderr)


@contextlib.contextmanager
def _opened(flags: argparse.Namespace) -> Iterator[tuple[dict[str, Any], Iterator[Chunk]]]:
    """A description, and chunks that are read only if they are asked for."""
    if not _is_live(flags.sources):
        paths = [Path(source) for source in flags.sources]
        if len(paths) == 1 and (folder := elasticdl_checkpoint.find(paths[0])):
            yield elasticdl_checkpoint.read(folder, ELASTICDL_OPTIMIZER)
        else:
            yield save_load.open_checkpoint(paths, _warn, name_bases=True)
        return
    tls = link.credentials(flags.tls_ca, flags.tls_cert, flags.tls_key)
    timeout_s = real(flags.timeout, "--timeout", low=1e-3, below=1e8)
    transport = grpc_transport.GrpcTransport(flags.sources, None, timeout_s, tls)
    with contextlib.closing(Client(transport, read_only=True)) as client:
        dumps = (itertools.islice(client.dump(shard), 1, None) for shard in client.shards)
        yield client.refresh(), (Chunk.read(m.header, m.arrays[::-1]) for d in dumps for m in d)


def inspect(flags: argparse.Namespace) -> None:
    with _opened(flags) as (description, chunks):
        if not _is_live(flags.sources):
            for _ in chunks:  # reading a part verifies it
                pass
    if flags.json:
        print(json.dumps(description["tables"]))
        return
    lines = [["name", "shape", "dtype", "optimizer", "step", "waiting", "evicted"]]
    for name, table in sorted(description["tables"].items()):
        settings = Settings.from_json(table["settings"])
        shape = f"{table['rows']} x {settings.dim}"
        if settings.shape is not None:
            shape = f"dense {list(settings.shape)}"
        counts = table["step"], table["waiting"], table["evicted_idle"] + table["evicted_full"]
        optimizer = type(settings.optimizer).__name__
        lines.append([name, shape, settings.dtype, optimizer, *map(str, counts)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def export(flags: argparse.Namespace) -> None:
    with _opened(flags) as (description, chunks):
        tables = description["tables"]
        if flags.table not in tables:
            raise KeyError(f"there is no table {flags.table!r}; the store has {sorted(tables)}")
        settings = Settings.from_json(tables[flags.table]["settings"])
        print(f"wrote {save_load.export(settings, chunks, flags.out)} rows to {flags.out}")

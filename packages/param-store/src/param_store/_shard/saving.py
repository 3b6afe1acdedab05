"""Bringing a shard's `latest` up to date while it goes on serving.

The save holds one instant. Changes that come meanwhile stay in the log, which loses only the
records before that instant, and only once the checkpoint is whole. So a kill at any point leaves a
checkpoint and a log that reaches back at least to it.
"""

import contextlib
import logging
import math
import secrets
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from param_store._base.interrupts import ensure
from param_store._shard import checkpoint
from param_store._shard.chain import Reader, require_whole
from param_store._shard.directory import LATEST
from param_store._shard.engine import Engine
from param_store._shard.instant import Instant
from param_store._shard.log import Tail
from spec_core import files

_MAX_DELTAS = 16  # in `latest`; it is also folded once they have half the full save's bytes
_CATCH_UPS = 16  # rounds of copying the log's tail before changes wait for the rest
_SHORT_TAIL_BYTES = 2**20

_logger = logging.getLogger("param_store")


class _Moment(NamedTuple):
    instant: Instant
    history: dict[str, object]
    number: int
    summary: str
    log_size: int
    arrivals: list[str]  # the folders in `incoming`


def save_latest(engine: Engine, *, full: bool = False) -> None:
    """Writes a delta where it can, unless `full`. The caller must not hold the engine."""

    def tidy_if_saved() -> bool:
        if is_saved := not engine.unsaved_changes and not (full and engine.has_deltas):
            engine.mark_saved()
        return is_saved

    def work() -> None:
        if engine.directory is None or (engine.log is not None and engine.log.failure is not None):
            engine.run(engine.save)  # an untrusted log takes no changes anyway
        elif not engine.run(tidy_if_saved):
            _save(engine, engine.directory, full)

    engine.saving.run(work)


def _save(engine: Engine, directory: Path, full: bool) -> None:
    began, path, save_id = time.monotonic(), directory / LATEST, secrets.token_hex(8)
    previous, engine.latest_id = engine.latest_id, None  # so that a failure leads to a full save
    base = None if full else _base(path, previous)

    def freeze() -> _Moment:
        # A full save is what takes deleted rows off the disk.
        since = None if base is None or engine.has_deleted else base.save_id
        instant = engine.freeze(save_id, since)
        engine.has_deleted = False
        engine.bases.forget(previous or "")
        history, size = engine.history, 0 if engine.log is None else engine.log.size
        arrivals = [] if engine.incoming is None else engine.incoming.folders()
        summary = engine.state.summary()
        return _Moment(instant, history.to_json(), history.number, summary, size, arrivals)

    moment = engine.run(freeze)
    writer = checkpoint.Writer(path, save_id, base if moment.instant.is_delta else None)
    engine.has_deltas |= moment.instant.is_delta
    write = partial(writer.write, [moment.instant.dump(engine.run)], history=moment.history)
    ensure(write, moment.instant.close)
    engine.latest_id, engine.has_deltas = save_id, moment.instant.is_delta
    engine.last_save_time = time.time()
    engine.run(partial(engine.record_save, moment.number))
    files.sync_directory(directory)
    _trim_log(engine, moment.log_size)
    if engine.incoming is not None:
        engine.incoming.remove(moment.arrivals)
        engine.run(engine.incoming.remove_if_empty)
    _logger.info(
        "saved %s to %s, up to change %d, in %.2f s%s",
        *(moment.summary, path, moment.number, time.monotonic() - began),
        ", as a delta" * moment.instant.is_delta,
    )


def _base(path: Path, save_id: str | None) -> Reader | None:
    """`latest`, if it is that save, has all its files, and is still quick to start from."""
    with contextlib.suppress(OSError, ValueError):
        if save_id is not None and (reader := Reader(path)).save_id == save_id:
            for link in reader.links:
                for file in link.files():
                    require_whole(file)
            *deltas, full = (sum(f.stat().st_size for f in link.files()) for link in reader.links)
            if len(deltas) < _MAX_DELTAS and 2 * sum(deltas) < full:
                return reader
    return None


def _trim_log(engine: Engine, start: int) -> None:
    """Drops the records before byte `start`."""
    if (log := engine.log) is None:
        return

    def trim_whole() -> bool:
        if is_whole := log.size == start:
            log.trim()  # which needs no room on the disk
        return is_whole

    def copy_tail() -> None:
        before = math.inf
        for _ in range(_CATCH_UPS):
            copied = tail.copy(engine.run(lambda: log.size))
            if not _SHORT_TAIL_BYTES <= copied < before:  # no further round would be shorter
                break
            before = copied
        engine.run(partial(log.continue_in, tail))

    if not engine.run(trim_whole):
        tail = Tail(log.path, start)
        ensure(copy_tail, tail.close)

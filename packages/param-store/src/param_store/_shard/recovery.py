"""Reading back what a shard wrote, and finding what is missing from it."""

import logging
from collections.abc import Iterator
from typing import Any

from param_store._protocol.requests import Action, Change, Request, Stamp
from param_store._shard.chain import Reader
from param_store._shard.history import History
from param_store._shard.log import Scan
from param_store._shard.state import State

_logger = logging.getLogger("param_store")


def read_state(reader: Reader, shard: int, num_shards: int) -> State:
    """The state in a checkpoint that this very shard wrote."""
    saved = reader.shards[0]
    if len(reader.shards) != 1 or (saved["shard"], saved["num_shards"]) != (shard, num_shards):
        raise ValueError(
            f"{reader.path} belongs to shard {saved['shard']} of {saved['num_shards']}, not "
            f"{shard} of {num_shards}; store.load() moves data to another shard count"
        )
    state = State.described(saved, shard, num_shards)
    for chunk in reader.chunks():
        state.put(chunk)
    return state


def unsaved_changes(
    scan: Scan, history: History
) -> Iterator[tuple[list[Action], int, str, Stamp | None]]:
    """Each later change's actions, number, run and stamp. The caller applies it to `history`."""
    saved = history.number
    for record in scan:
        number = record.header["number"]
        if number > history.number + 1:
            raise ValueError(
                f"{scan.path} goes on from change {number - 1}, but the checkpoint beside it "
                f"ends at change {history.number}"
            )
        # A kill can come between a save and its trim. A number can also come twice: release
        # 0.1 used it again after a change that ran out of memory.
        if number > saved:
            request: Any = Request.from_message(record, Change)
            yield request.operation.actions, number, record.header["run"], request.stamp
    if history.number > saved:
        _logger.info("replayed changes %d to %d of %s", saved + 1, history.number, scan.path)


def audit(scan: Scan, held: int, tallied: int | None) -> tuple[int, str | None]:
    """The last change that may have been acknowledged, and the loss if that is past `held`."""
    exists = scan.path.exists()
    dropped = scan.path.stat().st_size - scan.size if exists else 0
    cause = f"{scan.path} {'ends early' if exists else 'is missing'}"
    if dropped:
        fault = "damaged" if scan.damaged else "cut short"
        cause = f"{scan.path} is {fault}, so {dropped} bytes from byte {scan.size} were dropped"
    if tallied is not None and tallied > held:
        return tallied, f"has lost the acknowledged changes {held + 1} to {tallied}: {cause}"
    if dropped and (scan.damaged or tallied is None):
        return held + 1, f"may have lost acknowledged changes after number {held}: {cause}"
    if dropped:
        _logger.warning("%s; that change was never acknowledged", cause)
    return held, None

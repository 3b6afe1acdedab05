"""Reading a checkpoint from outside. A shard's `latest` comes with the changes in its log.

Nothing in the directory is changed. A log is replayed in this process's memory: once for the
description and once more for the rows, so that only one shard's state is held at a time.
"""

import itertools
import json
from collections.abc import Container, Iterator
from pathlib import Path

from param_store._base.interrupts import Steps
from param_store._protocol.requests import Chunk
from param_store._shard import management, recovery, tally
from param_store._shard.chain import Reader
from param_store._shard.directory import INCOMING, LATEST, LOG, STARTED, TALLY, UNSAVED
from param_store._shard.history import History
from param_store._shard.incoming import Incoming
from param_store._shard.log import Scan
from param_store._shard.manifest import MANIFEST
from param_store._shard.state import State


class Saved:
    """`path` is a checkpoint, or a shard's directory."""

    def __init__(self, path: Path) -> None:
        if not (path / MANIFEST).exists() and (path / STARTED).exists():
            path /= LATEST
        self._reader = reader = Reader(path)
        self.path, self.save_id, self.shards = path, reader.save_id, reader.shards
        # A shard writes `latest`, the only kind with a history, whenever it likes.
        self.is_latest = "history" in reader.shards[0]
        folders = (link.file.parent for link in reader.links[1:])
        self.bases = [folder for folder in folders if folder != path.resolve()]  # newest first
        self.omissions: list[str] = []  # what its shard acknowledged, and this lacks
        self._replayed_to: int | None = None
        if self.is_latest:
            self._folder = path.resolve().parent
            self._read_log()

    def _read_log(self) -> None:
        folder, number = self._folder, self.shards[0]["history"]["number"]
        tallied, scan = tally.read(folder / TALLY), Scan(folder / LOG)
        has_log = self.path.resolve().name == LATEST and scan.path.is_file()
        if has_log and any(record.header["number"] > number for record in scan):
            state, number = self._replay(scan := Scan(folder / LOG))
            as_in_a_manifest = json.loads(json.dumps(state.describe()))  # with lists for tuples
            self.shards, self._replayed_to = [as_in_a_manifest], number
        if has_log and (scan.damaged or (tallied or 0) > number):
            if loss := recovery.audit(scan, number, tallied)[1]:
                self.omissions.append(f"the shard of {folder} {loss}")
        elif (folder / UNSAVED).exists() or (tallied or 0) > number:
            self.omissions.append(
                f"{self.path} ends at change {number}, and lacks later ones that its shard "
                "never saved"
            )

    def _replay(self, scan: Scan, until: int | None = None) -> tuple[State, int]:
        saved = self._reader.shards[0]
        place = saved["shard"], saved["num_shards"]
        state = recovery.read_state(self._reader, *place)
        history = History.from_json(saved["history"])
        arrivals = Incoming(self._folder / INCOMING, *place).read
        for actions, number, run, stamp in recovery.unsaved_changes(scan, history):
            if until is not None and number > until:
                break
            Steps(management.plan(state, history.lineage, actions, number, arrivals))()
            history.record(number, run, stamp)
        return state, history.number

    def chunks(self, tables: Container[str]) -> Iterator[Chunk]:
        if self._replayed_to is None:
            yield from self._reader.chunks(tables)
            return
        state, number = self._replay(Scan(self._folder / LOG), self._replayed_to)
        if number != self._replayed_to:
            raise ValueError(f"{self._folder} changed while it was being read; stop its shard")
        for message in itertools.islice(state.dump(), 1, None):
            if message.header["table"] in tables:
                yield Chunk.read(message.header, message.arrays[::-1])

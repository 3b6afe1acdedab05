"""The shard engine: a `Core`, and the directory that its state and history survive in."""

import contextlib
import logging
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from param_store._base.interrupts import Mutex, Steps
from param_store._protocol.requests import (
    Action,
    Commit,
    CommitOnAll,
    Stamp,
)
from param_store._shard import checkpoint, recovery, tally
from param_store._shard.chain import Reader
from param_store._shard.core import Core, flag_unsaved
from param_store._shard.directory import DAMAGED_LOG, INCOMING, LATEST, LOG, STARTED, TALLY, UNSAVED
from param_store._shard.history import History
from param_store._shard.incoming import Incoming
from param_store._shard.instant import Bases, Instant
from param_store._shard.lock import locked
from param_store._shard.log import Log, Scan
from param_store._shard.manifest import MANIFEST
from param_store._shard.state import State
from param_store._shard.table import ShardTable
from spec_core import files

_MIN_LOG_LIMIT_BYTES = 2**30

_logger = logging.getLogger("param_store")


class Engine(Core):
    def __init__(self, shard: int = 0, num_shards: int = 1) -> None:
        super().__init__(shard, num_shards)
        self.lost: str | None = None  # what this run started without, until a rollback
        self.last_save_time: float | None = None  # when `latest` was written, by `time.time()`
        self.saving = Mutex()  # held while `latest` is written; waited for only without `lock`
        self.bases = Bases()
        self.latest_id: str | None = None  # of `latest`, if a delta may follow it
        self.has_deltas = False  # whether `latest` may be a chain
        self._saved_number = self._recovered_number = 0
        self._save_failed = False
        self._resources = contextlib.ExitStack()

    @property
    def unsaved_changes(self) -> int:
        """How many changes `latest` lacks. Needs no lock."""
        return max(0, self.history.number - self._saved_number)

    def freeze(
        self, save_id: str | None = None, base: str | None = None, only: str | None = None
    ) -> Instant:
        """Later saves can name `save_id` as their `base`. An unknown base gives all the rows."""
        epochs = None
        if save_id is not None:
            self.bases.add(save_id, self.state.tables)
            epochs = self.bases.since(base)
        description = self.state.describe(only)
        return Instant(description, self.state.tables, listing=only is not None, epochs=epochs)

    def change(
        self,
        actions: list[Action],
        stamp: Stamp | None = None,
        arrivals: Mapping[str, ShardTable] = {},
    ) -> None:
        if self.log is not None and self.log.failure is not None and not self._save_failed:
            self.save()
        super().change(actions, stamp, arrivals)

    def replace(self, state: State, commit: Commit, stamp: Stamp | None) -> None:
        """Rolls the shard over to `state`, on disk first. History goes on, so retries stay safe."""
        self.saving.run(partial(self._replace, state, commit, stamp), 0)

    def _replace(self, state: State, commit: Commit, stamp: Stamp | None) -> None:
        self.bases.forget_all()
        for table in state.tables.values():
            Steps(table.plan_cap())()
        history = History.from_json(self.history.to_json())
        history.record(history.number + 1, self._run, stamp)
        history.lineage.origins.clear()
        if state.num_shards > 1:
            is_on_all = isinstance(commit, CommitOnAll)
            history.lineage.record_load(commit.id, state.tables, is_on_all=is_on_all)
            history.lineage.revision = history.number
        writer = None if self.directory is None else checkpoint.Writer(self.directory / LATEST)
        try:
            if writer is not None:
                writer.write([state.dump()], history=history.to_json())
                self.last_save_time, self.has_deltas = time.time(), False
            self.state, self.history, self.lost = state, history, None
            self.mark_saved()
        except BaseException:
            if writer is not None and writer.committed:  # a restart would find the new state
                self.state, self.history, self.lost = state, history, None
                if self.log is not None:
                    self.log.failure = OSError("the save that began it did not finish")
            raise
        _logger.info("replaced its state with a checkpoint of %s", state.summary())

    def open(self, directory: Path, *, durable: bool, sync_each: bool = False) -> None:
        """Takes over `directory`, and restores what it holds."""
        files.make_directory(directory)
        self._resources.enter_context(locked(directory, "is in use by another shard"))
        latest, log_path = directory / LATEST, directory / LOG
        signs = directory / STARTED, log_path, directory / TALLY, latest / MANIFEST
        if any(sign.exists() for sign in signs):
            self._restore(latest)
        self.directory = directory
        self.incoming = Incoming(directory / INCOMING, self.state.shard, self.state.num_shards)
        if not (directory / STARTED).exists():
            self._write_latest(directory)
            files.write_synced(directory / STARTED)
            files.sync_directory(directory)
        log_path.with_suffix(".new").unlink(missing_ok=True)
        scan = Scan(log_path)
        if log_path.exists():
            for change in recovery.unsaved_changes(scan, self.history):
                self._plan(*change, self.incoming.read)()
        self._recovered_number = self.history.number
        tallied = tally.read(directory / TALLY)
        acknowledged, loss = recovery.audit(scan, self.history.number, tallied)
        if loss is not None:
            self.lost = f"shard {self.state.shard} {loss}. Its table steps are {self._steps()}"
        if scan.damaged and log_path.stat().st_size > scan.size:
            scan.keep_copy(copy := directory / f"{DAMAGED_LOG}-{self._run}")
            self.lost = f"{self.lost}. The log as it was found is kept in {copy}"
        if self.lost is not None:
            _logger.warning("%s", self.lost)
        if durable:
            # The tally goes first, since it must remember a loss whose traces the log cuts off.
            self._tally = tally.Tally(directory / TALLY, acknowledged)
            self._resources.callback(self._tally.close)
            self.log = Log(log_path, scan.size, sync_each=sync_each)
            self._resources.callback(self.log.close)
        else:
            self.save()
            if acknowledged > self.history.number:
                flag_unsaved(directory)
            (directory / TALLY).unlink(missing_ok=True)
            log_path.unlink(missing_ok=True)

    def _restore(self, latest: Path) -> None:
        reader = Reader(latest)
        self.state = self.read_state(reader)
        self.history = History.from_json(reader.shards[0]["history"])
        self._saved_number = number = self.history.number
        self.has_deltas = len(reader.links) > 1
        self.last_save_time = (latest / MANIFEST).stat().st_mtime
        _logger.info("recovered %s from %s, up to change %d", self.state.summary(), latest, number)
        if (latest.parent / UNSAVED).exists():
            self.lost = (
                f"shard {self.state.shard} stopped without saving, and lost the changes made "
                f"after its last save, whose table steps were {self._steps()}"
            )

    def _steps(self) -> dict[str, int]:
        return {name: table.step for name, table in self.state.tables.items()}

    def read_state(self, reader: Reader) -> State:
        return recovery.read_state(reader, self.state.shard, self.state.num_shards)

    def save(self) -> None:
        """Makes `latest` full and up to date, and empties the log, with no change in between.

        Raises BusyError while another thread writes `latest`.
        """
        self.saving.run(self._save, 0)

    def _save(self) -> None:
        self._save_failed = True
        is_behind = self._saved_number != self.history.number
        if self.directory is not None and (is_behind or self.has_deltas):
            began = time.monotonic()
            self._write_latest(self.directory)
            _logger.info(
                "saved %s to %s, up to change %d, in %.2f s",
                self.state.summary(),
                self.directory / LATEST,
                self.history.number,
                time.monotonic() - began,
            )
        self.mark_saved()
        self._save_failed = False

    def _write_latest(self, directory: Path) -> None:
        writer = checkpoint.Writer(directory / LATEST)
        writer.write([self.state.dump()], history=self.history.to_json())
        self.last_save_time, self.has_deltas = time.time(), False

    def record_save(self, number: int) -> None:
        """`latest` now ends at that change. The caller syncs the directory."""
        # A run that changed nothing leaves the signs of a loss for the next: it may have met no
        # client.
        is_all_kept = self.log is not None or number == self.history.number
        if self.directory is not None and self._saved_number != number and is_all_kept:
            self._flagged = False
            (self.directory / UNSAVED).unlink(missing_ok=True)
        self._saved_number = number

    def mark_saved(self) -> None:
        """`latest` has every change."""
        is_news = self._saved_number != self.history.number
        self.record_save(self.history.number)
        if self.directory is not None and is_news:
            files.sync_directory(self.directory)
            if self._tally is not None and self.history.number != self._recovered_number:
                self._tally.write(self.history.number)
                self._tally.sync()
        if self.log is not None:
            self.log.trim()
        if self.incoming is not None:
            self.incoming.clear()

    def sync(self) -> None:
        """Takes the log to the disk. Needs no lock."""
        if self.log is not None and self.log.failure is None and self._tally is not None:
            self.log.sync()
            self._tally.sync()

    def needs_save(self) -> bool:
        """Whether the log is untrusted, or has outgrown its checkpoint. Needs no lock."""
        if self.log is None or self.log.failure is not None:
            return self.log is not None
        size = self.log.size + (0 if self.incoming is None else self.incoming.size)
        if size < _MIN_LOG_LIMIT_BYTES:
            return False
        return size > 4 * sum(table.nbytes for table in list(self.state.tables.values()))

    def close(self) -> None:
        self._resources.close()

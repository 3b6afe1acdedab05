"""A shard's state and history: who may use them, and the order of their changes.

A change is checked and given its memory, then logged, then applied. An exception before it is
applied leaves no trace of it. After one later, its steps go on from where they stopped, at once or
else before the state is next used. Callers wrap every use in `run` or `run_beside`.
"""

import contextlib
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from param_store._base.arrays import Array
from param_store._base.errors import BusyError
from param_store._base.interrupts import Mutex, Step, Steps
from param_store._protocol.requests import (
    Action,
    Change,
    Request,
    Stamp,
    Wanted,
)
from param_store._protocol.table_requests import Delete, Remove, TableAction
from param_store._shard import management, tally
from param_store._shard.directory import UNSAVED
from param_store._shard.history import History
from param_store._shard.incoming import Incoming
from param_store._shard.lanes import Lanes, complete
from param_store._shard.log import Log
from param_store._shard.state import State
from param_store._shard.table import ShardTable
from spec_core import files

_T = TypeVar("_T")


class Core:
    """`Engine` opens the directory and the files, if there are any."""

    def __init__(self, shard: int, num_shards: int) -> None:
        self.state = State(shard, num_shards)
        self.history = History()
        self.directory: Path | None = None
        self.log: Log | None = None
        self.incoming: Incoming | None = None
        self.has_deleted = False  # whether the last save may hold rows that a client has removed
        self.lock = Mutex()
        self._lanes = Lanes(self.lock)
        self._numbering = Mutex()  # orders the changes that are made in lanes
        self._tally: tally.Tally | None = None
        self._unfinished: Steps | None = None  # the change that is being applied
        self._flagged = False  # whether this run has changes that `unsaved` stands for
        self._run = secrets.token_hex(8)

    def run(self, work: Callable[[], _T], patience_s: float = -1) -> _T:
        """Calls `work` with the engine to itself. Raises BusyError after `patience_s`."""
        try:
            self.enter(patience_s)
            result = work()
            self.lock.release()
        except BaseException:
            self.lock.release()
            raise
        return result

    def enter(self, patience_s: float) -> None:
        """The first half of `run`. Release the lock afterwards, even if this fails."""
        self.lock.acquire(patience_s)
        self._lanes.wait(patience_s)
        if self._unfinished is not None:
            self._finish()
        if self._lanes.unfinished:
            self._lanes.finish(list(self._lanes.unfinished))

    def run_beside(self, names: Collection[str], work: Callable[[], _T], patience_s: float) -> _T:
        """As `run`, with only these tables to itself. `work` may read them, and `promise`."""

        def settled() -> _T:
            if self._unfinished is not None:
                self._numbering.run(self._finish, patience_s)
                self._lanes.finish(names)
            return work()

        return self._lanes.run(names, settled, patience_s)

    def await_lanes(self, patience_s: float) -> None:
        """Waits for the work that has begun on each table, and holds up no other meanwhile."""
        for name in self._lanes.in_use():
            self.run_beside([name], bool, patience_s)

    def keep_promises(self, names: Iterable[str]) -> None:
        """Applies what was promised. Where that cannot be done at once, the next user does it."""
        for name in names:
            if name in self._lanes.unfinished:
                with contextlib.suppress(BusyError, MemoryError):
                    self.run_beside([name], bool, 0)

    def pull(self, pulls: list[Wanted]) -> list[Array]:
        results, creations = self.state.read(pulls)
        if creations:
            self.change(creations)
        return results

    def change(
        self,
        actions: list[Action],
        stamp: Stamp | None = None,
        arrivals: Mapping[str, ShardTable] = {},
    ) -> None:
        """`arrivals` has the table for the folder of each `Adopt`."""
        steps = self._plan(actions, self.history.number + 1, self._run, stamp, arrivals.get)
        self._commit(actions, stamp, steps, arrivals)

    def promise(self, actions: list[Any], stamp: Stamp | None, patience_s: float) -> None:
        """As `change`, for actions on rows, but leaves the rows to the tables' next users."""
        if self.history.has_applied(stamp):
            return
        by_table: dict[str, list[Action]] = {}
        for action in actions:
            by_table.setdefault(action.table, []).append(action)
        planned = {name: Steps(self.state.plan(own)) for name, own in by_table.items()}

        def commit() -> None:
            self._finish()
            if not self.history.has_applied(stamp):  # which only this lock makes certain
                recording = self._recording(self.history.number + 1, self._run, stamp)
                leave = partial(self._lanes.unfinished.update, planned)
                self._commit(actions, stamp, Steps([leave, *recording]), {})

        self._numbering.run(commit, patience_s)

    def _commit(
        self,
        actions: list[Action],
        stamp: Stamp | None,
        steps: Steps,
        arrivals: Mapping[str, ShardTable],
    ) -> None:
        """Logs the next change, and runs its steps."""
        log, number = self.log, self.history.number + 1
        size = 0 if log is None else log.size
        try:
            if log is not None:
                if arrivals and self.incoming is not None:
                    for folder, table in arrivals.items():
                        self.incoming.write(folder, table)
                record = Request(Change(actions), stamp).to_message()
                del record.header["op"]
                record.header |= {"run": self._run, "number": number}
                log.append(record)
            elif self.directory is not None and not self._flagged:
                with contextlib.suppress(OSError):  # a full disk must not stop a shard with no log
                    flag_unsaved(self.directory)
                    self._flagged = True
            self._unfinished = steps
            steps()
        except BaseException as error:
            if self._unfinished is None:
                if log is not None:
                    with contextlib.suppress(OSError):
                        log.cut(size)
                raise
            self._finish()  # now, while the caller's arrays are as they were
            if not isinstance(error, MemoryError):
                raise
        self._unfinished = None

    def _plan(
        self,
        actions: list[Action],
        number: int,
        run: str,
        stamp: Stamp | None,
        arrivals: management.Arrivals,
    ) -> Steps:
        if actions and isinstance(actions[0], TableAction):
            self.has_deleted |= any(isinstance(action, Delete | Remove) for action in actions)
        steps = management.plan(self.state, self.history.lineage, actions, number, arrivals)
        return Steps(steps + self._recording(number, run, stamp))

    def _recording(self, number: int, run: str, stamp: Stamp | None) -> list[Step]:
        steps: list[Step] = [partial(self.history.record, number, run, stamp)]
        if self._tally is not None:
            steps.append(partial(self._tally.write, number))
        return steps

    def _finish(self) -> None:
        if self._unfinished is not None:
            complete(self._unfinished)
            self._unfinished = None


def flag_unsaved(directory: Path) -> None:
    files.write_synced(directory / UNSAVED)
    files.sync_directory(directory)

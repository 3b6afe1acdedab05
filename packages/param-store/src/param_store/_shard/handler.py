"""Answers requests from an engine, in process or behind gRPC."""

import contextlib
import logging
import time
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from param_store._base.errors import DataLossError
from param_store._base.optimizers import SGD, RowOptimizer
from param_store._base.settings import replacements
from param_store._protocol import requests, table_requests
from param_store._protocol.message import Message
from param_store._shard.chain import Reader
from param_store._shard.engine import Engine
from param_store._shard.instant import Instant
from param_store._shard.named import NamedCheckpoints, checkpoint_path
from param_store._shard.readers import Readers
from param_store._shard.staging import Staging
from param_store._shard.state import State

ELASTICDL_OPTIMIZER = SGD(lr=0.1)
ABANDONED_AFTER_S = 1800.0  # longer than a client waits for its slowest shard between two phases
_AMONG_SAVES = requests.Commit, requests.Prepare, requests.Publish, requests.Abort

_logger = logging.getLogger("param_store")


def _row_tables(op: requests.Operation) -> set[str] | None:
    """The tables of a request that only reads them, or writes their rows."""
    if isinstance(op, requests.Pull):
        return {wanted.name for wanted in op.tables}
    if type(op) is requests.Change and op.unless is None:
        writes = [a.table for a in op.actions if isinstance(a, requests.Push | requests.Assign)]
        return set(writes) if len(writes) == len(op.actions) else None
    if isinstance(op, table_requests.Ids | table_requests.Contains):
        return {op.table}
    if isinstance(op, requests.Describe) and op.only is not None:
        return {op.only}
    return None


class Handler:
    def __init__(
        self,
        engine: Engine,
        patience_s: float = -1,
        elasticdl_optimizer: RowOptimizer = ELASTICDL_OPTIMIZER,
    ) -> None:
        self._engine, self._patience_s = engine, patience_s
        self._elasticdl_json = elasticdl_optimizer._to_json()
        self._staged: tuple[str, State] | None = None
        self._staging = Staging(engine)
        self._named = NamedCheckpoints(engine, patience_s)
        self._readers = Readers()
        self._last_phase = 0.0  # when a load last made progress

    def handle(self, request: requests.Request) -> Message:
        engine, op = self._engine, request.operation
        if not isinstance(op, _AMONG_SAVES):
            return engine.run(partial(self._answer, request), self._patience_s)
        answer = partial(engine.run, partial(self._answer, request), self._patience_s)
        if isinstance(op, requests.Commit):
            return engine.saving.run(answer, self._patience_s)
        reply = answer()  # which checks the request; the files are written without the engine
        if isinstance(op, requests.Prepare):
            is_frozen = isinstance(op, requests.PrepareFrozen)
            self._named.prepare(op.id, checkpoint_path(engine, op.name), is_frozen=is_frozen)
        elif isinstance(op, requests.Publish):
            self._named.publish(op.id)
        else:
            self._named.abort(op.id)
        return reply

    def handle_beside(self, request: requests.Request) -> tuple[Message, Callable[[], None]]:
        """As `handle`, beside the requests on other tables, and perhaps before the rows change.

        The function changes them. If it is late, the table's next request does.
        """
        engine, names = self._engine, _row_tables(request.operation)
        if names and names <= engine.state.tables.keys():
            answer = partial(self._answer_beside, request)
            if (reply := engine.run_beside(names, answer, self._patience_s)) is not None:
                return reply, partial(engine.keep_promises, names)
        if isinstance(request.operation, requests.Describe):  # a monitor must not stall the rest
            engine.await_lanes(self._patience_s)
        return self.handle(request), lambda: None

    def _answer_beside(self, request: requests.Request) -> Message | None:
        """None if it needs the whole engine after all."""
        engine, op, reply = self._engine, request.operation, Message()
        if engine.log is not None and engine.log.failure is not None:
            return None
        self._check(request)
        if isinstance(op, requests.Pull):
            reply.arrays, creations = engine.state.read(op.tables, self._readers)
            if creations:
                engine.promise(creations, None, self._patience_s)
        elif not isinstance(op, requests.Change):
            reply = self._perform(op, None) or reply
        elif self._staging.places:
            return None
        else:
            engine.promise(op.actions, request.stamp, self._patience_s)
        return self._marked(reply)

    def _answer(self, request: requests.Request) -> Message:
        self._check(request)
        return self._marked(self._perform(request.operation, request.stamp) or Message())

    def _marked(self, reply: Message) -> Message:
        reply.header["mark"] = self._engine.history.mark
        if revision := self._engine.history.lineage.revision:
            reply.header["revision"] = revision
        return reply

    def dump(self, request: requests.Request) -> Generator[Message, None, None]:
        """The shard as it is when the first message is asked for. Changes go on meanwhile."""
        op = cast(requests.Dump, request.operation)

        def freeze() -> Instant:
            self._check(request)
            instant = self._engine.freeze(op.save, op.base, op.only)
            if op.save is not None or op.only is not None:  # release 0.1 would store the field
                instant.description |= self._provenance(op.only)
            return instant

        with contextlib.closing(self._engine.run(freeze, self._patience_s)) as instant:
            yield from instant.dump(self._engine.run)

    def _check(self, request: requests.Request) -> None:
        state, history = self._engine.state, self._engine.history
        if request.shard is not None and request.shard != [state.shard, state.num_shards]:
            shard, count = request.shard
            raise ValueError(
                f"this is shard {state.shard} of {state.num_shards}, but it is listed as shard "
                f"{shard} of {count}; list all shards, in order"
            )
        match request.seen:
            case None:
                pass
            case [str(run), int(number)]:
                if not history.holds(run, number):
                    held = history.runs.get(run)
                    kept = "an older or empty state" if held is None else f"changes 1 to {held}"
                    raise DataLossError(
                        f"shard {state.shard} restarted with {kept}, and has lost the changes "
                        f"from there to number {number}, which this client saw. Roll back with "
                        "store.load() or store.restore(), or connect again to accept the loss; "
                        "--durable prevents it. Table steps now: "
                        f"{ {name: table.step for name, table in state.tables.items()} }"
                    )
            case other:
                raise ValueError(f"field 'seen' must be a run and a number, got {other!r:.100}")

    def _perform(self, op: requests.Operation, stamp: requests.Stamp | None) -> Message | None:
        engine, state = self._engine, self._engine.state
        match op:
            case requests.Pull():
                return Message({}, engine.pull(op.tables))
            case requests.Change():
                if not engine.history.has_applied(stamp) and op.unless not in state.tables:
                    if self._staging.places:
                        self._staging.admit(op.actions)
                    engine.change(op.actions, stamp)
            case requests.Describe():
                return Message(self._describe(op.only))
            case table_requests.Ids():
                return Message({}, [state.table(op.table).ids()])
            case table_requests.Contains():
                table = state.table(op.table)
                state.check_ids(table.settings, op.ids, moves_rows=False)
                return Message({}, [table.contains(op.ids).astype(np.int64)])
            case table_requests.Claim():
                return Message(self._staging.claim(op))
            case table_requests.StageTable():
                return Message(self._staging.stage(op))
            case table_requests.TableRows():
                return Message(self._staging.put(op))
            case table_requests.Install():
                self._staging.install(op)
            case _:
                reply = self._perform_phase(op, stamp)
                self._last_phase = time.monotonic()
                return reply
        return None

    def _describe(self, only: str | None) -> dict[str, Any]:
        description = self._engine.state.describe(only)
        description |= {"elasticdl_optimizer": self._elasticdl_json, "lost": self._engine.lost}
        lineage = self._engine.history.lineage.describe(description["tables"])
        optional = {"lineage": lineage, "staged": list(self._staging.places)}
        description |= self._provenance(only)
        return description | {key: value for key, value in optional.items() if value}

    def _provenance(self, only: str | None = None) -> dict[str, Any]:
        """The field by which a client tells whether several shards' instants belong together."""
        if (state := self._engine.state).num_shards == 1:
            return {}
        own = self._engine.history.lineage.provenance(state.tables if only is None else [only])
        return {"provenance": own | {"loading": self._staged and self._staged[0]}}

    def _perform_phase(
        self, op: requests.Operation, stamp: requests.Stamp | None
    ) -> Message | None:
        """One phase of a load or of a named checkpoint."""
        engine, state = self._engine, self._engine.state
        match op:
            case requests.Stage():
                self._staged = op.id, State.described(op.state, state.shard, state.num_shards)
            case requests.StageRows():
                self._staged_state(op.id).put(op)
            case requests.StageCheckpoint():
                return self._stage_checkpoint(op.id, checkpoint_path(engine, op.name))
            case requests.Commit():
                if not engine.history.has_applied(stamp):
                    engine.replace(self._staged_state(op.id), op, stamp)
                    self._staged = None
                    self._staging.places.clear()
            case requests.Freeze():
                return Message(self._named.freeze(op.id, self._provenance()))
            case requests.Prepare() | requests.Publish():
                pass
            case requests.Abort():
                self._staging.abort(op.id)
                if self._staged is not None and self._staged[0] == op.id:
                    self._staged = None
            case _:
                raise NotImplementedError(type(op))
        return None

    def _stage_checkpoint(self, load_id: str, path: Path) -> Message:
        reader = Reader(path)
        self._staged = None  # so that three states are never in memory at once
        self._staged = load_id, self._engine.read_state(reader)
        held, loaded = (
            {name: table.settings for name, table in state.tables.items()}
            for state in (self._engine.state, self._staged[1])
        )
        effects = replacements(held, loaded)
        return Message({"save_id": reader.save_id} | ({"effects": effects} if effects else {}))

    def _staged_state(self, load_id: str) -> State:
        if self._staged is None or self._staged[0] != load_id:
            raise ValueError("the shard restarted, or another load began, during this load")
        return self._staged[1]

    def drop_abandoned(self) -> None:
        """Frees the load or the checkpoint of a client that died between two phases."""

        def is_abandoned() -> bool:
            is_late = time.monotonic() - self._last_phase > ABANDONED_AFTER_S
            return self._staged is not None and is_late

        def drop() -> bool:
            if is_dropped := is_abandoned():
                self._staged = None
            return is_dropped

        def drop_tables() -> None:
            for token in self._staging.idle_for(ABANDONED_AFTER_S):
                self._staging.abort(token)
                _logger.warning("dropped the load of a table that its client did not finish")

        dropped_load = is_abandoned() and self._engine.run(drop)
        if self._named.drop_abandoned(ABANDONED_AFTER_S) or dropped_load:
            _logger.warning("dropped a load or checkpoint that its client did not finish")
        if self._staging.idle_for(ABANDONED_AFTER_S):
            self._engine.run(drop_tables)

    def close(self) -> None:
        """Ends the readers, and the named checkpoint that is being written, if any."""
        self._readers.close()
        self._named.close()

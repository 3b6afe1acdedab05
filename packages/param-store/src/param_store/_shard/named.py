"""Named checkpoints on one shard. They are written while the engine goes on serving."""

import contextlib
import logging
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from param_store._base.errors import BusyError
from param_store._base.interrupts import Mutex
from param_store._shard import checkpoint
from param_store._shard.engine import Engine
from param_store._shard.instant import Instant
from param_store._shard.saving import save_latest

FROZEN_FOR_S = 60.0  # a live client asks for the writing as soon as every shard has its instant
_OVERTAKEN = "the shard restarted, or another checkpoint began, during this one"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.=-]{0,127}")

_logger = logging.getLogger("param_store")


def checkpoint_path(engine: Engine, name: str) -> Path:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            "name must be up to 128 letters, digits and '_.=-', and start with a letter, "
            f"a digit or '_', got {name!r:.200}"
        )
    if engine.directory is None:
        raise ValueError(
            "named checkpoints need shards that were started with a directory; "
            "store.save(path) and store.load(path) need none"
        )
    return engine.directory / "checkpoints" / name


class _Frozen(NamedTuple):
    made: float
    instant: Instant
    provenance: dict[str, Any]


class NamedCheckpoints:
    """`freeze` if the client wants to choose the instant, `prepare`, `publish`.

    Only `freeze` is called with the engine held.
    """

    def __init__(self, engine: Engine, patience_s: float) -> None:
        self._engine, self._patience_s = engine, patience_s
        self._lock = Mutex()  # taken before the engine's
        self._frozen: dict[str, _Frozen] = {}
        self._writer: checkpoint.Writer | None = None
        self._published: str | None = None
        self._prepared_at = 0.0

    def freeze(self, save_id: str, provenance: dict[str, Any]) -> dict[str, Any]:
        """The instant's description and provenance, the same if the request is repeated."""
        if (frozen := self._frozen.get(save_id)) is None:
            frozen = _Frozen(time.monotonic(), self._engine.freeze(), provenance)
            self._frozen[save_id] = frozen
        return frozen.instant.description | frozen.provenance

    def prepare(self, save_id: str, path: Path, *, is_frozen: bool = False) -> None:
        def work() -> None:
            if self._writer is not None and self._writer.save_id == save_id:
                return  # the reply was lost
            frozen = self._frozen.pop(save_id, None)
            if is_frozen and frozen is None:  # a new instant would not be the other shards'
                raise ValueError(_OVERTAKEN)
            self._end()
            instant = frozen.instant if frozen else self._engine.run(self._engine.freeze)
            self._writer = writer = checkpoint.Writer(path, save_id)
            try:
                writer.begin()
                writer.add(instant.dump(self._engine.run))
                writer.prepare()
                save_latest(self._engine, full=True)
                self._prepared_at = time.monotonic()
            except BaseException:
                instant.close()
                self._end()
                raise

        self._lock.run(work, self._patience_s)

    def publish(self, save_id: str) -> None:
        def work() -> None:
            if self._published == save_id:
                return
            if self._writer is None or self._writer.save_id != save_id:
                raise ValueError(_OVERTAKEN)
            self._writer.commit()
            self._published = save_id
            _logger.info("saved the checkpoint %s", self._writer.path)
            self._end()

        self._lock.run(work, self._patience_s)

    def abort(self, save_id: str) -> None:
        def is_begun() -> bool:
            return (writer := self._writer) is not None and writer.save_id == save_id

        def work() -> None:
            if is_begun():
                self._end()

        self._frozen.pop(save_id, None)
        if is_begun():
            self._lock.run(work, self._patience_s)

    def drop_abandoned(self, after_s: float) -> bool:
        """Returns whether there was a prepared checkpoint to drop."""
        for save_id, frozen in list(self._frozen.items()):
            if time.monotonic() - frozen.made > FROZEN_FOR_S:
                self._frozen.pop(save_id, None)

        def drop() -> bool:
            is_late = time.monotonic() - self._prepared_at > after_s
            if is_abandoned := is_late and self._writer is not None:
                self._end()
            return is_abandoned

        with contextlib.suppress(BusyError):  # it is still being written
            return self._lock.run(drop, 0)
        return False

    def close(self) -> None:
        """Waits for the checkpoint that is being written, if any, and drops it."""
        self._frozen.clear()
        self._lock.run(self._end)

    def _end(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

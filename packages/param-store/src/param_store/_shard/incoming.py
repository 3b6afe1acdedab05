"""The rows of tables that a log's records swap in. Each is a checkpoint, kept until the next save.

So replacing a table costs a durable shard that table's bytes, and not a save of all the others.
"""

import contextlib
import shutil
from pathlib import Path

from param_store._shard import checkpoint, recovery
from param_store._shard.chain import Reader
from param_store._shard.state import State
from param_store._shard.table import ShardTable


class Incoming:
    def __init__(self, path: Path, shard: int, num_shards: int) -> None:
        self._path, self._shard = path, (shard, num_shards)
        self._sizes: dict[str, int] = {}

    @property
    def size(self) -> int:
        """In bytes, roughly."""
        return sum(list(self._sizes.values()))

    def write(self, folder: str, table: ShardTable) -> None:
        alone = State(*self._shard)
        alone.tables[table.settings.name] = table
        checkpoint.Writer(self._path / folder).write([alone.dump()])
        self._sizes[folder] = table.nbytes

    def read(self, folder: str) -> ShardTable:
        state = recovery.read_state(Reader(self._path / folder), *self._shard)
        (table,) = state.tables.values()
        self._sizes[folder] = table.nbytes
        return table

    def folders(self) -> list[str]:
        return [path.name for path in self._path.glob("*")]

    def remove(self, folders: list[str]) -> None:
        """May run beside `write`. What cannot be removed now goes at a later save."""
        for folder in folders:
            shutil.rmtree(self._path / folder, ignore_errors=True)
            self._sizes.pop(folder, None)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self._path.rmdir()

    def clear(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)
        self._sizes.clear()

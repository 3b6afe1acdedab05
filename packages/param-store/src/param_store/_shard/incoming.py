"""The rows of tables that a log's records swap in. Each is a checkpoint, kept until the next save.

So replacing a table costs a durable shard that table's bytes, and not a save of all the others.
"""

import shutil
from pathlib import Path

from param_store._shard import checkpoint, recovery
from param_store._shard.state import State
from param_store._shard.table import ShardTable


class Incoming:
    def __init__(self, path: Path, shard: int, num_shards: int) -> None:
        self._path, self._shard = path, (shard, num_shards)
        self.size = 0  # in bytes, roughly

    def write(self, folder: str, table: ShardTable) -> None:
        alone = State(*self._shard)
        alone.tables[table.settings.name] = table
        checkpoint.Writer(self._path / folder).write([alone.dump()])
        self.size += table.nbytes

    def read(self, folder: str) -> ShardTable:
        state = recovery.read_state(checkpoint.Reader(self._path / folder), *self._shard)
        (table,) = state.tables.values()
        self.size += table.nbytes
        return table

    def clear(self) -> None:
        """What cannot be removed now goes at a later save."""
        shutil.rmtree(self._path, ignore_errors=True)
        self.size = 0

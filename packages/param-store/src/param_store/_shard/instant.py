"""A shard's state at one instant, which can be read while the state goes on changing.

Its dump is one message that describes the state, then a message for each chunk of records. A dump
of one table lists its ids in between, so that the reader can put each record in its place. A dump
`since` an earlier save has, of the parts that it lists as `patched`, only the records that were
written since, and the ids that were erased.
"""

import operator
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from param_store._base.arrays import Array
from param_store._protocol.message import Message
from param_store._shard.table import ShardTable, chunk_rows
from param_store._shard.tracking import erased_blocks
from param_store._shard.view import EPOCHS, Guard, View

_MAX_BASES = 4096
_TURN_S = 5e-5  # the engine's lock is not fair, so a scan steps aside for whoever waits
_SLICE_BYTES = 2**20  # of records that are copied while changes wait
_SLICE_SCAN = 2**14  # records that a delta looks at meanwhile
_PAGE_BYTES = 4096
_ERASED_BLOCK = 2**20  # ids in one message


class Bases:
    """The saves that a later one can be compared with, and the epoch that each one ended."""

    def __init__(self) -> None:
        self._epoch = self._oldest = 0
        self._ended: dict[str, int] = {}

    def add(self, save_id: str, tables: Mapping[str, ShardTable]) -> None:
        """A repeated id keeps its first epoch, since to write too much does no harm."""
        self._epoch += 1
        for table in tables.values():
            for _, part in table.parts():
                part.tracker.begin_epoch(self._epoch)
        self._ended.setdefault(save_id, self._epoch - 1)
        if len(self._ended) > _MAX_BASES:
            del self._ended[next(iter(self._ended))]

    def since(self, save_id: str | None) -> range | None:
        """The epochs between that save and the last one added, if they can be told apart."""
        ended = None if save_id is None else self._ended.get(save_id)
        if ended is None or ended < self._oldest or self._epoch - ended >= EPOCHS:
            return None
        return range(ended + 1, self._epoch)

    def forget(self, save_id: str) -> None:
        self._ended.pop(save_id, None)

    def forget_all(self) -> None:
        self._oldest = self._epoch


class _Part(NamedTuple):
    header: dict[str, Any]
    view: View
    chunk_rows: int
    epochs: range | None
    erased: list[Any]


class Instant:
    """Made with the engine held. `close` frees it, as does dropping it."""

    def __init__(
        self,
        description: dict[str, Any],
        tables: Mapping[str, ShardTable],
        *,
        listing: bool = False,
        epochs: range | None = None,
    ) -> None:
        self.description, self.is_delta = description, epochs is not None
        self._listings: list[Message] = []
        self._parts: list[_Part] = []
        patched = []
        for name in description["tables"]:
            table = tables[name]
            if listing:
                waiting = np.empty(0, np.int64) if table.waiting is None else table.waiting.ids()
                self._listings.append(Message({"listing": True}, [table.ids(), waiting]))
            for is_waiting, part in table.parts():
                own, erased = None, []
                if epochs is not None and part.tracker.knows(epochs):
                    own, erased = epochs, part.tracker.erased_in(epochs)
                    patched.append([name, is_waiting])
                header = {"table": name, "waiting": is_waiting}
                view = part.tracker.view(part.settings.record)
                self._parts.append(_Part(header, view, chunk_rows(part.settings), own, erased))
        if self.is_delta:
            description["patched"] = patched

    def dump(self, guard: Guard | None = None) -> Iterator[Message]:
        yield Message(self.description)
        while self._listings:
            yield self._listings.pop()
        for part in self._parts:
            for records in _chunks(part, guard):
                arrays = [records[field] for field in records.dtype.names or ()]
                yield Message(dict(part.header), arrays)
            for ids in erased_blocks(part.erased, _ERASED_BLOCK):
                yield Message(part.header | {"erased": True}, [ids])

    def close(self) -> None:
        """Needs no lock."""
        for part in self._parts:
            part.view.close()


def _chunks(part: _Part, guard: Guard | None) -> Iterator[Array]:
    """Full chunks, so that a delta too has few files. A guard is held for a slice at a time."""
    view, size = part.view, min(part.chunk_rows, part.view.size)
    most = size if guard is None else max(1, _SLICE_BYTES // view.record.itemsize)
    while view.position < view.size:
        records, count = np.empty(size, view.record), 0
        while count < size and view.position < view.size:
            out = records[count : count + most]
            if guard is None:
                count += view.read(out, size, part.epochs, operator.call)
                continue
            out.view(np.uint8)[::_PAGE_BYTES] = 0  # so that nobody waits for its page faults
            count += view.read(out, min(size, _SLICE_SCAN), part.epochs, guard)
            if count < size and view.position < view.size:
                time.sleep(_TURN_S)
        if count:
            yield records[:count]
    view.close()

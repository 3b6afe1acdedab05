"""A module that holds a table: what `state_dict` takes of it, and `load_state_dict` gives back.

torch calls each module by itself, so layers that share a table find out here whether another has
dealt with it in the same call. A persistent layer has an empty buffer for each entry, because
torch.distributed.checkpoint and transformers take a key only if it names a tensor of the module.
"""

import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from param_store._base.errors import warn
from param_store._connection import snapshots
from param_store._torch import compat, step_marks, table_entries, table_loading
from param_store._torch.handles import Table
from param_store._torch.table_entries import HEADER, KEYS
from spec_core.checks import flag

_MARKED = "table"  # beside a step mark in `_metadata`: the name of its table
_STALE = "table_stale_v1"  # in a copy's `_metadata`: its rows are newer than the rest of it


class _Origin(NamedTuple):
    """The layer that this one was copied from, and the step of their table then."""

    layer: "weakref.ref[TableModule]"
    step: int | None


@dataclass
class _Progress:
    """What one `load_state_dict` has done about one table."""

    given: "weakref.WeakValueDictionary[str, Tensor] | None" = None
    missed: list[str] = field(default_factory=list)
    checked_mark: bool = False


class _Load(threading.local):
    """This thread's latest `load_state_dict`, known by the list that it hands to every module."""

    missing: list[str] | None = None
    tables: defaultdict[tuple[int, str], _Progress]

    def progress(self, table: Table, missing: list[str]) -> _Progress:
        if missing is not self.missing:
            self.missing, self.tables = missing, defaultdict(_Progress)
        return self.tables[id(table._client), table.name]


_load = _Load()
# The header of each table in each state that is alive, by the ids of the state and the client.
_headers: "weakref.WeakValueDictionary[tuple[int, int, str], Tensor]" = (
    weakref.WeakValueDictionary()
)


class TableModule(nn.Module):
    padding_idx: int | None
    padding_row: Tensor | None
    _like: Tensor

    _origin: _Origin | None = None

    def __init__(self, table: Table, persistent: bool) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise TypeError(f"table must come from store.table(...), got {table!r}")
        self.table, self._persistent = table, flag(persistent, "persistent")
        # What `padding_idx` gives where that is not zeros, as after torch's `init.normal_`.
        self.register_buffer("padding_row", None)
        for key in KEYS if persistent else ():
            self.register_buffer(key, torch.empty(0, dtype=torch.uint8))

    @property
    def persistent(self) -> bool:
        """Whether `state_dict` holds the table."""
        return self._persistent

    def _keep_padding_row(self, weight: Tensor) -> None:
        """Takes the row of `padding_idx` from the `weight` of torch's layer."""
        index, self.padding_row = self.padding_idx, None
        if index is not None and 0 <= index < len(weight) and weight[index].any():
            self.padding_row = weight[index].detach().to(self._like, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        """Only for copies, since a table refuses to be pickled."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if self.persistent:
            state["_origin"] = _Origin(weakref.ref(self), step_marks.step_of(self.table))
        return state

    @property
    def _is_copy(self) -> bool:
        return self._origin is not None and self._origin.layer() is not None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in KEYS if self.persistent else ():
            del destination[prefix + key]
        client, name = self.table._client, self.table.name
        header = _headers.get(place := (id(destination), id(client), name))
        if header is not None and any(value is header for value in destination.values()):
            return
        notes = compat.state_notes(destination)
        own_notes = notes.get(prefix[:-1], {})
        if not self.persistent:
            # What that call returns may be a template, whose notes `dcp.load` does not fill in.
            if not compat.distributed_checkpoint_call() and (mark := step_marks.mark(self.table)):
                own_notes |= mark | {_MARKED: name}
            return
        snapshot = snapshots.take(client, name)
        entries = table_entries.write(snapshot)
        destination.update({prefix + key: value for key, value in entries.items()})
        _headers[place] = entries[HEADER]
        for earlier in notes.values():
            if step_marks.KEY in earlier and earlier.get(_MARKED) == name:
                del earlier[step_marks.KEY], earlier[_MARKED]
        if self._origin and self._is_copy and self._origin.step not in (None, snapshot.step):
            own_notes[_STALE] = [self._origin.step, snapshot.step]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self._prepare_buffers(state_dict.get(prefix + "padding_row"))
        missing: list[str] = []
        unexpected: list[str] = []
        compat.unsaved_buffers(self).update(KEYS)  # so that torch leaves them to us
        try:  # first, since it runs the hooks by which users rename keys
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing, unexpected, error_msgs
            )
        finally:
            compat.unsaved_buffers(self).difference_update(KEYS)

        entries = _entries(state_dict, prefix)
        progress = _load.progress(self.table, missing_keys)
        if self.persistent and entries:
            unexpected = [key for key in unexpected if key.removeprefix(prefix) not in entries]
            missing_keys[:] = [key for key in missing_keys if key not in progress.missed]
            try:
                self._load_table(entries, progress, local_metadata)
            except ValueError as error:
                error_msgs.append(f"table {self.table.name!r} under {prefix!r}: {error}")
            else:
                self._load_padding_row(entries, prefix, missing)
        elif progress.given is None:
            self._go_without_rows(entries, prefix, progress, local_metadata, missing)
        missing_keys += missing
        unexpected_keys += unexpected

    def _prepare_buffers(self, padding_row: Any) -> None:
        """Makes room for a state's padding row, and takes the empty buffers off the meta device."""
        for name, buffer in list(self.named_buffers(recurse=False, remove_duplicate=False)):
            if name in (*KEYS, "_like"):
                device = "cpu" if buffer.is_meta else buffer.device
                setattr(self, name, buffer.new_empty(0, device=device))
        takes_one = self.padding_idx is not None and isinstance(padding_row, Tensor)
        if takes_one and self.padding_row is None:
            self.padding_row = self._like.new_zeros(self.table.dim)

    def _load_table(self, entries: dict[str, Any], progress: _Progress, notes: Any) -> None:
        if progress.given is not None:
            if not _same(dict(progress.given), entries):
                raise ValueError("an earlier layer shares it, and has other rows in the state")
            return
        progress.given = weakref.WeakValueDictionary(
            {key: value for key, value in entries.items() if isinstance(value, Tensor)}
        )
        if _STALE in notes and not self._is_copy:
            copied, taken = notes[_STALE]
            warn(
                f"the loaded state is of a copy that was made at step {copied}, but a copy shares "
                f"table {self.table.name!r}, so its rows are those of step {taken}; to keep the "
                "rows of one moment, copy the state_dict() and not the model"
            )
        table_loading.load(self.table, entries, is_copy=self._is_copy)

    def _load_padding_row(self, entries: dict[str, Any], prefix: str, missing: list[str]) -> None:
        """A state that has the table but no padding row is of a layer that gave zeros."""
        if prefix + "padding_row" in missing:
            missing.remove(prefix + "padding_row")
            self.padding_row = None
        if "weight" in entries:
            self._keep_padding_row(entries["weight"])

    def _go_without_rows(
        self, entries: Any, prefix: str, progress: _Progress, notes: Any, missing: list[str]
    ) -> None:
        if self.persistent and not progress.missed:
            progress.missed = [prefix + key for key in KEYS]
            missing += progress.missed
        if entries and "weight" not in entries:
            warn(
                f"the loaded state holds the rows of table {self.table.name!r}, but its layer has "
                "persistent=False and leaves them; make it with persistent=True to load them"
            )
        if step_marks.KEY in notes and not progress.checked_mark:
            progress.checked_mark = True
            step_marks.check(self.table, notes)


def _entries(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """A table's entries under `prefix`, or else the weight of torch's layer, or else none."""
    entries = {key: state[prefix + key] for key in KEYS if prefix + key in state}
    # torch.distributed.checkpoint fills the gaps in a state with the layer's own empty buffers.
    if any(not isinstance(value, Tensor) or value.numel() for value in entries.values()):
        return entries
    return {"weight": state[prefix + "weight"]} if prefix + "weight" in state else {}


def _same(first: dict[str, Tensor], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(
        isinstance(second[key], Tensor) and torch.equal(value.cpu(), second[key].cpu())
        for key, value in first.items()
    )

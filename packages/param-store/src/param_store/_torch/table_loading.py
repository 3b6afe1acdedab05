"""Putting a state's entries into a layer's table, which may be defined otherwise.

As in torch, the program owns the hyperparameters and the state owns the weights. The seed and the
initializer count as weights: they are the values of all the ids that have no row yet.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.distributed as dist

from param_store._base.errors import warn
from param_store._base.settings import Settings
from param_store._connection import snapshots
from param_store._connection.snapshots import Snapshot
from param_store._kernels import choice as kernels
from param_store._shard.table import fresh_slots
from param_store._torch import table_entries, tensors
from param_store._torch.handles import Table
from spec_core import dtype_info


def load(table: Table, entries: Mapping[str, Any], *, is_copy: bool) -> None:
    """Replaces the table whole. A ValueError means that the entries do not fit, and it is as was.

    `is_copy` says that the layer is a copy of one that is still alive.
    """
    client = table._client
    client.refresh(table.name)
    if "weight" in entries:
        snapshot = table_entries.read_weight(entries, table._settings)
    else:
        saved = table_entries.read(entries)
        snapshot = _fitted(saved, table._settings)
        _warn_of_losses(saved.settings, table._settings, entries.get("table_slots"))
    # Rows that come back as they were taken are not judged: one bad row must not cost the rest.
    as_taken = getattr(entries.get("table_rows"), "dtype", None) == table.dtype
    if not as_taken and not kernels.all_finite(snapshot.stored.rows):
        raise ValueError(f"the rows must be finite in {table.dtype}, got NaN or infinity")
    if (is_copy or client.read_only) and _equal(snapshot, snapshots.take(client, table.name)):
        return
    if client.read_only:
        raise PermissionError(
            f"the state has other rows than table {table.name!r}, whose store was opened with "
            "read_only=True; leave out its entries that start with 'table_', and load the rest "
            "into a layer with persistent=False"
        )
    if is_copy:
        warn(
            f"this layer is a copy, and shares table {table.name!r} with its original, so the "
            "load changes the rows of both; for rows of its own, give it a table of its own"
        )
    snapshots.restore(client, snapshot, rank=_rank())


def _fitted(saved: Snapshot, own: Settings) -> Snapshot:
    theirs, stored = saved.settings, saved.stored
    if theirs.dim != own.dim:
        raise ValueError(f"size mismatch: the state has dim {theirs.dim}, and the table {own.dim}")
    settings = dataclasses.replace(
        own, seed=theirs.seed, initializer=theirs.initializer, init_scale=theirs.init_scale
    )
    rows = tensors.to_array(tensors.to_tensor(stored.rows).to(dtype_info(own.dtype).torch))
    if theirs.optimizer._rule == own.optimizer._rule:
        slots = stored.slots.astype(own.real, copy=False)
    else:
        slots = fresh_slots(own, len(rows))
    return saved._replace(
        settings=settings,
        stored=stored._replace(rows=rows, slots=slots),
        waiting=saved.waiting if own.admit_after > 1 else snapshots.empty_records(own.counter()),
    )


def _warn_of_losses(saved: Settings, own: Settings, slots: Any) -> None:
    """Names what keeps training from going on as it would have. A new `lr` is usual."""
    limits = {key: getattr(saved, key) for key in ("admit_after", "max_idle_steps", "max_rows")}
    theirs = dataclasses.replace(own, optimizer=saved.optimizer, **limits)
    rate = {"lr": saved.optimizer._options()["lr"]}
    keeps_slots = saved.optimizer._rule == own.optimizer._rule
    if theirs != dataclasses.replace(own, optimizer=own.optimizer._with(rate)):
        warn(
            f"{own.label} takes the state's rows{'' if keeps_slots else ' with fresh slots'}, and "
            f"keeps its own {own.differences(theirs)} as in the state. To go on as before, give "
            "table.configure() the state's settings before loading"
        )
    if keeps_slots and slots is not None and slots.numel() and slots.element_size() < 4:
        warn(
            f"the optimizer slots of {own.label} were cast to {slots.dtype}, in which small ones "
            "become 0, so further steps may be too large; leave table_slots out of such a cast"
        )


def _equal(first: Snapshot, second: Snapshot) -> bool:
    arrays = zip((*first.stored, *first.waiting), (*second.stored, *second.waiting), strict=True)
    same_rest = first.settings == second.settings and first.step == second.step
    return same_rest and all(np.array_equal(one, other) for one, other in arrays)


def _rank() -> tuple[int, int] | None:
    """This trainer's rank and the world size, by which the shards tell a late rank's load."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None

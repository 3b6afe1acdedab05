"""A table as the entries of a `state_dict`: the format in docs/param-store/checkpoints.md.

Only the entries that hold rows change their size as a table grows. Writing copies nothing, and
reading trusts nothing, since trainers cast, move and filter what they save.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from param_store._base.arrays import Array
from param_store._base.settings import Settings
from param_store._connection.snapshots import Records, Snapshot, empty_records
from param_store._shard.table import fresh_slots
from param_store._torch import tensors
from spec_core import dtype_info

VERSION = 1

HEADER = "table_header"
_FIXED = (HEADER, "table_step", "table_counts")
_STORED = ("table_ids", "table_touched", "table_rows", "table_slots")
_WAITING = ("table_waiting_ids", "table_waiting_touched", "table_waiting_counts")
KEYS = (*_FIXED, *_STORED, *_WAITING)


def write(snapshot: Snapshot) -> dict[str, Tensor]:
    header = json.dumps({"version": VERSION, "settings": snapshot.settings.to_json()})
    stored, waiting = snapshot.stored, snapshot.waiting
    counts = len(stored.ids), len(waiting.ids), snapshot.evicted_idle, snapshot.evicted_full
    arrays: list[Array] = [
        np.frombuffer(header.encode(), np.uint8).copy(),
        np.array(snapshot.step, np.int64),
        np.array(counts, np.int64),
        *(stored.ids, stored.touched, stored.rows, stored.slots),
        *(waiting.ids, waiting.touched, waiting.rows[:, 0].astype(np.int64)),
    ]
    return dict(zip(KEYS, map(tensors.to_tensor, arrays), strict=True))


def read(entries: Mapping[str, Any]) -> Snapshot:
    """The arrays may share memory with `entries`. Raises ValueError, naming the entry at fault."""
    settings = _settings(_array(entries, HEADER, (None,), torch.uint8))
    step = int(_array(entries, "table_step", (), torch.int64))
    counts = _array(entries, "table_counts", (4,), torch.int64).tolist()
    if min(step, *counts) < 0:
        raise ValueError(f"table_step and table_counts must be 0 or more, got {step} and {counts}")

    ids = _ids(entries, "table_ids", counts[0])
    width = settings.record["slots"].shape[0]
    stored = Records(
        ids,
        _array(entries, "table_touched", ids.shape, torch.int64),
        _array(entries, "table_rows", (len(ids), settings.dim), dtype_info(settings.dtype).torch),
        _array(entries, "table_slots", (len(ids), width), dtype_info(settings.real.name).torch),
    )
    ids = _ids(entries, "table_waiting_ids", counts[1])
    pushes = _array(entries, "table_waiting_counts", ids.shape, torch.int64)
    waiting = empty_records(settings.counter(), len(ids))._replace(
        ids=ids,
        touched=_array(entries, "table_waiting_touched", ids.shape, torch.int64),
        rows=pushes.astype(np.float32)[:, None],
    )
    return Snapshot(settings, step, counts[2], counts[3], stored, waiting)


def read_weight(entries: Mapping[str, Any], settings: Settings) -> Snapshot:
    """The `weight` of torch's layer, as a table with `settings` that has had no step."""
    rows = _array(entries, "weight", (None, settings.dim), dtype_info(settings.dtype).torch)
    ids = np.arange(len(rows), dtype=np.int64)
    stored = Records(ids, np.zeros_like(ids), rows, fresh_slots(settings, len(ids)))
    return Snapshot(settings, 0, 0, 0, stored, empty_records(settings.counter()))


def _settings(header: Array) -> Settings:
    try:
        content = json.loads(header.tobytes())
        if (version := content["version"]) == VERSION:
            return Settings.from_json(content["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{HEADER} is damaged: {error!r}") from None
    raise ValueError(f"{HEADER} has version {version!r}, and this release reads {VERSION}")


def _ids(entries: Mapping[str, Any], key: str, saved: int) -> Array:
    """The count that was `saved` only tells ids that were lost from ids that were empty."""
    return _array(entries, key, (None if key in entries else saved,), torch.int64)


def _array(
    entries: Mapping[str, Any], key: str, shape: tuple[int | None, ...], dtype: torch.dtype
) -> Array:
    """None in `shape` is any size. Floats of any width are cast, as torch casts parameters."""
    if key not in entries:
        if 0 not in shape:
            raise ValueError(f"{key} is missing; a table's entries must all be loaded in one call")
        return tensors.to_array(torch.empty([n or 0 for n in shape], dtype=dtype, device="cpu"))
    tensor = entries[key]
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise ValueError(f"{key} must be a plain dense tensor, got {tensor!r:.100}")
    if tensor.is_meta:
        raise ValueError(f"{key} must hold data, got a tensor on the meta device")
    if tensor.dtype != dtype and not (tensor.is_floating_point() and dtype.is_floating_point):
        raise ValueError(
            f"{key} must be {dtype}, got {tensor.dtype}; cast or average only the floating-point "
            "entries of a state"
        )
    pairs = zip(shape, tensor.shape, strict=False)
    if tensor.ndim != len(shape) or any(size not in (None, found) for size, found in pairs):
        wanted = ", ".join("n" if size is None else str(size) for size in shape)
        raise ValueError(f"{key} must have shape [{wanted}], got {list(tensor.shape)}")
    return tensors.to_array(tensor.detach().to("cpu", dtype))

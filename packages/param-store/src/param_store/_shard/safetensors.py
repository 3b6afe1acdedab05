"""Safetensors files, written as a stream."""

import json
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from param_store._base.arrays import Array

_DTYPES = {"F32": "<f4", "F64": "<f8", "I64": "<i8", "BF16": "<u2"}
_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}


def header(specs: dict[str, tuple[np.dtype[Any], tuple[int, ...]]]) -> bytes:
    """The start of a safetensors file whose tensors follow in this order, without gaps."""
    entries, end = {}, 0
    for name, (dtype, shape) in specs.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def has_its_length(path: Path) -> bool:
    size = path.stat().st_size
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            specs = json.loads(file.read(min(length, size))).values()
            return bool(size == 8 + length + max(spec["data_offsets"][1] for spec in specs))
        except (ValueError, LookupError, TypeError, AttributeError):
            return False


def read(data: bytes) -> dict[str, Array]:
    """The tensors of a safetensors file that we wrote and whose checksum holds."""
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(
            data, _DTYPES[spec["dtype"]], math.prod(spec["shape"]), start + spec["data_offsets"][0]
        ).reshape(spec["shape"])
        for name, spec in json.loads(data[8:start]).items()
    }

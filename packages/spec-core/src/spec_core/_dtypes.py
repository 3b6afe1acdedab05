"""The one table that names each dtype in torch, in NumPy and on the wire."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

DTypeLike: TypeAlias = torch.dtype | str | np.dtype[Any] | type[np.generic]


@dataclass(frozen=True, slots=True)
class DTypeInfo:
    """One row of the dtype table.

    `numpy` is None where NumPy has no such type. `wire` is the number that messages and files
    store, so it never changes; it equals TensorFlow's `DataType`.
    """

    name: str
    torch: torch.dtype
    numpy: np.dtype[Any] | None
    wire: int


_TABLE = (
    DTypeInfo("float32", torch.float32, np.dtype("float32"), 1),
    DTypeInfo("float64", torch.float64, np.dtype("float64"), 2),
    DTypeInfo("int32", torch.int32, np.dtype("int32"), 3),
    DTypeInfo("uint8", torch.uint8, np.dtype("uint8"), 4),
    DTypeInfo("int16", torch.int16, np.dtype("int16"), 5),
    DTypeInfo("int8", torch.int8, np.dtype("int8"), 6),
    DTypeInfo("complex64", torch.complex64, np.dtype("complex64"), 8),
    DTypeInfo("int64", torch.int64, np.dtype("int64"), 9),
    DTypeInfo("bool", torch.bool, np.dtype("bool"), 10),
    DTypeInfo("bfloat16", torch.bfloat16, None, 14),
    DTypeInfo("uint16", torch.uint16, np.dtype("uint16"), 17),
    DTypeInfo("complex128", torch.complex128, np.dtype("complex128"), 18),
    DTypeInfo("float16", torch.float16, np.dtype("float16"), 19),
    DTypeInfo("uint32", torch.uint32, np.dtype("uint32"), 22),
    DTypeInfo("uint64", torch.uint64, np.dtype("uint64"), 23),
)
_BY_NAME = {row.name: row for row in _TABLE}
_BY_TORCH = {row.torch: row for row in _TABLE}
_BY_NUMPY = {row.numpy: row for row in _TABLE if row.numpy is not None}
_BY_WIRE = {row.wire: row for row in _TABLE}


def dtype_info(dtype: DTypeLike) -> DTypeInfo:
    """Looks up a torch dtype, a NumPy dtype or scalar type, or a name such as "int32"."""
    if isinstance(dtype, torch.dtype):
        row = _BY_TORCH.get(dtype)
    elif isinstance(dtype, str):
        row = _BY_NAME.get(dtype)
    elif isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        row = _BY_NUMPY.get(np.dtype(dtype))
    else:
        raise TypeError(f"dtype must be a torch dtype, a NumPy dtype or a name, got {dtype!r}")
    if row is None:
        raise ValueError(f"dtype must be one of {', '.join(sorted(_BY_NAME))}, got {dtype!r}")
    return row


def dtype_from_wire(code: int) -> DTypeInfo:
    """Looks up the number that a message or file stores for a dtype."""
    if code not in _BY_WIRE:
        raise ValueError(f"wire dtype code must be one of {sorted(_BY_WIRE)}, got {code!r}")
    return _BY_WIRE[code]

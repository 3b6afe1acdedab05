"""Between what users pass and the arrays that the client takes."""

import operator
from typing import Any

import numpy as np
import torch

from param_store._base.arrays import Array
from param_store._torch import devices
from spec_core import dtype_info


def id_array(ids: Any, name: str = "ids") -> Array:
    """Contiguous int64 of the same shape. A uint64 id is taken by its bits."""
    if isinstance(ids, torch.Tensor):
        is_plain = type(ids) is torch.Tensor and ids.layout is torch.strided and not ids.is_nested
        if is_plain and ids.dtype is torch.int64 and devices.is_host(ids.device):
            if (flags := (array := ids.numpy()).flags).c_contiguous and flags.aligned:
                return array
        elif ids.is_floating_point() or ids.is_complex():
            raise TypeError(f"{name} must be integers, got {ids.dtype}")
        if ids.is_nested or ids.layout != torch.strided:
            raise TypeError(
                f"{name} must be a dense tensor, got a nested or sparse one; "
                "a bag takes ragged ids as values and offsets"
            )
        ids = devices.download(ids).numpy()
    array = np.asarray(ids)
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and isinstance(ids, list | tuple)):
        # NumPy makes floats of a list that has integers on both sides of 2**63.
        items = np.array(ids, dtype=object)
        array = np.array([_id_bits(item, name) for item in items.flat], np.uint64)
        array = array.reshape(items.shape)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers that fit in int64, got {array.dtype}")
    return np.require(array, np.int64, ["C", "A", "E"])


def _id_bits(item: Any, name: str) -> int:
    if hasattr(item, "__index__") and -(2**63) <= (number := operator.index(item)) < 2**64:
        return number % 2**64
    raise TypeError(f"{name} must be integers that fit in int64 or uint64, got {item!r:.100}")


def row_array(values: Any, shape: tuple[int, ...], dtype: str, name: str) -> Array:
    """`values`, which must have `shape`, as a contiguous array of the dtype called `dtype`."""
    tensor = as_tensor(values, name)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    return to_array(tensor.to("cpu", dtype_info(dtype).torch))


def as_tensor(values: Any, name: str) -> torch.Tensor:
    if not isinstance(values, torch.Tensor):
        array = np.array(values, order="C")
        if array.dtype.kind not in "fiu":
            raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
        return torch.from_numpy(array)
    if values.is_complex() or values.dtype == torch.bool or values.layout != torch.strided:
        raise TypeError(f"{name} must be dense and real, got {values.dtype}, {values.layout}")
    return values.detach()


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.detach().contiguous().view(torch.uint16)
    return (tensor if tensor.is_contiguous() else tensor.detach().contiguous()).numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor

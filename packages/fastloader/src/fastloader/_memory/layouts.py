"""Cached layouts, so that a shape is planned once however many batches have it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from spec_core import Layout, TensorSpec, dtype_from_wire, dtype_info, wire

Array: TypeAlias = npt.NDArray[Any]
Bytes: TypeAlias = npt.NDArray[np.uint8]
Shape: TypeAlias = tuple[int, ...]
Signature: TypeAlias = tuple[tuple[Shape, int], ...]  # each array's shape and wire dtype code
Allocate: TypeAlias = Callable[[Shape, int], tuple[torch.Tensor, Array]]

_INFOS = [dtype_info(name) for name in wire.CODES]
TORCH_CODES = {info.torch: info.wire for info in _INFOS}
NUMPY_CODES = {info.numpy: info.wire for info in _INFOS if info.numpy is not None}
BFLOAT16 = TORCH_CODES[torch.bfloat16]


class Leaf(NamedTuple):
    """One array. Leaves placed end to end, `nbytes` apart, form the layout of their list."""

    spec: TensorSpec
    layout: Layout
    nbytes: int
    storage: np.dtype[Any]


@lru_cache(maxsize=4096)
def leaf_of(shape: Shape, code: int) -> Leaf:
    info = dtype_from_wire(code)
    spec = TensorSpec(shape, info.torch)
    layout = Layout(spec)
    return Leaf(spec, layout, layout.nbytes, wire.storage(info.name))


@lru_cache(maxsize=1024)
def layout_of(signature: Signature) -> Layout:
    return Layout([leaf_of(shape, code).spec for shape, code in signature])


def as_tensor(array: Array, code: int) -> torch.Tensor:
    """A tensor on the memory of `array`, which holds bfloat16 as its bits."""
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if code == BFLOAT16 else tensor


def readable_tensor(array: Array) -> torch.Tensor:
    """A tensor on the memory of `array`, only to be read. torch would warn of a read-only one."""
    return torch.from_numpy(array if array.flags.writeable else np.asarray(_Writable(array)))


class _Writable:
    def __init__(self, array: Array) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def as_array(tensor: torch.Tensor) -> Array:
    """The inverse of `as_tensor`."""
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()

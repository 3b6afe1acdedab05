"""Private memory for batches that are collated outside a slot."""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from fastloader._memory.layouts import Array, Bytes, Shape, as_array, as_tensor, leaf_of

LARGE_BYTES = 1 << 20  # below this, malloc reuses memory well by itself
_MAX_BUFFERS = 32
_RECENT_BATCHES = 3  # the one being made, the one that the caller holds, and a short last one
_ALIGNMENT = 64  # torch's


def fresh(shape: Shape, code: int) -> tuple[torch.Tensor, Array]:
    """Uninitialised memory from torch's allocator, as a tensor and as an array."""
    tensor = torch.empty(shape, dtype=leaf_of(shape, code).spec.dtype, device="cpu")
    return tensor, as_array(tensor)


class _Lent(NamedTuple):
    memory: Bytes
    lease: weakref.ref[Bytes]
    batch: int


class Buffers:
    """Reuses a large buffer, and so avoids its page faults, once nothing refers to it."""

    def __init__(self) -> None:
        self.batch = 0  # an owner that counts its batches here keeps the buffers of recent ones
        self._lent: list[_Lent] = []  # least recently used first

    def empty(self, shape: Shape, code: int) -> tuple[torch.Tensor, Array]:
        """Uninitialised memory, as a tensor and as an array."""
        leaf = leaf_of(shape, code)
        if leaf.nbytes < LARGE_BYTES:
            return fresh(shape, code)
        memory = self._take(leaf.nbytes)
        lease = np.frombuffer(memory.data, np.uint8)  # views of a plain slice would bypass it
        self._lent.append(_Lent(memory, weakref.ref(lease), self.batch))
        del self._lent[:-_MAX_BUFFERS]
        array = np.ndarray(shape, leaf.storage, lease)
        return as_tensor(array, code), array

    def trim(self) -> None:
        """Lets go of all but what the last few batches used."""
        self._lent = list(filter(self._is_recent, self._lent))

    def _take(self, nbytes: int) -> Bytes:
        for i in reversed(range(len(self._lent))):  # the newest is the likeliest to be in cache
            memory, lease, _ = self._lent[i]
            if nbytes <= memory.size <= 2 * nbytes and lease() is None:
                del self._lent[i]
                return memory
        # Sizes have changed, so idle buffers would only pile up.
        self._lent = [
            lent for lent in self._lent if lent.lease() is not None or self._is_recent(lent)
        ]
        # Unlike torch, NumPy asks for huge pages, which take a fraction of the time to fault in.
        memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        return memory[start : start + nbytes]

    def _is_recent(self, lent: _Lent) -> bool:
        return lent.batch > max(0, self.batch - _RECENT_BATCHES)


class SpareBuffers:
    """Keeps a loader's buffers between passes. Passes that overlap never share them."""

    def __init__(self) -> None:
        self._spare: list[Buffers] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return SpareBuffers, ()

    def take(self) -> Buffers:
        try:
            return self._spare.pop()
        except IndexError:
            return Buffers()

    def give_back(self, buffers: Buffers) -> None:
        buffers.trim()
        self._spare[:] = [buffers]

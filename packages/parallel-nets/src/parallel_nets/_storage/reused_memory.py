"""Memory for a large result that is made again and again, such as a stacked gradient.

The allocator hands large blocks back to the system, and faulting one in anew costs several times
more than filling it. A tensor from here holds a lease, which ends with the last view of it.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from spec_core.locks import Lock


class ReusedMemory:
    """One block on the CPU. While it is leased, the next tensor gets a new one."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._block: Tensor | None = None
        self._lease: weakref.ref[Any] | None = None

    def empty_like(self, like: Tensor) -> Tensor:
        lease = self._lock.run(self._lend, like.nbytes)
        return torch.from_numpy(lease).view(like.dtype).view(like.shape).data

    def _lend(self, size: int) -> Any:
        leased = self._lease is not None and self._lease() is not None
        if self._block is None or leased or self._block.nbytes != size:
            self._block = torch.empty(size, dtype=torch.uint8, device="cpu")
        lease = self._block.numpy()
        self._lease = weakref.ref(lease)
        return lease

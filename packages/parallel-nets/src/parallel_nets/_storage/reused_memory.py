"""Memory for a large result that is made again and again, such as a stacked gradient.

The allocator hands large blocks back to the system, and faulting one in anew costs several times
more than filling it. A tensor from here holds a lease, which ends with the last view of it.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor


class ReusedMemory:
    """One block on the CPU. While it is leased, the next tensor gets a new one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._block: Tensor | None = None
        self._lease: weakref.ref[Any] | None = None

    def empty_like(self, like: Tensor) -> Tensor:
        with self._lock:
            leased = self._lease is not None and self._lease() is not None
            if self._block is None or leased or self._block.nbytes != like.nbytes:
                self._block = torch.empty(like.nbytes, dtype=torch.uint8, device="cpu")
            lease = self._block.numpy()
            self._lease = weakref.ref(lease)
        return torch.from_numpy(lease).view(like.dtype).view(like.shape).data

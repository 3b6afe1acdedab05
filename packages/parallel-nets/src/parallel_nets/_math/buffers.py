"""Uses large float32 buffers again, since faulting in fresh pages can cost more than a pass."""

import collections
import weakref

import torch
from torch import Tensor

_LARGE = 1 << 20  # floats. The allocator keeps smaller blocks itself
_MOST_KEPT = 1 << 26  # floats in one buffer
# Those that no tensor refers to any more, for all ensembles. A step often has a few graphs alive.
_spares: collections.deque[Tensor] = collections.deque(maxlen=3)


def take(size: int, like: Tensor) -> Tensor:
    if not _LARGE <= size <= _MOST_KEPT:
        return like.new_empty(size)
    memory = _spare(size)
    if memory is None:
        memory = torch.empty(size, dtype=torch.float32, device="cpu")
    lease = memory.numpy()[:size]  # it lives as long as the storage of the tensor made from it
    weakref.finalize(lease, _spares.append, memory)
    return torch.from_numpy(lease)


def _spare(size: int) -> Tensor | None:
    for _ in range(len(_spares)):
        try:
            memory = _spares.pop()
        except IndexError:  # another thread took it
            break
        if size <= len(memory) <= 2 * size:
            return memory
        _spares.appendleft(memory)
    return None

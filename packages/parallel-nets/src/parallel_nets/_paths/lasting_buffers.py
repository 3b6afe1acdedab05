"""The members' copies of small buffers, kept level with the stacked ones from call to call.

A write through `.data`, or BatchNorm's own, leaves no trace, so only the values can tell. A model
may have hundreds of buffers, and so they are read, compared and written as one row of bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from parallel_nets._base import compat


def word_of(buffer: Tensor) -> torch.dtype:
    """What a buffer's bits are read as. Bytes would serve for all, but are slower to compare."""
    return torch.uint8 if buffer.element_size() % 4 else torch.int32


class LastingBuffers:
    """`copies[k]` are the members' of `stacked[k]`. All are contiguous, and have one `word_of`."""

    def __init__(self, stacked: Sequence[Tensor], copies: Sequence[Sequence[Tensor]]) -> None:
        self._stacked, self._copies = stacked, copies
        self._stacked_bits = list(map(_bits, stacked))
        self._copied_bits = [_bits(copy) for own in copies for copy in own]
        self._held = torch.cat(self._copied_bits)
        self._versions = self._read_versions()

    def _read_versions(self) -> list[list[int | None]]:
        return [list(map(compat.version, own)) for own in self._copies]

    def are_current(self) -> bool:
        return torch.equal(torch.cat(self._stacked_bits), self._held)

    def load(self) -> None:
        self._held = torch.cat(self._stacked_bits)
        _spread(self._held, self._copied_bits)

    def store(self) -> None:
        """A stacked buffer counts as changed in place when a lone member's would."""
        values = torch.cat(self._copied_bits)
        if torch.equal(values, self._held):
            return
        _spread(values, self._stacked_bits)
        versions = self._read_versions()
        rows = zip(self._stacked, versions, self._versions, strict=True)
        torch.autograd.graph.increment_version([x for x, now, before in rows if now != before])
        self._held, self._versions = values, versions


def _bits(tensor: Tensor) -> Tensor:
    return tensor.data.view(-1).view(word_of(tensor))


def _spread(values: Tensor, targets: list[Tensor]) -> None:
    torch.split_with_sizes_copy(values, list(map(Tensor.numel, targets)), out=targets)

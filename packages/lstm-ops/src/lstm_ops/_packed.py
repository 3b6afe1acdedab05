"""Moves the rows of a `PackedSequence` to a padded [T, B, ...] tensor and back."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


class Packing:
    """One scatter or gather each way, where torch's own helpers copy step by step."""

    def __init__(self, packed: PackedSequence) -> None:
        self._packed = packed
        sizes, device = packed.batch_sizes, packed.data.device
        self._steps, self._batch = len(sizes), int(sizes[0])
        time, rank = (torch.arange(self._batch) < sizes[:, None]).nonzero().to(device).unbind(1)
        row = rank if packed.sorted_indices is None else packed.sorted_indices[rank]
        self._places = time * self._batch + row
        self.lengths = row.bincount(minlength=self._batch)

    def pad(self, data: Tensor) -> Tensor:
        flat = data.new_zeros(self._steps * self._batch, *data.shape[1:])
        return flat.index_copy_(0, self._places, data).view(
            self._steps, self._batch, *data.shape[1:]
        )

    def rows(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._places)

    def pack(self, padded: Tensor) -> PackedSequence:
        return PackedSequence(self.rows(padded), *self._packed[1:])

"""The batches of torch's own samplers, drawn as tensors.

Each sampler is mirrored as a series of *runs* of indices. A run is drawn only when a batch needs
it, as torch does, so a generator that the caller can see is in the same state after every batch.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from fastloader._base import seeds
from fastloader._base.compat import stock_method
from fastloader._base.indices import Index, Tables

_BLOCK = 32  # RandomSampler draws this many at a time, with replacement
_RUN = 1 << 16  # indices, where nobody can tell how many are drawn at once
_NO_INDICES = np.empty(0, np.int64)
_STOCK_BATCHING = stock_method(data.BatchSampler, "__iter__")


def is_mirrored(sampler: Any) -> bool:
    """Whether this is torch's `BatchSampler` over one of its samplers, with nothing patched."""
    return (
        type(sampler) is data.BatchSampler
        and type(sampler).__iter__ is _STOCK_BATCHING
        and type(sampler.sampler) in _MIRRORED
        and type(sampler.sampler).__iter__ in _RUNS
        and torch.get_default_device().type == "cpu"
    )


def batches_of(sampler: data.BatchSampler, *, arrays: bool, seeded: bool) -> Iterator[Any]:
    """`iter(sampler)`. With `arrays`, a batch may be an int64 array instead of a list.

    A `seeded` pass puts its generators back, so draws that give no index can be left out.
    """
    if not is_mirrored(sampler):
        return iter(sampler)
    batches = _Drawing(sampler, seeded).batches()
    if type(sampler.sampler) is data.SubsetRandomSampler:
        return _looked_up(sampler.sampler, batches, arrays)
    return batches if arrays else map(np.ndarray.tolist, batches)


class _Drawing:
    def __init__(self, batching: data.BatchSampler, seeded: bool) -> None:
        self._batching = batching
        self._seeded = seeded
        self._wanted = 0  # indices that the batch in hand still lacks

    def batches(self) -> Iterator[Index]:
        batching = self._batching
        runs = _RUNS[type(batching.sampler).__iter__](self, batching.sampler)
        size, drop_last = batching.batch_size, batching.drop_last
        run, start = _NO_INDICES, 0
        while True:
            if not drop_last:  # as in torch, it may be changed between batches
                size = batching.batch_size
            batch = run[start : start + size]
            start += size
            if start + size > len(run):  # a view would keep this run alive while the next is drawn
                batch = batch.copy()
            while len(batch) < size:
                self._wanted = start = size - len(batch)
                run = _NO_INDICES
                try:
                    run = next(runs).numpy()
                except StopIteration:
                    if len(batch) and not drop_last:
                        yield batch
                    return
                batch = np.concatenate((batch, run[:start]))
            yield batch

    def sequential(self, sampler: data.SequentialSampler) -> Iterator[Tensor]:
        length = len(sampler.data_source)
        for start in range(0, length, _RUN):
            yield torch.arange(start, min(start + _RUN, length))

    def random(self, sampler: data.RandomSampler) -> Iterator[Tensor]:
        length, generator = len(sampler.data_source), sampler.generator
        private = generator is None
        if private:
            generator = torch.Generator().manual_seed(seeds.draw_base_seed(None))
        if sampler.replacement:
            left = sampler.num_samples // _BLOCK * _BLOCK
            while left:
                count = min(left, _RUN if private else -(-self._wanted // _BLOCK) * _BLOCK)
                left -= count
                yield torch.randint(length, (count,), generator=generator)
            yield torch.randint(length, (sampler.num_samples % _BLOCK,), generator=generator)
            return
        for _ in range(sampler.num_samples // length):
            yield torch.randperm(length, generator=generator)
        rest = sampler.num_samples % length
        if rest or not (private or self._seeded):
            yield torch.randperm(length, generator=generator)[:rest]

    def subset(self, sampler: data.SubsetRandomSampler) -> Iterator[Tensor]:
        """Places in `sampler.indices`."""
        yield torch.randperm(len(sampler.indices), generator=sampler.generator)

    def weighted(self, sampler: data.WeightedRandomSampler) -> Iterator[Tensor]:
        yield torch.multinomial(
            sampler.weights, sampler.num_samples, sampler.replacement, generator=sampler.generator
        ).cpu()

    def distributed(self, sampler: data.DistributedSampler[Any]) -> Iterator[Tensor]:
        length, total = len(sampler.dataset), sampler.total_size  # type: ignore[arg-type]
        places = range(total)[sampler.rank :: sampler.num_replicas]
        fits = length >= total if sampler.drop_last else 0 < length <= total
        if not fits or len(places) != sampler.num_samples:  # something has changed since __init__
            yield torch.tensor(list(sampler), dtype=torch.int64)
            return
        order = None
        if sampler.shuffle:
            generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
            order = torch.randperm(length, generator=generator)
        for start in range(0, len(places), _RUN):
            some = places[start : start + _RUN]
            wrapped = torch.arange(some.start, some.stop, some.step) % length
            yield wrapped if order is None else order[wrapped]


_MIRRORED = {
    data.SequentialSampler: _Drawing.sequential,
    data.RandomSampler: _Drawing.random,
    data.SubsetRandomSampler: _Drawing.subset,
    data.WeightedRandomSampler: _Drawing.weighted,
    data.DistributedSampler: _Drawing.distributed,
}
_RUNS: dict[Any, Any] = {
    method: runs for kind, runs in _MIRRORED.items() if (method := stock_method(kind, "__iter__"))
}


def _looked_up(sampler: Any, batches: Iterator[Index], arrays: bool) -> Iterator[Any]:
    tables = Tables(copies=True)
    for places in batches:
        found = tables.look_up(sampler, places) if arrays else None
        yield [sampler.indices[i] for i in places.tolist()] if found is None else found

"""A loader's settings as one iterator sees them: read at `iter()`, since users reassign some."""

from dataclasses import dataclass
from typing import Any

import torch

from fastloader._base import seeds
from fastloader._batches.fetch import Job
from fastloader._memory.buffers import SpareBuffers
from fastloader._position.order import Order
from fastloader._position.progress import Cursor
from fastloader._position.reader import Reader
from fastloader._position.resuming import Tasks, take_up


@dataclass(frozen=True)
class Settings:
    job: Job
    order: Order
    seed: int | None
    rank: int
    prefetch_factor: int
    in_order: bool
    persistent: bool
    timeout_s: float
    threads: bool
    context: Any
    shared_memory: bool
    pin: bool
    device: torch.device | None
    stage_ahead: bool
    names: list[str] | None  # of a batch's fields
    as_dict: bool
    spare: SpareBuffers

    @property
    def window(self) -> int:
        """How many batches are asked for ahead of the caller."""
        return self.prefetch_factor * self.job.num_workers

    def work(self, cursor: Cursor, *, base_seed: bool = True, twice: bool = False) -> Tasks:
        """The numbered indices that `cursor` is owed. Without a seed, this makes torch's draws."""

        def read(reader: Reader) -> Tasks:
            if self.seed is not None:
                return self.order.seeded(self.seed, cursor.epoch, reader)
            return self.order.drawn(cursor.draws, reader, base_seed=base_seed, twice=twice)

        return cursor.owed(take_up(self.order, cursor, read, self.seed is not None))

    def epoch_seed(self, epoch: int) -> int | None:
        """The seed that those of an epoch's batches follow from."""
        return None if self.seed is None else seeds.derive(self.seed, epoch, self.rank)

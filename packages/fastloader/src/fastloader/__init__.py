"""A drop-in torch DataLoader whose workers write batches into reused shared memory."""

from fastloader._accelerate import prepare
from fastloader._loader import DataLoader
from fastloader._samplers import DistributedBatchSampler
from fastloader._shared_list import SharedList
from fastloader._stats import LoaderStats

__all__ = ["DataLoader", "DistributedBatchSampler", "LoaderStats", "SharedList", "prepare"]

"""A drop-in torch DataLoader whose workers write batches into reused shared memory."""

from fastloader import _moved  # noqa: F401
from fastloader._accelerate import prepare
from fastloader._base.stats import LoaderStats
from fastloader._compare import compare
from fastloader._loader import DataLoader
from fastloader._position.samplers import DistributedBatchSampler
from fastloader._shared_list import SharedList

__all__ = [
    "DataLoader",
    "DistributedBatchSampler",
    "LoaderStats",
    "SharedList",
    "compare",
    "prepare",
]

"""What a run takes from the machine that it finds itself on."""

import ctypes
import os
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_LARGEST_BLOCK, _MOST_KEPT = 32 << 20, 256 << 20  # bytes; glibc allows no more for the first


def default_workers(device: str, *, ray: bool) -> int:
    """One if a core is idle. A worker that takes one from torch's threads stalls them all."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    busy = torch.get_num_threads() if device == "cpu" else 1
    return int(not ray and (cores or 1) > busy)


def keep_freed_memory() -> None:
    """Or glibc may return a step's tensors to the system, and every step faults them in again.

    Whether it does depends on what happens to lie at the top of the heap, and so differs by run.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)

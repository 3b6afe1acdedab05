"""Copies between the host and a device. For CUDA they go through pinned buffers.

The buffers come from torch's caching host allocator, which is what makes their reuse safe: it
hands one out again only when no tensor or array refers to it and the copies from it have finished.
"""

import torch
from torch import Tensor

HOST = torch.device("cpu")


def is_host(device: torch.device) -> bool:
    return device == HOST or device.type == "cpu"  # the first is quicker, and all but always enough


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Host `tensor` on `device`, without waiting for the stream. `tensor` may change at once."""
    if is_host(device):
        return tensor
    return _stage(tensor, device).to(device, non_blocking=device.type == "cuda")


def download(tensor: Tensor) -> Tensor:
    """`tensor` on the host. It waits for the copy, since the caller reads the result next."""
    return tensor if is_host(tensor.device) else _stage(tensor, tensor.device)


def _stage(tensor: Tensor, device: torch.device) -> Tensor:
    """A contiguous copy on the host, in the kind of memory that `device` reaches fastest."""
    pinned = device.type == "cuda"
    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
    return buffer.copy_(tensor)

"""Sparse gradients across the trainers of a process group. Only tensors travel."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist

from param_store._base.arrays import Array
from param_store._kernels import choice as kernels
from param_store._torch import devices
from param_store._torch.gradients import Gradient, TableGradient
from param_store._torch.handles import Table


class HasGradient(Protocol):
    @property
    def table(self) -> Table: ...

    @property
    def gradient(self) -> TableGradient: ...


def _device_of(group: dist.ProcessGroup) -> torch.device:
    return torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")


def of_first_rank(values: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """That rank's `values`, which have the dtype and the number of axes of this one's."""
    shape = gather(torch.tensor([0, *values.shape], device="cpu"), group)[0][1:].tolist()
    own = values if group.rank() == 0 else values.new_empty(shape)
    own = devices.upload(own, _device_of(group))
    if own.numel():
        dist.broadcast(own, dist.get_global_rank(group, 0), group)
    return devices.download(own)


def gather(values: torch.Tensor, group: dist.ProcessGroup) -> list[Array]:
    """Every rank's `values`, which have one shape."""
    values = devices.upload(values, _device_of(group))
    parts = [torch.empty_like(values) for _ in range(group.size())]
    dist.all_gather(parts, values, group)
    return [devices.download(part).numpy() for part in parts]


def average(
    tables: Sequence[HasGradient], group: dist.ProcessGroup, *, in_backward: bool = False
) -> list[Gradient | None]:
    """The mean over ranks of each table's gradient; the same bits on every rank."""
    local = [table.gradient.merged() for table in tables]
    sizes = [-1 if gradient is None else len(gradient[0]) for gradient in local]
    is_local = any(table.gradient.is_local for table in tables)
    counts = np.stack(gather(torch.tensor([*sizes, int(is_local), int(in_backward)]), group))
    if 0 < len(behind := counts[:, -1].nonzero()[0]) < len(counts):
        raise RuntimeError(
            f"ranks {behind.tolist()} ended a backward pass while the others were at their step. "
            "With dense= and process_group, each pass outside DDP's no_sync() averages the rows' "
            "gradients, so every rank must make as many"
        )
    if not counts[:, -2].any():  # they are means already
        return local
    means: list[Gradient | None] = []
    for table, gradient, lengths in zip(tables, local, counts.T[:-2], strict=True):
        if lengths.max() < 0:
            means.append(None)
            continue
        settings = table.table._settings
        longest = max(1, lengths.max())
        padded = np.zeros(longest, np.int64), np.zeros((longest, settings.dim), settings.real)
        joined = []
        for index, array in enumerate(padded):
            if gradient is not None:
                array[: len(gradient[index])] = gradient[index]
            parts = zip(gather(torch.from_numpy(array), group), lengths, strict=True)
            joined.append(np.concatenate([part[: max(0, length)] for part, length in parts]))
        ids, sums = kernels.coalesce(*joined)
        means.append((ids, sums / group.size()))
    return means

"""One call's rows in the autograd graph. Its backward leaves their summed gradients pending."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from param_store._base.arrays import Array, widen
from param_store._connection.client import TablePull
from param_store._kernels import choice as kernels
from param_store._torch import devices, tensors
from param_store._torch.gradients import Pending


class Lookup(NamedTuple):
    """The rows that one call needs, and where each of its ids finds its row."""

    pull: TablePull
    places: Tensor  # shaped like the ids; padding points one past the last row
    padded: bool
    flat_places: Array  # the same, on the host
    anchor: Tensor | None  # what joins the rows to the graph, if they take a gradient


class Pulled(torch.autograd.Function):
    """Joins pulled rows to the graph, through a scalar that stands for the table."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor | None, pending: Pending, lookup: Lookup, rows: Array
    ) -> Tensor:
        ctx.pending, ctx.ids = pending, lookup.pull.ids
        moved = devices.upload(tensors.to_tensor(rows), lookup.places.device)
        # Gradients of repeated ids are summed in float32 even where the rows are bfloat16.
        return moved.to(torch.float64 if rows.itemsize == 8 else torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.pending.add(ctx.ids, tensors.to_array(devices.download(grad)))
        return None, None, None, None


class Summed(torch.autograd.Function):
    """`Pulled` and a sum over each `group` of places in one node, on the CPU."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor | None,
        pending: Pending,
        lookup: Lookup,
        rows: Array,
        group: int,
        threads: int,
    ) -> Tensor:
        ctx.pending, ctx.lookup, ctx.group, ctx.threads = pending, lookup, group, threads
        rows = widen(rows) if rows.dtype == np.uint16 else rows
        if lookup.padded:
            rows = np.pad(rows, ((0, 1), (0, 0)))
        places = lookup.flat_places
        dtype = torch.float64 if rows.itemsize == 8 else torch.float32
        output = torch.empty(
            (len(places) // group, rows.shape[1]), dtype=dtype, device=devices.HOST
        )
        kernels.gather_rows(rows, places, group, output.numpy(), threads)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        (_, ids, _), _, padded, targets, _ = ctx.lookup
        rows = tensors.to_array(grad)
        sums = kernels.sum_rows(rows, targets, len(ids) + padded, ctx.group, ctx.threads)
        ctx.pending.add(ids, sums[: len(ids)])
        return None, None, None, None, None, None

"""A subset's part of a program's tensors, and the way back for its gradients.

The part is a copy, so that stepping other members between the two passes does its graph no harm.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_nets._math import custom_backward, kernel
from parallel_nets._storage.selection import allow_marks


def picked(stacked: Sequence[Tensor], indices: list[int]) -> list[Tensor]:
    """Copies of some members' part of each tensor, from which gradients go back with marks."""
    learning = [allow_marks(tensor) for tensor in stacked if tensor.requires_grad]
    copies = iter(_Pick.apply(indices, *learning) if learning else ())
    return [next(copies) if tensor.requires_grad else tensor[indices] for tensor in stacked]


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: list[int], *stacked: Tensor) -> tuple[Tensor, ...]:
        ctx.indices, ctx.n = indices, stacked[0].shape[0]
        ctx.set_materialize_grads(False)
        return tuple(_copied(stacked, indices) or [tensor[indices] for tensor in stacked])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        places = {member: place for place, member in enumerate(ctx.indices)}
        wholes = None
        if given and len(places) == len(ctx.indices) and not custom_backward.needs_twin(*given):
            # The kernel's sums start at positive zero, so none of these passes for a mark.
            wholes = _copied(given, [places.get(member, -1) for member in range(ctx.n)])
        found = iter(wholes or [_scattered(grad, ctx.indices, ctx.n) for grad in given])
        return None, *[None if grad is None else next(found) for grad in grads]


def _copied(sources: Sequence[Tensor], places: list[int]) -> list[Tensor] | None:
    """Those members of each source, with marks for a place of -1. None if the kernel declines."""
    targets = [source.new_empty(len(places), *source.shape[1:]) for source in sources]
    done = kernel.copy_members(kernel.TERMS, torch.get_num_threads(), places, sources, targets)
    return targets if done else None


def _scattered(grad: Tensor, indices: list[int], n: int) -> Tensor:
    index, whole = torch.tensor(indices, device="cpu"), grad.new_full((n, *grad.shape[1:]), -0.0)
    return whole.index_fill_(0, index, 0.0).index_add_(0, index, grad)

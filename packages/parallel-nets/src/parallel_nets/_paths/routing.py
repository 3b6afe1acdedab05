"""Sends each row of a batch through one member.

Rows are sorted by member. Members with similar numbers of rows form a group, which is padded to its
largest and computed in one batched call, so the work is at most about twice that of the rows alone.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from parallel_nets._base.arguments import Stack, WithTables, leaves, map_members, map_tensors
from parallel_nets._base.tables import is_table
from parallel_nets._math.layers import spread
from parallel_nets._paths.engine import Root
from parallel_nets._storage.selection import Members
from spec_core.containers import map_leaves

# Padding by this many rows costs less than another call.
_FREE_PADDING = 8
_GATHER = "and no distribution or TensorDict; call the ensemble or a subset instead"
_COUPLING = ("track_running_stats", "scale_grad_by_freq")
_BATCH_NORM = nn.BatchNorm1d.__bases__  # which synchronised and lazy ones share


def route_rows(ensemble: Root, index: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    n = ensemble._size
    index = _checked_index(index, n)
    batch = len(index)
    call = ensemble._mark_rows(args, kwargs)
    if call[0] and isinstance(call[0][0], WithTables):
        raise TypeError("route takes tensors, in tuples, lists, dicts or dataclasses, " + _GATHER)
    for leaf in leaves(call):
        if isinstance(leaf, Stack):
            raise TypeError("route takes one input for each row, [B, ...], and none per member")
        if isinstance(leaf, Tensor) and leaf.ndim and leaf.shape[0] != batch:
            raise ValueError(
                f"every tensor given to route must have a row for each of the {batch} entries of "
                f"index, got shape {list(leaf.shape)}"
            )
    everyone = Members(range(n))
    if not batch or _couples_rows(ensemble):
        output = _plain(ensemble._run(everyone, None, *call))
        position = index * batch + torch.arange(batch)
        return map_tensors(lambda y: _rows(y, n, batch)[position], output)
    counts = torch.bincount(index, minlength=n)
    order, starts = index.argsort(stable=True), counts.cumsum(0) - counts
    position = torch.empty_like(index)
    outputs, done = [], 0
    for group, width in _groups(counts.tolist()):
        slots, own = torch.arange(width), counts[group, None]
        rows = order[starts[group, None] + slots % own]  # a member is padded with its own rows
        real = (slots < own).flatten().nonzero()[:, 0]
        position[rows.flatten()[real]] = done + real
        done += rows.numel()
        inputs = map_tensors(lambda x, rows=rows: Stack(x[rows]) if x.ndim else x, call)  # type: ignore[misc]
        output = _plain(ensemble._run(everyone, None if len(group) == n else group, *inputs))
        outputs.append(map_tensors(lambda y, rows=rows: _rows(y, *rows.shape), output))  # type: ignore[misc]
    return map_members(
        lambda *parts: torch.cat(parts)[position] if isinstance(parts[0], Tensor) else parts[0],
        outputs,
    )


def _plain(output: Any) -> Any:
    def check(leaf: Any) -> Any:
        if isinstance(leaf, Distribution) or is_table(leaf):
            kind = type(leaf.empty if is_table(leaf) else leaf).__name__
            raise TypeError(f"the members return a {kind}, but route returns tensors {_GATHER}")
        return leaf

    return map_leaves(check, output, is_leaf=is_table)


def _checked_index(index: Any, n: int) -> Tensor:
    tensor = torch.as_tensor(index).cpu()
    integral = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
    if tensor.ndim != 1 or (tensor.numel() and not integral):
        raise ValueError(
            f"index must hold one integer for each row, got {tensor.dtype} {list(tensor.shape)}"
        )
    tensor = tensor.long()
    outside = tensor[(tensor < -n) | (tensor >= n)]
    if len(outside):
        raise IndexError(f"index must hold members from 0 to {n - 1}, got {int(outside[0])}")
    return tensor % n


def _couples_rows(ensemble: Root) -> bool:
    """Whether a layer takes statistics over the batch, which must then be the whole one."""
    for module in ensemble.modules():
        blueprint = vars(module).get("_blueprint")
        kind = type(module) if blueprint is None else blueprint.kind
        if blueprint and not blueprint.own.keys().isdisjoint(_COUPLING):  # some members may
            return True
        if issubclass(kind, _BATCH_NORM) and (module.training or module.running_mean is None):
            return True
        if module.training and getattr(module, "track_running_stats", False):
            return True
        if getattr(module, "scale_grad_by_freq", False):
            return True
    return False


def _groups(counts: list[int]) -> list[tuple[list[int], int]]:
    """The members of each group in ascending order, and the rows that each is padded to."""
    groups: list[tuple[list[int], int]] = []
    for member in sorted(range(len(counts)), key=lambda i: -counts[i]):
        if not counts[member]:
            break
        if not groups or groups[-1][1] > 2 * counts[member] + _FREE_PADDING:
            groups.append(([], counts[member]))
        groups[-1][0].append(member)
    return [(sorted(group), width) for group, width in groups]


def _rows(y: Tensor, n: int, rows: int) -> Tensor:
    if y.shape[1:2] != (rows,):
        raise ValueError(
            "route needs outputs with the batch as their first axis, "
            f"got shape {list(y.shape[1:])} for {rows} rows"
        )
    return spread(y, n).flatten(0, 1)

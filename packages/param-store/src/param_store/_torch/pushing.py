"""The rows' half of a step: from the gradients on the layers to one call to each shard."""

import torch
import torch.distributed as dist

from param_store._base.errors import warn
from param_store._connection.client import Client, TablePush
from param_store._connection.transport import LocalTransport
from param_store._shard.table import check_rows
from param_store._torch import distributed, gradients
from param_store._torch.gradients import Gradient
from param_store._torch.table_group import TableGroup


def step(tables: list[TableGroup], group: dist.ProcessGroup | None) -> None:
    """Uses the gradients up, even if it fails."""
    if group is None:
        merged = [table.gradient.merged() for table in tables]
    else:
        merged = distributed.average(tables, group)
    gradients.drop([table.gradient for table in tables])
    due = [(t, gradient) for t, gradient in zip(tables, merged, strict=True) if gradient]
    for table, _ in due:
        table.stepped()
    if group is None:
        _push(due)
        return
    failed = True
    try:
        # Shards get the mean from the first rank; a store in process is each rank's own.
        _push([pair for pair in due if group.rank() == 0 or is_in_process(pair[0])])
        for table, _ in due:  # so that no rank's next load passes for a late one
            table.table._client.note_change(table.table.name)
        failed = False
    finally:
        # Also the barrier that keeps any trainer from pulling before the push has landed.
        outcomes = distributed.gather(torch.tensor([int(failed)]), group)
    if ranks := [rank for rank, outcome in enumerate(outcomes) if outcome[0]]:
        raise RuntimeError(f"the push failed on rank {ranks[0]}, which has the cause")


def _push(due: list[tuple[TableGroup, Gradient]]) -> None:
    pushes: dict[Client, list[TablePush]] = {}
    for table, gradient in due:
        pushes.setdefault(table.table._client, []).append(table.push(gradient))
    for later in list(pushes.values())[1:]:  # before the first store takes its part
        for push in later:
            check_rows(push.settings, push.ids, push.grads, "gradients")
            push.settings.optimizer._with(push.options)
    for client, own_pushes in pushes.items():
        client.push(own_pushes)


def is_in_process(table: TableGroup) -> bool:
    return isinstance(table.table._client.transport, LocalTransport)


def warn_if_ranks_drift(tables: list[TableGroup], *, has_dense: bool) -> None:
    """For the first step without a process group: a trainer may join after making its optimizer."""
    if not (dist.is_available() and dist.is_initialized()) or (ranks := dist.get_world_size()) < 2:
        return
    remedy = (
        "Give StoreOptimizer process_group=torch.distributed.group.WORLD to keep them equal, or a "
        "group of this rank alone if they are meant to differ"
    )
    if own := [table.table.name for table in tables if is_in_process(table)]:
        warn(
            f"each of the {ranks} ranks trains its own copy of the tables {own}, so their rows "
            f"will differ. {remedy}"
        )
    elif has_dense and any(table.gradient.was_shown for table in tables):
        warn(
            f"each of the {ranks} ranks has its own gradients of the rows, so clipping and "
            f"GradScaler treat the ranks differently, and their parameters will differ. {remedy}"
        )

"""Makes the ranks' own copies of a table equal, as DDP does with parameters when it starts."""

import torch
import torch.distributed as dist
import xxhash

from param_store._base.arrays import raw_bytes
from param_store._connection import snapshots
from param_store._torch import distributed, table_entries, table_loading, tensors
from param_store._torch.handles import Table


def follow_first_rank(table: Table, group: dist.ProcessGroup) -> None:
    """Collective. The rows travel only if they differ."""
    entries = table_entries.write(snapshots.take(table._client, table.name))
    digest = xxhash.xxh3_64()
    for entry in entries.values():
        digest.update(raw_bytes(tensors.to_array(entry)))
    digests = distributed.gather(torch.tensor([digest.intdigest() >> 1], device="cpu"), group)
    if all(other == digests[0] for other in digests):
        return
    first = {key: distributed.of_first_rank(entry, group) for key, entry in entries.items()}
    if digests[group.rank()] != digests[0]:
        table_loading.load(table, first, is_copy=False)

"""`SharedList`."""

import pickle
import threading
from pathlib import Path

import pytest
import torch

from fastloader import DataLoader, SharedList
from helpers import assert_same


def test_shared_list_reads_like_a_list():
    items = [{"a": 1}, "text", None, b"bytes", torch.arange(6)[2:4]]
    shared = SharedList(iter(items))
    assert_same(list(shared), items)
    assert_same([shared[-1], shared[1:4:2]], [items[-1], items[1:4:2]])
    assert_same(list(pickle.loads(pickle.dumps(shared))), items)
    assert list(SharedList([])) == []
    with pytest.raises(IndexError, match="5 items"):
        shared[5]
    with pytest.raises(TypeError, match=r"items\[1\]"):
        SharedList([0, threading.Lock()])


@pytest.mark.slow
def test_shared_list_keeps_a_workers_private_memory_flat():
    def private_kb(_):
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))

    records = SharedList({"path": f"{i}.jpg", "label": i} for i in range(1_000_000))
    batches = [range(start, start + 10_000, 10) for start in range(0, 1_000_000, 10_000)]
    sizes = list(DataLoader(records, batch_sampler=batches, num_workers=1, collate_fn=private_kb))
    assert max(sizes) - sizes[2] < 10_000  # a list of the same records takes over 250 MB

"""A native table under a real limit on the address space."""

import subprocess
import sys

import pytest

SHORT_OF_MEMORY = """
import resource, sys, pytest, torch, param_store as ps
from param_store._shard.table import ShardTable

def mapped():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * resource.getpagesize()

def starved(self, extra, reserve=ShardTable.reserve):
    "Only the table is short of memory, so that no other allocation can be the one that fails."
    before, limits = mapped(), resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (before + room, limits[1]))
    try:
        reserve(self, extra)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        kept.append(mapped() - before)

def look():
    dump = store._client.dump(0)
    return [(message.header, [a.tobytes() for a in message.arrays]) for message in dump]

dim, count, room = map(int, sys.argv[1:])
store, kept = ps.connect(), []
assert ps.backend() != "reference"
table = store.table("t", dim, ps.optim.SGD(1), "zeros")
table.push(range(100), torch.ones(100, dim))
before, ids, ones = look(), torch.arange(count), torch.ones(count, dim)
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(ShardTable, "reserve", starved)
    for call in table.push, table.assign, lambda ids, _: table.pull(ids):
        with pytest.raises(MemoryError):
            call(ids, ones)
        assert look() == before
    assert len(kept) == 3 and max(kept) < 2**22, kept
    table.push(range(200), torch.ones(200, dim))  # what fits still works
table.push(ids, ones)
assert (len(table), table.step) == (count, 3)
assert table.pull(ids)[:, -1].tolist() == [-3] * 100 + [-2] * 100 + [-1] * (count - 200)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, and RLIMIT_AS to be enforced")
@pytest.mark.parametrize(
    ("dim", "count", "room"),
    [(1000, 20_000, 2**20), (1000, 20_000, 48 * 2**20), (1, 900_000, 8 * 2**20)],
    ids=["the first new chunk", "a later chunk", "the index"],
)
@pytest.mark.slow
def test_a_native_table_that_cannot_grow_is_unchanged_and_usable(dim, count, room):
    subprocess.run(
        [sys.executable, "-c", SHORT_OF_MEMORY, *map(str, (dim, count, room))], check=True
    )

"""The kernels behind a layer's forward, on every backend."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import param_store as ps
from param_store._kernels import choice as kernels


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("group", [1, 2, 5])
def test_gather_rows_sums_each_group_in_order(backend, dtype, group):
    rng = np.random.default_rng(0)
    for dim in (1, 3, 8, 17, 64, 67):
        rows = rng.normal(size=(11, dim)).astype(dtype)
        rows[0, 0], rows[1, 0] = -0.0, np.inf
        rows.flags.writeable = False  # as a shard's reply is
        for bags in (0, 1, 23):
            sources = rng.integers(len(rows), size=bags * group)
            memory = np.full((bags + 2, dim), np.nan, dtype)
            kernels.gather_rows(rows, sources, group, memory[1:-1])
            expected = rows[sources].reshape(bags, group, dim).cumsum(axis=1)[:, -1]
            assert memory[1:-1].tobytes() == expected.tobytes()
            assert np.isnan(memory[[0, -1]]).all()


def train(threads, dtype):
    """Steps large enough to be shared among threads, with new rows in each."""
    torch.set_num_threads(threads)
    generator = torch.Generator().manual_seed(0)
    table = ps.connect().table("t", dim=50, optimizer=ps.optim.Adam(lr=0.1), dtype=dtype)
    layer, outputs = ps.EmbeddingBag(table, mode="sum"), []
    optimizer = ps.StoreOptimizer(layer)
    for _ in range(3):
        ids = torch.randint(20_000, (2001, 3), generator=generator)
        outputs.append(layer(ids))
        outputs[-1].backward(torch.randn(2001, 50, generator=generator).to(dtype))
        optimizer.step()
        table.push(ids[:, 0] + 15_000, torch.randn(2001, 50, generator=generator))
    return outputs, table.pull(torch.arange(35_000), create=False), len(table)


@pytest.fixture
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_restore_threads")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_no_result_depends_on_the_thread_count(dtype):
    expected = train(1, dtype)
    for threads in (2, 3):
        torch.testing.assert_close(train(threads, dtype), expected, rtol=0, atol=0)


# Only Linux has /proc, and only there do the kernels use threads.
COUNT_THREADS = """
import os, sys
count = lambda: len(os.listdir("/proc/self/task")) if sys.platform == "linux" else None
"""


@pytest.mark.slow
def test_threads_are_torchs_own_and_a_forked_child_does_not_wait_for_them():
    script = """
import os, numpy as np, torch, param_store as ps
torch.set_num_threads(3)
table, ids = ps.connect().table("t", dim=64), np.arange(20_000)
before = count()
rows = table.pull(ids).numpy()
after = count()
torch.ones(10**6).sum()
if sys.platform == "linux":
    assert (after - before, count()) == (2, after), (before, after, count())
if not os.fork():
    os._exit(int(not np.array_equal(table.pull(ids).numpy(), rows)))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", COUNT_THREADS + script], check=True, timeout=120)


@pytest.mark.slow
def test_a_child_forked_before_the_import_does_not_wait_for_its_parents_threads():
    script = """
import os, signal, sys, numpy as np, torch
torch.set_num_threads(3)
before = count()
torch.ones(10**6).sum()
assert (sys.platform != "linux" or count() > before) and "param_store" not in sys.modules
if not os.fork():
    import param_store as ps
    table = ps.connect().table("t", dim=64, initializer="ones")
    assert ps.backend() != "reference" and torch.get_num_threads() == 3
    signal.alarm(60)
    os._exit(int(not (table.pull(np.arange(20_000)).numpy() == 1).all()))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", COUNT_THREADS + script], check=True, timeout=240)

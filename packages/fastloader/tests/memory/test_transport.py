"""What travels in slots, and who owns it."""

import dataclasses
import errno
import multiprocessing
import os
import resource
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from fastloader import DataLoader
from helpers import Calls, assert_same, in_slot, segments

BIG = 10_000  # float32s: enough to stay in a slot


@dataclasses.dataclass
class Record:
    tensor: torch.Tensor
    array: np.ndarray
    text: str


class Tagged(torch.Tensor):
    pass


def filled(index, size=BIG):
    return torch.full((size,), float(index))


@pytest.mark.parametrize("collate", [None, lambda batch: default_collate(batch)])
def test_large_tensors_arrive_in_slots_and_small_ones_do_not_hold_them(collate):
    dataset = Calls(40, lambda i: (filled(i), i))
    seen = []
    for images, labels in DataLoader(dataset, 2, num_workers=1, collate_fn=collate):
        seen += labels.tolist()
        assert in_slot(images)
        assert not in_slot(labels)
        assert torch.equal(images[:, -1], labels.float())
        assert len(segments()) <= 6
    assert seen == list(range(40))


@pytest.mark.parametrize("shared", [True, False])
def test_objects_of_growing_size(shared):
    def make(i):
        return Record(filled(i, BIG * (1 + i)), np.full(BIG + i, i), "x" * 50_000 * i)

    loader = DataLoader(Calls(12, make), None, num_workers=2, use_shared_memory=shared)
    for i, record in zip(range(12), list(loader), strict=True):
        assert_same(vars(record), vars(make(i)))
        assert in_slot(record.tensor) == in_slot(record.array) == shared


def test_unusual_tensors_and_arrays_survive():
    same = torch.ones(2)
    plain = [
        torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.rand(3).requires_grad_(),
        torch.rand(3).as_subclass(Tagged),
        same,
        same,
        torch.rand(4, 4)[::2, 1],
        torch.rand(2, dtype=torch.complex64).conj(),
        torch.nn.Parameter(torch.rand(2)),
        np.asfortranarray(np.random.rand(2, 3)),
        np.array(["a", "bc"]),
        np.array([None, 1]),
        np.zeros((0, 3)),
    ]
    (got,) = DataLoader([0], num_workers=1, collate_fn=lambda _: plain)
    assert_same(got, plain)
    assert got[0].stride() == plain[0].stride()
    assert got[1].requires_grad
    assert got[3] is got[4]
    assert got[8].strides == plain[8].strides


@pytest.mark.parametrize("workers", [0, 2])
def test_a_view_of_a_batch_is_never_overwritten(workers):
    loader = DataLoader(Calls(60, lambda i: filled(i, 300_000)), num_workers=workers)
    views = [batch[0, :3].numpy()[1:] for batch in loader]
    del loader
    assert [view.tolist() for view in views] == [[i, i] for i in range(60)]
    views[0][:] = 7
    del views
    assert not segments()


def test_a_forked_child_keeps_the_batch_that_its_parent_drops():
    go = multiprocessing.Event()

    def check(batch):
        go.wait(30)
        os._exit(0 if torch.equal(batch, filled(0)) else 1)

    iterator = iter(DataLoader(Calls(40, filled), None, num_workers=1))
    batch = next(iterator)
    address = batch.data_ptr()
    child = multiprocessing.get_context("fork").Process(target=check, args=(batch,))
    child.start()
    del batch
    during = [next(iterator).data_ptr() for _ in range(20)]
    go.set()
    child.join()
    assert child.exitcode == 0
    assert address not in during
    kept = list(iterator)
    assert address in [batch.data_ptr() for batch in kept]


def test_keeping_masks_does_not_hold_on_to_much_larger_images():
    dataset = Calls(2, lambda i: (filled(i, 40 * BIG), filled(i, 10 * BIG), filled(i)))
    places = [[in_slot(field) for field in batch] for batch in DataLoader(dataset, num_workers=1)]
    assert places == [[True, True, False]] * 2


def test_long_tasks_and_long_answers_do_not_block_each_other():
    keys = [str(i) * 1_000_000 for i in range(6)]
    dataset = Calls(0, lambda key: key)
    assert (
        list(DataLoader(dataset, None, sampler=keys, num_workers=1, use_shared_memory=False))
        == keys
    )


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.slow
def test_100_000_batches_can_be_kept_with_256_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        before, dataset = resident_bytes(), Calls(100_000, lambda i: filled(i, 1000))
        kept = list(DataLoader(dataset, None, num_workers=2, prefetch_factor=64))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert resident_bytes() - before < 1.3 * 100_000 * 4000
    assert [batch[-1].item() for batch in kept] == list(range(100_000))


@pytest.mark.parametrize("seed", [None, 0])
def test_memory_is_flat_over_100_epochs(seed):
    loader = DataLoader(
        Calls(8, filled), 2, True, num_workers=2, persistent_workers=True, seed=seed
    )
    tracemalloc.start()
    sizes = [len(list(loader)) and tracemalloc.get_traced_memory()[0] for _ in range(100)]
    tracemalloc.stop()
    assert all(sizes)
    assert sizes[-1] - sizes[20] < 100_000
    assert len(segments()) < 50


def test_a_python_without_memfd_create_still_gets_one(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert in_slot(next(iter(DataLoader(Calls(1, filled), None, num_workers=1))))


@pytest.mark.parametrize("create", [None, lambda *_: -1], ids=["absent", "refused"])
def test_without_memfd_a_temporary_file_serves(monkeypatch, create):
    monkeypatch.setattr("fastloader._memory.shared_files._memfd_create", create)
    assert_same(list(DataLoader(Calls(9, filled), None, num_workers=2)), [*map(filled, range(9))])


def test_a_full_disk_gives_one_warning_and_the_same_batches(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("fastloader._memory.shared_files._memfd_create", None)
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.warns(RuntimeWarning, match="no room") as caught:
        got = list(DataLoader(Calls(9, filled), None, num_workers=2))
    assert len([w for w in caught if w.category is RuntimeWarning]) == 1
    assert_same(got, [*map(filled, range(9))])

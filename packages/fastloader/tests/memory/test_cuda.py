"""Pinned slots: the bookkeeping against a stand-in for the CUDA runtime, and the rest on a GPU."""

import contextlib
import gc
from pathlib import Path

import numpy as np
import pytest
import torch

from fastloader import DataLoader
from fastloader._batches.staging import _pin_slots
from fastloader._memory.pinning import SlotPinner
from helpers import assert_same

ROWS = torch.arange(200 * 2.0**15).view(200, -1)  # smaller batches are copied out of their slots


class Runtime:
    def __init__(self):
        self.pinned, self.calls, self.error, self.unmapped_first = {}, 0, 0, False

    def cudaHostRegister(self, address, size, flags):
        self.calls += 1
        if not self.error:
            assert address not in self.pinned
            self.pinned[address] = size
        return self.error

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        ranges = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines()]
        bounds = [[int(end, 16) for end in span.split("-")] for span in ranges]
        self.unmapped_first |= not any(start <= address < stop for start, stop in bounds)

    def holds(self, tensor):
        return any(0 <= tensor.data_ptr() - at < size for at, size in self.pinned.items())


@pytest.fixture
def runtime(monkeypatch):
    runtime = Runtime()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return runtime


def test_a_slot_is_pinned_once_and_unpinned_before_it_is_unmapped(runtime):
    pinner, inside = SlotPinner(torch.device("cuda")), []
    for batch in DataLoader(ROWS, 2, num_workers=2):
        _pin_slots(pinner, {"x": batch, "name": "text", "own": torch.ones(3)})
        inside.append(runtime.holds(batch))
    assert inside[2:] == [True] * 98  # a worker learns the size of a slot from its first batch
    assert runtime.calls <= 10
    del batch
    gc.collect()
    assert (runtime.pinned, runtime.unmapped_first) == ({}, False)


def test_pinned_memory_never_reaches_the_caller(runtime):
    pinner = SlotPinner(torch.device("cuda"))
    for number, batch in enumerate(DataLoader(ROWS[:40], 2, num_workers=1)):
        _pin_slots(pinner, [batch, np.zeros(1)] if number == 10 else [batch])
        if number >= 2:
            assert bool(runtime.pinned) == (number < 10)
    assert number == 19


def test_a_failure_to_pin_warns_once(runtime):
    pinner, runtime.error = SlotPinner(torch.device("cuda")), 2
    batches = list(DataLoader(ROWS[:8], 2, num_workers=1))
    with pytest.warns(UserWarning, match="CUDA error 2"):
        pinner.pin(batches)
    pinner.pin(batches)
    assert runtime.calls == 1


@pytest.mark.cuda
@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_reach_a_busy_gpu_intact(workers, pin_memory):
    loader = DataLoader(ROWS, 2, num_workers=workers, pin_memory=pin_memory, device="cuda")
    busy, copies = torch.ones(4096, 4096, device="cuda"), []
    for batch in loader:
        busy @ busy
        copies.append(batch.clone())
    assert torch.equal(torch.cat(copies).cpu(), ROWS)


@pytest.mark.cuda
def test_slots_are_really_pinned():
    pinner = SlotPinner(torch.device("cuda"))
    *_, batch = DataLoader(ROWS[:8], 2, num_workers=1)
    pinner.pin([batch])
    assert batch.is_pinned()


@pytest.mark.cuda
def test_a_callers_copy_may_outlive_a_pinned_batch():
    busy, copies = torch.ones(4096, 4096, device="cuda"), []
    for batch in DataLoader(ROWS, 2, num_workers=2, pin_memory=True):
        assert batch.is_pinned()
        busy @ busy
        copies.append(batch.to("cuda", non_blocking=True))
    assert torch.equal(torch.cat(copies).cpu(), ROWS)


@pytest.mark.cuda
def test_tensors_on_the_gpu_are_gathered_there():
    x = torch.rand(500, 7, device="cuda")
    dataset = torch.utils.data.TensorDataset(x, torch.arange(500))
    for each in (dataset, dataset + torch.utils.data.Subset(dataset, range(-99, 0))):
        torch.manual_seed(0)
        want = list(torch.utils.data.DataLoader(each, 128, True))
        torch.manual_seed(0)
        assert_same(list(DataLoader(each, 128, True)), want)
    with pytest.raises(IndexError):  # and not a failed assertion on the device
        list(DataLoader(x, batch_sampler=[[0, 500]]))

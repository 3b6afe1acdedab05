"""With a seed, workers run ahead of a late batch, and into the next epoch."""

import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import (
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fastloader import DataLoader
from helpers import Calls, assert_same, epochs

pytestmark = pytest.mark.usefixtures("start_method")


@pytest.mark.slow
def test_other_workers_go_on_while_one_is_held_up():
    reached = multiprocessing.Event()

    def load(index):
        if index == 9:  # beyond the 4 batches that are asked for at first
            reached.set()
        return reached.wait(30) if index == 0 else True

    assert list(DataLoader(Calls(12, load), None, num_workers=2, seed=0)) == [True] * 12


CHANGES = {
    "list": (lambda: list(range(6)), lambda sampler: sampler.indices.reverse()),
    "subset": (lambda: SubsetRandomSampler(np.arange(6)), lambda sampler: sampler.indices.fill(2)),
    "weights": (lambda: WeightedRandomSampler([1] * 6, 6), lambda s: s.weights[1:].zero_()),
    "generator": (
        lambda: RandomSampler(range(6), generator=torch.Generator()),
        lambda sampler: sampler.generator.manual_seed(5),
    ),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_early_work_is_dropped_if_the_sampler_changes(kind):
    make, change = CHANGES[kind]

    def run(workers):
        loaded = multiprocessing.Semaphore(0)
        dataset = Calls(6, lambda index: loaded.release() or int(index))
        options = {"num_workers": workers, "persistent_workers": True, "seed": 0}
        loader = DataLoader(dataset, sampler=make(), **options)
        first = list(loader)
        assert all(loaded.acquire(timeout=30) for _ in range(6 + 2 * workers))
        change(loader.sampler)
        return [first, *epochs(loader, 2)]

    assert_same(run(1), run(0))


def test_a_sampler_that_fails_early_does_not_spoil_this_epoch():
    sampler = WeightedRandomSampler([1] * 9, 9)
    loader = DataLoader(range(9), sampler=sampler, num_workers=1, persistent_workers=True, seed=0)
    iterator = iter(loader)
    next(iterator)
    sampler.weights.zero_()
    assert len(list(iterator)) == 8
    with pytest.raises(RuntimeError, match="multinomial"):
        list(loader)


def test_persistent_workers_run_into_the_next_epoch():
    loaded = multiprocessing.Semaphore(0)
    dataset = Calls(6, lambda index: loaded.release() or index)
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True, seed=0)
    assert len(list(loader)) == 6
    assert all(loaded.acquire(timeout=30) for _ in range(6 + 4))
    dataset.length = 2  # the plan has changed, so the work is thrown away
    assert torch.cat(list(loader)).tolist() == [0, 1]


def test_breaking_off_near_the_end_leaves_no_batches_behind():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True, seed=0)
    for _ in range(10):
        iterator = iter(loader)
        assert [next(iterator).item() for _ in range(3)] == [0, 1, 2]
    assert len(iterator._pool.answers) <= 2


def test_early_work_is_used_and_not_done_again():
    loads = iter(range(99))
    dataset = Calls(6, lambda _: next(loads))
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True, seed=0)
    assert [*loader, *loader] == list(range(12))

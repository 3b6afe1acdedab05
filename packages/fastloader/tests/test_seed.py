"""`seed=N`: batches that do not depend on the workers."""

import multiprocessing
import os
import pickle
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fastloader import DataLoader, DistributedBatchSampler
from helpers import Calls, Noisy, NoisyStream, assert_same, epochs, noise, seed_all

N = 150  # at batch size 2, more than one chunk of the order
ORDERS = {
    "sequential": lambda: {"batch_size": 2},
    "shuffled": lambda: {"batch_size": 2, "shuffle": True},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "list": lambda: {"batch_size": 2, "sampler": [5, 3, 8]},
    "weighted": lambda: {"batch_size": 2, "sampler": WeightedRandomSampler(range(N), N)},
    "generator": lambda: {"sampler": SubsetRandomSampler(range(9), torch.Generator())},
    "distributed": lambda: {"batch_size": 2, "sampler": DistributedSampler(range(N), 2, 1)},
    "paddle": lambda: {"batch_sampler": DistributedBatchSampler(range(N), 8, 2, 1, True)},
}


@pytest.mark.parametrize("order", ORDERS)
def test_any_worker_count_gives_the_same_batches(order):
    want = epochs(DataLoader(Noisy(N), seed=3, **ORDERS[order]()), 3)
    for workers, persistent in [(1, False), (2, True), (4, True)]:
        seed_all(workers)
        options = {"num_workers": workers, "persistent_workers": persistent, **ORDERS[order]()}
        assert_same(epochs(DataLoader(Noisy(N), seed=3, **options), 3), want)


def test_draws_differ_by_seed_epoch_rank_batch_and_generator(monkeypatch):
    def draws(seed):
        batches = [b for epoch in epochs(DataLoader(Noisy(5), seed=seed), 2) for b in epoch]
        return [round(field.flatten()[0].item(), 6) for batch in batches for field in batch[1:]]

    values = draws(0) + draws(1)
    monkeypatch.setattr("fastloader._loader.world", lambda: (2, 1))
    values += draws(0)
    assert len(set(values)) == len(values) == 90


def test_the_order_changes_with_seed_and_epoch():
    loaders = [DataLoader(range(30), 30, shuffle=True, seed=seed) for seed in (0, 1)]
    orders = [tuple(next(iter(loader)).tolist()) for loader in loaders for _ in range(2)]
    assert len(set(orders)) == 4
    assert all(sorted(order) == list(range(30)) for order in orders)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Noisy(9), NoisyStream(9)])
def test_the_callers_generators_are_left_alone(dataset, workers):
    seed_all(1)
    want = noise()
    seed_all(1)
    sampler = SubsetRandomSampler(range(9)) if isinstance(dataset, Noisy) else None
    epochs(DataLoader(dataset, 2, sampler=sampler, num_workers=workers, seed=0), 2)
    assert_same(noise(), want)


@pytest.mark.parametrize("workers", [0, 2])
def test_iterable_datasets_repeat(workers):
    want = epochs(DataLoader(NoisyStream(9), 2, num_workers=workers, seed=0), 2)
    loader = DataLoader(NoisyStream(9), 2, num_workers=workers, seed=0, persistent_workers=True)
    assert_same(epochs(loader, 2), want)
    assert not torch.equal(want[0][0][1], want[1][0][1])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("order", ["sequential", "shuffled", "list", "weighted", "distributed"])
def test_the_epoch_can_be_set_until_the_first_batch(order, workers):
    want = epochs(DataLoader(Noisy(N), seed=3, **ORDERS[order]()), 4)
    options = {"num_workers": workers, "persistent_workers": True, **ORDERS[order]()}
    loader = DataLoader(Noisy(N), seed=3, **options)
    iterator = iter(loader)
    loader.sampler.set_epoch(2)
    assert_same(list(iterator), want[2])
    assert_same(list(loader), want[3])
    for set_epoch in (loader.set_epoch, loader.sampler.set_epoch):
        set_epoch(0)
        assert_same(next(iter(loader)), want[0][0])
    loader.sampler.set_epoch(0)
    assert_same(epochs(loader, 2), want[:2])


def test_other_workers_go_on_while_one_is_held_up():
    reached = multiprocessing.Event()

    def load(index):
        if index == 9:  # beyond the 4 batches that are asked for at first
            reached.set()
        return reached.wait(30) if index == 0 else True

    assert all(DataLoader(Calls(12, load), num_workers=2, seed=0))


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


@pytest.mark.parametrize("options", [{"seed": 0}, {"num_workers": 2, "worker_type": "thread"}])
@pytest.mark.parametrize("buffer", [[0], np.zeros(1, int), torch.zeros(1, dtype=torch.int64)])
def test_a_batch_sampler_may_reuse_its_buffer(buffer, options):
    def batches():
        for buffer[0] in range(20):
            yield buffer

    loader = DataLoader(range(20), batch_sampler=batches(), **options)
    assert [batch.item() for batch in loader] == list(range(20))


def test_persistent_workers_run_into_the_next_epoch():
    loaded = multiprocessing.Semaphore(0)
    dataset = Calls(6, lambda index: loaded.release() or index)
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True, seed=0)
    assert len(list(loader)) == 6
    assert all(loaded.acquire(timeout=30) for _ in range(6 + 4))
    dataset.length = 2  # the plan has changed, so the work is thrown away
    assert torch.cat(list(loader)).tolist() == [0, 1]


def test_a_dead_worker_is_replaced_and_its_batch_redone(tmp_path):
    def load(index):
        if index == 5 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index, *noise()

    loader = DataLoader(Calls(20, load), 2, num_workers=2, persistent_workers=True, seed=1)
    with pytest.warns(RuntimeWarning, match=r"(?s)SIGKILL.*redoes") as caught:
        got = epochs(loader, 2)
    assert len([w for w in caught if w.category is RuntimeWarning]) == loader.stats().restarts == 1
    assert_same(got, epochs(DataLoader(Noisy(20), 2, seed=1), 2))


def test_a_batch_that_always_kills_is_given_up():
    dataset = Calls(8, lambda index: os.kill(os.getpid(), signal.SIGKILL) if index == 5 else index)
    loader = DataLoader(dataset, 2, num_workers=2, seed=1)
    with (
        pytest.warns(RuntimeWarning, match="redoes"),
        pytest.raises(RuntimeError, match=r"(?s)SIGKILL.*indices \[4, 5\]"),
    ):
        list(loader)
    assert loader.stats().restarts == 2


def test_breaking_off_near_the_end_leaves_no_batches_behind():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True, seed=0)
    for _ in range(10):
        iterator = iter(loader)
        assert [next(iterator).item() for _ in range(3)] == [0, 1, 2]
    assert len(iterator._pool.answers) <= 2


def test_a_copy_of_a_loader_goes_its_own_way():
    loader = DataLoader(Noisy(6), 2, sampler=DistributedSampler(range(6), 1, 0), seed=0)
    first = list(loader)
    clone = pickle.loads(pickle.dumps(loader))
    clone.sampler.set_epoch(0)
    assert (clone.sampler.epoch, loader.state_dict()["epoch"]) == (0, 1)
    assert_same(epochs(clone, 2), [first, list(loader)])

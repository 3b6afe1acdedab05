"""`seed=N`: batches that do not depend on the workers."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DistributedSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fastloader import DataLoader, DistributedBatchSampler
from helpers import Noisy, NoisyStream, assert_same, epochs, noise, seed_all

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
@pytest.mark.slow
def test_any_worker_count_gives_the_same_batches(order):
    want = epochs(DataLoader(Noisy(N), seed=3, **ORDERS[order]()), 3)
    assert all(want)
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
    assert all(epochs(DataLoader(dataset, 2, sampler=sampler, num_workers=workers, seed=0), 2))
    assert_same(noise(), want)


@pytest.mark.parametrize("workers", [0, 2])
def test_iterable_datasets_repeat(workers):
    want = epochs(DataLoader(NoisyStream(9), 2, num_workers=workers, seed=0), 2)
    loader = DataLoader(NoisyStream(9), 2, num_workers=workers, seed=0, persistent_workers=True)
    assert_same(epochs(loader, 2), want)
    assert not torch.equal(want[0][0][1], want[1][0][1])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("order", ["sequential", "shuffled", "list", "weighted", "distributed"])
@pytest.mark.slow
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


@pytest.mark.parametrize("options", [{"seed": 0}, {"num_workers": 2, "worker_type": "thread"}])
@pytest.mark.parametrize("buffer", [[0], np.zeros(1, int), torch.zeros(1, dtype=torch.int64)])
def test_a_batch_sampler_may_reuse_its_buffer(buffer, options):
    def batches():
        for buffer[0] in range(20):
            yield buffer

    loader = DataLoader(range(20), batch_sampler=batches(), **options)
    assert [batch.item() for batch in loader] == list(range(20))


def test_a_copy_of_a_loader_goes_its_own_way():
    loader = DataLoader(Noisy(6), 2, sampler=DistributedSampler(range(6), 1, 0), seed=0)
    first = list(loader)
    clone = pickle.loads(pickle.dumps(loader))
    clone.sampler.set_epoch(0)
    assert (clone.sampler.epoch, loader.state_dict()["epoch"]) == (0, 1)
    assert_same(epochs(clone, 2), [first, list(loader)])

"""torch's samplers drawn as tensors: the same indices, and the same generators after each batch."""

import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data

from fastloader import DataLoader
from fastloader._position import drawing
from helpers import Calls, assert_same, epochs, outcome

SAMPLERS = {
    "sequential": lambda r, d, g: data.SequentialSampler(d),
    "random": lambda r, d, g: data.RandomSampler(d, generator=g),
    "more or fewer": lambda r, d, g: data.RandomSampler(d, False, r.randint(1, 3 * len(d)), g),
    "replacement": lambda r, d, g: data.RandomSampler(d, True, r.choice([None, 64, 333]), g),
    "subset": lambda r, d, g: data.SubsetRandomSampler(
        r.choice([list, tuple, np.array, torch.tensor])(r.choices(range(-1, len(d)), k=50)), g
    ),
    "long subset": lambda r, d, g: data.SubsetRandomSampler(r.choices(range(len(d)), k=1500), g),
    "weighted": lambda r, d, g: data.WeightedRandomSampler(
        [r.random() for _ in range(len(d))], r.randint(1, len(d)), r.random() < 0.5, g
    ),
    "distributed": lambda r, d, g: data.DistributedSampler(
        d, n := r.randint(1, 5), r.randrange(n), r.random() < 0.7, r.randrange(9), r.random() < 0.5
    ),
}


def make(kind, name, case, **options):
    rng = random.Random(case)
    length = rng.choice([1, 2, 32, 96, 101, 600])
    dataset = torch.arange(length) if case % 4 else Calls(length, repr)
    generator = rng.choice([None, torch.Generator().manual_seed(case), torch.default_generator])
    sampler = SAMPLERS[name](rng, dataset, generator)
    size = rng.choice([50, 300] if name == "long subset" else [2, 5, 32, 48, 700])
    return kind(dataset, size, sampler=sampler, drop_last=rng.random() < 0.4, **options), generator


def story(kind, name, case):
    """Two epochs, with a draw from the sampler's generator after every step."""
    torch.manual_seed(case)
    loader, generator = make(kind, name, case)
    told = []
    for epoch in range(2):
        if name == "distributed":
            loader.sampler.set_epoch(epoch)
        batches = iter(loader)
        for _ in range(len(loader) + 1):
            told += [torch.rand(1, generator=generator), outcome(partial(next, batches))]
    return told, torch.get_rng_state(), generator and generator.get_state()


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr(drawing, "_RUN", 64)


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_draws_are_torchs(name):
    for case in range(40):
        assert drawing.is_mirrored(make(DataLoader, name, case)[0].batch_sampler)
        assert_same(story(DataLoader, name, case), story(data.DataLoader, name, case))


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_seeded_order_is_the_one_that_torchs_sampler_gives(name, monkeypatch):
    def orders():
        torch.manual_seed(0)
        return [epochs(make(DataLoader, name, case, seed=case)[0], 2) for case in range(30)]

    got = orders()
    monkeypatch.setattr(drawing, "is_mirrored", lambda _: False)
    assert_same(got, orders())


def both(run):
    torch.manual_seed(0)
    want = outcome(partial(run, data.DataLoader))
    torch.manual_seed(0)
    assert_same(outcome(partial(run, DataLoader)), want)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_batch_size_may_change_between_batches(drop_last):
    def run(kind):
        loader, told = kind(torch.arange(99), 2, True, drop_last=drop_last), []
        for batch in loader:
            told.append(batch)
            loader.batch_sampler.batch_size += len(told) % 2
        return told

    both(run)


@pytest.mark.parametrize("name", ["sequential", "random", "replacement", "distributed"])
@pytest.mark.parametrize("length", [0, 7, 23])
@pytest.mark.parametrize("at", [0, 2])
def test_a_dataset_may_change_its_length(name, length, at):
    def run(kind, case):
        dataset = Calls(20, int)
        batches = iter(kind(dataset, 3, sampler=SAMPLERS[name](random.Random(case), dataset, None)))
        told = [next(batches) for _ in range(at)]
        dataset.length = length
        return told + list(batches)

    for case in range(6):
        both(partial(run, case=case))


def test_subclasses_and_patches_draw_for_themselves(monkeypatch):
    class Fewer(data.RandomSampler):
        def __iter__(self):
            return (i for i in super().__iter__() if i % 3)

    x = torch.arange(20)
    both(lambda kind: list(kind(x, 4, sampler=Fewer(x))))
    both(lambda kind: list(kind({"a": 1, "b": 2}, 2, sampler=data.SubsetRandomSampler("ab"))))
    monkeypatch.setattr(data.RandomSampler, "__iter__", lambda _: iter([3, 1]))
    both(lambda kind: list(kind(x, 4, True)))
    monkeypatch.setattr(data.BatchSampler, "__iter__", lambda _: iter([[5]]))
    both(lambda kind: list(kind(x, 4)))


MEMORY = """
import resource, torch, fastloader
rows = torch.zeros(10_000_000, dtype=torch.uint8).add_(1)
list(fastloader.DataLoader(rows[:99], 9, True))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
loader = fastloader.DataLoader(rows, 4096, True, generator=torch.Generator())
assert sum(len(batch) for _ in range(2) for batch in loader) == 2 * len(rows)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / len(rows))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
@pytest.mark.slow
def test_ten_million_rows_take_one_index_of_memory():
    bytes_a_row = float(subprocess.check_output([sys.executable, "-c", MEMORY]))
    assert bytes_a_row < 10

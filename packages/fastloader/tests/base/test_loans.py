"""`seed=N` beside other threads, which share the global generators."""

import queue
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch
from torch.utils.data import (
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import forms
from fastloader import DataLoader
from fastloader._base import seeds
from helpers import Calls, assert_same, noise


def slow(index):
    time.sleep(0.002)
    return index, *noise()


@contextmanager
def beside(action):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.001):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
def test_a_thread_that_draws_is_reported(draw):
    with beside(draw), pytest.warns(RuntimeWarning, match="another thread draws"):
        list(DataLoader(Calls(200, slow), 8, seed=0))


def test_a_thread_that_does_not_draw_changes_nothing():
    want = list(DataLoader(Calls(40, slow), 8, seed=0))
    with beside(int):
        assert_same(list(DataLoader(Calls(40, slow), 8, seed=0)), want)


def test_a_busy_main_thread_is_reported_even_if_it_is_not_caught_drawing(monkeypatch):
    monkeypatch.setattr("fastloader._base.loans._main_borrowed_at", -100.0)
    monkeypatch.setattr("fastloader._base.loans._BUSY_SHARE", 0.0)  # the machine may be loaded
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="error"):
        loading = pool.submit(list, DataLoader(Calls(200, slow), 4, seed=0))
        while not loading.done():
            pass
    with pytest.raises(RuntimeWarning, match="main thread"):
        loading.result()


def test_seeded_loaders_in_several_threads_take_turns():
    def load(seed):
        return list(DataLoader(Calls(40, slow), 4, seed=seed))

    want = [load(seed) for seed in range(3)]
    before = torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        others = pool.map(load, (1, 2))
        assert_same([load(0), *others], want)
    assert torch.equal(torch.get_rng_state(), before)


class Fed(IterableDataset):
    """Adds its own draws to the batches of `source`, which a thread loads if there is a queue."""

    def __init__(self, source, items=None):
        self.source, self.items = source, items

    def feed(self):
        try:
            for batch in self.source:
                self.items.put(batch)
        finally:
            self.items.put(None)

    def __iter__(self):
        batches = self.source
        if self.items is not None:
            threading.Thread(target=self.feed, daemon=True).start()
            batches = iter(self.items.get, None)
        for batch in batches:
            yield batch, *noise()


class Polled(queue.Queue):
    def get(self):
        while True:
            with suppress(queue.Empty):
                return super().get(timeout=0.02)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("kind", [queue.Queue, lambda: queue.Queue(1), queue.SimpleQueue, Polled])
@pytest.mark.slow
def test_a_stream_that_waits_for_another_threads_loader_lets_it_go_first(kind, depth):
    def load(kind):
        loader = DataLoader(Calls(40, slow), 2, seed=0)
        for seed in range(depth):
            loader = DataLoader(Fed(loader, kind()), 2, collate_fn=list, seed=seed)
        return list(loader)

    want, before, started = load(lambda: None), torch.get_rng_state(), time.monotonic()
    assert_same(load(kind), want)
    assert time.monotonic() - started < 8
    assert torch.equal(torch.get_rng_state(), before)


def test_a_loader_that_wakes_during_anothers_turn_is_reported():
    waiting, wake, woken = (threading.Event() for _ in range(3))

    def sleeper(_):
        waiting.set()
        wake.wait(30)
        drawn = noise()
        woken.set()
        return drawn

    before = torch.get_rng_state()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(list, DataLoader(Fed(map(sleeper, [0])), seed=0))
        waiting.wait(30)
        with pytest.warns(RuntimeWarning, match="went on during this one's turn"):
            list(DataLoader(Calls(1, lambda _: wake.set() or woken.wait(30)), seed=1))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomSampler(range(99), True, 300),
        lambda: SubsetRandomSampler(range(99)),
        lambda: WeightedRandomSampler(range(99), 300),
    ],
)
def test_torchs_samplers_need_no_global_generator(make, monkeypatch):
    class Wrapped(forms.Lazy):  # not known to be torch's, so it gets the global generators
        def items(self):
            return make()

    want = list(DataLoader(range(99), 2, sampler=Wrapped(0), seed=4))
    loader = DataLoader(range(99), 2, sampler=make(), num_workers=1, worker_type="thread", seed=4)
    monkeypatch.delattr(seeds, "reseed")
    assert_same(list(loader), want)
    assert loader.sampler.generator is None

"""Samplers whose state does not say exactly where they are, and states from a last batch."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler

import forms
from fastloader import DataLoader
from helpers import assert_same, epochs, stored


class Late(forms.Numbers):
    """Counts after the yield."""

    at, order = 0, None

    def __iter__(self):
        self.order = self.order or self.items()
        while self.at < len(self.order):
            yield self.order[self.at]
            self.at += 1
        self.at, self.order = 0, None

    def state_dict(self):
        return {"at": self.at, "order": self.order}

    def load_state_dict(self, state):
        self.at, self.order = state["at"], state["order"]


class LateCount(forms.Counting):
    def __iter__(self):
        self.at, self.pending = self.pending, 0
        for item in self.items()[self.at :]:
            yield item
            self.at += 1


class LateByBlocks(Late):
    def __iter__(self):
        self.order = self.order or self.items()
        while self.at < len(self.order):
            yield from self.order[self.at : self.at + 5]
            self.at += 5
        self.at, self.order = 0, None


class OnlyGenerator(forms.Lazy):
    def state_dict(self):
        if self.source == "generator":
            return {"rng": self.generator.get_state()}
        own = self.source == "own random"
        return {"rng": self.rng.getstate() if own else self.rng.bit_generator.state}

    def load_state_dict(self, state):
        if self.source == "generator":
            self.generator.set_state(state["rng"])
        elif self.source == "own random":
            self.rng.setstate(state["rng"])
        else:
            self.rng.bit_generator.state = state["rng"]


class DrawsEach(OnlyGenerator):
    def __iter__(self):
        for at in range(len(type(self)(self.n).items())):
            yield self.items()[at]


class SpentGenerator(OnlyGenerator):
    """Counts well, but stores its generator as it is after the shuffle."""

    at = pending = 0
    __iter__ = forms.Counting.__iter__

    def state_dict(self):
        return {"at": self.at} | super().state_dict()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.pending = state["at"]


LOOSE = [
    *((Late, source) for source in ("fixed", "own numpy")),
    *((LateCount, source) for source in ("fixed", "generator")),
    (LateByBlocks, "own numpy"),
    *((form, source) for form in (OnlyGenerator, DrawsEach) for source in forms.SOURCES[4:]),
    (SpentGenerator, "generator"),
    (SpentGenerator, "own numpy"),
]
SHAPES = {
    "even": (12, {"batch_size": 3}),
    "uneven": (11, {"batch_size": 3}),
    "drop_last": (11, {"batch_size": 3, "drop_last": True}),
    "unbatched": (7, {"batch_size": None}),
    "one batch": (4, {"batch_size": 4}),
    "no length": (12, {"batch_size": 3}),
    "batch sampler": (12, {}),
}


def assert_resumes_everywhere(make, cuts=None):
    """From after each batch of two epochs, and from between them."""
    first, want, states = make(), [], []
    for _ in range(4):
        for batch in first:
            want.append(batch)
            states.append((len(want), first.state_dict()))
        states.append((len(want), first.state_dict()))
    length = len(want) // 4
    for cut, state in states[: len(states) // 2]:
        if cuts is None or cut in cuts:
            second = make()
            second.load_state_dict(stored(state))
            second.load_state_dict(second.state_dict())
            got = [batch for each in epochs(second, 2) for batch in each]
            assert_same(got, want[cut : (cut // length + 2) * length])


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("form", "source"), LOOSE)
@pytest.mark.slow
def test_a_loose_state_resumes_as_an_unbroken_run_goes_on(form, source, shape, seed):
    n, options = SHAPES[shape]

    def make():
        if shape == "batch sampler":
            sampler = forms.sized(forms.of_batches(form, 3), 4)(n, source)
            return DataLoader(range(n), batch_sampler=sampler, seed=seed)
        sampler = (form if shape == "no length" else forms.sized(form, n))(n, source)
        return DataLoader(range(n), sampler=sampler, seed=seed, **options)

    assert_resumes_everywhere(make)


@pytest.mark.parametrize(("form", "source"), LOOSE)
@pytest.mark.slow
def test_a_loose_state_resumes_with_workers_and_in_long_epochs(form, source):
    def make(n, size, **options):
        return DataLoader(range(n), size, sampler=forms.sized(form, n)(n, source), **options)

    assert_resumes_everywhere(lambda: make(12, 2, num_workers=1, worker_type="thread"))
    assert_resumes_everywhere(lambda: make(90, 3), cuts=(7, 29, 30))
    assert_resumes_everywhere(lambda: make(128, None, seed=0), cuts=(63, 64, 65, 128, 130))


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_late_count_resumes_where_the_order_cannot_be_drawn_again(cut, size, seed):
    first, second = (
        DataLoader(range(12), size, sampler=Late(12, "hidden", e), seed=seed) for e in (1, 2)
    )
    iterator = iter(first)
    list(islice(iterator, cut))
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(iterator))


@pytest.mark.parametrize("cut", [1, 2, 3, 4])
@pytest.mark.parametrize("seed", [None, 0])
def test_an_exact_state_is_loaded_once_and_nothing_is_drawn_again(seed, cut):
    calls = []

    class Logged(forms.sized(forms.Flagged, 15)):
        def __iter__(self):
            calls.append("iter")
            return super().__iter__()

        def load_state_dict(self, state):
            calls.append(state["at"])
            super().load_state_dict(state)

    first, second = (
        DataLoader(range(15), 3, sampler=Logged(15, "own numpy"), seed=seed) for _ in range(2)
    )
    list(islice(first, cut))
    calls.clear()
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 5 - cut
    assert calls == [3 * cut, "iter"]


class Early(Late):
    """Its count is ahead of what it has given."""

    def __iter__(self):
        for at in range(self.at, self.n):
            self.at = at + 3
            yield at


def test_a_state_that_is_ahead_is_run_again_or_reported():
    def rest(seed):
        first, second = (
            DataLoader(range(9), None, sampler=forms.sized(Early, 9)(9), seed=seed) for _ in "ab"
        )
        list(islice(first, 2))
        second.load_state_dict(first.state_dict())
        return list(second)

    assert rest(0) == list(range(2, 9))
    with pytest.warns(RuntimeWarning, match="Early.*7 of its 9 batches"):
        rest(None)  # the saved run had not drawn the next batch


def test_a_state_that_cannot_repeat_the_next_batch_is_reported():
    first, second = (
        DataLoader(range(20), 4, sampler=forms.Counting(20, "hidden", e), seed=0) for e in (1, 2)
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(RuntimeWarning, match="Counting.*another batch"):
        next(iter(second))


@pytest.mark.parametrize("form", [OnlyGenerator, Late])
@pytest.mark.parametrize("cut", [2, 4])
def test_a_set_epoch_that_resets_the_sampler_outranks_its_state(form, cut):
    class Reset(forms.sized(form, 12)):
        def set_epoch(self, epoch):
            self.rng, self.at, self.order = np.random.default_rng(epoch), 0, None

    def run(loader, numbers):
        for epoch in numbers:
            loader.sampler.set_epoch(epoch)
            yield from loader

    first, second = (DataLoader(range(12), 3, sampler=Reset(12, "own numpy")) for _ in range(2))
    unbroken = run(first, range(2))
    list(islice(unbroken, cut))
    second.load_state_dict(first.state_dict())
    assert_same(list(run(second, range(cut // 4, 2))), list(unbroken))


class Wrapper:
    def __init__(self, sampler):
        self.sampler, self.unused = sampler, random.Random(0)

    def __len__(self):
        return len(self.sampler)

    def __iter__(self):
        yield from self.sampler


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shape", list(SHAPES)[:5])
@pytest.mark.parametrize("kind", ["shuffle", "replacement", "wrapped", "batch sampler"])
def test_a_generator_gives_the_next_epoch_after_a_last_batch(kind, shape, workers):
    n, options = SHAPES[shape]

    def make():
        generator = torch.Generator().manual_seed(3)
        sampler = RandomSampler(range(n), kind == "replacement", generator=generator)
        order = {
            "shuffle": options | {"shuffle": True},
            "replacement": options | {"sampler": sampler},
            "wrapped": options | {"sampler": Wrapper(sampler)},
            "batch sampler": {"batch_sampler": BatchSampler(sampler, 2, False)},
        }[kind]
        threads = {"num_workers": workers, "worker_type": "thread"}
        return DataLoader(range(n), generator=generator, **order, **threads)

    assert_resumes_everywhere(make, cuts=(len(make()), 2 * len(make())))


def test_a_loop_that_stops_at_each_last_batch_is_resumed_as_one():
    first, second = (
        DataLoader(range(12), 3, True, generator=torch.Generator().manual_seed(e)) for e in (1, 2)
    )
    for _ in range(2):
        list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(first))

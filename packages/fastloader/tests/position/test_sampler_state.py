"""Resuming samplers and streams that have a state or generators of their own."""

from itertools import islice

import pytest
import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as theirs

import forms
from fastloader import DataLoader
from helpers import assert_same, epochs, seed_all, stored

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
N = 150  # unbatched, more than two chunks of a seeded order


def generator(entropy):
    return torch.Generator().manual_seed(entropy)


SAMPLERS = {
    "torch's": lambda e: RandomSampler(range(N), generator=generator(e)),
    "weighted": lambda e: WeightedRandomSampler(range(N), N, generator=generator(e)),
    "torchdata's": lambda e: theirs.RandomSampler(range(N), generator=generator(e)),
    "with replacement": lambda e: theirs.RandomSampler(range(N), True, generator=generator(e)),
    "distributed": lambda e: theirs.StatefulDistributedSampler(range(N), 1, 0),
    "stored order": lambda e: forms.sized(forms.Flagged, N)(N, "own numpy", e),
}


@pytest.mark.parametrize(("seed", "workers"), [(None, 0), (0, 0), (None, 1), (0, 1)])
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.slow
def test_the_rest_and_the_next_epoch_equal_an_unbroken_runs(name, seed, workers):
    def make(entropy):
        sampler = SAMPLERS[name](entropy)
        return DataLoader(range(N), 2, sampler=sampler, num_workers=workers, seed=seed)

    first, got, states = make(1), [], []
    for _ in range(3):
        for batch in first:
            got.append(batch)
            states.append(first.state_dict())
    for cut in (70, 76) if workers else (1, 2, 64, 70, 74, 75, 76, 100):
        second = make(2)
        second.load_state_dict(stored(states[cut - 1]))
        rest, following = epochs(second, 2)
        assert_same(rest + following, got[cut : (cut // 75 + 2) * 75])


def logged(calls, name, base):
    def method(kind):
        def call(self, *args):
            calls.append(f"{name}.{kind}")
            return getattr(base, kind)(self, *args)

        return call

    kinds = [kind for kind in ("__iter__", "load_state_dict") if hasattr(base, kind)]
    return type(name, (base,), {kind: method(kind) for kind in kinds})


@pytest.mark.parametrize("role", ["sampler", "stream", "stream that is its own iterator"])
def test_states_are_loaded_in_torchdatas_order(role):
    calls = []

    class Both(forms.Stateful, forms.NextOnly):
        order, at = None, 0
        Cursor = logged(calls, "iterator", forms.StatefulCursor.Cursor)

    form = logged(calls, "outer", forms.StatefulRewinding if "own" in role else Both)

    def resume(kind):
        def make(entropy):
            if role == "sampler":
                return kind(range(9), 2, sampler=form(9, "hidden", entropy))
            return kind(forms.as_stream(form)(9, "hidden", entropy), 2)

        first, second = make(1), make(2)
        head = list(islice(first, 2))
        second.load_state_dict(first.state_dict())
        calls.clear()
        batches = head + list(second)
        return batches, calls[max(0, len(calls) - (2 if "own" in role else 3)) :]

    got, want = resume(DataLoader), resume(StatefulDataLoader)
    assert sorted(torch.cat(got[0]).tolist()) == list(range(9))
    assert_same(got, want)


@pytest.mark.parametrize("kind", [BatchSampler, theirs.BatchSampler])
def test_a_state_inside_a_batch_sampler_is_used(kind):
    first, second = (
        DataLoader(range(9), batch_sampler=kind(forms.Flagged(9, "hidden", entropy), 2, False))
        for entropy in (1, 2)
    )
    iterator = iter(first)
    next(iterator)
    second.load_state_dict(first.state_dict())
    assert_same(list(islice(second, 9)), list(islice(iterator, 9)))


def test_a_heavy_state_is_not_copied_for_every_batch():
    class Heavy(forms.sized(forms.Flagged, 50_000)):
        copies = 0

        def state_dict(self):
            self.copies += 1
            return super().state_dict()

    first, second = (
        DataLoader(range(50_000), 2, sampler=Heavy(50_000, "hidden", e)) for e in (1, 2)
    )
    iterator = iter(first)
    assert len(list(islice(iterator, 100))) == 100
    assert first.sampler.copies <= 10
    second.load_state_dict(first.state_dict())
    assert_same(list(islice(second, 9)), list(islice(iterator, 9)))


@pytest.mark.parametrize("seed", [None, 0])
def test_an_order_that_cannot_be_repeated_is_reported(seed):
    first, second = (
        DataLoader(range(20), 4, sampler=forms.Lazy(20, "hidden", e), seed=seed) for e in (1, 2)
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.warns(RuntimeWarning, match="Lazy.*another order"):
        next(iter(second))


def test_an_epoch_set_after_loading_outranks_the_samplers_state():
    class Epochs(forms.sized(forms.Counting, 4)):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def items(self):
            return [4 * self.epoch + i for i in range(4)]

        def state_dict(self):
            return {"at": self.at, "epoch": self.epoch}

        def load_state_dict(self, state):
            self.pending, self.epoch = state["at"], state["epoch"]

    first, second = (DataLoader(range(20), None, sampler=Epochs(4)) for _ in range(2))
    first.sampler.set_epoch(1)
    assert list(first) == [4, 5, 6, 7]
    second.load_state_dict(first.state_dict())
    second.sampler.set_epoch(2)
    assert list(second) == [8, 9, 10, 11]


def test_a_pass_that_was_left_does_not_shorten_the_next():
    first, second = (DataLoader(range(6), None, sampler=forms.Counting(6), seed=0) for _ in "ab")
    first.sampler.n = 100
    next(iter(first))
    first.set_epoch(1)
    second.load_state_dict(first.state_dict())
    assert list(islice(second, 9)) == list(range(6))


def test_another_ranks_sampler_is_not_loaded(monkeypatch):
    first, second = (DataLoader(range(6), None, sampler=forms.Flagged(6)) for _ in range(2))
    second.sampler.items = lambda: [5, 4, 3]
    next(iter(first))
    state = first.state_dict()
    monkeypatch.setattr("fastloader._position.sampler_state.world", lambda: (2, 1))
    with pytest.warns(RuntimeWarning, match="rank 0"):
        second.load_state_dict(state)
    assert list(islice(second, 9)) == [4, 3]


@pytest.mark.parametrize("seed", [None, 0])
def test_a_sampler_that_draws_as_it_goes_resumes_whole(seed):
    class Picking(forms.Flagged):
        def __iter__(self):
            self.order, self.loaded = self.order if self.loaded else self.items(), False
            while self.order:
                yield self.order.pop(torch.randint(len(self.order), ()).item())

    seed_all(0)
    first, second = (DataLoader(range(N), None, sampler=Picking(N), seed=seed) for _ in range(2))
    iterator = iter(first)
    head = list(islice(iterator, 70))
    second.load_state_dict(first.state_dict())
    rest = list(islice(second, N))
    assert sorted(head + rest) == list(range(N))
    assert seed is None or rest == list(islice(iterator, N))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_had_ended_is_whole_in_the_next_epoch(workers):
    def make():
        stream = forms.as_stream(forms.Flagged)(7)
        return DataLoader(stream, 3, num_workers=workers, persistent_workers=True)

    first, second = make(), make()
    want = list(first)
    list(islice(first, len(want) - bool(workers)))
    second.load_state_dict(first.state_dict())
    got = [batch for each in epochs(second, 2) for batch in each]
    assert_same(got[-len(want) :], want)


def test_version_1_kept_the_state_of_a_stream_that_is_its_own_iterator_with_the_datasets():
    class Stream(forms.StatefulRewinding, IterableDataset):
        pass

    first, second = (DataLoader(Stream(6, "hidden", entropy), None) for entropy in (1, 2))
    iterator = iter(first)
    next(iterator)
    state = first.state_dict()
    ((batches, ended, _, own),) = state["streams"]
    del state["sampler"]
    second.load_state_dict(state | {"version": 1, "streams": [[batches, ended, own]]})
    assert list(islice(second, 9)) == list(islice(iterator, 9))


class Counting:
    at = 0

    def __len__(self):
        return 12

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Rewinding(Counting):
    def __iter__(self):
        for self.at in range(1, 13):
            yield self.at - 1


class CountingLate(Counting):
    def __iter__(self):
        while self.at < 12:
            yield self.at
            self.at += 1


def resumed_after_two(kind, seed):
    first, second = (DataLoader(range(12), 3, sampler=kind(), seed=seed) for _ in range(2))
    list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    return torch.cat(list(second)).tolist()


@pytest.mark.parametrize("seed", [None, 0])
def test_a_sampler_that_ignores_its_loaded_state_is_run_again(seed):
    assert resumed_after_two(Rewinding, seed) == list(range(6, 12))


@pytest.mark.parametrize("seed", [None, 0])
def test_a_sampler_whose_state_lags_the_position_is_run_again(seed):
    assert resumed_after_two(CountingLate, seed) == list(range(6, 12))


def test_a_lagging_sampler_that_never_rewinds_has_a_whole_epoch_after_its_last_batch():
    first, second = (DataLoader(range(12), 3, sampler=CountingLate()) for _ in range(2))
    want = list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    assert_same(list(second), want)

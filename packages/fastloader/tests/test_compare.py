import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

import fastloader
from fastloader import _compare
from spec_core.comparing import timing


@pytest.fixture(autouse=True)
def _three_rounds(monkeypatch):
    monkeypatch.setattr(timing, "_RACE_S", 0)


class Augmented:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        noise = torch.rand(2), np.random.rand(3), random.random()
        return {"noise": noise, "name": str(index), "half": torch.ones((), dtype=torch.bfloat16)}


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


ROWS = TensorDataset(torch.arange(24.0), torch.arange(24))
LOADERS = {
    "augmented": lambda **more: DataLoader(Augmented(), 4, True, **more),
    "unbatched": lambda **more: DataLoader(Augmented(), None, **more),
    "batch sampler": lambda **more: DataLoader(
        ROWS, batch_sampler=BatchSampler(range(24), 5, False), collate_fn=np.array, **more
    ),
    "generator": lambda **more: DataLoader(ROWS, 4, True, generator=torch.Generator(), **more),
}


@pytest.mark.filterwarnings("ignore:__array__")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", LOADERS)
def test_batches_are_equal_and_no_generator_moves(name, workers):
    loader = LOADERS[name](num_workers=workers)

    def state():
        own = loader.generator or torch.default_generator
        return own.get_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before, found = state(), fastloader.compare(loader)
    assert (found.equal, list(found.speedups), state()) == (True, ["loading"], before)
    assert "a whole epoch" in str(found)


def test_an_endless_stream_is_cut_off(monkeypatch):
    monkeypatch.setattr(_compare, "_PASS_S", 0)
    found = fastloader.compare(DataLoader(Endless(), 4, num_workers=1))
    assert found.equal
    assert "the first 16 batches" in str(found)


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"worker_type": "thread"}, {"seed": 1}])
def test_options_are_timed_and_do_not_spoil_the_check(options, monkeypatch):
    timed, make = [], _compare._pass
    monkeypatch.setattr(_compare, "_pass", lambda x, count: timed.append(x) or make(x, count))
    more = {"persistent_workers": True, "multiprocessing_context": "fork", "timeout": 60}
    assert fastloader.compare(LOADERS["augmented"](num_workers=1, **more), **options).equal
    theirs, ours = timed
    assert (type(theirs), theirs.num_workers) == (DataLoader, 1)
    assert {name: getattr(ours, name) for name in options} == options
    timed.clear()


def test_a_dataset_that_is_wrong_for_vectorized_is_found_out():
    class Centred:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {
                "x": ROWS.tensors[0][index],
                "centred": (x := ROWS.tensors[0][index]) - x.mean(),
            }

    assert fastloader.compare(DataLoader(ROWS, 4), vectorized=True).equal
    found = fastloader.compare(DataLoader(Centred(), 4), vectorized=True)
    assert not found.equal
    assert "DIFFERENT at batch 0['centred']" in str(found)


def test_a_dataset_with_its_own_generator_is_not_compared():
    class Own(Augmented):
        generator = np.random.default_rng(0)

        def __getitem__(self, index):
            return self.generator.random()

    found = fastloader.compare(DataLoader(Own(), 4))
    assert not found.equal
    assert "not compared, since torch's loader does not repeat" in str(found)


def test_refusals():
    for loader in (ROWS, fastloader.DataLoader(ROWS)):
        with pytest.raises(TypeError, match="loader must be torch's own DataLoader, got a "):
            fastloader.compare(loader)
    with pytest.raises(TypeError, match=r"options must be among num_workers, .*got batch_size"):
        fastloader.compare(DataLoader(ROWS), batch_size=2)
    with pytest.raises(ValueError, match="at least one batch, got none"):
        fastloader.compare(DataLoader([]))


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_an_option_that_repeats_a_stream_is_different_and_one_that_reorders_is_noted():
    found = fastloader.compare(DataLoader(Stream(range(32)), 4), num_workers=2)
    assert not found.equal
    assert "DIFFERENT at the number of batches, 16 against 8" in str(found)
    shuffled = DataLoader(ROWS, 4, True)
    assert "without seed, which changed the batches" in str(fastloader.compare(shuffled, seed=0))
    assert "without" not in str(fastloader.compare(shuffled, num_workers=1))


def test_what_can_be_read_only_once_is_refused():
    with pytest.raises(ValueError, match="one pass used it up"):
        fastloader.compare(DataLoader(Stream(iter(range(32))), 4))
    with pytest.raises(TypeError, match=r"loader's sampler must allow copy\.deepcopy"):
        fastloader.compare(DataLoader(ROWS, sampler=(i for i in range(4))))


def test_a_subclass_is_told_that_its_iterator_is_left_out():
    class Own(DataLoader):
        def __iter__(self):
            return iter([])

    assert "Own's own __iter__ was left out" in str(fastloader.compare(Own(ROWS)))

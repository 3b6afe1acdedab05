"""With no seed, everything equals torch's loader."""

import inspect
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader as Stock
from torch.utils.data import Subset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from fastloader import DataLoader
from helpers import Calls, Noisy, NoisyStream, assert_same, epochs, noise, outcome, seed_all


class Eager:
    """Draws in `__iter__` itself, so every call of it shows."""

    def __iter__(self):
        return iter(torch.randperm(7).tolist())


def history(kind, source, order, stop, options):
    seed_all(0)
    options = dict(options)
    dataset = {
        "map": Noisy(11),
        "getitems": Subset(Noisy(20), range(11)),
        "stream": NoisyStream(11),
    }
    if source != "stream":
        if order == "generator":
            options["generator"] = torch.Generator().manual_seed(5)
        if order == "eager":
            options["sampler"] = Eager()
        options["shuffle"] = order in ("shuffle", "generator")
    loader, events = kind(dataset[source], **options), []
    for epoch in range(3):
        iterator = iter(loader)
        events.append(noise())
        for number, batch in enumerate(iterator):
            events += [batch, noise()]
            if (epoch, number) == (1, stop):
                break
    return [*events, noise()]


@pytest.mark.parametrize(("workers", "examples"), [(st.just(0), 100), (st.integers(1, 3), 16)])
@pytest.mark.slow
def test_batches_and_draws_equal_torchs(workers, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        size, count = data.draw(st.sampled_from([3, 1, 4, None])), data.draw(workers)
        options = {"batch_size": size, "num_workers": count}
        options["drop_last"] = size is not None and data.draw(st.booleans())
        if count:
            options["persistent_workers"] = data.draw(st.booleans())
            options["prefetch_factor"] = data.draw(st.integers(1, 3))
        source = data.draw(st.sampled_from(["map", "stream", "getitems"]))
        order = data.draw(st.sampled_from(["shuffle", "generator", "eager", "plain"]))
        case = source, order, data.draw(st.integers(0, 12)), options
        assert_same(history(DataLoader, *case), history(Stock, *case))

    check()


def test_the_signature_starts_with_torchs():
    ours, stock = (list(inspect.signature(k).parameters.values()) for k in (DataLoader, Stock))
    for mine, theirs in zip(ours[: len(stock)], stock, strict=True):
        assert (mine.name, mine.kind, mine.default) == (theirs.name, theirs.kind, theirs.default)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": 0, "num_workers": 1},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "none", "num_workers": 1},
        {"multiprocessing_context": 3, "num_workers": 1},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "drop_last": True},
        {"batch_size": 0},
        {"dataset": NoisyStream(1), "shuffle": True},
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch's __del__
def test_torchs_refusals(options):
    options = {"dataset": [1]} | options
    with pytest.raises(outcome(lambda: iter(Stock(**options)))[0]):
        iter(DataLoader(**options))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"seed": 1.5}, "seed"),
        ({"seed": -1}, "seed"),
        ({"seed": 1, "generator": torch.Generator()}, "generator"),
        ({"worker_type": "fiber"}, "worker_type"),
        ({"worker_type": "thread", "dataset": NoisyStream(1)}, "map-style"),
        ({"device": "abacus"}, "device"),
        ({"device": "cpu", "places": "cpu"}, "places"),
        ({"places": ["cpu", "meta"]}, "places"),
        ({"return_list": False}, "feed_list"),
        ({"use_shared_memory": "no"}, "use_shared_memory"),
        ({"seed": 0, "dataset": IterableWrapper([1])}, "DataPipe"),
    ],
)
def test_our_refusals_name_the_argument(options, name):
    with pytest.raises((ValueError, TypeError), match=name):
        DataLoader(**{"dataset": [1]} | options)


def test_worker_info_and_init():
    torch.set_num_threads(2)

    def describe(_):
        info = get_worker_info()
        return info.id, info.num_workers, info.seed, info.dataset.tag, torch.get_num_threads()

    def run(kind):
        seed_all(0)
        loader = kind(Calls(4, describe), num_workers=2)
        loader.worker_init_fn = lambda i: setattr(get_worker_info().dataset, "tag", i + 10)
        return list(loader)

    assert_same(run(DataLoader), run(Stock))


def test_iterators_behave_like_torchs():
    loader = DataLoader(range(4), 2, num_workers=1)
    first, second = iter(loader), iter(loader)
    assert len(first) == 2
    assert_same([list(first), list(second)], [[torch.tensor([0, 1]), torch.tensor([2, 3])]] * 2)
    with pytest.raises(NotImplementedError):
        pickle.dumps(first)
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    assert iter(loader) is iter(loader)


def test_an_iterable_longer_than_it_said_warns():
    loader = DataLoader(type("Short", (NoisyStream,), {"__len__": lambda _: 1})(2))
    assert len(loader) == 1
    with pytest.warns(UserWarning, match="was reported to be 1"):
        list(iter(loader))


def test_datapipes_go_to_torch():
    pipe = IterableWrapper(range(6)).sharding_filter()
    assert sorted(DataLoader(pipe, None, num_workers=2)) == list(range(6))


@pytest.mark.parametrize("dataset", [Noisy(23), NoisyStream(23)])
def test_out_of_order_gives_each_index_once(dataset):
    loader = DataLoader(dataset, 2, num_workers=3, in_order=False, persistent_workers=True)
    for epoch in epochs(loader, 2):
        assert sorted(torch.cat([batch[0] for batch in epoch]).tolist()) == list(range(23))

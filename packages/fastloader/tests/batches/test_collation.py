"""Our collation gives what torch's gives, by a shorter way."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils import collate as torchs

from fastloader import DataLoader
from fastloader._base import compat
from fastloader._batches import collation
from fastloader._memory.buffers import LARGE_BYTES, Buffers
from fastloader._memory.parcels import Packer, unpack
from helpers import Calls, NoisyStream, assert_same, in_slot, outcome, seed_all

Pair = collections.namedtuple("Pair", "left right")
LEAVES = [
    lambda i: i,
    lambda i: i / 3,
    lambda i: i % 2 == 0,
    lambda i: str(i),
    lambda i: bytes(i),
    lambda i: np.float32(i),
    lambda i: np.int16(i),
    lambda i: np.array(i),
    lambda i: np.full((2, 3), i, np.uint8).T,
    lambda i: np.zeros((0, 2)),
    lambda i: torch.tensor(i),
    lambda i: torch.full((2, 2), i, dtype=torch.bfloat16),
    lambda i: torch.zeros(0),
    lambda i: i if i < 2 else 0.5,  # from here on: mixed columns and errors
    lambda i: np.ones(2, np.float32 if i else np.int64),
    lambda i: torch.ones(2, dtype=torch.float32 if i else torch.int64),
    lambda i: torch.ones(2) if i else np.ones(2),
    lambda i: np.ones((2, 1, 3)[i]),
    lambda i: torch.ones(i),
    lambda i: [0] * i,
    lambda i: {i: 0},
    lambda i: 2**70,
    lambda i: np.array(["a"]),
    lambda i: torch.ones(2).to_sparse(),
    lambda i: None,
]
BOXES = [
    list,
    tuple,
    lambda items: Pair(items[0], items[-1]),
    lambda items: dict(zip("zay", items, strict=False)),
    lambda items: collections.OrderedDict(enumerate(items)),
    lambda items: collections.UserDict(enumerate(items)),
]
SAMPLES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(
        lambda box, makers: lambda i: box([make(i) for make in makers]),
        st.sampled_from(BOXES),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=4,
)


@settings(max_examples=400)
@given(SAMPLES, st.integers(1, 3))
@pytest.mark.slow
def test_collation_equals_torchs(make, size):
    samples, packer = [make(i) for i in range(size)], Packer(None)
    want = outcome(lambda: default_collate(samples))
    assert_same(outcome(lambda: next(iter(DataLoader(samples, size)))), want)
    collate = collation.accelerated(default_collate, packer.empty)
    assert collate is not default_collate
    assert_same(outcome(lambda: unpack(packer.finish(collate(samples)))), want)


@pytest.mark.parametrize("workers", [0, 1])
def test_registered_collate_rules_apply(workers, monkeypatch):
    monkeypatch.setitem(compat.torch_collation().live, int, lambda batch, **_: sum(batch))
    assert list(DataLoader([{"n": 1}, {"n": 2}], 2, num_workers=workers)) == [{"n": 3}]


def uniform(i):
    return {"x": torch.full((3,), i), "rest": (np.full(2, i), i, i / 2, np.float32(i), [i > 0])}


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Calls(6, uniform), {}),
        (Calls(6, uniform), {"num_workers": 2}),
        (Calls(6, uniform), {"num_workers": 2, "seed": 0}),
        (Calls(6, uniform), {"num_workers": 2, "worker_type": "thread"}),
        (NoisyStream(6), {}),
        (NoisyStream(6), {"num_workers": 1}),
    ],
)
def test_uniform_samples_never_reach_torchs_collation(dataset, options, monkeypatch):
    seed_all(0)
    want = list(torch.utils.data.DataLoader(dataset, 2, num_workers=options.get("num_workers", 0)))
    monkeypatch.setattr(torchs, "collate", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        default_collate([0])
    seed_all(0)
    assert_same(list(DataLoader(dataset, 2, **options)), want)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_worker_collates_straight_into_its_slot(seed, monkeypatch):
    finish = Packer.finish

    def tell_where(packer, value):
        return finish(packer, (value, [*map(in_slot, value)]) if get_worker_info() else value)

    monkeypatch.setattr(Packer, "finish", tell_where)
    dataset = Calls(8, lambda i: (torch.ones(3), np.ones(3), i))
    places = [where for _, where in DataLoader(dataset, 2, num_workers=1, seed=seed)]
    assert places[1:] == [[True] * 3] * 3  # a worker learns the size of a slot from its first batch


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_without_workers_large_batches_take_turns_in_two_buffers(make, monkeypatch):
    take, taken = Buffers._take, []
    monkeypatch.setattr(Buffers, "_take", lambda *args: taken.append(take(*args)) or taken[-1])
    loader = DataLoader(Calls(8, lambda _: make(LARGE_BYTES // 4)))
    addresses = [batch.data_ptr() for batch in loader]
    assert addresses == [memory.ctypes.data for memory in taken]
    assert (len(addresses), len(set(addresses))) == (8, 2)


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_default_collate_makes_no_shared_file_in_a_users_collate_fn(make):
    options = {"num_workers": 1, "collate_fn": lambda batch: default_collate(batch).is_shared()}
    assert list(torch.utils.data.DataLoader([make(2)], **options)) == [True]
    assert list(DataLoader([make(2)], **options)) == [False]


def test_a_rule_that_takes_the_place_of_torchs_function_applies(monkeypatch):
    monkeypatch.setattr(torchs, "collate_int_fn", lambda batch, **_: sum(batch))
    monkeypatch.setitem(torchs.default_collate_fn_map, int, torchs.collate_int_fn)
    assert list(DataLoader([1, 2], 2)) == [3]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [int, torch.Tensor, complex])
def test_a_rule_added_while_loading_applies_from_that_batch(kind, workers, monkeypatch):
    def load(index):
        if index == 2:
            monkeypatch.setitem(torchs.default_collate_fn_map, kind, lambda batch, **_: "late")
        return {"x": 1 if index < 2 else kind(1)}

    got = [batch["x"] for batch in DataLoader(Calls(6, load), 2, num_workers=workers)]
    assert (got[0].tolist(), got[1:]) == ([1, 1], ["late", "late"])

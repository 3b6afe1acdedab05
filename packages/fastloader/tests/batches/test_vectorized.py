"""`vectorized=True`."""

import pickle
from collections import namedtuple
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

from fastloader import DataLoader
from helpers import Calls, NoisyStream, assert_same, epochs, stored

Step = namedtuple("Step", "state reward")


@dataclass
class Pair:
    first: object
    second: object


def columns(index):
    assert (torch.is_tensor(index), index.dtype, index.ndim) == (True, torch.int64, 1)
    return {"n": index, "step": Step(index.numpy() * 2, [str(i) for i in index.tolist()])}


def torchs_indices(*arguments, **options):
    torch.manual_seed(0)
    indices = list(data.DataLoader(*arguments, **options))
    torch.manual_seed(0)
    return indices


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}], ids=str
)
def test_a_batch_is_one_call_delivered_as_it_is(options):
    want = map(columns, torchs_indices(range(10), 3, True))
    assert_same(list(DataLoader(Calls(10, columns), 3, True, vectorized=True, **options)), [*want])


def test_any_sampler_of_integers_serves():
    batches = [[1, 2], (np.int64(3),), torch.tensor([4], dtype=torch.uint8), iter([5]), []]
    loader = DataLoader(Calls(9, columns), batch_sampler=batches, vectorized=True)
    assert [batch["n"].tolist() for batch in loader] == [[1, 2], [3], [4], [5], []]
    for bad in (["a"], [1.5], [True]):
        with pytest.raises(TypeError, match="vectorized=True needs integer indices"):
            list(DataLoader(Calls(9, columns), batch_sampler=[bad], vectorized=True))


def test_the_dataset_owns_its_indices():
    mine = torch.arange(3)
    loader = DataLoader(Calls(9, lambda i: i.add_(1)), batch_sampler=[mine] * 2, vectorized=True)
    assert [batch.tolist() for batch in loader] == [[1, 2, 3]] * 2
    batch = next(iter(DataLoader(Calls(999, lambda i: i), 2, True, vectorized=True)))
    assert batch.untyped_storage().nbytes() == 16


def test_collate_fn_gets_the_whole_batch_and_the_other_options_apply():
    options = {"device": "meta", "feed_list": ["a"], "return_list": False, "vectorized": True}
    (batch,) = DataLoader(Calls(4, columns), 4, collate_fn=lambda b: [b["n"][:3]], **options)
    assert (batch["a"].device.type, batch["a"].shape) == ("meta", (3,))


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda i: i[1:], "batch has 3"),
        (lambda i: i.sum(), "batch has no dimensions"),
        (lambda i: {"x": i, "y": i.numpy()[:2]}, r"batch\['y'\] has 2"),
        (lambda i: (i, {"text": ["a"]}), r"batch\[1\]\['text'\] has 1"),
        (lambda i: [i, i[:1]], r"batch\[1\] has 1"),
        (lambda i: Step(i, i[:0]), "batch.reward has 0"),
        (lambda i: Pair(i, i.repeat(2)), "batch.second has 8"),
        (lambda i: ["a", "b"], "batch has 2"),
    ],
)
def test_a_column_of_the_wrong_length_is_named(make, problem):
    batches = iter(DataLoader(Calls(8, make), 4, vectorized=True))
    for _ in range(2):
        with pytest.raises(ValueError, match=f"4 rows for 4 indices, but {problem}"):
            next(batches)


def test_what_is_no_column_passes():
    for make in (
        lambda i: [i, i, i],
        lambda i: {"rows": [[0] * n for n in i], "name": "train", "step": 3, "none": None},
        lambda i: [torch.ones(n) for n in i],
    ):
        (batch,) = DataLoader(Calls(4, make), 4, vectorized=True)
        assert_same(batch, make(torch.arange(4)))


def test_torchs_wrappers_are_seen_through():
    def shifted(by):
        return Calls(10, lambda i: columns(i + by))

    joined = data.ConcatDataset([shifted(0), shifted(10), shifted(20)])
    for indices in (list(range(29, 3, -1)), list(torch.arange(20)), np.arange(5)):
        subset = data.Subset(joined, indices)
        want = torchs_indices([int(i) for i in indices], 4, True)
        dataset = data.StackDataset(a=subset, b=data.StackDataset(np.array(indices)))
        got = list(DataLoader(dataset, 4, True, vectorized=True))
        assert_same(got, [{"a": columns(i), "b": (i.numpy(),)} for i in want])
    unlike = data.ConcatDataset([shifted(0), Calls(10, lambda i: {"n": i})])
    with pytest.raises(TypeError, match="same columns in every part"):
        list(DataLoader(unlike, 20, vectorized=True))


def test_seeded_draws_repeat_and_resume_with_any_workers():
    def make(workers):
        dataset = Calls(12, lambda i: i + torch.rand(len(i)))
        return DataLoader(dataset, 3, True, num_workers=workers, seed=5, vectorized=True)

    want, first, second = epochs(make(0), 2), make(0), make(2)
    list(islice(first, 2))
    second.load_state_dict(stored(first.state_dict()))
    assert_same(epochs(second, 2), [want[0][2:], want[1]])
    assert second.stats().batches == 6


def test_what_cannot_be_vectorized_is_refused():
    with pytest.raises(ValueError, match="map-style dataset, got an IterableDataset"):
        DataLoader(NoisyStream(4), 2, vectorized=True)
    with pytest.raises(ValueError, match="needs a batch_size or a batch_sampler"):
        DataLoader(range(4), None, vectorized=True)
    with pytest.raises(TypeError, match="vectorized"):
        DataLoader(range(4), vectorized="yes")


class Own(DataLoader):
    def __init__(self, dataset):
        super().__init__(dataset, 2)
        self.vectorized = True


def test_a_subclass_keeps_its_own_attribute_of_that_name():
    loader = Own([0, 1])
    older = Own.__new__(Own)
    unknown = ("_fastloader_spare", "_fastloader_claimed")
    older.__setstate__({k: v for k, v in vars(loader).items() if k not in unknown})
    for each in (loader, older, pickle.loads(pickle.dumps(loader))):
        assert each.vectorized is True
        assert_same(list(each), [torch.arange(2)])


class Made:
    def __init__(self, make, first=0):
        self.make, self.first = make, first

    def __len__(self):
        return 5

    def __getitem__(self, indices):
        return self.make(indices + self.first)


@dataclass
class Labelled:
    x: torch.Tensor
    mask: None = None


def ragged(indices):
    rows = [torch.ones(1 + i // 5) * i for i in indices.tolist()]
    return {"x": torch.stack(rows) if len(set(map(len, rows))) == 1 else rows}


@pytest.mark.parametrize(
    "make",
    [
        lambda i: [i * 1.0, i],
        lambda i: {"x": i, "mask": None, "names": tuple(map(str, i.tolist()))},
        Labelled,
        ragged,
    ],
)
def test_parts_of_a_concatenation_join_to_what_one_dataset_gives(make):
    indices, parts = [7, 0, 3, 9, 5], data.ConcatDataset([Made(make), Made(make, 5)])
    (batch,) = DataLoader(parts, batch_sampler=[indices], vectorized=True)
    assert repr(batch) == repr(make(torch.tensor(indices)))


def test_lists_that_may_be_rows_or_columns_are_not_joined():
    parts = data.ConcatDataset([Made(lambda i: [i, -i])] * 2)
    with pytest.raises(ValueError, match="may be rows or columns"):
        list(DataLoader(parts, batch_sampler=[[0, 1, 5, 6]], vectorized=True))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_lone_index_keeps_its_axis_in_an_array(workers):
    class Frames:
        def __len__(self):
            return 3

        def __getitem__(self, indices):
            return np.arange(15).reshape(3, 1, 5)[indices], indices, torch.arange(3)[indices]

    _, (frames, indices, picked) = DataLoader(Frames(), 2, vectorized=True, num_workers=workers)
    assert (frames.tolist(), indices.tolist()) == ([[[10, 11, 12, 13, 14]]], [2])
    assert type(picked) is type(indices) is torch.Tensor


def test_a_list_in_a_stack_is_a_column():
    dataset = data.StackDataset(torch.arange(3), list("abc"))
    assert [names for _, names in DataLoader(dataset, 2, vectorized=True)] == [["a", "b"], ["c"]]

"""Whole batches from tensors and arrays, against torch's loader."""

import copy
import pickle
import random
import tracemalloc
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset
from torch.utils.data._utils.collate import default_collate_fn_map

from fastloader import DataLoader
from fastloader._batches import gathering
from fastloader._batches.fetch import MapFetcher
from helpers import assert_same, epochs, in_slot, outcome, stored
from spec_core import flatten

pytestmark = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")


@pytest.fixture(autouse=True)
def _small_parts_are_gathered_too(monkeypatch):
    monkeypatch.setattr(gathering, "_MIN_ROWS_A_PART", 1)


@pytest.fixture
def loads(monkeypatch):
    """The indices of the batches that this process has loaded sample by sample."""
    load, seen = MapFetcher.load, []
    monkeypatch.setattr(MapFetcher, "load", lambda self, i: seen.append(i) or load(self, i))
    return seen


def described(batch):
    """Everything that a caller can tell of a batch, down to its bits."""
    if isinstance(batch, torch.Tensor):
        plain = batch.detach().as_subclass(torch.Tensor)
        plain = plain.int_repr() if plain.is_quantized else plain.resolve_conj().resolve_neg()
        plain = plain.view(torch.uint8) if plain.itemsize == 1 else plain  # some cannot be copied
        bits = plain.clone(memory_format=torch.contiguous_format).flatten().clone()
        strides = [s for s, n in zip(batch.stride(), batch.shape, strict=True) if n > 1]
        form = type(batch), batch.dtype, batch.shape, batch.numel() and strides
        return *form, batch.requires_grad, bits.numel() and bits.view(torch.uint8).numpy().tobytes()
    if isinstance(batch, dict):
        return type(batch), [(key, described(value)) for key, value in batch.items()]
    return (type(batch), *map(described, batch)) if isinstance(batch, list | tuple) else batch


def story(kind, dataset, *arguments, between=lambda dataset, number: None, **options):
    """Each batch or error of a pass."""
    torch.manual_seed(0)
    loader = kind(dataset, *arguments, **options)
    batches, told = iter(loader), []
    for number in range(len(loader)):
        told.append(described(outcome(partial(next, batches))))
        between(dataset, number)
    return told


def assert_as_torch(dataset, *arguments, **options):
    want = story(data.DataLoader, dataset, *arguments, **options)
    assert story(DataLoader, dataset, *arguments, **options) == want


def table(length, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(length)
    return (100 * torch.rand(length, *shape, generator=generator)).to(dtype)


def random_source(rng, length, form):
    shape, dtype, as_array = form
    whole = table(2 * length, *shape, 2, dtype=dtype)
    source = rng.choice([whole[:length, ..., 0].contiguous(), whole[::2, ..., 1]])
    return source.numpy() if as_array else source


def random_form(rng, depth):
    """What the samples look like: a source's form, or a list or dict of forms."""
    if depth and rng.random() < 0.7:
        forms = [random_form(rng, depth - 1) for _ in range(rng.randint(1, 3))]
        return forms if rng.random() < 0.7 else dict(zip("cab", forms, strict=False))
    dtype = rng.choice([torch.float32, torch.int64, torch.uint8, torch.bool, torch.float16])
    return rng.choice([(), (1,), (5,), (2, 3)]), dtype, rng.random() < 0.3


def random_dataset(rng, length, form, depth):
    way = rng.choice(["subset", "concat", "plain"]) if depth else "plain"
    if way == "subset":
        inner = rng.randint(1, 200)
        indices = [rng.randrange(-inner, inner) for _ in range(length)]
        kinds = [list, tuple, np.array, torch.tensor, partial(np.array, dtype=np.int32)]
        indices = rng.choice(kinds)(indices)
        if rng.random() < 0.2:
            inner, indices = 2 * length, range(2 * length - 1, 0, -2)
        return Subset(random_dataset(rng, inner, form, depth - 1), indices)
    if way == "concat" and length > 1:
        cut = rng.randrange(1, length)
        return ConcatDataset(random_dataset(rng, n, form, depth - 1) for n in (cut, length - cut))
    if type(form) is tuple:
        return random_source(rng, length, form)
    if type(form) is dict:
        return StackDataset(**{k: random_dataset(rng, length, f, depth) for k, f in form.items()})
    if all(type(each) is tuple and not each[2] for each in form):
        return TensorDataset(*(random_source(rng, length, each) for each in form))
    return StackDataset(*(random_dataset(rng, length, each, depth) for each in form))


@pytest.mark.slow
def test_any_nesting_of_torchs_datasets(loads):
    for seed in range(150):
        rng = random.Random(seed)
        dataset = random_dataset(rng, 192, random_form(rng, 2), 3)
        assert_as_torch(dataset, rng.choice([1, 7, 96]) if seed % 3 == 0 else 96, seed % 4 > 0)
    assert not loads


def test_the_usual_datasets_load_no_sample(loads, tmp_path):
    x, y = table(4000, 3), torch.arange(4000)
    np.save(tmp_path / "x.npy", x.numpy())
    mapped, pairs = np.load(tmp_path / "x.npy", mmap_mode="r"), TensorDataset(x, y)

    class Named(TensorDataset):
        classes = ("cat", "dog")

    for dataset in (
        *(x, y.numpy(), mapped, pairs, Named(x, y), StackDataset(x=mapped, y=y)),
        *(data.random_split(pairs, [0.8, 0.2])[0], pairs + pairs + Subset(pairs, range(4000))),
    ):
        assert_as_torch(dataset, 200, True)
    assert_as_torch(pairs, batch_sampler=[[1, -1], (2,), range(3), np.arange(4), y[:5].int()])
    assert not loads


DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)


@pytest.mark.filterwarnings("ignore:ComplexHalf support", "ignore:.*omplex.*experimental")
@pytest.mark.parametrize("shape", [(), (3,), (0,)])
@pytest.mark.slow
def test_every_dtype_keeps_its_bits(shape):
    for dtype in DTYPES:
        if "qint" in str(dtype) or "quint" in str(dtype):
            continue
        bits = torch.randint(2 if dtype is torch.bool else 256, (40, *shape, dtype.itemsize))
        source = bits.to(torch.uint8).flatten().view(dtype).view(40, *shape)
        if isinstance(outcome(partial(data.default_collate, list(source))), torch.Tensor):
            assert_as_torch(source, 16, True)
            assert_as_torch(ConcatDataset([source, source]), 40, True)


@pytest.mark.parametrize("shape", [(), (3,), (0,)])
@pytest.mark.parametrize("dtype", [*"?bBhHiIlLqefdgFD", ">f4", ">i8", "U2", "S2", "O", "M8[s]"])
def test_every_numpy_dtype(dtype, shape):
    assert_as_torch(table(20, *shape, dtype=torch.int64).numpy().astype(dtype), 8, True)


class Tagged(torch.Tensor):
    pass


ODD_SOURCES = {
    "transposed": lambda: table(6, 20).T,
    "expanded": lambda: table(1, 4).expand(20, 4),
    "channels last": lambda: table(20, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "clips in channels last": lambda: table(20, 2, 4, 5, 3).permute(0, 1, 4, 2, 3),
    "conjugate": lambda: table(20, 2, dtype=torch.complex64).mul(1j).conj(),
    "negated": lambda: table(20, 2, dtype=torch.complex64).mul(1j).conj().imag,
    "subclass": lambda: table(20, 2).as_subclass(Tagged),
    "parameter": lambda: torch.nn.Parameter(table(20, 2)),
    "sparse": lambda: table(20, 2).to_sparse(),
    "compressed": lambda: table(20, 2).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(n) for n in range(20)]),
    "quantized": lambda: torch.quantize_per_tensor(table(20, 2), 0.5, 0, torch.quint8),
    "Fortran": lambda: np.asfortranarray(table(20, 3, 2).numpy()),
    "reversed": lambda: table(20, 3).numpy()[::-1],
    "masked": lambda: np.ma.masked_less(table(20, 3).numpy(), 50),
    "matrix": lambda: np.matrix(table(20, 3).numpy()),
    "unaligned": lambda: np.frombuffer(bytearray(range(161)), np.int32, offset=1).reshape(20, 2),
    "records": lambda: np.zeros(20, [("a", "f4"), ("b", "i8")]),
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("name", ODD_SOURCES)
def test_odd_sources(name):
    source = ODD_SOURCES[name]()
    assert_as_torch(Subset(source, range(20)), 8, True)
    if name != "nested":  # it has no length
        assert_as_torch(ConcatDataset([source, source]), 20, True)


@pytest.mark.parametrize("shape", [(700,), (3, 120, 120), (40009,)])
@pytest.mark.slow
def test_large_batches_are_right_and_stay_the_callers(shape, loads):
    torch.set_num_threads(2)
    x = table(1_500_000 // int(np.prod(shape)), *shape)
    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    size = len(x) // 3
    for source in (x, x[..., 1:], frozen, frozen[..., 1:]):
        torch.manual_seed(0)
        want = epochs(data.DataLoader(source, size, True), 2)
        torch.manual_seed(0)
        loader = DataLoader(source, size, True)
        kept = [[batch[1:].numpy()[1:] for batch in loader] for _ in range(2)]
        assert_same(kept, [[batch[2:].numpy() for batch in epoch] for epoch in want])
    assert not loads
    assert_as_torch(list(frozen), size, True)
    assert_as_torch(ConcatDataset([x, x]), 2 * size, True)


def test_a_batch_shares_no_memory_with_the_dataset():
    x = table(8, 2)
    for source in (x.clone(), x.numpy().copy()):
        for batch in DataLoader(source, 8):
            batch.zero_()
        assert_same(torch.as_tensor(source), x)


BAD_BATCHES = [[0, 20], [-21, 0], [-20, -1], [], [True, 1], [1.0], ["a"], [None], [[0, 1]], [2**70]]
BAD_BATCHES += [torch.tensor([True, False]), torch.tensor([[0, 1]]), np.array([0.5]), [0, 19]]


@pytest.mark.parametrize("batch", BAD_BATCHES, ids=str)
def test_odd_indices_give_torchs_batches_and_errors(batch):
    x = table(20, 3)
    for dataset in (
        *(x, x[:, 0].contiguous(), x[:, :0], x.numpy(), TensorDataset(x), StackDataset(x)),
        *(Subset(x, indices) for indices in (range(20), [*range(5, 25)], torch.arange(20))),
        ConcatDataset([x[:0], x[:8], x[:0], x[8:]]),
    ):
        assert_as_torch(dataset, batch_sampler=[batch, [1, 2]])


def test_odd_subsets():
    x = table(20, 3)
    for indices in (
        *(x[:, 0] > 50, (x[:, 0] > 50).numpy(), torch.ones(4, dtype=torch.uint8) > 0),
        *(list(torch.arange(9)), torch.arange(8).view(4, 2), [1, True], [1.0], {0: 5, 1: 6}),
    ):
        assert_as_torch(Subset(x, indices), 4)


def test_unlike_parts_follow_torchs_rules():
    x = table(20, 3)
    for first, second in [
        *((x, other) for other in (x.double(), x.long(), x[:, :2], x.numpy(), TensorDataset(x))),
        (x[:, 0].numpy(), x[:, 0].double().numpy()),
        (TensorDataset(x, x), TensorDataset(x)),
        (StackDataset(a=x, b=-x), StackDataset(b=x, a=-x)),
        (StackDataset(a=x, b=-x), StackDataset(a=x)),
        (TensorDataset(x), [(row,) for row in x]),
    ]:
        for shuffle in (False, True):
            assert_as_torch(ConcatDataset([first, second]), 16, shuffle)


@pytest.mark.parametrize("size", [1, 2, 16])
@pytest.mark.parametrize("replacement", [False, True])
def test_gradients_are_torchs_to_the_bit(size, replacement, loads):
    def gradients(kind, wrap):
        torch.manual_seed(0)
        leaf = table(16, 5).requires_grad_()
        dataset = wrap(TensorDataset(leaf, leaf.sin()))
        sampler = data.RandomSampler(dataset, replacement)
        loss = leaf.cos().sum()
        for a, b in kind(dataset, size, sampler=sampler):
            loss = loss + (a * torch.randn(a.shape) + b * b).sum()
        return described(torch.autograd.grad(loss, leaf))

    for wrap in (lambda d: d, lambda d: Subset(d, range(15, -1, -1)), lambda d: d + d):
        assert gradients(DataLoader, wrap) == gradients(data.DataLoader, wrap)
    with torch.no_grad():
        loads.clear()
        assert_as_torch(table(16, 5).requires_grad_(), size, True)
    assert_as_torch(table(16, 5).requires_grad_(), 8, True)
    assert not loads


@pytest.mark.slow
def test_a_tensor_on_another_device_is_gathered_there(loads):
    dataset = TensorDataset(torch.empty(40, 3, device="meta"), torch.arange(40))
    for each in (dataset, dataset + dataset):
        x, y = next(iter(DataLoader(each, 32, True)))
        assert (x.device.type, x.shape, y.device.type) == ("meta", (32, 3), "cpu")
    assert not loads
    with pytest.raises(IndexError, match="40 is out of bounds"):
        next(iter(DataLoader(dataset.tensors[0], batch_sampler=[[0, 40]])))


CHANGES = {
    "values": lambda d: d.dataset.tensors[0].add_(1),
    "data": lambda d: setattr(d.dataset.tensors[0], "data", table(3000, 4).double()),
    "tensors": lambda d: setattr(d.dataset, "tensors", (table(3000), table(3000, 2))),
    "shorter": lambda d: setattr(d.dataset, "tensors", (table(10),)),
    "no rows": lambda d: setattr(d.dataset, "tensors", (torch.tensor(1),)),
    "gradient": lambda d: d.dataset.tensors[0].requires_grad_(),
    "dataset": lambda d: setattr(d, "dataset", {n: str(n) for n in range(3000)}),
    "indices": lambda d: setattr(d, "indices", d.indices[::-1]),
    "shuffled indices": lambda d: random.Random(0).shuffle(d.indices),
    "fewer indices": lambda d: d.indices.pop(0),
    "getitems": lambda d: setattr(d.dataset, "__getitems__", lambda i: [repr(n) for n in i]),
    "class": lambda d: setattr(d.dataset, "__class__", Doubled),
}


class Doubled(TensorDataset):
    def __getitem__(self, index):
        assert type(index) is int
        return 2 * self.tensors[0][index]


@pytest.mark.parametrize("at", [0, 7])  # before and after the list of indices has been copied
@pytest.mark.parametrize("name", CHANGES)
def test_changes_between_batches_are_seen(name, at):
    def told(kind):
        dataset = Subset(TensorDataset(table(3000, 2)), list(range(3000)))
        return story(kind, dataset, 250, True, between=lambda d, n: n == at and CHANGES[name](d))

    assert told(DataLoader) == told(data.DataLoader)


def test_one_edited_index_is_seen_at_once_in_a_short_list_and_by_the_next_pass_in_a_long_one():
    for length, taken in ((1024, 7), (4096, 32)):
        dataset = Subset(torch.arange(length), list(range(length)))
        batches = iter(loader := DataLoader(dataset, 128))
        list(islice(batches, taken))
        dataset.indices[-2] = 5
        assert (list(batches) or list(loader))[-1][-2] == 5


def test_overrides_and_rules_are_obeyed(monkeypatch):
    x = table(20, 2)
    for dataset in (Doubled(x), StackDataset(x, Doubled(x)), Subset(Doubled(x), range(9))):
        assert_as_torch(dataset, 8, True)
    assert_as_torch(TensorDataset(x), 8, True, collate_fn=list)
    assert_as_torch(TensorDataset(x), None, True)

    def told(kind, patch):
        with monkeypatch.context() as patches:
            return story(kind, TensorDataset(x), 4, True, between=lambda *_: patch(patches))

    for patch in (
        lambda p: p.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: len(batch)),
        lambda p: p.setitem(default_collate_fn_map, tuple, lambda batch, **_: len(batch)),
        lambda p: p.setattr(TensorDataset, "__getitem__", lambda _, index: repr(index)),
    ):
        assert told(DataLoader, patch) == told(data.DataLoader, patch)


WORKERS = [
    {"num_workers": 2},
    {"num_workers": 2, "worker_type": "thread"},
    {"num_workers": 1, "use_shared_memory": False, "device": "cpu"},
]


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_workers_gather_too(options, monkeypatch):
    pairs = TensorDataset(table(300, 100), torch.arange(300))
    mixed = StackDataset(a=pairs + pairs, b=Subset(table(700, 2).numpy(), [*range(600)]))
    want = story(data.DataLoader, mixed, 100, True)
    monkeypatch.delattr(MapFetcher, "load")
    assert story(DataLoader, mixed, 100, True, **options) == want
    batch = next(iter(DataLoader(pairs, 100, **options)))
    assert in_slot(batch[0]) == (options == WORKERS[0])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.slow
def test_seeding_and_resuming_give_what_they_give_sample_by_sample(workers, seed):
    def make(kind):
        dataset = Subset(kind(torch.arange(400)), list(range(399, 0, -1)))
        generator = None if seed else torch.Generator().manual_seed(1)
        return DataLoader(dataset, 3, True, num_workers=workers, seed=seed, generator=generator)

    class BySample(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)

    want = epochs(make(BySample), 2)
    assert_same(epochs(make(TensorDataset), 2), want)
    for saving, loading in ((BySample, TensorDataset), (TensorDataset, BySample)):
        first, second = make(saving), make(loading)
        list(islice(first, 70))
        second.load_state_dict(stored(first.state_dict()))
        assert_same(epochs(second, 2), [want[0][70:], want[1]])


def test_buffers_outlast_an_epoch_but_not_a_copy_of_the_loader():
    loader = DataLoader(table(44, 1 << 16), 16)

    def addresses():
        return {flatten(batch)[0].data_ptr() for batch in loader}

    first = addresses()
    tracemalloc.start()  # it sees NumPy's memory
    try:
        assert addresses() == first
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert len(pickle.dumps(loader)) < loader.dataset.nbytes + (1 << 20)
    pairs = zip(loader, copy.copy(loader), loader, strict=True)
    assert all(len({batch.data_ptr() for batch in three}) == 3 for three in pairs)


def test_a_loader_keeps_only_a_few_batches_of_memory():
    loader = DataLoader(table(24, 1 << 18), 1)
    tracemalloc.start()
    try:
        assert len(list(loader)) == 24
        assert tracemalloc.get_traced_memory()[0] < 4 << 20
    finally:
        tracemalloc.stop()


def test_contents_from_a_property_are_read_for_each_sample():
    class Noisy(TensorDataset):
        def __init__(self):
            pass

        def __len__(self):
            return 8

        @property
        def tensors(self):
            return (torch.randn(8),)

    def batches(kind):
        torch.manual_seed(0)
        return list(kind(Noisy(), 4))

    torch.testing.assert_close(batches(DataLoader), batches(torch.utils.data.DataLoader))

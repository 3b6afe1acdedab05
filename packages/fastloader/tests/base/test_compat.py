"""A torch that has renamed one of its private names."""

import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils.data import _utils, default_collate

from fastloader import DataLoader
from fastloader._base import seeds
from fastloader._batches.collation import accelerated
from helpers import Noisy, NoisyStream, assert_same, epochs, seed_all

RULES = ["tensor", "numpy_array", "numpy_scalar", "float", "int", "str"]
COLLATE = ["collate", "default_collate_fn_map", *(f"collate_{rule}_fn" for rule in RULES)]


def remove(monkeypatch, module, name):
    """From a copy of the module, since after a renaming torch's own code would still work."""
    copy = types.SimpleNamespace(**vars(getattr(_utils, module)))
    monkeypatch.setattr(_utils, module, copy)
    monkeypatch.delattr(*((copy, name) if name else (_utils, module)))


def run(kind, dataset, **options):
    seed_all(0)
    return epochs(kind(dataset, 2, **options), 2)


@pytest.mark.slow
def test_importing_needs_none_of_them():
    script = (
        "import sys, torch.utils.data as data\n"
        "del data._utils\n"
        "for name in list(sys.modules):\n"
        "    if name.startswith('torch.utils.data._utils'): sys.modules[name] = None\n"
        "import fastloader\n"
        "print(*fastloader.DataLoader(range(4), 2, collate_fn=data.default_collate))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert done.stdout == b"tensor([0, 1]) tensor([2, 3])\n", done.stderr


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", COLLATE)
@pytest.mark.slow
def test_collation_is_left_to_torch(name, workers, monkeypatch):
    want = run(torch.utils.data.DataLoader, Noisy(5), num_workers=workers)
    remove(monkeypatch, "collate", name)
    assert accelerated(default_collate) is default_collate
    assert_same(run(DataLoader, Noisy(5), num_workers=workers), want)


@pytest.mark.parametrize("name", ["pin_memory", None])
def test_batches_are_still_pinned(name, monkeypatch):
    remove(monkeypatch, "pin_memory", name)
    monkeypatch.setattr("fastloader._loader.can_pin", lambda *_: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: f"pinned {tensor.item()}")
    loader = DataLoader([{"x": [1, "text"]}], pin_memory=True)
    assert list(loader) == [{"x": ["pinned 1", ("text",)]}]


@pytest.mark.parametrize("name", ["_worker_info", "WorkerInfo", None])
def test_only_worker_processes_are_refused(name, monkeypatch):
    """Without `get_worker_info()`, every worker would read the whole of an iterable dataset."""
    remove(monkeypatch, "worker", name)
    with pytest.raises(RuntimeError, match=r"get_worker_info.*num_workers=0"):
        list(DataLoader(NoisyStream(4), num_workers=2))
    assert len(list(DataLoader(NoisyStream(4)))) == 4
    assert len(list(DataLoader(range(4), num_workers=1, worker_type="thread"))) == 4


@pytest.mark.parametrize("size", [2, None])
def test_the_loaders_own_attributes_are_not_needed(size, monkeypatch):
    options = {"batch_size": size, "shuffle": True, "num_workers": 1, "persistent_workers": True}
    want = epochs(DataLoader(Noisy(5), seed=0, **options), 2)
    monkeypatch.delattr(torch.utils.data.DataLoader, "_index_sampler")
    loader = DataLoader(Noisy(5), seed=0, **options)
    del loader._iterator, loader._IterableDataset_len_called
    assert_same([list(iter(loader)) for _ in range(2)], want)


@pytest.mark.parametrize("base_seed", [0, 7, 2**32, 2**63 - 9])
def test_numpy_is_seeded_as_by_torchs_private_function(base_seed):
    np.random.seed(_utils.worker._generate_state(base_seed, 3))
    want = np.random.rand(3)
    seeds.seed_worker(base_seed, 3)
    assert_same(np.random.rand(3), want)

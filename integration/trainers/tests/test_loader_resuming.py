"""fastloader under the real Accelerate, transformers and datasets."""

import itertools
import os
import subprocess
import sys

import datasets
import loader_runs
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from loader_runs import ROWS, X, check_accelerate, check_trainer

import fastloader


@pytest.mark.parametrize(
    ("data", "way"),
    [
        ("augmented", "skip"),
        ("workers", "register"),
        ("table", "register skip"),
        ("no seed", "register set_epoch"),
        ("tensors", "stateful"),
        ("stream", "register skip"),
    ],
)
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")  # in torchdata
def test_accelerate_resumes_exactly(data, way, tmp_path):
    check_accelerate(data, way, tmp_path)


@pytest.mark.parametrize(("data", "accumulation"), [("augmented", 1), ("workers", 3), ("table", 2)])
def test_the_trainer_resumes_exactly(data, accumulation, tmp_path):
    check_trainer(data, tmp_path, accumulation)


def test_two_processes_resume_exactly(tmp_path):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = {"GLOO_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, loader_runs.__file__, rank, tmp_path], env=os.environ | env
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(280) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    first_epochs = [torch.load(tmp_path / f"seen-{rank}.pt")[:6] for rank in "01"]
    rows = {tuple(row) for batches in first_epochs for batch in batches for row in batch}
    assert rows == set(map(tuple, X.tolist()))


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_table_is_read_a_batch_at_a_time(form, workers):
    columns = {"n": list(range(ROWS)), "text": [f"row {n}" for n in range(ROWS)], "x": X.tolist()}
    table = datasets.Dataset.from_dict(columns).with_format(form)
    part = torch.utils.data.Subset(table, list(range(ROWS - 1, 0, -1)))

    def rows(kind, **options):
        torch.manual_seed(0)
        return list(kind(part, 5, True, num_workers=workers, **options))

    want = rows(torch.utils.data.DataLoader, collate_fn=list)
    got = rows(fastloader.DataLoader, vectorized=True)
    assert len(got) == len(want) == 5
    for batch, samples in zip(got, want, strict=True):
        assert type(batch["n"]) is type(table[[0]]["n"])
        assert list(batch["text"]) == [sample["text"] for sample in samples]
        assert torch.equal(torch.as_tensor(batch["x"]), X[[int(s["n"]) for s in samples]])


def seeded_loader():
    return fastloader.DataLoader(torch.arange(12), 4, shuffle=True, seed=0)


@pytest.mark.parametrize("steps", [2, 3])
def test_a_pass_that_is_left_uses_up_its_epoch(steps):
    def first_batches(loader):
        return [batch.tolist() for batch in itertools.islice(loader, steps)]

    plain, prepared = seeded_loader(), fastloader.prepare(Accelerator(cpu=True), seeded_loader())
    epochs = [first_batches(plain) for _ in range(3)]
    assert [first_batches(prepared) for _ in range(3)] == epochs
    prepared.set_epoch(2)
    assert first_batches(prepared) == epochs[2]


def test_accelerates_seedable_sampler_follows_the_loaders_seed():
    def epoch(global_seed):
        torch.manual_seed(global_seed)
        config = DataLoaderConfiguration(use_seedable_sampler=True)
        loader = fastloader.prepare(
            Accelerator(cpu=True, dataloader_config=config), seeded_loader()
        )
        return [batch.tolist() for batch in loader]

    assert epoch(1) == epoch(2)

"""The real Lightning, Hugging Face datasets and Accelerate, offline."""

import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch

import fastloader
from fastloader import DataLoader
from helpers import Noisy, NoisyStream, assert_same, epochs

os.environ["HF_HUB_OFFLINE"] = "1"

pytestmark = [
    # Lightning gives advice through warnings, and all three use names that torch has deprecated.
    pytest.mark.filterwarnings("ignore:::lightning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def fit(loader, folder, checkpoint=None, **saving):
    import lightning

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch, _):
            seen.append(batch)
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet)
    trainer.fit(Model(), loader, ckpt_path=checkpoint)
    return seen


@pytest.mark.parametrize(
    ("saving", "steps"), [({"every_n_epochs": 1}, [3, 6]), ({"every_n_train_steps": 1}, [2, 3, 4])]
)
def test_lightning_resumes_exactly(saving, steps, tmp_path):
    def make(workers):
        return DataLoader(Noisy(6), 2, True, num_workers=workers, persistent_workers=True, seed=1)

    want = fit(make(0), tmp_path, **saving)
    assert_same(want, [batch for epoch in epochs(make(0), 3) for batch in epoch])
    for step in steps:
        got = fit(make(2), tmp_path / "again", tmp_path / f"step={step}.ckpt", **saving)
        assert_same(got, want[step:])


def test_lightnings_rebuilt_loader_keeps_our_options():
    from lightning.pytorch.utilities.data import _update_dataloader

    options = {"seed": 4, "worker_type": "thread", "use_shared_memory": False, "device": "cpu"}
    sampler = torch.utils.data.DistributedSampler(range(8), 2, 1, shuffle=False)
    rebuilt = _update_dataloader(DataLoader(range(8), 2, True, num_workers=1, **options), sampler)
    assert type(rebuilt) is DataLoader
    assert {name: getattr(rebuilt, name) for name in options} == options
    assert torch.cat(list(rebuilt)).tolist() == [1, 3, 5, 7]


@pytest.fixture
def table():
    import datasets

    return datasets.Dataset.from_dict({"n": list(range(24))})


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


@pytest.mark.slow
def test_datasets_are_read_once(table):
    assert numbers(DataLoader(table, 5, num_workers=2)) == list(range(24))
    stream = table.to_iterable_dataset(num_shards=4)
    assert sorted(numbers(DataLoader(stream, 5, num_workers=2))) == list(range(24))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_stream_resumes_and_then_starts_again(table, workers):
    def make():
        stream = table.to_iterable_dataset(num_shards=4)
        return DataLoader(stream, 4, num_workers=workers, persistent_workers=True)

    want, first, second = numbers(make()), make(), make()
    assert sorted(want) == list(range(24))
    head = numbers(islice(first, 3))
    state = first.state_dict()
    assert [stream[2] is not None for stream in state["streams"]] == [True] * max(1, workers)
    second.load_state_dict(state)
    assert head + numbers(second) == want
    assert numbers(second) == want


def test_accelerate_keeps_our_loader_and_resumes():
    from accelerate import Accelerator

    def make():
        return DataLoader(Noisy(6), 2, True, num_workers=2, seed=1)

    want = epochs(make(), 3)
    prepared = fastloader.prepare(Accelerator(cpu=True), make())
    assert_same(list(prepared), want[0])
    assert prepared.stats().batches == 3
    assert_same(next(iter(prepared)), want[1][0])
    again = fastloader.prepare(Accelerator(cpu=True), make())
    again.load_state_dict(prepared.state_dict())
    assert_same(epochs(again, 2), [want[1][1:], want[2]])


def test_accelerate_keeps_our_options():
    from accelerate import Accelerator

    options = {"num_workers": 1, "timeout": 9, "seed": 4, "worker_type": "thread", "places": "cpu"}
    options |= {"collate_fn": tuple, "in_order": False, "feed_list": ["a"], "return_list": False}
    prepared = fastloader.prepare(Accelerator(cpu=True), DataLoader(range(2), **options))
    assert type(prepared.base_dataloader) is DataLoader
    assert {name: getattr(prepared.base_dataloader, name) for name in options} == options


def test_accelerates_sharding_and_dispatching_survive(table):
    from types import SimpleNamespace

    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    accelerator = Accelerator(cpu=True)
    stream = DataLoader(table.to_iterable_dataset(), 5)
    assert numbers(fastloader.prepare(accelerator, stream)) == list(range(24))
    got = []
    for rank in (0, 1):
        shard = SimpleNamespace(prepare=lambda x, rank=rank: prepare_data_loader(x, None, 2, rank))
        got += numbers(fastloader.prepare(shard, DataLoader(table, 4, True, seed=0)))
    assert sorted(got) == list(range(24))


@pytest.mark.parametrize("stream", [False, True])
def test_accelerate_skips_to_the_rest_of_the_same_epoch(stream):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)

    def make():
        dataset = NoisyStream(12) if stream else Noisy(12)
        return fastloader.prepare(accelerator, DataLoader(dataset, 2, not stream, seed=0))

    want, prepared = epochs(make(), 3), make()
    prepared.set_epoch(1)
    rest = accelerator.skip_first_batches(prepared, 4)
    assert stream or len(rest) == 2
    assert_same(list(rest), want[1][4:])
    assert list(accelerator.skip_first_batches(prepared, 9)) == []
    prepared.set_epoch(2)
    assert_same(list(prepared), want[2])
    stock = accelerator.prepare(torch.utils.data.DataLoader(range(3)))
    assert [batch.item() for batch in accelerator.skip_first_batches(stock, 2)] == [2]
    with pytest.warns(RuntimeWarning, match="fastloader.*loses seed"):
        accelerate.skip_first_batches(prepared, 4)


def test_a_prepared_loaders_stored_state_resumes():
    from accelerate import Accelerator

    state, want = torch.load(Path(__file__).parent / "fixtures/v2/prepared.pt", weights_only=True)
    assert state["prepared"] == [0, 1, 2, False]
    for each in (state, {key: value for key, value in state.items() if key != "prepared"}):
        prepared = fastloader.prepare(Accelerator(cpu=True), DataLoader(range(9), 2, True, seed=0))
        prepared.load_state_dict(each)
        assert_same(epochs(prepared, 2), want)
    with pytest.raises(ValueError, match="damaged"):
        prepared.load_state_dict(state | {"prepared": [0, -1, 2, False]})


@pytest.mark.slow
def test_accelerate_resumes_on_two_processes(tmp_path):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1"}
    command = [sys.executable, Path(__file__).with_name("two_processes.py")]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "meet"], env=env | {"OMP_NUM_THREADS": "1"})
        for rank in "01"
    ]
    try:
        assert [process.wait(200) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
            process.wait()

"""`StoreOptimizer(model, dense=)` under Lightning, Accelerate and transformers' Trainer."""

import os
import socket
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader
from trainer_runs import (
    BATCH,
    LIBRARIES,
    MAX_NORM,
    STEPS,
    Module,
    Ratings,
    Recommender,
    lightning_trainer,
    with_accelerate,
    with_lightning,
    with_transformers,
)

import param_store as ps

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning",  # its advice on workers, folders and its own use of torch
    "ignore:.*does not have many workers",
)
each_library = pytest.mark.parametrize("train", LIBRARIES)


@pytest.fixture(autouse=True)
def _new_accelerator():
    """Accelerate keeps its first settings, and transformers leaves some in the environment."""
    before = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.clear()
    os.environ.update(before)


def assert_trains_as_stock(train, folder, store=None, **options):
    ours, stock = Recommender(store or ps.connect()), Recommender()
    train(ours, folder / "ours", **options)
    train(stock, folder / "stock", **options)
    torch.testing.assert_close(ours.values(), stock.values())
    assert not torch.equal(ours.values()[0], Recommender().values()[0])
    return ours


def assert_resumes(train, folder, new_store=ps.connect, **options):
    def run(name, stop=STEPS, resume=False):
        model = Recommender(new_store(), ps.optim.Adam(0.05))
        train(model, folder / name, stop, resume, **options)
        assert model.users.table.step == stop
        return model.values()

    unbroken = run("unbroken")
    run("broken", STEPS // 2)
    torch.testing.assert_close(run("broken", resume=True), unbroken, rtol=0, atol=0)


@each_library
def test_a_clipped_run_equals_the_same_model_on_torchs_layers(train, tmp_path):
    assert_trains_as_stock(train, tmp_path)


@each_library
def test_an_interrupted_run_ends_where_the_unbroken_one_does(train, tmp_path):
    assert_resumes(train, tmp_path)


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (with_lightning, {"gradient_clip_algorithm": "value"}),
        (with_lightning, {"precision": "bf16-mixed"}),
        (with_accelerate, {"mixed_precision": "bf16"}),
        (with_transformers, {"bf16": True}),
    ],
)
def test_other_ways_to_clip_and_mixed_precision(train, options, tmp_path):
    assert_trains_as_stock(train, tmp_path, **options)


def test_lightnings_scaler_skips_both_sides_until_float16_holds_the_gradients(tmp_path):
    def train(model, folder):
        scaler = torch.amp.GradScaler("cpu", init_scale=2**17, backoff_factor=2**-4)
        with_lightning(model, folder, plugins=MixedPrecision("16-mixed", "cpu", scaler))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # after a skip
        assert 0 < assert_trains_as_stock(train, tmp_path).users.table.step < STEPS


def test_a_second_fit_goes_on_and_its_rates_are_logged(tmp_path):
    def train(model, folder):
        for _ in range(2):
            monitor = LearningRateMonitor(log_momentum=True, log_weight_decay=True)
            lightning_trainer(
                max_steps=3,
                gradient_clip_val=MAX_NORM,
                callbacks=monitor,
                logger=CSVLogger(folder),
                log_every_n_steps=1,
                enable_checkpointing=False,
                enable_model_summary=True,
            ).fit(Module(model), DataLoader(Ratings(), BATCH))
            for rates in monitor.lrs.values():
                assert rates == pytest.approx([0.5, 0.4, 0.32])

    assert_trains_as_stock(train, tmp_path)


class TwoPlayers(Module):
    """Each loss reaches the other player's side, which `toggle_optimizer` must keep out of it."""

    def __init__(self, model):
        super().__init__(model)
        self.automatic_optimization, self.weight = False, torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(sign * self.weight * self.model(**batch)["loss"])
            self.clip_gradients(optimizer, MAX_NORM, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return self.model.optimizer(), torch.optim.SGD([self.weight], 0.1)


def two_players(model, folder, ranks=1):
    options = {"strategy": "ddp_find_unused_parameters_true", "devices": 2} if ranks > 1 else {}
    trainer = lightning_trainer(max_epochs=1, enable_checkpointing=False, **options)
    trainer.fit(TwoPlayers(model), DataLoader(Ratings(ranks), BATCH))


def test_toggled_optimizers_under_manual_optimization(tmp_path):
    assert_trains_as_stock(two_players, tmp_path)


def on_each_rank(rank, port, folder, addresses):
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    warnings.simplefilter("error", RuntimeWarning)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)

    def own_store():
        dist.barrier()  # so that a checkpoint is whole
        os.environ.update(place)  # each time, since Lightning removes some
        return ps.connect()

    def emptied_shards():
        own_store()
        for name in shared.stats() if rank == 0 else ():
            shared.drop(name)
        dist.barrier()
        return shared

    with ps.connect(addresses) as shared:
        assert_trains_as_stock(two_players, folder, own_store(), ranks=2)
        for train in LIBRARIES:
            for new_store in own_store, emptied_shards:
                inside = folder / train.__name__ / new_store.__name__
                ours = assert_trains_as_stock(train, inside, new_store(), ranks=2)
                dist.all_gather_object(replicas := [None, None], ours.values())
                torch.testing.assert_close(*replicas, rtol=0, atol=0)
                assert_resumes(train, inside, new_store, ranks=2)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_equal_torchs_layers_under_ddp_and_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with socket.create_server(("127.0.0.1", 0)) as reserved, ps.LocalCluster(2) as cluster:
        arguments = reserved.getsockname()[1], tmp_path, cluster.addresses
        torch.multiprocessing.spawn(on_each_rank, arguments, nprocs=2)

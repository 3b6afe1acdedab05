"""Whole runs under other libraries' trainers, with the store or the loader and without.

    python integration/benchmarks/library_trainers.py

It needs integration/trainers/requirements.txt. All data is random.
"""

import contextlib
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import accelerate
import datasets
import harness
import lightning
import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, StackDataset

import fastloader
import param_store

ROWS, FEATURES, BATCH, STEPS = 1_000_000, 26, 256, 100
Optimizer = torch.optim.Optimizer


class Model(lightning.LightningModule):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers, self.optimizer = nn.Sequential(*layers), None

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean()}

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self(**batch)["loss"]

    def configure_optimizers(self) -> Optimizer:
        return self.optimizer


def prepared(accelerator: accelerate.Accelerator, loader: DataLoader) -> Iterable[Any]:
    is_ours = isinstance(loader, fastloader.DataLoader)
    return fastloader.prepare(accelerator, loader) if is_ours else accelerator.prepare(loader)


def under_lightning(model: Model, loader: DataLoader) -> None:
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    lightning.Trainer(max_epochs=1, accelerator="cpu", **dict.fromkeys(off, False)).fit(
        model, loader
    )


def under_accelerate(model: Model, loader: DataLoader) -> None:
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, model.optimizer)
    for batch in prepared(accelerator, loader):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


def under_trainer(model: Model, loader: DataLoader) -> None:
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self) -> Iterable[Any]:
            return prepared(self.accelerator, loader)

        def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> float:
            return 0.0  # which is only logged, and which torch cannot take of a sparse gradient

    options = {"save_strategy": "no", "disable_tqdm": True, "lr_scheduler_type": "constant"}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        arguments = transformers.TrainingArguments(
            folder, num_train_epochs=1, max_grad_norm=0, use_cpu=True, **options
        )
        Trainer(model, arguments, optimizers=(model.optimizer, None)).train()


def click_model(*, ours: bool) -> Model:
    bag = nn.EmbeddingBag(ROWS, 64, mode="sum", sparse=True)
    if ours:
        rule = param_store.optim.Adagrad()
        bag = param_store.EmbeddingBag.from_torch(bag, param_store.connect(), "x", optimizer=rule)
    model = Model(bag, nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    dense = torch.optim.Adagrad(model.parameters())
    model.optimizer = param_store.StoreOptimizer(model, dense=dense) if ours else dense
    return model


def small_model() -> Model:
    model = Model(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1))
    model.optimizer = torch.optim.Adam(model.parameters(), fused=True)
    return model


def ratio(run: Callable[[Model, DataLoader], None], ours: tuple, peers: list[tuple]) -> str:
    turns = {k: harness.repeated(partial(run, *given)) for k, given in enumerate([ours, *peers])}
    own, *theirs = harness.race(turns, rounds=3).values()
    return f"{min(theirs) / own:.2f}x"


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {os.cpu_count()} cores")
    trainers = {"Lightning": under_lightning, "Accelerate": under_accelerate}
    trainers["`Trainer`"] = under_trainer
    harness.header("A whole epoch, over the same on torch's part", *trainers)

    ids, labels = torch.randint(ROWS, (STEPS, BATCH, FEATURES)), torch.rand(STEPS, BATCH)
    batches = DataLoader(StackDataset(x=ids, labels=labels), batch_size=None)
    ours, theirs = ((click_model(ours=ours), batches) for ours in (True, False))
    cells = (ratio(run, ours, [theirs]) for run in trainers.values())
    harness.row("param-store in process, over sparse `nn.EmbeddingBag`", *cells)

    columns = {"x": torch.randn(STEPS * BATCH, 128), "labels": labels.flatten()}
    table = datasets.Dataset.from_dict(columns).with_format("torch")
    for name, dataset, options in (
        ("tensors in a `StackDataset`", StackDataset(**columns), {}),
        ("a Hugging Face dataset", table, {}),
        ("the same with `vectorized=True`", table, {"vectorized": True}),
    ):
        ours = small_model(), fastloader.DataLoader(dataset, BATCH, shuffle=True, **options)
        peers = [
            (small_model(), DataLoader(dataset, BATCH, shuffle=True, num_workers=workers))
            for workers in (0, 2)
        ]
        harness.row(
            f"fastloader on {name}", *(ratio(run, ours, peers) for run in trainers.values())
        )


if __name__ == "__main__":
    main()

"""The training run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

import lstm_ops
import param_store
from fastloader import DataLoader
from next_token._corpus import WINDOW, Corpus
from next_token._model import Model

_BATCH = 32
_VALIDATION_BATCH = 256
_LEARNING_RATE = 8e-3
_MAX_GRAD_NORM = 1.0
_SAMPLE_BYTES = 400


@dataclass(frozen=True)
class Result:
    losses: list[float]  # of each step, in nats per byte
    validation_loss: float
    tokens_per_s: float
    rows: int
    lstm_backend: str
    sample: str


def train(
    corpus: Corpus,
    *,
    steps: int,
    seed: int,
    shards: int,
    workers: int,
    on_step: Callable[[float], object] = lambda loss: None,
) -> Result:
    """Trains, validates and samples. `shards` and `workers` change the speed, not the result."""
    torch.manual_seed(seed)
    with _open_store(shards) as store:
        model = Model(store, corpus.classes, seed)
        windows = corpus.training_windows(steps * _BATCH, seed)
        loader: DataLoader[object] = DataLoader(windows, _BATCH, num_workers=workers, seed=seed)
        losses, seconds = _fit(model, loader, on_step)
        model.eval()
        return Result(
            losses=losses,
            validation_loss=_validate(model, corpus),
            tokens_per_s=steps * _BATCH * WINDOW / seconds,
            rows=len(model.table),
            lstm_backend=lstm_ops.backend(),
            sample=model.sample(corpus.alphabet, b"\n", _SAMPLE_BYTES, seed).decode(
                errors="replace"
            ),
        )


@contextmanager
def _open_store(shards: int) -> Iterator[param_store.Store]:
    if shards == 0:
        with param_store.connect() as store:
            yield store
    else:
        with (
            param_store.LocalCluster(shards) as cluster,
            param_store.connect(cluster.addresses) as store,
        ):
            yield store


def _fit(
    model: Model, loader: DataLoader[object], on_step: Callable[[float], object]
) -> tuple[list[float], float]:
    """Returns each step's loss, and the seconds that the steps took."""
    steps = len(loader)
    dense = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE, fused=True)
    sparse = param_store.StoreOptimizer(model)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 - 2 * step / steps))
        for optimizer in (dense, sparse)
    ]
    losses = []
    started = time.perf_counter()
    for ids, targets in loader:
        loss = model.losses(ids, targets).mean()
        dense.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRAD_NORM)
        dense.step()
        sparse.step()
        for schedule in schedules:
            schedule.step()
        losses.append(loss.item())
        on_step(losses[-1])
    return losses, time.perf_counter() - started


@torch.no_grad()
def _validate(model: Model, corpus: Corpus) -> float:
    batches: DataLoader[object] = DataLoader(corpus.validation_windows(), _VALIDATION_BATCH)
    nats = sum(model.losses(ids, targets).double().sum().item() for ids, targets in batches)
    return float(nats / (len(corpus.data) - corpus.split))

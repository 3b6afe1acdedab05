"""One trainer: a model, its optimizers, and the steps that it has taken."""

import os
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fastloader
import param_store
from next_token._base.settings import Options, Settings
from next_token._data.corpus import Corpus, TrainingBatches
from next_token._model.network import ROW_LEARNING_RATE, Model, dropout_mask
from next_token._model.stock import IndexedCorpus, StockModel
from next_token._saving.checkpoint import Checkpoint, Identity, RunDirectory
from next_token._training.machine import keep_freed_memory

_LEARNING_RATE = 8e-3
_MAX_GRAD_NORM = 1.0
Callback = Callable[[int, float], Any]  # gets each step's number and loss


class Trainer:
    """With `group`, it is one of `settings.trainers`, which must all take each step together."""

    def __init__(
        self,
        corpus: Corpus,
        settings: Settings,
        store: param_store.Store,
        device: str = "cpu",
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.losses: list[float] = []  # of each step, in nats per byte
        self.seconds = 0.0  # that the steps and their loading took
        self._identity = Identity.of(corpus, settings)
        self._corpus, self._settings, self._store, self._device = corpus, settings, store, device
        self._group, self._rank = group, 0 if group is None else group.rank()
        ours = Model(store, corpus.classes, settings)
        self.model: Model | StockModel
        if settings.stock:
            self._corpus = IndexedCorpus(corpus)
            self.model = StockModel(ours, self._corpus.vocabulary).to(device)
            self._sparse = self.model.row_optimizer()
        else:
            self.model = ours.to(device)
            self._sparse = param_store.StoreOptimizer(ours, process_group=group)
        self._weights = [*self.model.lstm.parameters(), *self.model.heads.parameters()]
        self._dense = torch.optim.AdamW(self._weights, _LEARNING_RATE, fused=True)
        self._forward: nn.Module = self.model
        if group is not None:
            self._forward = nn.parallel.DistributedDataParallel(self.model, process_group=group)

    def steps(self, workers: int) -> Generator[int, None, None]:
        """Takes the remaining steps. After each, when it is safe to save, yields their count."""
        settings = self._settings
        remaining = range(len(self.losses), settings.steps)
        if not remaining:
            return
        batches = TrainingBatches(
            self._corpus, remaining, settings.seed, self._rank, settings.trainers
        )
        self.model.train()
        keep_freed_memory()
        started = time.perf_counter()
        for ids, targets in self._loader(batches, workers):
            self.losses.append(self._step(ids.to(self._device), targets.to(self._device)))
            self.seconds += time.perf_counter() - started
            yield len(self.losses)
            started = time.perf_counter()

    def fit(self, directory: RunDirectory | None, options: Options, stops: Callback) -> None:
        """Steps and saves until the end, or until the first trainer's `stops` is true."""
        with closing(self.steps(options.workers)) as steps:
            for step in steps:
                first = self._rank == 0
                last = (first and stops(step, self.losses[-1])) or step == self._settings.steps
                if first and directory and (last or step % options.save_every == 0):
                    directory.write(self.checkpoint(), self._store)
                if self._group is not None:  # the others wait here, since a pull would add rows
                    dist.broadcast(last := torch.tensor(int(last)), 0, self._group)
                if last:
                    break

    def _loader(self, batches: TrainingBatches, workers: int) -> Iterable[Any]:
        options: dict[str, Any] = {"num_workers": workers, "worker_init_fn": _leave_process_group}
        if self._settings.stock:
            return torch.utils.data.DataLoader(batches, None, **options)
        # A seed lets it replace a worker that dies.
        return fastloader.DataLoader(batches, None, seed=0 if workers else None, **options)

    def _step(self, ids: Tensor, targets: Tensor) -> float:
        step = len(self.losses)
        decay = min(1, 2 - 2 * step / self._settings.steps)
        self._dense.param_groups[0]["lr"] = _LEARNING_RATE * decay
        self._sparse.param_groups[0]["lr"] = ROW_LEARNING_RATE * decay
        mask = dropout_mask(self._settings, self._rank, step).to(self._device)
        loss = self._forward(ids, targets, mask).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(self._weights, _MAX_GRAD_NORM, foreach=True)
        # torch's Adagrad builds sparse tensors, and warns unless told whether to check them.
        with torch.sparse.check_sparse_tensor_invariants(False):
            for optimizer in (self._dense, self._sparse):
                optimizer.step()
                optimizer.zero_grad()
        loss = loss.detach()
        if self._group is not None:
            dist.all_reduce(loss, group=self._group)
        return float(loss) / self._settings.trainers

    @torch.no_grad()
    def validate(self) -> float:
        """Nats per held-out byte."""
        self.model.eval()
        nats = 0.0
        for batch in self._corpus.validation_batches():
            ids, targets = (torch.from_numpy(array).to(self._device) for array in batch)
            nats += self.model(ids, targets).double().sum().item()
        return nats / (len(self._corpus.data) - self._corpus.split)

    def checkpoint(self) -> Checkpoint:
        slots = {
            f"{slot}.{name}": value
            for name, parameter in self.model.named_parameters()
            for optimizer in (self._dense, self._sparse)
            for slot, value in optimizer.state.get(parameter, {}).items()
        }
        return Checkpoint(self._identity, self.losses, self.seconds, self.model.state_dict(), slots)

    def restore(self, directory: RunDirectory) -> None:
        """The first trainer of a group also rolls the store back."""
        checkpoint = directory.read(self._store if self._rank == 0 else None)
        self.losses, self.seconds = checkpoint.losses, checkpoint.seconds
        self.model.load_state_dict(checkpoint.weights)
        slots: dict[str, dict[str, Tensor]] = {}
        for key, value in checkpoint.slots.items():
            slot, name = key.split(".", 1)
            slots.setdefault(name, {})[slot] = value
        own = {p: slots[name] for name, p in self.model.named_parameters() if name in slots}
        # The rows of the store have their slots in it.
        for optimizer in (self._dense, self._sparse) if self._settings.stock else (self._dense,):
            parameters = enumerate(optimizer.param_groups[0]["params"])
            state = {index: own[p] for index, p in parameters if p in own}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _leave_process_group(worker: int) -> None:
    """A signal to the whole job must not end a worker before the trainer has finished its step."""
    os.setpgid(0, 0)

"""One recommender, on store layers or on torch's, trained by each library with clipping active.

Each function takes a model, trains it for `STEPS` steps or until `stop`, and saves into `folder`.
"""

import lightning
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import param_store as ps

ROWS, STEPS, BATCH, PASSES, MAX_NORM = 30, 6, 4, 2, 0.05


class Ratings(torch.utils.data.Dataset):
    """An epoch has half of the steps, on any number of ranks."""

    def __init__(self, ranks=1):
        generator = torch.Generator().manual_seed(0)
        count = ranks * BATCH * PASSES * STEPS // 2
        self.ids = torch.randint(ROWS, (count, 2), generator=generator)
        self.labels = torch.randn(count, generator=generator)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return {"ids": self.ids[index], "labels": self.labels[index]}


class Recommender(nn.Module):
    def __init__(self, store=None, rows=None):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = nn.Embedding(ROWS, 4), nn.Embedding(ROWS, 4)
        self.head = nn.Linear(4, 1)
        self.is_stock, self.is_adaptive = store is None, rows is not None
        for name in () if store is None else ("users", "items"):
            optimizer = rows or ps.optim.SGD(0.5)
            layer = ps.Embedding.from_torch(getattr(self, name), store, name, optimizer=optimizer)
            setattr(self, name, layer)

    def forward(self, ids, labels):
        scores = self.head(self.users(ids[:, 0]) * self.items(ids[:, 1]))[:, 0]
        return {"loss": (scores.float() - labels).square().mean()}

    def optimizer(self):
        kind, lr = (torch.optim.AdamW, 0.05) if self.is_adaptive else (torch.optim.SGD, 0.5)
        dense = kind(self.parameters(), lr)
        group = torch.distributed.group.WORLD  # None in one process
        return dense if self.is_stock else ps.StoreOptimizer(self, dense=dense, process_group=group)

    def values(self):
        with torch.no_grad():
            rows = [layer(torch.arange(ROWS)) for layer in (self.users, self.items)]
            return [*rows, *(param.clone() for param in self.head.parameters())]


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        optimizer = self.model.optimizer()
        return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]


def lightning_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", **quiet | options)


def with_lightning(model, folder, stop=STEPS, resume=False, ranks=1, **options):
    if ranks > 1:
        options |= {"strategy": "ddp", "devices": ranks}
    trainer = lightning_trainer(
        max_epochs=2 * stop // STEPS,
        gradient_clip_val=MAX_NORM,
        accumulate_grad_batches=PASSES,
        callbacks=ModelCheckpoint(folder, "last", enable_version_counter=False),
        **options,
    )
    path = folder / "last.ckpt" if resume else None
    trainer.fit(Module(model), DataLoader(Ratings(ranks), BATCH), ckpt_path=path)


def with_accelerate(model, folder, stop=STEPS, resume=False, ranks=1, **options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=PASSES, **options)
    optimizer = model.optimizer()
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, DataLoader(Ratings(ranks), BATCH), schedule(optimizer)
    )
    if resume:
        accelerator.load_state(folder)
    for _ in range(resume, 2 * stop // STEPS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients:
                    assert accelerator.clip_grad_norm_(model.parameters(), MAX_NORM) > MAX_NORM
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def with_transformers(model, folder, stop=STEPS, resume=False, ranks=1, **options):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=PASSES,
        max_grad_norm=MAX_NORM,
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=Ratings(ranks),
        optimizers=(model.optimizer(), None),
        callbacks=[StopAt(stop)],
    )
    trainer.train(resume_from_checkpoint=resume)
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    assert min(norms) > MAX_NORM


LIBRARIES = [with_lightning, with_accelerate, with_transformers]

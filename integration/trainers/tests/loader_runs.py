"""Training runs on fastloader that stop and resume, under Accelerate and transformers' Trainer.

As a script it is one of two processes: `python loader_runs.py RANK FOLDER`.
"""

import os
import sys
import warnings
from pathlib import Path

import datasets
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch.utils.data import Dataset, StackDataset

import fastloader

EPOCHS, ROWS, BATCH_SIZE = 3, 22, 2
X = torch.arange(ROWS * 3.0).view(ROWS, 3) / 50


class Augmented(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return {"x": X[index] + torch.rand(X[index].shape)}


def table():
    return datasets.Dataset.from_dict({"x": X.tolist()}).with_format("torch")


def stream():
    """Its shards differ in length, so one process's position is not the other's."""

    def rows(shards):
        for shard in shards:
            yield from ({"x": row} for row in X[shard].tolist())

    shards = [slice(0, 3), slice(3, 11), slice(11, 19), slice(19, 22)]
    rows = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": shards})
    return rows.with_format("torch")


DATA = {
    "augmented": lambda: {"dataset": Augmented(), "shuffle": True, "seed": 1},
    "workers": lambda: {"dataset": Augmented(), "shuffle": True, "seed": 1, "num_workers": 1},
    "tensors": lambda: {"dataset": StackDataset(x=X), "shuffle": True, "seed": 1},
    "no seed": lambda: {"dataset": StackDataset(x=X), "shuffle": True},
    "table": lambda: {"dataset": table(), "shuffle": True, "seed": 1, "vectorized": True},
    "stream": lambda: {"dataset": stream(), "seed": 1},
}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(3, 1))
        self.seen = []

    def forward(self, x):
        self.seen.append(x.tolist())
        return {"loss": self.layers(x).square().mean()}

    def story(self):
        return self.seen, [parameter.tolist() for parameter in self.parameters()]


def accelerate_run(data, way, folder, resume_at=None, **configuration):
    """`way` holds any of "skip", "register", "stateful" and "set_epoch"."""
    set_seed(0 if resume_at is None else 99)
    configuration = DataLoaderConfiguration(
        use_stateful_dataloader="stateful" in way, **configuration
    )
    accelerator = Accelerator(cpu=True, dataloader_config=configuration)
    network = Model()
    model, optimizer = accelerator.prepare(network, torch.optim.Adam(network.parameters(), 0.1))
    loader = fastloader.DataLoader(batch_size=BATCH_SIZE, **DATA[data]())
    loader = fastloader.prepare(accelerator, loader)
    if "register" in way:
        accelerator.register_for_checkpointing(loader)
    step = first = done = 0
    if resume_at is not None:
        accelerator.load_state(folder / str(resume_at))
        step, first, done = torch.load(folder / str(resume_at) / "counts.pt")
        if "skip" in way:
            loader.set_epoch(first)
        elif "set_epoch" not in way:
            first, done = loader.iteration, done * (loader.iteration == first)
    for epoch in range(first, EPOCHS):
        if "set_epoch" in way:
            loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, done) if "skip" in way else loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            step, done = step + 1, done + 1
            accelerator.save_state(folder / str(step))
            if accelerator.is_main_process:
                torch.save((step, epoch, done), folder / str(step) / "counts.pt")
        done = 0
    accelerator.wait_for_everyone()
    return network.story()


def check_accelerate(data, way, folder, **configuration):
    """Each run resumes from a checkpoint that the one before it wrote, after resuming itself."""
    seen, weights = accelerate_run(data, way, folder, **configuration)
    epoch = len(seen) // EPOCHS
    assert epoch >= 5
    assert data == "stream" or seen[:epoch] != seen[epoch : 2 * epoch]
    for step in (epoch, epoch + 1, epoch + 3):
        resumed = accelerate_run(data, way, folder, step, **configuration)
        assert resumed == (seen[step:], weights), (data, way, configuration, step)
    return seen


class Trainer(transformers.Trainer):
    data = "augmented"

    def get_train_dataloader(self):
        loader = fastloader.DataLoader(batch_size=self.args.train_batch_size, **DATA[self.data]())
        return fastloader.prepare(self.accelerator, loader)

    def get_resumed_dataloader(self, dataloader, num_batches):
        return self.accelerator.skip_first_batches(dataloader, num_batches)


def trainer_run(data, folder, resume_at, accumulation):
    set_seed(0 if resume_at is None else 99)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=accumulation,
        num_train_epochs=EPOCHS,
        learning_rate=0.1,
        save_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        ddp_find_unused_parameters=False,
    )
    trainer = Trainer(model := Model(), arguments, train_dataset=Augmented())
    trainer.data = data
    trainer.train(resume_from_checkpoint=resume_at and str(folder / f"checkpoint-{resume_at}"))
    trainer.accelerator.wait_for_everyone()
    return model.story()


def check_trainer(data, folder, accumulation=1):
    seen, weights = trainer_run(data, folder, None, accumulation)
    batches = len(seen) // EPOCHS
    steps = -(-batches // accumulation)
    assert seen[:batches] != seen[batches : 2 * batches]
    for more in (0, 2):
        resumed = trainer_run(data, folder, steps + more, accumulation)
        assert resumed == (seen[batches + more * accumulation :], weights), (data, more)


def main(rank, folder):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    warnings.filterwarnings("error", category=RuntimeWarning)
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/meet", world_size=2, rank=int(rank)
    )
    seen = check_accelerate("tensors", "skip", folder / "a")
    torch.save(seen, folder / f"seen-{rank}.pt")
    check_accelerate("augmented", "register", folder / "b")
    check_accelerate("no seed", "stateful", folder / "c")
    check_accelerate("stream", "register", folder / "d", dispatch_batches=False)
    check_accelerate("stream", "stateful set_epoch", folder / "e")
    check_accelerate("augmented", "register skip", folder / "f", dispatch_batches=True)
    check_trainer("augmented", folder / "g")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

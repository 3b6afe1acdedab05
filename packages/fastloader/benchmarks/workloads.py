"""The datasets of the speed table. Samples are made once, so the loader is what is timed."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate


class Cycle(torch.utils.data.Dataset):
    def __init__(self, samples: list, length: int, transform: Callable | None = None) -> None:
        self.samples, self.length, self.transform = samples, length, transform

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        sample = self.samples[index % len(self.samples)]
        return self.transform(sample) if self.transform else sample


@dataclass(frozen=True)
class Workload:
    title: str
    samples: Callable[[np.random.Generator], list]
    batch_size: int
    batches: int  # in an epoch
    collate: Callable = default_collate
    transform: Callable | None = None

    def dataset(self, scale: float) -> Cycle:
        length = self.batch_size * max(2, int(self.batches * scale))
        return Cycle(self.samples(np.random.default_rng(0)), length, self.transform)


def vectors(rng):
    return [(torch.from_numpy(rng.random(784, np.float32)), i % 10) for i in range(4096)]


def records(rng):
    return [{f"f{k}": rng.random(4 + 4 * k, np.float32) for k in range(12)} for _ in range(2048)]


def images(rng):
    return [(torch.from_numpy(rng.random((3, 224, 224), np.float32)), i) for i in range(256)]


def sentences(rng):
    return [torch.from_numpy(rng.integers(1, 30_000, rng.integers(16, 257))) for _ in range(4096)]


def pad(batch):
    return pad_sequence(batch, batch_first=True), torch.tensor([len(s) for s in batch])


def jpegs(rng):
    from PIL import Image

    files = [io.BytesIO() for _ in range(64)]
    for file in files:
        coarse = Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return [file.getvalue() for file in files]


def decode(data):
    from PIL import Image

    left, top = np.random.randint(150, size=2)
    return np.array(Image.open(io.BytesIO(data)).crop((left, top, left + 224, top + 224)))


WORKLOADS = {
    "tiny": Workload("784 floats and a label, batch 32", vectors, 32, 1875),
    "dict": Workload("dict of 12 small arrays, batch 64", records, 64, 100),
    "images": Workload("3x224x224 float32, batch 64", images, 64, 24),
    "tokens": Workload(
        "variable-length tokens, padding collate, batch 32", sentences, 32, 400, pad
    ),
    "jpeg": Workload("JPEG decode and crop, batch 32", jpegs, 32, 16, transform=decode),
}

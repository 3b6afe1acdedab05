"""Data that is already in memory, shuffled and with no workers, as Markdown tables.

    python packages/fastloader/benchmarks/in_memory.py [rows] [images] [memory] [--repeats 3]

Each contender is timed over whole epochs, in turn with the others, after a turn of warming up, and
a column gives the median. Every table row runs in a new process, since the allocator's history
decides whether a large batch gets fresh pages. Needs Linux and glibc.
"""

import argparse
import ctypes
import multiprocessing
import os
import resource
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

import harness
import torch
from torch.utils.data import TensorDataset, random_split

import fastloader

LOADERS = {"fastloader": fastloader.DataLoader, "torch": torch.utils.data.DataLoader}
ROWS, IMAGES, MANY_ROWS = 60_000, 500, 10_000_000
IMAGE_FORMS = {
    "list of arrays": lambda x: [(image.numpy().copy(), n) for n, image in enumerate(x)],
    "list of tensors": lambda x: [(image.clone(), n) for n, image in enumerate(x)],
    "TensorDataset": lambda x: TensorDataset(x, torch.arange(len(x))),
}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # of glibc's mallopt


def consume(batches):
    for _batch in batches:  # which holds each batch while the next is made, as a training loop does
        pass


def race(epochs, repeats, quick=()):
    """The seconds that each one's epoch takes. The `quick` ones alternate ten times in a round."""
    slots = [(name, 0) for name in epochs] + [(name, n) for n in range(1, 10) for name in quick]
    turns = {
        (name, n): harness.burst(lambda name=name: consume(epochs[name]()), 0.01)
        for name, n in slots
    }
    seconds = harness.race(turns, rounds=repeats)
    return {name: median(s for (own, _), s in seconds.items() if own == name) for name in epochs}


def in_new_process(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "fastloader"])
    with context.Pool(1) as pool:
        return pool.apply(function, arguments)


def summary(*titled):
    for title, ratios in titled:
        print(f"\n{title}: geometric mean {geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x.")


def time_rows(width, size, split, repeats):
    x, y = torch.rand(ROWS, width), torch.randint(10, (ROWS,))
    dataset = random_split(TensorDataset(x, y), [0.8, 0.2])[0] if split else TensorDataset(x, y)
    chosen = torch.tensor(dataset.indices) if split else None

    def by_hand():
        order = torch.randperm(len(dataset))
        for index in (chosen[order] if split else order).split(size):
            yield x.index_select(0, index), y.index_select(0, index)

    epochs = {name: kind(dataset, size, True).__iter__ for name, kind in LOADERS.items()}
    seconds = race(epochs | {"by hand": by_hand}, repeats, quick=("fastloader", "by hand"))
    return [len(dataset) / each for each in seconds.values()]


def rows(repeats):
    title = f"{ROWS:,} rows of floats and a label, in millions of rows per second."
    names = ("Over torch", "Over by hand", *LOADERS, "by hand")
    harness.header("Floats", "Batch", "Dataset", *names, title=title)
    over_torch, over_hand = [], []
    for width, size, split in product((16, 128, 784), (64, 512, 4096), (False, True)):
        rates = ours, torchs, hand = in_new_process(time_rows, width, size, split, repeats)
        over_torch.append(ours / torchs)
        over_hand.append(ours / hand)
        ratios = f"{over_torch[-1]:.1f}x", f"{over_hand[-1]:.2f}x"
        cells = (f"{rate / 1e6:.2f}" for rate in rates)
        harness.row(width, size, "split" if split else "whole", *ratios, *cells)
    summary(("Over torch", over_torch), ("Over by hand", over_hand))


def time_images(form, size, warm, repeats):
    if warm:  # malloc then keeps all that is freed, which is torch's best case
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    x = torch.ones(IMAGES, 3, 200, 200)
    dataset, out = IMAGE_FORMS[form](x), torch.ones(2, size, *x.shape[1:])

    def copying():
        return (out[n % 2, : len(part)].copy_(part) for n, part in enumerate(x.split(size)))

    epochs = {name: kind(dataset, size, True).__iter__ for name, kind in LOADERS.items()}
    seconds = race(epochs | {"copy": copying}, 3 * repeats)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    consume(epochs["torch"]())
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
    return [x.nbytes / each for each in seconds.values()], faults * size / IMAGES


def images(repeats):
    title = f"{IMAGES:,} images of 3x200x200 floats and a label, in GB per second."
    names = (*LOADERS, "copy", "torch's page faults a batch", "Over torch, heap kept")
    harness.header("Dataset", "Batch, MB", "Over torch", *names, title=title)
    usual, kept = [], []
    for form, size in product(IMAGE_FORMS, (11, 32, 64, 125)):
        rates, faults = in_new_process(time_images, form, size, False, repeats)
        warm_rates, _ = in_new_process(time_images, form, size, True, repeats)
        usual.append(rates[0] / rates[1])
        kept.append(warm_rates[0] / warm_rates[1])
        cells = [f"{rate / 1e9:.1f}" for rate in rates] + [f"{faults:,.0f}", f"{kept[-1]:.2f}x"]
        harness.row(form, f"{size * 0.48:.0f}", f"{usual[-1]:.2f}x", *cells)
    summary(("Over torch", usual), ("With the heap kept", kept))


def peak_bytes(name, split):
    """What the first 100 batches add to the process's peak."""
    dataset = TensorDataset(torch.ones(MANY_ROWS, 4), torch.ones(MANY_ROWS))
    if split:
        dataset = random_split(dataset, [0.8, 0.2])[0]
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = harness.resident_bytes("VmRSS")
    batches = iter(LOADERS[name](dataset, 4096, True))
    consume(next(batches) for _ in range(100))
    return harness.resident_bytes("VmHWM") - before


def memory(_):
    title = f"Peak memory that a loader adds to {MANY_ROWS:,} rows, in MB."
    harness.header("Dataset", *LOADERS, title=title)
    for split in (False, True):
        peaks = (in_new_process(peak_bytes, name, split) for name in LOADERS)
        harness.row("split" if split else "whole", *(f"{peak / 1e6:.0f}" for peak in peaks))


TABLES = {"rows": rows, "images": images, "memory": memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    args = harness.parse(parser, TABLES)
    print(f"torch {torch.__version__}, {os.cpu_count()} cores.")
    for name in args.names:
        TABLES[name](args.repeats)


if __name__ == "__main__":
    main()

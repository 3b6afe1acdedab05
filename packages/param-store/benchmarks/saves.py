"""What saves cost a trainer, on one shard with Adagrad rows of dim 64.

    python packages/param-store/benchmarks/saves.py [NAME...] [--repeats N] [--rows N...]

`pause` has another client push 8,192 Zipf(1.1) ids again and again during a `checkpoint`, and
then as often with no save, since the longest of more pushes is longer by chance alone. `durable` is
the same with a log. Both run on 250,000, a million and four million rows. `delta` pushes 1% of a
million rows, chosen evenly, between a full save and a delta. Each figure is the median of the
repeats.
"""

import argparse
import functools
import gc
import shutil
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import numpy as np
import torch
from harness import timed
from speed import DIM, GRAD, batches, one_shard, ours

import param_store as ps


def pause(rows, repeats, durable=False):
    with (
        tempfile.TemporaryDirectory() as folder,
        ps.LocalCluster(1, directory=folder, durable=durable) as cluster,
        ps.connect(cluster.addresses) as saver,
        ps.connect(cluster.addresses) as trainer,
        ThreadPoolExecutor(1) as pool,
    ):
        ours(trainer, rows)
        table, stream, figures = trainer.table("items"), batches(rows), []
        gc.freeze()  # a full collection of torch's objects would be the longest push
        for index in range(repeats):
            saving, pushes = pool.submit(timed, saver.checkpoint, str(index)), []
            while not pushes or not saving.done():
                pushes.append(timed(table.push, next(stream), GRAD))
            quiet = max(timed(table.push, next(stream), GRAD) for _ in pushes)
            tail = np.quantile(pushes, 0.99)
            figures.append((len(pushes), saving.result(), max(pushes), tail, quiet))
            shutil.rmtree(Path(folder, "shard-0", "checkpoints"))
        gc.unfreeze()
        trainer.drop("items")  # which spares the last save
    count, save, longest, tail, quiet = np.median(figures, axis=0)
    times = [f"{1000 * seconds:,.0f} ms" for seconds in (save, longest, tail, quiet)]
    name = f"{rows:,}" + ", durable" * durable
    harness.row(name, f"{count:,.0f}", *times[:2], f"{longest / save:.1%}", *times[2:])


def delta(rows, repeats):
    def size(path):
        return sum(file.stat().st_size for file in path.iterdir())

    with tempfile.TemporaryDirectory() as folder, one_shard() as store:
        ours(store, rows)
        full, later, times = Path(folder, "full"), Path(folder, "delta"), []
        for _ in range(repeats):
            for path in (full, later):
                shutil.rmtree(path, ignore_errors=True)
            whole = timed(store.save, full)
            ids = torch.randperm(rows)[: rows // 100]
            store.table("items").push(ids, torch.randn(len(ids), DIM))
            times.append((timed(functools.partial(store.save, later, base=full)), whole))
        sizes = size(later) / 1e6, size(full) / 1e6
    seconds = [1000 * statistics.median(own) for own in zip(*times, strict=True)]
    for what, unit, (part, whole) in (("bytes", "MB", sizes), ("time", "ms", seconds)):
        name = f"a delta's {what}, against a full save's"
        harness.row(name, f"{part:.1f} {unit}", f"{whole:.1f} {unit}", f"{part / whole:.1%}")


def main():
    settings = {"pause": pause, "durable": functools.partial(pause, durable=True), "delta": delta}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+")
    flags = harness.parse(parser, settings)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {ps.backend()}")
    if pauses := [name for name in flags.names if name != "delta"]:
        after = "Share", "99th percentile", "Longest with no save"
        harness.header("Rows", "Pushes", "Checkpoint", "Longest push", *after)
    for name in pauses:
        for rows in flags.rows or (250_000, 10**6, 4 * 10**6):
            settings[name](rows, flags.repeats)
    if "delta" in flags.names:
        harness.header("Setting", "Measured", "Against", "Share")
        for rows in flags.rows or (10**6,):
            delta(rows, flags.repeats)


if __name__ == "__main__":
    main()

"""One step is a pull and an Adagrad push of 8,192 Zipf(1.1) ids, dim 64, on a million rows.

    python packages/param-store/benchmarks/speed.py [NAME...] [--repeats N] [--rows N]

The rows are sparse, fbgemm, ray, durable, large and shard; the default is all. The peers are not
part of the workspace: install `ray`, and `fbgemm-gpu-cpu` with the torch that it was built for.
Ray queries cloud metadata addresses when it starts, so its row runs only under
scripts/loopback-only. `large` uses ten times the rows: about 6 GB of memory, and as much disk.
`shard` gives the figures of one durable shard process from which
docs/param-store/scaling-out.md sizes a store.
"""

import argparse
import contextlib
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import torch
from harness import resident_bytes, timed

import param_store as ps

BATCH, DIM, LR, EPS = 8192, 64, 0.01, 1e-8
TURN = 10  # steps that one contender takes before the next has its turn
GRAD = torch.randn(BATCH, DIM, generator=torch.Generator().manual_seed(0))


def batches(rows, count=BATCH, seed=0):
    """Endless fresh batches. Popular ids are scattered over the table."""
    rng = np.random.default_rng(seed)
    while True:
        yield torch.from_numpy(rng.zipf(1.1, count) % rows * 2654435761 % rows)


def compare(contenders, repeats):
    """Median milliseconds a step for each (step, rows), taking turns on the same batches."""

    def turn(step, rows):
        stream = batches(rows)
        return lambda: [timed(step, ids) for ids in [next(stream) for _ in range(TURN)]]

    turns = {place: turn(*contender) for place, contender in enumerate(contenders)}
    return [1000 * median for median in harness.race(turns, rounds=repeats).values()]


def filled(store, name, rows):
    table = store.table(name, dim=DIM, optimizer=ps.optim.Adagrad(lr=LR, eps=EPS))
    for start in range(0, rows, BATCH):
        table.pull(torch.arange(start, min(rows, start + BATCH)))
    return table


def ours(store, rows):
    layer = ps.Embedding(filled(store, "items", rows))
    return stepper(layer, ps.StoreOptimizer(layer)), rows


def stepper(layer, optimizer):
    def step(ids):
        optimizer.zero_grad()
        layer(ids).backward(GRAD)
        optimizer.step()

    return step


@contextlib.contextmanager
def one_shard(**options):
    with ps.LocalCluster(1, **options) as cluster, ps.connect(cluster.addresses) as store:
        yield store


def speedup(name, times):
    harness.row(name, f"{times[0]:.2f} ms", f"{times[1]:.2f} ms", f"{times[1] / times[0]:.2f}x")


def sparse(rows, repeats):
    torch.sparse.check_sparse_tensor_invariants.disable()
    layer = torch.nn.Embedding(rows, DIM, sparse=True)
    peer = stepper(layer, torch.optim.Adagrad(layer.parameters(), lr=LR, eps=EPS))
    times = compare([ours(ps.connect(), rows), (peer, rows)], repeats)
    speedup("in process, against sparse `nn.Embedding`", times)


def fbgemm(rows, repeats):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    layer = tables.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, DIM, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ADAGRAD,
        learning_rate=LR,
        eps=EPS,
    )
    offsets = torch.arange(BATCH + 1)
    peer = lambda ids: layer(ids, offsets).backward(GRAD)  # noqa: E731
    times = compare([ours(ps.connect(), rows), (peer, rows)], repeats)
    speedup("in process, against FBGEMM", times)


class Actor:
    def __init__(self, rows):
        self.weight, self.sums = torch.rand(rows, DIM), torch.zeros(rows, DIM)

    def pull(self, ids):
        return self.weight.index_select(0, torch.tensor(ids)).numpy()

    def push(self, ids, grads):
        ids, grads = torch.tensor(ids), torch.tensor(grads)
        sums = self.sums.index_select(0, ids).addcmul_(grads, grads)
        self.sums.index_copy_(0, ids, sums)
        self.weight.index_add_(0, ids, grads.div_(sums.sqrt_().add_(EPS)), alpha=-LR)


def ray(rows, repeats):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise OSError("Ray starts only under scripts/loopback-only")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    with ray.init("local", include_dashboard=False, logging_level="ERROR"), one_shard() as store:
        actor = ray.remote(Actor).remote(rows)

        def peer(ids):  # like ours, it sends each distinct id once
            distinct, places = ids.unique(return_inverse=True)
            found = torch.tensor(ray.get(actor.pull.remote(distinct.numpy())))
            found.index_select(0, places)
            grads = found.zero_().index_add_(0, places, GRAD)
            ray.get(actor.push.remote(distinct.numpy(), grads.numpy()))

        times = compare([ours(store, rows), (peer, rows)], repeats)
    speedup("one gRPC shard, against a Ray actor", times)


def durable(rows, repeats):
    with (
        tempfile.TemporaryDirectory() as folder,
        one_shard(directory=folder, durable=True) as logged,
        one_shard() as plain,
    ):
        times = compare([ours(logged, rows), ours(plain, rows)], repeats)
    speedup("`--durable`, against not", times)


def large(rows, repeats):
    small, many = ours(ps.connect(), rows), 10 * rows
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = resident_bytes("VmRSS")
    with ps.connect() as store, tempfile.TemporaryDirectory() as folder:
        big = ours(store, many)
        held = resident_bytes("VmRSS") - before
        store.save(folder)
        peak = resident_bytes("VmHWM") - before
        speedup(f"{many:,} rows, against {rows:,}", compare([big, small], repeats))
    extra = held / many - 2 * DIM * 4
    harness.row("bytes a row beyond values and slots", f"{extra:.1f}", "", "")
    harness.row("peak memory while growing and saving", f"{peak / held:.2f}x", "", "")


def shard(rows, repeats):
    def report(name, value, unit):
        harness.row(f"one shard: {name}", f"{value:,.0f} {unit}", "", "")

    def start_seconds(directory):
        start = time.perf_counter()
        with ps.LocalCluster(1, directory=directory, durable=True):
            return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as name:
        data, saved = Path(name, "data"), Path(name, "saved")
        with (
            ps.LocalCluster(1, directory=data, durable=True) as cluster,
            ps.connect(cluster.addresses) as store,
        ):
            process = cluster._shards[0].process.pid
            before = resident_bytes("VmRSS", process)
            step, _ = ours(store, rows)
            report("memory", (resident_bytes("VmRSS", process) - before) / rows, "bytes a row")

            rng, count = np.random.default_rng(0), min(BATCH, rows)
            # Distinct ids from the whole table, so that every row counts and few are in the cache.
            picks = [
                np.resize(rng.choice(rows, count, replace=False), BATCH)
                for _ in range(TURN * repeats)
            ]
            times = [timed(step, torch.from_numpy(ids)) for ids in picks]
            report("pull and push over gRPC", count / statistics.median(times), "rows/s")

            store.checkpoint("a")  # brings `latest` up to date, so the next is written only once
            report("save to its directory", rows / timed(store.checkpoint, "b"), "rows/s")
            report("`store.save`, through the client", rows / timed(store.save, saved), "rows/s")
            report("`store.load`, through the client", rows / timed(store.load, saved), "rows/s")
            report("disk", sum(f.stat().st_size for f in saved.iterdir()) / rows, "bytes a row")
        # This includes starting the process, so it understates a large shard's rate.
        report("start from its directory", rows / start_seconds(data), "rows/s")


def main():
    settings = {row.__name__: row for row in (sparse, fbgemm, ray, durable, large, shard)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=30, help=f"turns of {TURN} steps")
    parser.add_argument("--rows", type=int, default=10**6)
    flags = harness.parse(parser, settings)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {ps.backend()}")
    harness.header("Setting", "param-store", "Other", "Speed")
    for name in flags.names:
        try:
            settings[name](flags.rows, flags.repeats)
        except (ImportError, OSError) as error:
            harness.row(name, f"not run: {str(error).splitlines()[0]}", "", "")


if __name__ == "__main__":
    main()

"""Steps through shard processes on this machine, against sparse `nn.Embedding` in the trainer.

    python packages/param-store/benchmarks/wire.py [NAME...] [--repeats N] [--rows N]

A step is a pull and an Adagrad push of Zipf(1.1) ids, with rows of 64. `large` and `small` have
8,192 and 128 ids on one table, and `tables` has 512 on each of 26, which share the rows. They use
one shard. torch's layer runs on all its threads and on one, and the faster counts. In `trainers`,
8 processes step at once on 2 shards, with 1,024 ids each; one trainer alone stands beside them.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import harness
import numpy as np
import torch
from harness import timed
from speed import DIM, EPS, LR, TURN, batches, filled, one_shard

import param_store as ps


def report(name, ours, other):
    def cells(seconds):
        return [f"{1000 * np.percentile(seconds, rank):.2f}" for rank in (50, 99)]

    speed = statistics.median(other) / statistics.median(ours)
    harness.row(name, *cells(ours), *cells(other), f"{speed:.2f}x")


def stepper(call, optimizer, count, tables):
    grads = [torch.randn(count, DIM, generator=torch.Generator().manual_seed(0))] * tables

    def step(ids):
        optimizer.zero_grad()
        torch.autograd.backward(call(ids), grads)
        optimizer.step()

    return step


def ours(tables, count):
    layers = {table.name: ps.Embedding(table) for table in tables}
    if len(layers) == 1:
        (model,) = layers.values()
        call = lambda ids: [model(ids[0])]  # noqa: E731
    else:
        model = ps.EmbeddingCollection(layers)
        call = lambda ids: list(model(dict(zip(layers, ids, strict=True))).values())  # noqa: E731
    return stepper(call, ps.StoreOptimizer(model), count, len(tables))


def theirs(rows, count, tables):
    torch.sparse.check_sparse_tensor_invariants.disable()
    layers = torch.nn.ModuleList(torch.nn.Embedding(rows, DIM, sparse=True) for _ in range(tables))
    optimizer = torch.optim.Adagrad(layers.parameters(), lr=LR, eps=EPS)
    each = list(layers)
    call = lambda ids: [layer(own) for layer, own in zip(each, ids, strict=True)]  # noqa: E731
    return stepper(call, optimizer, count, tables)


def against_torch(name, rows, repeats, count, tables=1):
    rows, all_threads = rows // tables, torch.get_num_threads()

    def turn(step, threads, seed):
        stream = batches(rows, count, seed)

        def take():
            torch.set_num_threads(threads)
            steps = [[next(stream) for _ in range(tables)] for _ in range(TURN)]
            return [timed(step, ids) for ids in steps]

        return take

    with one_shard() as store:
        remote = ours([filled(store, f"t{index}", rows) for index in range(tables)], count)
        peer = theirs(rows, count, tables)
        # torch's two settings share a table, so one must not find the other's rows in the cache.
        turns = [turn(remote, all_threads, 0), turn(peer, 1, 1), turn(peer, all_threads, 0)]
        ours_s, *theirs_s = harness.samples(dict(enumerate(turns)), rounds=repeats).values()
    report(name, ours_s, min(theirs_s, key=statistics.median))


def large(rows, repeats):
    against_torch("8,192 ids", rows, repeats, 8192)


def small(rows, repeats):
    against_torch("128 ids", rows, repeats, 128)


def tables(rows, repeats):
    against_torch("26 tables in a collection, 512 ids each", rows, repeats, 512, 26)


def train(addresses, rows, seed, barrier, seconds):
    """The times of the steps that fit into `seconds`, from when all trainers are ready."""
    torch.set_num_threads(1)
    with ps.connect(addresses) as store:
        step, stream = ours([store.table("items")], 1024), batches(rows, 1024, seed)
        steps = [[next(stream)] for _ in range(2000)]
        for ids in steps[:TURN]:
            step(ids)
        barrier.wait()
        end, times = time.perf_counter() + seconds, []
        while time.perf_counter() < end:
            times.append(timed(step, steps[len(times) % len(steps)]))
        return times


def trainers(rows, repeats):
    seconds, context = repeats / 10, multiprocessing.get_context("spawn")
    harness.header("Trainers on 2 shards", "Median, ms", "99th percentile", "Steps a second in all")
    with (
        ps.LocalCluster(2) as cluster,
        ps.connect(cluster.addresses) as store,
        context.Manager() as manager,
        ProcessPoolExecutor(8, context) as pool,
    ):
        filled(store, "items", rows)
        for count in (1, 8):
            barrier = manager.Barrier(count)
            given = [(cluster.addresses, rows, seed, barrier, seconds) for seed in range(count)]
            times = np.concatenate(list(pool.map(train, *zip(*given, strict=True))))
            ranks = (f"{1000 * np.percentile(times, rank):.2f}" for rank in (50, 99))
            harness.row(count, *ranks, f"{len(times) / seconds:.0f}")


def main():
    settings = {row.__name__: row for row in (large, small, tables, trainers)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=100, help=f"turns of {TURN} steps")
    parser.add_argument("--rows", type=int, default=10**6)
    flags = harness.parse(parser, settings)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {ps.backend()}")
    if flags.names != ["trainers"]:
        ranks = "99th percentile"
        harness.header("Step", "One shard, ms", ranks, "`nn.Embedding`, ms", ranks, "Speed")
    for name in sorted(flags.names, key=list(settings).index):
        settings[name](flags.rows, flags.repeats)


if __name__ == "__main__":
    main()

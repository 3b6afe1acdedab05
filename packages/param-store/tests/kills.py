"""Kills durable shards at random moments, while several clients push, save and load.

    python packages/param-store/tests/kills.py [--kills N] [--seed S]

Each client repeats its changes on a store in process, and the shards must equal those bit for bit.
The seed fixes what each client does and the pauses between kills, but not how they interleave.
"""

import argparse
import collections
import contextlib
import itertools
import random
import shutil
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import contents
import param_store as ps
from param_store._launch.local_cluster import ShardProcess

SHARDS, CLIENTS = 2, 3
KILLS_A_ROUND = 4  # after these, the clients pause and the whole store is loaded under one more
RARE = ["assign", "save", "save", "load", "delete", "checkpoint"]


class Shards:
    def __init__(self, root):
        self.folders = [root / f"shard-{index}" for index in range(SHARDS)]
        self.processes = [self._start(index, 0) for index in range(SHARDS)]
        self.addresses = [process.wait_until_ready() for process in self.processes]
        self.met = collections.Counter()  # what the kills left on the disk

    def _start(self, index, port):
        place = f"--shard={index}", f"--num-shards={SHARDS}", f"--directory={self.folders[index]}"
        return ShardProcess([*place, f"--port={port}", "--durable", "--save-every=0.01"])

    def bounce(self, index):
        self.processes[index].process.kill()
        self.processes[index].wait()
        latest = self.folders[index] / "latest"
        self.met["kills"] += 1
        self.met["on a chain"] += contents.manifest(latest)["version"] == 2
        self.met["while trimming the log"] += (self.folders[index] / "log.new").exists()
        self.processes[index] = self._start(index, self.addresses[index].rpartition(":")[2])
        self.processes[index].wait_until_ready()

    def close(self):
        for shard in self.processes:
            shard.process.kill()
            shard.wait()


def until_done(call):
    """A save or a load may fail when its shard is killed, and is then called again."""
    for _ in range(100):
        try:
            return call()
        except ConnectionError:
            pass
        except ValueError as error:
            if "the shard restarted" not in str(error):
                raise
    raise AssertionError("it failed 100 times")


def only(name, found):
    tables, records = found
    return tables[name], {place: record for place, record in records.items() if place[0] == name}


class Client:
    def __init__(self, index, seed, addresses, root):
        self.name, self.root, self.is_first = f"t{index}", root / f"client-{index}", index == 0
        self.rng = random.Random(f"{seed}:{index}")
        self.generator = torch.Generator().manual_seed(self.rng.getrandbits(32))
        self.store, self.twin = ps.connect(addresses, timeout=120), ps.connect()
        options = [{}, {"admit_after": 2}, {"max_idle_steps": 40}][index % 3]
        self.tables = [s.table(self.name, 8, ps.optim.Adam(0.01), **options) for s in self.both]
        self.saves, self.base, self.done = itertools.count(), None, collections.Counter()

    @property
    def both(self):
        return self.store, self.twin

    def work(self, stop):
        while not stop.is_set():
            kind = self.rng.choice(RARE) if self.rng.random() < 0.1 else "push"
            ids = torch.randint(300, (20,), generator=self.generator)
            values = torch.randn(20, 8, generator=self.generator)
            if kind in ("push", "assign"):
                for table in self.tables:
                    getattr(table, kind)(ids, values + table.pull(ids))
            elif kind == "delete":
                for table in self.tables:
                    table.delete(ids)
            elif kind == "save":
                self.save()
            elif kind == "load" and self.base is not None:
                for store in self.both:
                    store.load(self.base, tables=[self.name])
            elif kind == "checkpoint" and self.is_first:
                until_done(lambda: self.store.checkpoint("named"))
            else:
                continue
            self.done[kind] += 1

    def save(self):
        if (number := next(self.saves)) % 6 == 0:
            shutil.rmtree(self.root, ignore_errors=True)
            self.base = None
        path = self.root / str(number)
        until_done(lambda: self.store.save(path, base=self.base, wait=False).result())
        assert only(self.name, contents.saved(path)) == only(self.name, contents.of(self.twin))
        self.base = path


def run(root, kills, seed):
    """Returns how often each thing happened."""
    rng = random.Random(seed)

    def kill_during(futures, count, longest_pause_s):
        for _ in range(count):
            time.sleep(rng.uniform(0, longest_pause_s))
            if not any(future.done() and future.exception() for future in futures):
                shards.bounce(rng.randrange(SHARDS))

    def require_equal(found):
        for client in clients:
            assert only(client.name, found) == only(client.name, contents.of(client.twin))

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="error"))  # such as one of a loss
        warnings.filterwarnings("ignore", ".* will be a full save|the save to .* failed")
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        shards = stack.enter_context(contextlib.closing(Shards(root)))
        clients = [Client(index, seed, shards.addresses, root) for index in range(CLIENTS)]
        for client in clients:
            stack.enter_context(client.store)
        store = clients[0].store
        store.table("still", 256).pull(torch.arange(400))  # so that deltas are worth writing
        while (left := kills - shards.met["kills"]) > 0:
            stop = threading.Event()
            futures = [pool.submit(client.work, stop) for client in clients]
            try:
                kill_during(futures, min(KILLS_A_ROUND, left), 1.0)
            finally:
                stop.set()
            for future in futures:
                future.result()
            require_equal(contents.of(store))
            if shards.met["kills"] < kills:
                store.save(root / "whole")
                loading = pool.submit(until_done, lambda: store.load(root / "whole"))
                kill_during([loading], 1, 0.1)
                loading.result()
                require_equal(contents.of(store))
        shards.close()
        require_equal(contents.saved(shards.folders))
    return sum((client.done for client in clients), shards.met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        print("nothing lost or doubled:", dict(run(Path(folder), flags.kills, flags.seed)))

"""Requests on different tables run side by side, and a push is applied after its reply."""

import contextlib
import errno
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch

import contents
import param_store as ps
from param_store._protocol.requests import Change, Push, Request, Stamp
from param_store._serving.metrics import Metrics
from param_store._shard import log, readers
from param_store._shard.handler import Handler
from param_store._shard.table import ShardTable


def counting(store, *names):
    return [store.table(name, 1, ps.optim.SGD(1), "zeros") for name in names]


def before_updates(monkeypatch, name, step):
    def plan(self, *arguments):
        return [step] * (self.settings.name == name) + plan_push(self, *arguments)

    plan_push = ShardTable.plan_push
    monkeypatch.setattr(ShardTable, "plan_push", plan)


class Hold:
    """A step that lasts until the `with` block ends."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def __call__(self):
        self.reached.set()
        self.released.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.released.set()


@pytest.fixture
def clients(shard_here):
    """A shard, and three clients of its tables "a" and "b"."""
    shard = shard_here()
    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(ps.connect([shard.address])) for _ in range(3)]
        yield shard, stores, [counting(store, "a", "b") for store in stores]


def test_another_table_is_served_while_a_push_is_applied(clients, monkeypatch):
    shard, stores, ((a, _), (same_a, _), (_, b)) = clients
    lanes, waits_for_all = shard.engine._lanes, []
    wait_for_all = lanes.wait
    monkeypatch.setattr(lanes, "wait", lambda s: waits_for_all.append(s) or wait_for_all(s))
    with ThreadPoolExecutor(2) as pool:
        with Hold() as hold:
            before_updates(monkeypatch, "a", hold)
            a.push(1, [1])
            assert hold.reached.wait(30)
            pulling = pool.submit(same_a.pull, 1)
            describing = pool.submit(stores[1].stats)
            assert not wait([pulling, describing], 0.3).done
            assert b.pull(7) == 0  # which stores it
            b.push(7, [2])
            assert (b.pull(7), len(b), b.ids(), b.contains(7)) == (-2, 1, 7, True)
            assert not waits_for_all
        assert pulling.result() == -1
        assert [describing.result()[name]["step"] for name in "ab"] == [1, 1]


def test_another_table_is_pulled_while_a_push_is_logged(clients, monkeypatch):
    _, _, ((a, _), (_, b), _) = clients
    b.push(7, [2])
    append = log.Log.append
    with ThreadPoolExecutor(1) as pool:
        with Hold() as hold:
            monkeypatch.setattr(log.Log, "append", lambda *given: (hold(), append(*given)))
            pushing = pool.submit(a.push, 1, [1])
            assert hold.reached.wait(30)
            assert b.pull(7) == -2
            assert not wait([pushing], 0.2).done
        pushing.result()
    assert a.pull(1) == -1


def test_a_kill_between_the_reply_and_the_rows_loses_nothing(clients, monkeypatch, tmp_path):
    _, _, ((a, _), _, _) = clients
    with Hold() as hold:
        before_updates(monkeypatch, "a", hold)
        a.push(1, [1])
        shutil.copytree(tmp_path / "shard", tmp_path / "killed")
    with ps.connect() as store:
        store.load([tmp_path / "killed"])
        assert store.table("a").pull(1) == -1


def test_a_push_without_memory_is_kept_and_no_row_is_seen_without_it(clients, monkeypatch):
    def allocate():
        if is_short:
            raise MemoryError

    _, stores, ((a, b), _, _) = clients
    before_updates(monkeypatch, "a", allocate)
    is_short = True
    a.push(1, [1])
    for call in lambda: a.pull(1), stores[0].stats:
        with pytest.raises(MemoryError, match="which it keeps"):
            call()
    assert b.pull(1) == 0
    is_short = False
    assert (a.pull(1), a.step) == (-1, 1)


def test_a_scrape_shows_what_was_acknowledged(clients, monkeypatch):
    shard, _, ((a, _), _, _) = clients
    monkeypatch.setattr(shard.engine, "keep_promises", lambda names: None)
    a.push([1, 2], [[1], [1]])
    found = {m.name: [s.value for s in m.samples] for m in Metrics(shard.engine).collect()}
    assert (found["param_store_rows"], found["param_store_step"]) == ([2, 0], [1, 0])


def test_a_push_that_cannot_be_logged_is_refused_and_leaves_no_trace(clients, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    _, _, ((a, _), _, _) = clients
    with monkeypatch.context() as patch:
        patch.setattr(log.os, "pwrite", full)
        with pytest.raises(OSError, match="No space left"):
            a.push(1, [1])
    a.push(1, [2])
    assert (a.pull(1), a.step) == (-2, 1)


def test_a_change_that_arrives_on_many_threads_at_once_is_applied_once(clients):
    def send(_):
        for sequence in range(1, 201):
            name = "ab"[sequence % 2]
            push = Push({}, name, np.array([1]), np.ones((1, 1), np.float32))
            handler.handle_beside(Request(Change([push]), Stamp("c", sequence)))[1]()

    shard, _, (tables, _, _) = clients
    handler = Handler(shard.engine)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, range(4)))
    assert [(table.pull(1), table.step) for table in tables] == [(-100, 100)] * 2


def test_trainers_on_shared_tables_see_whole_steps_and_the_log_repeats_them(serve, tmp_path):
    """A step adds 1 to all rows of two tables, so the pair's rows are equal at any instant."""

    def work(seed):
        rng, steps = random.Random(seed), [0, 0]
        with ps.connect([shard.address]) as store:
            models = [
                ps.EmbeddingCollection({t.name: ps.Embedding(t) for t in counting(store, *pair)})
                for pair in ("ab", "cd")
            ]
            optimizers = list(map(ps.StoreOptimizer, models))
            for turn in range(60):
                steps[pair := rng.randrange(2)] += 1
                rows = torch.cat(list(models[pair](dict.fromkeys(names[pair], ids)).values()))
                assert len(rows.unique()) == 1
                (-rows.sum()).backward()
                optimizers[pair].step()
                if turn % 20 == seed:
                    store.save(tmp_path / f"{seed}-{turn}")
        return steps

    ids, names = torch.arange(500), ("ab", "cd")
    shard = serve(f"--directory={tmp_path / 'shard'}", "--durable", "--save-every=0.05")
    with ThreadPoolExecutor(4) as pool:
        totals = np.sum(list(pool.map(work, range(4))), axis=0).repeat(2).tolist()
    with ps.connect([shard.address]) as store:
        assert [t.pull(ids).unique().item() for t in counting(store, *"abcd")] == totals
        held = contents.of(store)
    shard.process.kill()
    shard.wait()
    assert contents.saved([tmp_path / "shard"]) == held
    for path in tmp_path.glob("*-*"):
        with ps.connect() as store:
            store.load(path)
            a, b, c, d = (t.pull(ids).unique().item() for t in counting(store, *"abcd"))
        assert (a, c) == (b, d)


@pytest.mark.parametrize("trouble", [None, "no threads", "a reader fails"])
def test_a_pull_in_pieces_equals_one_in_process(shard_here, local, monkeypatch, trouble):
    def read_into(*arguments):
        if threading.current_thread().name == "param-store reader":
            raise MemoryError
        pieces.append(read(*arguments))

    def start(thread):
        if thread.name == "param-store reader":
            raise RuntimeError("can't start new thread")
        begin(thread)

    pieces, read, begin = [], ShardTable.read_into, threading.Thread.start
    monkeypatch.setattr(readers.os, "sched_getaffinity", lambda _: range(8), raising=False)
    if trouble == "a reader fails":
        monkeypatch.setattr(ShardTable, "read_into", read_into)
    elif trouble == "no threads":
        monkeypatch.setattr(threading.Thread, "start", start)
    ids = {"wide": torch.arange(3001) * 7, "narrow": torch.arange(9), "half": -torch.arange(5000)}
    found = []
    with ps.connect([shard_here().address]) as remote:
        for store in remote, local:
            tables = [store.table("wide", 300), store.table("narrow", 1)]
            tables.append(store.table("half", 33, dtype=torch.bfloat16))
            tables[0].assign(range(0, 9000, 2), torch.arange(4500.0)[:, None].expand(-1, 300))
            model = ps.EmbeddingCollection({table.name: ps.Embedding(table) for table in tables})
            found.append((model(ids), store.stats()))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert len(pieces) > 4 or trouble != "a reader fails"

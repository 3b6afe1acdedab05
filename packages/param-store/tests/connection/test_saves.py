"""Saves that hold one instant while training goes on, and saves that are not waited for."""

import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

import contents
import param_store as ps
from helpers import train
from param_store._kernels import choice as kernels
from param_store._protocol import requests
from param_store._serving.grpc_server import Server
from param_store._serving.metrics import Metrics
from param_store._shard import checkpoint, instant, named


@pytest.fixture
def gate(monkeypatch):
    """Holds up every save of this process before its first part, until it is set."""
    add, opened = checkpoint.Writer.add, threading.Event()
    opened.reached = threading.Event()

    def wait_and_add(*arguments, **options):
        opened.reached.set()
        assert opened.wait(60)
        add(*arguments, **options)

    monkeypatch.setattr(checkpoint.Writer, "add", wait_and_add)
    yield opened
    opened.set()


def views(store, name):
    table = store._client.transport._handler._engine.state.table(name)
    return table.tracker._open_views()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("backend_name", ["reference", "baseline"])
def test_overlapping_dumps_each_hold_their_instant(use_backend, backend_name, monkeypatch, seed):
    use_backend(backend_name)
    monkeypatch.setattr("param_store._shard.table.CHUNK_BYTES", 400)
    monkeypatch.setattr(instant, "_SLICE_BYTES", 150)
    store, reading = ps.connect(), []
    contents.churn(store, seed, 30, manage=False)
    store.table("c").configure(max_rows=20)
    for turn in range(40):
        if turn % 8 == 0:
            expected, dump = contents.of(store), store._client.dump(0)
            reading.append((expected, dump, [next(dump)]))
        contents.churn(store, 100 * seed + turn, 3)
        for _, dump, messages in reading:
            messages += filter(None, [next(dump, None)])
    for expected, dump, messages in reading:
        assert contents.of_dumps([[*messages, *dump]]) == expected


def test_a_save_copies_only_unread_rows_that_change_and_each_once(local, monkeypatch):
    monkeypatch.setattr("param_store._shard.table.CHUNK_BYTES", 2400)  # 100 rows
    (table := local.table("t", 2)).pull(torch.arange(1000))
    dump = local._client.dump(0)
    next(dump), next(dump)
    for _ in range(3):
        table.push(torch.arange(90, 110), torch.ones(20, 2))
        table.push(torch.arange(2000, 2020), torch.ones(20, 2))
    (view,) = views(local, "t")
    assert len(view._kept) == 10
    next(dump)
    assert len(view._kept) == 0
    dump.close()
    assert not views(local, "t")


@pytest.mark.parametrize("is_delta", [False, True])
def test_a_save_holds_the_engine_for_a_slice_at_a_time(local, monkeypatch, is_delta):
    def counting(work):
        before = view.position
        result = engine.run(work)
        slices.append(view.position - before)
        return result

    def outside(words):
        assert not engine.lock.held_here
        return make_map(words)

    monkeypatch.setattr(instant, "_SLICE_BYTES", 240)  # 10 rows
    engine, slices, make_map = local._client.transport._handler._engine, [], kernels.make_map
    table = local.table("t", 2)
    engine.freeze("base").close()
    table.pull(torch.arange(1000))
    expected, frozen = contents.of(local), engine.freeze("next", "base" if is_delta else None)
    (view,) = views(local, "t")
    monkeypatch.setattr(kernels, "make_map", outside)
    table.push(torch.arange(0, 1000, 3), torch.ones(334, 2))
    messages = list(frozen.dump(counting))
    assert (slices, len(messages), frozen.is_delta) == ([10] * 100, 2, is_delta)
    assert contents.of_dumps([messages]) == expected


def test_a_row_that_is_copied_aside_keeps_any_step(local):
    layer = ps.Embedding(table := local.table("t", 2), persistent=True)
    table.pull(torch.arange(4))
    state = layer.state_dict()
    state["table_touched"] = torch.tensor([-(2**46), -1, 0, 2**46])
    layer.load_state_dict(state)
    expected, dump = contents.of(local), local._client.dump(0)
    first = next(dump)
    table.delete(torch.arange(4))
    assert contents.of_dumps([[first, *dump]]) == expected


@pytest.mark.parametrize("short", ["_shard.view._Copies.add", "_kernels.choice.make_map"])
def test_short_of_memory_the_save_fails_and_training_goes_on(
    local, tmp_path, gate, monkeypatch, short
):
    def fail(*_):
        raise MemoryError

    train(table := local.table("t", 2))
    saving = local.save(tmp_path, wait=False)
    monkeypatch.setattr(f"param_store.{short}", fail)
    assert torch.equal(train(table), (train(t := ps.connect().table("t", 2)), train(t))[1])
    with pytest.warns(RuntimeWarning, match="failed: MemoryError"):
        gate.set(), saving.exception()
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_a_save_that_is_not_waited_for_holds_the_instant_of_its_call(store, tmp_path, gate):
    contents.churn(store, 0, 30)
    expected, saving = contents.of(store), store.save(tmp_path, wait=False)
    contents.churn(store, 1, 30)
    assert isinstance(saving, Future)
    assert (saving.done(), saving.cancel()) == (False, False)
    gate.set()
    assert saving.result() is None
    assert contents.saved(tmp_path) == expected != contents.of(store)


def test_another_thread_of_the_same_client_trains_during_a_save(store, tmp_path, gate):
    contents.churn(store, 0, 30)
    expected = contents.of(store)
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(store.save, tmp_path)
        assert gate.reached.wait(60)
        contents.churn(store, 1, 30)
        gate.set()
        saving.result()
    assert contents.saved(tmp_path) == expected


def test_the_same_client_trains_during_a_checkpoint(local, tmp_path, gate):
    handler = local._client.transport._handler
    with contextlib.closing(engine := handler._engine), ThreadPoolExecutor(1) as pool:
        gate.set()
        engine.open(tmp_path, durable=True)
        contents.churn(local, 0, 30)
        expected = contents.of(local)
        gate.clear(), gate.reached.clear()
        saving = pool.submit(local.checkpoint, "a")
        assert gate.reached.wait(60)
        contents.churn(local, 1, 30, manage=False)
        gate.set()
        saving.result()
        assert contents.saved(tmp_path / "checkpoints" / "a") == expected
        assert contents.saved(tmp_path) == contents.of(local)


def test_a_stalled_reader_holds_up_nobody(remote, new_client):
    (big := remote.table("big", 2**12, initializer="zeros")).pull(torch.arange(9000))
    dump = new_client()._client.dump(0)
    next(dump)
    big.push(torch.arange(9000), torch.ones(9000, 2**12))
    assert not any(message.arrays[2].any() for message in dump)


@pytest.mark.parametrize("call", ["close", "load", "save"])
def test_what_waits_for_a_pending_save(store, tmp_path, gate, call):
    train(store.table("t", 2))
    saving = store.save(tmp_path, wait=False)
    threading.Timer(0.2, gate.set).start()
    getattr(store, call)(*[tmp_path] * (call != "close"))
    assert saving.result(0) is None


def test_a_callback_may_use_the_store(local, tmp_path, gate):
    done = threading.Event()
    saving = local.save(tmp_path / "a", wait=False)
    saving.add_done_callback(lambda _: (local.save(tmp_path / "b"), done.set()))
    gate.set()
    assert done.wait(60)


EXIT = """
import sys, time, torch, param_store as ps
from param_store._shard import checkpoint

add = checkpoint.Writer.add
checkpoint.Writer.add = lambda *a: (time.sleep(0.5), add(*a))
store = ps.connect(ps.LocalCluster(1).addresses)
store.table("t", 2).pull(torch.arange(50))
store.save(sys.argv[1], wait=False)
"""


@pytest.mark.slow
def test_the_programs_exit_waits_for_a_pending_save(tmp_path):
    subprocess.run([sys.executable, "-c", EXIT, tmp_path], check=True)
    assert len(contents.saved(tmp_path)[1]) == 50


def test_a_failure_is_raised_early_or_else_warned_of(store, tmp_path, monkeypatch):
    def fail(_):
        raise OSError("the disk is full")

    train(store.table("t", 2))
    store.save(tmp_path / "a")
    expected = contents.of(store)
    train(store.table("t"))
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        store.save(tmp_path / "file", wait=False)
    with pytest.raises(TypeError, match="wait must be True or False, got 0"):
        store.save(tmp_path / "a", wait=0)
    monkeypatch.setattr(checkpoint.Writer, "prepare", fail)
    with pytest.warns(RuntimeWarning, match="a failed: OSError: the disk is full"):
        error = store.save(tmp_path / "a", wait=False).exception()
    assert isinstance(error, OSError)
    assert contents.saved(tmp_path / "a") == expected


def test_a_shard_frees_the_instant_of_a_client_that_has_gone(local, monkeypatch):

    local.table("t", 2**12, initializer="zeros").pull(torch.arange(5000))
    handler = local._client.transport._handler
    nothing = type("Nothing", (), {"methods": dict})
    where = {"host": "127.0.0.1", "port": 0, "token": None, "tls": None}
    server = Server(handler, nothing, Metrics(handler._engine), **where)
    server.set_serving(True)
    try:
        with ps.connect([server.address]) as other:
            next(dump := other._client.dump(0))
            assert handler._engine.run(lambda: len(views(local, "t"))) == 1
        deadline = time.monotonic() + 30
        while handler._engine.run(lambda: len(views(local, "t"))):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        del dump
    finally:
        server.stop(0)
    handler.handle(requests.Request(requests.Freeze("never prepared")))
    handler.drop_abandoned()
    assert len(views(local, "t")) == 1
    monkeypatch.setattr(named, "FROZEN_FOR_S", -1)
    handler.drop_abandoned()
    assert not views(local, "t")


@pytest.mark.parametrize("call", ["state_dict", "save", "save without waiting"])
@pytest.mark.slow
def test_a_durable_shard_is_killed_during_a_dump(durable_pair, tmp_path, monkeypatch, call):
    def dump_through_a_kill(shard, *arguments, **options):
        messages = dump(shard, *arguments, **options)
        yield next(messages)
        if shard == 1 and not killed:
            killed.append(restart(1))
        yield from messages

    (addresses, restart), killed = durable_pair, []
    with ps.connect(addresses) as store:
        rows = (table := store.table("t", 2**12)).pull(torch.arange(5000))
        dump = store._client.dump
        monkeypatch.setattr(store._client, "dump", dump_through_a_kill)
        if call == "state_dict":
            state = ps.Embedding(table, persistent=True).state_dict()
            assert any(torch.equal(entry, rows) for entry in state.values())
        elif call == "save":
            store.save(tmp_path / "saved")
            (other := ps.connect()).load(tmp_path / "saved")
            assert torch.equal(other.table("t").pull(torch.arange(5000)), rows)
            assert len(other.table("t")) == 5000
        else:  # its instant has gone with the shard
            with pytest.warns(RuntimeWarning, match="failed: .*shard 1"):
                error = store.save(tmp_path / "saved", wait=False).exception()
            assert isinstance(error, ConnectionError)
    assert killed

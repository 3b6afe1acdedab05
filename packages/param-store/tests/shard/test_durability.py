import argparse
import contextlib
import errno
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch

import param_store as ps
from helpers import V1, train
from param_store import optim
from param_store._base.settings import Settings
from param_store._protocol.message import Message
from param_store._protocol.requests import Assign, Define
from param_store._serving import lifecycle
from param_store._serving.metrics import Metrics
from param_store._shard.engine import Engine
from param_store._shard.handler import Handler
from param_store._shard.log import Log, Scan


def kill(shard):
    shard.process.kill()
    shard.wait()


@pytest.mark.slow
def test_twenty_kills_change_nothing(serve, local, tmp_path):
    def start(index, port=0):
        place = [f"--shard={index}", "--num-shards=2", f"--directory={tmp_path / str(index)}"]
        return serve(*place, "--durable", "--save-every=0.2", port=port)

    shards, done, stepped = [start(0), start(1)], threading.Event(), threading.Semaphore(0)

    def client(name):
        with ps.connect([shard.address for shard in shards], timeout=120) as store:
            table, steps = store.table(name, 8, optim.Adam(0.01)), 0
            while not done.is_set():
                train(table, [steps])
                steps += 1
                stepped.release()
                time.sleep(0.002)
            return steps, train(table, []), store.stats()[name]

    with ThreadPoolExecutor(2) as pool:
        clients = {name: pool.submit(client, name) for name in "ab"}
        try:
            for turn in range(20):
                while stepped.acquire(blocking=False):
                    pass
                assert all(stepped.acquire(timeout=60) for _ in range(3 + turn))
                kill(shards[turn % 2])
                shards[turn % 2] = start(turn % 2, shards[turn % 2].port)
        finally:
            done.set()
    for name, future in clients.items():
        steps, rows, stats = future.result()
        assert torch.equal(rows, train(local.table(name, 8, optim.Adam(0.01)), range(steps)))
        assert stats == local.stats()[name]


def test_a_retry_is_applied_once_even_across_a_restart(serve, tmp_path):
    flags = [f"--directory={tmp_path}", "--durable", "--sync-every=0"]
    shard = serve(*flags)
    with ps.connect([shard.address]) as store:
        table = store.table("t", 1, optim.SGD(1), "zeros")
        table.push(1, [1])
        for number in (signal.SIGKILL, signal.SIGTERM):
            shard.process.send_signal(number)
            shard.wait()
            shard = serve(*flags, port=shard.port)
            store._client._sequence -= 1
            table.push(1, [1])
            assert (table.pull(1).item(), table.step) == (-1, 1)


def test_without_a_log_a_loss_is_reported_until_a_rollback(serve, tmp_path):
    shard = serve(f"--directory={tmp_path}")
    with ps.connect([shard.address]) as store:
        expected = train(table := store.table("t", 2))
        store.checkpoint("good")
        kill(shard)
        shard = serve(f"--directory={tmp_path}", port=shard.port)
        assert torch.equal(train(table, []), expected)
        train(table)
        kill(shard)
        serve(f"--directory={tmp_path}", port=shard.port)
        for _ in range(2):
            with pytest.raises(ps.DataLossError, match=r"shard 0 restarted .* \{'t': 6\}"):
                table.pull(1)
        store.restore("good")
        assert torch.equal(train(table, []), expected)


def test_old_and_new_clients_notice_an_emptied_shard(serve):
    shards = [serve(f"--shard={index}", "--num-shards=2") for index in range(2)]
    addresses = [shard.address for shard in shards]
    with ps.connect(addresses) as store:
        train(table := store.table("t", 2))
        kill(shards[1])
        serve("--shard=1", "--num-shards=2", port=shards[1].port)
        with pytest.raises(ps.DataLossError, match="shard 1 restarted"):
            train(table, [])
    with pytest.warns(RuntimeWarning, match=r"shard 1 has lost all its rows of \['t'\]"):
        store = ps.connect(addresses)
    with store, pytest.raises(ps.DataLossError, match="shard 1 has lost"):
        store.table("t", 2)


def test_a_new_client_is_told_of_a_fallback_to_an_older_save(tmp_path):
    def cluster():
        return ps.LocalCluster(1, directory=tmp_path)

    first = cluster()
    with ps.connect(first.addresses) as store:
        train(table := store.table("t", 2))
        store.checkpoint("good")
        train(table)
    kill(first._shards[0])
    with pytest.raises(OSError, match=r"shards \[0\] were killed"):
        first.close()
    cluster().close()  # a clean run that no client met does not hide the loss
    with cluster() as third:
        with pytest.warns(RuntimeWarning, match=r"shard 0 stopped without saving.* \{'t': 6\}"):
            store = ps.connect(third.addresses)
        with store:
            store.restore("good")
            train(store.table("t"))
        ps.connect(third.addresses).close()  # a warning would fail the test
    with cluster() as fourth, ps.connect(fourth.addresses) as store:
        assert store.table("t").step == 12


def test_a_long_log_starts_a_save_early(tmp_path, monkeypatch):
    def keep_house():
        """One round, long before a periodic save is due."""
        signals = []
        monkeypatch.setattr(lifecycle.time, "sleep", signals.append)
        flags = argparse.Namespace(save_every=1e9, sync_every=1e9)
        lifecycle._keep_house(
            engine, Handler(engine), Metrics(engine), flags, lambda: bool(signals)
        )
        return (tmp_path / "log").stat().st_size

    def assign(times):
        for _ in range(times):
            engine.change([Assign("t", ids, rows)])

    ids, rows = np.arange(100), np.ones((100, 64), np.float32)
    with contextlib.closing(Engine()) as engine:
        engine.open(tmp_path, durable=True)
        engine.change([Define(Settings("t", 64))])
        assign(5)
        assert keep_house() > 5 * rows.nbytes  # four times the table, but under the floor
        monkeypatch.setattr("param_store._shard.engine._MIN_LOG_LIMIT_BYTES", 1000)
        assert keep_house() == 8
        assign(3)
        assert keep_house() > 3 * rows.nbytes  # over the floor, but under four times the table
    with ps.connect() as store:
        store.load(tmp_path / "latest")
        assert len(store.table("t")) == 100


def test_named_checkpoints_and_rollback_of_the_log(local, tmp_path):
    with (
        ps.LocalCluster(2, directory=tmp_path, durable=True) as cluster,
        ps.connect(cluster.addresses) as store,
    ):
        expected = train(table := store.table("../../t", 2, optim.Adam()))
        store.checkpoint("a")
        assert (tmp_path / "shard-0" / "log").stat().st_size == 8
        train(table)
        for name in ("../a", "/a", "..", "", "a/b", "a\n"):
            for call in (store.checkpoint, store.restore):
                with pytest.raises(ValueError, match="name must be"):
                    call(name)
        (tmp_path / "shard-1" / "checkpoints" / "b").touch()
        with pytest.raises(OSError, match="shard 1"):
            store.checkpoint("b")
        with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
            store.restore("b")
        train(table)
        store.restore("a")
        for shard in cluster._shards:
            kill(shard)
    with ps.LocalCluster(2, directory=tmp_path) as cluster, ps.connect(cluster.addresses) as store:
        assert torch.equal(train(store.table("../../t"), []), expected)
        later = train(store.table("../../t"))
    assert sorted(os.listdir(tmp_path)) == ["shard-0", "shard-1"]
    for folder, rows in (("checkpoints/a", expected), ("latest", later)):
        paths = [tmp_path / f"shard-{index}" / folder for index in range(2)]
        with pytest.raises(ValueError, match="incomplete"):
            local.load(paths[0])
        local.load(paths)
        assert torch.equal(train(local.table("../../t"), []), rows)


def test_periodic_saves(serve, local, tmp_path):
    shard = serve(f"--directory={tmp_path}", "--save-every=0.05")
    with ps.connect([shard.address]) as store:
        expected = train(store.table("t", 2), [0])
    manifest = tmp_path / "latest" / "param-store.json"
    while '"step": 1' not in manifest.read_text() or (tmp_path / "unsaved").exists():
        time.sleep(0.02)
    kill(shard)
    local.load(tmp_path / "latest")
    assert torch.equal(train(local.table("t"), []), expected)


def test_the_stored_log_still_replays(serve, tmp_path):
    shutil.copytree(V1 / "shard", tmp_path / "shard")
    expected = safetensors.torch.load_file(V1 / "expected.safetensors")
    with ps.connect([serve(f"--directory={tmp_path / 'shard'}").address]) as store:
        assert torch.equal(store.table("items").pull(expected["ids"]), expected["rows"])


def test_a_directory_that_is_taken_foreign_or_gutted_is_refused(tmp_path):
    def reopen(*place):
        with contextlib.closing(Engine(*place)) as engine:
            engine.open(tmp_path, durable=False)

    with contextlib.closing(Engine()) as first:
        first.open(tmp_path, durable=False)
        with pytest.raises(OSError, match="in use by another shard"):
            reopen()
    with pytest.raises(ValueError, match="belongs to shard 0 of 1"):
        reopen(1, 2)
    shutil.rmtree(tmp_path / "latest")
    with pytest.raises(FileNotFoundError, match="is missing"):
        reopen()


def test_a_change_that_cannot_be_logged_is_not_applied(tmp_path, monkeypatch):
    change = [Define(Settings("t", 1))]
    pwrite = os.pwrite

    def full(descriptor, data, offset):
        if offset > 40:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, data[:20], offset)

    with contextlib.closing(Engine()) as engine:
        engine.open(tmp_path, durable=True)
        monkeypatch.setattr(os, "pwrite", full)
        with pytest.raises(OSError, match="No space"):
            engine.change(change)
        assert not engine.state.tables
        assert (tmp_path / "log").stat().st_size == 8


def test_every_cut_and_every_flipped_byte_of_a_log(tmp_path):
    path, ends = tmp_path / "log", []

    def read(data):
        path.write_bytes(data)
        return [record.header["n"] for record in Scan(path)]

    with contextlib.closing(Log(path)) as log:
        for n in range(3):
            log.append(Message({"n": n}))
            ends.append(log.size)
    whole = path.read_bytes()
    assert read(whole + bytes(99)) == [0, 1, 2]
    for cut in range(8, len(whole)):
        assert read(whole[:cut]) == [n for n in range(3) if ends[n] <= cut]
    for place in range(ends[1]):
        with pytest.raises(ValueError, match="is damaged"):
            read(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])

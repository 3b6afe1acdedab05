"""Saves whose base, program or clients do something awkward meanwhile."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import param_store as ps
from param_store._connection import save_load
from param_store._shard import checkpoint

IDS = torch.arange(100)


def loaded(path, **options):
    store = ps.connect()
    store.load(path, **options)
    return store


def halve_parts(folder):
    for part in folder.glob("part-*.safetensors"):
        os.truncate(part, part.stat().st_size // 2)


def wait_until(holds):
    deadline = time.monotonic() + 15
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def table(local, tmp_path):
    table = local.table("t", 2)
    table.pull(IDS)
    local.save(tmp_path / "0")
    table.push([1], torch.ones(1, 2))
    return table


def during_the_save(monkeypatch, act):
    add = checkpoint.Writer.add

    def adding(writer, dump):
        monkeypatch.undo()
        act()
        add(writer, dump)

    monkeypatch.setattr(checkpoint.Writer, "add", adding)


def test_a_symlink_to_the_base_may_move_on(local, table, tmp_path, monkeypatch):
    (last := tmp_path / "last").symlink_to("0")
    during_the_save(monkeypatch, lambda: (last.unlink(), last.symlink_to("1")))
    local.save(tmp_path / "1", base=last, wait=False).result()
    assert torch.equal(loaded(last).table("t").pull(IDS), table.pull(IDS))


def test_a_base_that_is_replaced_meanwhile_fails_the_save(local, table, tmp_path, monkeypatch):
    during_the_save(monkeypatch, lambda: ps.connect().save(tmp_path / "0"))
    with pytest.raises(ValueError, match="was replaced during the save"):
        local.save(tmp_path / "1", base=tmp_path / "0")


def test_a_roundabout_path_to_the_base_is_refused(local, table, tmp_path):
    with pytest.raises(ValueError, match="must not be the base"):
        local.save(tmp_path / "new" / ".." / "0", base=tmp_path / "0")


def test_a_base_that_is_cut_short_is_refused(local, table, tmp_path):
    halve_parts(tmp_path / "0")
    with pytest.raises(ValueError, match="safetensors is damaged"):
        local.save(tmp_path / "1", base=tmp_path / "0")


def test_a_periodic_save_heals_a_latest_that_is_cut_short(serve, tmp_path):
    shard = serve(f"--directory={tmp_path}", "--durable", "--save-every=0.05")
    with ps.connect([shard.address]) as store:
        table = store.table("t", 2)
        table.pull(IDS)
        store.checkpoint("a")
        halve_parts(tmp_path / "latest")
        table.push([1], torch.ones(1, 2))
        wait_until(lambda: (tmp_path / "log").stat().st_size == 8)
        assert torch.equal(loaded(tmp_path).table("t").pull(IDS), table.pull(IDS))


@pytest.mark.slow
def test_a_save_that_begins_at_exit_is_written(tmp_path):
    program = f"""import atexit, param_store as ps
store = ps.connect()
store.table("t", 64).pull(range(50_000))
atexit.register(store.save, {str(tmp_path)!r}, wait=False)"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert len(loaded(tmp_path).table("t")) == 50_000


def pair(serve, root, *flags):
    folders = [root / str(i) for i in range(2)]
    place = "--num-shards=2", *flags
    return folders, [serve(f"--shard={i}", f"--directory={folders[i]}", *place) for i in range(2)]


def kill_the_second_and_stop_the_first(shards):
    shards[1].process.kill()
    shards[0].process.terminate()
    for shard in shards:
        shard.process.wait()


def test_a_replayed_log_agrees_with_a_manifest(serve, tmp_path):
    folders, shards = pair(serve, tmp_path, "--durable")
    with ps.connect([shard.address for shard in shards]) as store:
        table = store.table("t", 2, ps.optim.Adam())
        table.push(IDS, torch.ones(100, 2))
        rows = table.pull(IDS)
    kill_the_second_and_stop_the_first(shards)
    assert torch.equal(loaded(folders).table("t").pull(IDS), rows)


@pytest.mark.filterwarnings("ignore:.*lacks later ones")
def test_directories_that_a_configure_reached_in_part(serve, tmp_path):
    folders, shards = pair(serve, tmp_path)
    with ps.connect([shard.address for shard in shards]) as store:
        for name in "tu":
            store.table(name, 2).pull(IDS)
        store.checkpoint("a")
        store.table("t").configure(max_idle_steps=99)
        store.table("u").configure(optimizer=ps.optim.Adam())
    kill_the_second_and_stop_the_first(shards)
    with pytest.warns(RuntimeWarning, match="other limits for table 't'"):
        assert len(loaded(folders, tables=["t"]).table("t", max_idle_steps=99)) == 100
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match=r"'u'.*start shards"):
        loaded(folders)


@pytest.mark.slow
def test_a_frozen_saver_does_not_delay_the_last_save(serve, tmp_path):
    shard = serve(f"--directory={tmp_path / 'shard'}")
    with ps.connect([shard.address]) as store:
        store.table("t", 64).pull(torch.arange(200_000))
    program = f"""import os, signal, param_store as ps
ps.connect({shard.address!r}).save({str(tmp_path / "save")!r}, wait=False)
os.kill(os.getpid(), signal.SIGSTOP)"""
    with subprocess.Popen([sys.executable, "-c", program]) as client:
        try:
            assert os.WSTOPSIG(os.waitpid(client.pid, os.WUNTRACED)[1]) == signal.SIGSTOP
            shard.process.terminate()
            wait_until(lambda: not (tmp_path / "shard" / "unsaved").exists())
        finally:
            client.kill()
    assert len(loaded(tmp_path / "shard").table("t")) == 200_000


def test_a_checkpoint_whose_instant_a_restart_has_lost_is_refused(serve, tmp_path, monkeypatch):
    flags = f"--directory={tmp_path}", "--durable"
    shard, freeze = serve(*flags), save_load._freeze

    def freeze_and_restart(*arguments):
        is_frozen = freeze(*arguments)
        shard.process.kill()
        shard.process.wait()
        serve(*flags, port=shard.port)
        return is_frozen

    with ps.connect([shard.address]) as store:
        store.table("t", 2).pull(IDS)
        monkeypatch.setattr(save_load, "_freeze", freeze_and_restart)
        with pytest.raises(ValueError, match="the shard restarted"):
            store.checkpoint("a")
        monkeypatch.undo()
        store.checkpoint("a")
    assert len(loaded(tmp_path / "checkpoints" / "a").table("t")) == 100

"""Logs that are missing, shortened or damaged, and disks that fail."""

import argparse
import contextlib
import errno
import logging
import os
import re
import shutil
import stat

import numpy as np
import pytest

import param_store as ps
from helpers import V1
from param_store._base.settings import Settings
from param_store._launch.cli import main
from param_store._protocol import requests
from param_store._protocol.requests import Define, Push, Request
from param_store._serving import lifecycle
from param_store._serving.metrics import Metrics
from param_store._shard import chain, checkpoint, tally
from param_store._shard.engine import Engine
from param_store._shard.handler import Handler
from spec_core import files


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(files, "sync", lambda _: None)


def started(folder, durable=True):
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(contextlib.closing(Engine()))
        engine.open(folder, durable=durable)
        stack.pop_all()
    return contextlib.closing(engine)


def push(engine):
    dim = engine.state.table("t").settings.dim
    engine.change([Push({}, "t", np.array([1]), np.ones((1, dim), np.float32))])


def killed(folder, pushes, dim=1):
    """A save that holds a table, and a log of pushes. Returns where each record ends."""
    with started(folder) as engine:
        engine.change([Define(Settings("t", dim))])
        engine.save()
        return [(push(engine), engine.log.size)[1] for _ in range(pushes)]


def restart(folder, durable=True):
    with started(folder, durable) as engine:
        return engine.state.table("t").step, engine.lost


def keep_house(engine, monkeypatch, save_every):
    """One round of a shard's chores. Returns how many failed."""
    ticks, metrics = [], Metrics(engine)
    monkeypatch.setattr(lifecycle.time, "sleep", ticks.append)
    flags = argparse.Namespace(save_every=save_every, sync_every=0)
    lifecycle._keep_house(engine, Handler(engine), metrics, flags, lambda: bool(ticks))
    return metrics.failed_saves


def test_every_cut_and_every_flipped_byte_is_refused_or_reported(tmp_path):
    ends, path = killed(tmp_path, 3), tmp_path / "log"
    whole = path.read_bytes()
    for place in range(8, len(whole)):
        kept = sum(end <= place for end in ends)
        flipped = whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :]
        for data in (whole[:place], flipped):
            path.write_bytes(data)
            try:
                step, lost = restart(tmp_path)
            except ValueError as refusal:
                assert data is flipped and "is damaged at byte" in str(refusal)  # noqa: PT017, PT018
            else:
                assert step == kept
                assert f"lost the acknowledged changes {kept + 2} to 4" in lost
    path.write_bytes(whole)
    assert restart(tmp_path) == (3, None)


@pytest.mark.parametrize("durable", [True, False])
def test_a_missing_log_is_reported_until_a_rollback(tmp_path, durable):
    killed(tmp_path / "shard-0", 3)
    (tmp_path / "shard-0" / "log").unlink()
    step, lost = restart(tmp_path / "shard-0", durable)
    assert step == 0
    assert re.search(r"changes 2 to 4: .*log is missing.* \{'t': 0\}", lost)
    ps.connect().save(tmp_path / "empty")
    with ps.LocalCluster(1, directory=tmp_path, durable=durable) as cluster:
        with pytest.warns(RuntimeWarning, match="shard 0 .*lost the"):
            store = ps.connect(cluster.addresses)
        with store, pytest.warns(RuntimeWarning, match="drops table 't'"):
            store.load(tmp_path / "empty")
    with started(tmp_path / "shard-0", durable) as engine:
        assert engine.lost is None


def test_a_loss_outlasts_saves_until_there_is_a_new_change(tmp_path):
    os.truncate(tmp_path / "log", killed(tmp_path, 3)[0])
    for _ in range(2):
        with started(tmp_path) as engine:
            assert "lost the acknowledged changes 3 to 4" in engine.lost
            engine.save()
    with started(tmp_path) as engine:
        push(engine)
    assert restart(tmp_path) == (2, None)


@pytest.mark.parametrize("left", [b"", b"PSL", bytes(600)])
def test_a_log_without_its_start_is_reported_and_begun_again(tmp_path, left):
    killed(tmp_path, 3)
    (tmp_path / "log").write_bytes(left)
    with started(tmp_path) as engine:
        assert "lost the acknowledged changes 2 to 4" in engine.lost
        push(engine)
    assert restart(tmp_path) == (1, None)


def test_damage_that_passes_for_a_hole_can_still_be_repaired(tmp_path):
    killed(tmp_path, 0, dim=512)
    with started(tmp_path) as engine:
        engine.change([Push({}, "t", np.array([1]), np.zeros((1, 512), np.float32))])
        push(engine)
    whole = (tmp_path / "log").read_bytes()
    (tmp_path / "log").write_bytes(flipped := whole[:40] + bytes([whole[40] ^ 1]) + whole[41:])
    step, lost = restart(tmp_path)
    (copy,) = tmp_path.glob("damaged-log-*")
    assert (step, copy.read_bytes()) == (0, flipped)
    assert str(copy) in lost
    (tmp_path / "log").write_bytes(whole)
    assert restart(tmp_path) == (2, None)


def test_no_loss_is_reported_where_there_was_none(tmp_path, caplog):
    killed(tmp_path, 2)
    path = tmp_path / "log"
    path.write_bytes(path.read_bytes() + path.read_bytes()[8:40])  # killed during an append
    assert restart(tmp_path) == (2, None)
    assert "32 bytes from byte" in caplog.text
    with started(tmp_path) as engine:
        engine.save()
    path.unlink()
    assert [restart(tmp_path, durable) for durable in (True, False, True)] == [(2, None)] * 3


@pytest.mark.parametrize("has_tally", [True, False])
@pytest.mark.parametrize("from_record_start", [True, False])
def test_a_page_lost_in_a_power_cut_ends_the_log_there(tmp_path, has_tally, from_record_start):
    ends, path = killed(tmp_path, 20, dim=200), tmp_path / "log"
    kept = sum(end <= 4096 for end in ends)
    data, start = bytearray(path.read_bytes()), ends[kept - 1] if from_record_start else 4096
    stop = 4096 if from_record_start else 8192
    data[start:stop] = bytes(stop - start)
    path.write_bytes(data)
    if not has_tally:
        (tmp_path / "acknowledged").unlink()
    step, lost = restart(tmp_path)
    assert step == kept
    assert f"{len(data) - ends[kept - 1]} bytes from byte {ends[kept - 1]} were dropped" in lost
    with started(tmp_path) as engine:
        assert engine.lost is not None
        push(engine)
    assert restart(tmp_path) == (kept + 1, None)


def test_the_stored_tally_still_opens():
    assert tally.read(V1.parent / "acknowledged-v1") == 14


def test_a_number_that_release_0_1_used_twice_loses_neither_change(tmp_path):
    killed(tmp_path, 1)
    data = (tmp_path / "log").read_bytes()
    (tmp_path / "log").write_bytes(data + data[8:])
    assert restart(tmp_path) == (2, None)


def test_loading_latest_says_what_it_lacks(tmp_path, capsys):
    killed(tmp_path, 2)
    whole = (tmp_path / "log").read_bytes()
    (tmp_path / "log").write_bytes(whole[:-1])
    with pytest.warns(RuntimeWarning, match="lost the acknowledged changes 3 to 3") as said:
        (store := ps.connect()).load(tmp_path / "latest")
    assert (said[0].filename, store.table("t").step) == (__file__, 1)
    main(["inspect", str(tmp_path / "latest")])
    assert "log is cut short" in capsys.readouterr().err
    (tmp_path / "log").write_bytes(whole)
    with started(tmp_path, durable=False) as engine:
        ps.connect().load(tmp_path / "latest")  # a warning would fail the test
        push(engine)
    with pytest.warns(RuntimeWarning, match="ends at change 3, and lacks later ones"):
        ps.connect().load(tmp_path / "latest")


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOSPC, "full"), TypeError("bug")])
def test_a_failed_save_does_not_end_the_shard(tmp_path, monkeypatch, caplog, error):
    def fail(*_, **__):
        raise error

    killed(tmp_path, 1)
    with started(tmp_path) as engine:
        before = set((tmp_path / "latest").iterdir())
        monkeypatch.setattr(checkpoint.Writer, "prepare", fail)
        assert keep_house(engine, monkeypatch, save_every=0) == 1
        assert f"could not save, and will retry: {type(error).__name__}" in caplog.text
        assert set((tmp_path / "latest").iterdir()) == before
        push(engine)
    assert restart(tmp_path) == (2, None)


def fail_one_sync(monkeypatch):
    def fail(_):
        monkeypatch.setattr(files, "sync", lambda _: None)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(files, "sync", fail)


def test_a_failed_sync_is_followed_by_a_save_at_once(tmp_path, monkeypatch):
    killed(tmp_path, 0)
    with started(tmp_path) as engine:
        push(engine)
        fail_one_sync(monkeypatch)
        assert keep_house(engine, monkeypatch, save_every=1e9) == 1
        assert (tmp_path / "log").stat().st_size == 8
        push(engine)
        fail_one_sync(monkeypatch)
        with pytest.raises(OSError, match="Input/output"):
            engine.sync()
        push(engine)  # which comes before the shard's next round, and saves by itself
    assert restart(tmp_path) == (3, None)
    assert chain.Reader(tmp_path / "latest").shards[0]["tables"]["t"]["step"] == 2


def test_a_failed_append_does_not_hide_a_sync_that_failed_beside_it(tmp_path, monkeypatch):
    def truncate(*arguments):
        monkeypatch.undo()
        fail_one_sync(monkeypatch)
        with contextlib.suppress(OSError):
            engine.log.sync()
        os.ftruncate(*arguments)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    killed(tmp_path, 0)
    with started(tmp_path) as engine:
        push(engine)
        monkeypatch.setattr(os, "pwrite", full)
        monkeypatch.setattr(os, "ftruncate", truncate)
        with pytest.raises(OSError, match="No space"):
            push(engine)
        assert engine.needs_save()


def test_a_load_and_a_checkpoint_whose_client_died_are_dropped(tmp_path, monkeypatch, caplog):
    killed(tmp_path, 1)
    with started(tmp_path) as engine, caplog.at_level(logging.WARNING):
        handler = Handler(engine)
        handler.handle(Request(requests.Stage("load", {"tables": {}, "notes": {}})))
        handler.handle(Request(requests.Prepare("save", "named")))
        handler.drop_abandoned()
        assert len(os.listdir(tmp_path / "checkpoints" / "named")) == 3
        monkeypatch.setattr("param_store._shard.handler.ABANDONED_AFTER_S", -1)
        handler.drop_abandoned()
        assert os.listdir(tmp_path / "checkpoints" / "named") == [".lock"]
        assert (handler._staged, len(caplog.records)) == (None, 1)


def test_export_syncs_the_file_and_then_its_name(tmp_path, monkeypatch):
    def sync(descriptor):
        seen.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), (tmp_path / "out").exists()))

    seen = []
    shutil.copytree(V1 / "checkpoint", tmp_path / "saved")
    monkeypatch.setattr(files, "sync", sync)
    main(["export", str(tmp_path / "saved"), "--table=items", f"--out={tmp_path / 'out'}"])
    assert seen == [(False, False), (True, True)]

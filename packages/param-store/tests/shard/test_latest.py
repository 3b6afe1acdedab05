"""A shard's own saves: deltas, folding, changes that come meanwhile, and a kill at any line."""

import argparse
import contextlib
import shutil
import threading
import time

import pytest
import torch

import contents
import param_store as ps
from cut_short import Fault
from helpers import train
from param_store._protocol import requests
from param_store._serving import lifecycle
from param_store._serving.metrics import Metrics
from param_store._shard import chain, checkpoint, log, saving
from param_store._shard.engine import Engine
from param_store._shard.saving import save_latest
from spec_core import files


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(files, "sync", lambda _: None)


@pytest.fixture
def engine(local):
    with contextlib.closing(local._client.transport._handler._engine) as own:
        yield own


@pytest.fixture
def folder(engine, local, tmp_path):
    engine.open(tmp_path / "shard", durable=True)
    local.table("large", 64).pull(torch.arange(60))
    return tmp_path / "shard"


def links(folder):
    return len(chain.Reader(folder / "latest").links)


def restarted(folder):
    """What a shard would hold if it were killed now, and what it would say that it lost."""
    shutil.rmtree(copy := folder.with_name("copy"), ignore_errors=True)
    shutil.copytree(folder, copy)
    with contextlib.closing(Engine()) as again:
        again.open(copy, durable=True)
        assert not (copy / "log.new").exists()
        return contents.of_dumps([list(again.state.dump())]), again.lost


def meanwhile(monkeypatch, owner, name, work):
    """Calls `work` before each call of that method, but not from within itself."""
    method, inside = getattr(owner, name), []

    def both(*arguments, **options):
        if not inside:
            inside.append(True)
            try:
                work()
            finally:
                inside.clear()
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, both)


def test_deltas_are_folded_by_count_and_by_size(local, engine, folder):
    def save_after_pushing(count):
        local.table("large").push(torch.arange(count), torch.ones(count, 64))
        save_latest(engine)
        assert (folder / "log").stat().st_size == 8
        return links(folder)

    local.table("large").pull(torch.arange(100))
    assert [save_after_pushing(1) for _ in range(19)] == [*range(1, 18), 1, 2]
    assert restarted(folder) == (contents.of(local), None)
    assert [save_after_pushing(30) for _ in range(3)] == [3, 4, 1]
    assert len(list((folder / "latest").iterdir())) == 3  # the lock, the manifest and a part


@pytest.mark.parametrize("cause", ["checkpoint", "stop", "delete", "drop", "load", "damage"])
def test_what_leaves_a_full_save(local, engine, folder, tmp_path, cause):
    (table := local.table("t", 2)).assign([1], [[1234.5, 1234.5]])
    save_latest(engine)
    table.pull([2])
    save_latest(engine)
    assert links(folder) == 2
    if cause == "checkpoint":
        local.checkpoint("a")
    elif cause == "stop":
        engine.save()
    else:
        if cause == "load":
            local.save(tmp_path / "a"), local.load(tmp_path / "a")
        elif cause == "damage":
            next((folder / "latest").glob("*-base")).unlink()
        else:
            table.delete([1]) if cause == "delete" else local.drop("t")
        local.table("large").pull([-1])
        save_latest(engine)
    assert contents.manifest(folder / "latest")["version"] == links(folder) == 1
    stored = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    is_kept = torch.tensor([1234.5] * 2).numpy().tobytes() in stored
    assert is_kept == (cause not in ("delete", "drop"))
    assert restarted(folder) == (contents.of(local), None)


def test_changes_during_a_save_stay_in_the_log(local, engine, folder, monkeypatch):
    def change():
        if not engine.lock.held_here:
            contents.churn(local, next(seeds), 4, manage=turn % 2)

    seeds, most = iter(range(1000)), 0
    monkeypatch.setattr(saving, "_SHORT_TAIL_BYTES", 0)
    meanwhile(monkeypatch, checkpoint.Writer, "prepare", change)
    meanwhile(monkeypatch, log.Tail, "copy", change)
    for turn in range(10):  # noqa: B007
        number = engine.history.number
        save_latest(engine)
        logged = [record.header["number"] for record in log.Scan(folder / "log")]
        assert logged == list(range(number + 1, engine.history.number + 1)) != []
        assert restarted(folder) == (contents.of(local), None)
        assert contents.saved(folder) == contents.of(local)
        most = max(most, links(folder))
    assert most > 1


def test_without_a_log_changes_during_a_save_count_as_unsaved(local, engine, tmp_path, monkeypatch):
    engine.open(folder := tmp_path / "shard", durable=False)
    train(table := local.table("t", 2))
    expected = contents.of(local)
    with monkeypatch.context() as patch:
        meanwhile(patch, checkpoint.Writer, "prepare", lambda: train(table))
        save_latest(engine)
    found, lost = restarted(folder)
    assert (found, "stopped without saving" in lost) == (expected, True)
    save_latest(engine)
    assert restarted(folder) == (contents.of(local), None)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.slow
def test_a_kill_or_a_failure_at_any_line_of_a_save_loses_nothing(
    local, engine, folder, monkeypatch, full
):
    class Harm(Fault):
        def line(self, frame, event, argument):
            is_ours = frame.f_code.co_filename.endswith(("saving.py", "log.py", "checkpoint.py"))
            if pushing or not is_ours:
                return self.line
            if event == "line" and self.left == 0:  # nothing has been tidied yet
                shutil.rmtree(killed, ignore_errors=True)
                shutil.copytree(folder, killed)
            return super().line(frame, event, argument)

    def push():
        pushing.append(True)
        table.push([1], torch.ones(1, 64))
        pushing.clear()

    table, killed, pushing, places = local.table("large"), folder.with_name("killed"), [], set()
    meanwhile(monkeypatch, checkpoint.Writer, "prepare", lambda: engine.lock.held_here or push())
    for line in range(1000):
        save_latest(engine, full=True)
        fault = Harm(MemoryError, line)
        push()
        fault.run(lambda: save_latest(engine, full=full))
        if fault.where is None:
            break
        places.add(fault.where)
        assert restarted(killed) == (contents.of(local), None), fault.where
        push()
        assert restarted(folder) == (contents.of(local), None), fault.where
    assert fault.where is None
    assert len(places) > 100


def test_the_log_is_synced_while_a_periodic_save_is_written(local, engine, folder, monkeypatch):
    def push_and_await_a_sync():
        local.table("large").pull([-1])
        synced.clear()
        outcomes.append(synced.wait(30))

    synced, outcomes = threading.Event(), []
    meanwhile(monkeypatch, checkpoint.Writer, "prepare", push_and_await_a_sync)
    meanwhile(monkeypatch, log.Log, "sync", synced.set)
    flags, handler = (
        argparse.Namespace(save_every=0, sync_every=0),
        local._client.transport._handler,
    )
    lifecycle._keep_house(engine, handler, Metrics(engine), flags, lambda: bool(outcomes))
    assert outcomes == [True]


def test_killed_shards_load_with_their_logs_into_another_count(remote, local, tmp_path):
    with ps.LocalCluster(2, directory=tmp_path, durable=True) as cluster:
        with ps.connect(cluster.addresses) as store:
            contents.churn(store, 0, 20)
            store.checkpoint("a")
            contents.churn(store, 1, 60)
            expected = contents.of(store)
        for shard in cluster._shards:
            shard.process.kill()
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert any("incoming" in file.parts for file in before)
    remote.load([tmp_path / "shard-1", tmp_path / "shard-0"])
    local.load([tmp_path / f"shard-{index}" / "latest" for index in range(2)])
    assert contents.of(remote) == contents.of(local) == expected
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def test_a_damaged_log_is_refused_by_name(local, folder):
    train(local.table("t", 2))
    data = bytearray((folder / "log").read_bytes())
    data[40] ^= 1
    (folder / "log").write_bytes(data)
    with pytest.raises(ValueError, match="log is damaged at byte 8"):
        ps.connect().load(folder)


def test_an_engine_knows_when_it_last_saved(tmp_path):
    engine, began = Engine(), time.time()
    assert engine.last_save_time is None
    engine.open(tmp_path, durable=True)
    engine.change([requests.Note({"a": 1})])
    first = engine.last_save_time
    assert engine.unsaved_changes == 1
    engine.save()
    engine.close()
    assert began <= first < engine.last_save_time <= time.time()
    (again := Engine()).open(tmp_path, durable=True)
    again.close()
    assert again.last_save_time == pytest.approx(engine.last_save_time, abs=30)
    assert again.last_save_time <= engine.last_save_time
    assert again.unsaved_changes == 0

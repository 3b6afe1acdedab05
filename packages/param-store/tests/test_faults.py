"""An exception at each line of each operation, against a model of the store."""

import contextlib
import copy
import itertools
import random
import shutil

import numpy as np
import pytest

import param_store as ps
import store_model
from cut_short import Fault
from param_store._connection.client import TablePush
from param_store._shard import sweep
from param_store._shard.engine import Engine
from spec_core import files

pytestmark = pytest.mark.filterwarnings("ignore:(load|restore) replaces the whole store")

LIMITED = {"rare": {"admit_after": 2, "max_idle_steps": 3, "max_rows": 5}, "full": {"max_rows": 4}}
SHARDED = {"rare": {"admit_after": 2, "max_idle_steps": 3}, "full": {}}  # a cap is per shard
CHANGES = ["push", "pull", "assign", "define", "dense"]
FAULTS = [KeyboardInterrupt, MemoryError]


class Pair:
    """A store and its model. Each operation returns a call for the one and a call for the other."""

    def __init__(self, store, folder, limits):
        self.store, self.folder, self.random = store, folder, random.Random(0)
        self.model = {name: store_model.Table(**own) for name, own in limits.items()}
        self.tables = {name: self.make(name, **own) for name, own in limits.items()}
        for _ in range(4):
            self.do(self.push)
        store.save(folder / "start")
        self.start, self.saved = copy.deepcopy(self.model), None

    def make(self, name, **limits):
        return self.store.table(name, 1, ps.optim.SGD(1), "zeros", **limits)

    def ids(self):
        return self.random.sample(range(-6, 6), 6)

    def do(self, operation):
        real, modelled = operation()
        real()
        modelled(self.model)

    def look(self):
        client = self.store._client
        return store_model.observed([list(client.dump(shard)) for shard in client.shards])

    def push(self):
        """Both tables, and one of them twice."""
        parts = [(name, self.ids()) for name in ("rare", "full", "rare")]
        grads, settings = np.ones((6, 1), np.float32), self.store._client.settings
        pushes = [TablePush(settings[name], np.array(ids), grads, {}) for name, ids in parts]
        return (
            lambda: self.store._client.push(pushes),
            lambda model: [model[name].push(ids, 1) for name, ids in parts],
        )

    def pull(self):
        ids = self.ids()
        return lambda: self.tables["full"].pull(ids), lambda model: model["full"].pull(ids)

    def assign(self):
        ids, value = self.ids(), self.random.randrange(99)
        return (
            lambda: self.tables["rare"].assign(ids, [[value]] * 6),
            lambda model: model["rare"].assign(ids, value),
        )

    def define(self):
        if "new" in self.model:
            self.do(self.load)
        return lambda: self.make("new"), lambda model: model.update(new=store_model.Table())

    def dense(self):
        def modelled(model):
            model["w"] = store_model.Table()
            model["w"].assign([0], 7)

        if "w" in self.model:
            self.do(self.load)
        return lambda: self.store.dense("w", [7.0]), modelled

    def roll_back(self, model):
        model.clear()
        model.update(copy.deepcopy(self.start))

    def load(self):
        self.do(self.push)
        return lambda: self.store.load(self.folder / "start"), self.roll_back

    def restore(self):
        self.do(self.push)
        return lambda: self.store.restore("start"), self.roll_back

    def save(self):
        self.do(self.push)
        return lambda: self.store.save(self.folder / "saved"), lambda model: None

    def checkpoint(self):
        self.do(self.push)
        return lambda: self.store.checkpoint("saved"), lambda model: None

    def require_old_or_new(self, path):
        with ps.connect() as other:
            other.load(path)
            found = store_model.observed([list(other._client.dump(0))])
        assert found in (self.saved, store_model.expected(self.model))
        self.saved = found

    def torment(self, name, error, check=lambda: None, stride=1):
        """Fails the operation at one line after another, until it ends before the fault is due."""
        outcomes = set()
        for n in itertools.count(0, stride):
            real, modelled = getattr(self, name)()
            modelled(after := copy.deepcopy(self.model))
            fault = Fault(error, n)
            raised = fault.run(real)
            assert raised or error is MemoryError or not fault.where, f"swallowed at {fault.where}"
            found = self.look()
            outcomes.add(is_whole := found == store_model.expected(after))
            if is_whole:
                self.model = after
            else:
                assert raised, f"acknowledged, but lost at {fault.where}"
                assert found == store_model.expected(self.model), f"half done at {fault.where}"
            try:
                check()
            except BaseException as failure:
                failure.add_note(f"after a fault at {fault.where}")
                raise
            if fault.where is None:
                assert n > 50
                assert outcomes == ({True} if name in ("save", "checkpoint") else {True, False})
                return


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(files.os, "fsync", lambda _: None)
    monkeypatch.setattr(sweep, "_BLOCK", 4)


@pytest.mark.parametrize("error", FAULTS)
@pytest.mark.parametrize("name", [*CHANGES, "load", "save"])
@pytest.mark.slow
def test_in_process(local, tmp_path, name, error):
    def check():
        assert local._client.transport._handler._staged is None
        assert not local._client._changing._is_owned()
        assert not local._client.transport._handler._engine.lock.held_here
        if name == "save":
            pair.require_old_or_new(tmp_path / "saved")

    pair = Pair(local, tmp_path, LIMITED)
    pair.do(pair.save)
    pair.require_old_or_new(tmp_path / "saved")
    pair.torment(name, error, check)


@pytest.mark.parametrize("name", CHANGES[:3])
@pytest.mark.slow
def test_on_the_plain_kernels(use_backend, tmp_path, name):
    use_backend("reference")
    with ps.connect() as store:
        Pair(store, tmp_path, LIMITED).torment(name, KeyboardInterrupt)


@pytest.mark.parametrize("name", ["push", "restore", "checkpoint"])
@pytest.mark.slow
def test_a_durable_shard_recovers_what_it_held(local, tmp_path, name):
    def check():
        if name == "checkpoint":
            pair.require_old_or_new(tmp_path / "shard/checkpoints/saved")
        pair.do(pair.assign)  # acknowledged after the fault
        shutil.rmtree(copied := tmp_path / "copy", ignore_errors=True)
        shutil.copytree(tmp_path / "shard", copied, ignore=shutil.ignore_patterns("checkpoints"))
        with contextlib.closing(Engine()) as restarted:
            restarted.open(copied, durable=True)
            found = store_model.observed([list(restarted.state.dump())])
            assert (found, restarted.lost) == (store_model.expected(pair.model), None)
        engine.save()

    handler = local._client.transport._handler
    with contextlib.closing(engine := handler._engine), contextlib.closing(handler):
        engine.open(tmp_path / "shard", durable=True)
        pair = Pair(local, tmp_path, LIMITED)
        local.checkpoint("start")
        pair.do(pair.checkpoint)
        pair.require_old_or_new(tmp_path / "shard/checkpoints/saved")
        pair.torment(name, MemoryError, check, stride=3 if name == "push" else 5)


@pytest.mark.parametrize(
    ("name", "error", "stride"),
    [
        ("push", KeyboardInterrupt, 3),
        ("push", MemoryError, 7),
        ("assign", KeyboardInterrupt, 7),
        ("load", KeyboardInterrupt, 61),
        ("save", KeyboardInterrupt, 23),
    ],
)
@pytest.mark.slow
def test_the_client_of_three_shards(remote, tmp_path, name, error, stride):
    Pair(remote, tmp_path, SHARDED).torment(name, error, stride=stride)


def test_a_change_that_keeps_failing_is_completed_before_the_next_answer(
    local, tmp_path, monkeypatch
):
    def erase_if_there_is_memory(self):
        if is_short:
            raise MemoryError
        erase(self)

    pair, erase, is_short = Pair(local, tmp_path, LIMITED), sweep.Sweep.erase, True
    monkeypatch.setattr(sweep.Sweep, "erase", erase_if_there_is_memory)
    real, modelled = pair.push()
    for call in (real, local.stats):
        with pytest.raises(MemoryError, match="which it keeps"):
            call()
    is_short = False
    modelled(pair.model)
    assert pair.look() == store_model.expected(pair.model)


def test_a_sweep_that_gets_no_memory_refuses_the_push(local, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    pair = Pair(local, tmp_path, LIMITED)
    monkeypatch.setattr(sweep.Sweep, "__init__", fail)
    with pytest.raises(MemoryError):
        pair.do(pair.push)
    assert pair.look() == store_model.expected(pair.model)

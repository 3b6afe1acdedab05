"""Saves on several shards while another client loads, configures or drops, or has died doing so."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import contents
import param_store as ps
from cut_short import Killed, die_before
from param_store._connection import agreement, save_load
from param_store._protocol import requests, table_requests

IDS = torch.arange(40)
WAYS = ["save", "without waiting", "delta", "checkpoint"]
pytestmark = pytest.mark.filterwarnings("ignore:(load|restore) replaces the whole store")


def fill(store, name, value):
    store.table(name, 2).assign(IDS, torch.full((len(IDS), 2), float(value)))


def make_afresh(store):
    store.drop("t")
    fill(store, "t", 1)


def load_state(job):
    ps.Embedding(job.other.table("t"), persistent=True).load_state_dict(job.state)


# Each change, the request that completes it, and the shard that gets that last.
CHANGES = {
    "load a table": (lambda j: j.other.load(j.earlier, tables=["t"]), table_requests.Install, 0),
    "load_state_dict": (load_state, table_requests.Install, 0),
    "load": (lambda j: j.other.load(j.earlier), requests.Commit, 1),
    "restore": (lambda j: j.other.restore("earlier"), requests.Commit, 0),
    "optimizer": (
        lambda j: j.other.table("t").configure(optimizer=ps.optim.Adam()),
        table_requests.Configure,
        1,
    ),
    "limit": (lambda j: j.other.table("t").configure(max_rows=10), table_requests.Configure, 1),
    "drop": (lambda j: j.other.drop("t"), table_requests.Remove, 1),
    "drop and make": (lambda j: make_afresh(j.other), table_requests.Remove, 1),
}
LOADS = list(CHANGES)[:4]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    with ps.LocalCluster(2, directory=(root := tmp_path_factory.mktemp("pair"))) as cluster:
        yield cluster.addresses, [root / f"shard-{index}" for index in range(2)]


@contextlib.contextmanager
def job_on(addresses, folders, root):
    """The table "t" holds twos, and ones in what can be loaded. "u" holds threes."""
    with ps.connect(addresses) as store, ps.connect(addresses) as other:
        ps.connect().save(root / "empty")
        store.load(root / "empty")
        fill(store, "t", 1), fill(store, "u", 3)
        store.save(root / "earlier"), store.checkpoint("earlier")
        fill(store, "t", 2)
        yield SimpleNamespace(
            store=store, other=other, folders=folders, root=root, earlier=root / "earlier"
        )


@pytest.fixture
def job(shards, tmp_path):
    with job_on(*shards, tmp_path) as job:
        (local := ps.connect()).load(job.earlier)
        job.state = ps.Embedding(local.table("t"), persistent=True).state_dict()
        yield job


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(agreement, "PATIENCE_S", 0.02)


def write(job, way):
    if way == "checkpoint":
        return job.store.checkpoint("saved")
    options = {"without waiting": {"wait": False}, "delta": {"base": job.earlier}}.get(way, {})
    return (future := job.store.save(job.root / "saved", **options)) and future.result()


def written(job, way):
    named = [folder / "checkpoints" / "saved" for folder in job.folders]
    return contents.saved(named if way == "checkpoint" else job.root / "saved")


def between_shards(monkeypatch, store, kind, act, *, last=1, times=1):
    """Calls `act` just before shard `last` gets a request of that kind, and after the other has."""
    transport, left = store._client.transport, [True] * times
    call, dump = transport.call, transport.dump

    def calling(sent, **options):
        operation = sent[last].operation if last in sent else None
        parts = operation, *getattr(operation, "actions", ())
        if not (any(isinstance(part, kind) for part in parts) and left and left.pop()):
            return call(sent, **options)
        replies = call({shard: own for shard, own in sent.items() if shard != last}, **options)
        act()
        return replies | call({last: sent[last]}, **options)

    def dumping(shard, request):
        if shard == last and isinstance(request.operation, kind) and left and left.pop():
            act()
        yield from dump(shard, request)

    monkeypatch.setattr(transport, "call", calling)
    monkeypatch.setattr(transport, "dump", dumping)


def between_instants(monkeypatch, job, act, times=1):
    between_shards(monkeypatch, job.store, requests.Freeze | requests.Dump, act, times=times)


@contextlib.contextmanager
def half_done(monkeypatch, job, change):
    """The change stops before its last shard, until a save pauses for it."""
    (act, kind, last), reached, freed = CHANGES[change], threading.Event(), threading.Event()
    between_shards(monkeypatch, job.other, kind, lambda: (reached.set(), freed.wait(60)), last=last)
    with ThreadPoolExecutor(1) as pool:
        changing = pool.submit(act, job)
        monkeypatch.setattr(
            agreement.Agreement, "_pause", lambda _: (freed.set(), changing.result())
        )
        try:
            assert reached.wait(60)
            yield
        finally:
            freed.set()
        changing.result()


def die_during(monkeypatch, job, change):
    act, kind, last = CHANGES[change]
    die_before(monkeypatch, job.other, kind, last)
    with pytest.raises(Killed):
        act(job)


@pytest.mark.filterwarnings("ignore:.*will be a full save")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_change_that_comes_between_two_instants(job, monkeypatch, change, way):
    before = contents.of(job.store)
    between_instants(monkeypatch, job, lambda: CHANGES[change][0](job))
    write(job, way)
    assert written(job, way) == contents.of(job.store) != before


@pytest.mark.filterwarnings("ignore:.*will be a full save")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", list(CHANGES)[:-1])
@pytest.mark.slow
def test_a_change_that_is_half_done_is_waited_for(job, monkeypatch, change, way):
    with half_done(monkeypatch, job, change):
        write(job, way)
    assert written(job, way) == contents.of(job.store)


@pytest.mark.parametrize("way", WAYS)
def test_half_a_drop_that_a_push_has_met(job, monkeypatch, way):
    table = job.store.table("t")
    with half_done(monkeypatch, job, "drop"):
        with pytest.raises(KeyError):
            table.push(IDS, torch.ones(len(IDS), 2))
        write(job, way)
    assert list(written(job, way)[0]) == ["u"]


@pytest.mark.parametrize("is_half_done", [False, True])
@pytest.mark.parametrize("change", LOADS)
def test_a_state_dict_is_not_mixed_either(job, monkeypatch, change, is_half_done):
    layer = ps.Embedding(job.store.table("t"), persistent=True)
    with half_done(monkeypatch, job, change) if is_half_done else contextlib.nullcontext():
        if not is_half_done:
            between_instants(monkeypatch, job, lambda: CHANGES[change][0](job))
        assert layer.state_dict()["table_rows"].tolist() == [[1, 1]] * len(IDS)


def test_dense_parameters_on_either_side_of_half_a_load(job, monkeypatch):
    job.store.load(job.root / "empty")
    parameters = [job.store.dense(name, [1.0]) for name in "abcdef"]
    assert {job.store._client.settings[name].home(2) for name in "abcdef"} == {0, 1}
    job.store.save(job.earlier)
    for parameter in parameters:
        parameter.push(torch.ones(1))
    with half_done(monkeypatch, job, "load"):
        write(job, "save")
    assert written(job, "save") == contents.saved(job.earlier)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", [*LOADS, "optimizer", "limit"])
@pytest.mark.slow
def test_a_change_whose_client_died_replaces_no_save(job, monkeypatch, impatient, change, way):
    write(job, way)
    before = written(job, way)
    die_during(monkeypatch, job, change)
    cause = "a load of tables? 't'" if change in LOADS else "different definitions of table 't'"
    with pytest.raises(ValueError, match=f"nothing was saved, .*{cause}.*store.drop"):
        write(job, way)
    assert written(job, way) == before
    if change in LOADS:
        with pytest.raises(ValueError, match="a load of table 't' has reached only some"):
            ps.Embedding(job.store.table("t"), persistent=True).state_dict()


@pytest.mark.parametrize("way", ["save", "checkpoint"])
@pytest.mark.parametrize("remedy", ["drop", "load"])
@pytest.mark.parametrize("change", ["load a table", "load"])
@pytest.mark.slow
def test_other_work_can_be_saved_after_a_dead_load(job, monkeypatch, change, remedy, way):
    die_during(monkeypatch, job, change)
    fill(job.store, "v", 4)
    for name in "tu" if change == "load" else "t":
        if remedy == "drop":
            job.store.drop(name)
        else:
            job.store.load(job.earlier, tables=[name])
    write(job, way)
    assert written(job, way) == contents.of(job.store)
    assert "v" in written(job, way)[0]


@pytest.mark.parametrize("way", WAYS)
def test_changes_that_never_end(job, monkeypatch, impatient, way):
    between_instants(monkeypatch, job, lambda: make_afresh(job.other), times=99)
    with pytest.raises(RuntimeError, match="nothing was saved, since other clients kept"):
        write(job, way)


@pytest.mark.parametrize("change", ["load a table", "load"])
@pytest.mark.slow
def test_restarts_neither_hide_half_a_load_nor_invent_one(
    durable_pair, tmp_path, monkeypatch, impatient, change
):
    addresses, restart = durable_pair
    with job_on(addresses, [], tmp_path) as job:
        restart(0)
        write(job, "save")
        die_during(monkeypatch, job, change)
        restart(0, 1)
        with pytest.raises(ValueError, match="has reached only some shards"):
            write(job, "save")


def test_what_is_left_of_a_table_is_saved_with_a_warning(serve, tmp_path, impatient):
    shards = [serve(f"--shard={index}", "--num-shards=2") for index in range(2)]
    with ps.connect(addresses := [shard.address for shard in shards]) as store:
        fill(store, "t", 1)
        store.save(tmp_path), store.load(tmp_path)
    shards[1].process.kill(), shards[1].wait()
    serve("--shard=1", "--num-shards=2", port=shards[1].port)
    with pytest.warns(RuntimeWarning, match="has lost all its rows"):
        store = ps.connect(addresses)
    with store, pytest.warns(RuntimeWarning, match="the save lacks rows of table 't'"):
        store.save(tmp_path)
    assert 0 < len(contents.saved(tmp_path)[1]) < len(IDS)


def test_half_a_load_by_a_client_of_release_0_1_is_waited_for(job, monkeypatch):
    monkeypatch.setattr(save_load, "records_loads", lambda _: False)
    with half_done(monkeypatch, job, "load"):
        write(job, "save")
    assert written(job, "save") == contents.saved(job.earlier)


# Release 0.1 records no load, fixes no instant, and answers no call during a dump.
OLD_SHARD = """
from param_store._launch.cli import main
from param_store._protocol import requests
from param_store._shard.handler import Handler
from param_store._shard.lineage import Lineage

def dump(self, request):
    try:
        self._engine.enter(self._patience_s)
        yield from self._engine.state.dump()
    finally:
        self._engine.lock.release()

for op in ("freeze", "prepare_frozen", "commit_on_all"):
    del requests._KINDS["op"][op]
Handler.dump, Handler._provenance = dump, lambda *_: {}
Lineage.record_load = lambda *_, **__: None
main()
"""


@pytest.mark.filterwarnings("ignore:.*will be a full save")
@pytest.mark.slow
def test_beside_a_shard_of_release_0_1_and_after_its_upgrade(serve, tmp_path, monkeypatch):
    folders = [tmp_path / str(index) for index in range(2)]
    flags = [[f"--shard={i}", "--num-shards=2", f"--directory={folders[i]}"] for i in range(2)]
    command = [sys.executable, "-c", OLD_SHARD, "serve", "--port=0", *flags[1]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as old:
        try:
            address = old.stdout.readline().split()[-1]
            with job_on([serve(*flags[0]).address, address], folders, tmp_path) as job:
                job.store.table("big", 2**12).pull(torch.arange(5000))  # more than gRPC buffers
                job.store.save(tmp_path / "big")
                job.store.drop("big")
                for way in WAYS:
                    fill(job.store, "t", 2)
                    with monkeypatch.context() as patch:
                        between_instants(patch, job, lambda: job.other.load(job.earlier))
                        write(job, way)
                    assert written(job, way) == contents.saved(job.earlier)
                old.terminate(), old.wait()
                serve(*flags[1], port=int(address.rpartition(":")[2]))
                for way in WAYS:
                    write(job, way)
        finally:
            old.kill()

"""Listing, deleting, configuring, dropping, and loading some tables."""

import itertools
import resource
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import param_store as ps
from cut_short import Fault, Killed, die_before
from helpers import FIXTURES, OPTIMIZERS, train
from param_store import optim
from param_store._connection import snapshots
from param_store._protocol import grpc_wire, requests, table_requests
from param_store._shard.engine import Engine
from param_store._shard.log import Scan

IDS = torch.arange(30)


def whole(store):
    return {name: snapshots.take(store._client, name) for name in store.stats()}


def contents(store):
    return {
        name: (*state[:4], [array.tolist() for array in state.stored + state.waiting])
        for name, state in whole(store).items()
    }


def ones(table, ids=IDS):
    table.push(ids, torch.ones(len(ids), table.dim))


def test_ids_and_contains_follow_a_set(store):
    table, held = store.table("t", 2), set()
    assert (table.ids().dtype, table.ids().shape) == (torch.int64, (0,))
    generator = torch.Generator().manual_seed(0)
    for _ in range(10):
        added, removed, asked = torch.randint(-60, 60, (3, 4, 10), generator=generator) << 56
        table.pull(added)
        table.delete(removed)
        held = (held | set(added.view(-1).tolist())) - set(removed.view(-1).tolist())
        assert table.ids().tolist() == sorted(held)
        assert table.contains(asked).tolist() == [[i in held for i in r] for r in asked.tolist()]
    table.delete([])
    assert (len(table), table.step) == (len(held), 0)
    assert (table.contains(1).dtype, table.contains(1).shape) == (torch.bool, ())
    assert table.contains([]).shape == (0,)
    for call in table.contains, table.delete:
        with pytest.raises(TypeError, match="ids must be integers"):
            call([0.5])


def test_ids_past_the_size_of_a_message(serve):
    ids = torch.arange(grpc_wire.MAX_UNARY_BYTES // 8 + 10)
    with ps.connect(serve().address) as store:
        table = store.table("t", 1, initializer="zeros")
        table.pull(ids)
        assert torch.equal(table.ids(), ids)
        assert table.contains(ids).all()
        table.delete(ids)
        assert len(table) == 0


def test_a_deleted_id_starts_afresh(backend, local):
    table = local.table("t", 2, optim.Adagrad(), admit_after=2)
    fresh = ps.connect().table("t", 2, optim.Adagrad(), admit_after=2)
    ones(table, [1, 2])
    ones(table, [1])
    assert table.contains([1, 2]).tolist() == [True, False]
    table.delete([1, 2])
    assert local.stats()["t"] == {
        "rows": 0,
        "step": 2,
        "waiting": 0,
        "evicted_idle": 0,
        "evicted_full": 0,
    }
    for _ in range(3):
        assert torch.equal(table.pull([1, 2]), fresh.pull([1, 2]))
        ones(table, [1, 2])
        ones(fresh, [1, 2])


def test_a_delete_voids_prefetches(store):
    table = store.table("t", 1, initializer="zeros")
    table.assign([1], [[5]])
    layers, ids = ps.EmbeddingCollection({"t": ps.Embedding(table)}), {"t": torch.tensor([1])}
    layers.prefetch(ids)
    table.delete([1])
    assert layers(ids)["t"].item() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_deleted_rows_and_dropped_tables_make_room(local):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    def fill(table, start):
        for ids in torch.arange(start, start + 40_000).split(1000):
            table.pull(ids)

    fill(table := local.table("t", 256, initializer="zeros"), 0)  # 41 MB
    before = resident()
    for turn in range(1, 4):
        table.delete(table.ids())
        fill(table, turn * 40_000)
    assert resident() - before < 20e6
    local.drop("t")
    assert resident() - before < -20e6


def test_a_deleted_id_is_in_no_file_after_a_checkpoint(durable_pair, tmp_path):
    def files_with(data):
        return [p for p in tmp_path.rglob("*") if p.is_file() and data in p.read_bytes()]

    user, waiting, row = 0x1122334455667788, 0x7766554433221100, np.float32([1234.5678, 8765.4321])
    traces = np.int64(user).tobytes(), np.int64(waiting).tobytes(), row.tobytes()
    with ps.connect(durable_pair[0]) as store:
        table = store.table("t", 2, admit_after=2)
        table.assign([user, *range(9)], np.stack([row, *np.ones((9, 2))]))
        ones(table, [waiting])
        snapshots.restore(store._client, snapshots.take(store._client, "t"))
        store.save(tmp_path / "saved")
        assert all(map(files_with, traces))
        table.delete([user, waiting])
        store.save(tmp_path / "saved")
        store.checkpoint("after")
        assert not any(map(files_with, traces))
        store.restore("after")
        assert table.ids().tolist() == list(range(9))


@pytest.mark.parametrize("new", OPTIMIZERS[1:], ids=repr)
def test_another_optimizer_keeps_the_rows_and_restarts_the_slots(store, new):
    table = store.table("t", 3, optim.Adam(0.3), dtype=torch.bfloat16)
    rows, ids = train(table), torch.arange(-40, 40)
    expected = ps.connect().table("t", 3, new, dtype=torch.bfloat16)
    for _ in range(table.step):
        ones(expected, [])
    expected.assign(ids, rows)
    table.configure(optimizer=new)
    assert table.optimizer == store.table("t", 3, new).optimizer == new
    for steps in range(3), range(3, 6):
        assert torch.equal(train(table, steps), train(expected, steps))
        table.configure(optimizer=new, max_rows=10**6)  # the same one keeps its slots


def test_limits_change_one_at_a_time(store):
    table = store.table("t", 1, admit_after=3, max_idle_steps=100)
    ones(table)
    table.configure(admit_after=2)
    ones(table, IDS[:20])
    assert (len(table), store.stats()["t"]["waiting"]) == (20, 10)
    table.configure(admit_after=1)
    assert store.stats()["t"]["waiting"] == 0
    table.configure(max_rows=6)
    assert len(table) == 20 - store.stats()["t"]["evicted_full"] <= 6
    store.table("t", admit_after=1, max_idle_steps=100, max_rows=6)
    table.configure(max_rows=None, max_idle_steps=1)
    ones(table, IDS + 100)
    assert torch.equal(table.ids(), IDS + 100)


def test_bad_settings_change_nothing(store):
    train(table := store.table("t", 2))
    before = whole(store)
    table.configure()
    for bad in {"admit_after": 0}, {"admit_after": None}, {"max_rows": 1.5}, {"optimizer": None}:
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            table.configure(**{"max_idle_steps": 1} | bad)
    np.testing.assert_equal(whole(store), before)


def test_a_handle_to_a_dropped_table_raises(store):
    table, dense = store.table("t", 2), store.dense("w", [1.0])
    layer = ps.Embedding(table)
    train(table)
    store.table("kept", 1)
    store.drop("t")
    store.drop("w")
    assert list(store.stats()) == ["kept"]
    with pytest.raises(KeyError, match=r"no table 't'; the store has \['kept'\]"):
        store.drop("t")
    assert len(store.table("t", 5)) == 0
    calls = [table.ids, table.configure, table.__len__, dense.pull, lambda: layer(IDS)]
    calls += [lambda: table.pull(1), lambda: table.delete(1), lambda: table.contains(1)]
    for call in calls:
        with pytest.raises(KeyError, match="dropped"):
            call()


def test_another_clients_handles_follow(remote, new_client):
    table = remote.table("t", 2)
    theirs = new_client().table("t")
    table.configure(optimizer=optim.Adam())
    theirs.pull(IDS)
    assert theirs.optimizer == optim.Adam()
    remote.drop("t")
    for call in theirs.ids, theirs.__len__, lambda: theirs.pull(1), lambda: ones(theirs):
        with pytest.raises(KeyError):
            call()
    assert remote.stats() == {}


def test_a_read_only_client_only_looks(remote, new_client, tmp_path):
    remote.table("t", 1).pull([4])
    remote.save(tmp_path)
    table = (reader := new_client(read_only=True)).table("t")
    for change in (
        lambda: table.delete([4]),
        lambda: table.configure(max_rows=1),
        lambda: reader.drop("t"),
        lambda: reader.load(tmp_path, tables=["t"]),
    ):
        with pytest.raises(PermissionError):
            change()
    assert (table.ids().tolist(), table.contains(4).item()) == ([4], True)


def test_clients_that_configure_at_once_all_have_their_way(remote, new_client):
    remote.table("t", 1)
    tables = [new_client().table("t") for _ in range(3)]
    names = "admit_after", "max_idle_steps", "max_rows"
    with ThreadPoolExecutor(3) as pool:
        for n in range(2, 12):
            list(pool.map(lambda t, name, n=n: t.configure(**{name: n}), tables, names))
            for shard in remote._client.describe():
                assert [shard["tables"]["t"]["settings"][name] for name in names] == [n] * 3


@pytest.mark.slow
def test_half_a_configure_is_completed_by_attaching(remote, new_client, monkeypatch, tmp_path):
    train(remote.table("t", 2))
    remote.save(tmp_path)
    die_before(monkeypatch, dying := new_client(), table_requests.Configure, shard=2)
    with pytest.raises(Killed):
        dying.table("t").configure(optimizer=optim.Adam())
    with pytest.raises(ValueError, match="repeat the configure"):
        remote.save(tmp_path)
    ps.connect().load(tmp_path)
    assert new_client(read_only=True).table("t").optimizer == optim.Adam()
    new_client().table("t")
    assert whole(remote)["t"].stored.slots.shape[1] == 4


@pytest.mark.parametrize("shard", [0, 2])
def test_half_a_drop_is_whole_or_absent(remote, new_client, monkeypatch, shard):
    ones(remote.table("t", 2))
    for kind, left in (table_requests.Mark, ["t"]), (table_requests.Remove, []):
        die_before(monkeypatch, dying := new_client(), kind, shard)
        with pytest.raises(Killed):
            dying.drop("t")
        assert list(new_client().stats()) == left
    assert len(new_client().table("t", 9)) == 0


@pytest.fixture
def saved(tmp_path):
    with ps.connect() as store:
        for name in "abc":
            train(store.table(name, 2, optim.Adam(0.1), admit_after=2))
        store.dense("w", [[1.0], [2.0]])
        store.save(tmp_path / "saved")
    return tmp_path / "saved"


def test_loading_some_tables_leaves_the_rest(store, saved):
    (source := ps.connect()).load(saved)
    handle = store.table("a", 2, optim.Adam(0.1), admit_after=2)
    for name in "cd":
        ones(store.table(name, 1))
    expected = whole(store) | {name: snapshots.take(source._client, name) for name in "ab"}
    store.load(saved, tables=[])
    for _ in range(2):
        ones(handle)
        store.load(saved, tables=["b", "a", "w"])
        np.testing.assert_equal({n: snapshots.take(store._client, n) for n in "abcd"}, expected)
    assert store.dense("w").pull().tolist() == [[1], [2]]
    with pytest.warns(RuntimeWarning, match="load gives table 'c' dim=2, not 1"):
        store.load(saved, tables=["c"])


def test_a_bad_load_of_some_tables_changes_none(store, saved):
    ones(store.table("a", 2, optim.Adam(0.1), admit_after=2))
    store.table("w", 1)
    before = whole(store)
    with pytest.raises(KeyError, match=r"tables must be among .* got \['z'\]"):
        store.load(saved, tables=["a", "z"])
    with pytest.raises(TypeError, match="tables must be a list of names, got 'a'"):
        store.load(saved, tables="a")
    with pytest.raises(ValueError, match="table 'w' is of another kind"):
        store.load(saved, tables=["a", "w"])
    next(saved.glob("*-2.safetensors")).write_bytes(b"")  # of table b
    with pytest.raises(ValueError, match="damaged"):
        store.load(saved, tables=["a", "b"])
    np.testing.assert_equal(whole(store), before)
    assert not any("staged" in shard for shard in store._client.describe())
    store.load(saved, tables=["a"])


def test_some_tables_of_an_elasticdl_checkpoint(local):
    (source := ps.connect()).load(path := FIXTURES / "elasticdl" / "checkpoint")
    name = next(iter(source.stats()))
    local.load(path, tables=[name])
    assert local.stats() == {name: source.stats()[name]}


def manage(store, saved):
    """Yields after each kind of change. Applied twice or never, each would show."""
    table = store.table("t", 2, optim.Adam(0.1))
    ones(store.table("gone", 1))
    for change in (
        lambda: table.delete(IDS[::2]),
        lambda: table.configure(optimizer=optim.Adagrad(0.1), max_idle_steps=9),
        lambda: store.load(saved, tables=["a"]),
        lambda: store.drop("gone"),
    ):
        ones(table)
        change()
        yield
    train(table)
    train(store.table("a"))


def test_each_change_survives_a_kill(durable_pair, local, saved):
    addresses, restart = durable_pair
    with ps.connect(addresses) as store:
        for turn, _ in enumerate(itertools.zip_longest(manage(store, saved), manage(local, saved))):
            restart(turn % 2)
            np.testing.assert_equal(whole(store), whole(local))
        restart(0, 1)
        np.testing.assert_equal(whole(store), whole(local))


def test_a_repeated_request_undoes_nothing(remote, new_client, local, saved, monkeypatch):
    """Each change is sent again after another client's later push, as a slow retry would be."""

    def recording(requests, **options):
        kinds = table_requests.Manage, table_requests.Install
        sent.extend([requests] * any(isinstance(r.operation, kinds) for r in requests.values()))
        return call(requests, **options)

    sent, call = [], remote._client.transport.call
    monkeypatch.setattr(remote._client.transport, "call", recording)
    for store in local, remote:
        list(manage(store, saved))
    for store in local, new_client():
        ones(store.table("gone", 3))
    for again in sent:
        assert not any(isinstance(reply, Exception) for reply in call(again).values())
    assert len(sent) > 5
    np.testing.assert_equal(whole(remote), whole(local))


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("name", ["delete", "configure", "drop", "load"])
@pytest.mark.slow
def test_a_change_that_raises_at_any_line_is_whole_or_absent(saved, name, error):
    def attempt(n):
        with ps.connect() as store:
            table = store.table("a", 2, optim.Adam(0.1), admit_after=2)
            ones(table)
            ones(table, IDS[:20])
            change = {
                "delete": lambda: table.delete(IDS[10:]),
                "configure": lambda: table.configure(optimizer=optim.SGD(), max_rows=5),
                "drop": lambda: store.drop("a"),
                "load": lambda: store.load(saved, tables=["a", "b"]),
            }[name]
            raised = (fault := Fault(error, n)).run(change)
            return fault.where, raised, contents(store)

    before, after = attempt(0)[2], attempt(10**9)[2]
    assert before != after
    for n in itertools.count(0, 5 if name == "load" else 1):
        where, raised, found = attempt(n)
        assert found == after or (raised and found == before), where
        if where is None:
            break


def test_a_shard_that_is_too_old_says_so(remote, monkeypatch, saved):
    """Release 0.1 refuses an operation that it lacks in the words that today's shard does."""
    table = remote.table("t", 1)
    for kind in requests._KINDS["op"].values():
        if kind.__module__ == table_requests.__name__:
            monkeypatch.setitem(kind._start, "op", "of a later release")
    calls = [table.ids, lambda: table.contains(1), lambda: table.delete(1)]
    calls += [lambda: table.configure(max_rows=1), lambda: remote.drop("t")]
    for call in [*calls, lambda: remote.load(saved, tables=["a"])]:
        with pytest.raises(ValueError, match="too old for this request; upgrade it"):
            call()


def test_a_client_cannot_name_a_folder_to_adopt_or_mix_kinds_of_action(remote):
    remote.table("t", 1)
    ids = np.empty(0, np.int64)
    delete, create = table_requests.Delete("t", ids), requests.Create("t", ids)
    for actions, text in [
        ([table_requests.Adopt("t", "../latest", False, {})], "no staged table"),
        ([table_requests.Join("t", "c", 1, 0, 1)], "no restore"),
        ([delete, delete], "one such action"),
        ([delete, create], "one such action"),
        ([create, delete], "cannot follow"),
    ]:
        with pytest.raises(ValueError, match=text):
            remote._client.change({0: table_requests.Manage(actions)})


def test_the_stored_log_of_every_such_change_replays(tmp_path):
    folder = shutil.copytree(FIXTURES / "managed-v1" / "shard", tmp_path / "shard")
    kinds = {action["do"] for record in Scan(folder / "log") for action in record.header["actions"]}
    assert kinds >= {"adopt", "join", "delete", "configure", "mark", "remove"}
    for _ in range(2):  # from the log, and then from the save that it became
        engine = Engine()
        engine.open(folder, durable=False)
        engine.close()
        (table,) = engine.state.tables.values()
        (records,) = (np.sort(chunk, order="ids") for chunk in table.chunks())
        assert records["ids"].tolist() == [0, 2, 3]
        assert records["rows"].tolist() == [[0, 1], [3, 3], [6, 7]]
        assert records["slots"].tolist() == [[0, 0], [1, 2], [0, 0]]
        assert (table.settings.max_rows, engine.history.lineage.versions) == (9, {"items": 1})
        assert engine.history.lineage.origins["items"].ranks.keys() == {"0", "1"}

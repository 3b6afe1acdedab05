"""Taking, restoring and importing one table, by one client and by several."""

import contextlib
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import param_store as ps
from cut_short import Killed, die_before
from helpers import OPTIMIZERS, train
from param_store import optim
from param_store._base.settings import Settings
from param_store._connection import installing, snapshots
from param_store._protocol import grpc_wire, table_requests

IDS = np.arange(50)


def take(store, name="t"):
    return snapshots.take(store._client, name)


def restore(store, snapshot, rank=None):
    return snapshots.restore(store._client, snapshot, rank=rank)


def create(store, value, name="t"):
    rows = np.full((len(IDS), 2), value, np.float32)
    return snapshots.create(store._client, Settings(name, 2, optim.SGD(1)), IDS, rows)


def step(store):
    store.table("t").push(IDS, torch.ones(len(IDS), 2))


@pytest.fixture
def best(remote):
    """A state of step 1, of a table that has gone on to step 2."""
    remote.table("t", 2, optim.Adam(0.1))
    step(remote)
    state = take(remote)
    step(remote)
    return state


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("optimizer", OPTIMIZERS[:5], ids=repr)
def test_training_goes_on_bit_for_bit_on_another_shard_count(local, remote, optimizer, dtype):
    options = {"dtype": dtype, "admit_after": 2, "max_idle_steps": 3}
    train(table := local.table("t", 3, optimizer, **options))
    state = take(local)
    assert len(state.waiting.ids)
    assert state.evicted_idle
    assert all((np.diff(records.ids) > 0).all() for records in state[-2:])
    remote.table("other", 1).assign(1, [5])
    assert restore(remote, state)
    np.testing.assert_equal(take(remote), state)
    assert torch.equal(train(remote.table("t"), range(6, 12)), train(table, range(6, 12)))
    assert remote.stats()["t"] == local.stats()["t"]
    assert remote.table("other").pull(1).item() == 5


def test_an_empty_table_replaces_a_full_one(store):
    table = store.table("t", 2)
    state = take(store)
    train(table)
    assert restore(store, state)
    assert (len(table), table.step) == (0, 0)


def test_a_table_past_the_size_of_a_message(serve):
    rows = np.random.default_rng(0).random((70_000, 128), np.float32)
    assert rows.nbytes > grpc_wire.MAX_UNARY_BYTES
    with ps.connect(serve().address) as store:
        assert snapshots.create(store._client, Settings("t", 128), -np.arange(len(rows)), rows)
        assert restore(store, take(store))
        assert np.array_equal(take(store).stored.rows, rows[::-1])


def test_a_bad_state_changes_nothing(store):
    train(store.table("t", 2, optim.Adam()))
    state = take(store)
    for change, text in [
        ({"ids": state.stored.ids // 2}, "must be distinct"),
        ({"ids": state.stored.ids.astype(np.int32)}, "vector of int64"),
        ({"slots": state.stored.slots[:, :1]}, r"slots of table 't' must be float32 \[\d+, 4\]"),
        ({"rows": state.stored.rows[1:]}, "rows of table 't' must be"),
    ]:
        with pytest.raises(ValueError, match=text):
            restore(store, state._replace(stored=state.stored._replace(**change)))
    with pytest.raises(ValueError, match="must be finite"):
        create(store, np.nan, "new")
    with pytest.raises(KeyError, match="no table 'new'"):
        take(store, "new")
    np.testing.assert_equal(take(store), state)


def test_one_client_rolls_back_each_time(store):
    table = store.table("t", 2)
    state = take(store)
    for _ in range(3):
        step(store)
        assert restore(store, state)
        assert table.step == 0


@pytest.mark.parametrize("ranked", [False, True])
def test_a_late_rank_undoes_no_step_and_all_ranks_roll_back_again(new_client, best, ranked, caplog):
    first, second = new_client(), new_client()
    ranks = {first: (0, 2), second: (1, 2)} if ranked else {}
    for early, late in (first, second), (second, first), (second, first):
        assert restore(early, best, ranks.get(early))
        step(early)
        with caplog.at_level(logging.WARNING):
            assert not restore(late, best, ranks.get(late))
        assert late.table("t").step == 2
    assert caplog.text.count("stays at step 2") == 3


def test_a_rank_that_is_two_loads_late_undoes_no_step(new_client, best):
    first, second = new_client(), new_client()
    assert [restore(first, best), restore(first, best)] == [True, True]
    step(first)
    assert [restore(second, best) for _ in range(3)] == [False, False, True]


def test_a_client_that_trained_since_gets_its_rollback(new_client, best):
    first, second = new_client(), new_client()
    restore(first, best)
    step(second)
    assert restore(second, best)


def test_a_rank_may_connect_late_and_a_restarted_job_rolls_back(new_client, best):
    for order in (0, 1, 2), (2, 0, 1), (1, 0):
        done = []
        for rank in order:
            done.append(restore(store := new_client(), best, (rank, len(order))))
            step(store)
        assert done == [True] + [False] * (len(order) - 1)
        assert store.table("t").step == 1 + len(order)
    for _ in range(2):
        assert restore(new_client(), best)


def test_another_state_or_a_whole_load_in_between_is_rolled_back(
    new_client, best, remote, tmp_path
):
    clients, later = [new_client() for _ in range(4)], take(remote)
    remote.save(tmp_path)
    assert all(restore(*pair) for pair in zip(clients, (best, later, best), strict=False))
    remote.load(tmp_path)
    assert restore(clients[3], best)


def test_ranks_that_restore_several_tables_at_once_lose_no_step(new_client, remote, monkeypatch):
    monkeypatch.setattr("param_store._shard.table.CHUNK_BYTES", 256)
    for name in "abc":
        create(remote, 0, name)
    states, stores = [take(remote, name) for name in "abc"], [new_client() for _ in range(4)]
    barrier = threading.Barrier(len(stores))

    def work(rank):
        barrier.wait()
        for state in states[rank % 3 :] + states[: rank % 3]:
            restore(stores[rank], state)
            stores[rank].table(state.settings.name).push(IDS, torch.ones(len(IDS), 2))

    with ThreadPoolExecutor(len(stores)) as pool:
        for _ in range(5):
            list(pool.map(work, range(len(stores))))
            for name in "abc":
                assert remote.table(name).pull(IDS).unique().tolist() == [-4]
    assert not any("staged" in shard for shard in remote._client.describe())


@pytest.mark.parametrize("patience_s", [5, 0.001])
def test_of_imports_at_once_one_wins_whole(new_client, remote, monkeypatch, patience_s):
    monkeypatch.setattr(installing, "PATIENCE_S", patience_s)
    monkeypatch.setattr(installing, "_ATTEMPTS", 20)
    stores = [new_client() for _ in range(4)]

    def work(rank, name):
        made = create(stores[rank], 10 * rank, name)
        stores[rank].table(name).push(IDS, torch.ones(len(IDS), 2))
        return made

    with ThreadPoolExecutor(len(stores)) as pool:
        for name in "abcdefgh":
            made = list(pool.map(work, range(4), name * 4))
            assert sum(made) == 1
            assert remote.table(name).pull(IDS).unique().tolist() == [10 * made.index(True) - 4]


def test_an_import_leaves_a_table_that_exists(store):
    assert create(store, 1)
    assert not create(store, 2)
    store.table("empty", 2)
    assert not create(store, 2, "empty")
    assert store.table("t").pull(IDS).unique().tolist() == [1]
    assert len(store.table("empty")) == 0


def test_a_read_only_client_takes_and_attaches_only(new_client, best):
    reader = new_client(read_only=True)
    assert take(reader).step == 2
    assert not create(reader, 1)
    for change in lambda: restore(reader, best), lambda: create(reader, 1, "new"):
        with pytest.raises(PermissionError):
            change()


@pytest.mark.parametrize("kind", [table_requests.TableRows, table_requests.Install])
@pytest.mark.parametrize("then", ["same", "other", "table", "drop"])
def test_half_an_import_is_no_table(new_client, monkeypatch, tmp_path, local, kind, then):
    monkeypatch.setattr(installing, "PATIENCE_S", 0.05)
    die_before(monkeypatch, dying := new_client(), kind)
    with pytest.raises(Killed):
        create(dying, 1)
    store = new_client()
    assert store.stats() == {}
    with pytest.raises(KeyError):
        store.table("t")
    store.save(tmp_path)
    local.load(tmp_path)
    assert local.stats() == {}
    if then == "table":
        assert len(store.table("t", 7)) == 0
    elif then == "drop":
        store.drop("t")
        assert not any(shard["tables"] or "staged" in shard for shard in store._client.describe())
    else:
        assert create(store, value := 1 if then == "same" else 2)
        assert store.table("t").pull(IDS).unique().tolist() == [value]


def test_half_a_restore_is_redone_even_by_a_late_rank(new_client, best, remote, monkeypatch):
    monkeypatch.setattr(installing, "PATIENCE_S", 0.05)
    later, late = take(remote), new_client()
    restore(remote, best)
    die_before(monkeypatch, dying := new_client(), table_requests.Install)
    with pytest.raises(Killed):
        restore(dying, later)
    assert restore(late, best)
    np.testing.assert_equal(take(remote), best)


def test_half_a_restore_that_was_trained_on_is_not_taken_up(new_client, best, remote, monkeypatch):
    monkeypatch.setattr(installing, "PATIENCE_S", 0.05)
    die_before(monkeypatch, dying := new_client(), table_requests.Install)
    with pytest.raises(Killed):
        restore(dying, best)
    step(remote)
    assert restore(new_client(), best)
    np.testing.assert_equal(take(remote), best)


RANK = """
import sys, numpy as np
from param_store._base.settings import Settings
from param_store._connection import snapshots
from param_store._connection.client import Client, TablePush
from param_store._connection.grpc_transport import GrpcTransport

client = Client(GrpcTransport(sys.argv[2:], None, 30))
client.refresh()
client.connected_at = client.seen()
state = snapshots.take(client, "best")
state = state._replace(settings=state.settings.with_options({"name": "t"}))
ids = state.stored.ids
for _ in sys.stdin:
    snapshots.restore(client, state, rank=(int(sys.argv[1]), 3))
    client.push([TablePush(state.settings, ids, np.ones((len(ids), 2), np.float32), {})])
    print("stepped", flush=True)
"""


def test_processes_that_load_and_step_at_once_through_two_killed_jobs(cluster, remote):
    create(remote, 7, "best")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    for _ in range(2):
        with contextlib.ExitStack() as stack:
            ranks = []
            for rank in "012":
                command = [sys.executable, "-c", RANK, rank, *cluster.addresses]
                ranks.append(stack.enter_context(subprocess.Popen(command, **pipes)))
                stack.callback(ranks[-1].kill)
            for _ in range(5):
                for rank in ranks:  # in the first round, some have not even connected
                    print(file=rank.stdin, flush=True)
                assert all("stepped\n" in iter(rank.stdout.readline, "") for rank in ranks)
                assert remote.table("t").pull(IDS).unique().tolist() == [7 - 3]


def test_a_restore_and_who_has_had_it_survive_a_kill(durable_pair, tmp_path):
    addresses, restart = durable_pair
    with ps.connect(addresses) as first, ps.connect(addresses) as second:
        create(first, 3)
        state = take(first)
        step(first)
        restore(first, state, (0, 3))
        step(first)
        restart(0, 1)
        assert not restore(second, state, (1, 3))
        assert len(os.listdir(tmp_path / "0" / "incoming")) == 2
        first.checkpoint("a")
        assert not (tmp_path / "0" / "incoming").exists()
        restart(0)
    with ps.connect(addresses) as store:
        assert not restore(store, state, (2, 3))
        assert store.table("t").pull(IDS).unique().tolist() == [2]
    with ps.connect(addresses) as store:
        assert restore(store, state, (1, 3))
        np.testing.assert_equal(take(store), state)


@pytest.mark.parametrize(("victim", "asked"), [(1, 1), (0, 0), (1, 0)])
def test_an_import_outlives_a_shard_killed_during_it(durable_pair, monkeypatch, victim, asked):
    addresses, restart = durable_pair
    with ps.connect(addresses) as store:
        call, victims = store._client.transport.call, [victim]

        def killing(requests, **options):
            operation = requests[asked].operation if asked in requests else None
            if victims and isinstance(operation, table_requests.Install):
                restart(victims.pop())
            return call(requests, **options)

        monkeypatch.setattr(store._client.transport, "call", killing)
        assert create(store, 3)
        assert not victims
        assert store.table("t").pull(IDS).unique().tolist() == [3]


def test_a_shard_that_loses_a_finished_import_is_reported(serve):
    shards = [serve(f"--shard={index}", "--num-shards=2") for index in range(2)]
    with ps.connect([shard.address for shard in shards]) as store:
        create(store, 1)
    addresses = [shards[0].address, serve("--shard=1", "--num-shards=2").address]
    with pytest.warns(RuntimeWarning, match="lost all its rows"):
        store = ps.connect(addresses)
    with store, pytest.raises(ps.DataLossError):
        store.table("t", 2)

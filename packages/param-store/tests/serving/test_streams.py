"""What holds for a call holds on a stream."""

import collections
import gc
import queue
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import param_store as ps
from helpers import channel_to, freeze, train
from param_store._connection import link, stream
from param_store._protocol import grpc_wire
from param_store._protocol.grpc_wire import grpc
from param_store._protocol.message import Message
from param_store._serving import grpc_server, streams
from param_store._serving.grpc_server import Server

DESCRIBE = Message({"op": "describe"}).encode()


def pull_of(count):
    header = {"op": "pull", "tables": [{"name": "t", "create": False}]}
    return Message(header, [np.arange(count)]).encode()


def counting(store):
    return store.table("t", 1, ps.optim.SGD(1), "zeros")


def eventually(holds):
    for _ in range(3000):
        if holds():
            return True
        time.sleep(0.01)
    return False


@pytest.fixture
def served(monkeypatch):
    """How many plain calls and streams the shards in this process have begun and ended."""

    def count(name):
        def counted(*arguments):
            counts[name] += 1
            try:
                return method(*arguments)
            finally:
                counts[f"{name} ended"] += 1

        method = getattr(Server, name)
        monkeypatch.setattr(Server, name, counted)

    counts = collections.Counter()
    count("_call")
    count("_calls")
    return counts


def test_training_takes_one_stream_which_ends_with_the_store(served, shard_here, local):
    with ps.connect([shard_here().address], timeout=1000) as store:
        assert torch.equal(train(store.table("t", 4)), train(local.table("t", 4)))
    assert eventually(lambda: served == {"_calls": 1, "_calls ended": 1})


def test_a_store_that_is_only_forgotten_ends_its_stream(served, shard_here):
    counting(ps.connect([shard_here().address], timeout=1000))
    gc.collect()
    assert eventually(lambda: served["_calls ended"] == 1)


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(streams, "_core", None), (streams, "_MAX_STREAMS", 0), (stream, "_core", None)],
    ids=["as release 0.1", "a full shard", "another gRPC in the client"],
)
def test_without_streams_plain_calls_do(
    served, shard_here, local, monkeypatch, module, name, value
):
    monkeypatch.setattr(module, name, value)
    with ps.connect([shard_here().address]) as store:
        assert torch.equal(train(store.table("t", 4)), train(local.table("t", 4)))
    assert served["_call"] > 12
    assert not served["_calls"]


def test_a_shard_is_asked_for_a_stream_again(served, shard_here, monkeypatch):
    monkeypatch.setattr(streams, "_MAX_STREAMS", 1)
    monkeypatch.setattr(link, "_ASK_AGAIN_S", 0)
    address = shard_here().address
    with ps.connect([address], timeout=1000) as first:
        second = ps.connect([address], timeout=1000)
        counting(first)
        assert served["_calls"] == 1
    with second:
        assert eventually(lambda: second.stats() and served["_calls"] == 2)


def test_an_idle_stream_ends_and_the_next_request_opens_another(served, shard_here):
    with ps.connect([shard_here().address], timeout=2) as store:
        table = counting(store)
        assert eventually(lambda: served["_calls"] == served["_calls ended"])
        table.push(1, [1])
        assert (table.pull(1), table.step) == (-1, 1)
    assert not served["_call"]


def test_a_frozen_shard_times_out_and_gets_the_push_at_most_once(serve):
    shard = serve()
    with ps.connect([shard.address], timeout=1) as store:
        table = counting(store)
        freeze(shard)
        with pytest.raises(ConnectionError, match=r"unreachable \(timeout 1 s\)"):
            table.push(1, [1])
        shard.process.send_signal(signal.SIGCONT)
        table.push(2, [1])
        assert (table.pull([1, 2]).flatten().tolist(), table.step) in [([0, -1], 1), ([-1, -1], 2)]


def test_a_push_whose_reply_is_lost_is_applied_once(shard_here, monkeypatch):
    def lose_every_other(self, data):
        losses.append(not losses[-1])
        if losses[-1]:
            self._call.cancel()
        reply(self, data)

    losses, reply = [False], streams.Stream.reply
    with ps.connect([shard_here().address]) as store:
        table = counting(store)
        monkeypatch.setattr(streams.Stream, "reply", lose_every_other)
        for _ in range(5):
            table.push(1, [1])
        assert sum(losses) >= 5
        assert (table.pull(1), table.step) == (-5, 5)


def test_grpcs_own_client_is_answered_in_turn_until_a_refusal(shard_here):
    address = shard_here().address
    with ps.connect([address]) as store, channel_to(address) as channel:
        expected = store.table("t", 3).pull(range(3), create=False).numpy()
        calls = channel.stream_stream(grpc_wire.STREAM_PATH)
        replies = list(calls(iter([pull_of(1), pull_of(3)])))
        assert [Message.decode(r).arrays[0].tolist() for r in replies] == [
            expected[:count].tolist() for count in (1, 3)
        ]
        replies = calls(iter([DESCRIBE, Message({"op": "nonsense"}).encode(), DESCRIBE]))
        assert list(Message.decode(next(replies)).header["tables"]) == ["t"]
        with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*op must be one of"):
            next(replies)


def test_the_token_and_the_size_limit_hold(shard_here, monkeypatch):
    monkeypatch.setattr(grpc_server, "_MAX_REQUEST_BYTES", 2**16)
    right = [("authorization", "Bearer right")]
    with channel_to(shard_here("right").address) as channel:
        calls = channel.stream_stream(grpc_wire.STREAM_PATH)
        for metadata in None, [("authorization", "Bearer wrong")]:
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                next(calls(iter([DESCRIBE]), metadata=metadata))
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            next(calls(iter([pull_of(2**13)]), metadata=right))
        assert len(list(calls(iter([DESCRIBE]), metadata=right))) == 1


def test_damaged_requests_are_answered_or_refused_and_leave_no_thread(served, shard_here):
    rng, codes, address = random.Random(0), set(), shard_here().address
    push = {"op": "change", "actions": [{"do": "push", "table": "t", "options": {}}]}
    whole = [pull_of(2), Message(push, [np.arange(2), np.ones((2, 1), np.float32)]).encode()]
    with ps.connect([address]) as store, channel_to(address) as channel:
        table, pushes = counting(store), 0
        for _ in range(300):
            data = bytearray(whole[kind := rng.randrange(2)])
            place = rng.randrange(len(data))
            data[place : place + rng.choice([0, 1, 1, 99])] = rng.randbytes(rng.randrange(2))
            call = channel.stream_stream(grpc_wire.STREAM_PATH)(iter([bytes(data)]))
            try:
                pushes += kind * len(list(call))
            except grpc.RpcError as error:
                codes.add(error.code().name)
        assert "INVALID_ARGUMENT" in codes <= {"INVALID_ARGUMENT", "NOT_FOUND"}
        assert table.step == pushes > 0
    assert eventually(lambda: served["_calls"] == served["_calls ended"])


@pytest.mark.parametrize("rows", [1000, 6000], ids=["replies of 1 MB", "of 6 MB"])
def test_more_deaf_clients_than_call_threads_hold_up_no_other(
    served, shard_here, monkeypatch, rows
):
    monkeypatch.setattr(grpc_server, "_THREADS", 2)
    shard, requests = shard_here(), [queue.SimpleQueue() for _ in range(3)]
    with ps.connect([shard.address]) as store, channel_to(shard.address) as channel:
        table = store.table("t", 256, ps.optim.SGD(1), "zeros")
        calls = channel.stream_stream(grpc_wire.STREAM_PATH)
        deaf = [calls(iter(own.get, None)) for own in requests]
        for own in requests:
            for _ in range(50):
                own.put(pull_of(rows))
        assert eventually(lambda: served["_calls"] >= 4)
        for _ in range(20):
            table.push(1, torch.ones(256))
        store.checkpoint("meanwhile")
        assert table.pull(1).unique() == -20
        assert all(call.is_active() for call in deaf)
        assert shard.server.stop(0).wait(30)
        for own in requests:
            own.put(None)


def test_a_killed_client_leaves_no_thread(served, shard_here):
    program = (
        "import sys, param_store as ps; s = ps.connect(sys.argv[1:], timeout=1e6); print(); input()"
    )
    command = [sys.executable, "-uc", program, shard_here().address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        assert served == {"_calls": 1}
        client.kill()
    assert eventually(lambda: served["_calls ended"] == 1)


def test_closing_the_store_ends_a_request_that_another_thread_waits_for(serve):
    def pull():
        with pytest.raises(ValueError, match="closed"):
            table.pull(1)
        ended.set()

    shard, ended = serve(), threading.Event()
    with ps.connect([shard.address], timeout=1e6) as store:
        table = counting(store)
        freeze(shard)
        threading.Thread(target=pull).start()
        time.sleep(0.2)
    assert ended.wait(30)

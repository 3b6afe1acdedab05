"""A client that can ask where a shard listens now, as those of a RayCluster do."""

import shutil

import pytest

import param_store as ps
from helpers import freeze
from param_store._connection.grpc_transport import GrpcTransport
from param_store._store import open_store


def following(address, locate, timeout_s):
    store = open_store(GrpcTransport([address], None, 60, locate=locate), read_only=False)
    table = store.table("t", 1, ps.optim.SGD(lr=1), "zeros")
    table.push(1, [1])
    store._client.transport._timeout_s = timeout_s
    return store, table


def test_a_call_that_hung_for_its_whole_timeout_still_moves_on(serve, tmp_path):
    shards = [serve(f"--directory={tmp_path / 'a'}", "--durable")]
    store, table = following(shards[0].address, lambda shard: shards[-1].address, 1)
    with store:
        freeze(shards[0])  # like a machine that vanished: no reset
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        shards.append(serve(f"--directory={tmp_path / 'b'}", "--durable"))
        table.push(1, [1])
        assert (table.pull(1), table.step) == (-2, 2)


def test_a_shard_that_stays_silent_or_is_gone_ends_the_call(serve):
    def locate(_):
        if isinstance(answer, Exception):
            raise answer
        return answer

    shard, answer = serve(), None
    store, table = following(shard.address, locate, 0.1)
    shard.process.kill()
    shard.wait()
    with store:
        for answer in (None, shard.address):  # noqa: B007
            with pytest.raises(ConnectionError, match="unreachable"):
                table.pull(1)
        answer = ps.DataLossError("gone")
        with pytest.raises(ps.DataLossError, match="gone"):
            table.pull(1)

import http.client
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import param_store as ps
from helpers import channel_to
from param_store import optim
from param_store._launch.cli import main
from param_store._protocol.grpc_wire import grpc
from param_store._serving import lifecycle
from param_store._serving.grpc_server import Server
from param_store._serving.metrics import Metrics
from param_store._shard.engine import Engine
from param_store._shard.handler import Handler


def test_a_wrong_list_of_shards_is_named(cluster):
    for addresses in (cluster.addresses[::-1], cluster.addresses[:2]):
        with pytest.raises(ValueError, match=r"this is shard \d of 3, but it is listed as shard 0"):
            ps.connect(addresses)


def test_an_unreachable_shard_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"shard 0 at {address} is unreachable"):
            ps.connect([address], timeout=0.2)


def test_a_port_in_use_is_named(cluster):
    port = cluster.addresses[0].rpartition(":")[2]
    command = [sys.executable, "-m", "param_store", "serve", f"--port={port}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "already in use" in done.stderr


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("--host=0.0.0.0", "set PARAM_STORE_TOKEN"),
        ("--durable", "need --directory"),
        ("--shard=1", "--shard must be"),
        ("--tls-key=k", "must both be given"),
        ("--opt_args=lr=1", "may set"),
    ],
)
def test_bad_flags_are_refused_before_anything_listens(flag, text, monkeypatch):
    monkeypatch.delenv("PARAM_STORE_TOKEN", raising=False)
    monkeypatch.setattr(lifecycle, "Server", lambda *a, **k: pytest.fail("it went on to listen"))
    with pytest.raises(SystemExit, match=text):
        main(["serve", flag])


def test_token_health_and_metrics(serve, monkeypatch):
    monkeypatch.setenv("PARAM_STORE_TOKEN", "right")
    shard = serve("--metrics-port=0")
    with pytest.raises(PermissionError, match="token is missing or wrong"):
        ps.connect([shard.address], token="wrong")
    with channel_to(shard.address) as channel:
        pull = channel.unary_unary("/proto.Pserver/pull_dense_parameters")
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            pull(b"")
        assert pull(b"", metadata=[("authorization", "Bearer right")]) == b""
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
    with ps.connect([shard.address]) as store:
        store.table("t", 1, max_rows=2).pull([1, 2, 3])
    connection = http.client.HTTPConnection(shard.process.stdout.readline().split()[-1])
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    connection.close()
    assert 'param_store_rows{table="t"} 2.0' in text
    assert 'param_store_evicted_rows_total{reason="full",table="t"} 1.0' in text


def test_health_is_not_serving_while_restoring_and_stopping(tmp_path, monkeypatch):
    seen, channels, restore = [], [], lifecycle.Engine.open

    class Server(lifecycle.Server):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            channels.append(channel_to(self.address))
            stop = self._server.stop
            self._server.stop = lambda grace: (look(), stop(grace))[1]

    def look(*_):
        check = health_pb2_grpc.HealthStub(channels[0]).Check
        for name in ("", "param_store.v1.Shard", "proto.Pserver"):
            reply = check(health_pb2.HealthCheckRequest(service=name), timeout=60)
            seen.append(reply.ServingStatus.Name(reply.status))

    def restoring(*arguments, **options):
        look()
        with pytest.raises(grpc.RpcError, match="saving or restoring"):
            channels[0].unary_unary("/proto.Pserver/pull_dense_parameters")(b"")
        restore(*arguments, **options)

    monkeypatch.delenv("PARAM_STORE_TOKEN", raising=False)
    monkeypatch.setattr(lifecycle.signal, "signal", lambda *_: None)
    monkeypatch.setattr(lifecycle, "Server", Server)
    monkeypatch.setattr(lifecycle.Engine, "open", restoring)
    monkeypatch.setattr(lifecycle, "_keep_house", look)
    main(["serve", "--port=0", f"--directory={tmp_path}"])
    channels[0].close()
    assert seen == ["NOT_SERVING"] * 3 + ["SERVING"] * 3 + ["NOT_SERVING"] * 3


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(serve, tmp_path, mutual):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "leaf.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    shard = serve(f"--tls-cert={pem}", f"--tls-key={pem}", *[f"--tls-ca={ca}"] * mutual)
    good = {"tls_ca": ca} | ({"tls_cert": pem, "tls_key": pem} if mutual else {})
    with ps.connect([shard.address], **good) as store:
        assert store.table("t", 1, initializer=2).pull(1) == 2
    with pytest.raises(ConnectionError):
        ps.connect([shard.address], timeout=0.3, tls_ca=ca if mutual else None)


def test_a_read_only_client_changes_nothing(remote, cluster, empty_checkpoint):
    remote.table("t", 1)
    with ps.connect(cluster.addresses, read_only=True) as reader:
        table = reader.table("t")
        table.pull([1, 2])
        for call in (
            lambda: table.push(1, [1]),
            lambda: table.assign(1, [1]),
            lambda: reader.table("u", 1),
            lambda: reader.load(empty_checkpoint),
        ):
            with pytest.raises(PermissionError, match="read_only"):
                call()
        assert len(table) == 0


@pytest.mark.slow
def test_a_call_past_the_servers_message_limit_is_one_step(serve):
    ids = torch.arange(1100)
    with ps.connect([serve().address]) as store:
        table = store.table("t", 2**16, optim.SGD(1), "zeros")
        table.push(ids, grads := ids.float()[:, None].expand(-1, 2**16))
        assert torch.equal(table.pull(ids).neg_(), grads)
        assert table.step == 1


def test_a_busy_shard_is_waited_for_beyond_the_timeout():
    engine = Engine()
    server = Server(
        Handler(engine, 0.05),
        SimpleNamespace(methods=dict),
        Metrics(engine),
        host="127.0.0.1",
        port=0,
        token=None,
        tls=None,
    )
    server.set_serving(True)
    try:
        with ps.connect([server.address], timeout=1) as trainer, ThreadPoolExecutor(1) as pool:
            table = trainer.table("t", 1)

            def push_while_busy():
                pushing = pool.submit(table.push, 1, [1])
                time.sleep(1.5)
                return pushing, not pushing.done()

            pushing, waited = engine.run(push_while_busy)
            pushing.result()
            assert (waited, table.step) == (True, 1)
    finally:
        server.stop(0)

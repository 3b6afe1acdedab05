import contextlib
from types import SimpleNamespace

import pytest

from param_store._serving.grpc_server import Server
from param_store._serving.metrics import Metrics
from param_store._shard.engine import Engine
from param_store._shard.handler import Handler


@pytest.fixture
def shard_here(tmp_path):
    """Starts a durable shard on this process's threads, where a test can hold its work up."""

    def start(token=None):
        engine = stack.enter_context(contextlib.closing(Engine()))
        engine.open(tmp_path / "shard", durable=True)
        handler = stack.enter_context(contextlib.closing(Handler(engine, 0.05)))
        where = {"host": "127.0.0.1", "port": 0, "token": token, "tls": None}
        server = Server(handler, SimpleNamespace(methods=dict), Metrics(engine), **where)
        stack.callback(lambda: server.stop(0).wait())
        server.set_serving(True)
        return SimpleNamespace(engine=engine, server=server, address=server.address)

    with contextlib.ExitStack() as stack:
        yield start

import contextlib
import platform
import warnings
from types import SimpleNamespace

import pytest
import torch

import param_store
from param_store._kernels import choice as kernels
from param_store._launch.local_cluster import ShardProcess
from param_store._serving.grpc_server import Server
from param_store._serving.metrics import Metrics
from param_store._shard.engine import Engine
from param_store._shard.handler import Handler

# The tensors here are tiny, and torch's idle threads would spin on the cores that shards need.
torch.set_num_threads(1)

BACKENDS = ["reference", "baseline"]
if platform.machine() == "x86_64":
    BACKENDS += ["avx2", "avx512"][: ["baseline", "avx2", "avx512"].index(param_store.backend())]


@pytest.fixture
def use_backend(monkeypatch):
    def use(name):
        monkeypatch.setenv("PARAM_STORE_BACKEND", name)
        kernels._chosen.cache_clear()
        assert param_store.backend() == name

    yield use
    kernels._chosen.cache_clear()


@pytest.fixture(params=BACKENDS)
def backend(request, use_backend):
    use_backend(request.param)
    return request.param


@pytest.fixture
def local():
    with param_store.connect() as store:
        yield store


@pytest.fixture(scope="session")
def cluster():
    with param_store.LocalCluster(3) as running:
        yield running


@pytest.fixture(scope="session")
def empty_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("empty")
    param_store.connect().save(path)
    return path


@pytest.fixture
def remote(cluster, empty_checkpoint):
    """The shared three shards, emptied."""
    with param_store.connect(cluster.addresses) as store:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "load replaces the whole store")
            store.load(empty_checkpoint)
        yield store


@pytest.fixture(params=["local", "remote"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def serve():
    """Starts `param-store serve` with the given flags; the result has `.address`."""
    started = []

    def start(*flags, port=0):
        started.append(shard := ShardProcess([f"--port={port}", *map(str, flags)]))
        shard.address = shard.wait_until_ready()
        shard.port = int(shard.address.rpartition(":")[2])
        return shard

    yield start
    for shard in started:
        shard.process.kill()
        shard.wait()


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


@pytest.fixture
def new_client(cluster, remote):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            param_store.connect(cluster.addresses, **options)
        )


@pytest.fixture
def durable_pair(serve, tmp_path):
    """Two durable shards, and a function that kills some of them and starts them again."""

    def start(index, port=0):
        where = f"--directory={tmp_path / str(index)}"
        return serve(f"--shard={index}", "--num-shards=2", where, "--durable", port=port)

    def restart(*indices):
        for index in indices:
            shards[index].process.kill()
            shards[index].wait()
            shards[index] = start(index, shards[index].port)

    shards = [start(0), start(1)]
    return [shard.address for shard in shards], restart

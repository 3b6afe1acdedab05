"""RayCluster on a real Ray cluster of two nodes, with real kills.

Run with `scripts/loopback-only pytest -m ray`, since Ray queries cloud metadata addresses.
"""

import contextlib
import copy
import os
import pickle
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

import param_store as ps
from param_store._connection.link import Link
from param_store._protocol.grpc_wire import grpc

pytestmark = [
    pytest.mark.ray,
    # Ray leaves files and child processes for the garbage collector.
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]

IDS = torch.arange(300)
# Each node runs in a directory of its own, so this one path is a disk that they do not share.
LOCAL_DISK = Path("/proc/self/cwd")


class Nodes:
    """A head, and a second node that a test may lose."""

    def __init__(self, root):
        from ray.cluster_utils import Cluster

        self.root, self.cluster = root, Cluster()
        self._add("head", _system_config={"health_check_period_ms": 500})
        self.second = self._add("second")

    def _add(self, disk, **options):
        (self.root / disk).mkdir(exist_ok=True)
        with contextlib.chdir(self.root / disk):
            options |= {"num_cpus": 2, "resources": {disk: 8}, "object_store_memory": 80 * 2**20}
            return self.cluster.add_node(include_dashboard=False, **options)

    def kill_second(self, *clusters):
        """With the shards on it, which would otherwise serve on for a moment."""
        pids = [ask(cluster, disks(cluster).index("second"), os.getpid) for cluster in clusters]
        self.cluster.remove_node(self.second, allow_graceful=False)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.second = None

    def restore_second(self):
        """A new node on the same disk."""
        self.second = self.second or self._add("second")


@pytest.fixture(scope="module")
def running():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "Ray may start only under scripts/loopback-only"
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as root:
        patch.setenv("RAY_TMPDIR", root)  # short, since it holds sockets
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes one in $HOME
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        import ray

        nodes = Nodes(Path(root))
        try:
            ray.init(nodes.cluster.address)
            yield nodes
        finally:
            ray.shutdown()
            nodes.cluster.shutdown()


@pytest.fixture
def nodes(running):
    running.restore_second()
    return running


@pytest.fixture
def ray(nodes):
    return sys.modules["ray"]


def ask(cluster, shard, question):
    """The result of `question()` in that shard's process."""
    call = cluster._actors[shard].__ray_call__.remote(lambda _: question())
    return sys.modules["ray"].get(call)


def disks(cluster):
    return [Path(ask(cluster, shard, os.getcwd)).name for shard in range(2)]


def kill(cluster, shard):
    cluster._await_address(shard, 120)
    os.kill(ask(cluster, shard, os.getpid), signal.SIGKILL)


def train(store, steps):
    """Adam's result depends on how often, and in which order, each push was applied."""
    layer = ps.Embedding(store.table("t", 8, ps.optim.Adam(lr=0.1)))
    optimizer = ps.StoreOptimizer(layer)
    for step in steps:
        ids = torch.randint(len(IDS), (64,), generator=torch.Generator().manual_seed(step))
        (layer(ids) - 1).square().sum().backward()
        optimizer.step()


def assert_undisturbed(store, steps):
    with ps.connect() as expected:
        train(expected, range(steps))
        assert store.stats() == expected.stats()
        assert torch.equal(*(s.table("t").pull(IDS, create=False) for s in (store, expected)))


def test_shards_killed_mid_run_change_no_bit(nodes, tmp_path):
    with ps.RayCluster(2, directory=tmp_path, save_every=0.5) as cluster:
        assert sorted(disks(cluster)) == ["head", "second"]
        before, done = cluster.addresses, []

        def steps():
            for shard in (0, 1, 0):
                killer = threading.Timer(0.2, kill, (cluster, shard))
                killer.start()
                while killer.is_alive():
                    done.append(len(done))
                    yield done[-1]

        with cluster.connect() as store:
            train(store, steps())
            assert_undisturbed(store, len(done))
        assert not set(before) & set(cluster.addresses)


def test_housekeeping_outlasts_killed_shards(nodes, tmp_path):
    def manage(store, pause):
        train(store, range(3))
        store.save(tmp_path / "saved")
        table = store.table("t")
        store.table("gone", 1).pull(IDS)
        train(store, range(3, 5))
        store.load(tmp_path / "saved", tables=["t"])
        table.delete(IDS[::2])
        pause(0)
        table.configure(optimizer=ps.optim.Adagrad(), max_idle_steps=50)
        store.drop("gone")
        pause(1)
        table.push(IDS[:9], torch.ones(9, 8))
        looks = table.ids(), table.contains(IDS), table.pull(IDS, create=False)
        return store.stats(), table.optimizer, [look.tolist() for look in looks]

    with ps.RayCluster(2, directory=tmp_path / "shards") as cluster, cluster.connect() as store:
        found = manage(store, lambda shard: kill(cluster, shard))
    assert found == manage(ps.connect(), lambda _: None)
    assert list(found[0]) == ["t"]


def test_a_push_whose_reply_died_with_its_shard_is_applied_once(nodes, tmp_path):
    class LostReplyError(grpc.RpcError):
        def code(self):
            return grpc.StatusCode.UNAVAILABLE

    with ps.RayCluster(1, directory=tmp_path) as cluster, cluster.connect() as store:
        train(store, range(3))
        links = store._client.transport._links
        first = links[0]

        def die_after_a_push(request, *arguments, **options):
            reply = Link.call_on_stream(first, request, *arguments, **options)()

            def receive():
                if b'"push"' in request:
                    kill(cluster, 0)
                    raise LostReplyError
                return reply

            return receive

        first.call_on_stream = die_after_a_push
        train(store, range(3, 6))
        assert links[0].address != first.address
        assert_undisturbed(store, 6)


def test_copies_connect_anywhere_and_close_nothing(ray, tmp_path):
    @ray.remote
    class Pusher:
        def __init__(self, cluster):
            with cluster:
                self.table = cluster.connect().table("t")

        def push(self):
            self.table.push(range(50), -torch.ones(50, 1))

    with ps.RayCluster(directory=tmp_path) as cluster, cluster.connect() as store:
        table = store.table("t", 1, ps.optim.SGD(lr=1), "zeros")
        pusher = Pusher.remote(cluster)
        ray.get(pusher.push.remote())
        kill(cluster, 1)
        ray.get(pusher.push.remote())
        copies = copy.copy(cluster), pickle.loads(pickle.dumps(cluster))
        for other in copies:
            other.close()
        with copies[1].connect(read_only=True) as reader:
            assert (reader.table("t").pull(range(50)) == 2).all()
            with pytest.raises(PermissionError):
                reader.table("t").push([1], [[1.0]])
        with pytest.raises(PermissionError, match="token"):
            ps.connect(cluster.addresses)
        ps.connect(cluster.addresses, token=cluster.token).close()
        cluster.close()
        for call in (cluster.connect, copies[1].connect, lambda: len(table)):
            with pytest.raises(ConnectionError, match="RayCluster was closed"):
                call()


def test_without_a_log_a_kill_is_reported_and_a_close_saves(nodes, tmp_path):
    options = {"directory": tmp_path, "durable": False, "resources": {"second": 1, "CPU": 0.5}}
    with ps.RayCluster(**options) as cluster, cluster.connect() as store:
        assert disks(cluster) == ["second", "second"]
        train(store, range(3))
        store.checkpoint("three")
        train(store, range(3, 5))
        kill(cluster, 0)
        with pytest.raises(ps.DataLossError, match="shard 0 restarted"):
            train(store, range(5, 6))
        store.restore("three")
        train(store, range(3, 6))
    with ps.LocalCluster(directory=tmp_path) as local, ps.connect(local.addresses) as store:
        assert_undisturbed(store, 6)


def test_a_failure_to_start_or_save_is_raised_and_leaves_no_actor(ray, tmp_path):
    cluster = ps.RayCluster(1, directory=tmp_path)
    with pytest.raises(OSError, match=r"shard 0 cannot start: .* in use by another shard"):
        ps.RayCluster(1, directory=tmp_path)
    with cluster.connect() as store:
        train(store, range(1))
    (tmp_path / "shard-0" / "latest").rename(tmp_path / "moved")
    (tmp_path / "shard-0" / "latest").touch()
    with pytest.raises(OSError, match=r"could not save.*latest"):
        cluster.close()
    while ray.util.list_named_actors(all_namespaces=True):
        time.sleep(0.05)


def test_a_shard_outlives_its_node_only_in_a_shared_directory(nodes, tmp_path):
    unshared = LOCAL_DISK / "rows"
    with (
        ps.RayCluster(directory=tmp_path) as shared,
        ps.RayCluster(directory=unshared) as local,
        shared.connect() as survivor,
        local.connect() as loser,
    ):
        train(survivor, range(3))
        train(loser, range(3))
        places = disks(local)
        assert sorted(places) == sorted(disks(shared)) == ["head", "second"]
        lost = places.index("second")
        stale = nodes.root / "head" / "rows" / f"shard-{lost}"
        nodes.kill_second(shared, local)

        train(survivor, range(3, 6))
        assert disks(shared) == ["head", "head"]
        assert_undisturbed(survivor, 6)
        for call in (loser.stats, local.connect):
            with pytest.raises(ps.DataLossError, match=f"shard {lost} .* does not hold its rows"):
                call()
        assert not stale.exists()

        # Nor does the directory of some other run pass for its own.
        (tmp_path / f"shard-{lost}").rename(tmp_path / "away")
        stale.symlink_to(tmp_path / "away")
        os.kill(ask(local, lost, os.getpid), signal.SIGKILL)
        with pytest.raises(ps.DataLossError, match="does not hold its rows"):
            local.connect()
        stale.unlink()
        (tmp_path / "away").rename(tmp_path / f"shard-{lost}")

    with pytest.raises(ps.DataLossError, match=f"no live node has .'shard-{lost}'"):
        ps.RayCluster(directory=unshared)
    nodes.restore_second()
    with ps.RayCluster(directory=unshared) as local, local.connect() as store:
        assert disks(local) == places
        assert_undisturbed(store, 3)


def run_driver(script, nodes, directory):
    environment = os.environ | {"RAY_ADDRESS": nodes.cluster.address}
    (directory / "driver.py").write_text(script, encoding="utf-8")
    return subprocess.run([sys.executable, "driver.py"], cwd=directory, env=environment).returncode


FORGETFUL = """
import ray, param_store as ps
try:
    ps.RayCluster(directory="rows")
except RuntimeError as error:
    assert "call ray.init() first" in str(error) and not ray.is_initialized()
ray.init()
with ps.RayCluster(1, directory="early"):
    ray.shutdown()
assert not ray.is_initialized()
ray.init()
ps.RayCluster(1, directory="rows", durable=False).connect().table("t", 1).assign([7], [[3.0]])
"""


def test_a_driver_that_never_closes_its_cluster_still_saves(nodes, local, tmp_path):
    assert run_driver(FORGETFUL, nodes, tmp_path) == 0
    local.load(tmp_path / "rows" / "shard-0" / "latest")
    assert local.table("t").pull(7) == 3


def test_the_manuals_ray_examples_run(nodes, tmp_path):
    page = (Path(__file__).parents[4] / "docs" / "param-store" / "scaling-out.md").read_text(
        encoding="utf-8"
    )
    blocks = re.findall(r'^```python title="ray"\n(.*?)^```', page, re.DOTALL | re.MULTILINE)
    assert blocks
    assert run_driver("\n".join(blocks), nodes, tmp_path) == 0

"""Forks, signals and several trainers, in real processes."""

import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from helpers import written
from param_store._shard.engine import Engine

FORKING = """
import gc, os, signal, threading, time, grpc, torch, param_store as ps  # grpc first, as a user may

def batch_in_worker(batch):
    try:
        table.push([1], torch.ones(1, 4))
    except RuntimeError as error:
        store.close(); cluster.close(); gc.collect()
        return "forked" in str(error)

with ps.LocalCluster(2) as cluster, ps.connect(cluster.addresses) as store:
    table = store.table("t", dim=4)
    work = lambda: [(table.pull(range(999)), len(table)) for _ in range(200)]
    busy = threading.Thread(target=work)
    busy.start()
    options = {"num_workers": 1, "collate_fn": batch_in_worker, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(range(1), **options)
    for _ in range(12):
        for refused in loader:
            assert refused
            table.push([1], torch.ones(1, 4))
    busy.join()
    assert table.step == 12

# A store in process is copied whole and usable, even from under another thread's call.
local = ps.connect()
own = local.table("t", 1, ps.optim.SGD(1), "zeros")
model = ps.EmbeddingCollection({"t": ps.Embedding(own)})
model.prefetch(batch := {"t": torch.tensor([1])})
engine, inside = local._client.transport._handler._engine, threading.Event()
change = engine.change
engine.change = lambda *arguments: (inside.set(), time.sleep(0.2), change(*arguments))
model(batch); inside.clear()
(pushing := threading.Thread(target=own.push, args=([1], [[1.0]]))).start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(60)
    own.push([1], [[1.0]])
    model.prefetch(batch)
    os._exit(int(model(batch)["t"].item() != -2))
pushing.join()
assert os.waitpid(child, 0)[1] == 0 and own.pull(1) == -1
"""

OWNER = """
import time, param_store as ps
try:
    with ps.LocalCluster(2) as cluster:
        print(*[shard.process.pid for shard in cluster._shards], flush=True)
        time.sleep(200)
except KeyboardInterrupt:
    pass
"""

TRAINER = """
import sys, torch, torch.distributed as dist, param_store as ps
rank = int(sys.argv[1])
dist.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
results = []
for store in ps.connect(sys.argv[3:]), ps.connect(), None:
    group = dist.group.WORLD if store else None
    table = (store or ps.connect()).table("t", dim=4, optimizer=ps.optim.Adam(lr=0.1))
    layer = ps.Embedding(table)
    optimizer = ps.StoreOptimizer(layer, process_group=group)
    for step in range(4):
        ids = torch.randint(20, (2, 9), generator=torch.Generator().manual_seed(step))
        (layer(ids[rank] if group else ids) - 1).square().mean().backward()
        optimizer.clip_grad_norm_([], 0.1)
        optimizer.step()
    assert table.step == 4
    results.append(table.pull(torch.arange(20), create=False))
for result in results[:2]:
    torch.testing.assert_close(result, results[2])
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_forking_loader_workers_is_safe_and_silent():
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GRPC_")}
    # Python 3.12 and later warn of any fork beside a thread.
    command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", FORKING]
    done = subprocess.run(command, capture_output=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_shards_end_quietly_with_their_owner(number):
    script = "import signal; signal.signal(2, signal.default_int_handler)" + OWNER
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as owner:
        pids = [int(pid) for pid in owner.stdout.readline().split()]
        assert len(pids) == 2
        os.killpg(owner.pid, number)
        # The shards share this stderr, so it ends only when they have.
        assert owner.communicate(timeout=60) == (b"", b"")


@pytest.mark.slow
def test_two_trainers_equal_one_with_the_doubled_batch(remote, cluster, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment["OMP_NUM_THREADS"] = "1"
    arguments = [str(tmp_path / "rendezvous"), *cluster.addresses]
    trainers = [
        subprocess.Popen([sys.executable, "-c", TRAINER, rank, *arguments], env=environment)
        for rank in "01"
    ]
    assert [trainer.wait() for trainer in trainers] == [0, 0]


def test_a_signal_handler_that_interrupts_a_call_is_refused(local, tmp_path, monkeypatch):
    table, change, refusals = local.table("t", 1), Engine.change, []

    def handler(*_):
        for call in (lambda: local.save(tmp_path), lambda: table.pull(1), lambda: len(table)):
            with pytest.raises(RuntimeError, match="signal handler") as refusal:
                call()
            refusals.append(refusal)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        change(*arguments)

    monkeypatch.setattr(Engine, "change", interrupted)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        table.push(1, [1])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (len(refusals), table.step) == (3, 1)


def test_a_shard_process_imports_no_torch(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")  # which lists every import on stderr
    written.session(tmp_path)  # a durable shard that meets every operation, and then `export`
    imported = {line.rpartition("|")[2].strip() for line in capfd.readouterr().err.splitlines()}
    assert {"param_store._serving.lifecycle", "param_store._launch.inspect"} <= imported
    assert not [name for name in imported if name.partition(".")[0] == "torch"]


def test_the_installed_script_and_the_one_that_release_0_1_installed_both_run():
    script = Path(sysconfig.get_path("scripts"), "param-store")
    earlier = "from param_store._cli import main; main()"
    for command in ([script], ["-c", earlier], ["-m", "param_store"]):
        assert b"serve" in subprocess.check_output([sys.executable, *command, "--help"])

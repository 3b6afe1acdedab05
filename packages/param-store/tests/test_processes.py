"""Forks, signals and several trainers, in real processes."""

import os
import signal
import subprocess
import sys

import pytest

FORKING = """
import gc, threading, torch, param_store as ps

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
    loader = torch.utils.data.DataLoader(range(1), num_workers=1, collate_fn=batch_in_worker)
    for _ in range(12):
        for refused in loader:
            assert refused
            table.push([1], torch.ones(1, 4))
    busy.join()
    assert table.step == 12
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


def test_forking_loader_workers_is_safe_and_silent():
    environment = {k: v for k, v in os.environ.items() if not k.startswith("GRPC_")}
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, env=environment)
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


def test_two_trainers_equal_one_with_the_doubled_batch(remote, cluster, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    arguments = [str(tmp_path / "rendezvous"), *cluster.addresses]
    trainers = [
        subprocess.Popen([sys.executable, "-c", TRAINER, rank, *arguments], env=environment)
        for rank in "01"
    ]
    assert [trainer.wait() for trainer in trainers] == [0, 0]


def test_a_shard_needs_no_torch():
    check = "import sys, param_store._serve; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0

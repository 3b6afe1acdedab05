import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import param_store as ps

EXAMPLES = Path(__file__).parents[1] / "examples"
RECOMMENDER = runpy.run_path(str(EXAMPLES / "recommender.py"))


def test_the_recommender_learns(local):
    assert RECOMMENDER["train"](local, 300) > 0.85
    assert len(local.table("item")) == 500


@pytest.mark.slow
def test_torchrun_trainers_on_served_shards_equal_one_trainer(local, serve):
    addresses = [serve("--shard", shard, "--num-shards", 2).address for shard in range(2)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *rendezvous, EXAMPLES / "torchrun_trainers.py", *addresses, "--steps=30"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    expected = RECOMMENDER["train"](local, 30)
    assert float(done.stdout.removeprefix("accuracy ")) == pytest.approx(expected, abs=2e-3)
    torch.manual_seed(0)
    with ps.connect(addresses) as store:
        assert store.stats() == local.stats()
        for name, ids in RECOMMENDER["Clicks"]().ids.items():
            rows = store.table(name).pull(ids), local.table(name).pull(ids)
            torch.testing.assert_close(*rows, atol=2e-3, rtol=0)

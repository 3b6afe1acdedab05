"""Ctrl-C while a client waits for its shards, or runs inside gRPC."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import param_store as ps
from helpers import freeze

INTERRUPTED = """
import faulthandler, random, signal, sys, torch, param_store as ps
faulthandler.dump_traceback_later(200, exit=True)
sys.unraisablehook = lambda _: None  # an interrupt may land in a finaliser
signal.signal(signal.SIGALRM, signal.default_int_handler)
store, delays = ps.connect(sys.argv[2:] or None), random.Random(0)
table, ids = store.table("t", 1, ps.optim.SGD(1), "zeros"), torch.arange(50)
for turn in range(150):
    try:
        signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 3e-3))
        for _ in range(20):
            store.save(sys.argv[1]) if turn % 5 == 0 else table.push(ids, torch.ones(50, 1))
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        assert table.pull(ids).unique().tolist() == [-table.step]
assert table.step > 0
store.save(sys.argv[1])
store.close()
"""


@pytest.mark.parametrize("shards", [0, 3])
@pytest.mark.slow
def test_real_signals_which_also_land_inside_grpc(remote, cluster, tmp_path, shards):
    command = [sys.executable, "-c", INTERRUPTED, tmp_path, *cluster.addresses[:shards]]
    subprocess.run(command, check=True)


INTERRUPTED_AT_EACH_POINT = """
import faulthandler, itertools, os, sys, threading, torch, param_store as ps
from param_store._base import interrupts
from param_store._protocol import grpc_wire
faulthandler.dump_traceback_later(200, exit=True)
threading.excepthook = sys.unraisablehook = lambda _: None
WATCHED = os.path.dirname(grpc_wire.grpc.__file__), threading.__file__, interrupts.__file__
name, folder, *addresses = sys.argv[1:]
store = ps.connect(addresses)
table, ids = store.table("t", 1, ps.optim.SGD(1), "zeros"), torch.arange(50)
if name == "push in parts":
    grpc_wire.MAX_UNARY_BYTES = 0

def interrupt(frame, event, _):
    "Where Python runs a signal handler: on entering a function, and after a native call."
    global left
    if event in ("call", "c_return") and frame.f_code.co_filename.startswith(WATCHED):
        if (left := left - 1) < 0:
            raise KeyboardInterrupt

caught = 0
for point in itertools.count():
    left = point
    try:
        sys.setprofile(interrupt)
        store.save(folder) if name == "save" else table.push(ids, torch.ones(50, 1))
    except KeyboardInterrupt:
        caught += 1
    sys.setprofile(None)
    assert table.pull(ids).unique().tolist() == [-table.step]
    if left >= 0:
        break
assert caught > 5
store.close()
"""


@pytest.mark.parametrize("name", ["push", "push in parts", "save"])
@pytest.mark.slow
def test_ctrl_c_at_each_point_inside_grpc_arrives_as_itself(remote, cluster, tmp_path, name):
    command = [sys.executable, "-c", INTERRUPTED_AT_EACH_POINT, name, tmp_path, *cluster.addresses]
    subprocess.run(command, check=True)


INTERRUPTED_BESIDE_A_PREFETCH = """
import faulthandler, random, signal, sys, torch, param_store as ps
faulthandler.dump_traceback_later(100, exit=True)
sys.unraisablehook = lambda _: None
signal.signal(signal.SIGALRM, signal.default_int_handler)
store, delays = ps.connect(sys.argv[1:]), random.Random(0)
table, ids = store.table("t", 1, ps.optim.SGD(1), "zeros"), torch.arange(50)
model = ps.EmbeddingCollection({"t": ps.Embedding(table)}).eval()
for turn in range(150):
    try:
        signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 3e-3))
        for _ in range(20):
            model.prefetch({"t": ids}), table.pull(ids), model({"t": ids})
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        table.push(ids, torch.ones(50, 1))  # which waits for the prefetch
assert table.pull(ids).unique().tolist() == [-table.step] != [0]
"""


@pytest.mark.slow
def test_ctrl_c_in_one_call_does_not_strand_that_of_another_thread(remote, cluster):
    command = [sys.executable, "-c", INTERRUPTED_BESIDE_A_PREFETCH, *cluster.addresses]
    subprocess.run(command, check=True)


def test_no_call_has_to_load_the_native_code_where_ctrl_c_could_break_it():
    program = "import sys, param_store; assert 'param_store._native' in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_ctrl_c_does_not_wait_for_a_frozen_shard_which_gets_its_part_later(serve, monkeypatch):
    def interrupted(*_, **__):
        monkeypatch.undo()
        raise KeyboardInterrupt

    shards = [serve(f"--shard={index}", "--num-shards=2") for index in range(2)]
    with ps.connect([shard.address for shard in shards], timeout=1e6) as store:
        table, grads = store.table("t", 1, ps.optim.SGD(1), "zeros"), np.ones((9, 1), np.float32)
        freeze(shards[1])
        monkeypatch.setattr(store._client.transport, "_persist", interrupted)
        with pytest.raises(KeyboardInterrupt):
            table.push(range(9), grads)
        grads[:] = 5
        shards[1].process.send_signal(signal.SIGCONT)
        assert (table.pull(range(9)).flatten().tolist(), table.step) == ([-1] * 9, 1)

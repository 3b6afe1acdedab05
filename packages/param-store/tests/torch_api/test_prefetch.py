"""An exception at each line of a prefetch, including the standard library's."""

import subprocess
import sys
import threading
import time

import pytest
import torch

import param_store as ps

BATCH = {"t": torch.arange(6)}

# In a process of its own, since a failure is a hang, or a lock that stays held.
INTERRUPTED = """
import builtins, faulthandler, itertools, linecache, sys, torch, param_store as ps
faulthandler.dump_traceback_later(100, exit=True)
error, batch = getattr(builtins, sys.argv[1]), {"t": torch.arange(6)}
TRACED = "collection.py", "client.py", "session.py", "prefetch.py"
TRACED += "threading.py", "queue.py", "futures/thread.py", "futures/_base.py"

def fails_at(line, work):
    lines, entered = itertools.count(), set()
    def trace(frame, event, _):
        where = frame.f_code.co_filename, frame.f_lineno
        if not where[0].endswith(TRACED):
            return None
        if event == "line" and linecache.getline(*where).lstrip().startswith("with "):
            entered.symmetric_difference_update([key := (id(frame), where)])
            if key not in entered:  # the block ends, where Python neither allocates nor signals
                return trace
        if event == "line" and next(lines) == line:
            raise error
        return trace
    sys.settrace(trace)
    try:
        work()
    except error:
        pass
    sys.settrace(None)
    return next(lines) > line

def push():
    table.push(batch["t"], torch.ones(6, 1))

for warm in False, True:
    for line in itertools.count():
        with ps.connect() as store:
            table = store.table("t", 1, ps.optim.SGD(1), "zeros")
            model = ps.EmbeddingCollection({"t": ps.Embedding(table)})
            if warm:
                model.prefetch(batch), model(batch)
            failed = fails_at(line, lambda: (model.prefetch(batch), push(), model(batch)))
            push()
            assert model["t"](batch["t"]).eq(-table.step).all(), line
            # The rows of the first prefetch, if that is still pending.
            assert model(batch)["t"].unique().tolist() in ([0], [-table.step]), line
            model.prefetch(batch), push()
            assert model(batch)["t"].eq(1 - table.step).all(), line
        if not failed:
            break
    assert line > 50
"""


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "MemoryError"])
@pytest.mark.slow
def test_the_store_and_the_layer_stay_usable(error):
    subprocess.run([sys.executable, "-", error], input=INTERRUPTED, text=True, check=True)


def collection_on(store):
    table = store.table("t", 1, ps.optim.SGD(1), "zeros")
    return ps.EmbeddingCollection({"t": ps.Embedding(table)})


def test_a_prefetch_runs_before_anyone_asks_for_it_and_its_error_waits(local, monkeypatch):
    def fail(_):
        began.set()
        raise ConnectionError("gone")

    model, began = collection_on(local), threading.Event()
    monkeypatch.setattr(local._client, "pull", fail)
    model.prefetch(BATCH)
    assert began.wait(60)
    monkeypatch.undo()
    model["t"].table.push([0], [[1.0]])
    with pytest.raises(ConnectionError, match="gone"):
        model(BATCH)
    assert model(BATCH)["t"][0] == -1


@pytest.mark.parametrize("closed", [False, True])
def test_the_thread_ends_with_its_store(closed):
    def pull(_):
        threads.append(threading.get_ident())
        began.set()

    store, threads, began = ps.connect(), [], threading.Event()
    store._client.pull = pull
    collection_on(store).prefetch(BATCH)
    assert began.wait(60)
    if closed:
        store.close()
    else:
        del store
    deadline = time.monotonic() + 60
    while threads[0] in sys._current_frames():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_closed_store_refuses_a_prefetch(local):
    model = collection_on(local)
    model.prefetch(BATCH)
    local.close()
    with pytest.raises(ValueError, match="closed"):
        model.prefetch(BATCH)
    with pytest.raises(ValueError, match="closed"):
        model["t"].table.push([0], [[1.0]])


EXITING = """
import time, param_store as ps
store = ps.connect()
store._client.pull = lambda _: (time.sleep(0.5), print("finished"))
store._client.prefetch([])
"""


@pytest.mark.slow
def test_python_exits_only_after_the_pull():
    assert subprocess.check_output([sys.executable, "-c", EXITING]) == b"finished\n"

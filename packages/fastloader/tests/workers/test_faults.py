"""Errors, deaths and interrupts: each is reported, and leaves nothing behind."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastloader import DataLoader
from helpers import Calls, is_running, segments

pytestmark = pytest.mark.usefixtures("start_method")


def stuck_holding_the_gil():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        ctypes.PyDLL(None).sleep(1000)


def stuck_after_the_first(index):
    return stuck_holding_the_gil() if index else index


def assert_nothing_remains():
    assert not multiprocessing.active_children()
    assert not segments()


@pytest.fixture(autouse=True)
def _without_the_collector():
    """Cleaning up must not wait for a garbage collection."""
    if segments():
        gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGSEGV])
def test_a_dead_worker_is_named_while_another_is_stuck(death, threaded):
    def load(index):
        if index == 0:
            stuck_holding_the_gil()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(death)

    loader = DataLoader(Calls(4, load), num_workers=2)
    with (
        ThreadPoolExecutor(1) as thread,
        pytest.raises(RuntimeError, match=rf"worker 1 .* exited unexpectedly.* {death.name}"),
    ):
        thread.submit(list, loader).result() if threaded else list(loader)
    assert_nothing_remains()


def test_workers_outlive_the_thread_that_started_them():
    with ThreadPoolExecutor(1) as thread:
        iterator = thread.submit(iter, DataLoader(range(50), num_workers=1)).result()
    assert len(list(iterator)) == 50


def test_a_timeout_names_the_indices_and_shows_the_stack(start_method):
    stuck = multiprocessing.Event()

    def load(index):
        stuck.set()
        stuck_holding_the_gil()

    loader = DataLoader(Calls(9, load), 2, sampler=[7, 3], num_workers=1, timeout=0.3)
    iterator = iter(loader)
    assert stuck.wait(30)
    with pytest.raises(RuntimeError, match=r"(?s)timed out after 0.3 .*\[7, 3\].* in load") as said:
        next(iterator)
    assert ("were forked" in str(said.value)) == (start_method == "fork")
    del said
    assert_nothing_remains()
    with pytest.raises(RuntimeError, match="stopped"):
        next(iterator)


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def fail(kind):
    class LocalError(OSError):
        pass

    errors = {"key": KeyError("k"), "local": LocalError(threading.Lock())}
    errors["arguments"] = UnicodeDecodeError("utf8", b"", 0, 1, "bad")
    if kind in errors:
        raise errors[kind]
    return threading.Lock() if kind == "batch" else Unloadable()


@pytest.mark.parametrize(
    ("kind", "error", "text"),
    [
        ("key", KeyError, "^Caught KeyError in DataLoader worker process 1.\nOriginal Traceback"),
        ("local", OSError, "Caught LocalError"),
        ("arguments", RuntimeError, "Caught UnicodeDecodeError"),
        ("batch", TypeError, "cannot pickle"),
        ("unloadable", ValueError, "unpickling"),
    ],
)
def test_an_error_is_raised_at_its_batch_and_loading_goes_on(kind, error, text):
    iterator = iter(
        DataLoader(Calls(4, lambda i: fail(kind) if i == 1 else i), None, num_workers=2)
    )
    assert next(iterator) == 0
    with pytest.raises(error, match=text):
        next(iterator)
    assert list(iterator) == [2, 3]


def test_a_failed_worker_init_fn_shows_at_the_first_batch():
    with pytest.raises(ZeroDivisionError, match="worker process 0"):
        next(iter(DataLoader(range(4), num_workers=1, worker_init_fn=lambda i: 1 / i)))


def test_break_and_errors_leave_nothing_even_with_a_stuck_worker():
    for _ in DataLoader(Calls(9, stuck_after_the_first), num_workers=2):
        break
    else:
        pytest.fail("no batch came")
    assert_nothing_remains()
    with contextlib.suppress(ZeroDivisionError):
        list(DataLoader(Calls(9, lambda i: 1 / stuck_after_the_first(i)), num_workers=2))
        pytest.fail("the sample's error was not raised")
    assert_nothing_remains()


def test_ctrl_c_while_tasks_are_dealt_stops_the_workers():
    def indices():
        yield from range(3)
        raise KeyboardInterrupt

    iterator = iter(DataLoader(range(9), None, sampler=indices(), num_workers=1))
    assert next(iterator) == 0
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    assert_nothing_remains()


def test_persistent_workers_start_again_after_a_death():
    loader = DataLoader(
        Calls(4, lambda _: os.getpid()), None, num_workers=1, persistent_workers=True
    )
    (pid,) = set(loader)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(loader)
    assert len(list(loader)) == 4


def train(pipe, start_method):
    """A parent, in a process group of its own, whose two workers report and get stuck."""
    os.setsid()
    multiprocessing.set_forkserver_preload(["fastloader"])
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def load(_):
        pipe.send(os.getpid())
        stuck_holding_the_gil()

    try:
        list(DataLoader(Calls(2, load), num_workers=2, multiprocessing_context=start_method))
    except KeyboardInterrupt:
        interrupted = True
    os._exit(42 if interrupted and not multiprocessing.active_children() else 1)


@pytest.mark.parametrize("ending", ["ctrl-c", "sigkill"])
@pytest.mark.slow
def test_workers_end_with_their_parent(ending, capfd, start_method):
    near, far = multiprocessing.Pipe()
    parent = multiprocessing.Process(target=train, args=(far, start_method))
    parent.start()
    pids = [parent.pid, near.recv(), near.recv()]
    if ending == "ctrl-c":
        os.killpg(parent.pid, signal.SIGINT)
    else:
        parent.kill()
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, pids))
    parent.join()
    assert parent.exitcode == (42 if ending == "ctrl-c" else -signal.SIGKILL)
    assert "Traceback" not in capfd.readouterr().err


def test_a_spawned_worker_that_dies_before_reading_a_large_dataset(tmp_path, monkeypatch):
    """As with a script that lacks its `__main__` guard. The dataset is more than a pipe holds."""
    script = tmp_path / "script.py"
    script.write_text("import os; os._exit(3)")
    main = types.ModuleType("__main__")
    main.__file__ = str(script)
    monkeypatch.setitem(sys.modules, "__main__", main)
    loader = DataLoader(list(range(100_000)), num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(RuntimeError, match="exited unexpectedly: exit code 3"):
        list(loader)
    assert_nothing_remains()

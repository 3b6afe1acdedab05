"""Real signals, at whatever moment they come."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from spec_core.locks import Lock

pytestmark = pytest.mark.timeout(300, method="thread")  # the other method takes the alarm


@pytest.fixture
def interrupt_in():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


def is_free(lock):
    def probe():
        return lock._lock.acquire(blocking=False) and not lock._lock.release()

    with ThreadPoolExecutor(1) as other:
        return other.submit(probe).result()


def test_an_interrupt_leaves_it_as_it_was(interrupt_in):
    lock = Lock()

    def spin():
        interrupt_in(1e-4)
        while True:
            lock.run(int)

    def interrupted():
        with pytest.raises(KeyboardInterrupt):
            spin()
        return is_free(lock)

    for _ in range(200):
        assert interrupted()
        assert not lock.run(interrupted)


def test_an_interrupted_wait_leaves_it_with_its_holder(interrupt_in):
    lock, taken, done = Lock(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as holder:
        held = holder.submit(lock.run, lambda: (taken.set(), done.wait(60)))
        assert taken.wait(60)
        with pytest.raises(KeyboardInterrupt):
            interrupt_in(0.02), lock.run(pytest.fail, "two threads held it")
        assert not is_free(lock)
        done.set()
        held.result()
    assert lock.run(divmod, 7, 2) == (3, 1)

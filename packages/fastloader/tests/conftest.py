import gc
import multiprocessing

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Tests start many workers, and patch what they run. `start_method` adds Python 3.14's default.
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_forkserver_preload(["fastloader", "pytest"])


@pytest.fixture(params=["fork", "forkserver"])
def start_method(request):
    multiprocessing.set_start_method(request.param, force=True)
    yield request.param
    multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True)
def _one_thread():
    """The tensors are tiny, and OpenMP's threads spin on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def pytest_itemcollected(item):
    # torch's advice on worker counts depends on the machine's cores.
    item.add_marker(pytest.mark.filterwarnings("ignore:This DataLoader will create"))
    # Python 3.12 warns of any fork once torch has started its thread pool.
    item.add_marker(pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"))


@pytest.fixture(autouse=True)
def _no_worker_outlives_its_test():
    yield
    if multiprocessing.active_children():
        gc.collect()  # `pytest.raises` keeps a test's frame in a cycle
    assert not multiprocessing.active_children()

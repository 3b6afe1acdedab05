"""Workers that are not forked."""

import multiprocessing
import os

import pytest
import torch
from torch.utils.data import default_collate

from fastloader import DataLoader, SharedList
from helpers import Calls, Noisy, assert_same, seed_all


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods_give_the_same_batches_with_lambdas(method):
    """A batch also names the file of the `SharedList`, which a worker must share and not copy."""
    names, noisy, counter = SharedList(map(str, range(6))), Noisy(6), torch.zeros(1).share_memory_()
    lock = multiprocessing.get_context(method).Lock()

    def run(context):
        seed_all(0)
        loader = DataLoader(
            Calls(6, lambda i: (names[i], os.fstat(names._file.descriptor.fd).st_ino, *noisy[i])),
            2,
            num_workers=1,
            multiprocessing_context=context,
            collate_fn=lambda samples: default_collate(samples)[::-1],
            worker_init_fn=lambda _: (lock, counter.add_(1)),
        )
        return list(loader)

    assert_same(run(method), run("fork"))
    assert counter == 2


def test_workers_start_by_pythons_default_method(start_method):
    loader = DataLoader(Calls(1, lambda _: os.getppid()), None, num_workers=1)
    assert (list(loader) == [os.getpid()]) == (start_method == "fork")


def test_an_unpicklable_argument_is_named():
    generator = (i for i in ())
    options = {"collate_fn": lambda _: generator, "multiprocessing_context": "spawn"}
    with pytest.raises(Exception, match="collate_fn must be picklable"):
        iter(DataLoader([0], num_workers=1, **options))

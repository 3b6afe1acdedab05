"""native/threads.h looks torch's OpenMP runtime up. test_processes.py has the fork rule."""

import sys

import pytest

from lstm_ops import _kernel
from support import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="threads need torch's libgomp")
@pytest.mark.slow
def test_the_kernel_brings_no_runtime_and_finds_one_that_is_loaded_later():
    output = run_python(
        f"""
        import importlib.util
        spec = importlib.util.spec_from_file_location("_kernel", {_kernel.__file__!r})
        kernel = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(kernel)
        with open("/proc/self/maps") as maps:
            print("libgomp" in maps.read(), kernel.usable_threads(3))
        import torch
        print(kernel.usable_threads(3))
        """
    )
    assert output == ["False", "1", "3"]


@pytest.mark.skipif(sys.platform != "linux", reason="threads need torch's libgomp")
@pytest.mark.slow
def test_a_pass_runs_on_the_threads_that_torch_asks_for():
    output = run_python(
        """
        import os, torch, lstm_ops
        torch.set_num_threads(1)
        lstm, x = lstm_ops.LSTM(8, 200), torch.randn(4, 3, 8)
        lstm(x)
        torch.set_num_threads(3)
        before = len(os.listdir("/proc/self/task"))
        lstm(x)  # too small for torch's own operations to start the pool
        print(len(os.listdir("/proc/self/task")) - before)
        """
    )
    assert output == ["2"]

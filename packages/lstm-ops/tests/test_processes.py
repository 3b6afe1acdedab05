"""Threads, forks, the floating-point mode, and installs without the kernel."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lstm_ops
from conftest import native_backends
from lstm_ops import LSTM
from support import close, run_python, with_gradients


def test_the_best_backend_is_the_default(monkeypatch):
    assert lstm_ops.backend() == native_backends()[-1]
    monkeypatch.setenv("LSTM_OPS_BACKEND", "avx3")
    with pytest.raises(ValueError, match=r"LSTM_OPS_BACKEND must be one of .* got 'avx3'"):
        LSTM(1, 1)(torch.zeros(1, 1))


def test_calls_from_several_threads():
    torch.set_num_threads(2)
    jobs = [(LSTM(9, n), torch.randn(6, 9, 9, requires_grad=True)) for n in (8, 70, 170)] * 4

    def work(job):
        lstm, x = job
        return with_gradients(lstm(x), [x, *lstm.parameters()])

    expected = list(map(work, jobs))
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        close(list(pool.map(work, jobs)), expected, 0)


@pytest.mark.parametrize("units", [64, 192])
def test_denormals_are_flushed_on_every_thread_and_only_inside(native, units):
    torch.set_num_threads(2)
    lstm = LSTM(units, units, bias=False)
    tiny = torch.full((1, 16, units), 1e-39)
    _, (_, c) = lstm(torch.zeros(1, 16, units), (torch.zeros_like(tiny), tiny))
    assert not c.view(torch.int32).bitwise_and(0x7FFFFFFF).any()
    assert (torch.full((1 << 18,), 1e-39) * 2).view(torch.int32).all()  # on both of torch's threads


@pytest.mark.slow
def test_forks_and_the_shared_openmp_runtime():
    """A child's copy of the thread pool would hang, whenever the package was imported."""
    output = run_python(
        """
        import os, signal, sys, torch, warnings
        warnings.filterwarnings("ignore", ".*use of fork")  # forking is the point
        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()  # starts the pool
        state = torch.nn.LSTM(64, 64).state_dict()
        x = torch.randn(2, 600, 64)  # large enough for torch to use its threads on
        halves = x.bfloat16()

        def run():
            import lstm_ops
            torch.set_num_threads(1)  # torch's own operations hang in a child otherwise
            lstm = lstm_ops.LSTM(64, 64)
            lstm.load_state_dict(state)
            fancy = lstm_ops.LSTM(64, 64, bidirectional=True, zoneout=0.1, dtype=torch.bfloat16)
            torch.set_num_threads(2)
            fancy(halves)
            lstm_ops.static_rnn(lstm_ops.LSTMCell(128), list(x))
            y, _ = lstm(x)
            torch.autograd.grad(y, lstm.weight_hh_l0, y)
            threads = lstm_ops._kernel.usable_threads(torch.get_num_threads())
            assert torch.get_num_threads() == 2
            print(round(y[-1, -1].norm().item(), 4), threads, flush=True)

        def run_in_child():
            if not (pid := os.fork()):
                signal.alarm(100)
                run()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0

        run_in_child()
        run()
        run_in_child()
        if sys.platform == "linux":
            print(len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}))
        """
    )
    assert output[0] == output[2] == output[4]
    assert output[1] == output[5] == "1"
    if sys.platform == "linux":
        assert (output[3], output[6]) == ("2", "1")  # two threads, and one runtime


def test_fewer_threads_than_were_asked_for():
    source = """
        import torch, lstm_ops
        torch.set_num_threads(2)
        lstm, x = lstm_ops.LSTM(8, 200), torch.randn(4, 3, 8)
        y = lstm(x)[0]
        torch.set_num_threads(1)
        print(torch.equal(y, lstm(x)[0]))
    """
    assert run_python(source, OMP_THREAD_LIMIT="1") == ["True"]


@pytest.mark.slow
def test_without_the_kernel_the_twin_runs_and_warns_once():
    source = """
        import sys, warnings, torch
        sys.modules["lstm_ops._kernel"] = None
        import lstm_ops
        lstm, plain, x = lstm_ops.LSTM(3, 4), torch.nn.LSTM(3, 4), torch.randn(5, 2, 3)
        plain.load_state_dict(lstm.state_dict())
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            lstm(x)[0].sum().backward()
            same = torch.allclose(lstm(x)[0], plain(x)[0], atol=1e-6)
        print(lstm_ops.backend(), same, len(seen), "no native kernel" in str(seen[0].message))
    """
    assert run_python(source) == ["reference", "True", "1", "True"]


@pytest.mark.slow
def test_ddp_averages_gradients_over_two_processes(tmp_path):
    source = f"""
        import os, torch, lstm_ops, warnings
        import torch.distributed as dist
        warnings.filterwarnings("ignore", ".*use of fork")
        torch.set_num_threads(1)
        lstm, x = lstm_ops.LSTM(3, 4, 2, peephole=True), torch.randn(5, 2, 3)
        expected = torch.autograd.grad(lstm(x)[0].mean(), list(lstm.parameters()))
        child = os.fork()
        rank = int(child == 0)
        store = dist.FileStore({str(tmp_path / "store")!r}, 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(lstm)
        model(x[:, rank : rank + 1])[0].mean().backward()
        torch.testing.assert_close([p.grad for p in lstm.parameters()], list(expected))
        dist.barrier()
        if child:
            print("status", os.waitpid(child, 0)[1], flush=True)
        os._exit(0)
    """
    loopback = "lo" if sys.platform == "linux" else "lo0"
    assert run_python(source, GLOO_SOCKET_IFNAME=loopback)[-2:] == ["status", "0"]

import platform
from pathlib import Path

import pytest
import torch

import lstm_ops


def native_backends():
    """What this CPU should have, found without asking the package, so a missing one fails."""
    names = ["baseline"]
    if platform.machine() == "x86_64":
        cpuinfo = Path("/proc/cpuinfo")
        flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
        names += ["avx2"] if {"avx2", "fma"} <= flags else []
        names += ["avx512"] if {"avx512f", "avx512dq", "avx512vl"} <= flags else []
    return names


def force(name, monkeypatch):
    monkeypatch.setenv("LSTM_OPS_BACKEND", name)
    assert lstm_ops.backend() == name
    return name


@pytest.fixture(params=[*native_backends(), "reference"])
def backend(request, monkeypatch):
    return force(request.param, monkeypatch)


@pytest.fixture(params=native_backends())
def native(request, monkeypatch):
    return force(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.delenv("LSTM_OPS_BACKEND", raising=False)
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The names of the native entry points, in the order that they are called."""
    from lstm_ops import _kernel

    calls = []
    for name in ("forward", "backward"):

        def counted(*args, name=name, function=getattr(_kernel, name)):  # noqa: B008
            calls.append(name)
            return function(*args)

        monkeypatch.setattr(_kernel, name, counted)
    return calls

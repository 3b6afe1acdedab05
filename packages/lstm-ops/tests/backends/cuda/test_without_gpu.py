"""The CUDA path as far as it goes with neither a GPU nor Triton.

Fake tensors have a device but no values, so reading one back, as a wait for the GPU would, fails.
"""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import TorchDispatchMode

import lstm_ops
from lstm_ops import LSTM
from lstm_ops._backends.cuda import cudnn
from support import run_python, tensors


class Calls(TorchDispatchMode):
    """The dtype of x, and whether records are kept, in each call of our forward operator."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.lstm_ops.forward.default:
            self.seen.append((args[0].dtype, args[-1]))
        return func(*args, **kwargs or {})


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(cudnn, "_supports", lambda dtype, device: device.type == "cuda")
    with FakeTensorMode(), Calls() as mode:
        yield mode.seen


KERNELS, CUDNN = True, False  # under a tracer, only our kernels keep records


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("peephole", [False, True])
@pytest.mark.slow
def test_who_takes_a_traced_layer(calls, monkeypatch, peephole, enabled, dtype):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", enabled)
    lstm = LSTM(3, 4, peephole=peephole, device="cuda", dtype=dtype)
    results = tensors(lstm(torch.empty(5, 2, 3, device="cuda", dtype=dtype)))
    assert [(t.shape, t.dtype, t.is_cuda) for t in results] == [
        (shape, dtype, True) for shape in [(5, 2, 4), (1, 2, 4), (1, 2, 4)]
    ]
    if enabled and not peephole:
        assert calls == [(dtype, CUDNN)]
    else:
        assert calls == ([] if dtype is torch.float64 else [(dtype, KERNELS)])


@pytest.mark.parametrize(("strict", "peephole"), [(True, False), (True, True), (False, False)])
@pytest.mark.slow
def test_a_cuda_layer_is_exported_with_dynamic_steps_and_batch(monkeypatch, strict, peephole):
    monkeypatch.setattr(cudnn, "_supports", lambda dtype, device: True)
    with FakeTensorMode():
        lstm = LSTM(3, 4, bidirectional=True, peephole=peephole, device="cuda")
        x = torch.empty(5, 2, 3, device="cuda")
    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    graph = torch.export.export(lstm, (x,), dynamic_shapes=(free,), strict=strict).graph
    nodes = graph.find_nodes(op="call_function", target=torch.ops.lstm_ops.forward.default)
    assert [node.args[-1] for node in nodes] == [KERNELS if peephole else CUDNN] * 2


def test_masks_on_the_device_are_not_read(calls):
    options = {"layer_norm": True, "zoneout": 0.1, "recurrent_dropout": 0.1, "device": "cuda"}
    lstm, x = LSTM(3, 4, **options), torch.empty(5, 2, 3, device="cuda")
    lengths, reset = x.new_empty(2, dtype=torch.int32), x.new_empty(5, 2)
    assert lstm(x, lengths=lengths, reset=reset, return_cells=True)[2].shape == (5, 2, 4)
    assert calls == [(torch.float32, KERNELS)]


def test_a_packed_input_is_not_read():
    """Meta tensors have no values either, and can stand beside real batch sizes."""
    data, rows = torch.empty(5, 3, device="meta"), torch.empty(2, dtype=torch.long, device="meta")
    sizes = torch.tensor([2, 2, 1])
    reset = PackedSequence(data[:, 0].bool(), sizes, rows, rows)
    y, _ = LSTM(3, 4, device="meta")(PackedSequence(data, sizes, rows, rows), reset=reset)
    assert y.data.shape == (5, 4)


def test_the_reference_backend_can_be_forced_on_cuda(calls, monkeypatch):
    monkeypatch.setenv("LSTM_OPS_BACKEND", "reference")
    assert LSTM(3, 4, device="cuda")(torch.empty(5, 2, 3, device="cuda"))[0].is_cuda
    assert calls == []


def test_triton_on_the_cpu_needs_its_interpreter(monkeypatch):
    monkeypatch.setenv("LSTM_OPS_BACKEND", "triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"LSTM_OPS_BACKEND must be one of .* got 'triton'"):
        lstm_ops.backend()


def test_triton_is_not_imported_until_a_kernel_is_needed():
    source = """
        import os, sys, torch
        asked = []

        class Watch:
            def find_spec(self, name, *_):
                if name == "triton":
                    asked.append(name)
                    raise ImportError("not in this test")

        sys.meta_path.insert(0, Watch())
        import lstm_ops
        lstm, x = lstm_ops.LSTM(3, 4, peephole=True), torch.randn(5, 2, 3)
        lstm(x, lengths=[5, 2])[0].sum().backward()
        print(len(asked), "triton" in sys.modules)
        os.environ.update(LSTM_OPS_BACKEND="triton", TRITON_INTERPRET="1")
        try:
            lstm(x)
        except RuntimeWarning as warning:
            print(len(asked), "not in this test" in str(warning))
    """
    assert run_python(source) == ["0", "False", "1", "True"]


def test_the_gpu_benchmark_runs(tmp_path, monkeypatch, capsys):
    script, path = Path(__file__).parents[3] / "benchmarks" / "gpu.py", tmp_path / "results.json"
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--device", "cpu", "--quick", "--json", str(path)])
    monkeypatch.syspath_prepend(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    rows = json.loads(path.read_text())["results"]
    assert [(row["cell"], row["work"]) for row in rows] == [
        *(("LSTM", work) for work in ("forward", "train", "resets", "peepholes")),
        *(("GRU", work) for work in ("train", "resets")),
    ]
    assert all(row["ratio"] == pytest.approx(row["peer_ms"] / row["ours_ms"]) for row in rows)
    printed = capsys.readouterr().out
    assert all(row["work"] in printed for row in rows)

"""What staging asks of CUDA: against a stand-in whose memory is the meta device, and on a GPU."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from fastloader import DataLoader
from fastloader._batches import staging
from fastloader._batches.staging import Stager

pytestmark = [
    pytest.mark.filterwarnings("ignore:Sparse"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested"),
]


class Cuda(threading.local):
    """As in CUDA, each thread has a current device, at first 0, and a capture mode."""

    device = mode = 0

    def __init__(self, calls):
        self.calls = calls

    def note(self, name, *details):
        self.calls.append((name, self.device, self.mode, *details))
        return 0

    def exchange(self, pointer):
        pointer[0], self.mode = self.mode, pointer[0]
        return 0

    @contextlib.contextmanager
    def on(self, device):
        before, self.device = self.device, self.device if device.index is None else device.index
        yield
        self.device = before


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda([])

    class Stream:
        def __init__(self, device):
            pass

        def __enter__(self):
            cuda.note("enter", self, threading.get_ident())

        def __exit__(self, *_):
            pass

        def synchronize(self):
            cuda.note("synchronize")

    runtime = SimpleNamespace(
        cudaHostRegister=lambda *_: cuda.note("pin"),
        cudaHostUnregister=lambda _: cuda.note("unpin"),
    )
    monkeypatch.setattr(staging, "_accelerator", lambda: "cuda")
    monkeypatch.setattr(
        Stager, "_start_copy", lambda _, value: torch.empty_like(value, device="meta")
    )
    monkeypatch.setattr("fastloader._memory.capture._exchange_function", lambda: cuda.exchange)
    monkeypatch.setattr(torch, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", cuda.on)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: None)
    monkeypatch.setattr(
        torch.accelerator, "current_device_index", lambda: cuda.note("start") or cuda.device
    )
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda i: setattr(cuda, "device", i))
    return cuda


def test_calls_are_on_the_ranks_gpu_and_leave_captures_and_each_other_alone(cuda):
    cuda.device = 3
    iterator = iter(DataLoader(torch.ones(12, 2**15), num_workers=1, device="cuda"))
    for _ in range(12):
        while any(iterator._pool.tasks):  # so that there is a next batch for the thread
            iterator._pool.collect(1.0)
        assert next(iterator).is_meta
    cuda.device = 0
    assert list(iterator) == []
    calls = [call for call in cuda.calls if call[0] != "start"]
    assert {call[0] for call in calls} == {"pin", "unpin", "enter", "synchronize"}
    assert {call[1:3] for call in calls} == {(3, 2)}
    entered = {call[3:] for call in calls if call[0] == "enter"}
    assert len(entered) == len(dict(entered)) == 2
    assert cuda.mode == 0


def test_another_device_does_not_start_cuda(cuda):
    assert all(batch.is_meta for batch in DataLoader(range(9), num_workers=1, device="meta"))
    assert cuda.calls == []


def unusual():
    dense = torch.eye(4)
    return {
        "coo": torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True),
        "csr": dense.to_sparse_csr(),
        "bsc": dense.to_sparse_bsc(2),
        "nested": torch.nested.nested_tensor([dense[0], dense[1, :2]]),
        "jagged": torch.nested.nested_tensor([dense[0], dense[1, :2]], layout=torch.jagged),
    }


@pytest.fixture
def recorded(monkeypatch):
    tensors = []

    def record_stream(tensor, stream):
        assert (type(tensor), tensor.layout, tensor.is_nested) == (
            torch.Tensor,
            torch.strided,
            False,
        )
        tensors.append(tensor)

    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    return tensors


@pytest.mark.parametrize("name", ["coo", "csr", "bsc", "nested", "jagged"])
@pytest.mark.slow
def test_a_tensor_that_is_not_dense_is_claimed_by_its_parts(name, recorded):
    tensor = unusual()[name]
    staging._claim([tensor], torch.device("cpu"), None)
    values = tensor._values() if name == "coo" else tensor.values()
    assert values.data_ptr() in [part.data_ptr() for part in recorded]
    assert len(recorded) >= {"coo": 2, "csr": 3, "bsc": 3, "nested": 1, "jagged": 2}[name]


def test_only_what_is_on_the_device_is_claimed_however_it_is_held(recorded):
    class Slotted:
        __slots__ = ("inner", "unset")

    packed = PackedSequence(torch.ones(3, device="meta"), torch.tensor([2, 1]))
    slotted, outer = Slotted(), SimpleNamespace()
    slotted.inner, outer.slotted, outer.cycle = packed, slotted, outer
    staging._claim({"outer": outer}, torch.device("meta"), None)
    assert [id(tensor) for tensor in recorded] == [id(packed.data)]


@pytest.mark.cuda
def test_packed_and_sparse_batches_reach_the_gpu():
    batch = {"packed": pack_sequence([torch.ones(2), torch.ones(1)]), **unusual()}
    (got,) = DataLoader([0], collate_fn=lambda _: batch, device="cuda")
    assert got.pop("packed").data.is_cuda
    assert all(value.is_cuda for value in got.values())


@pytest.mark.cuda
def test_a_graph_is_captured_while_batches_are_staged():
    x, stager = torch.ones(4, device="cuda"), Stager(True, torch.device("cuda"))
    graph, batch = torch.cuda.CUDAGraph(), torch.ones(2**24)
    with torch.cuda.graph(graph):
        x += 1
        stager.prefetch(batch)
        stager._early[1].result()
    graph.replay()
    assert (x.sum().item(), stager.ready(batch).sum().item()) == (8, 2**24)
    stager.close()

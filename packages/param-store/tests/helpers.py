"""What several test files share."""

import contextlib
import gc
import os
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

import param_store as ps
from param_store import optim
from param_store._protocol.grpc_wire import grpc

FIXTURES = Path(__file__).parent / "fixtures"
V1 = FIXTURES / "v1"
written = SimpleNamespace(**runpy.run_path(str(V1 / "write.py")))

OPTIMIZERS = [
    optim.SGD(0.1),
    optim.SGD(0.1, 0.9, nesterov=True, weight_decay=0.1),
    optim.Adagrad(0.1, initial_accumulator_value=0.3),
    optim.RowWiseAdagrad(0.1),
    optim.Adam(0.1),
    optim.AdamW(0.1),
    optim.FTRL(0.1, l1=0.5, l2=0.1, beta=1),
]
IDS = torch.tensor([[1, 2, 2, 0], [0, 0, 0, 0], [9, 1, 4, 4]])
FLAT, OFFSETS = IDS.view(-1), torch.tensor([0, 3, 3, 7])
MODES = ("sum", "mean", "max")
# A layer's options and a call's arguments. With a mode the layer is a bag.
LOOKUPS = [
    ({}, (IDS,)),
    ({}, (torch.tensor(3),)),
    ({}, (IDS.int().T,)),
    ({}, (IDS[:0],)),
    ({"padding_idx": 0}, (IDS,)),
    ({"padding_idx": 0}, (IDS[1],)),
    *[({"mode": m}, args) for m in MODES for args in ((IDS,), (FLAT, OFFSETS))],
    *[({"mode": m, "padding_idx": 0}, args) for m in MODES for args in ((IDS,), (FLAT, OFFSETS))],
    ({"mode": "mean", "include_last_offset": True}, (FLAT, torch.tensor([0, 5, 12]))),
    ({"mode": "sum"}, (FLAT, OFFSETS, torch.linspace(-1, 1, 12))),
    ({"mode": "sum", "padding_idx": 2}, (FLAT, OFFSETS, torch.linspace(-1, 1, 12))),
]


def ours_and_stock(store, lr=0.5, dtype=None, **options):
    """Our layer, and torch's with the same first ten rows."""
    table = store.table("t", 5, optim.SGD(lr), "normal", dtype=dtype)
    name = "EmbeddingBag" if "mode" in options else "Embedding"
    if name == "Embedding" and "padding_idx" in options:  # torch's returns that row
        table.assign(options["padding_idx"], torch.zeros(5))
    stock = getattr(nn, name)(10, 5, **options)
    stock.weight.data = table.pull(torch.arange(10), create=False)
    return getattr(ps, name)(table, **options), stock


def train(table, steps=range(6), span=40):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        ids = torch.randint(-span, span, (span,), generator=generator)
        table.push(ids, torch.randn(span, table.dim, generator=generator) + table.pull(ids))
    return table.pull(torch.arange(-span, span), create=False)


def channel_to(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def freeze(shard):
    """Waits too, since a shard can answer a request before the signal reaches its threads."""
    shard.process.send_signal(signal.SIGSTOP)
    os.waitpid(shard.process.pid, os.WUNTRACED)


def known(prefix=""):
    """The values that release 0.1.0 reached, by the rest of their names."""
    with np.load(V1 / "known.npz") as values:
        return {k.removeprefix(prefix): values[k] for k in values if k.startswith(prefix)}


@contextlib.contextmanager
def traced(trace):
    """Pauses the garbage collector too, or the finalizers of earlier stores would be traced."""
    before = sys.gettrace()
    gc.disable()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)
        gc.enable()

"""Time and peak memory of one training step as T grows, beside `nn.LSTM`'s. Linux only.

    python packages/lstm-ops/benchmarks/scaling.py

Memory is the rise of the peak resident size over three steps, in a fresh process for each figure.
"""

import multiprocessing
import re
import statistics
import time
from pathlib import Path

import torch

import lstm_ops

SHAPES = [  # T, B, H
    *((steps, 8, 256) for steps in (100, 1000, 10000)),
    *((40, batch, units) for batch in (1, 128) for units in (128, 1350)),
]


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024


def measure(ours: bool, steps: int, batch: int, units: int) -> tuple[float, float]:
    torch.set_num_threads(2)
    make = lstm_ops.LSTM if ours else torch.nn.LSTM
    make(8, 8)(torch.zeros(2, 2, 8))[0].sum().backward()  # loads the code
    lstm, x = make(units, units), torch.randn(steps, batch, units, requires_grad=True)
    before, times = megabytes("VmRSS"), []
    for _ in range(3):
        start = time.perf_counter()
        torch.autograd.grad(lstm(x)[0].sum(), [x, *lstm.parameters()])
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3, megabytes("VmHWM") - before


def main() -> None:
    print(
        "| T | B | H | ours, ms | `nn.LSTM`, ms | ours, MB | `nn.LSTM`, MB |\n" + "|---" * 7 + "|"
    )
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for shape in SHAPES:
            ours, theirs = (pool.apply(measure, (side, *shape)) for side in (True, False))
            cells = [f"{value:.1f}" for pair in zip(ours, theirs, strict=True) for value in pair]
            print("| " + " | ".join([*map(str, shape), *cells]) + " |", flush=True)


if __name__ == "__main__":
    main()

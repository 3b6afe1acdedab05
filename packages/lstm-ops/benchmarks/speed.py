"""lstm-ops against its peers. Prints the Markdown tables of docs/benchmarks.md.

    python packages/lstm-ops/benchmarks/speed.py [ROW ...] [--batch B ...] [--units H ...]

It needs onnx and onnxruntime, and a C++ compiler for the FMA peak.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import workloads
from workloads import STEPS, THREADS, Call, Contest

import lstm_ops

BATCHES = (1, 8, 13, 32, 67, 128)
UNITS = (128, 250, 512, 650, 1024, 1350)
STACKS = {"small": 128, "medium": 512, "large": 1024}  # TensorFlow's: 4 layers, B=64, T=50
ROUNDS = 3  # at least, and more until a shape has had RACE_S
RACE_S = 1.5
BURST_S = 0.02
SETTLE_S = 0.06  # idle pool threads spin for a while, on the cores that the next contender needs
SETTLED_BURST_S = 0.1  # the first calls after a pause are slow for everyone


@dataclass(frozen=True)
class Row:
    title: str
    peer: str
    products: int  # matrix products per step and weight, for GFLOP/s; 0 where that is no guide
    batches: tuple[int, ...] = BATCHES
    units: tuple[int, ...] = UNITS


ROWS = {
    "forward": Row("forward, `no_grad`", "`nn.LSTM`", 1),
    "frozen": Row("forward, `freeze`", "ONNX Runtime", 1),
    "train": Row("forward and backward", "`nn.LSTM`", 3),
    "lengths": Row(
        "the same, lengths from T/4 to T", "packed `nn.LSTM`", 0, BATCHES[1:], UNITS[:3]
    ),
    "resets": Row("the same, with resets", "a loop over `nn.LSTMCell`", 0, BATCHES[:4], UNITS[:3]),
    "step": Row("one step per call, `no_grad`", "`nn.LSTMCell`", 0, BATCHES[:1], UNITS[:3]),
}


def race(contest: Contest, rounds: int, settle: bool = False) -> tuple[float, float]:
    """Median seconds for ours and for the peer's best setting, taking turns in short bursts."""
    calls: list[Call] = [contest[0], *contest[1]]
    times: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call()
    end = time.perf_counter() + RACE_S
    while rounds > 0 or time.perf_counter() < end:
        rounds -= 1
        for call, seen in zip(calls, times, strict=True):
            time.sleep(SETTLE_S if settle else 0)
            deadline = time.perf_counter() + (SETTLED_BURST_S if settle else BURST_S)
            while (start := time.perf_counter()) < deadline:
                call()
                seen.append(time.perf_counter() - start)
    ours, *peers = map(statistics.median, times)
    return ours, min(peers)


def fma_peak() -> str:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("fma_peak.cpp"), f"{folder}/peak"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        env = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
        return subprocess.check_output([program], env=env, text=True).strip()


def gflops(products: int, rows: int, units: int, seconds: float) -> float:
    return products * 16 * rows * units**2 / seconds / 1e9


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *cells: object) -> None:
    print(f"\n{title}\n")
    print_row(*cells)
    print("|" + "---|" * len(cells))


def run_grid(name: str, args: argparse.Namespace) -> list[float]:
    row, ratios = ROWS[name], []
    all_units = args.units or row.units
    print_header(f"{row.title}, against {row.peer}", "B", *(f"H={units}" for units in all_units))
    for batch in args.batch or row.batches:
        cells = []
        for units in all_units:
            contest = getattr(workloads, name)(batch, units, args.steps)
            ours, peer = race(contest, args.rounds, settle=name == "frozen")
            ratios.append(peer / ours)
            rate = gflops(row.products, args.steps * batch, units, ours)
            cells.append(
                f"{peer / ours:.2f}x ({f'{rate:.0f}' if rate else f'{ours * 1e3:.2f} ms'})"
            )
        print_row(batch, *cells)
    return ratios


def run_stacks(rounds: int) -> None:
    print_header("4 layers, B=64, T=50", "", "H", "`nn.LSTM`", "ours", "ratio", "GFLOP/s")
    for name, units in STACKS.items():
        ours, peer = race(workloads.train(64, units, 50, 4), rounds)
        times = f"{peer * 1e3:.0f} ms", f"{ours * 1e3:.0f} ms", f"{peer / ours:.2f}x"
        print_row(name, units, *times, f"{gflops(3, 4 * 50 * 64, units, ours):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*ROWS, "stacks", "peak"]
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(names)}")
    parser.add_argument("--batch", type=int, nargs="+")
    parser.add_argument("--units", type=int, nargs="+")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    chosen = args.rows or names
    if unknown := set(chosen) - set(names):
        parser.error(f"ROW must be one of {', '.join(names)}, got {', '.join(unknown)}")

    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {lstm_ops.backend()}, {THREADS} threads, T={args.steps}")
    if "peak" in chosen:
        print(f"FMA peak: {fma_peak()} GFLOP/s")
    results = {name: run_grid(name, args) for name in ROWS if name in chosen}
    if "stacks" in chosen:
        run_stacks(args.rounds)
    print_header("Summary", "Work", "Peer", "Geometric mean", "Worst shape")
    for name, ratios in results.items():
        mean, row = statistics.geometric_mean(ratios), ROWS[name]
        print_row(row.title, row.peer, f"{mean:.2f}x", f"{min(ratios):.2f}x")


if __name__ == "__main__":
    main()

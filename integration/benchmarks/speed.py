"""`next-token train` against `next-token train --stock`, as pairs of commands.

    python integration/benchmarks/speed.py [FILE...] [--steps N] [--pairs N] [--json PATH]

Ours has its default flags. `--stock` runs both with no workers and with the better of one and two,
which trainers that take turns in one process find first. The setting with the higher median counts.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import harness

import param_store
from next_token._base.settings import Settings
from next_token._data.corpus import BATCH, WINDOW, Corpus
from next_token._data.text import read_text
from next_token._training.trainer import Trainer

FORMS = ("ours", "stock")
WORKERS = (0, 1, 2)
TURN, ROUNDS = 25, 8  # far more steps than a loader fetches ahead while the others have their turns


def heats(corpus: Corpus, device: str) -> dict[tuple[str, int], float]:
    """Tokens per second of each form with each number of workers."""
    with ExitStack() as stack:
        turns = {}
        for form in FORMS:
            for workers in WORKERS:
                settings = Settings(stock=form == "stock")
                trainer = Trainer(corpus, settings, param_store.connect(), device)
                steps = stack.enter_context(closing(trainer.steps(workers)))
                turns[form, workers] = harness.repeated(partial(advance, steps))
        medians = harness.race(turns, rounds=ROUNDS, warm_up=False)
    return {name: TURN * BATCH * WINDOW / seconds for name, seconds in medians.items()}


def advance(steps: Iterator[int]) -> None:
    for _ in range(TURN):
        next(steps)


def command(*words: object) -> dict:
    arguments = [sys.executable, "-m", "next_token", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(arguments).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--steps", type=int, default=Settings.steps)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the median pair here")
    flags = parser.parse_args()
    if flags.pairs < 1:
        parser.error(f"--pairs must be at least 1, got {flags.pairs}")
    if flags.json and not flags.json.parent.is_dir():
        parser.error(f"--json must be in a directory that exists, got {flags.json}")

    speeds = heats(Corpus(read_text(flags.files)), flags.device)
    harness.header("In turns, in one process", *(f"`--workers {n}`" for n in WORKERS))
    for form in FORMS:
        harness.row(form, *(f"{speeds[form, n]:,.0f}" for n in WORKERS))
    settings = 0, max(WORKERS[1:], key=lambda n: speeds["stock", n])
    peers = [f"train --stock --workers {n}" for n in settings]

    shared = *flags.files, f"--steps={flags.steps}", f"--device={flags.device}"
    runs: dict[str, list[dict]] = {line: [] for line in (peers[0], "train", peers[1])}
    for number in range(flags.pairs):
        for line in list(runs)[:: -1 if number % 2 else 1]:
            runs[line].append(command(*line.split(), *shared))
    rates = {line: [run["tokens_per_s"] for run in runs[line]] for line in ("train", *peers)}
    best = max(peers, key=lambda line: statistics.median(rates[line]))

    harness.header("As commands", *(f"`{line}`" for line in rates), f"Over `{best}`")
    pairs = {}
    for number in range(flags.pairs):
        ratio = rates["train"][number] / rates[best][number]
        pairs[ratio] = {"ours": runs["train"][number], "stock": runs[best][number]}
        harness.row(number + 1, *(f"{own[number]:,.0f}" for own in rates.values()), f"{ratio:.2f}x")

    middle = pairs[statistics.median_low(pairs)]
    ours, stock = (middle[form]["validation_loss"] for form in FORMS)
    print(f"\nThe median ratio is {statistics.median(pairs):.2f}x.", end=" ")
    print(
        f"The validation losses, {ours:.4f} and {stock:.4f}, differ by {abs(ours / stock - 1):.2%}."
    )
    if flags.json:
        flags.json.write_text(json.dumps(middle) + "\n")


if __name__ == "__main__":
    main()

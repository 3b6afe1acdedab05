"""`next-token train` against `next-token train --stock`, as pairs of commands.

    python integration/benchmarks/speed.py [FILE...] [--steps N] [--pairs N] [--json PATH]

Ours has its default flags. `--stock` gets its best number of workers, which is found first by
trainers that take turns in one process, since single commands vary more than those settings do.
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


def command(*flags: object) -> dict:
    arguments = [sys.executable, "-m", "next_token", "train", "--json", *map(str, flags)]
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
    best = max(WORKERS, key=lambda n: speeds["stock", n])

    shared = *flags.files, f"--steps={flags.steps}", f"--device={flags.device}"
    own = {"ours": (), "stock": ("--stock", f"--workers={best}")}
    harness.header("Pair of commands", "`train`", f"`train --stock --workers {best}`", "Ratio")
    pairs = {}
    for number in range(1, flags.pairs + 1):
        pair = {form: command(*shared, *own[form]) for form in FORMS[:: 1 if number % 2 else -1]}
        ours, stock = (pair[form]["tokens_per_s"] for form in FORMS)
        pairs[ours / stock] = pair
        harness.row(number, f"{ours:,.0f}", f"{stock:,.0f}", f"{ours / stock:.2f}x")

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

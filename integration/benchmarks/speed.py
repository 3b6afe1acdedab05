"""`next-token train` against `next-token train --stock`, in tokens per second.

    python integration/benchmarks/speed.py [FILE...] [--repeats N] [--steps N] [--json PATH]

Each form runs with 0, 1 and 2 loader workers. The six take turns, each run in a new process, and
each form counts at its best median. Then each form makes one long run, for the loss curves.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

FORMS = {"ours": [], "stock": ["--stock"]}
WORKERS = (0, 1, 2)


def train(flags, form, workers, steps):
    command = [sys.executable, "-m", "next_token", "train", *flags.files, *FORMS[form], "--json"]
    command += [f"--workers={workers}", f"--steps={steps}", f"--device={flags.device}"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(done.stderr.strip())
    return json.loads(done.stdout.splitlines()[-1])


def race(flags):
    """For each form and worker count, the tokens per second of every run."""
    speeds = {form: {workers: [] for workers in WORKERS} for form in FORMS}
    for _ in range(flags.repeats):
        for workers in WORKERS:
            for form in FORMS:
                report = train(flags, form, workers, flags.steps)
                speeds[form][workers].append(report["tokens_per_s"])
    return speeds


def summarise(flags, form, runs):
    medians = {workers: statistics.median(speeds) for workers, speeds in runs.items()}
    best = max(medians, key=medians.get)
    report = train(flags, form, best, flags.curve_steps)
    return {
        "runs": runs,
        "medians": medians,
        "workers": best,
        "tokens_per_s": medians[best],
        "long_run_tokens_per_s": report["tokens_per_s"],
        "final_training_loss": statistics.mean(report["losses"][-50:]),
        **{key: report[key] for key in ("validation_loss", "lstm_backend", "losses")},
    }


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", metavar="FILE")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--steps", type=positive, default=200, help="of each timed run")
    parser.add_argument("--curve-steps", type=positive, default=1500, help="of the two long runs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write figures and curves here")
    flags = parser.parse_args()
    if flags.json and not flags.json.parent.is_dir():
        parser.error(f"--json must be in a directory that exists, got {flags.json}")

    results = {form: summarise(flags, form, runs) for form, runs in race(flags).items()}
    ours, stock = results["ours"], results["stock"]
    ratio = ours["tokens_per_s"] / stock["tokens_per_s"]
    gap = abs(ours["validation_loss"] / stock["validation_loss"] - 1)

    print(f"Median tokens per second of {flags.repeats} runs of {flags.steps} steps,", end=" ")
    print(f"and losses in nats per byte after {flags.curve_steps}.\n")
    columns = ["Form", *(f"`--workers {n}`" for n in WORKERS), "Training loss", "Validation loss"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for form, result in results.items():
        speeds = (f"{speed:,.0f}" for speed in result["medians"].values())
        losses = (f"{result[key]:.4f}" for key in ("final_training_loss", "validation_loss"))
        print("|", " | ".join((form, *speeds, *losses)), "|")
    print(f"\nOurs is {ratio:.2f}x stock, each at its best. Validation losses differ by {gap:.3%}.")
    if flags.json:
        conditions = {key: value for key, value in vars(flags).items() if key != "json"}
        flags.json.write_text(json.dumps(conditions | {"ratio": ratio} | results) + "\n")


if __name__ == "__main__":
    main()

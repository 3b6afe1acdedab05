"""Runs the benchmarks and rewrites their tables and plots in docs/benchmarks.md.

    uv run nox -s bench                  everything; leave the machine idle meanwhile
    uv run nox -s bench -- fastloader    only these sections

A section is what stands between `<!-- NAME -->` and `<!-- end -->` on the page.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import bench_plots
import harness

ROOT = Path(__file__).resolve().parents[1]
PAGE, PLOTS = ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "plots"
PARAM_STORE = "packages/param-store/benchmarks/speed.py"


def apart(requirements: list[str], *packages: str) -> list[str]:
    """Python in an environment of its own, for peers that need another torch or many libraries."""
    ours = [f"--with-editable=packages/{name}" for name in ("spec-core", *packages)]
    return ["uv", "run", "--isolated", "--no-project", *requirements, *ours, "python"]


FBGEMM = ["--with=torch==2.11.*", "--with=fbgemm-gpu-cpu==1.6.*"]  # it loads beside no other torch
ECOSYSTEM, TRAINERS = (
    [f"--with-requirements=integration/{name}/requirements.txt"]
    for name in ("ecosystem", "trainers")
)

COMMANDS = {
    "next-token": [sys.executable, "integration/benchmarks/speed.py"],
    "library-models": [
        *apart(ECOSYSTEM, "parallel-nets", "lstm-ops"),
        "integration/benchmarks/library_models.py",
    ],
    "library-trainers": [
        *apart(TRAINERS, "param-store", "fastloader"),
        "integration/benchmarks/library_trainers.py",
    ],
    "parallel-nets": [sys.executable, "packages/parallel-nets/benchmarks/speed.py"],
    "parallel-nets-jax": [sys.executable, "packages/parallel-nets/benchmarks/against_jax.py"],
    "parallel-nets-zoo": [sys.executable, "packages/parallel-nets/benchmarks/zoo.py"],
    "lstm-ops": [sys.executable, "packages/lstm-ops/benchmarks/speed.py"],
    "lstm-ops-scaling": [sys.executable, "packages/lstm-ops/benchmarks/scaling.py"],
    "param-store": [
        *("scripts/loopback-only", sys.executable, PARAM_STORE),
        *("sparse", "ray", "durable", "large"),
    ],
    "param-store-shard": [sys.executable, PARAM_STORE, "shard", "--rows=4000000"],
    "param-store-wire": [sys.executable, "packages/param-store/benchmarks/wire.py"],
    "param-store-saves": [sys.executable, "packages/param-store/benchmarks/saves.py"],
    "param-store-fbgemm": [*apart(FBGEMM, "param-store"), PARAM_STORE, "fbgemm"],
    "fastloader": [sys.executable, "packages/fastloader/benchmarks/speed.py"],
    "fastloader-in-memory": [sys.executable, "packages/fastloader/benchmarks/in_memory.py"],
}


def run(command: list[str]) -> str:
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8") as process:
        lines = [print(line, end="", flush=True) or line for line in process.stdout]
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed with status {process.returncode}")
    return "".join(lines).strip()


def measure(name: str) -> str:
    plot = PLOTS / f"{name}.png"
    if name == "next-token":
        with tempfile.TemporaryDirectory() as folder:
            results = Path(folder, "results.json")
            text = run([*COMMANDS[name], "--json", str(results)])
            bench_plots.losses(json.loads(results.read_text()), plot)
    else:
        text = run(COMMANDS[name])
        if name in bench_plots.OF_TABLES:
            bench_plots.OF_TABLES[name](bench_plots.tables_in(text), plot)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    names = harness.parse(parser, COMMANDS).names
    PLOTS.mkdir(exist_ok=True)
    for name in names:
        text = measure(name)
        before, rest = PAGE.read_text(encoding="utf-8").split(f"<!-- {name} -->")
        after = re.split("(?=<!-- end -->)", rest, maxsplit=1)[1]
        PAGE.write_text(f"{before}<!-- {name} -->\n{text}\n\n{after}", encoding="utf-8")


if __name__ == "__main__":
    main()

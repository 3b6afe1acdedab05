import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest


def run(name, *argv):
    script = Path(__file__).parents[1] / "examples" / f"{name}.py"
    return runpy.run_path(str(script))["main"](list(argv))


def test_the_sweep_finds_a_rate_that_fits():
    assert run("learning_rate_sweep", "--steps", "200") < 0.1  # predicting zero gives 0.58


def test_the_critics_teach_the_actor():
    before, after = run("redq_critics", "--steps", "200")
    assert after < before / 3


def test_the_deep_ensemble_fits_and_plots(tmp_path):
    picture = tmp_path / "uncertainty.png"
    rmse, nll = run("deep_ensemble", "--splits", "2", "--plot", str(picture))
    assert rmse < 0.45  # the noise alone gives 0.26, and predicting zero 0.77
    assert nll < 0.6
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error")  # so that nothing loops
@pytest.mark.slow
def test_every_seed_of_ppo_learns_and_is_plotted(tmp_path):
    picture = tmp_path / "curves.png"
    curves = run("ppo_seeds", "--rounds", "15", "--plot", str(picture))
    assert curves.shape == (15, 16)
    assert curves[0].max() < 50  # a random policy lasts 22 steps
    assert curves[-1].min() > 70
    assert len(curves[-1].unique()) > 8
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_gpu_benchmark_runs(tmp_path):
    script, results = Path(__file__).parents[1] / "benchmarks" / "gpu.py", tmp_path / "gpu.json"
    options = ["--device", "cpu", "--quick", "--json", results]
    subprocess.run([sys.executable, script, *options], check=True)
    rows = json.loads(results.read_text())["rows"]
    assert [row["work"] for row in rows] == ["forward, B=2", "step, B=2"]

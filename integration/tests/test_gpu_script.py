"""scripts/gpu.py, as far as it runs without a GPU."""

import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "gpu.py"


@pytest.fixture
def script():
    return runpy.run_path(str(SCRIPT))


@pytest.fixture
def steps(script, tmp_path):
    (tmp_path / "site").mkdir()
    return script["Steps"](tmp_path / "site", 9)


def test_it_runs_every_file_that_has_cuda_tests():
    listed = [ROOT / path for path in runpy.run_path(str(SCRIPT))["TESTS"]]
    files = [*ROOT.glob("packages/*/tests/**/*.py"), *ROOT.glob("integration/tests/**/*.py")]
    marked = [path for path in files if "mark." + "cuda" in path.read_text(encoding="utf-8")]
    assert len(marked) >= len(listed)
    assert [path for path in marked if not any(map(path.is_relative_to, listed))] == []


def test_what_a_rehearsal_runs_exists(script):
    assert [path for path in script["REHEARSED"] if not (ROOT / path).exists()] == []


def test_a_step_that_fails_or_overruns_is_reported():
    run = runpy.run_path(str(SCRIPT))["run"]
    assert run("sleep", ["-c", "import time; time.sleep(60)"], 0.1)["status"] == "cut off"
    failed = run("exit", ["-c", "raise SystemExit('the cause')"], 60)
    assert (failed["status"], failed["output"]) == ("failed", "the cause\n")


@pytest.mark.slow
def test_without_a_gpu_it_says_so(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, env=env, capture_output=True)
    assert done.returncode == 1
    assert b"finds no CUDA device" in done.stderr


def test_a_cut_off_keeps_the_tracebacks_and_shows_where_it_hung(script, steps, tmp_path):
    tests, hanging = tmp_path / "test_hangs.py", tmp_path / "hanging"
    tests.write_text(
        "import pathlib, signal, time\n"
        "def test_first(): raise ValueError('the cause')\n"
        "def test_second():\n"
        "    signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        f"    pathlib.Path({str(hanging)!r}).touch()\n"
        "    time.sleep(600)\n"
    )

    def stop_once_it_hangs():
        while not hanging.exists() and not script["stopping"].is_set():
            time.sleep(0.05)
        script["stopping"].set()

    threading.Thread(target=stop_once_it_hangs).start()
    try:
        outcome = steps.test(str(tests))
    finally:
        script["stopping"].set()
    assert outcome["status"] == "cut off"
    (failure,) = outcome["failures"]
    assert failure["test"].endswith("::test_first")
    assert "ValueError: the cause" in failure["traceback"]
    assert "in test_second" in outcome["output"]


def test_wheels_supply_what_is_missing(steps, tmp_path):
    needed = {"some-thing": "some_thing", "pytest": "pytest"}
    lacking = steps.imports(needed)
    assert lacking["status"] == "failed"
    assert lacking["output"].startswith("some-thing cannot be imported: ModuleNotFoundError")
    wheel = tmp_path / "some_thing-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("some_thing/__init__.py", "")
    steps.unpack([wheel])
    assert steps.imports(needed)["status"] == "passed"


@pytest.mark.slow
def test_packages_that_are_not_installed_are_copied_and_run_without_native_code(
    steps, monkeypatch, tmp_path
):
    assert steps.copy_missing_packages() == {}
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: None)
        native = steps.copy_missing_packages()
    assert {"lstm_ops", "param_store"} <= set(native)
    assert (steps.site / "next_token" / "__init__.py").exists()

    tests = tmp_path / "test_plain.py"
    tests.write_text(
        "import sys\n"
        "sys.modules['lstm_ops._kernel'] = sys.modules['param_store._native'] = None\n"
        "import lstm_ops, param_store\n"
        "def test_lstm(): assert lstm_ops.backend() == 'reference'\n"
        "def test_store(): assert param_store.backend() == 'reference'\n"
    )
    outcome = steps.test(str(tests), "-Werror")
    assert (outcome["status"], outcome["failures"]) == ("passed", [])


def test_a_build_that_fails_is_a_failed_step(steps, tmp_path):
    assert steps.build("nothing", tmp_path)["status"] == "failed"


@pytest.mark.slow
def test_a_signal_ends_the_run_and_leaves_a_report(tmp_path):
    report = tmp_path / "gpu.json"
    command = [sys.executable, SCRIPT, "--rehearse", "--json", report]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        rest = process.stdout.read()
    assert first.startswith("== imports")
    assert (process.returncode, rest.splitlines()[-1]) == (1, "stopped by a signal")
    written = json.loads(report.read_text())
    assert (list(written["setup"]), written["benchmarks"]) == (["imports"], {})


def test_a_folder_without_wheels_is_refused(tmp_path):
    command = [sys.executable, SCRIPT, "--rehearse", "--wheels", tmp_path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "--wheels must be a folder of intact wheels" in done.stderr

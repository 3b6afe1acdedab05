"""Runs the CUDA tests and then the GPU benchmarks, and writes the results as JSON.

    python scripts/gpu.py [--wheels FOLDER] [--json gpu.json]

It uses no network and changes no environment; docs/gpu.md lists what must be there. The wheels are
unpacked into a temporary folder, and so is each of our packages that is not installed, with its
native code built. The exit status is 1 if a step failed or was cut off.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

Outcome = dict[str, Any]

# Steps import a copy of this file, and run in the root.
ROOT = Path.cwd() if __name__ == "quartet_gpu_plugin" else Path(__file__).resolve().parents[1]
_SUITE = "packages/lstm-ops/tests"  # its conftest.py marks cases in every file
TESTS = [_SUITE] + [
    str(path.relative_to(ROOT))
    for path in sorted([*ROOT.glob("packages/*/tests/**/*.py"), *ROOT.glob("*/tests/**/*.py")])
    if not path.is_relative_to(ROOT / _SUITE) and b"mark.cuda" in path.read_bytes()
]
# What a rehearsal runs on the CPU, since collecting a test shows little of what it needs.
REHEARSED = [
    "packages/lstm-ops/tests/tf/test_tensorflow.py",
    "packages/parallel-nets/tests/test_devices.py",
    "packages/fastloader/tests/memory/test_cuda.py",
    "packages/param-store/tests/torch_api/test_devices.py",
]
# What the packages and those tests import, by the distribution that has it.
NEEDED = {
    **{name: name for name in ("numpy", "optree", "cloudpickle", "safetensors", "typer", "rich")},
    **{name: name for name in ("matplotlib", "pytest", "hypothesis")},
    **{name: name for name in ("onnx", "onnxruntime", "onnxscript")},
    "charset-normalizer": "charset_normalizer",
    "grpcio": "grpc",
    "grpcio-health-checking": "grpc_health.v1.health_pb2_grpc",
    "prometheus-client": "prometheus_client",
    "protobuf": "google.protobuf",
    "pytest-timeout": "pytest_timeout",
}
MINUTES = 9  # for everything. Another `--minutes` scales each limit below.
BUILD_LIMIT_S = 240  # builds run side by side, and so do tests
IMPORTS_LIMIT_S = 60
TESTS_LIMIT_S = 210
BENCHMARK_LIMITS_S = {"parallel-nets": 45, "lstm-ops": 200}

_OUTPUT_CHARS = 6000
_PLUGIN, _FAILURES = "quartet_gpu_plugin", "QUARTET_GPU_FAILURES"
# A failed build is reported once, and must not fail the tests that do without the CPU's kernels.
_NO_NATIVE_CODE = [
    "parallel-nets has no native kernel",
    "lstm-ops has no native kernel",
    "param_store has no native code",
]
_IMPORT_EACH = """
import importlib, json, sys
failed = False
for name, module in json.loads(sys.argv[1]).items():
    try:
        importlib.import_module(module)
    except Exception as error:
        failed = True
        print(f"{name} cannot be imported: {type(error).__name__}: {error}")
sys.exit(failed)
"""

stopping = threading.Event()


def pytest_runtest_logreport(report: Any) -> None:
    """This file is also pytest's plugin, since pytest holds tracebacks back until its end."""
    if report.failed:
        with open(os.environ[_FAILURES], "a", encoding="utf-8") as file:
            print(json.dumps({"test": report.nodeid, "traceback": report.longreprtext}), file=file)


def run(
    name: str, arguments: list[str], limit_s: float, env: dict[str, str] | None = None
) -> Outcome:
    """Runs Python. If it is cut off, its output ends with the stack of each thread."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", *arguments],
            cwd=ROOT,
            env=env,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that its workers and shards can be ended with it
        )
        try:
            while process.poll() is None and time.monotonic() < started + limit_s:
                if stopping.wait(0.05):
                    break
            status = {None: "cut off", 0: "passed"}.get(process.poll(), "failed")
            process.send_signal(signal.SIGABRT)  # unlike Ctrl-C, it is heard inside a CUDA call
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    if len(output) > 2 * _OUTPUT_CHARS:
        output = f"{output[:_OUTPUT_CHARS]}\n[...]\n{output[-_OUTPUT_CHARS:]}"
    seconds = round(time.monotonic() - started, 1)
    print(f"== {name}: {status} in {seconds} s\n{output}", flush=True)
    return {"status": status, "seconds": seconds, "output": output}


class Steps:
    """They run with `site` first on the path, and none outlasts the `minutes`."""

    def __init__(self, site: Path, minutes: float) -> None:
        self.site, self._scale = site, minutes / MINUTES
        self._deadline = time.monotonic() + 60 * minutes
        shutil.copy(__file__, site / f"{_PLUGIN}.py")
        self._env = os.environ | {
            "PYTHONPATH": _before("PYTHONPATH", site),
            "PATH": _before("PATH", Path(sys.executable).parent),  # pip puts CMake there
        }

    def unpack(self, wheels: Iterable[Path]) -> None:
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(self.site)

    def copy_missing_packages(self) -> dict[str, Path]:
        """Returns the project folder of each package that has native code to build."""
        native = {}
        for marker in [*ROOT.glob("packages/*/src/*/py.typed"), *ROOT.glob("*/src/*/py.typed")]:
            name, project = marker.parent.name, marker.parents[2]
            if importlib.util.find_spec(name) or (self.site / name).exists():
                continue
            leftovers = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(marker.parent, self.site / name, ignore=leftovers)
            if (project / "CMakeLists.txt").exists():
                native[name] = project
        return native

    def build(self, name: str, project: Path) -> Outcome:
        call = f"import sys, {_PLUGIN}; {_PLUGIN}.build_native(*sys.argv[1:])"
        arguments = ["-c", call, name, str(project), str(self.site)]
        return self._run(f"building {name}", arguments, BUILD_LIMIT_S)

    def imports(self, modules: dict[str, str]) -> Outcome:
        return self._run("imports", ["-c", _IMPORT_EACH, json.dumps(modules)], IMPORTS_LIMIT_S)

    def test(self, path: str, *options: str) -> Outcome:
        arguments = ["-m", "pytest", "-p", _PLUGIN, "-q", "--tb=short", *options, path]
        arguments += [f"-Wignore:{message}:RuntimeWarning" for message in _NO_NATIVE_CODE]
        with tempfile.NamedTemporaryFile("r", encoding="utf-8") as file:
            outcome = self._run(path, arguments, TESTS_LIMIT_S, **{_FAILURES: file.name})
            failures = [json.loads(line) for line in file if line.endswith("\n")]
        if outcome["status"] == "cut off":
            for failure in failures[:3]:
                print(f"-- {failure['test']}\n{failure['traceback']}", flush=True)
        return outcome | {"failures": failures}

    def benchmark(self, name: str, *options: str) -> Outcome:
        with tempfile.TemporaryDirectory() as folder:
            figures = Path(folder, "figures.json")
            arguments = [f"packages/{name}/benchmarks/gpu.py", "--json", str(figures), *options]
            outcome = self._run(f"{name} benchmark", arguments, BENCHMARK_LIMITS_S[name])
            try:
                return outcome | {"figures": json.loads(figures.read_text())}
            except (FileNotFoundError, json.JSONDecodeError):  # not written, or cut off in writing
                return outcome | {"figures": None}

    def _run(self, name: str, arguments: list[str], limit_s: float, **env: str) -> Outcome:
        limit_s = min(limit_s * self._scale, self._deadline - time.monotonic())
        return run(name, arguments, limit_s, self._env | env)


def build_native(name: str, project: str, site: str) -> None:
    """What the build backend would do. It runs as a step, so with the wheels on its path."""
    nanobind = importlib.import_module("nanobind").cmake_dir()
    folder = os.path.join(site, f"build-{name}")
    settings = f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind}"
    ninja = ["-GNinja"] if shutil.which("ninja") else []
    for arguments in (
        ["-S", project, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *settings, *ninja],
        ["--build", folder, "--parallel", str(os.cpu_count() or 1)],
        ["--install", folder, "--prefix", site],
    ):
        if status := subprocess.call(["cmake", *arguments]):
            sys.exit(status)
    built = list(Path(site, name).glob("*.so"))
    if not built:
        sys.exit(f"CMake built no native module for {name}; its warning above says why")
    for module in built:
        importlib.import_module(f"{name}.{module.name.partition('.')[0]}")


def _before(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


class Report:
    """The JSON file, written anew after each step so that no later mishap loses it."""

    def __init__(self, path: Path, conditions: dict[str, str]) -> None:
        self._path, self._conditions = path, conditions
        self._groups: dict[str, Outcome] = {"setup": {}, "tests": {}, "benchmarks": {}}
        self._write()

    def side_by_side(self, group: str, steps: dict[str, Callable[[], Outcome]]) -> None:
        if stopping.is_set() or not steps:
            return
        with ThreadPoolExecutor(len(steps)) as executor:
            names = {executor.submit(step): name for name, step in steps.items()}
            for future in as_completed(names):
                self._groups[group][names[future]] = future.result()
                self._write()

    def not_passed(self) -> list[str]:
        outcomes = [each for group in self._groups.values() for each in group.items()]
        return [f"{name}: {o['status']}" for name, o in outcomes if o["status"] != "passed"]

    def _write(self) -> None:
        self._path.write_text(json.dumps(self._conditions | self._groups, indent=1))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), metavar="PATH")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="what this Python lacks")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="the limit for everything")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU: set up as usual, collect the CUDA tests, and run a few CPU tests and "
        "tiny benchmarks",
    )
    args = parser.parse_args()
    if not args.json.parent.is_dir():
        parser.error(f"--json must be in a directory that exists, got {args.json}")
    if not args.minutes > 0:
        parser.error(f"--minutes must be positive, got {args.minutes}")
    folder, args.wheels = args.wheels, sorted(args.wheels.glob("*.whl")) if args.wheels else []
    if folder and not (args.wheels and all(map(zipfile.is_zipfile, args.wheels))):
        found = [wheel.name for wheel in args.wheels]
        parser.error(f"--wheels must be a folder of intact wheels, got {folder}, holding {found}")
    return args


def run_all(steps: Steps, report: Report, rehearse: bool) -> None:
    native = steps.copy_missing_packages()
    setup = {f"building {name}": partial(steps.build, name, native[name]) for name in native}
    needed = NEEDED if rehearse else NEEDED | {"triton": "triton"}
    report.side_by_side("setup", setup | {"imports": partial(steps.imports, needed)})
    options = ["--collect-only", "-qq"] if rehearse else []
    report.side_by_side("tests", {p: partial(steps.test, p, "-m", "cuda", *options) for p in TESTS})
    if rehearse:
        report.side_by_side("tests", {f"{p} on the CPU": partial(steps.test, p) for p in REHEARSED})
    options = ["--device", "cpu", "--quick"] if rehearse else []
    for name in BENCHMARK_LIMITS_S:
        report.side_by_side("benchmarks", {name: partial(steps.benchmark, name, *options)})


def main() -> None:
    args = parse_arguments()
    import torch  # here, so that the plugin and the builds do without it

    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no CUDA device; --rehearse needs none")
    device = "none: a rehearsal" if args.rehearse else torch.cuda.get_device_name()
    report = Report(args.json, {"device": device, "torch": torch.__version__})
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a cut-off aborts its step
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    with tempfile.TemporaryDirectory() as site:
        steps = Steps(Path(site), args.minutes)
        steps.unpack(args.wheels)
        run_all(steps, report, args.rehearse)
    problems = report.not_passed() + ["stopped by a signal"] * stopping.is_set()
    print("\n".join(problems) or "Every step passed.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()

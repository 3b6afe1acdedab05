"""Cross-builds the native code for ARM64, and runs the tests of its kernels under qemu-user.

`uv run nox -s arm64` runs it. The tests are the packages' own, on Debian's ARM64 Python and torch's
ARM64 wheel. An emulator says nothing about speed, and little about the order of threads' writes.

    arm64.py FOLDER [--only PACKAGE] [pytest's arguments]

FOLDER keeps the ARM64 libraries, environment and builds between runs.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
TOOLS = {COMPILER: "g++-aarch64-linux-gnu", EMULATOR: "qemu-user"}
LIBRARIES = ["python3", "libpython3-dev", "libstdc++6"]
TEST_TOOLS = ["pytest", "pytest-timeout", "hypothesis", "safetensors"]
CPU, CPU_NUMBER = "neoverse-n1", "0x00000000414fd0c1"  # NEON, and no SVE, which is slow to emulate
CPU_INFO = """\
processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1

"""

# What reaches each package's native code, and compares it with a plain twin or with torch.
TESTS = {
    "lstm-ops": [
        "backends/test_kernel.py",
        "test_narrow.py",
        "run/test_direct.py",
        "run/test_members.py",
        "kernel/test_threads.py::test_a_pass_runs_on_the_threads_that_torch_asks_for",
    ],
    "parallel-nets": [
        "math/test_kernel.py",
        "optim/test_native_step.py",
        "paths/native/test_tracing.py",
    ],
    "param-store": [
        "kernels/test_kernels.py",
        "test_tables.py",
        "shard/test_checkpoints.py::test_the_stored_sample_still_opens",
        "shard/test_chains.py::test_the_stored_chain_and_directory_still_open",
    ],
}
# As for pytest's -k: tests that cost much under an emulator, and reach no further native code.
LEFT_OUT = [
    "compiles_and_exports or trained_model",
    "remote or shard_count",
    "dividing_the_work and (700 or not LSTM-0.5)",  # all cells share the time loop
    "portable",  # ARM64 has no other products of int8 and bfloat16
    "forked",  # these can hang there: qemu's /proc/self/stat, for one, does not show a fork
]


def run(*command: str | Path) -> None:
    if status := subprocess.run(command).returncode:
        sys.exit(f"arm64: {shlex.join(map(str, command))} ended with status {status}")


def install_tools() -> None:
    if not shutil.which("apt-get"):
        sys.exit("arm64: needs Debian's apt-get, and found none; run it in a Debian container")
    if missing := [package for tool, package in TOOLS.items() if not shutil.which(tool)]:
        apt = [*(["sudo"] if os.geteuid() else []), "apt-get", "-qq"]
        run(*apt, "update")
        run(*apt, "install", "--no-install-recommends", *missing)


def unpack_libraries(sysroot: Path) -> None:
    """With a package database of its own, so the machine gains no second architecture."""
    if sysroot.exists():
        return
    with tempfile.TemporaryDirectory(dir=sysroot.parent) as name:
        state, unpacked = Path(name), Path(name, "unpacked")
        for folder in ("lists", "archives"):
            (state / folder / "partial").mkdir(parents=True)
        (state / "status").touch()
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "APT::Sandbox::User": "root",  # apt's own user may not be able to reach this folder
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        run(*apt, "update")
        run(*apt, "install", "--download-only", "--no-install-recommends", *LIBRARIES)
        for package in sorted(state.glob("archives/*.deb")):
            run("dpkg", "--extract", package, unpacked)
        if not (unpacked / "lib").exists():  # from Debian 13 on, it is all under /usr
            (unpacked / "lib").symlink_to("usr/lib")
        unpacked.rename(sysroot)


def describe_cpu(sysroot: Path) -> None:
    """qemu looks here before it shows the host's files, on which torch's import would crash."""
    files = {
        "proc/cpuinfo": "".join(map(CPU_INFO.format, range(os.cpu_count() or 1))),
        "sys/devices/system/cpu/cpu0/regs/identification/midr_el1": f"{CPU_NUMBER}\n",
    }
    for name, text in files.items():
        (sysroot / name).parent.mkdir(parents=True, exist_ok=True)
        (sysroot / name).write_text(text)


def make_environment(folder: Path, sysroot: Path) -> Path:
    """Returns its `python`, a script that is also `sys.executable`, so children are emulated."""
    python = folder / "bin" / "python"
    python.parent.mkdir(parents=True, exist_ok=True)
    (folder / "pyvenv.cfg").write_text(f"home = {sysroot / 'usr/bin'}\n")
    emulated = [EMULATOR, "-cpu", CPU, "-L", sysroot, "-0", python, sysroot / "usr/bin/python3"]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, emulated))} "$@"\n')
    python.chmod(0o755)
    return python


def ask(python: Path, expression: str) -> str:
    code = f"import sysconfig; print({expression})"
    return subprocess.check_output([python, "-c", code], text=True).strip()


def install_dependencies(python: Path) -> None:
    projects = [f"packages/{name}/pyproject.toml" for name in ("spec-core", *TESTS)]
    listed = python.parents[1] / "requirements.txt"
    target = [f"--python={python}", "--only-binary=:all:", "--quiet"]
    run("uv", "pip", "compile", *projects, "--no-emit-package=spec-core", "-o", listed, *target)
    run("uv", "pip", "install", "-r", listed, *TEST_TOOLS, *target)


def install_source(name: str, site: Path) -> None:
    module = name.replace("-", "_")
    shutil.rmtree(site / module, ignore_errors=True)
    unwanted = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "packages" / name / "src" / module, site / module, ignore=unwanted)


def build(name: str, folder: Path, python: Path, sysroot: Path, site: Path) -> None:
    """By the package's own CMakeLists.txt, and so with the flags of a build on ARM64."""
    import nanobind

    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": COMPILER,
        "CMAKE_CXX_FLAGS": shlex.join(["-idirafter", str(sysroot / "usr/include")]),
        "Python_EXECUTABLE": python,
        "Python_INCLUDE_DIR": ask(python, "sysconfig.get_path('include')"),
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    defined = (f"-D{key}={value}" for key, value in settings.items())
    run("cmake", "-GNinja", "-S", f"packages/{name}", "-B", folder, "--log-level=WARNING", *defined)
    run("cmake", "--build", folder, "--", "--quiet")
    run("cmake", "--install", folder, "--prefix", site)
    if not any((site / name.replace("-", "_")).glob("*-aarch64-linux-gnu.so")):
        sys.exit(f"arm64: the build of {name} left out its native module")


def test(name: str, python: Path, report: Path, arguments: list[str]) -> None:
    tests = [f"packages/{name}/tests/{test}" for test in TESTS[name]]
    wanted = " and ".join(f"not ({words})" for words in LEFT_OUT)
    run(python, "-m", "pytest", "-q", f"--junitxml={report}", "-k", wanted, *tests, *arguments)
    if skipped := ElementTree.parse(report).findall(".//skipped"):
        sys.exit(f"arm64: {len(skipped)} of the tests of {name} were skipped; all must run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", choices=TESTS, help="one package")
    options, for_pytest = parser.parse_known_args()
    folder, sysroot = options.folder, options.folder / "sysroot"
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    os.environ["OMP_WAIT_POLICY"] = "passive"  # emulated, a spinning thread holds its core for long

    install_tools()
    unpack_libraries(sysroot)
    describe_cpu(sysroot)
    python = make_environment(folder / "environment", sysroot)
    install_dependencies(python)
    site = Path(ask(python, "sysconfig.get_path('platlib')"))
    install_source("spec-core", site)
    for name in [options.only] if options.only else TESTS:
        install_source(name, site)
        build(name, folder / name, python, sysroot, site)
        test(name, python, folder / f"{name}.xml", for_pytest)


if __name__ == "__main__":
    main()

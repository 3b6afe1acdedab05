"""`uv run nox` runs the everyday checks; `uv run nox -l` lists the rest.

`uv run nox -s NAME` runs one session, and passes what follows `--` to pytest.
"""

import os
from pathlib import Path

import nox

PACKAGES = ["spec-core", "parallel-nets", "lstm-ops", "param-store", "fastloader"]
SUITES = [*PACKAGES, "integration"]
MEMBERS = [*(f"packages/{name}" for name in PACKAGES), "integration"]
RAY_MEMBERS = ["packages/param-store", "integration"]
MEMBERS_WITH_RAY = [f"./{member}[ray]" if member in RAY_MEMBERS else member for member in MEMBERS]
MANUAL = "integration/manual/tests/test_pages.py"
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
ENV = {
    # Tests start many processes, and without cached bytecode each would compile torch again.
    "PYTHONDONTWRITEBYTECODE": None,
    # Under `uv run`, Ray would build the whole project again for its workers.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "types", *SUITES, "manual"]


def install(session: nox.Session, members: list[str], groups: list[str], *more: str) -> None:
    """Leaves exactly these members, their dependencies and these dependency groups."""
    # uv builds a path on its command line every time, but takes one in a file from its cache.
    listed = Path(session.virtualenv.location, "members.txt")
    listed.write_text("".join(f"-e {member}\n" for member in members))
    session.install(
        "--exact",
        f"--requirements={listed}",
        *(f"--group={group}" for group in groups),
        *more,
    )


def test_group(member: str) -> str:
    return f"{member}/pyproject.toml:test"


def pytest(session: nox.Session, *args: str, under: str | None = None, **env: str | None) -> None:
    command = [*([under] if under else []), "pytest", "-q", *args, *session.posargs]
    session.run(*command, env=ENV | env, external=bool(under))


def run_suite(session: nox.Session, name: str, *install_options: str, only: str = "") -> None:
    """A package's tests, with no sibling installed but spec-core; or those of "integration"."""
    member = name if name == "integration" else f"packages/{name}"
    members = MEMBERS if name == "integration" else sorted({"packages/spec-core", member})
    install(session, members, [test_group(member)], *install_options)
    markers = ["-m", f"{only} and not cuda and not ray"] if only else []
    pytest(session, f"{member}/tests", *markers)


def run_with_libraries(session: nox.Session, *packages: str) -> None:
    """The tests in the folder of the session's name, and the manual's pages that need the same."""
    folder = f"integration/{session.name}"
    members = [f"packages/{name}" for name in ("spec-core", *packages)]
    tools = "pytest", "pytest-timeout"
    install(session, members, [], f"--requirements={folder}/requirements.txt", *tools)
    pages = f"{MANUAL}::test_{session.name}_examples_run_in_order"
    pytest(session, f"{folder}/tests", pages, HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, import-linter on the layers, and clang-format on all C++."""
    install(session, [], ["lint"])
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    source_path = os.pathsep.join(f"{member}/src" for member in MEMBERS)
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": source_path})
    patterns = "native/*.h", "packages/*/csrc/**/*.h", "packages/*/csrc/**/*.cpp"
    sources = [path for pattern in patterns for path in Path().glob(pattern)]
    session.run("clang-format", "--dry-run", "--Werror", *sorted(map(str, sources)))


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the source."""
    groups = ["types", "packages/param-store/pyproject.toml:types"]
    install(session, MEMBERS_WITH_RAY, groups, "triton; sys_platform == 'linux'")
    session.run("mypy", *(f"{member}/src" for member in MEMBERS))


def add_quick_session(name: str) -> None:
    def run(session: nox.Session) -> None:
        run_suite(session, name, only="not slow")

    run.__doc__ = f"The tests of {name}, but for the slow ones."
    nox.session(name=name)(run)


for suite in SUITES:
    add_quick_session(suite)


@nox.session
@nox.parametrize("name", SUITES[1:], ids=SUITES[1:])  # spec-core has none
def slow(session: nox.Session, name: str) -> None:
    """The tests that take seconds each: many processes, compilers, and long generated series."""
    run_suite(session, name, only="slow")


@nox.session
def manual(session: nox.Session) -> None:
    """Builds the manual into build/site with no warning, and runs the examples on its pages."""
    install(session, MEMBERS, ["manual", test_group("integration")])
    session.run("mkdocs", "build")
    pytest(session, MANUAL, "-k", "not ecosystem_examples and not trainers_examples")


@nox.session
def ecosystem(session: nox.Session) -> None:
    """parallel-nets and lstm-ops in the models of other libraries."""
    run_with_libraries(session, "parallel-nets", "lstm-ops")


@nox.session
def trainers(session: nox.Session) -> None:
    """param-store and fastloader under Lightning, Accelerate and transformers' Trainer."""
    run_with_libraries(session, "param-store", "fastloader")


@nox.session
def triton(session: nox.Session) -> None:
    """lstm-ops' GPU kernels without a GPU: run by Triton's interpreter, then compiled."""
    member = "packages/lstm-ops"
    install(session, ["packages/spec-core", member], [test_group(member)], "triton")
    pytest(session, f"{member}/tests", "--backend=triton", TRITON_INTERPRET="1")
    pytest(session, f"{member}/tests/triton_compile.py", TRITON_INTERPRET=None)


@nox.session
def ray(session: nox.Session) -> None:
    """Shards and trainers on a local Ray cluster, in a network that has only loopback."""
    install(session, MEMBERS_WITH_RAY, [test_group(member) for member in RAY_MEMBERS])
    # Ray's workers starve at their usual priority, and a wait inside Ray ignores timeout signals.
    env = {"RAY_worker_niceness": "0"}
    for member in RAY_MEMBERS:  # one call each, since their test modules may share names
        arguments = "-m", "ray", "--timeout-method=thread", f"{member}/tests"
        pytest(session, *arguments, under="scripts/loopback-only", **env)


@nox.session
def kills(session: nox.Session) -> None:
    """1,000 kills of param-store's shards, or `-- --kills N`; no change may be lost or doubled."""
    member = "packages/param-store"
    install(session, ["packages/spec-core", member], [test_group(member)])
    session.run("python", f"{member}/tests/kills.py", *session.posargs, env=ENV)


@nox.session
def arm64(session: nox.Session) -> None:
    """The native code, cross-built for ARM64 and tested under qemu-user. It needs Debian."""
    install(session, [], [], "cmake", "ninja", "nanobind", "uv")
    folder = Path(session.virtualenv.location, "arm64")
    session.run("python", "scripts/arm64.py", str(folder), *session.posargs, env=ENV)


@nox.session(python=PYTHONS)
@nox.parametrize("name", PACKAGES, ids=PACKAGES)
def python(session: nox.Session, name: str) -> None:
    """A package's tests on one Python."""
    run_suite(session, name)


@nox.session(python=PYTHONS[0], reuse_venv=False)  # what is installed would not be downgraded
@nox.parametrize("name", SUITES, ids=SUITES)
def lowest(session: nox.Session, name: str) -> None:
    """The tests at the lowest declared version of every direct dependency."""
    run_suite(session, name, "--resolution=lowest-direct")


@nox.session
def wheels(session: nox.Session) -> None:
    """Each package of the last commit, installed alone in every documented way."""
    install(session, [], [], "pytest", "pytest-timeout", "uv")
    pytest(session, "scripts/tests", "--ignore=scripts/tests/test_sdists.py")


@nox.session
def sdists(session: nox.Session) -> None:
    """Each package's tests, from an sdist of the last commit; `-- -k lstm-ops` picks one."""
    install(session, [], [], "pytest", "pytest-timeout", "uv")
    pytest(session, "scripts/tests/test_sdists.py")


@nox.session
def bench(session: nox.Session) -> None:
    """Measures everything against its peers, and rewrites the figures of docs/benchmarks.md."""
    peers = ["onnx", "onnxruntime", "pillow", "torchdata", "spdl", "grain", "jax", "optax"]
    install(session, MEMBERS_WITH_RAY, [], "uv", *peers)
    session.run("python", "scripts/bench.py", *session.posargs, env=ENV)

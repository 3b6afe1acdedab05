"""`uv run nox` runs every check; `uv run nox -s NAME` runs one, and passes on what follows `--`."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

PACKAGES = ["spec-core", "parallel-nets", "lstm-ops", "param-store", "fastloader"]
MEMBERS = [*(f"packages/{name}" for name in PACKAGES), "integration"]


def install(session: nox.Session, members: list[str], groups: list[str]) -> None:
    """Leaves exactly these members, their dependencies and these dependency groups."""
    session.install(
        "--exact",
        *(f"--editable={member}" for member in members),
        *(f"--group={group}" for group in groups),
    )


def test(session: nox.Session, member: str, installed: list[str]) -> None:
    install(session, installed, [f"{member}/pyproject.toml:test"])
    # Tests start many processes, and without cached bytecode each would compile torch again.
    env = {"PYTHONDONTWRITEBYTECODE": None}
    session.run("pytest", "-q", f"{member}/tests", *session.posargs, env=env)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, and clang-format on all C++."""
    install(session, [], ["lint"])
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    sources = [p for kind in ("h", "cpp") for p in Path("packages").glob(f"*/csrc/**/*.{kind}")]
    session.run("clang-format", "--dry-run", "--Werror", *sorted(map(str, sources)))


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the source."""
    install(session, MEMBERS, ["types", "packages/param-store/pyproject.toml:types"])
    session.run("mypy", *(f"{member}/src" for member in MEMBERS))


def add_package_session(name: str) -> None:
    def run(session: nox.Session) -> None:
        member = f"packages/{name}"
        test(session, member, sorted({"packages/spec-core", member}))

    run.__doc__ = f"The tests of {name}, with no sibling installed but spec-core."
    nox.session(name=name)(run)


for package in PACKAGES:
    add_package_session(package)


@nox.session
def integration(session: nox.Session) -> None:
    """The language model on all four packages, and the examples in the docs."""
    test(session, "integration", MEMBERS)

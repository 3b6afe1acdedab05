"""A clone of the last commit, and environments outside it that hold only torch."""

import os
import shutil
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


class Environment:
    """A virtual environment, activated for the commands that it runs."""

    def __init__(self, path, requirements):
        self.path, self.requirements = path, requirements
        subprocess.run(["uv", "venv", "--quiet", f"--python={sys.executable}", path], check=True)

    def reset(self, cwd, **variables):
        """Removes all but torch, which is shared between tests because it takes gigabytes."""
        unwanted = ("PYTHON", "UV_PYTHON", "LSTM_OPS_", "PARAM_STORE_")
        self.cwd = cwd
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
        self.variables["VIRTUAL_ENV"] = str(self.path)
        self.variables["PATH"] = f"{self.path / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.run("uv", "pip", "install", "--exact", *self.requirements)
        self.variables |= variables
        return self

    def run(self, *command, cwd=None, succeeds=True, **variables):
        variables = {k: v for k, v in (self.variables | variables).items() if v is not None}
        result = subprocess.run(
            command, cwd=cwd or self.cwd, env=variables, capture_output=True, text=True
        )
        assert (result.returncode == 0) == succeeds, f"{command}\n{result.stdout}{result.stderr}"
        return result


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    path = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", Path(__file__).parents[2], path], check=True)
    return path


@pytest.fixture(scope="session")
def builder(clone, tmp_path_factory):
    """Returns a function that builds a package once with these flags, and gives that file of it."""

    def make(pattern, *flags):
        out = tmp_path_factory.mktemp("dist")

        def build(name):
            if not (out / name).exists():
                command = ["uv", "build", *flags, "-o", out / name, clone / "packages" / name]
                subprocess.run(command, check=True)
            (file,) = (out / name).glob(pattern)
            return file

        return build

    return make


@pytest.fixture(scope="session")
def environments(clone, tmp_path_factory):
    """uv's has the newest torch, and pip's the oldest that is supported."""
    project = tomllib.loads((clone / "packages/spec-core/pyproject.toml").read_text())["project"]
    (torch,) = (line for line in project["dependencies"] if line.startswith("torch>="))
    path = tmp_path_factory.mktemp("environments")
    yield {
        "uv": Environment(path / "uv", ["torch"]),
        "pip": Environment(path / "pip", ["pip", torch.replace(">=", "==")]),
    }
    shutil.rmtree(path)


@pytest.fixture
def index():
    """An empty package index on loopback. `asked` holds every name that was looked up in it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.add(self.path.strip("/"))
            self.send_error(404)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = set(), f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def clean(environments, index, tmp_path):
    """Returns an installer's environment. It asks `index` for every name that it looks up."""
    extra = f"{index.url} {os.environ.get('PIP_EXTRA_INDEX_URL', '')}".strip()
    first = f"{index.url} {os.environ.get('UV_INDEX', '')}".strip()
    return lambda tool: environments[tool].reset(
        tmp_path, PIP_EXTRA_INDEX_URL=extra, UV_INDEX=first
    )


@pytest.fixture
def only_tools(tmp_path_factory):
    """Returns variables under which a build finds a shell, git, uv and these programs, no more."""

    def variables(environment, *names):
        folder = tmp_path_factory.mktemp("tools")
        for name in ("sh", "uname", "git", *names):
            (folder / name).symlink_to(shutil.which(name))
        # The real uv, since one on the PATH may be a shim that needs other programs.
        (folder / "uv").symlink_to(Path(sys.executable).with_name("uv"))
        return {"PATH": f"{environment.path / 'bin'}{os.pathsep}{folder}", "CC": None, "CXX": None}

    return variables

"""Running `next-token` in this process, or as a job that can be sent signals."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

from typer.testing import CliRunner

from next_token._cli import app

_PATIENCE_S = 280


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def report_of(*arguments):
    result = invoke("train", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def refusal_of(*arguments):
    """The one line that a failed command prints."""
    result = invoke(*arguments)
    assert result.exit_code == 1, result.output
    (line,) = result.output.splitlines()
    return line


@contextlib.contextmanager
def job(*arguments, flags=("-W", "error")):
    """`next-token train` in a process group of its own, as a shell would start it."""
    command = [sys.executable, *flags, "-m", "next_token", "train", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def saved_step(out):
    try:
        return json.loads((out / "run.json").read_bytes())["content"]["step"]
    except FileNotFoundError:
        return -1


def await_step(process, out, step):
    deadline = time.monotonic() + _PATIENCE_S
    while saved_step(out) < step:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)

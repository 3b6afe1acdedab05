"""However a run is ended, `--resume` gives the unbroken run's result."""

import dataclasses
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch

import param_store
from next_token import _run
from next_token._base.errors import Stopped
from next_token._base.settings import Options, Settings
from next_token._data.corpus import Corpus
from next_token._data.text import read_text
from next_token._run import train
from running import await_step, job, refusal_of, report_of, saved_step

TEXT = read_text([])[:5000]
SMALL = Settings(steps=6, row_width=4, units=4, heads=2)


def outcome(result):
    fields = result if isinstance(result, dict) else dataclasses.asdict(result)
    return {name: value for name, value in fields.items() if name != "tokens_per_s"}


@pytest.mark.slow
def test_signals_to_the_whole_job_lose_nothing(tmp_path):
    text, out = tmp_path / "mein Tëxt.txt", tmp_path / "der Läuf"
    text.write_bytes(TEXT)
    run = (text, "--steps", 20)
    saving = (*run, "--out", out, "--resume", "--save-every", 1)
    for number, more in (
        (signal.SIGTERM, ("--shards", 2, "--workers", 2)),
        (signal.SIGKILL, ("--workers", 1)),
    ):
        with job(*saving, *more) as process:
            await_step(process, out, max(saved_step(out), 0) + 2)
            process.send_signal(signal.SIGSTOP)  # so that it cannot finish meanwhile
            assert "in use by a run that is still going" in refusal_of("train", *saving)
            os.killpg(process.pid, number)
            process.send_signal(signal.SIGCONT)
            _, stderr = process.communicate()  # returns once its workers and shards have gone too
        assert saved_step(out) < 20
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number
            _, line = stderr.splitlines()
            assert f"stopped by {number.name} after step {saved_step(out)}; saved in {out}" in line
            assert (out / "loss.png").exists()

    text.write_bytes(TEXT.decode().replace("\n", "\r\n").encode("utf-16"))  # still the same text
    resumed = report_of(*run, "--out", out, "--resume", "--workers", 0)
    assert outcome(resumed) == outcome(report_of(*run, "--workers", 0))


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.slow
def test_a_signal_in_mid_step_waits_for_the_end_of_the_step(tmp_path, monkeypatch, stock):
    corpus, settings = Corpus(TEXT), dataclasses.replace(SMALL, stock=stock)
    expected = train(corpus, settings, Options())
    kind = torch.optim.Adagrad if stock else param_store.StoreOptimizer
    step, calls, handler = kind.step, itertools.count(1), signal.getsignal(signal.SIGINT)

    def interrupted(self):
        if next(calls) == 4:  # the dense weights have taken this step, and the rows have not
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)  # as `timeout` sends it
        step(self)

    monkeypatch.setattr(kind, "step", interrupted)
    with pytest.raises(Stopped, match="after step 4"):
        train(corpus, settings, Options(out=tmp_path))
    assert saved_step(tmp_path) == 4
    assert signal.getsignal(signal.SIGINT) is handler
    for _ in ("goes on", "has finished"):
        resumed = train(corpus, settings, Options(out=tmp_path, resume=True, workers=1))
        assert outcome(resumed) == outcome(expected)
    assert next(calls) == settings.steps + 1


def test_a_second_request_ends_the_process_at_once():
    script = (
        "import signal; from next_token._training import deferred_signals as module\n"
        "module._ECHO_S = -1\n"
        "with module.deferred_signals():\n"
        "    for _ in range(2): signal.raise_signal(signal.SIGINT); print('alive', flush=True)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGINT, b"alive\n", b"")


@pytest.mark.slow
def test_a_kill_at_any_point_of_any_save_can_be_resumed(tmp_path, monkeypatch):
    """The directory is copied, as a kill would leave it, before each call that changes it."""
    corpus, out, copies = Corpus(TEXT), tmp_path / "run", []
    settings, copying = dataclasses.replace(SMALL, steps=2), threading.Lock()

    def copy_before(function):
        def call(*args, **kwargs):
            if out.exists() and copying.acquire(blocking=False):
                copies.append(shutil.copytree(out, tmp_path / str(len(copies))))
                copying.release()
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(_run, "_SAMPLE_BYTES", 5)
    monkeypatch.setattr(_run, "_plot", lambda *arguments: None)
    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, copy_before(getattr(os, name)))
        expected = train(corpus, settings, Options(out=out, save_every=1))

    assert {saved_step(copy) for copy in copies} == {-1, 0, 1, 2}
    # Many copies are alike, since a sync changes nothing that a killed process leaves.
    distinct = {frozenset(p.relative_to(c) for p in c.rglob("*")): c for c in copies}
    for copy in distinct.values():
        resumed = train(corpus, settings, Options(out=copy, resume=True))
        assert outcome(resumed) == outcome(expected)
        assert len(list(copy.glob("step-*"))) == 1

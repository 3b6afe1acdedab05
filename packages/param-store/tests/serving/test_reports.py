"""What a shard process writes to stderr."""

import contextlib
import logging
import re
import subprocess
import sys

import pytest
import torch

import param_store as ps
from param_store._serving import reports


@contextlib.contextmanager
def shard(*flags, stderr=subprocess.STDOUT):
    command = [sys.executable, "-m", "param_store", "serve", "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            first = process.stdout.readline()
            assert first.startswith("listening on ")
            with ps.connect([first.split()[-1]]) as store:
                yield process, store
        finally:
            process.kill()


def test_it_says_what_it_recovers_refuses_and_saves_after_its_address(tmp_path):
    flags = f"--directory={tmp_path}", "--durable"
    with shard(*flags) as (_, store):
        store.table("t", 1).push([1, 2], [[1], [1]])
    with shard(*flags) as (process, store):
        for _ in range(3):
            with pytest.raises(FileNotFoundError):
                store.restore("absent")
        process.terminate()
        lines = process.stdout.read().splitlines()
    expected = [
        "INFO: started on 127.0.0.1:.* as shard 0 of 1 in process .*, saving to .*, with a log$",
        "INFO: recovered 0 rows in 0 tables from .*latest, up to change 0",
        "INFO: replayed changes 1 to 2 of .*log",
        "WARNING: refused Call from 127.0.0.1 with OUT_OF_RANGE: .*absent holds no complete",
        "INFO: saved 2 rows in 1 tables to .*latest, up to change 2",
        "INFO: stopped with 2 rows in 1 tables",
    ]
    for line, pattern in zip(lines, expected, strict=True):
        assert re.search(f"param-store shard 0 {pattern}", line)


@pytest.mark.slow
def test_a_stderr_that_nobody_reads_does_not_stall_it(tmp_path):
    folder = tmp_path.joinpath(*["long" * 50] * 4)  # so that 100 lines overfill a pipe
    with shard(f"--directory={folder}", stderr=subprocess.PIPE) as (process, store):
        for _ in range(100):
            store.checkpoint("a")
        process.terminate()
        assert process.wait() == 0


def test_repeated_refusals_are_counted(caplog, monkeypatch):
    refusals = reports.Refusals()
    monkeypatch.setattr(reports, "_REPEAT_S", 1e9)
    for _ in range(5):
        refusals.report("Call", "::1", "NOT_FOUND", "no\ntable")
    monkeypatch.setattr(reports, "_REPEAT_S", 0)
    refusals.report("Call", "::1", "NOT_FOUND", "no table")
    said = "refused Call from ::1 with NOT_FOUND: no table"
    assert caplog.messages == [said, "refused 4 more calls", said]


def test_evictions_are_logged_now_and_then(local, caplog, monkeypatch):
    table = local.table("t", 1, max_rows=4)
    with caplog.at_level(logging.INFO, "param_store"):
        for step in range(20):
            table.push(torch.arange(5) + 5 * step, torch.ones(5, 1))
        monkeypatch.setattr("param_store._shard.table._REPORT_S", 0)
        table.push([-1], torch.ones(1, 1))
    assert caplog.messages == [
        "evicted 1 rows of table 't'; so far 0 as idle and 1 for room",
        "evicted 1 rows of table 't'; so far 0 as idle and 97 for room",
    ]

import os
import platform
import subprocess
import sys

import pytest
import torch

from next_token._training.machine import default_workers
from running import invoke

FAULTS_OF_LATER_STEPS = """
import resource, param_store
from next_token._base.settings import Settings
from next_token._data.corpus import Corpus
from next_token._data.text import read_text
from next_token._training.trainer import Trainer

steps = Trainer(Corpus(read_text([])), Settings(steps=60), param_store.connect()).steps(0)
faults = [resource.getrusage(resource.RUSAGE_SELF).ru_minflt for _ in steps]
print((faults[-1] - faults[19]) // 40)
"""


@pytest.mark.parametrize(
    ("cores", "threads", "device", "ray", "expected"),
    [
        (2, 2, "cpu", False, 0),
        (16, 8, "cpu", False, 1),
        (16, 8, "cpu", True, 0),
        (2, 2, "cuda", False, 1),
        (1, 1, "cuda", False, 0),
    ],
)
def test_a_worker_is_started_only_for_an_idle_core(
    cores, threads, device, ray, expected, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert default_workers(device, ray=ray) == expected


def test_the_command_says_what_it_chose(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    (text := tmp_path / "text").write_text("one two three " * 100)
    assert " 0 loader workers" in invoke("train", text, "--steps", 1).output


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets glibc's allocator")
@pytest.mark.slow
def test_a_step_does_not_fault_its_tensors_in_again():
    # With this, glibc returns every large block at once, as it otherwise does in some runs.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    printed = subprocess.check_output(
        [sys.executable, "-c", FAULTS_OF_LATER_STEPS], env=environment
    )
    assert int(printed) < 400  # the logits alone are 860 pages

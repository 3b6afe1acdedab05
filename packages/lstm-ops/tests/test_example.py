import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_policy_learns_to_remember_its_cue():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "truncated_bptt.py"))
    assert example["main"]() > 0.95

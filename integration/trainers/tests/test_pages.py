"""Pages whose examples need a trainer's library; integration/tests/test_docs.py runs the rest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"
NEEDS_A_TRAINER = re.compile(r"^(import|from) (lightning|accelerate|transformers)\b", re.MULTILINE)


def program_of(page):
    text = page.read_text(encoding="utf-8")
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


PAGES = [page for page in sorted(DOCS.rglob("*.md")) if NEEDS_A_TRAINER.search(program_of(page))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order_with_no_warning_of_ours(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(program_of(page), encoding="utf-8")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "error::RuntimeWarning", script]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)

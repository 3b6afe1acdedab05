"""The manual: its examples run, its links lead somewhere, and it names every public name."""

import importlib
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PATTERNS = ("README.md", "integration/*.md", "packages/*/*.md", "docs/**/*.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))
# The first nox session here that has a library which a page imports runs that page.
LIBRARIES = {"ecosystem": "torchrl", "trainers": "lightning|accelerate|transformers"}


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def session_of(lines):
    imported = {match[1] for line in lines if (match := re.match(r"(?:import|from) (\w+)", line))}
    return next((s for s, names in LIBRARIES.items() if imported & set(names.split("|"))), None)


def programs(session):
    """Each page's examples as one program, and those of version 1 where they have since changed."""
    found = {name_of(page): "\n".join(examples(page)).splitlines() for page in PAGES}
    released = json.loads(text_of(ROOT / "integration/tests/fixtures/v1/manual.json"))
    found |= {
        f"v1/{name}": lines for name, lines in released.items() if lines not in found.values()
    }
    chosen = {
        name: lines for name, lines in found.items() if lines and session_of(lines) == session
    }
    assert chosen
    return pytest.mark.parametrize("lines", chosen.values(), ids=list(chosen))


@pytest.fixture
def script(lines, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "example.py").write_text("\n".join(lines), encoding="utf-8")
    return path


def run_with_no_warning_of_ours(script):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "error::RuntimeWarning", script]
    subprocess.run(command, env=environment, check=True)


@programs(None)
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")  # from Python 3.12
def test_plain_examples_run_in_order(script):
    runpy.run_path(str(script), run_name="__main__")


@programs("ecosystem")
def test_ecosystem_examples_run_in_order(script):
    run_with_no_warning_of_ours(script)


@programs("trainers")
def test_trainers_examples_run_in_order(script):
    run_with_no_warning_of_ours(script)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("package", sorted(path.name for path in ROOT.glob("packages/*")))
def test_every_public_name_is_on_its_reference_page(package):
    words = set(re.findall(r"\w+", text_of(ROOT / "docs" / "reference" / f"{package}.md")))
    assert set(importlib.import_module(package.replace("-", "_")).__all__) - words == set()

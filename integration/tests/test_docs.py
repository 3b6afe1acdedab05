"""The manual: its examples run, its links lead somewhere, and it names every public name."""

import importlib
import json
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATTERNS = ("README.md", "integration/*.md", "packages/*/*.md", "docs/**/*.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))
# integration/trainers/tests/test_pages.py runs these, where their libraries are installed.
NEEDS_A_TRAINER = re.compile(r"(import|from) (lightning|accelerate|transformers)\b")


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def programs():
    """Each page's examples as one program, and those of version 1 where they have since changed."""
    found = {name_of(page): "\n".join(examples(page)).splitlines() for page in PAGES}
    released = json.loads(text_of(Path(__file__).parent / "fixtures" / "v1" / "manual.json"))
    found |= {f"v1/{name}": lines for name, lines in released.items() if lines != found.get(name)}
    return [
        pytest.param(lines, id=name)
        for name, lines in found.items()
        if lines and not any(map(NEEDS_A_TRAINER.match, lines))
    ]


@pytest.mark.parametrize("lines", programs())
def test_the_examples_of_a_page_run_in_order(lines, tmp_path, monkeypatch):
    script = tmp_path / "example.py"
    script.write_text("\n".join(lines), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("package", sorted(path.name for path in ROOT.glob("packages/*")))
def test_every_public_name_is_on_its_reference_page(package):
    words = set(re.findall(r"\w+", text_of(ROOT / "docs" / "reference" / f"{package}.md")))
    assert set(importlib.import_module(package.replace("-", "_")).__all__) - words == set()

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def check(tag):
    command = [sys.executable, ROOT / "scripts/check_tag.py", tag]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("name", "native"), [("param-store", "true"), ("fastloader", "false")])
def test_a_tag_names_a_folder_and_its_version(name, native):
    project = tomllib.loads((ROOT / "packages" / name / "pyproject.toml").read_text())["project"]
    result = check(f"{name}-v{project['version']}")
    assert (result.returncode, result.stdout) == (0, f"package=packages/{name}\nnative={native}\n")


@pytest.mark.parametrize("tag", ["lstm-ops-v0.0.1", "lstm-v0.1.0", "v0.1.0"])
def test_any_other_tag_is_refused(tag):
    result = check(tag)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"got {tag!r}" in result.stderr

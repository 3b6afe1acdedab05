"""What each package says of itself, for a reader or a test run that has only its sdist."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
each_package = pytest.mark.parametrize(
    "package", sorted(ROOT.glob("packages/*")), ids=lambda path: path.name
)


def text_of(path):
    return path.read_text(encoding="utf-8")


def settings_of(folder):
    return tomllib.loads(text_of(folder / "pyproject.toml"))


def prose_of(package):
    return re.sub(r"```.*?```", "", text_of(package / "README.md"), flags=re.DOTALL)


def pythons():
    return ast.literal_eval(re.search(r"^PYTHONS = (.*)", text_of(ROOT / "noxfile.py"), re.M)[1])


@each_package
def test_a_readme_has_no_link_that_an_index_would_break(package):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(package))
    targets = re.findall(r"""(?:\]\(|^ *\[[^\]]+\]: *|\b(?:href|src)=["']?)(\S+)""", prose, re.M)
    assert [target for target in targets if not target.startswith("https://")] == []


@each_package
def test_the_files_that_a_readme_names_are_in_the_repository(package):
    paths = re.findall(r"`((?:docs|packages)/[^`]*)`", prose_of(package))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_package
def test_pytest_has_the_settings_of_the_workspace(package):
    assert settings_of(package)["tool"]["pytest"] == settings_of(ROOT)["tool"]["pytest"]


@each_package
def test_it_declares_and_builds_for_the_pythons_that_are_tested(package):
    settings = settings_of(package)
    classifiers = "\n".join(settings["project"]["classifiers"])
    assert re.findall(r"Python :: (3\.\d+)", classifiers) == pythons()
    assert settings["project"]["requires-python"] == f">={pythons()[0]}"
    if (package / "CMakeLists.txt").exists():
        wanted = [f"cp{version.replace('.', '')}-*" for version in pythons()]
        assert settings["tool"]["cibuildwheel"]["build"] == wanted


def test_the_workflow_runs_every_python():
    workflow = text_of(ROOT / ".github" / "workflows" / "test.yml")
    assert re.findall(r"- python-(3\.\d+)", workflow) == pythons()
    assert sorted(re.findall(r"^ +(3\.\d+)$", workflow, re.M)) == pythons()

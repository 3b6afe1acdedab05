"""Each sdist, unpacked away from the repository, installs and passes its own tests."""

import subprocess
import tarfile

import pytest

PACKAGES = ["spec-core", "parallel-nets", "lstm-ops", "param-store", "fastloader"]

pytestmark = pytest.mark.timeout(1800)  # downloads, compilers and whole suites
each_package = pytest.mark.parametrize("name", PACKAGES)


@pytest.fixture(scope="session")
def sdist_of(builder):
    return builder("*.tar.gz", "--sdist")


@each_package
def test_it_holds_every_file_of_its_tests_and_no_link(name, sdist_of, clone):
    with tarfile.open(sdist_of(name)) as sdist:
        assert [member.name for member in sdist if member.issym() or member.islnk()] == []
        held = {member.name.partition("/")[2] for member in sdist}
    command = ["git", "ls-files", "tests", "examples", "benchmarks"]
    tracked = subprocess.check_output(command, cwd=clone / "packages" / name, text=True)
    wanted = set(tracked.splitlines())
    if name == "fastloader":  # whose tests run no benchmark
        wanted = {file for file in wanted if not file.startswith("benchmarks/")}
    assert wanted
    assert wanted - held == set()


@each_package
def test_its_tests_pass(name, sdist_of, clean, tmp_path):
    environment = clean("uv")
    with tarfile.open(sdist_of(name)) as sdist:
        sdist.extractall(tmp_path / "unpacked", filter="data")
    (source,) = (tmp_path / "unpacked").iterdir()
    shared = [] if name == "spec-core" else [sdist_of("spec-core")]
    environment.run("uv", "pip", "install", *shared, ".", "--group=test", cwd=source)
    environment.run("pytest", "-q", "tests", cwd=source)

"""Each package, installed alone in every documented way, runs its README. See `nox -s wheels`."""

import json
import re
import shlex
import zipfile

import pytest

DISTRIBUTIONS = {
    "spec-core": "spec-core",
    "parallel-nets": "parallel-nets",
    "lstm-ops": "lstm-ops",
    "param-store": "torch-param-store",
    "fastloader": "fastloader",
}
OURS = {*DISTRIBUTIONS.values(), "next-token", "param-store"}
NATIVE = ["parallel-nets", "lstm-ops", "param-store"]
BACKENDS = dict.fromkeys(NATIVE, "package.backend()")
BACKENDS["parallel-nets"] = "['reference', *package._math.kernel.INSTRUCTION_SETS][-1]"
PURE = [name for name in DISTRIBUTIONS if name not in NATIVE]

pytestmark = pytest.mark.timeout(1800)  # downloads and compilers
each_package = pytest.mark.parametrize("name", DISTRIBUTIONS)


def module_of(name):
    return name.replace("-", "_")


def readme(clone, name):
    return (clone / "packages" / name / "README.md").read_text(encoding="utf-8")


def install_line(clone, name):
    return shlex.split(re.search(r"^ *pip install .*", readme(clone, name), re.M)[0], comments=True)


def git_url(clone, name):
    return f"{DISTRIBUTIONS[name]} @ git+{clone.as_uri()}#subdirectory=packages/{name}"


def examples(clone, name):
    blocks = re.findall(r"^```python\n(.*?)^```", readme(clone, name), re.S | re.M)
    assert blocks
    return "\n".join(blocks)


def run_readme(environment, clone, name, *options):
    """Returns what the examples wrote to stderr, and the backend of a native package."""
    blocks = [
        examples(clone, name),
        f"import sys, {module_of(name)} as package",
        "assert package.__file__.startswith(sys.prefix), package.__file__",
        f"print({BACKENDS.get(name)})",
    ]
    (environment.cwd / "example.py").write_text("\n".join(blocks), encoding="utf-8")
    result = environment.run("python", *options, "example.py")
    return result.stderr, result.stdout.split()[-1]


def check_alone(environment, index, name):
    listed = json.loads(environment.run("uv", "pip", "list", "--format=json").stdout)
    installed = {package["name"] for package in listed}
    assert installed & OURS == {"spec-core", DISTRIBUTIONS[name]}
    assert ("grpcio" in installed) == (name == "param-store")
    assert "optree" in index.asked  # so the index would have seen any other look-up too
    assert not index.asked & OURS


def check_works(environment, clone, name):
    stderr, backend = run_readme(environment, clone, name)
    assert re.sub(r".* param-store shard \d+ INFO: .*\n", "", stderr) == ""
    assert (backend in ("baseline", "avx2", "avx512")) == (name in NATIVE)
    if name == "param-store":
        assert "serve" in environment.run("param-store", "--help").stdout


@pytest.fixture(scope="session")
def wheel_of(builder):
    return builder("*.whl")  # given neither --sdist nor --wheel, uv builds from the sdist


@each_package
def test_a_wheel_holds_the_package_and_nothing_else(name, wheel_of, clone):
    with zipfile.ZipFile(wheel_of(name)) as wheel:
        files = {file for file in wheel.namelist() if not file.endswith("/")}
        notices = b"".join(wheel.read(file) for file in files if "/licenses/" in file)
    source = clone / "packages" / name / "src"
    expected = {str(file.relative_to(source)) for file in source.rglob("*") if file.is_file()}
    metadata = {file for file in files if ".dist-info/" in file}
    libraries = {file for file in files if file.endswith(".so")}
    assert files - metadata - libraries == expected
    assert len(libraries) == (name in NATIVE)
    assert f"{module_of(name)}/py.typed" in files
    assert any(file.endswith("/licenses/LICENSE") for file in metadata)
    for holder in (b"Wenzel Jakob", b"Goetghebuer-Planchon"):  # of nanobind, and of its robin-map
        assert (holder in notices) == (name in NATIVE)
    assert any(file.endswith(".proto") for file in files) == (name == "param-store")


@each_package
def test_from_a_wheel_built_from_the_sdist(name, wheel_of, clean, clone, index):
    environment = clean("uv")
    environment.run("uv", "pip", "install", *{wheel_of("spec-core"), wheel_of(name)})
    check_alone(environment, index, name)
    check_works(environment, clone, name)


@each_package
def test_from_git_with_uv(name, clean, clone, index):
    environment = clean("uv")
    environment.run("uv", "pip", "install", git_url(clone, name))  # uv finds spec-core beside it
    check_alone(environment, index, name)
    check_works(environment, clone, name)


@each_package
def test_from_git_with_pip(name, clean, clone, index):
    environment = clean("pip")
    environment.run("pip", "install", *{git_url(clone, "spec-core"), git_url(clone, name)})
    check_alone(environment, index, name)
    check_works(environment, clone, name)
    assert "torch" not in index.asked  # the one that was there is kept


def test_pip_does_look_for_spec_core_when_it_is_not_named(clean, clone, index):
    """Why every pip line names it. Here pip can reach no index but the empty one."""
    environment = clean("pip")
    # All else that it needs, since pip stops at the first name that it cannot find.
    environment.run("uv", "pip", "install", "hatchling", "numpy", "cloudpickle")
    command = ["pip", "install", "--no-build-isolation", clone / "packages/fastloader"]
    environment.run(
        *command, succeeds=False, PIP_INDEX_URL=index.url, PIP_EXTRA_INDEX_URL=index.url
    )
    assert "spec-core" in index.asked


@pytest.mark.parametrize("name", PURE)  # the native ones' lines are run below
def test_the_install_line_of_the_readme(name, clean, clone, index):
    environment = clean("pip")
    environment.run(*install_line(clone, name), cwd=clone)
    check_alone(environment, index, name)
    check_works(environment, clone, name)


@pytest.mark.parametrize("tool", ["pip", "uv"])
@pytest.mark.parametrize("name", NATIVE)
def test_without_a_compiler_and_again_with_one(name, tool, clean, only_tools, clone, index):
    environment = clean(tool)
    line = ["uv"] * (tool == "uv") + install_line(clone, name)
    environment.run(*line, cwd=clone, **only_tools(environment))
    check_alone(environment, index, name)
    # Python itself hides a repeated warning, unless it is told not to.
    stderr, backend = run_readme(environment, clone, name, "-Walways")
    assert backend == "reference"
    processes = 1 + sum(map(int, re.findall(r"LocalCluster\(shards=(\d+)", examples(clone, name))))
    assert len(re.findall(r"RuntimeWarning: \S+ has no native", stderr)) == processes, stderr

    again = {
        "pip": ["--force-reinstall", "--no-deps", "--no-cache-dir"],
        "uv": ["--reinstall-package", DISTRIBUTIONS[name]],
    }
    # No g++ or clang++, one of which built Python: any compiler must do.
    compiler = only_tools(environment, "c++", "as", "ld", "ar", "ranlib", "strip")
    environment.run(*line, *again[tool], cwd=clone, **compiler)
    check_works(environment, clone, name)

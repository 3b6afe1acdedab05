"""A run's directory: what it holds, what it refuses, and sampling from it."""

import dataclasses
import errno
import json
import os
import shutil
from pathlib import Path

import matplotlib.image
import pytest
import safetensors.torch

import param_store
from next_token._base.errors import RunError
from next_token._base.settings import Options, Settings
from next_token._data.corpus import Corpus
from next_token._run import train
from next_token._saving import checkpoint
from next_token._training.trainer import Trainer
from running import invoke, refusal_of, report_of, saved_step

TEXT = b"the cat sat. " * 50
RUN = ("--steps", 8, "--workers", 0)
# Written by release 0.1.0 from TEXT, and stopped after step 100. Never write it again.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "v1" / "run"
VERSION_1_SETTINGS = Settings(steps=120, seed=5, row_width=4, units=8, heads=2)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "cat.txt"
    path.write_bytes(TEXT)
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory, text):
    out = tmp_path_factory.mktemp("runs") / "new" / "run"
    return out, report_of(text, *RUN, "--out", out)


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_run_leaves_a_checkpoint_and_a_plot(finished):
    out, report = finished
    (folder,) = out.glob("step-8-*")
    assert {path.name for path in out.iterdir()} == {".lock", "run.json", "loss.png", folder.name}
    tensors = safetensors.torch.load_file(folder / "tensors.safetensors")
    assert tensors["losses"].tolist() == report["losses"]
    with param_store.connect() as store:
        store.load(folder / "rows")
        assert (len(store.table("ngrams")), store.table("ngrams").step) == (report["rows"], 8)
    assert matplotlib.image.imread(out / "loss.png")[..., :3].std() > 0


@pytest.mark.slow
def test_sample_goes_on_from_the_prompt(finished):
    out, report = finished
    assert invoke("sample", out).stdout == report["sample"] + "\n"
    for prompt, sequel in (("né? the cat s", "at. "), ("sat. the c", "at s")):
        result = invoke("sample", VERSION_1, "--prompt", prompt, "--length", 4)
        assert result.stdout == f"{prompt}{sequel}\n"


@pytest.mark.slow
def test_a_resumed_run_says_where_it_was(out, text, tmp_path):
    said = invoke("train", text, *RUN, "--out", out, "--resume").stderr
    assert f"the run in {out} is already finished after step 8 of 8" in said

    def interrupt(step, loss):
        if step == 4:
            raise KeyboardInterrupt

    options = Options(out=tmp_path / "cut", workers=0, save_every=3)
    with pytest.raises(KeyboardInterrupt):
        train(Corpus(TEXT), Settings(steps=8, seed=0), options, interrupt)
    said = invoke("train", text, *RUN, "--out", options.out, "--resume").stderr
    assert "resumes after step 3 of 8" in said


@pytest.mark.slow
def test_sample_reads_a_stock_run(finished, text, tmp_path):
    result = invoke("train", text, *RUN, "--out", tmp_path, "--stock", "--resume")
    assert "nothing to resume" in result.stderr
    ours, stock = (invoke("sample", out, "--prompt", "x").stdout for out in (finished[0], tmp_path))
    assert stock == ours
    assert invoke("sample", tmp_path, "--prompt", "x", "--seed", 1).stdout != stock


@pytest.mark.parametrize("name", ["run", "stock-run"])
@pytest.mark.slow
def test_a_version_1_checkpoint_resumes(tmp_path, name):
    out = shutil.copytree(VERSION_1.with_name(name), tmp_path / "run")
    settings = dataclasses.replace(VERSION_1_SETTINGS, stock=name == "stock-run")
    assert saved_step(out) == 100
    result = train(Corpus(TEXT), settings, Options(out=out, resume=True))
    assert result.losses[-1] == pytest.approx(0.26909, rel=1e-3)
    assert result.validation_loss == pytest.approx(0.24448, rel=1e-3)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("", "already holds a run; add --resume"),
        ("--resume --seed 7 --steps 30", "steps was 8, and is now 30; seed was 0, and is now 7"),
        ("--resume --stock", "stock was False, and is now True"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(out, text, more, cause):
    before = contents(out)
    assert cause in refusal_of("train", text, *RUN, "--out", out, *more.split())
    assert contents(out) == before


def test_another_text_of_the_same_length_is_refused(out, tmp_path):
    (tmp_path / "rat.txt").write_bytes(TEXT[:-4] + b"ta. ")
    line = refusal_of("train", tmp_path / "rat.txt", *RUN, "--out", out, "--resume")
    assert "the text was 650 bytes with SHA-256" in line


@pytest.mark.parametrize("harm", ["changed", "cut", "deleted"])
@pytest.mark.parametrize(
    "pattern", ["run.json", "*/tensors.safetensors", "*/rows/param-store.json", "*/rows/part-*"]
)
def test_a_damaged_file_is_named_and_nothing_is_overwritten(out, text, pattern, harm):
    file = next(out.glob(pattern))
    data = bytearray(file.read_bytes())
    if harm == "deleted":
        file.unlink()
    else:
        data[data.rindex(b"0") if file.suffix == ".json" else -1] ^= 1
        file.write_bytes(data if harm == "changed" else data[: len(data) // 2])
    before = contents(out)
    assert file.name in refusal_of("sample", out)
    assert file.name in refusal_of("train", text, *RUN, "--out", out, "--resume")
    assert contents(out) == before


def test_a_later_version_is_refused_as_such(out):
    manifest = json.loads((out / "run.json").read_bytes())
    (out / "run.json").write_text(json.dumps(manifest | {"version": 2}))
    assert "has version 2, and this release reads 1" in refusal_of("sample", out)


def test_an_unwritable_directory_is_refused_before_training(out, text, monkeypatch):
    def read_only(path, mode=0o777):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.delattr(Trainer, "steps")
    assert "it is not a directory" in refusal_of("train", text, "--out", text)
    assert "Not a directory" in refusal_of("train", text, "--out", text / "run")
    monkeypatch.setattr(os, "mkdir", read_only)
    line = refusal_of("train", text, *RUN, "--out", out, "--resume")
    assert line == f"next-token: cannot write to {out}: Read-only file system"


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full(path, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    out = shutil.copytree(VERSION_1, tmp_path / "run")
    before = contents(out) | {out / ".lock": b""}
    monkeypatch.setattr(checkpoint, "write_synced", full)
    with pytest.raises(RunError, match=r"cannot write to .*: No space left"):
        train(Corpus(TEXT), VERSION_1_SETTINGS, Options(out=out, resume=True, save_every=1))
    assert contents(out) == before


def test_sample_follows_a_checkpoint_that_is_replaced_while_it_reads(out, monkeypatch):
    load = checkpoint._load

    def replace_first(*arguments):
        monkeypatch.undo()
        shutil.rmtree(out)
        shutil.copytree(VERSION_1, out)
        return load(*arguments)

    monkeypatch.setattr(checkpoint, "_load", replace_first)
    assert invoke("sample", out).stdout == invoke("sample", VERSION_1).stdout

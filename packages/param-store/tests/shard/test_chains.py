"""Deltas, and the chains that they form."""

import json
import random
import shutil
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

import contents
import param_store as ps
from helpers import FIXTURES, train
from param_store._connection import snapshots
from param_store._launch.cli import main
from param_store._protocol.message import Message
from param_store._protocol.requests import Dump, Request
from param_store._shard import manifest, tracking
from spec_core import files

FULL_SAVE = "will be a full save, since the shards cannot compare"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(files, "sync", lambda _: None)


def ids_in(path, erased=False):
    shards = contents.manifest(path)["content"]["shards"]
    parts = [p for shard in shards for p in shard["parts"] if p.get("erased", False) == erased]
    found = [safetensors.torch.load_file(path / part["file"])["ids"] for part in parts]
    return sorted(key for ids in found for key in ids.tolist())


def three_links(store, root):
    table = store.table("t", 2)
    for step, (name, base) in enumerate([("a", None), ("b", root / "a"), ("c", root / "b")]):
        table.push(torch.arange(10 * step, 40), torch.ones(40 - 10 * step, 2))
        table.delete([step])
        store.save(root / name, base=base)
    return table


def grow_a_tree(store, root, seed):
    """Each save has some earlier one for its base, and changes go on while it is written."""
    rng, states = random.Random(seed), []
    for index in range(10):
        contents.churn(store, 100 * seed + index, 10, manage=index > 0)
        base = root / str(rng.choice([index - 1, rng.randrange(index)])) if index else None
        states.append(contents.of(store))
        store.save(root / str(index), base=base, wait=False)
    store.save(root / "last")
    return states


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("backend_name", ["reference", "baseline"])
def test_every_link_loads_bit_for_bit(use_backend, backend_name, tmp_path, monkeypatch, seed):
    use_backend(backend_name)
    monkeypatch.setattr("param_store._shard.table.CHUNK_BYTES", 400)
    for index, expected in enumerate(grow_a_tree(ps.connect(), tmp_path, seed)):
        assert contents.manifest(tmp_path / str(index))["version"] == (2 if index else 1)
        assert contents.saved(tmp_path / str(index)) == expected


@pytest.mark.filterwarnings("ignore:load replaces the whole store")
def test_chains_move_between_shard_counts_and_directories(local, remote, tmp_path):
    for seed, (source, target) in enumerate([(remote, local), (local, remote)]):
        states = grow_a_tree(source, tmp_path / "here", seed)
        moved = (tmp_path / "here").rename(tmp_path / f"moved-{seed}")
        for index, expected in enumerate(states):
            target.load(moved / str(index))
            assert contents.of(target) == expected


def test_a_delta_holds_only_what_was_written_deleted_or_evicted(store, tmp_path):
    table = store.table("t", 2, max_idle_steps=3)
    table.pull([7])
    table.push(torch.arange(100, 200), torch.ones(100, 2))
    store.save(tmp_path / "a")
    table.assign([101], torch.zeros(1, 2))
    table.pull([102, 300])
    table.delete([103, 999])
    for _ in range(2):
        table.push([104], torch.ones(1, 2))
    store.save(tmp_path / "b", base=tmp_path / "a")
    assert (ids_in(tmp_path / "b"), ids_in(tmp_path / "b", True)) == ([101, 104, 300], [7, 103])
    store.save(tmp_path / "c", base=tmp_path / "b")
    assert ids_in(tmp_path / "c") == ids_in(tmp_path / "c", True) == []
    assert contents.saved(tmp_path / "c") == contents.of(store)
    store.save(tmp_path / "full")
    assert 103 not in ids_in(tmp_path / "full") + ids_in(tmp_path / "full", True)


def test_a_delta_holds_its_instant_while_rows_move(local, tmp_path, monkeypatch):
    monkeypatch.setattr("param_store._shard.table.CHUNK_BYTES", 240)
    (table := local.table("t", 2)).pull(torch.arange(100))
    list(local._client.dump(0, save="a"))
    table.push([5, 50, 98, 99], torch.ones(4, 2))
    expected = table.pull([5, 50, 98, 99]).tolist()
    next(dump := local._client.dump(0, save="b", base="a"))
    table.delete([0, 1, 50])
    table.push([5, 6, 99, 200], torch.ones(4, 2))
    (chunk,) = dump
    found = sorted(zip(chunk.arrays[0].tolist(), chunk.arrays[2].tolist(), strict=True))
    assert found == list(zip([5, 50, 98, 99], expected, strict=True))


def test_a_table_that_lost_too_many_rows_to_list_is_written_whole(local, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "_MIN_ERASED", 4)
    (table := local.table("t", 2)).pull(torch.arange(40))
    local.table("u", 2).pull([-1])
    local.save(tmp_path / "a")
    table.delete(torch.arange(6))
    local.save(tmp_path / "b", base=tmp_path / "a")
    table.delete(torch.arange(6, 12))
    for name, base, written in (("c", "b", []), ("d", "a", list(range(12, 40)))):
        local.save(tmp_path / name, base=tmp_path / base)
        assert ids_in(tmp_path / name) == written
        assert contents.saved(tmp_path / name) == contents.of(local)


def test_epochs_wrap_around(local, tmp_path):
    bases = local._client.transport._handler._engine.bases
    (table := local.table("t", 2)).pull(torch.arange(9))
    local.save(tmp_path / "old")
    bases._epoch = tracking.EPOCHS - 3
    local.save(tmp_path / "0")
    for index in range(1, 7):
        table.push([index], torch.ones(1, 2))
        local.save(tmp_path / str(index), base=tmp_path / str(index - 1))
        assert contents.saved(tmp_path / str(index)) == contents.of(local)
    assert ids_in(tmp_path / "6") == [6]
    with pytest.warns(RuntimeWarning, match=FULL_SAVE):
        local.save(tmp_path / "new", base=tmp_path / "old")


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("cause", ["load", "another store"])
def test_a_base_that_cannot_be_compared_gives_a_full_save(store, tmp_path, cause, wait):
    train(store.table("t", 2))
    (store if cause == "load" else ps.connect()).save(tmp_path / "a")
    if cause == "load":
        store.load(tmp_path / "a")
    with pytest.raises(RuntimeWarning, match=FULL_SAVE):  # as an error, it stops the save
        store.save(tmp_path / "b", base=tmp_path / "a", wait=wait)
    store._client.await_save()
    assert not (tmp_path / "b" / "param-store.json").exists()
    with pytest.warns(RuntimeWarning, match=FULL_SAVE) as said:
        store.save(tmp_path / "b", base=tmp_path / "a", wait=wait)
    assert said[0].filename == __file__
    store.save(tmp_path / "c", base=tmp_path / "b")
    shutil.rmtree(tmp_path / "a")
    assert [contents.manifest(tmp_path / name)["version"] for name in "bc"] == [1, 2]
    assert contents.saved(tmp_path / "c") == contents.of(store)


def test_one_restarted_shard_makes_the_whole_save_full(durable_pair, tmp_path):
    addresses, restart = durable_pair
    with ps.connect(addresses) as store:
        table = three_links(store, tmp_path)
        restart(1)
        with pytest.warns(RuntimeWarning, match=FULL_SAVE):
            store.save(tmp_path / "d", base=tmp_path / "c")
        assert ids_in(tmp_path / "d") == table.ids().tolist()


@pytest.mark.parametrize("link", "ab")
@pytest.mark.parametrize("harm", ["remove", "replace", "manifest", "part", "remove part"])
def test_a_broken_link_is_refused_by_name(local, tmp_path, link, harm):
    three_links(local, tmp_path)
    expected, folder = contents.of(local), tmp_path / link
    file = max(folder.glob("*.safetensors")) if "part" in harm else folder / "param-store.json"
    if harm == "replace":
        local.save(folder)
    elif "remove" in harm:
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises((ValueError, FileNotFoundError), match=f"^{file} "):
        local.load(tmp_path / "c")
    with pytest.raises(SystemExit, match=str(file)):
        main(["inspect", str(tmp_path / "c")])
    if harm != "part":
        with pytest.raises((ValueError, FileNotFoundError), match=f"^{file} "):
            local.save(tmp_path / "d", base=tmp_path / "c")
    assert contents.of(local) == expected


@pytest.mark.parametrize("name", ["a", "b", "c", "alias", "c/../a"])
def test_saving_over_a_link_of_the_chain_is_refused(local, tmp_path, name):
    three_links(local, tmp_path)
    (tmp_path / "alias").symlink_to("b")
    with pytest.raises(ValueError, match="must not be the base or an earlier link"):
        local.save(tmp_path / name, base=tmp_path / "c")
    with pytest.raises(TypeError, match="base must be the path"):
        local.save(tmp_path / "d", base=3)
    assert contents.saved(tmp_path / "c") == contents.of(local)


def test_inspect_export_and_one_table_read_a_chain(store, tmp_path, capsys):
    table = three_links(store, tmp_path)
    main(["inspect", str(tmp_path / "c")])
    assert "37 x 2" in (said := capsys.readouterr()).out
    assert said.err.splitlines() == [
        f"param-store: {tmp_path / 'c'} is a delta, and needs {tmp_path / 'b'}, {tmp_path / 'a'}"
    ]
    main(["export", str(tmp_path / "c"), "--table=t", f"--out={tmp_path / 'out'}"])
    exported = safetensors.torch.load_file(tmp_path / "out")
    assert sorted(exported["ids"].tolist()) == list(range(3, 40))
    assert torch.equal(table.pull(exported["ids"]), exported["rows"])
    (other := ps.connect()).load(tmp_path / "c", tables=["t"])
    assert contents.of(other) == contents.of(store)


def test_the_stored_chain_and_directory_still_open(backend):
    expected = safetensors.torch.load_file(FIXTURES / "chain-v2" / "expected.safetensors")
    for path in ("second", "shard"):
        (store := ps.connect()).load(FIXTURES / "chain-v2" / path)
        assert torch.equal(store.table("t").ids(), expected["ids"])
        assert torch.equal(store.table("t").pull(expected["ids"]), expected["rows"])


def test_a_step_too_large_for_a_record_is_refused(local):
    (table := local.table("t", 2)).pull([1])
    taken = snapshots.take(local._client, "t")
    for step in (2**46, -(2**46)):
        taken.stored.touched[:] = step
        snapshots.restore(local._client, taken)
        assert snapshots.take(local._client, "t").stored.touched.tolist() == [step]
    taken.stored.touched[:] = 2**47
    with pytest.raises(ValueError, match="touched of table 't' must be steps up to"):
        snapshots.restore(local._client, taken)
    assert len(table) == 1


JUNK = [None, True, -1, 2**70, 1.5, "", "..", "\0", "x" * 5000, [], [[]], [["t"]], {}, {"a": 1}]


def places(value):
    """Every container in some JSON, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_fuzzed_manifests_with_sound_checksums_load_or_are_refused(local, tmp_path):
    three_links(local, tmp_path)
    rng, file, refused = random.Random(0), tmp_path / "c" / "param-store.json", 0
    text, expected = file.read_text(), contents.of(local)
    for _ in range(600):
        data = json.loads(text)
        holder, key = rng.choice(list(places(data["content"])))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(JUNK)
        file.write_text(json.dumps(data | {"sha256": manifest.digest_of(data["content"])}))
        try:
            with warnings.catch_warnings(action="ignore"):
                local.load(tmp_path / "c")
        except (ValueError, FileNotFoundError):
            refused += 1
            assert contents.of(local) == expected
        else:
            file.write_text(text)
            with warnings.catch_warnings(action="ignore"):
                local.load(tmp_path / "c")
    assert refused > 400


def test_fuzzed_bytes_of_a_chain_are_refused_or_change_nothing(local, tmp_path):
    three_links(local, tmp_path)
    rng, expected = random.Random(0), contents.of(local)
    for file in rng.choices(sorted(tmp_path.glob("*/pa*")), k=300):
        data = bytearray(whole := file.read_bytes())
        start = rng.randrange(len(data))
        data[start : start + rng.choice([0, 1, 1, 9, 10**6])] = rng.randbytes(rng.randrange(3))
        file.write_bytes(data)
        try:
            local.load(tmp_path / "c")
        except ValueError as error:
            assert str(file) in str(error)  # noqa: PT017
        assert contents.of(local) == expected
        file.write_bytes(whole)


@pytest.mark.parametrize("key", ["save", "base"])
def test_a_dumps_fields_are_checked(key):
    for junk in JUNK:
        if not isinstance(junk, str):
            with pytest.raises(ValueError, match=f"field '{key}' must be of type str"):
                Request.from_message(Message({key: junk}), Dump)
    for message in (Message({key: "a", "only": "t"}), Message({key: "a"}, [np.zeros(1)])):
        with pytest.raises(ValueError, match=r"cannot go with|more tensors"):
            Request.from_message(message, Dump)

"""Reading checkpoints. A delta is read with its base, and so on back to a full one."""

import hashlib
import json
import os
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from param_store._base.arrays import Array
from param_store._base.settings import Settings
from param_store._kernels import choice as kernels
from param_store._protocol.message import need
from param_store._protocol.requests import Chunk
from param_store._shard import safetensors
from param_store._shard.manifest import DELTA, FORMAT, FULL, MANIFEST, OWN_FILE, digest_of

_Key: TypeAlias = tuple[str, bool]  # a table, and whether its waiting ids are meant


class Link:
    """One sound manifest."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            manifest = json.loads(file.read_bytes())
            kind, version = manifest["format"], manifest["version"]
            is_known = version in (FULL, DELTA)
            sound = not is_known or digest_of(manifest["content"]) == manifest["sha256"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{file} is damaged: it is not a manifest") from None
        if kind != FORMAT or not sound:
            raise ValueError(f"{file} is damaged: its checksum or format does not match")
        if not is_known:
            raise ValueError(
                f"{file} has version {version!r}, and this release reads {FULL} and {DELTA}"
            )
        self.digest: str = manifest["sha256"]
        self.base: tuple[Path, str] | None = None  # its manifest, and that one's digest
        self.parts: list[dict[_Key, list[dict[str, Any]]]] = []  # for each shard
        self.patched: list[set[_Key]] = []
        try:
            self._read(manifest["content"], is_delta=version == DELTA)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} is damaged: {error}") from None

    def _read(self, content: Any, *, is_delta: bool) -> None:
        self.save_id = need(content, "save_id", str)
        self.shards: list[dict[str, Any]] = need(content, "shards", list)
        if not self.shards or ("base" in content) != is_delta:
            raise ValueError("it must have some shard, and a base if and only if it is a delta")
        if is_delta:
            place = self.file.parent.resolve() / need(content["base"], "path", str)
            self.base = Path(os.path.normpath(place)), need(content["base"], "sha256", str)
        self.layout = [(need(s, "shard", int), need(s, "num_shards", int)) for s in self.shards]
        for shard in self.shards:
            _check_description(shard)
            self.parts.append({})
            for part in need(shard, "parts", list):
                if not OWN_FILE.fullmatch(need(part, "file", str)):
                    raise ValueError(f"it names a foreign file, {part['file']!r}")
                need(part, "sha256", str)
                key = need(part, "table", str), need(part, "waiting", bool)
                need(shard["tables"], key[0], dict)
                self.parts[-1].setdefault(key, []).append(part)
            self.patched.append(set(map(_key, need(shard, "patched", list) if is_delta else ())))

    def files(self) -> list[Path]:
        return [self.file.parent / part["file"] for s in self.shards for part in s["parts"]]

    def tensors(self, part: dict[str, Any]) -> dict[str, Array]:
        require_part(file := self.file.parent / part["file"])
        data = file.read_bytes()
        if hashlib.sha256(data).hexdigest() != part["sha256"]:
            raise ValueError(f"{file} is damaged: its checksum does not match")
        tensors = safetensors.read(data)
        names = {"ids"} if part.get("erased") else {"ids", "touched", "rows", "slots"}
        if tensors.keys() != names or tensors["ids"].dtype != np.int64 or tensors["ids"].ndim != 1:
            raise ValueError(f"{file} is damaged: it must hold {sorted(names)}, with int64 ids")
        return tensors


def _check_description(shard: dict[str, Any]) -> None:
    for name, table in need(shard, "tables", dict).items():
        if Settings.from_json(need(table, "settings", dict)).name != name:
            raise ValueError(f"the settings of {name!r} have another name")
        for count in ("step", "rows", "waiting", "evicted_idle", "evicted_full"):
            need(table, count, int)
    if not all(isinstance(note, int) for note in need(shard, "notes", dict).values()):
        raise ValueError("its notes must be ints")


def _key(entry: Any) -> _Key:
    match entry:
        case [str(table), bool(waiting)]:
            return table, waiting
    raise ValueError(f"'patched' must list tables, each with a flag, got {entry!r:.100}")


def require_part(file: Path) -> None:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing, so the checkpoint is incomplete")


def require_whole(file: Path) -> None:
    """Notices a part that is cut short, without the cost of its checksum."""
    require_part(file)
    if not safetensors.has_its_length(file):
        raise ValueError(f"{file} is damaged: its length does not match its header")


class Reader:
    """A checkpoint whose manifests are sound. Each part is checked as it is read."""

    def __init__(self, path: Path) -> None:
        self.path, file = path, path / MANIFEST
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, so {path} holds no complete checkpoint")
        self.links = [link := Link(file)]  # the newest first
        while link.base is not None:  # which cannot loop, since each digest covers the next
            file, digest = link.base
            if not os.path.isfile(file):
                raise FileNotFoundError(f"{file} is missing, and is the base of {link.file}")
            base = Link(file)
            if base.digest != digest or base.layout != link.layout:
                raise ValueError(f"{file} was replaced, and is no longer the base of {link.file}")
            self.links.append(link := base)
        self.save_id, self.shards = self.links[0].save_id, self.links[0].shards

    def chunks(self, tables: Container[str] | None = None) -> Iterator[Chunk]:
        """Those of all tables, or of these. Each id comes once, from the last link that has it."""
        newest = self.links[0]
        for shard, parts in enumerate(newest.parts):
            for key in [*parts, *sorted(newest.patched[shard] - parts.keys())]:
                if tables is None or key[0] in tables:
                    yield from self._merged(shard, key)

    def _merged(self, shard: int, key: _Key) -> Iterator[Chunk]:
        settled = kernels.make_map(1)  # the ids that later links have written or erased
        for link in self.links:
            is_patch, found = key in link.patched[shard], []
            for part in link.parts[shard].get(key, ()):
                tensors = link.tensors(part)
                ids = np.array(tensors["ids"])
                if is_patch:
                    found.append(ids)
                if part.get("erased"):
                    continue
                if len(settled) and (stale := kernels.contains(settled, ids)).any():
                    tensors = {name: tensor[~stale] for name, tensor in tensors.items()}
                if len(tensors["ids"]):
                    yield Chunk(key[0], key[1], **tensors)
            if not is_patch:
                return
            for ids in found:
                settled.reserve(len(ids))
                settled.create(ids, 0)

"""Checkpoints: a directory of safetensors parts, and a manifest that names them.

Each save writes its parts under fresh names, syncs them, and then replaces the manifest in one
rename. Until that rename the previous checkpoint is whole; after it, the old parts are deleted.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from param_store._base.arrays import raw_bytes
from param_store._base.interrupts import ensure
from param_store._protocol.message import Message
from param_store._protocol.requests import Chunk
from param_store._shard import safetensors
from param_store._shard.lock import DirectoryLock
from spec_core import files

MANIFEST = "param-store.json"
VERSION = 1

_FORMAT = "param-store checkpoint"
_OWN_FILE = re.compile(r"part-[0-9a-f]{16}-(\d+\.safetensors|manifest)")


class Writer:
    """`begin`, `add` each shard's dump, `prepare`, `commit`. Closing sooner leaves no part."""

    def __init__(self, path: Path, save_id: str | None = None) -> None:
        self.path, self.save_id = path, secrets.token_hex(8) if save_id is None else save_id
        self._prefix = f"part-{secrets.token_hex(8)}-"
        self.shards: list[dict[str, Any]] = []
        self._count = 0
        self._prepared = False
        self._lock = DirectoryLock(path)

    def begin(self) -> None:
        files.make_directory(self.path)
        self._lock.acquire("is being written by another save")

    def add(self, dump: Iterable[Message], **extra: Any) -> None:
        messages = iter(dump)
        description, parts = next(messages).header, []
        for message in messages:
            name = f"{self._prefix}{self._count}.safetensors"
            self._count += 1
            arrays = Chunk.read(message.header, message.arrays[::-1]).arrays
            # Wider dtypes go first, which keeps every tensor aligned.
            arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))
            header = safetensors.header({k: (v.dtype, v.shape) for k, v in arrays.items()})
            body = [raw_bytes(array) for array in arrays.values()]
            files.write_synced(self.path / name, header, *body)
            digest = hashlib.sha256(header)
            for piece in body:
                digest.update(piece)
            parts.append(message.header | {"file": name, "sha256": digest.hexdigest()})
        self.shards.append(description | extra | {"parts": parts})

    def prepare(self) -> None:
        """Writes the last bytes, so that `commit` needs no more space."""
        content = json.loads(json.dumps({"save_id": self.save_id, "shards": self.shards}))
        manifest = {"format": _FORMAT, "version": VERSION, "sha256": _digest(content)}
        text = json.dumps(manifest | {"content": content}, indent=1)
        files.write_synced(self.path / f"{self._prefix}manifest", text.encode())
        files.sync_directory(self.path)
        self._prepared = True

    def commit(self) -> None:
        os.replace(self.path / f"{self._prefix}manifest", self.path / MANIFEST)
        files.sync_directory(self.path)
        self._delete(own=False)

    @property
    def committed(self) -> bool:
        # The disk knows whether the rename happened, even if an interrupt came just after it.
        return self._prepared and not (self.path / f"{self._prefix}manifest").exists()

    def close(self) -> None:
        """Safe to repeat."""
        ensure(self._discard, self._lock.release)

    def _discard(self) -> None:
        if not self.committed:
            self._prepared = False
            with contextlib.suppress(OSError):  # the directory may never have been made
                self._delete(own=True)

    def _delete(self, *, own: bool) -> None:
        for name in os.listdir(self.path):
            if _OWN_FILE.fullmatch(name) and name.startswith(self._prefix) == own:
                with contextlib.suppress(OSError):
                    (self.path / name).unlink()

    def write(self, dumps: Iterable[Iterable[Message]], **extra: Any) -> None:
        """A whole save."""

        def work() -> None:
            self.begin()
            for dump in dumps:
                self.add(dump, **extra)
            self.prepare()
            self.commit()

        ensure(work, self.close)


class Reader:
    """A checkpoint whose manifest is sound. Each part is checked as it is read."""

    def __init__(self, path: Path) -> None:
        self.path, file = path, path / MANIFEST
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, so {path} holds no complete checkpoint")
        try:
            manifest = json.loads(file.read_bytes())
            kind, version = manifest["format"], manifest["version"]
            sound = version != VERSION or _digest(manifest["content"]) == manifest["sha256"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{file} is damaged: it is not a manifest") from None
        if kind != _FORMAT or not sound:
            raise ValueError(f"{file} is damaged: its checksum or format does not match")
        if version != VERSION:
            raise ValueError(f"{file} has version {version!r}, and this release reads {VERSION}")
        self.save_id: str = manifest["content"]["save_id"]
        self.shards: list[dict[str, Any]] = manifest["content"]["shards"]

    def chunks(self, tables: Container[str] | None = None) -> Iterator[Chunk]:
        """Those of all tables, or of these."""
        for part in (part for shard in self.shards for part in shard["parts"]):
            if tables is not None and part["table"] not in tables:
                continue
            if not _OWN_FILE.fullmatch(part["file"]):
                raise ValueError(f"{self.path / MANIFEST} names a foreign file, {part['file']!r}")
            file = self.path / part["file"]
            if not file.is_file():
                raise FileNotFoundError(f"{file} is missing, so the checkpoint is incomplete")
            data = file.read_bytes()
            if hashlib.sha256(data).hexdigest() != part["sha256"]:
                raise ValueError(f"{file} is damaged: its checksum does not match")
            yield Chunk(part["table"], part["waiting"], **safetensors.read(data))


def _digest(content: Any) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()

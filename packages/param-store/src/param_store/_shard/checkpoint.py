"""Writing checkpoints: a directory of safetensors parts, and a manifest that names them.

Each save writes its parts under fresh names, syncs them, and then replaces the manifest in one
rename. Until that rename the previous checkpoint is whole; after it, the old parts are deleted.
"""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from param_store._base.arrays import raw_bytes
from param_store._base.interrupts import ensure
from param_store._protocol.message import Message
from param_store._protocol.requests import Chunk
from param_store._shard import safetensors
from param_store._shard.chain import Reader
from param_store._shard.lock import DirectoryLock
from param_store._shard.manifest import DELTA, FORMAT, FULL, MANIFEST, OWN_FILE, digest_of
from spec_core import files


class Writer:
    """`begin`, `add` each shard's dump, `prepare`, `commit`. Closing sooner leaves no part.

    With a `base`, the dumps are deltas. A base in this same directory stays there.
    """

    def __init__(self, path: Path, save_id: str | None = None, base: Reader | None = None) -> None:
        self.path, self.save_id = path, secrets.token_hex(8) if save_id is None else save_id
        self.base = base
        self._prefix = f"part-{secrets.token_hex(8)}-"
        self.shards: list[dict[str, Any]] = []
        self._inherited: set[str] = set()  # the files here that the base needs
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
            if message.header.get("erased"):
                arrays = {"ids": message.arrays[0]}
            else:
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
        if self.base is not None:
            content["base"] = {"path": self._link(self.base), "sha256": self.base.links[0].digest}
        version = FULL if self.base is None else DELTA
        manifest = {"format": FORMAT, "version": version, "sha256": digest_of(content)}
        text = json.dumps(manifest | {"content": content}, indent=1)
        files.write_synced(self.path / f"{self._prefix}manifest", text.encode())
        files.sync_directory(self.path)
        self._prepared = True

    def _link(self, base: Reader) -> str:
        """The path from here to the base's manifest, which is copied if ours will replace it."""
        here, there = self.path.resolve(), base.path.resolve()
        if here != there:
            return os.path.relpath(there / MANIFEST, here)
        self._inherited = {file.name for link in base.links for file in (link.file, *link.files())}
        files.write_synced(here / f"{self._prefix}base", (here / MANIFEST).read_bytes())
        return f"{self._prefix}base"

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
        for name in set(os.listdir(self.path)) - self._inherited:
            if OWN_FILE.fullmatch(name) and name.startswith(self._prefix) == own:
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

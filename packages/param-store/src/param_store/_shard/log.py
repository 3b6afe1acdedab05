"""The write-ahead log: an 8-byte magic that holds the version, then framed messages.

A frame is the message's length (8 bytes), its CRC-32 (4), the CRC-32 of those 12 bytes (4), and
the message. A record reaches the operating system before its change is applied, so a killed
process can leave only its last record torn, and that one was never acknowledged.
"""

import os
import shutil
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from param_store._protocol.message import Message
from spec_core import files

_MAGIC = b"PSLOG\x00\x01\x00"
_FRAME = struct.Struct("<QII")
_COPY_BYTES = 2**22
_SECTOR_BYTES = 512  # the least that a disk writes or loses


class Scan:
    """Yields a log's records, up to a tail that a kill or a power cut could have left.

    It refuses any other damage, and changes nothing.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = len(_MAGIC)  # up to the end of the last record yielded
        self.damaged = False  # whether the tail is worse than a record that was cut short

    def __iter__(self) -> Iterator[Message]:
        end = self.path.stat().st_size
        with open(self.path, "rb") as file:
            if (magic := file.read(len(_MAGIC))) != _MAGIC:
                if any(magic) and not _MAGIC.startswith(magic):
                    raise ValueError(f"{self.path} is damaged, or is not a log of version 1")
                self.size, self.damaged = 0, True
                return
            while len(frame := file.read(_FRAME.size)) == _FRAME.size:
                length, checksum, frame_checksum = _FRAME.unpack(frame)
                framed = zlib.crc32(frame[:12]) == frame_checksum
                if framed and length > end - file.tell():
                    break
                if not framed or zlib.crc32(data := file.read(length)) != checksum:
                    stop = file.tell()
                    if not (_only_zeros_follow(file) or _has_hole(file, self.size, stop)):
                        raise ValueError(
                            f"{self.path} is damaged at byte {self.size}; truncate it to that "
                            "size to start without the changes from there on"
                        )
                    self.damaged = True
                    break
                self.size = file.tell()
                yield Message.decode(data)

    def keep_copy(self, copy: Path) -> None:
        """Zeros in a record can pass for a hole, and the rest may then be worth repairing."""
        shutil.copyfile(self.path, copy)
        with open(copy, "rb") as file:
            files.sync(file.fileno())
        files.sync_directory(copy.parent)


class Log:
    """Appends to the file. Given the `size` that a `Scan` reached, it first cuts off the rest."""

    def __init__(self, path: Path, size: int | None = None, *, sync_each: bool = False) -> None:
        if size == 0 or not path.exists():
            size = None
            files.write_synced(path.with_suffix(".new"), _MAGIC)
            os.replace(path.with_suffix(".new"), path)
            files.sync_directory(path.parent)
        self.path, self._sync_each = path, sync_each
        self._descriptor = os.open(path, os.O_RDWR)
        self.failure: Exception | None = None  # why it cannot be trusted until it is trimmed
        self._appended = self._synced = 0
        self._detached = False  # whether `path` may name another file than the open one
        self.size, self._ragged = path.stat().st_size if size is None else size, True
        self.cut(self.size)

    def append(self, record: Message) -> None:
        """Adds the record. After any exception, `cut` the log back to the size that it had."""
        self._require_trusted()
        pieces, checksum = record.pieces(), 0
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
        frame = struct.pack("<QI", sum(map(len, pieces)), checksum)
        pieces[0] = frame + struct.pack("<I", zlib.crc32(frame)) + pieces[0]
        end = self.size
        try:
            if self._ragged:
                self.cut(end)
            for piece in pieces:
                rest = memoryview(piece)
                while rest:
                    written = os.pwrite(self._descriptor, rest, end)
                    rest, end = rest[written:], end + written
            if self._sync_each:
                self._sync()
            else:
                self._appended += 1
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self.size = end

    def _require_trusted(self) -> None:
        if self.failure is not None:
            raise OSError(f"{self.path} cannot be trusted until a save succeeds: {self.failure}")

    def cut(self, size: int) -> None:
        """Drops what follows `size`. If that fails, the next `append` tries again first."""
        self.size, self._ragged = size, True
        os.ftruncate(self._descriptor, size)
        self._ragged = False

    def sync(self) -> None:
        """May run beside `append`."""
        if (appended := self._appended) != self._synced:
            self._sync()
            self._synced = appended

    def _sync(self) -> None:
        try:
            files.sync(self._descriptor)
        except OSError as error:
            # The kernel may have dropped the pages, and a second fsync would not say so.
            self.failure = OSError(error.errno, error.strerror)
            raise

    def trim(self) -> None:
        """Empties the log, once a checkpoint holds all of it."""
        if self._detached:
            self._reopen()
        self.cut(len(_MAGIC))
        self._sync()
        self.failure = None

    def continue_in(self, tail: "Tail") -> None:
        """Completes `tail`, and makes it the log."""
        self._require_trusted()
        tail.copy(self.size)
        try:
            self._detached = True
            os.replace(tail.path, self.path)
            self._reopen()
            self.size = tail.size
        except BaseException:
            self.failure = OSError("it was being shortened, and that did not finish")
            raise

    def _reopen(self) -> None:
        """Keeps the descriptor's number, since a `sync` may be using it."""
        with open(self.path, "r+b") as file:
            os.dup2(file.fileno(), self._descriptor, inheritable=False)
        files.sync_directory(self.path.parent)
        self._detached = False

    def close(self) -> None:
        os.close(self._descriptor)


class Tail:
    """A new log of another's records from byte `start` on, copied while that one still grows."""

    def __init__(self, log: Path, start: int) -> None:
        self.path, self.size = log.with_suffix(".new"), 0
        self._log, self._copied = log, start
        # Open until `close`, so that freeing the old log's blocks holds up no change.
        self._source: BinaryIO | None = None

    def copy(self, end: int) -> int:
        """Takes the records up to byte `end` to the disk. Returns how many bytes were new."""
        if self._source is None:
            self._source = open(self._log, "rb", buffering=0)  # noqa: SIM115
            self.size = self.path.write_bytes(_MAGIC)
        count = end - self._copied
        with open(self.path, "ab") as file:
            while self._copied < end:
                size = min(_COPY_BYTES, end - self._copied)
                if not (block := os.pread(self._source.fileno(), size, self._copied)):
                    raise OSError(f"{self._log} ends at byte {self._copied}, before {end}")
                self._copied += file.write(block)
            file.flush()
            files.sync(file.fileno())
        self.size += count
        return count

    def close(self) -> None:
        """Safe to repeat."""
        if self._source is not None:
            self._source.close()
        self.path.unlink(missing_ok=True)


def _only_zeros_follow(file: BinaryIO) -> bool:
    """A power cut can leave a file longer than what reached the disk."""
    while block := file.read(2**20):
        if block.count(0) != len(block):
            return False
    return True


def _has_hole(file: BinaryIO, start: int, stop: int) -> bool:
    """Whether the record there has zeros for a sector, which a later one overtook to the disk.

    The sector in which the record starts may have reached the disk without it.
    """
    file.seek(start)
    while (place := file.tell()) < stop and (
        sector := file.read(_SECTOR_BYTES - place % _SECTOR_BYTES)
    ):
        if sector.count(0) == len(sector):
            return True
    return False

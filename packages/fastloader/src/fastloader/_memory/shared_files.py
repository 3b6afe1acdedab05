"""Shared memory without a name: it vanishes with the last process that holds it."""

import contextlib
import ctypes
import mmap
import os
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from fastloader._memory.layouts import Bytes

# Python's mmap keeps a descriptor open for each mapping, which kept batches would use up.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
# Not `os.memfd_create`, which a Python that was built for an old glibc lacks, as conda-forge's is.
_memfd_create = getattr(_libc, "memfd_create", None)
_MFD_CLOEXEC = 1
_MAP_FAILED = ctypes.c_void_p(-1).value
_ZEROS_BYTES = 1 << 20


class Descriptor:
    """An open file descriptor that closes with its owner and can be handed to a new process."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.close = weakref.finalize(self, os.close, fd)
        self.close.atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (DupFd(self.fd),)


def _adopt(duplicate: Any) -> Descriptor:
    fd = duplicate.detach()
    os.set_inheritable(fd, False)
    return Descriptor(fd)


class SharedFile:
    """A `memfd`, which the size of /dev/shm does not limit, or else an unlinked temporary file."""

    def __init__(self) -> None:
        fd = _memfd_create(b"fastloader", _MFD_CLOEXEC) if _memfd_create else -1
        self._on_disk = fd < 0
        if self._on_disk:
            with tempfile.TemporaryFile(prefix="fastloader") as file:
                fd = os.dup(file.fileno())
        self.descriptor = Descriptor(fd)
        self._size = 0

    def grow(self, nbytes: int) -> tuple[int, int]:
        """Appends room for `nbytes`. Returns its offset and size, or raises OSError."""
        offset = self._size
        end = offset + -(-nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        try:
            # Writing claims the blocks now, so that a full disk is an error and not a SIGBUS.
            at = offset
            while self._on_disk and at < end:
                at += os.pwrite(self.descriptor.fd, bytes(min(_ZEROS_BYTES, end - at)), at)
            os.ftruncate(self.descriptor.fd, end)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self.descriptor.fd, offset)
            raise
        self._size = end
        return offset, end - offset

    def whole(self) -> memoryview:
        return self.map(0, self._size).data

    def map(self, offset: int, size: int) -> Bytes:
        """The bytes of a range, which stay mapped for as long as any view of them lives."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, size, access, mmap.MAP_SHARED, self.descriptor.fd, offset)
        if address == _MAP_FAILED:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
        return np.asarray(Mapped(address, size))


class Mapped:
    """A mapped range, which every view of it keeps alive."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size
        _MAPPED[address] = self
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


_MAPPED: weakref.WeakValueDictionary[int, Mapped] = weakref.WeakValueDictionary()


def mapping_at(address: int) -> Mapped | None:
    for reference in _MAPPED.valuerefs():  # a copy, since another thread may be mapping
        mapped = reference()
        if mapped and 0 <= address - mapped.address < mapped.size:
            return mapped
    return None


def discard(mapped: Bytes) -> None:
    """Gives a range's pages back to the system, where it can, though its file stays open."""
    if hasattr(mmap, "MADV_REMOVE"):
        _libc.madvise(mapped.ctypes.data, mapped.size, mmap.MADV_REMOVE)

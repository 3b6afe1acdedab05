"""Page-locks slots for CUDA, once each, so that a batch is copied straight from its slot."""

import os
import warnings
import weakref
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any

import torch

from fastloader._base.errands import Runner
from fastloader._memory.capture import beside_captures
from fastloader._memory.shared_files import Mapped, mapping_at

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device


class SlotPinner:
    """A slot stays pinned until it is unmapped, or until `stop`."""

    def __init__(self, device: torch.device) -> None:
        """`device` needs its index: every new thread starts on GPU 0."""
        self._device = device
        self._unpins: weakref.WeakKeyDictionary[Mapped, Any] = weakref.WeakKeyDictionary()
        self._stopped = False

    def pin(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            mapped = None if self._stopped else mapping_at(tensor.data_ptr())
            if mapped is None or mapped in self._unpins:
                continue
            # CUDA keeps an error for the thread's next kernel launch, so this has its own thread.
            with closing(Runner("fastloader-pin")) as runner:
                error = runner.submit(partial(self._register, mapped)).result()
            if error:
                self.stop()
                warnings.warn(
                    f"CUDA error {error} on pinning a slot, so copies to the device will be slower",
                    stacklevel=1,
                )
                return
            # Finalizers run newest first, so this one comes before the unmapping.
            self._unpins[mapped] = weakref.finalize(
                mapped, _unpin, mapped.address, self._device, os.getpid()
            )
            self._unpins[mapped].atexit = False

    def stop(self) -> None:
        self._stopped = True
        for unpin in list(self._unpins.values()):
            unpin()
        self._unpins.clear()

    def _register(self, mapped: Mapped) -> int:
        with torch.cuda.device(self._device), beside_captures():
            return int(torch.cuda.cudart().cudaHostRegister(mapped.address, mapped.size, _PORTABLE))


def _unpin(address: int, device: torch.device, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child must not touch CUDA
        with torch.cuda.device(device), beside_captures():  # a finalizer runs on any thread
            torch.cuda.cudart().cudaHostUnregister(address)

"""Pinning batches and moving them to a device."""

import warnings
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from types import MemberDescriptorType, ModuleType
from typing import Any

import torch

from fastloader._base import compat
from fastloader._base.errands import Errand, Runner
from fastloader._memory.capture import beside_captures
from fastloader._memory.pinning import SlotPinner
from spec_core.containers import map_leaves
from spec_core.locks import Lock

Step = Callable[[Any], Any]
_HOLD_NO_ARRAY = (str, bytes, int, float, type(None))


def can_pin(pin_memory: bool, pin_memory_device: str) -> bool:
    """torch's rule, with its warnings."""
    if not pin_memory:
        return False
    if pin_memory_device:
        warnings.warn(
            "pin_memory_device is deprecated, the current accelerator will be used as the device,"
            f"ignore pin_memory_device='{pin_memory_device}'.",
            stacklevel=4,
        )
    accelerator = _accelerator()
    if accelerator in (None, "mps"):
        problem = "not supported on MPS" if accelerator else "no accelerator is found"
        warnings.warn(
            f"'pin_memory' argument is set as true but {problem}, so memory is not pinned.",
            stacklevel=4,
        )
        return False
    return True


class Stager:
    """Makes batches ready for the caller, the next one on a thread while the caller computes.

    A copy is complete before its batch is handed over and its source is let go, so a slot cannot
    be reused under it. With no device torch does the pinning: a caller's copy can outlive a tensor.
    """

    def __init__(self, pin: bool, device: torch.device | None) -> None:
        self._pin = (compat.torch_pin() or _pin_plainly) if pin else None
        self._device = device
        self._index: int | None = None  # of the accelerator, if we use one
        # One for the caller and one for our thread: the object remembers the stream it replaced.
        self._streams: list[torch.Stream | None] = [None, None]
        accelerator = _accelerator()
        if device is not None and device.type == accelerator and accelerator != "mps":
            index = device.index
            self._index = torch.accelerator.current_device_index() if index is None else index
            self._device = device = torch.device(device.type, self._index)
            self._streams = [torch.Stream(device), torch.Stream(device)]
        elif pin and accelerator:
            self._index = torch.accelerator.current_device_index()
        self._pinner = SlotPinner(device) if device is not None and device.type == "cuda" else None
        self._on_cuda = self._index is not None and accelerator == "cuda"
        self._staging = Lock()  # an abandoned batch may still be on its way
        self._runner: Runner | None = None
        self._early: tuple[Any, Errand] | None = None

    def prefetch(self, batch: Any) -> None:
        if self._runner is None:
            self._runner = Runner("fastloader-device")
            self._runner.submit(self._choose_device).result()
        self._early = batch, self._runner.submit(partial(self._stage, batch, self._streams[1]))

    def ready(self, batch: Any) -> Any:
        early, self._early = self._early, None
        if early and early[0] is batch:
            staged = early[1].result()
        else:
            staged = self._stage(batch, self._streams[0])
        if self._streams[0] is not None and self._device is not None:
            _claim(staged, self._device, torch.accelerator.current_stream(self._index))
        return staged

    def close(self) -> None:
        runner, self._runner, self._early = self._runner, None, None
        if runner:
            runner.close()

    def _choose_device(self) -> None:
        if self._index is not None and _accelerator() != "mps":
            torch.accelerator.set_device_index(self._index)

    def _stage(self, batch: Any, stream: torch.Stream | None) -> Any:
        return self._staging.run(self._move, batch, stream)

    def _move(self, batch: Any, stream: torch.Stream | None) -> Any:
        with beside_captures() if self._on_cuda else nullcontext():
            if self._pinner:
                _pin_slots(self._pinner, batch)
            if self._pin:
                batch = self._pin(batch)
            if self._device is None:
                return batch
            if stream is None:
                return _apply(lambda value: value.to(self._device), batch)
            try:
                with stream:
                    return _apply(self._start_copy, batch)
            finally:
                stream.synchronize()

    def _start_copy(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self._device, non_blocking=True)
        return value.to(self._device)


def _claim(batch: Any, device: torch.device, stream: torch.Stream) -> None:
    """Tells the allocator that memory from a side stream is used on the caller's."""
    values, seen = [batch], set()
    for value in values:  # which keeps them alive, so that their ids stay distinct
        if type(value) in _HOLD_NO_ARRAY or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if value.device.type != device.type:  # such as a PackedSequence's batch_sizes
                continue
            if parts := compat.parts_of(value):
                values += parts
            else:
                value.record_stream(stream)
        elif isinstance(value, Mapping):
            values += value.values()
        elif isinstance(value, list | tuple | set | deque):
            values += value
        elif not isinstance(value, type | ModuleType):
            values += getattr(value, "__dict__", {}).values()
            values += [
                getattr(value, name, None)
                for kind in type(value).__mro__
                if "__slots__" in vars(kind)
                for name, member in vars(kind).items()
                if isinstance(member, MemberDescriptorType)
            ]


def _pin_slots(pinner: SlotPinner, batch: Any) -> None:
    """Pinned memory must not reach the caller, so anything that stays on the host ends pinning."""
    movable: list[Any] = []
    staying: list[Any] = []
    _apply(movable.append, batch, staying.append)
    if all(isinstance(value, _HOLD_NO_ARRAY) for value in staying):
        pinner.pin(t for t in movable if type(t) is torch.Tensor and t.layout is torch.strided)
    else:
        pinner.stop()


def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if device is None else device.type


def _pin_plainly(batch: Any) -> Any:
    return _apply(lambda value: value.pin_memory(), batch, method="pin_memory")


def _apply(function: Step, batch: Any, rest: Step = lambda x: x, method: str = "to") -> Any:
    """Applies `function` to everything in a batch that has `method`, and `rest` to the rest."""

    def is_leaf(value: Any) -> bool:
        return type(value) in _HOLD_NO_ARRAY or callable(getattr(value, method, None))

    def visit(value: Any) -> Any:
        return (function if callable(getattr(value, method, None)) else rest)(value)

    return map_leaves(visit, batch, mapping=Mapping, is_leaf=is_leaf)

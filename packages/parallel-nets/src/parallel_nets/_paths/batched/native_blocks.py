"""Runs the parts of a batched `forward` that are native programs, such as a policy's trunk."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from parallel_nets._base import compat
from parallel_nets._base.arguments import Stack, map_tensors
from parallel_nets._paths.batched.function_mode import BatchMode
from parallel_nets._paths.native.programs import Programs
from parallel_nets._storage.blueprint import BaseLayer
from parallel_nets._storage.selection import Members


class NativeBlocks:
    """The programs of the layers that hold others. It lasts until the next edit to a layer."""

    def __init__(self, root: BaseLayer, layers: Iterable[BaseLayer]) -> None:
        holders = [id(layer) for layer in (root, *layers) if layer._modules]
        self._programs = {key: Programs(inside_forward=True) for key in holders}

    def may_take(self, layer: BaseLayer) -> bool:
        programs = self._programs.get(id(layer))
        return programs is not None and layer.training not in programs.hopeless

    def has_taken(self, layer: BaseLayer) -> bool:
        programs = self._programs.get(id(layer))
        return programs is not None and (layer.training, "forward") in programs.natives

    def call(
        self,
        mode: BatchMode,
        members: Members,
        has_changes: Callable[[], Any],
        layer: BaseLayer,
        module: nn.Module,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """In place of `module(...)`. A program reads the stacked layers, which lack any changes."""
        output = None
        if self.may_take(layer):
            active = compat.pop_function_mode()
            try:
                if not (mode.is_checkpointing() or has_changes()):
                    output = self._run(mode, members, layer, args, kwargs)
            finally:
                compat.push_function_mode(active)
        return compat.call_plainly(module, args, kwargs) if output is None else output

    def _run(self, mode: BatchMode, members: Members, layer: BaseLayer, *call: Any) -> Any:
        def marked(x: Tensor) -> Any:
            return Stack(mode.reveal(x)) if mode.is_batched(x) else x

        suspended = compat.suspend_vmap()
        try:
            output = self._programs[id(layer)].run(
                layer, "", members, None, *map_tensors(marked, call)
            )
        finally:
            compat.resume_vmap(suspended)
        return map_tensors(lambda y: compat.hide_axis(y, min(y.ndim - 1, 1), mode.level), output)

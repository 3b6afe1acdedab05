"""Averages the rows' gradients as a backward pass ends, which is when DDP averages the others.

So whatever clips or unscales them sees the same numbers on every rank. A rank that uses no table
in a pass still takes part, since the dense parameters' gradients start the exchange too.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from param_store._torch import compat, distributed
from param_store._torch.gradients import TableGradient, hold
from param_store._torch.handles import Table
from param_store._torch.layers import StoreLayer
from param_store._torch.table_group import TableGroup


class _Averaged(NamedTuple):
    table: Table
    gradient: TableGradient


class BackwardAverager:
    """Acts while it is some layer's `on_backward`, until a later optimizer takes the layers over.

    Garbage collection must not decide that, since it differs from rank to rank.
    """

    def __init__(self, groups: list[TableGroup], process_group: dist.ProcessGroup) -> None:
        # Not the groups, whose layers would be on a cycle through `on_backward`.
        self._tables = [_Averaged(group.table, group.gradient) for group in groups]
        self._layers = [layer for group in groups for layer in group.gradient.layers]
        self._process_group = process_group
        self._queued: weakref.ref[object] | None = None
        self._wrappers: weakref.WeakSet[DistributedDataParallel] | None = None

    def take_layers(self) -> None:
        for layer in self._layers:
            layer.on_backward = self

    def watch(self, parameters: Iterable[Tensor]) -> None:
        me = weakref.ref(self)

        def reached(_: Tensor) -> None:
            if (averager := me()) is not None:
                averager()

        for parameter in parameters:
            if parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex()):
                trains = parameter.requires_grad  # a frozen one may be thawed later
                hook = parameter.requires_grad_().register_post_accumulate_grad_hook(reached)
                parameter.requires_grad_(trains)
                weakref.finalize(self, hook.remove)

    def __call__(self) -> None:
        # The engine lets go of the callback even if the pass fails. Until then, a pass inside that
        # one (a reentrant checkpoint's) leaves the exchange to it.
        if self._queued is None or self._queued() is None:
            callback = self._average
            self._queued = weakref.ref(callback)
            compat.after_this_backward(callback)

    def _average(self) -> None:
        self._queued = None
        is_in_charge = any(layer.on_backward is self for layer in self._layers)
        if is_in_charge and dist.is_initialized() and not self._is_accumulating():
            means = distributed.average(self._tables, self._process_group, in_backward=True)
            hold([table.gradient for table in self._tables], means)

    def _is_accumulating(self) -> bool:
        """Whether a DDP around the layers is in `no_sync`, and was for its last forward pass."""
        if self._wrappers is None:
            # A module does not know its wrapper, and a rank that skips the layers sees no call.
            found = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
            self._wrappers = weakref.WeakSet(filter(self._is_inside, found))
        return any(
            not (wrapper.require_backward_grad_sync or wrapper.require_forward_param_sync)
            for wrapper in self._wrappers
        )

    def _is_inside(self, wrapper: DistributedDataParallel) -> bool:
        if not hasattr(wrapper, "require_forward_param_sync"):  # its constructor failed
            return False
        layers = (module for module in wrapper.modules() if isinstance(module, StoreLayer))
        return any(layer._pending in self._layers for layer in layers)

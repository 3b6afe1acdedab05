"""Row gradients between a backward pass and the step that sends them.

They lie on the layers, so that every optimizer of a layer, and any `zero_grad`, finds the same
ones. Nothing here refers to a layer: a cycle would keep a deleted model's memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from param_store._base.arrays import Array
from param_store._kernels import choice as kernels
from param_store._torch import devices, tensors
from param_store._torch.step_watch import StepWatch

Gradient: TypeAlias = tuple[Array, Array]  # distinct ids, and a row for each
Part: TypeAlias = tuple[Array, Array | Tensor]  # a tensor once other code may change the rows


class Pending:
    """What the backward passes have left for one layer."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.is_local = False  # whether some part has yet to be averaged over the ranks
        self.watch = StepWatch()
        self.on_backward: Callable[[], None] | None = None

    def __deepcopy__(self, memo: Any) -> "Pending":
        return Pending()  # the original's optimizer does not step the copy

    def add(self, ids: Array, grads: Array) -> None:
        self.parts.append((ids, grads))
        self.is_local = True
        self.watch.backward()
        if self.on_backward is not None:
            self.on_backward()

    def clear(self) -> None:
        self.parts, self.is_local = [], False
        self.watch.zeroed()


class TableGradient:
    """The gradient of one table, over all of its layers. It is merged only when asked for."""

    def __init__(self, layers: list[Pending]) -> None:
        self.layers = layers

    @property
    def is_local(self) -> bool:
        return any(layer.is_local for layer in self.layers)

    @property
    def was_shown(self) -> bool:
        return any(isinstance(rows, Tensor) for _, rows in self._parts())

    def _parts(self) -> list[Part]:
        return [part for layer in self.layers for part in layer.parts]

    def merged(self) -> Gradient | None:
        parts = [(ids, _on_host(rows)) for layer in self.layers for ids, rows in layer.parts]
        if len(parts) > 1:
            return kernels.coalesce(*map(np.concatenate, zip(*parts, strict=True)))
        return parts[0] if parts else None

    def shown(self, device: torch.device) -> Tensor | None:
        """The merged rows, if there are any. The step sends them as this tensor then holds them."""
        parts = self._parts()
        if len(parts) == 1 and isinstance(rows := parts[0][1], Tensor):
            return rows
        if (merged := self.merged()) is None or not len(merged[0]):
            return None
        rows = devices.upload(torch.from_numpy(merged[1]), device)
        hold([self], [(merged[0], rows)], is_local=self.is_local)
        return rows

    def replace_shown(self, rows: Tensor) -> None:
        ((ids, _),) = self._parts()
        hold([self], [(ids, rows)], is_local=self.is_local)


def hold(
    tables: Sequence[TableGradient], parts: Sequence[Part | None], *, is_local: bool = False
) -> None:
    """Replaces the gradients of all `tables` by these, even if an interrupt comes midway."""

    def replace() -> None:
        for table, part in zip(tables, parts, strict=True):
            for layer in table.layers:
                if part is None:
                    layer.clear()
                else:  # merged, not dropped
                    layer.parts, layer.is_local = [], is_local
            if part is not None:
                table.layers[0].parts = [part]

    try:
        replace()
    except BaseException:
        replace()
        raise


def drop(tables: Sequence[TableGradient]) -> None:
    hold(tables, [None] * len(tables))


def _on_host(rows: Array | Tensor) -> Array:
    return tensors.to_array(devices.download(rows)) if isinstance(rows, Tensor) else rows

"""Embedding layers whose rows live in a store.

A call pulls each distinct id once. Its backward leaves those ids and their summed gradients on
the layer, where `StoreOptimizer` finds them. With ids on a device, only the distinct rows go there
and only their summed gradients come back: the lookup and its backward run on the device.
"""

import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from param_store._base.arrays import Array
from param_store._base.optimizers import RowOptimizer
from param_store._connection.client import TablePull
from param_store._connection.transport import LocalTransport
from param_store._kernels import choice as kernels
from param_store._torch import conversion, devices, tensors
from param_store._torch.gradients import Pending
from param_store._torch.graphs import export_refusal, outside_graphs, refuse_symbolic
from param_store._torch.handles import Table
from param_store._torch.lookup import Lookup, Pulled, Summed
from param_store._torch.stand_ins import Anchor, StandInModule
from spec_core.checks import integer


class Fetched(NamedTuple):
    """The rows that a collection has pulled for its call of `layer` with `ids`."""

    layer: "StoreLayer"
    ids: Tensor
    lookup: Lookup
    rows: Array


fetched: ContextVar[Fetched | None] = ContextVar("fetched", default=None)


class StoreLayer(StandInModule):
    _anchor: Anchor
    _like: Tensor
    _was_switched = False  # by its own `requires_grad_`

    def __init__(self, table: Table, padding_idx: int | None, persistent: bool = False) -> None:
        super().__init__(table, persistent)
        if padding_idx is not None:
            padding_idx = integer(padding_idx, "padding_idx", -(2**63), 2**64 - 1)
            padding_idx = tensors.id_array(padding_idx).item()
        self.padding_idx = padding_idx
        # Past `nn.Module`, which would list it among the parameters.
        vars(self)["_anchor"] = Anchor(torch.zeros((), device="cpu"), not table._client.read_only)
        self._pending = Pending()
        # Empty, but `module.to(dtype)` changes it, and so the dtype of the output.
        self.register_buffer("_like", torch.empty(0, dtype=table.dtype), persistent=False)

    @property
    def embedding_dim(self) -> int:
        return self.table.dim

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self._anchor.requires_grad_(requires_grad)
        self._was_switched = True
        if (stand_in := self._stand_in) is not None:
            stand_in.times_switched_off = 0
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._pending.clear()

    def _threads(self) -> int:
        """With remote shards one, since idle threads spin on the cores that gRPC needs."""
        return kernels.threads() if isinstance(self.table._client.transport, LocalTransport) else 1

    def _lookup(self, ids: Tensor) -> Lookup:
        if not isinstance(ids, Tensor):
            refuse_symbolic(self, ids)
            raise TypeError(f"input must be a tensor of ids, got {type(ids).__name__}")
        array = tensors.id_array(ids, "input")
        distinct, places = kernels.unique(array.reshape(-1))
        padded = self.padding_idx is not None and bool((distinct == self.padding_idx).any())
        if padded:
            place = int(np.argmax(distinct == self.padding_idx))
            distinct = np.delete(distinct, place)
            places = np.where(places == place, len(distinct), places - (places > place))
        table, stand_in = self.table, self._stand_in
        learns = torch.is_grad_enabled() and self._anchor.requires_grad
        learns = learns and not (stand_in is not None and stand_in.is_frozen(table.name))
        # Only a call that can train rows stores them, since new rows may evict trained ones.
        if trains := learns and self.training:
            self._pending.watch.forward(table.name, table._pushes)
        pull = TablePull(table._settings, distinct, trains)
        shaped = devices.upload(torch.from_numpy(places.reshape(array.shape)), ids.device)
        return Lookup(pull, shaped, padded, places, self._anchor if learns else None)

    def _sums(self, lookup: Lookup, pulled: Array | None, group: int) -> Tensor:
        if pulled is None:
            (pulled,) = self.table._client.pull([lookup.pull], writable=False)
        threads = self._threads()
        sums: Tensor = Summed.apply(lookup.anchor, self._pending, lookup, pulled, group, threads)
        return sums

    def _rows(self, lookup: Lookup, pulled: Array | None) -> Tensor:
        if pulled is None:
            (pulled,) = self.table._client.pull([lookup.pull])
        rows: Tensor = Pulled.apply(lookup.anchor, self._pending, lookup, pulled)
        return functional.pad(rows, (0, 0, 0, 1)) if lookup.padded else rows

    def _output(self, lookup: Lookup, pulled: Array | None, *args: Any) -> Tensor:
        raise NotImplementedError

    def _call(self, ids: Tensor, *args: Any) -> Tensor:
        output: Tensor = outside_graphs(self, self._call_eagerly)(ids, *args)
        return output

    def _call_eagerly(self, ids: Tensor, *args: Any) -> Tensor:
        ready = fetched.get()
        if ready is not None and ready.layer is self and ready.ids is ids:
            return self._output(ready.lookup, ready.rows, *args)
        return self._output(self._lookup(ids), None, *args)

    def __prepare_scriptable__(self) -> None:
        raise export_refusal(self)

    def extra_repr(self) -> str:
        try:
            size = f"dim={self.table.dim}"
        except KeyError:
            size = "dropped"
        return f"{self.table.name!r}, {size}" + ", persistent=True" * self.persistent


class _ZeroGrad:
    """Stands in for one module's `zero_grad`, which by itself reaches only parameters."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # a cycle would keep a deleted model's memory

    def __call__(self, set_to_none: bool = True) -> None:
        if (module := self._module()) is not None:
            type(module).zero_grad(module, set_to_none)
            for layer in module.modules():
                if isinstance(layer, StoreLayer):
                    layer.zero_grad()

    def __reduce__(self) -> tuple[Any, ...]:
        return _ZeroGrad, (self._module(),)  # so that a copy of the module clears the copy


def extend_zero_grad(model: nn.Module) -> None:
    """Makes `zero_grad()` of `model`, and of each part of it, reach the store layers inside."""
    for module in model.modules():
        inside = any(isinstance(part, StoreLayer) for part in module.modules())
        if inside and not isinstance(module, StoreLayer):
            vars(module).setdefault("zero_grad", _ZeroGrad(module))


class Embedding(StoreLayer):
    """`nn.Embedding` over every int64. `padding_idx` is an id that gives zeros and has no row."""

    def __init__(
        self, table: Table, *, padding_idx: int | None = None, persistent: bool = False
    ) -> None:
        super().__init__(table, padding_idx, persistent)

    @classmethod
    def from_torch(
        cls,
        layer: nn.Embedding,
        store: conversion.HasClient,
        name: str,
        *,
        optimizer: RowOptimizer | None = None,
        persistent: bool = True,
    ) -> Self:
        """`layer` on the table `name`, with row i as id i. A table that exists keeps its rows."""
        return conversion.from_torch(cls, nn.Embedding, layer, store, name, optimizer, persistent)

    def to_torch(self, ids: Any) -> nn.Embedding:
        """torch's layer with these settings, whose row i is a copy of that of `ids[i]`."""
        return conversion.to_torch(self, nn.Embedding, ids)

    def forward(self, input: Tensor) -> Tensor:
        return self._call(input)

    def _output(self, lookup: Lookup, pulled: Array | None, *args: Any) -> Tensor:
        places = lookup.places
        if devices.is_host(places.device):
            output, dtype = self._sums(lookup, pulled, 1), self._like.dtype
            output = output if output.dtype is dtype else output.to(dtype)
            output = output if places.ndim == 1 else output.view(*places.shape, output.shape[1])
        else:
            output = functional.embedding(places, self._rows(lookup, pulled)).to(self._like.dtype)
        if lookup.padded and self.padding_row is not None:
            is_padding = (places == len(lookup.pull.ids)).unsqueeze(-1)
            return torch.where(is_padding, self.padding_row.to(output), output)
        return output


class EmbeddingBag(StoreLayer):
    """`nn.EmbeddingBag` over every int64. `padding_idx` is an id that no bag counts."""

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        persistent: bool = False,
    ) -> None:
        super().__init__(table, padding_idx, persistent)
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_torch(
        cls,
        layer: nn.EmbeddingBag,
        store: conversion.HasClient,
        name: str,
        *,
        optimizer: RowOptimizer | None = None,
        persistent: bool = True,
    ) -> Self:
        """`layer` on the table `name`, with row i as id i. A table that exists keeps its rows."""
        return conversion.from_torch(
            cls, nn.EmbeddingBag, layer, store, name, optimizer, persistent
        )

    def to_torch(self, ids: Any) -> nn.EmbeddingBag:
        """torch's layer with these settings, whose row i is a copy of that of `ids[i]`."""
        return conversion.to_torch(self, nn.EmbeddingBag, ids)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return self._call(input, offsets, per_sample_weights)

    def _output(self, lookup: Lookup, pulled: Array | None, *args: Any) -> Tensor:
        offsets, weights = (*args, None, None)[:2]
        places = lookup.places
        self._check(places, offsets, weights)
        plain = offsets is None and weights is None and not lookup.padded
        if plain and devices.is_host(places.device) and self.mode != "max":
            output = self._sums(lookup, pulled, places.shape[1])
            output = output / places.shape[1] if self.mode == "mean" else output
            return output.to(self._like.dtype)
        rows = self._rows(lookup, pulled)
        return functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.to(rows.dtype),
            include_last_offset=self.include_last_offset and offsets is not None,
            padding_idx=len(rows) - 1 if lookup.padded else None,
        ).to(self._like.dtype)

    def _check(self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> None:
        for name, value in (("offsets", offsets), ("per_sample_weights", weights)):
            if not isinstance(value, Tensor | None):
                raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if ids.ndim != (2 if offsets is None else 1) or (offsets is None and not ids.shape[1]):
            raise ValueError(
                "input must be [bags, 1 or more ids] without offsets, or [ids] with them, "
                f"got {list(ids.shape)} {'without' if offsets is None else 'with'} offsets"
            )
        if offsets is not None:
            starts = tensors.id_array(offsets, "offsets")
            if starts.ndim != 1 or starts[:1].any() or (np.diff(starts, append=len(ids)) < 0).any():
                raise ValueError(f"offsets must rise from 0 to at most {len(ids)}, got {offsets}")
            # torch's forward skips ids that are in no bag, but its backward does not.
            if self.include_last_offset and starts[-1:].tolist() != [len(ids)]:
                raise ValueError(
                    f"with include_last_offset, offsets must end at {len(ids)}, got {offsets}"
                )
            if len(ids) and not len(starts):
                raise ValueError(f"offsets must start a bag for the {len(ids)} ids, got none")
        if weights is not None and (self.mode != "sum" or weights.shape != ids.shape):
            raise ValueError(
                f"per_sample_weights need mode 'sum' and shape {list(ids.shape)}, "
                f"got {self.mode!r} and {list(weights.shape)}"
            )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

"""Between torch's embedding layers and ours."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from param_store._base.errors import warn
from param_store._base.optimizers import RowOptimizer
from param_store._base.settings import Settings
from param_store._connection import snapshots
from param_store._connection.client import Client
from param_store._torch import compat, tensors
from param_store._torch.handles import Table
from param_store._torch.table_module import TableModule
from spec_core.checks import flag

_Ours = TypeVar("_Ours", bound=TableModule)
_Theirs = TypeVar("_Theirs", nn.Embedding, nn.EmbeddingBag)

# A table is never float16, but float32 holds each such value, and the layer casts its output.
_TABLE_DTYPES = {
    torch.float16: "float32",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}


class HasClient(Protocol):
    """A `Store`, which is defined a layer above."""

    _client: Client

    def table(self, name: str) -> Table: ...


def from_torch(
    ours: type[_Ours],
    kind: type[_Theirs],
    layer: _Theirs,
    store: HasClient,
    name: str,
    optimizer: RowOptimizer | None,
    persistent: bool,
) -> _Ours:
    if not isinstance(layer, kind):
        raise TypeError(f"layer must be an nn.{kind.__name__}, got {type(layer).__name__}")
    if isinstance(store, Table) or not isinstance(getattr(store, "_client", None), Client):
        raise TypeError(f"store must come from param_store.connect(), got {store!r}")
    flag(persistent, "persistent")  # before a table is made
    if lacking := list(_unsupported(layer, kind)):
        raise ValueError(
            f"layer has {' and '.join(lacking)}, which param_store's {ours.__name__} lacks"
        )
    weight = layer.weight.detach()
    table = _table_of(weight, store, name, optimizer)
    made = ours(table, persistent=persistent, **_options(layer, kind))
    if not weight.is_meta:
        made._keep_padding_row(weight)
    if not layer.weight.requires_grad:
        made.requires_grad_(False)
    return made.to(weight.device, weight.dtype).train(layer.training)


def _options(layer: Any, kind: type[nn.Module]) -> dict[str, Any]:
    """The settings that torch's layer and ours share, under the same names."""
    bag = ("mode", "include_last_offset") if kind is nn.EmbeddingBag else ()
    return {name: getattr(layer, name) for name in ("padding_idx", *bag)}


def _unsupported(layer: _Theirs, kind: type[_Theirs]) -> Iterator[str]:
    """All that could make `layer` more than a lookup in its weight."""
    if layer.max_norm is not None:
        yield f"max_norm={layer.max_norm}"
    if layer.scale_grad_by_freq:
        yield "scale_grad_by_freq=True"
    for method in ("forward", "__call__"):
        if method in vars(layer) or getattr(type(layer), method) is not getattr(kind, method):
            yield f"its own {method} ({type(layer).__name__})"
    if compat.has_forward_hooks(layer):
        yield "forward hooks (pruning and weight_norm add them too)"
    if compat.has_backward_hooks(layer):
        yield "backward hooks"
    if parametrize.is_parametrized(layer):
        yield "a parametrization"
        return
    held = [*layer.named_parameters(), *layer.named_buffers()]
    if others := [name for name, _ in held if name != "weight"]:
        yield f"the tensors {others}"
    weight = layer.weight
    if type(weight) not in (nn.Parameter, Tensor):
        yield f"a weight of type {type(weight).__name__}"
    elif weight.dtype not in _TABLE_DTYPES:
        yield f"dtype {weight.dtype}"
    elif compat.has_gradient_hooks(weight):
        yield "gradient hooks on its weight"


def _table_of(weight: Tensor, store: HasClient, name: str, optimizer: RowOptimizer | None) -> Table:
    """The table `name`, made from `weight` unless it exists."""
    given: dict[str, Any] = {"dim": weight.shape[1], "dtype": _TABLE_DTYPES[weight.dtype]}
    if optimizer is not None:
        given["optimizer"] = optimizer
    client, settings = store._client, Settings(name, **given)
    if name not in client.refresh(name)["tables"]:
        if weight.is_meta:
            raise ValueError(f"layer is on the meta device, so it has no rows for table {name!r}")
        rows = tensors.row_array(weight, weight.shape, settings.dtype, "layer")
        snapshots.create(client, settings, np.arange(len(rows), dtype=np.int64), rows)
    table = store.table(name)
    table._settings.require_same(dataclasses.replace(table._settings, **given))
    if len(weight) and not len(table) and not table.step:
        warn(
            f"table {name!r} already exists, so it did not take the layer's weight, though it is "
            "empty; let from_torch make the table, or call store.drop() first"
        )
    return table


def to_torch(layer: Any, kind: type[_Theirs], ids: Any) -> _Theirs:
    array = tensors.id_array(ids)
    if array.ndim != 1:
        raise ValueError(f"ids must have one dimension, got shape {list(array.shape)}")
    options = _options(layer, kind)
    padding = np.flatnonzero(array == layer.padding_idx)
    if len(padding) > 1 and kind is nn.EmbeddingBag:
        raise ValueError(
            f"ids may hold padding_idx {layer.padding_idx} once, since torch's bag skips only one "
            f"row, got it {len(padding)} times"
        )
    options["padding_idx"] = int(padding[0]) if len(padding) else None
    device = "cpu" if layer._like.is_meta else layer._like.device
    weight = layer.table.pull(array, create=False).to(device, layer._like.dtype)
    weight[padding] = 0 if layer.padding_row is None else layer.padding_row.to(weight)
    made: _Theirs = kind.from_pretrained(weight, **options)
    return made.requires_grad_(layer._anchor.requires_grad).train(layer.training)

"""Several embedding layers behind one call to each shard."""

import collections
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from torch import Tensor, nn

from param_store._base.arrays import Array
from param_store._base.interrupts import ensure
from param_store._connection.client import TablePull
from param_store._connection.prefetch import Prefetch
from param_store._torch.graphs import outside_graphs
from param_store._torch.layers import Embedding, EmbeddingBag, Fetched, StoreLayer, fetched
from param_store._torch.lookup import Lookup

Inputs: TypeAlias = Mapping[str, Tensor | tuple[Any, ...]]

_MAX_PREFETCHES = 2  # the next batch may be announced before the current one is used


class _Announced(NamedTuple):
    pulls: list[TablePull]
    loads: int
    rows: Prefetch


class _Prefetches(collections.deque[_Announced]):
    def __deepcopy__(self, memo: Any) -> "_Prefetches":
        return _Prefetches(maxlen=_MAX_PREFETCHES)


class EmbeddingCollection(nn.Module):
    """Maps {name: ids} to {name: output}. A bag also takes (ids, offsets, per_sample_weights)."""

    def __init__(self, layers: Mapping[str, StoreLayer]) -> None:
        super().__init__()
        if not layers or not all(isinstance(layer, StoreLayer) for layer in layers.values()):
            raise TypeError(f"layers must be param_store's Embedding or EmbeddingBag, got {layers}")
        if len({layer.table._client for layer in layers.values()}) > 1:
            raise ValueError("layers must all use tables of one store, got several stores")
        self._layers = dict(layers)
        self.layers = nn.ModuleList(layers.values())  # a ModuleDict refuses names such as "items"
        self._prefetches = _Prefetches(maxlen=_MAX_PREFETCHES)

    def __getitem__(self, name: str) -> StoreLayer:
        return self._layers[name]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for layer in self._layers.values():
            layer.zero_grad()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for layer in self._layers.values():
            layer.requires_grad_(requires_grad)
        return self

    def prefetch(self, ids: Inputs) -> None:
        """Starts pulling the rows of a later call with the same ids.

        That call gets the rows as they are now, without the pushes made in between.
        """
        # Whether that call will train is not known yet, so the rows are stored by their push.
        pulls = [lookup.pull._replace(create=False) for lookup in self._lookups(ids).values()]
        client = next(iter(self._layers.values())).table._client
        self._prefetches.append(_Announced(pulls, client.loads, client.prefetch(pulls)))

    def forward(self, ids: Inputs) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = outside_graphs(self, self._call_eagerly)(ids)
        return outputs

    def _call_eagerly(self, ids: Inputs) -> dict[str, Tensor]:
        lookups = self._lookups(ids)
        rows = dict(zip(lookups, self._pull([x.pull for x in lookups.values()]), strict=True))

        def call_layers() -> dict[str, Tensor]:
            outputs = {}
            for name, given in ids.items():
                layer, arguments = self._layers[name], _arguments(given)
                if name in rows:
                    fetched.set(Fetched(layer, arguments[0], lookups[name], rows[name]))
                outputs[name] = layer(*arguments)
            return outputs

        return ensure(call_layers, partial(fetched.set, fetched.get()))

    def _lookups(self, ids: Inputs) -> dict[str, Lookup]:
        if not isinstance(ids, Mapping):
            raise TypeError(f"ids must be a dict of tensors, got {type(ids).__name__}")
        if unknown := ids.keys() - self._layers.keys():
            raise KeyError(f"ids must have names among {list(self._layers)}, got {list(unknown)}")
        lookups = {}
        for name in sorted(ids):
            if _looks_up_as_given(layer := self._layers[name]):
                first, *others = _arguments(ids[name])
                if others and isinstance(layer, Embedding):
                    raise TypeError(
                        f"an Embedding takes only ids, got {len(others)} more arguments"
                    )
                lookups[name] = layer._lookup(first)
        return lookups

    def _pull(self, pulls: list[TablePull]) -> list[Array]:
        client = next(iter(self._layers.values())).table._client
        for index, ahead in enumerate(self._prefetches):
            if ahead.loads == client.loads and _same(ahead.pulls, pulls):
                for _ in range(index + 1):
                    self._prefetches.popleft()
                return ahead.rows.result()
        return client.pull(pulls)


def _looks_up_as_given(layer: StoreLayer) -> bool:
    """False where the user's code runs first. It may change the ids, so the layer pulls alone."""
    forward = getattr(layer.forward, "__func__", None)
    return forward in (Embedding.forward, EmbeddingBag.forward) and not layer._forward_pre_hooks


def _arguments(given: Tensor | tuple[Any, ...]) -> tuple[Any, ...]:
    arguments = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not 1 <= len(arguments) <= 3:
        raise TypeError(f"an input must be a tensor of ids or up to three tensors, got {given!r}")
    return arguments


def _same(first: list[TablePull], second: list[TablePull]) -> bool:
    """A row reads the same whether or not the pull stores it, and a push stores it in any case."""
    return len(first) == len(second) and all(
        a.settings == b.settings and np.array_equal(a.ids, b.ids)
        for a, b in zip(first, second, strict=True)
    )

"""Whole batches from torch's own datasets over tensors and arrays, with no Python for each sample.

The dataset is walked again for every batch, so whatever the caller replaces or patches is seen.
Anything unusual, and so every error, is left to the path that loads sample by sample.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from fastloader._base.compat import stock_method
from fastloader._base.indices import Index, Tables, as_index, within
from fastloader._batches.rows import ARRAYS, TENSORS, Piece, Rows, Unsuited

Take: TypeAlias = Callable[[Iterable[Any], Index], list[Any]]

_SOURCES = frozenset((*TENSORS, *ARRAYS))
_KINDS = {
    stock_method(kind, "__getitem__"): (kind, stock_method(kind, "__getitems__"))
    for kind in (TensorDataset, Subset, StackDataset, ConcatDataset)
    if stock_method(kind, "__getitem__")
}
_FIELDS = ("tensors", "dataset", "indices", "datasets")
_MIN_ROWS_A_PART = 16  # on average; with fewer, a part's fixed cost exceeds that of its samples
_MAX_REST = 64  # batches


def kind_of(dataset: Any) -> type | None:
    """Which of torch's datasets this one reads like, if any."""
    found = _KINDS.get(getattr(type(dataset), "__getitem__", None))
    if found is None:
        return None
    if type(dataset) is not found[0] and any(hasattr(type(dataset), name) for name in _FIELDS):
        return None  # a property may give another value for each sample
    getitems = getattr(dataset, "__getitems__", None)
    if getitems is None:
        return found[0]
    stock = getattr(getitems, "__func__", False) is found[1] and getitems.__self__ is dataset
    return found[0] if stock else None


def is_gatherable(dataset: Any) -> bool:
    """Whether the dataset is, for now, made of nothing but tensors and arrays."""
    kind = kind_of(dataset)
    if kind is None:
        return type(dataset) in _SOURCES
    if kind is TensorDataset:
        return _SOURCES.issuperset(map(type, getattr(dataset, "tensors", [None])))
    if kind is Subset:
        return is_gatherable(getattr(dataset, "dataset", None))
    parts = getattr(dataset, "datasets", [None])
    return all(map(is_gatherable, parts.values() if isinstance(parts, dict) else parts))


def split(dataset: ConcatDataset[Any], index: Index) -> Iterator[tuple[Any, Index, Index]]:
    """Each part that `index` names, with the indices into it and their places in the batch."""
    ends = dataset.cumulative_sizes
    array = within(index, len(dataset))
    numbers = np.searchsorted(ends, array, "right")
    order = np.argsort(numbers, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        number = int(numbers[places[0]])
        inner = array[places] - (ends[number - 1] if number else 0)
        yield dataset.datasets[number], inner, places


class Gatherer:
    def __init__(self, dataset: Any, rows: Rows, tables: Tables, *, drawn: bool) -> None:
        """With `drawn`, an array of indices is one of ours, and needs no checking."""
        self._drawn = drawn
        self._dataset = dataset
        self._rows = rows
        self._take = rows.take
        self._tables = tables
        self._rest = 0  # batches until the next try, so that failing costs next to nothing
        self._failures = 0

    def gather(self, index: Any) -> Any:
        """What `default_collate` would make of these samples, or None."""
        if self._rest:
            self._rest -= 1
            return None
        try:
            if type(index) is not np.ndarray or not self._drawn:
                index = as_index(index)
            if index is None or not len(index):
                return None
            batch = self._walk(self._dataset, index, self._take)
        except Exception:
            self._rest = min(2**self._failures - 1, _MAX_REST)
            self._failures += self._rest < _MAX_REST
            return None
        self._failures = 0
        return batch

    def _walk(self, dataset: Any, index: Index, take: Take) -> Any:
        while (kind := kind_of(dataset)) is Subset:
            inner = self._tables.look_up(dataset, index)
            if inner is None:
                raise Unsuited
            dataset, index = dataset.dataset, inner
        if kind is TensorDataset:
            return take(dataset.tensors, index)
        if kind is None:
            return take([dataset], index)[0]
        if kind is ConcatDataset:
            return self._concatenated(dataset, index, take)
        parts = dataset.datasets
        if isinstance(parts, dict):
            return {key: self._walk(part, index, take) for key, part in parts.items()}
        return [self._walk(part, index, take) for part in parts]

    def _concatenated(self, dataset: ConcatDataset[Any], index: Index, take: Take) -> Any:
        parts = list(split(dataset, index))
        if len(parts) * _MIN_ROWS_A_PART > len(index):
            raise Unsuited
        if len(parts) == 1:
            return self._walk(parts[0][0], parts[0][1], take)
        plans = [self._walk(part, inner, _plan) for part, inner, _ in parts]
        return self._merge(plans, [places for *_, places in parts], len(index), take)

    def _merge(self, plans: list[Any], places: list[Index], count: int, take: Take) -> Any:
        """One nest from those of the parts, whose leaves are tuples of pieces."""
        first = plans[0]
        if any(type(plan) is not type(first) for plan in plans):
            raise Unsuited
        if type(first) is list:
            columns = zip(*plans, strict=True)
            return [self._merge(list(column), places, count, take) for column in columns]
        if type(first) is dict:
            if any(list(plan) != list(first) for plan in plans):
                raise Unsuited
            return {k: self._merge([plan[k] for plan in plans], places, count, take) for k in first}
        pieces = [
            piece._replace(places=outer if piece.places is None else outer[piece.places])
            for plan, outer in zip(plans, places, strict=True)
            for piece in plan
        ]
        return tuple(pieces) if take is _plan else self._rows.join(pieces, count)


def _plan(sources: Iterable[Any], index: Index) -> list[tuple[Piece]]:
    """Stands in for `Rows.take` inside a concatenation, which copies once it has all the pieces."""
    return [(Piece(source, index),) for source in sources]

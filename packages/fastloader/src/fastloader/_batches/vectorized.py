"""`vectorized=True`: one `dataset[indices]` for a batch."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset

from fastloader._base.indices import Index, Tables, as_index
from fastloader._batches.gathering import kind_of, split


def read_batch(dataset: Any, index: Any, tables: Tables) -> Any:
    indices = _integers(index)
    batch = _read(dataset, indices, tables)
    _check(batch, len(indices))
    return batch


def _integers(index: Any) -> Index:
    if (indices := as_index(index)) is not None:
        return indices
    keys = list(index)
    try:
        if not any(isinstance(key, bool) for key in keys):
            return np.array(list(map(operator.index, keys)), np.int64)
    except TypeError:
        pass
    raise TypeError(f"vectorized=True needs integer indices, got a batch that starts {keys[:3]!r}")


def _read(dataset: Any, index: Index, tables: Tables) -> Any:
    """torch's wrappers take one index at a time, so they are seen through."""
    kind = kind_of(dataset) if len(index) else None
    if kind is Subset:
        inner = tables.look_up(dataset, index)
        if inner is None:
            inner = _integers([dataset.indices[i] for i in index.tolist()])
        return _read(dataset.dataset, inner, tables)
    if kind is StackDataset:
        if isinstance(dataset.datasets, dict):
            return {key: _read(part, index, tables) for key, part in dataset.datasets.items()}
        return tuple(_read(part, index, tables) for part in dataset.datasets)
    if kind is ConcatDataset:
        parts = list(split(dataset, index))
        batches = [read_batch(part, inner, tables) for part, inner, _ in parts]
        if len(parts) == 1:
            return batches[0]
        return _join(batches, np.concatenate([places for *_, places in parts]).argsort(), "batch")
    if isinstance(dataset, np.ndarray):  # it takes a tensor of one index for that index
        return dataset[index.copy()]
    return dataset[torch.tensor(index, device="cpu")]  # which it may keep or edit


def _join(parts: list[Any], order: Index, name: str) -> Any:
    first = parts[0]
    if all(isinstance(part, Tensor) for part in parts):
        return torch.cat(parts)[torch.from_numpy(order)]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)[order]
    if all(isinstance(part, list) for part in parts):
        rows = [row for part in parts for row in part]
        return [rows[i] for i in order.tolist()]
    if all(isinstance(part, Mapping) and part.keys() == first.keys() for part in parts):
        return {k: _join([part[k] for part in parts], order, f"{name}[{k!r}]") for k in first}
    if all(isinstance(part, tuple) and len(part) == len(first) for part in parts):
        columns = enumerate(zip(*parts, strict=True))
        joined = [_join(list(column), order, f"{name}[{i}]") for i, column in columns]
        return type(first)(*joined) if hasattr(first, "_fields") else tuple(joined)
    raise TypeError(
        f"with vectorized=True, {name} must be a tensor, an array, a list, or a mapping or tuple "
        "of the same columns in every part of a ConcatDataset, got "
        + ", ".join(type(part).__name__ for part in parts)
    )


def _check(batch: Any, count: int) -> None:
    for name, rows in _columns(batch, "batch", count):
        if rows != count:
            raise ValueError(
                f"with vectorized=True, dataset[indices] must give {count} rows for {count} "
                f"indices, but {name} has {'no dimensions' if rows is None else rows}"
            )


def _columns(value: Any, name: str, count: int) -> Iterator[tuple[str, int | None]]:
    """The name and length of each tensor, array and list."""
    if isinstance(value, Tensor | np.ndarray):
        yield (
            name,
            (value.size(0) if isinstance(value, Tensor) else len(value)) if value.ndim else None,
        )
    elif isinstance(value, Mapping):
        for key, column in value.items():
            yield from _columns(column, f"{name}[{key!r}]", count)
    elif isinstance(value, tuple) or (name == "batch" and _lists_columns(value, count)):
        fields = getattr(value, "_fields", None)
        for i, column in enumerate(value):
            yield from _columns(column, f"{name}.{fields[i]}" if fields else f"{name}[{i}]", count)
    elif isinstance(value, list):
        yield name, len(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _columns(getattr(value, field.name, None), f"{name}.{field.name}", count)


def _lists_columns(batch: Any, count: int) -> bool:
    """Whether a list is one of columns, such as `[inputs, labels]`, and not one of rows."""
    return (
        isinstance(batch, list)
        and len(batch) != count
        and any(isinstance(v, Tensor | np.ndarray) and v.shape[:1] == (count,) for v in batch)
    )

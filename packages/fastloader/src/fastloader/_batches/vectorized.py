"""`vectorized=True`: one `dataset[indices]` for a batch."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset

from fastloader._base import compat
from fastloader._base.indices import Index, Tables, as_index
from fastloader._batches.gathering import kind_of, split
from fastloader._batches.joining import join


class LoneIndex(Tensor):
    """NumPy and lists would take a plain tensor of one index for that index, and drop an axis."""

    __torch_function__ = compat.gives_plain_tensors

    def __index__(self) -> int:
        raise TypeError("with vectorized=True, indices is a batch even when it holds only one")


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
        return join(batches, [places for *_, places in parts])
    if isinstance(dataset, np.ndarray):
        return dataset[index.copy()]
    if type(dataset) in (list, tuple, range):
        return [dataset[i] for i in index.tolist()]
    indices = torch.tensor(index, device="cpu")  # which it may keep or edit
    if len(index) != 1:
        return dataset[indices]
    indices.__class__ = LoneIndex
    try:
        return dataset[indices]
    finally:
        indices.__class__ = Tensor  # it may be in the batch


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

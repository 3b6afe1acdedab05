"""One batch from those that the parts of a `ConcatDataset` gave under `vectorized=True`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastloader._base.indices import Index

_CONSTANTS = (type(None), bool, int, float, str, bytes)


def join(batches: list[Any], places: list[Index]) -> Any:
    """`places` are those of each part's rows in the result."""
    counts, order = list(map(len, places)), np.concatenate(places).argsort()

    def joined(parts: list[Any], name: str) -> Any:
        first = parts[0]
        is_one_kind = all(type(part) is type(first) for part in parts)
        if _are_stackable(parts, Tensor):
            return torch.cat(parts)[torch.from_numpy(order)]
        if _are_stackable(parts, np.ndarray):
            return np.concatenate(parts)[order]
        if _hold_rows(parts, counts, name):
            rows = [row for part in parts for row in part]
            ordered = [rows[i] for i in order.tolist()]
            return tuple(ordered) if isinstance(first, tuple) else ordered
        if all(isinstance(part, Mapping) and part.keys() == first.keys() for part in parts):
            return {k: joined([part[k] for part in parts], f"{name}[{k!r}]") for k in first}
        if all(isinstance(part, tuple | list) and len(part) == len(first) for part in parts):
            columns = enumerate(zip(*parts, strict=True))
            made = [joined(list(column), f"{name}[{i}]") for i, column in columns]
            if hasattr(first, "_fields"):
                return type(first)(*made)
            return made if isinstance(first, list) else tuple(made)
        if is_one_kind and dataclasses.is_dataclass(first) and not isinstance(first, type):
            fields = [field.name for field in dataclasses.fields(first) if field.init]
            given = {k: joined([getattr(part, k) for part in parts], f"{name}.{k}") for k in fields}
            return dataclasses.replace(first, **given)
        if is_one_kind and isinstance(first, _CONSTANTS) and all(part == first for part in parts):
            return first
        raise TypeError(
            f"with vectorized=True, {name} must be a tensor, an array, a list, one constant, or a "
            "mapping or tuple of the same columns in every part of a ConcatDataset, got "
            + ", ".join(type(part).__name__ for part in parts)
        )

    return joined(batches, "batch")


def _are_stackable(parts: list[Any], kind: Any) -> bool:
    return all(isinstance(part, kind) and part.shape[1:] == parts[0].shape[1:] for part in parts)


def _hold_rows(parts: list[Any], counts: list[int], name: str) -> bool:
    """Whether each is a sequence of its rows. Ragged rows may be a tensor in one part alone."""
    if all(type(part) is tuple for part in parts):
        is_sequence = all(isinstance(item, str | bytes) for part in parts for item in part)
    else:
        is_sequence = all(isinstance(part, list | Tensor | np.ndarray) for part in parts)
    if not is_sequence or list(map(len, parts)) != counts:
        return False
    if name == "batch" and len(set(counts)) == 1 and all(map(_is_square, parts)):
        raise ValueError(
            f"with vectorized=True, each part of a ConcatDataset gave a list of {counts[0]} items "
            f"of length {counts[0]}, which may be rows or columns; return columns as a tuple, and "
            "rows in a dict"
        )
    return True


def _is_square(part: Any) -> bool:
    return isinstance(part, list) and all(
        isinstance(item, Tensor | np.ndarray) and item.shape[:1] == (len(part),) for item in part
    )

"""Mappings of tensors that have a batch shape of their own, as a TensorDict does.

They are known by torch's protocol, and not by their class: a mutable mapping that has
`__torch_function__`, so that `torch.stack` takes it. Such a mapping checks the shapes of its
entries and is written to by the model, so between a caller and a member it travels as a `Table`.
"""

from collections.abc import MutableMapping
from typing import Any

import torch

from spec_core.containers import map_leaves


class Table(dict[Any, Any]):
    """The entries of a mapping. `empty` is one member's mapping without them."""

    empty: Any


def is_tensor_mapping(value: Any) -> bool:
    return hasattr(type(value), "__torch_function__") and isinstance(value, MutableMapping)


def as_table(mapping: Any, *, per_member: bool = False) -> Table:
    """With `per_member`, axis 1 of the mapping's shape is the members', if it has that many."""
    table = Table(
        (key, as_table(item, per_member=per_member) if is_tensor_mapping(item) else item)
        for key, item in mapping.items()
    )
    empty = mapping.copy()
    empty.clear()
    table.empty = empty[:, 0] if per_member and len(empty.shape) > 1 else empty
    return table


def is_table(value: Any) -> bool:
    return type(value) is Table


def as_mapping(table: Table, entries: dict[Any, Any], n: int | None = None) -> Any:
    """A new mapping for one member, or with axis 1 of its shape for `n` of them."""
    empty = table.empty
    mapping = torch.stack([empty] * n, 1) if n is not None and empty.shape else empty.copy()
    for key, item in entries.items():
        mapping[key] = item
    return mapping


def with_mappings(nest: Any) -> Any:
    """`nest`, with one member's mapping in place of each table."""

    def close(leaf: Any) -> Any:
        return as_mapping(leaf, with_mappings(dict(leaf))) if is_table(leaf) else leaf

    return map_leaves(close, nest, is_leaf=is_table)

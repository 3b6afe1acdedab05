"""A batch's indices as an int64 array, and looking them up in a table of indices.

They are arrays because NumPy slices and reads a short one several times faster than torch does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.weak import WeakIdKeyDictionary

Index: TypeAlias = npt.NDArray[np.int64]

INT64 = np.dtype(np.int64)
_INTEGERS = frozenset({int, np.int64, np.int32, np.int16, np.uint32, np.uint16})
_INTEGER_DTYPES = (torch.int64, torch.int32)  # a uint8 or bool tensor would index as a mask
_SHORT_LIST = 1024  # entries
_COMPARISONS_A_READ = 128  # what it costs to read one entry of a list, out of order


def as_index(keys: Any) -> Index | None:
    """A new array, or None unless `keys` is a row of plain integers."""
    kind = type(keys)
    if kind is torch.Tensor:
        plain = keys.dtype in _INTEGER_DTYPES and keys.ndim == 1
        return keys.numpy(force=True).astype(INT64) if plain else None
    if kind is np.ndarray or kind is np.memmap:
        return np.array(keys, INT64) if keys.dtype.type in _INTEGERS and keys.ndim == 1 else None
    if (kind is list or kind is tuple or kind is range) and _INTEGERS.issuperset(map(type, keys)):
        return np.fromiter(keys, INT64, len(keys))
    return None


def within(index: Index, length: int) -> Index:
    """`index` with negative entries counted from the end. Raises IndexError if any is outside."""
    if index.view(np.uint64).max() < length:  # a negative number reads as a huge one
        return index
    if index.min() < -length or index.max() >= length:
        raise IndexError(f"an index is out of range for a length of {length}")
    return index % length


class _Copy(NamedTuple):
    entries: Sequence[Any]
    array: Index


_copies = WeakIdKeyDictionary()  # by the dataset or sampler whose list it is


class Tables:
    """Looks up `owner.indices[i]` for a whole batch, during one pass.

    Reading a Python list costs more than gathering narrow rows. So once a pass has read enough of a
    long one to pay for it, the list is compared with a copy, and from then on an array of that copy
    is read. A list that is replaced, resized or shuffled after that is noticed; an edit to a part
    may not be, until the next pass.
    """

    def __init__(self, *, copies: bool) -> None:
        self._may_copy = copies
        # Both by the owner's id.
        self._rows_read: dict[int, int] = {}
        self._compared: dict[int, tuple[Sequence[Any], _Copy]] = {}

    def look_up(self, owner: Any, index: Index) -> Index | None:
        """None if the entries are not plain integers."""
        table = owner.indices
        kind = type(table)
        if kind is list or kind is tuple:
            compared = self._compared.get(id(owner)) or self._compare(owner, table, len(index))
            if compared:
                original, (entries, array) = compared
                if table is original and len(table) == len(entries):
                    first, last = index.item(0), index.item(-1)
                    if table[first] == entries[first] and table[last] == entries[last]:
                        return array.take(index)
                del self._compared[id(owner)]
            return as_index([table[i] for i in index.tolist()])
        if kind is range:
            return within(index, len(table)) * int(table.step) + int(table.start)
        if kind is np.ndarray or kind is np.memmap:
            return as_index(table[index])
        return as_index(table[torch.from_numpy(index)]) if kind is torch.Tensor else None

    def _compare(self, owner: Any, table: Any, rows: int) -> tuple[Sequence[Any], _Copy] | None:
        """The list and an equal copy, if it is time for that."""
        if not self._may_copy or len(table) <= _SHORT_LIST:
            return None
        rows += self._rows_read.pop(id(owner), 0)
        if rows * _COMPARISONS_A_READ < len(table):
            self._rows_read[id(owner)] = rows
            return None
        if type(table[0]) not in _INTEGERS:  # comparing those may be slow, or raise
            return None
        copy = _copies.get(owner)
        if copy is None or copy.entries != table:
            if (array := as_index(table)) is None:
                return None
            copy = _copies[owner] = _Copy(table[:], array)
        self._compared[id(owner)] = table, copy
        return table, copy

"""Ids for strings."""

from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from spec_core.checks import integer

_MISSING_TYPES = ("NoneType", "NAType", "NaTType")  # by name, since two of them are pandas'


def hash_ids(strings: Any, *, seed: int = 0) -> torch.Tensor:
    """An int64 tensor shaped like `strings`: XXH3-64 of each one's UTF-8, or of its bytes."""
    seed = integer(seed, "seed", 0, 2**64 - 1)
    values = np.asarray(strings, dtype=object)
    if np.ma.is_masked(strings):
        values = np.where(strings.mask, np.array(None), values)
    hashes: list[int] = []
    for value in values.flat:
        try:
            data = value if isinstance(value, bytes) else str.encode(value)
        except (TypeError, UnicodeEncodeError):
            raise _refusal(value, np.unravel_index(len(hashes), values.shape)) from None
        hashes.append(xxh3_64_intdigest(data, seed))
    return torch.from_numpy(np.array(hashes, np.uint64).view(np.int64).reshape(values.shape))


def _refusal(value: Any, position: tuple[Any, ...]) -> Exception:
    where = f" at position {', '.join(map(str, position))}" if position else ""
    if isinstance(value, str):
        return ValueError(f"strings must be valid Unicode, got {value!r:.60}{where}")
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    if is_nan or type(value).__name__ in _MISSING_TYPES:
        return ValueError(
            f"strings has a missing value, {value!r}{where}; fill it with a string, or drop its "
            "row. pandas reads text such as 'NA' and 'null' as missing unless keep_default_na=False"
        )
    return TypeError(
        "strings must be a list, array or column of str or bytes, with rows of equal length; "
        f"got {type(value).__name__} {value!r:.60}{where}"
    )

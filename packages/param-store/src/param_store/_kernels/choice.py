"""Chooses between the native kernels and their plain twin, and calls them."""

import contextlib
import functools
import importlib
import os
import sys
import warnings
from typing import Any, cast

import numpy as np

from param_store._base.arrays import Array, widen
from param_store._base.optimizers import Rule
from param_store._base.random import Initializer
from param_store._base.settings import STORAGE, Settings
from param_store._kernels.reference import PlainKernels, PlainRows

_ISAS = ("baseline", "avx2", "avx512")  # in the order of native/isa.h

# Loaded with the package: an interrupt during a later first load would leave it without its types.
with contextlib.suppress(ImportError):  # which `_chosen` reports
    importlib.import_module("param_store._native")


@functools.cache
def _chosen() -> tuple[str, PlainKernels]:
    wanted = os.environ.get("PARAM_STORE_BACKEND", "")
    if wanted == "reference":
        return wanted, PlainKernels()
    if wanted and wanted not in _ISAS:
        raise ValueError(
            f"PARAM_STORE_BACKEND must be one of {[*_ISAS, 'reference']}, got {wanted!r}"
        )
    try:
        native: Any = importlib.import_module("param_store._native")
    except ImportError as error:
        if wanted:
            raise ValueError(f"PARAM_STORE_BACKEND={wanted} needs native code: {error}") from None
        warnings.warn(
            f"param_store has no native code ({error}), so it uses NumPy, which is much slower. "
            "Install a C++ compiler and Python's headers, then reinstall torch-param-store.",
            RuntimeWarning,
            stacklevel=2,
        )
        return "reference", PlainKernels()
    isa = _ISAS.index(wanted) if wanted else native.best_isa()
    if isa > native.best_isa():
        raise ValueError(f"PARAM_STORE_BACKEND={wanted} needs instructions that this CPU lacks")
    return _ISAS[isa], cast(PlainKernels, native.Kernels(isa))


def backend() -> str:
    """One of "avx512", "avx2", "baseline" or "reference". PARAM_STORE_BACKEND forces one."""
    return _chosen()[0]


def threads() -> int:
    """How many of torch's threads a kernel may use, unless forked. No result depends on it."""
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return 1 if count is None else int(count())


def make_rows(settings: Settings) -> PlainRows:
    initializer, scale = settings.distribution
    dtype, optimizer = list(STORAGE).index(settings.dtype), settings.optimizer
    rule, first_slot = int(optimizer._rule), optimizer._first_slot
    make = _chosen()[1].rows
    return make(settings.dim, dtype, rule, first_slot, int(initializer), scale, settings.key)


def make_map(words: int) -> PlainRows:
    """Rows as a map from an int64 to so many 8-byte words, which go in and out as float64."""
    dtype = list(STORAGE).index("float64")
    return _chosen()[1].rows(words, dtype, int(Rule.SGD), 0.0, int(Initializer.CONSTANT), 0.0, 0)


def contains(rows: PlainRows, ids: Array) -> Array:
    found = np.empty(len(ids), np.bool_)
    rows.contains(ids, found)
    return found


def unique(ids: Array) -> tuple[Array, Array]:
    """The distinct ids in order of first appearance, and each id's place among them."""
    distinct, inverse = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    return distinct[: _chosen()[1].unique(ids, distinct, inverse)], inverse


def sum_rows(rows: Array, targets: Array, count: int, group: int = 1, threads: int = 1) -> Array:
    """[count, dim], where row i // group of `rows` is added to row targets[i]."""
    out = np.empty((count, rows.shape[1]), rows.dtype)
    _chosen()[1].sum_rows(rows, targets, group, out, threads)
    return out


def gather_rows(rows: Array, sources: Array, group: int, out: Array, threads: int = 1) -> None:
    """Fills row i of `out` with the sum of the rows that the i-th `group` of `sources` names."""
    _chosen()[1].gather_rows(rows, sources, group, out, threads)


def coalesce(ids: Array, grads: Array) -> tuple[Array, Array]:
    """Sums the gradients of repeated ids."""
    distinct, inverse = unique(ids)
    if len(distinct) == len(ids):
        return ids, grads
    return distinct, sum_rows(grads, inverse, len(distinct))


def all_finite(values: Array) -> bool:
    return _chosen()[1].all_finite(widen(values) if values.dtype == np.uint16 else values)

"""`compare`: a user's torch loader, against a fastloader with the same arguments."""

import inspect
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.utils.data
from torch import Tensor

from fastloader._base.options import DEFAULTS
from fastloader._base.seeds import reseed
from fastloader._loader import DataLoader
from spec_core.comparing.differences import Difference, difference, leaves, unknown
from spec_core.comparing.models import copy_of
from spec_core.comparing.report import Comparison
from spec_core.comparing.timing import Turn, now, race
from spec_core.global_generators import GlobalsKept

_Stock = torch.utils.data.DataLoader
_ORDER = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_SHARED = [name for name in inspect.signature(_Stock).parameters if name not in _ORDER]
_KEEP_BATCHES = ("vectorized", "use_shared_memory", "use_buffer_reader")  # must change none
_SPEED_ONLY = ("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context")
_PASS_S, _FEWEST_BATCHES = 2.0, 16  # a longer epoch is cut off here


def compare(loader: _Stock[Any], /, **options: Any) -> Comparison:
    """Runs `loader`'s data through torch's loader and through fastloader. Print the result.

    `options` are arguments for fastloader alone, such as `num_workers=0` or `vectorized=True`.
    """
    if not isinstance(loader, _Stock) or isinstance(loader, DataLoader):
        kind = f"{type(loader).__module__}.{type(loader).__name__}"
        raise TypeError(f"loader must be torch's own DataLoader, got a {kind}")
    allowed = [*_SPEED_ONLY, "pin_memory", "in_order", *DEFAULTS]
    if others := [name for name in options if name not in allowed]:
        raise TypeError(f"options must be among {', '.join(allowed)}, got {', '.join(others)}")
    with GlobalsKept():
        ours = _rebuilt(DataLoader, loader, options)
        count, found, notes = _check(loader, options)
        peers = {"torch's loader": _pass(_rebuilt(_Stock, loader, {}), count)}
        row = race("loading", found, _pass(ours, count), peers)
    extent = "a whole epoch" if count is None else f"the first {count:,} batches"
    notes.append(f"Each time is of {extent}, with any start of workers.")
    if type(loader).__iter__ is not _Stock.__iter__:
        notes.append(f"{type(loader).__name__}'s own __iter__ was left out on both sides.")
    return Comparison([row], notes)


def _rebuilt(kind: Any, loader: _Stock[Any], options: dict[str, Any]) -> Any:
    """With samplers and a generator of its own, which start where `loader`'s stand."""
    arguments = {name: getattr(loader, name) for name in _SHARED}
    order = {"generator": loader.generator}
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        order |= {name: getattr(loader, name) for name in ("batch_size", "drop_last")}
    elif loader.batch_size is None and loader.batch_sampler is not None:
        order |= {"batch_sampler": loader.batch_sampler}
    else:
        order |= {name: getattr(loader, name) for name in ("batch_size", "drop_last", "sampler")}
    arguments |= copy_of(order, "loader's sampler", kept=[loader.dataset])
    if options.get("num_workers") == 0 or options.get("worker_type") == "thread":
        del arguments["multiprocessing_context"]
    if options.get("num_workers") == 0:
        arguments |= {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}
    return kind(**arguments | options)


def _check(
    loader: _Stock[Any], options: dict[str, Any]
) -> tuple[int | None, Difference, list[str]]:
    """How many batches make a pass, or None for all; whether ours equal them; and any notes."""

    def digests(kind: Any, options: dict[str, Any]) -> Iterator[Any]:
        rebuilt = _rebuilt(kind, loader, options | {"in_order": True})
        reseed(0)
        return map(_digest, rebuilt)

    theirs, count, end = [], None, 0.0
    for digest in digests(_Stock, {}):
        end = end or now() + _PASS_S
        theirs.append(digest)
        if len(theirs) >= _FEWEST_BATCHES and now() > end:
            count = len(theirs)
            break
    if not theirs:
        raise ValueError("loader must give at least one batch, got none")

    def again(kind: Any, options: dict[str, Any]) -> list[dict[str, Any]]:
        return list(itertools.islice(digests(kind, options), count))

    ours = again(DataLoader, options)
    if (found := _first_difference(ours, theirs)).equal:
        return count, found, []
    if not (repeat := again(_Stock, {})):
        raise ValueError("loader's data must bear reading many times, but one pass used it up")
    if not _first_difference(repeat, theirs).equal:
        return count, unknown("torch's loader does not repeat its own batches under one seed"), []
    if len(ours) != len(theirs):
        where = f"the number of batches, {len(ours):,} against {len(theirs):,}"
        return count, Difference(False, np.inf, where), []
    kept = {name: value for name, value in options.items() if name in _KEEP_BATCHES}
    if kept == options:
        return count, found, []
    others = " and ".join(name for name in options if name not in kept)
    note = f"That verdict is without {others}, which changed the batches, first at {found.where}."
    return count, _first_difference(again(DataLoader, kept), theirs), [note]


def _first_difference(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> Difference:
    missing: dict[str, Any] = {}
    for number, (got, wanted) in enumerate(itertools.zip_longest(ours, theirs, fillvalue=missing)):
        for path in got | wanted:
            if path not in got.keys() & wanted.keys() or not (
                difference(got[path], wanted[path], path, exact=True).equal
            ):
                return Difference(False, np.inf, f"batch {number}{path}")
    return Difference(True, 0, "")


def _digest(batch: Any) -> dict[str, Any]:
    """Each leaf by its path, with a checksum for an array, since a pass may not fit in memory."""

    def short(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not leaf.is_nested:
            flat = leaf.detach().cpu().to_dense().flatten().clone()
            return (
                str(leaf.dtype),
                tuple(leaf.shape),
                zlib.crc32(flat.view(torch.uint8).numpy().data),
            )
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            return leaf.dtype.str, leaf.shape, zlib.crc32(leaf.tobytes())
        return leaf

    return {path: short(leaf) for path, leaf in leaves(batch)}


def _pass(loader: Any, count: int | None) -> Turn:
    def turn() -> list[float]:
        start, batches = now(), iter(loader)
        for _ in itertools.islice(batches, count):
            pass
        return [now() - start]  # before the workers of a pass that was cut off are stopped

    return turn

"""How far two results differ."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# Sums in another order move a float32 gradient of a deep model by up to about 1e-4 of its size.
ROUNDING = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# A gradient that is zero on paper, such as a bias's before a batch norm, is all rounding. So a
# tensor counts as at least this share of the largest that it is compared beside.
_SMALLEST_SHARE = 1e-2
# A mask fills with -1e4 or beyond, and would hide any error in the values beside it.
_SMALLEST_FILL = 9e3


class Difference(NamedTuple):
    equal: bool
    size: float  # the largest gap over its tensor's largest magnitude; infinite if they are unlike
    where: str  # the path to it


def unknown(reason: str) -> Difference:
    """For results that cannot be compared, which do not count as equal."""
    return Difference(False, math.nan, reason)


def leaves(value: Any, path: str = "", _above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each value with its path. Any object's attributes are opened, such as a distribution's."""
    parts: list[tuple[str, Any]] = []
    if id(value) in _above:
        return
    if isinstance(value, Mapping):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple | list | deque):
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif isinstance(value, np.ndarray) and value.dtype == object:
        parts = [(str(list(index)), item) for index, item in np.ndenumerate(value)]
    elif not isinstance(value, Tensor | nn.Module) and not callable(value):
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        own = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        own = getattr(value, "__dict__", {}) | own
        parts = [(f".{name}", item) for name, item in own.items() if not name.startswith("__")]
    if not parts:
        yield path, value
    for step, item in parts:
        yield from leaves(item, path + step, (*_above, id(value)))


def difference(ours: Any, theirs: Any, name: str, *, exact: bool = False) -> Difference:
    """Floats may differ by rounding, unless `exact`. A path in the result starts with `name`."""
    got, wanted = dict(leaves(ours, name)), dict(leaves(theirs, name))
    if unmatched := got.keys() ^ wanted.keys():
        return Difference(False, math.inf, min(unmatched))
    floats = [leaf for leaf in wanted.values() if _is_float(leaf)]
    floor = _SMALLEST_SHARE * max(map(_magnitude, floats), default=0)
    found = [Difference(True, 0, name)]
    for path, leaf in wanted.items():
        own = got[path]
        if not exact and type(own) is type(leaf):
            own, leaf = _as_tensor(own), _as_tensor(leaf)
        size = _gap(own, leaf, floor)
        allowed = ROUNDING.get(_computed_in(leaf), 0) if _is_float(leaf) and not exact else 0
        found.append(Difference(size <= allowed, size, path))
    return worst(*found)


def worst(*found: Difference) -> Difference:
    return max(found, key=lambda each: (not each.equal, each.size))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _as_tensor(value: Any) -> Any:
    """Floats that left torch by `item()` or `numpy()` have been rounded like any others."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype in ("f2", "f4", "f8"):
        return torch.from_numpy(np.array(value))
    return torch.tensor(value, dtype=torch.float32) if isinstance(value, float) else value


def _computed_in(tensor: Tensor) -> torch.dtype:
    device, dtype = tensor.device.type, tensor.dtype.to_real()
    if dtype == torch.float32 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return dtype


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return torch.cat([row.flatten() for row in tensor]) if tensor.is_nested else tensor.to_dense()


def _magnitude(tensor: Tensor) -> float:
    """The largest that is finite and no mask's fill."""
    if not tensor.numel():
        return 0
    sizes = _dense(tensor).abs().nan_to_num(0, 0)
    if (largest := float(sizes.max())) < _SMALLEST_FILL:
        return largest
    return float(sizes.masked_fill(sizes >= 0.99 * largest, 0).max())


def _gap(got: Any, wanted: Any, floor: float) -> float:
    if isinstance(got, Tensor) and isinstance(wanted, Tensor):
        got, wanted = _dense(got), _dense(wanted)
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return math.inf
        apart = (got != wanted) & ~(got.isnan() & wanted.isnan())
        if not apart.any():
            return 0
        if not _is_float(wanted):
            return math.inf
        wide = torch.complex128 if wanted.is_complex() else torch.float64
        scale = max(_magnitude(wanted), floor)
        got, wanted = got[apart].cpu().to(wide), wanted[apart].cpu().to(wide)
        gap = float(((got - wanted).abs() / wanted.abs().clamp(min=scale)).max())
        return math.inf if math.isnan(gap) else gap
    if type(got) is not type(wanted):
        return math.inf
    if isinstance(wanted, np.ndarray | np.generic | float):
        got, wanted = np.asarray(got), np.asarray(wanted)
        alike = got.dtype == wanted.dtype
        same = alike and np.array_equal(got, wanted, equal_nan=wanted.dtype.kind in "fc")
    else:  # functions, modules and whatever else is equal only to itself are not results
        equality: object = type(wanted).__eq__
        same = equality is object.__eq__ or callable(wanted) or got == wanted
    return 0 if same else math.inf

"""torch's default collation, writing into memory that the caller provides.

Only uniform columns of the common types take a short cut. Everything else, and so every error,
goes through torch's own rules.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import default_collate

from fastloader._base.compat import Rules, TorchCollation, torch_collation
from fastloader._memory.buffers import LARGE_BYTES, Buffers
from fastloader._memory.layouts import NUMPY_CODES, TORCH_CODES, Allocate, readable_tensor

Collate: TypeAlias = Callable[[Any], Any]

_SCALAR_DTYPES: dict[type, np.dtype[Any]] = {
    kind: np.dtype(kind)
    for kind in (bool, int, float, np.bool_, np.uint8, np.int32, np.int64, np.float32, np.float64)
}
_SCALAR_CODES = {kind: NUMPY_CODES[dtype] for kind, dtype in _SCALAR_DTYPES.items()}
_THREADED_SIZE = 32768  # elements: torch copies a larger sample with several threads
_shape = attrgetter("shape")
_dtype = attrgetter("dtype")


class Collator:
    """`default_collate` with its results in `allocate`'s memory, or in reused private buffers.

    Given tensors of several dtypes, torch promotes them, except in a worker process, where it
    casts them to the first one's. `cast` chooses the second rule.
    """

    def __init__(self, torchs: TorchCollation, allocate: Allocate | Buffers, cast: bool) -> None:
        self._torchs, self._stock, self._apply = torchs, torchs.stock, torchs.apply
        self._known = self._stock  # the table when it was last found to hold no rule of a user's
        self._private = isinstance(allocate, Buffers)
        self._allocate = allocate.empty if isinstance(allocate, Buffers) else allocate
        self._min_bytes = LARGE_BYTES if self._private and not cast else 0
        self._cast = cast

    def __call__(self, batch: Sequence[Any]) -> Any:
        return self.collate(batch) if self.is_stock() else default_collate(batch)  # type: ignore[arg-type]

    def is_stock(self) -> bool:
        """A rule may be added at any time, as by an import while a sample loads."""
        live = self._torchs.live
        if live != self._known:
            ours = {kind: self._stock.get(kind) for kind, rule in live.items() if _is_ours(rule)}
            if live | ours != self._stock:
                return False
            self._known = dict(live)
        return True

    def collate(self, batch: Sequence[Any]) -> Any:
        first = batch[0]
        kind = type(first)
        if kind is torch.Tensor:
            return self.tensors(batch)
        if kind is np.ndarray:
            return self.arrays(batch)
        if kind in _SCALAR_CODES:
            return self._scalars(batch)
        try:
            if kind is dict:
                return {key: self.collate([sample[key] for sample in batch]) for key in first}
            if (kind is tuple or kind is list) and len(set(map(len, batch))) == 1:
                return [self.collate(column) for column in zip(*batch, strict=False)]
        except TypeError:
            pass  # torch's rules raise their own
        return self._apply(batch, collate_fn_map=self._rules())

    def tensors(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if first.is_nested or first.layout is not torch.strided:
            return self._stock[torch.Tensor](batch)
        code = TORCH_CODES.get(first.dtype)
        if (
            type(first) is torch.Tensor
            and first.nbytes * len(batch) >= self._min_bytes
            and code is not None
            and first.is_cpu
            and (self._cast or self._stack_plainly(batch))
        ):
            return torch.stack(batch, out=self._allocate((len(batch), *first.shape), code)[0])
        return torch.stack(batch)

    def arrays(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        first, n = batch[0], len(batch)
        code, shape = NUMPY_CODES.get(first.dtype), first.shape
        if (
            code is None
            or not first.size
            or list(map(type, batch)).count(np.ndarray) != n
            or list(map(_shape, batch)).count(shape) != n
            or list(map(_dtype, batch)).count(first.dtype) != n
        ):
            return self._stock[np.ndarray](batch, collate_fn_map=collate_fn_map or self._rules())
        tensor, array = self._allocate((n, *shape), code)
        if first.size > _THREADED_SIZE and torch.get_num_threads() > 1 and _suit_torch(batch):
            torch.stack(list(map(readable_tensor, batch)), out=tensor)
        elif shape:
            np.concatenate(batch, out=array.reshape(n * shape[0], *shape[1:]))
        else:
            array[:] = batch
        return tensor

    def _scalars(self, batch: Sequence[Any]) -> Any:
        kind, n = type(batch[0]), len(batch)
        if list(map(type, batch)).count(kind) == n:
            try:
                if self._private:
                    return torch.from_numpy(np.fromiter(batch, _SCALAR_DTYPES[kind], n))
                tensor, array = self._allocate((n,), _SCALAR_CODES[kind])
                array[:] = batch
                return tensor
            except OverflowError:
                pass
        return self._apply(batch, collate_fn_map=self._stock)

    def _stack_plainly(self, batch: Sequence[Any]) -> bool:
        """Whether `torch.stack` would give a contiguous tensor of the first dtype, and no graph."""
        dtype = batch[0].dtype
        return batch[0].is_contiguous() and all(
            type(t) is torch.Tensor and t.dtype is dtype and not t.requires_grad for t in batch
        )

    def _rules(self) -> Rules:
        return self._stock | {torch.Tensor: self.tensors, np.ndarray: self.arrays}


def accelerated(
    collate_fn: Collate, allocate: Allocate | Buffers | None = None, *, cast: bool = False
) -> Collate:
    """Our collation if `collate_fn` is torch's default, else `collate_fn`."""
    torchs = torch_collation() if collate_fn is default_collate else None
    if torchs and torch.get_default_device().type == "cpu":
        return Collator(torchs, allocate or Buffers(), cast)
    return collate_fn


def replace_stock_rules(*, cast: bool) -> None:
    """For a worker process, where `default_collate` would make a shared file for every tensor.

    The results go to private memory, not to a slot, because the user's code may keep them.
    """
    torchs = torch_collation()
    if torchs and (live := torchs.live).get(torch.Tensor) is torchs.stock[torch.Tensor]:
        collator = Collator(torchs, Buffers(), cast)
        live[torch.Tensor] = collator.tensors
        if live.get(np.ndarray) is torchs.stock[np.ndarray]:
            live[np.ndarray] = collator.arrays


def _suit_torch(arrays: Sequence[Any]) -> bool:
    """It does not know "Q", NumPy's second name for uint64."""
    return all(a.flags.c_contiguous and a.flags.aligned and a.dtype.char != "Q" for a in arrays)


def _is_ours(rule: Any) -> bool:
    return isinstance(getattr(rule, "__self__", None), Collator)

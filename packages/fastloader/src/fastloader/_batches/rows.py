"""Copying chosen rows of a tensor or array, to what `default_collate` would make of them."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastloader._base.indices import Index, within
from fastloader._memory.buffers import LARGE_BYTES, fresh
from fastloader._memory.layouts import NUMPY_CODES, TORCH_CODES, Allocate, Array, readable_tensor

TENSORS = (Tensor, torch.nn.Parameter)  # any other subclass may index or stack in its own way
ARRAYS = (np.ndarray, np.memmap)

# `index_select` has no kernel for a column of these, but copies their bits as well as any others.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_REAL_DTYPES = {dtype for dtype in TORCH_CODES if not dtype.is_complex} - _SIGNED.keys()
_GRAIN = 32768  # elements: torch shares out shorter rows among its threads, and splits longer ones
_MAX_JOINED_ROW_BYTES = 16 << 10  # joining copies twice, which wider rows do not repay


class Unsuited(Exception):
    """The batch has to be loaded sample by sample."""


class Piece(NamedTuple):
    """Rows of one source, and where they go in a batch."""

    source: Any
    rows: Index
    places: Index | None = None


class Rows:
    def __init__(self, allocate: Allocate, *, in_worker: bool) -> None:
        """A worker process puts every batch in `allocate`'s memory, and others only large ones."""
        self._allocate = allocate
        self._in_worker = in_worker
        self._min_bytes = 0 if in_worker else LARGE_BYTES
        self._wraps = False  # whether to look for negative indices first, as an exception is slow

    def take(self, sources: Iterable[Any], index: Index) -> list[Tensor]:
        """The same rows of each source."""
        batch, tensor, count = [], torch.from_numpy(index), len(index)
        for source in sources:
            if (
                type(source) is Tensor
                and source.is_cpu
                and source.dtype in _REAL_DTYPES
                and not source.requires_grad
                and (source.is_contiguous() or (source.layout is torch.strided and source.ndim < 5))
                and not source.is_neg()
                and 0 < source.nbytes // source.shape[0] * count < self._min_bytes
            ):
                if self._wraps:
                    tensor = torch.from_numpy(within(index, source.shape[0]))
                try:
                    batch.append(source.index_select(0, tensor))
                    continue
                except (IndexError, RuntimeError):  # perhaps a negative index
                    self._wraps = True
            if type(source) in ARRAYS:
                batch.append(self._of_array(np.asarray(source), within(index, len(source))))
            elif type(source) in TENSORS:
                rows = torch.from_numpy(within(index, source.shape[0]))
                batch.append(self._of_tensor(source, rows))
            else:
                raise Unsuited
        return batch

    def join(self, pieces: list[Piece], count: int) -> Tensor:
        """`count` rows from several sources. torch's rules decide if those are not alike."""
        first = pieces[0].source
        if len({_form(piece.source) for piece in pieces}) != 1:
            raise Unsuited
        if first.nbytes > _MAX_JOINED_ROW_BYTES * len(first):
            raise Unsuited
        if self._in_worker and type(first) in TENSORS and not first.is_cpu:
            raise Unsuited
        whole = None
        for source, index, places in pieces:
            (rows,) = _UNPLACED.take([source], index)
            if whole is None:
                shape, code = (count, *rows.shape[1:]), TORCH_CODES[rows.dtype]
                whole = self._allocate(shape, code)[0] if rows.is_cpu else rows.new_empty(shape)
            _bits(whole)[torch.from_numpy(places)] = _bits(rows)
        return whole  # type: ignore[return-value]

    def _of_tensor(self, source: Tensor, index: Tensor) -> Tensor:
        if (
            source.layout is not torch.strided
            or source.is_nested
            or source.is_quantized
            or source.is_conj()  # `index_select` would first copy the whole of these two
            or source.is_neg()
            or (source.ndim > 4 and not source.is_contiguous())  # `stack` keeps channels last
            or (self._in_worker and (source.requires_grad or not source.is_cpu))
        ):
            raise Unsuited
        if source.requires_grad and torch.is_grad_enabled():
            # Otherwise the gradients would be summed in another order, or keep a zero's sign.
            if not 1 < len(index.unique()) == len(index):
                raise Unsuited
            return source.index_select(0, index.to(source.device, copy=True))
        if not source.is_cpu:
            rows = _bits(source).index_select(0, index.to(source.device, non_blocking=True))
            return rows.view(source.dtype) if source.dtype in _SIGNED else rows
        shape, code = (len(index), *source.shape[1:]), TORCH_CODES.get(source.dtype)
        if code is None:
            return source.index_select(0, index)
        out = self._allocate(shape, code)[0]
        _select(source, index, out)
        return out

    def _of_array(self, source: Array, index: Index) -> Tensor:
        code = NUMPY_CODES.get(source.dtype)
        if code is None or (source.ndim == 1 and source.dtype == np.uint64):  # torch refuses those
            raise Unsuited
        dense = source.flags.c_contiguous and source.flags.aligned  # or `take` copies it whole
        if source.nbytes // len(source) * len(index) < self._min_bytes:
            rows = source.take(index, 0) if dense else np.ascontiguousarray(source[index])
            return torch.from_numpy(rows)
        out, array = self._allocate((len(index), *source.shape[1:]), code)
        if dense:
            _select(readable_tensor(source), torch.from_numpy(index), out)
        elif source[:1].nbytes > _MAX_JOINED_ROW_BYTES:
            np.stack([source[i] for i in index], out=array)
        else:
            array[...] = source[index]
        return out


_UNPLACED = Rows(fresh, in_worker=False)  # for pieces, which must not take room in a slot


def _form(source: Any) -> tuple[Any, ...]:
    if type(source) in ARRAYS:
        return source.dtype, source.shape[1:]
    if type(source) not in TENSORS or source.requires_grad:
        raise Unsuited
    return source.dtype, source.shape[1:], source.device


def _bits(tensor: Tensor) -> Tensor:
    signed = _SIGNED.get(tensor.dtype)
    return tensor if signed is None else tensor.view(signed)


def _select(source: Tensor, index: Tensor, out: Tensor) -> None:
    """Long rows are cut up, so that the threads start once for the batch and not for each row."""
    width = out.numel() // len(index)
    if width >= _GRAIN and source.is_contiguous() and (parts := _parts_of_row(width)) > 1:
        source, out = source.view(-1, width // parts), out.view(-1, width // parts)
        index = (index[:, None] * parts + torch.arange(parts, device="cpu")).view(-1)
    torch.index_select(_bits(source), 0, index, out=_bits(out))


@lru_cache(maxsize=64)
def _parts_of_row(width: int) -> int:
    least = width // _GRAIN + 1
    return next((parts for parts in range(least, 16 * least) if width % parts == 0), 1)

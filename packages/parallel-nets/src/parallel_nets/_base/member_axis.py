"""Moves the member axis of a call's results from the front to where the caller finds it.

In a distribution that is axis 1 of the batch shape. Its tensors broadcast from the right, so one
that lacks batch axes, such as a covariance that all rows share, gains them first. That takes
knowing how many of a tensor's axes come after the batch's: see `_trailing_axes`.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import (
    CatTransform,
    Distribution,
    StackTransform,
    Transform,
    TransformedDistribution,
)

from parallel_nets._base import compat
from parallel_nets._base.outputs import PARTS, cannot_stack, is_flat
from parallel_nets._base.tables import as_mapping, is_table
from spec_core.containers import map_leaves

Shape = tuple[int, ...]


def batch_first(output: Any, n: int) -> Any:
    """`output` has tensors with a leading member axis of size n or 1."""
    if isinstance(output, Tensor):
        return _moved(output, n)
    if is_flat(output):
        return tuple([_moved(y, n) for y in output])
    return _Placing(n).nest(output)


def _moved(y: Tensor, n: int) -> Tensor:
    if y.shape[0] != n:
        y = y.expand(n, *y.shape[1:])
    y = y.transpose(0, 1) if y.ndim > 1 else y
    return y if y.is_sparse else y.contiguous()


class _Frame(NamedTuple):
    """One member's shapes, against which the tensors of a distribution or a transform are read."""

    axis: int  # where the members go
    lacking: Shape  # the batch axes of an enclosing distribution that this one broadcasts over
    batch: Shape
    event: Shape = ()
    transformed: bool = False  # its tensors are taken to broadcast against a sample
    in_transform: bool = False
    reshaped: bool = False  # the transforms change the number of axes


class _Placing:
    __slots__ = ("_held", "_n", "_returned")

    def __init__(self, n: int) -> None:
        self._n = n
        self._returned: dict[Any, Any] = {}  # as in `outputs.Walk`
        self._held: dict[Any, Any] = {}

    def nest(self, output: Any) -> Any:
        return map_leaves(self._leaf, output, is_leaf=is_table)

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if id(leaf) in self._held:
                return self._held[id(leaf)]
            moved = self._returned[id(leaf)] = _moved(leaf, self._n)
            return moved
        if isinstance(leaf, Distribution):
            where = type(leaf).__name__
            batch = _shapes(leaf, where)[0]
            return self._part(leaf, where, _Frame(min(len(batch), 1), (), batch))
        return as_mapping(leaf, self.nest(dict(leaf)), self._n) if is_table(leaf) else leaf

    def _as_output(self, tensor: Any) -> Any:
        if isinstance(tensor, Tensor) and id(tensor) not in self._held:
            known = self._returned.get(id(tensor))
            self._held[id(tensor)] = _moved(tensor, self._n) if known is None else known
        return self._held.get(id(tensor), tensor)

    def _part(self, value: Any, where: str, frame: _Frame, declared: int | None = None) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, where, frame, declared)
        if type(value) in (tuple, list):
            return type(value)(self._part(x, f"{where}[{i}]", frame) for i, x in enumerate(value))
        if type(value) is dict:
            return {key: self._part(x, f"{where}[{key!r}]", frame) for key, x in value.items()}
        if not isinstance(value, PARTS):
            return value
        key = id(value), frame.axis, len(frame.lacking + frame.batch)
        if key not in self._held:
            copy = self._held[key] = object.__new__(type(value))
            fill = self._distribution if isinstance(value, Distribution) else self._transform
            fill(value, copy, where, frame)
        return self._held[key]

    def _distribution(self, source: Any, copy: Any, where: str, outer: _Frame) -> None:
        (batch, event), axis = _shapes(source, where), outer.axis
        around = outer.lacking + outer.batch
        lacking = around[: max(len(around) - len(batch + event * outer.in_transform), 0)]
        whole = lacking + batch
        if len(whole) < axis or not _broadcasts(whole[:axis], around[:axis]):
            raise cannot_stack(where, f"its batch shape {list(batch)} is not {list(around)}")
        frame = _Frame(axis, lacking, batch, event)
        if isinstance(source, TransformedDistribution):
            rank = sum(map(len, _shapes(source.base_dist, where)))
            frame = frame._replace(transformed=True, reshaped=rank != len(batch + event))
        placed: dict[int, Any] = {}  # one tensor under two names
        for name, value in vars(source).items():
            if id(value) not in placed:
                declared = _declared_axes(source, name) if isinstance(value, Tensor) else None
                placed[id(value)] = self._part(value, f"{where}.{name}", frame, declared)
            vars(copy)[name] = placed[id(value)]
        shape = torch.Size((*whole[:axis], self._n, *whole[axis:]))
        compat.set_batch_shape(copy, shape)
        if copy.batch_shape != shape:
            raise cannot_stack(where, f"its batch shape cannot be set to {list(shape)}")

    def _transform(self, source: Any, copy: Any, where: str, outer: _Frame) -> None:
        """Also a constraint, whose bounds broadcast against a sample in the same way."""
        shape, fields = outer.batch + outer.event, dict(vars(source))
        if isinstance(source, CatTransform | StackTransform):
            dim = fields["dim"] = source.dim - len(shape) * (source.dim >= 0)
            if outer.reshaped or len(outer.lacking + shape) + dim < outer.axis:
                raise cannot_stack(where, "it splits the first axis of the batch")
            if isinstance(source, StackTransform) and source.dim >= 0:  # its `event_dim` tells
                fields["dim"] = source.dim + len(outer.lacking) + 1
            piece = (-1,) if isinstance(source, CatTransform) else ()
            shape = shape[:dim] + piece + shape[len(shape) + dim + 1 :]
        frame = outer._replace(batch=shape, event=(), transformed=True, in_transform=True)
        for name, value in fields.items():
            if name == compat.TRANSFORM_CACHE and isinstance(source, Transform):
                vars(copy)[name] = tuple(map(self._as_output, value))
            else:
                vars(copy)[name] = self._part(value, f"{where}.{name}", frame)

    def _tensor(self, stacked: Tensor, where: str, frame: _Frame, declared: int | None) -> Tensor:
        trailing = _trailing_axes(stacked, where, frame, declared)
        if trailing is None:
            return stacked[0]
        whole = frame.lacking + frame.batch
        shape = (1,) * (len(whole) + trailing - stacked.ndim + 1) + tuple(stacked.shape[1:])
        stays_small = declared is None or where.rpartition(".")[2] in compat.DISTRIBUTION_AXES
        spread = shape if stays_small else whole + shape[len(whole) :]
        if spread == stacked.shape[1:] and frame.axis == min(len(spread), 1):
            return self._as_output(stacked)  # type: ignore[no-any-return]
        padded = stacked.reshape(len(stacked), *shape)
        return padded.expand(self._n, *spread).movedim(0, frame.axis).contiguous()


def _shapes(distribution: Distribution, where: str) -> tuple[Shape, Shape]:
    try:
        return tuple(distribution.batch_shape), tuple(distribution.event_shape)
    except AttributeError:
        raise cannot_stack(where, "it has no batch_shape") from None


def _declared_axes(distribution: Distribution, name: str) -> int | None:
    with contextlib.suppress(NotImplementedError, KeyError):
        return int(distribution.arg_constraints[name].event_dim)
    return compat.DISTRIBUTION_AXES.get(name)


def _trailing_axes(stacked: Tensor, where: str, frame: _Frame, declared: int | None) -> int | None:
    """How many axes come after the batch's, or None for a tensor that needs no member axis."""
    shape, batch, event = tuple(stacked.shape[1:]), frame.batch, frame.event
    like_sample = _broadcasts(shape, batch + event)
    if frame.reshaped and frame.in_transform:
        if len(shape) <= 1 and _alike(stacked):
            return None
        raise cannot_stack(where, "it lies among transforms that change the number of axes")
    trusted = declared is not None and not (frame.transformed and like_sample)
    if trusted and _broadcasts(shape[: len(shape) - (declared or 0)], batch):
        return declared
    if like_sample and shape and len(shape) == len(batch + event):
        return len(event)
    if batch and shape[: len(batch)] == batch and not (like_sample or frame.in_transform):
        return len(shape) - len(batch)
    if _alike(stacked):
        return None
    if like_sample and (frame.transformed or not event or not _broadcasts(shape, batch)):
        return len(event)
    if not (batch or like_sample or frame.in_transform):
        return len(shape)
    raise cannot_stack(
        where,
        f"its shape {list(shape)} does not tell which axes are the batch's, {list(batch)}; "
        "expand it to the batch shape, or list it in arg_constraints",
    )


def _broadcasts(shape: Shape, to: Shape) -> bool:
    """An axis of `to` that is -1 takes any size."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(a == b or a == 1 or b == -1 for a, b in pairs)


def _alike(stacked: Tensor) -> bool:
    """Whether one member's tensor serves all, gradients included."""
    if len(stacked) == 1:
        return True
    known = compat.is_plain(stacked) and not stacked.requires_grad
    return known and torch.equal(stacked, stacked[:1].expand_as(stacked))

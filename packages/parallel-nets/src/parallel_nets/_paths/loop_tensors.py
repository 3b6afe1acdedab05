"""Hands each member of a loop its tensors, in about the memory that a loop by hand takes."""

from typing import Any

import torch
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._base.arguments import Stack
from parallel_nets._base.compare import same_values
from parallel_nets._storage.blueprint import BaseLayer
from parallel_nets._storage.member_parameter import MemberParameter
from parallel_nets._storage.selection import Members, allow_marks, unstack
from spec_core.containers import map_leaves

# A member works on copies of smaller buffers, so that a call that fails leaves them as they were.
_COPIED_BUFFER_MAX_BYTES = 2**16
# A smaller input is copied for each member sooner than it is checked for writes.
_SHARED_INPUT_MIN_BYTES = 2**16


def is_recording() -> bool:
    """Whether `torch.export` or `torch.jit.trace` is at work."""
    return torch.compiler.is_exporting() or bool(compat.is_tracing())


def is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter, MemberParameter) and compat.is_plain(
        tensor
    )
    return plain and tensor.layout is torch.strided and not tensor.is_nested


class Slices:
    """The members' parameters and buffers."""

    def __init__(self, layer: BaseLayer, members: Members, exact_layouts: bool) -> None:
        self._members, self._exact = members, exact_layouts
        self._eager = not (members.compiled or is_recording())
        self._untransformed = compat.is_untransformed()
        self._renormalises = any(getattr(part, "max_norm", None) for part in layer.modules())
        # By the id of the stacked tensor: it, its flag before the call, and the members' slices.
        self._parameters: dict[int, tuple[Tensor, bool, Any]] = {}
        self._buffers: dict[int, list[tuple[Tensor, int | None]]] = {}
        self._in_place: set[int] = set()

    def parameter(self, stacked: Tensor, position: int) -> Tensor:
        if id(stacked) not in self._parameters:
            self._members.looped.add(id(allow_marks(stacked)))
            self._parameters[id(stacked)] = stacked, stacked.requires_grad, self._split(stacked)
        piece = self._parameters[id(stacked)][2][position]
        return piece if type(piece) is MemberParameter else compat.as_parameter(piece)

    def _split(self, stacked: Tensor) -> Any:
        source = self._members.of(stacked)
        # Renormalising needs indexed slices, but the backward of `unstack` is much cheaper.
        if self._renormalises and not source.is_sparse:
            return self._apart(source)
        if is_recording():
            return self._apart(source.unbind())
        if not (self._eager and is_ordinary(source) and self._untransformed):
            return self._apart(unstack(source, writable=True))
        if source.requires_grad and torch.is_grad_enabled():
            pieces = unstack(source, writable=True)
        else:
            learns = stacked.requires_grad and not source.is_inference()
            pieces = tuple(piece.data.requires_grad_(learns) for piece in source.data.unbind())
        if self._exact:
            for piece in pieces:
                piece.data = piece.data.clone()
        pairs = zip(pieces, self._members.indices, strict=True)
        return [MemberParameter.of(piece, stacked, index) for piece, index in pairs]

    def _apart(self, pieces: Any) -> Any:
        return tuple(piece.clone() for piece in pieces) if self._exact else pieces

    def buffer(self, stacked: Tensor, position: int) -> Tensor:
        source = self._members.of(stacked)
        piece: Tensor = source[position]
        plain = self._eager and self._untransformed and is_ordinary(source)
        if (
            not plain
            or self._exact
            or source.requires_grad
            or piece.nbytes <= _COPIED_BUFFER_MAX_BYTES
        ):
            piece = piece.clone()
        else:
            piece = piece.data
            self._in_place.add(id(stacked))
        self._buffers.setdefault(id(stacked), []).append((piece, compat.version(piece)))
        return piece

    def need_storing(self, stacked: Tensor | None, values: list[Any], training: bool) -> bool:
        """Whether the members' `values` of a buffer may differ from what is stored."""
        given = self._buffers.get(id(stacked), ())
        if len(given) != len(values):
            return True
        if any(value is not piece for value, (piece, _) in zip(values, given, strict=True)):
            return True
        if id(stacked) in self._in_place:
            source = self._members.of(stacked)
            return not all(compat.shares_memory(value, source) for value in values)
        if is_recording() and not training:  # a norm's own update would not show in the version
            return any(compat.version(piece) != version for piece, version in given)
        return True

    def changed_flags(self) -> dict[int, bool]:
        """The flags that the members have left changed, by the id of the stacked parameter."""
        flags = {}
        for key, (stacked, before, pieces) in self._parameters.items():
            if isinstance(pieces, list) and not pieces[0].is_inference():
                left = {piece.requires_grad for piece in pieces}
                if len(left) > 1:
                    raise RuntimeError(
                        f"forward leaves a parameter of shape {list(stacked.shape[1:])} frozen in "
                        "only some members, but requires_grad must be the same in all"
                    )
                if left != {before}:
                    flags[key] = not before
        return flags

    def restore_flags(self) -> None:
        for stacked, before, _ in self._parameters.values():
            if stacked.requires_grad != before:
                stacked.requires_grad_(before)

    def write_back(self, flags: dict[int, bool]) -> None:
        """Stores the new `flags`, and parameters after `weight.data = ...`."""
        if not self._eager:
            return
        self._members.may_have_written = True
        for key, (stacked, before, pieces) in self._parameters.items():
            if stacked.requires_grad != flags.get(key, before):
                stacked.requires_grad_(flags.get(key, before))
            source = self._members.of(stacked)
            for position, piece in enumerate(
                () if pieces is source or source.is_sparse else pieces
            ):
                # Inside `torch.func`, memory cannot be compared.
                if not compat.shares_memory(piece, source) and compat.is_plain(piece):
                    source.data[position] = piece.data


class Inputs:
    """The members' arguments. Each sees them as the caller gave them, whatever another wrote."""

    def __init__(self, members: Members, exact_layouts: bool) -> None:
        self._members, self._exact = members, exact_layouts
        self._slices: dict[int, tuple[Tensor, ...]] = {}
        self._shares: dict[int, bool] = {}
        self._shared: dict[int, tuple[Tensor, int | None]] = {}

    def of(self, args: Any, kwargs: dict[str, Any], position: int) -> Any:
        if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
            return (self._copy(args[0]),), kwargs
        return self._of_any((args, kwargs), position)

    def _of_any(self, call: Any, position: int) -> Any:
        made: dict[int, Tensor] = {}

        def argument(leaf: Any) -> Any:
            tensor = leaf.tensor if isinstance(leaf, Stack) else leaf
            if not isinstance(tensor, Tensor):
                return leaf
            if id(tensor) not in made:
                made[id(tensor)] = (
                    self._copy(leaf) if tensor is leaf else self._slice(tensor, position)
                )
            return made[id(tensor)]

        return map_leaves(argument, call)

    def _slice(self, stacked: Tensor, position: int) -> Tensor:
        if id(stacked) not in self._slices:
            self._slices[id(stacked)] = stacked.unbind() if is_recording() else unstack(stacked)
        piece = self._slices[id(stacked)][position]
        strided = piece.layout is torch.strided
        return piece.clone(memory_format=torch.contiguous_format if strided else None)

    def _is_worth_sharing(self, tensor: Tensor) -> bool:
        if id(tensor) not in self._shares:
            eager = not (self._members.compiled or is_recording())
            dense = type(tensor) is Tensor and tensor.layout is torch.strided
            small = eager and dense and tensor.nbytes < _SHARED_INPUT_MIN_BYTES
            self._shares[id(tensor)] = eager and not small and compat.is_plain(tensor)
        return self._shares[id(tensor)]

    def _copy(self, tensor: Tensor) -> Tensor:
        """Graphs keep their inputs alive, so members share one copy until one writes to it."""
        if self._exact:
            return tensor
        if not (torch.is_grad_enabled() and self._is_worth_sharing(tensor)):
            return tensor.clone()
        copied, version = self._shared.get(id(tensor), (None, None))
        if (
            copied is None
            or version is None
            or compat.version(copied) != version
            or (tensor.is_cpu and not same_values(copied, tensor))  # a write through `.data`
        ):
            copied = tensor.clone()
            self._shared[id(tensor)] = copied, compat.version(copied)
        return copied.view_as(copied) if is_ordinary(copied) else copied

"""Picks some members' tensors for a call, and sends gradients and buffer updates back.

A member that was not picked gets a gradient of negative zero. That adds to any other gradient
without changing it, and it stays negative zero under scaling and averaging, so the optimizers can
tell from the gradient alone which members no backward reached. Arithmetic can give negative zeros
too, so they count as marks only in a parameter that has been through `allow_marks`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._storage import sparse
from parallel_nets._storage.blueprint import BaseLayer, stacked_tensors
from spec_core import checks

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Members:
    """The members that take part in a call, and stand-ins for the stacked tensors, by id."""

    __slots__ = ("compiled", "indices", "looped", "may_have_written", "n", "tensors")

    def __init__(
        self,
        indices: Sequence[int],
        tensors: dict[int, Tensor] | None = None,
        *,
        compiled: bool = False,
    ) -> None:
        self.compiled = compiled
        self.may_have_written = False  # to parameters, in a way that leaves no trace
        self.looped: set[int] = set()  # the ids of parameters whose gradients may carry marks
        self.indices = indices
        self.n = len(indices)
        self.tensors = tensors or {}

    def of(self, stacked: Any) -> Any:
        return self.tensors.get(id(stacked), stacked)


def as_index(value: Any, n: int, name: str) -> int:
    index = checks.index(value, name)
    if not -n <= index < n:
        raise IndexError(f"{name} must be a member from 0 to {n - 1}, got {index}")
    return index % n


def as_indices(values: Any, n: int) -> list[int]:
    items = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(items, Sequence):
        raise TypeError(f"indices must be a list or a 1-D tensor of members, got {values!r}")
    if not items:
        raise ValueError("indices must name at least one member, got none")
    return [as_index(item, n, "each of indices") for item in items]


def allow_marks(parameter: Tensor) -> Tensor:
    """Records that from now on a backward may reach only some of `parameter`'s members."""
    vars(parameter)["_has_member_marks"] = True
    return parameter


def has_marks(parameter: Tensor) -> bool:
    return "_has_member_marks" in vars(parameter)


def reached(grad: Tensor) -> Tensor:
    """For each member, whether `grad` holds anything but the mark."""
    integers = _INTEGERS[grad.element_size()]  # of which the smallest has the bits of -0.0
    return grad.reshape(len(grad), -1).view(integers).amax(1) > torch.iinfo(integers).min


def mark_zeroed(parameters: Sequence[Tensor]) -> None:
    """Gives gradients that have been zeroed the mark, which a positive zero would swallow."""
    for parameter in parameters:
        if parameter.grad is not None:
            vars(parameter.grad.fill_(-0.0))["_was_zeroed"] = True


def is_unreached(grad: Tensor, index: int) -> bool:
    """Whether a lone member would have no gradient at all."""
    if "_was_zeroed" in vars(grad) or grad.is_sparse or grad.is_complex() or not grad.numel():
        return False
    return not reached(grad[index : index + 1].detach().contiguous()).item()


class _Choice:
    """What `_Pick` needs in backward. Saved tensors would not outlive a reentrant checkpoint's."""

    def __init__(self, indices: list[int], learning: list[Tensor], looped: set[int]) -> None:
        self.indices, self.keys, self.looped = indices, list(map(id, learning)), looped


class _Pick(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(choice: _Choice, *stacked: Tensor) -> tuple[Tensor, ...]:
        index = torch.tensor(choice.indices, device="cpu")
        return tuple(tensor.index_select(0, index.to(tensor.device)) for tensor in stacked)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.choice, ctx.n = inputs[0], inputs[1].shape[0]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        index = torch.tensor(ctx.choice.indices, device="cpu")

        def scatter(key: int, grad: Tensor | None) -> Tensor | None:
            if grad is None:
                return None
            if grad.is_sparse:
                rows = [torch.zeros_like(grad[0]) for _ in range(ctx.n)]
                for position, i in enumerate(ctx.choice.indices):
                    rows[i] = rows[i] + grad[position]
                return sparse.stack(rows)
            full, places = grad.new_full((ctx.n, *grad.shape[1:]), -0.0), index.to(grad.device)
            if key not in ctx.choice.looped:  # so that a gradient of negative zero is no mark
                full.index_fill_(0, places, 0.0)
            return full.index_add_(0, places, grad)

        return None, *map(scatter, ctx.choice.keys, grads)


class _Unstack(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(stacked: Tensor, writable: bool) -> tuple[Tensor, ...]:
        if stacked.is_sparse:
            return tuple(stacked[i].coalesce() for i in range(len(stacked)))
        return tuple(piece.data for piece in stacked.unbind()) if writable else stacked.unbind()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool], output: Any) -> None:
        ctx.set_materialize_grads(False)
        # Writable slices count their own changes, so autograd would miss one to the whole.
        stacked, writable = inputs
        ctx.watched = (stacked, compat.version(stacked)) if writable else None

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        like = next((grad for grad in grads if grad is not None), None)
        if like is None:
            return None, None
        if ctx.watched is not None and compat.version(ctx.watched[0]) != ctx.watched[1]:
            raise RuntimeError(
                f"a parameter of shape {list(ctx.watched[0].shape)} has been modified by an "
                "inplace operation between forward and backward"
            )
        if like.layout is not torch.strided:
            return sparse.stack([torch.zeros_like(like) if g is None else g for g in grads]), None
        return torch.stack([torch.full_like(like, -0.0) if g is None else g for g in grads]), None


def unstack(stacked: Tensor, *, writable: bool = False) -> tuple[Tensor, ...]:
    """`unbind`, where a member that does not use its slice counts as not reached.

    A member may change a `writable` slice under `no_grad` without spoiling the others' graphs.
    """
    if not (stacked.requires_grad and torch.is_grad_enabled()):
        return _Unstack.forward(stacked, False)
    writable = writable and compat.is_plain(stacked) and compat.version(stacked) is not None
    slices: tuple[Tensor, ...] = _Unstack.apply(stacked, writable)
    return slices


class Selection:
    """The tensors of the members `indices`, out of those that `source` stands for."""

    def __init__(self, layers: Sequence[BaseLayer], indices: list[int], source: Members) -> None:
        parameters = stacked_tensors(layers, "_parameters")
        self._buffers = stacked_tensors(layers, "_buffers")
        self._source, self._parameters = source, parameters
        self._index = index = torch.tensor(indices, device="cpu")
        chosen: dict[int, Tensor] = {}
        looped: set[int] = set()
        if torch.is_grad_enabled() and not compat.is_tracing():
            learning = [allow_marks(p) for p in parameters if p.requires_grad]
            if learning:
                outputs = _Pick.apply(_Choice(indices, learning, looped), *map(source.of, learning))
                chosen.update(zip(map(id, learning), outputs, strict=True))
        for tensor in (*parameters, *self._buffers):
            if id(tensor) not in chosen:
                chosen[id(tensor)] = source.of(tensor).index_select(0, index.to(tensor.device))
        self.members = Members(indices, source.tensors | chosen, compiled=source.compiled)
        self.members.looped = looped

    def write_back(self) -> None:
        unsure = self.members.may_have_written
        written = [p for p in self._parameters if unsure or compat.version(self.members.of(p)) != 0]
        for stacked in (*self._buffers, *written):
            target, values = self._source.of(stacked), self.members.of(stacked).detach()
            if target.is_sparse:
                if not compat.is_traced(target):
                    sparse.put(target, {i: values[k] for k, i in enumerate(self.members.indices)})
                continue
            index = self._index.to(target.device)
            transformed = not (compat.is_plain(values) or compat.is_traced(values))
            if transformed and torch.equal(target[index], values):  # `torch.func` forbids writing
                continue
            # As with BatchNorm's own update, graphs that saved the tensor must stay usable.
            target = target if compat.is_traced(target) or compat.is_tracing() else target.data
            target.index_copy_(0, index, values)

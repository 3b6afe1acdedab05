"""One member's slice of a stacked parameter, which a looped `forward` can treat as a parameter."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from parallel_nets._base import compat
from parallel_nets._storage.selection import allow_marks, is_unreached, unstack

_Tensor: Any = Tensor


class _Alias(torch.autograd.Function):
    """The memory of `source` as a tensor that is no view, so that either can be detached alone."""

    @staticmethod
    def forward(ctx: Any, source: Tensor) -> Tensor:
        return source.data

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


class _Attach(torch.autograd.Function):
    """Makes the gradient of `detached`, that very object, flow to `source`."""

    @staticmethod
    def forward(ctx: Any, detached: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(detached)
        return detached

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, grads[0]


class MemberParameter(nn.Parameter):
    """To autograd it is the result of an operation, which has no `grad` and cannot be frozen."""

    _member_of: tuple[Tensor, int]  # the stacked parameter, and the member's index in it
    _member_source: Tensor | None = None  # where its gradient went before it was frozen

    @classmethod
    def of(cls, piece: Tensor, stacked: Tensor, index: int) -> Tensor:
        piece.__class__ = cls
        vars(piece)["_member_of"] = stacked, index
        return piece

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.data.clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return True

    @property
    def grad(self) -> Tensor | None:
        stacked, index = self._member_of
        whole = stacked.grad
        return None if whole is None or is_unreached(whole, index) else whole[index]

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        stacked, index = self._member_of
        allow_marks(stacked)
        if stacked.grad is None and value is not None:
            stacked.grad = torch.full_like(stacked, -0.0)
        if stacked.grad is not None:
            stacked.grad[index] = -0.0 if value is None else value

    @property
    def requires_grad(self) -> bool:
        return bool(_Tensor.requires_grad.__get__(self))

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad == self.requires_grad:
            return self
        if self.is_inference() or torch.is_inference_mode_enabled():
            Tensor.requires_grad_(self, requires_grad)
            self._member_source = self._member_source  # a loop sees from it that a flag was set
            return self
        with torch.enable_grad():
            if not requires_grad:
                self._member_source = _Alias.apply(self) if self.grad_fn is not None else None
                self.detach_()
                return self
            if self._member_source is None:
                stacked, index = self._member_of
                self._member_source = unstack(stacked.requires_grad_())[index]
            with compat.keeping_version(self):
                _Attach.apply(self, self._member_source)
        return self

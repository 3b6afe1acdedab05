"""Stochastic gradient descent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_nets._ensemble import Ensemble
from parallel_nets.optim._base import (
    MaxNorm,
    MemberOptimizer,
    PerMemberFloat,
    each_member,
    number,
    size_of,
)


class SGD(MemberOptimizer):
    """`torch.optim.SGD` for each member. Every setting is one value, or one for each member."""

    _moments = ("momentum_buffer",)

    def __init__(
        self,
        ensemble: Ensemble,
        lr: PerMemberFloat = 1e-3,
        momentum: PerMemberFloat = 0.0,
        dampening: PerMemberFloat = 0.0,
        weight_decay: PerMemberFloat = 0.0,
        nesterov: bool | Sequence[bool] = False,
        *,
        max_grad_norm: MaxNorm = None,
    ) -> None:
        n = size_of(ensemble)
        given = {"lr": lr, "momentum": momentum, "dampening": dampening}
        given["weight_decay"] = weight_decay
        settings = {k: [number(x, k) for x in each_member(v, n, k)] for k, v in given.items()}
        flags = each_member(nesterov, n, "nesterov")
        for flag, m, d in zip(flags, settings["momentum"], settings["dampening"], strict=True):
            if flag and (not m or d):
                raise ValueError(f"nesterov needs a momentum and no dampening, got {m} and {d}")
        super().__init__(ensemble, max_grad_norm, nesterov=flags, **settings)

    def _factors(self, group: dict[str, Any], step: float) -> tuple[float, ...]:
        lr, momentum = float(group["lr"]), group["momentum"]
        taken = 1 - group["dampening"] if momentum and step > 1 else 1
        of_grad, of_buffer = (-lr, -lr * momentum) if group["nesterov"] else (0, -lr)
        # Without momentum the buffer stays zero, as if it were not there.
        if not momentum:
            taken, of_grad, of_buffer = 0, -lr, 0
        return group["weight_decay"], momentum or 1, taken, of_grad, of_buffer

    def _apply(self, p: Tensor, grad: Tensor, state: Any, factors: tuple[Tensor, ...]) -> None:
        decay, momentum, taken, of_grad, of_buffer = factors
        if self._uses("weight_decay"):
            grad = torch.addcmul(grad, p, decay)
        if self._uses("momentum"):
            p.addcmul_(state["momentum_buffer"].mul_(momentum).addcmul_(grad, taken), of_buffer)
        if any(group["nesterov"] or not group["momentum"] for group in self.param_groups):
            p.addcmul_(grad, of_grad)

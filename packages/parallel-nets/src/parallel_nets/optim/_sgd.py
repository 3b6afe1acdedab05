"""Stochastic gradient descent."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from parallel_nets._ensemble import Ensemble
from parallel_nets.optim._base import MaxNorm, MemberOptimizer, PerMemberFloat


class SGD(MemberOptimizer):
    """`torch.optim.SGD` for each member. Every setting is one value, or one for each member."""

    _rule = 2
    _moments = ("momentum_buffer",)
    _idle = (0, 1, 0, 0, 0)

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
        numbers = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(ensemble, max_grad_norm, nesterov=nesterov, lr=lr, **numbers)
        for _, m, d, ahead in map(self._numbers, self.param_groups):
            if ahead and (not m or d):
                raise ValueError(f"nesterov needs a momentum and no dampening, got {m} and {d}")

    def _numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        return group["weight_decay"], group["momentum"], group["dampening"], group["nesterov"]

    def _factors(self, step: Tensor, lr: Tensor, *numbers: Tensor) -> Sequence[Tensor]:
        decay, momentum, dampening, nesterov = numbers
        # Without momentum the buffer stays zero, as if it were not there.
        moves, ahead = momentum != 0, nesterov != 0
        taken = (1 - dampening * (step > 1)) * moves
        of_grad, of_buffer = -lr * (ahead | ~moves), -lr * momentum.where(ahead, moves)
        return decay, momentum.where(moves, 1), taken, of_grad, of_buffer

    def _apply(self, p: Tensor, grad: Tensor, state: dict[str, Tensor], *factors: Tensor) -> None:
        momentum, taken, of_grad, of_buffer = factors
        if self._uses("momentum"):
            p.addcmul_(state["momentum_buffer"].mul_(momentum).addcmul_(grad, taken), of_buffer)
        if any(group["nesterov"] or not group["momentum"] for group in self.param_groups):
            p.addcmul_(grad, of_grad)

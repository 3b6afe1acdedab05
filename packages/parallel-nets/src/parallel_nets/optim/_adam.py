"""Adam and AdamW."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._ensemble import Ensemble
from parallel_nets.optim._base import MaxNorm, MemberOptimizer, PerMemberFloat, Update
from parallel_nets.optim._fused import BLOCK, FusedAdam

# Below this size, a fused call for each member costs more than the unfused arithmetic.
_FUSED_MIN_SIZE = 2048


class Adam(MemberOptimizer):
    """`torch.optim.Adam` for each member. Every setting is one value, or one for each member."""

    _rule = 0
    _moments = ("exp_avg", "exp_avg_sq")
    _idle = (0, 0, 0, 1, 0)
    _decoupled: ClassVar[bool] = False

    def __init__(
        self,
        ensemble: Ensemble,
        lr: PerMemberFloat = 1e-3,
        betas: Sequence[PerMemberFloat] = (0.9, 0.999),
        eps: PerMemberFloat = 1e-8,
        weight_decay: PerMemberFloat = 0.0,
        *,
        max_grad_norm: MaxNorm = None,
    ) -> None:
        super().__init__(
            ensemble, max_grad_norm, betas=betas, lr=lr, eps=eps, weight_decay=weight_decay
        )

    def _numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        return *map(float, group["betas"]), group["eps"], group["weight_decay"]

    def _factors(self, step: Tensor, lr: Tensor, *numbers: Tensor) -> Sequence[Tensor]:
        beta1, beta2, eps, decay = numbers
        root = (1 - beta2**step).sqrt()
        decay = lr * decay if self._decoupled else decay
        return decay, 1 - beta1, 1 - beta2, eps * root, lr * root / (beta1**step - 1)

    def _decay(self, p: Tensor, grad: Tensor, factor: Tensor) -> Tensor:
        if not self._decoupled:
            return super()._decay(p, grad, factor)
        p.mul_(1 - factor)
        return grad

    def _apply(self, p: Tensor, grad: Tensor, state: dict[str, Tensor], *factors: Tensor) -> None:
        rate1, rate2, eps, step_size = factors  # at least float32, since float16 lacks the range
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        mean.lerp_(grad, rate1.to(p.dtype))
        scratch = grad * rate2
        square.mul_(1 - rate2).addcmul_(scratch, grad)
        torch.sqrt(square.to(scratch.dtype), out=scratch).add_(eps)
        p.addcmul_(torch.div(mean, scratch, out=scratch), step_size)

    def _update(self, updates: list[Update]) -> None:
        kernel = compat.fused_adam(self._decoupled)
        if kernel is None or not updates[0].parameter.is_cpu:
            super()._update(updates)
            return
        settings = [(float(g["lr"]), *self._numbers(g)) for g in self.param_groups]
        fused, rest = FusedAdam(settings, kernel), []
        for update in updates:
            parameter, grad, state, active = update
            held = (parameter, grad, state["exp_avg"], state["exp_avg_sq"])
            size = parameter.numel() // len(settings)
            pays = fused.uniform or (size >= _FUSED_MIN_SIZE and size % BLOCK == 0)
            if pays and all(map(Tensor.is_contiguous, held)):
                flags = [True] * len(settings) if active is None else active.tolist()
                fused.add(held, state["step"].tolist(), flags)
            else:
                rest.append(update)
        fused.run()
        # The fused kernel leaves this out, and a graph from before the step would pass as valid.
        torch.autograd.graph.increment_version([update.parameter for update in updates])
        if rest:
            super()._update(rest)


class AdamW(Adam):
    """`torch.optim.AdamW` for each member. Every setting is one value, or one for each member."""

    _rule = 1
    _decoupled = True

    def __init__(
        self,
        ensemble: Ensemble,
        lr: PerMemberFloat = 1e-3,
        betas: Sequence[PerMemberFloat] = (0.9, 0.999),
        eps: PerMemberFloat = 1e-8,
        weight_decay: PerMemberFloat = 1e-2,
        *,
        max_grad_norm: MaxNorm = None,
    ) -> None:
        super().__init__(ensemble, lr, betas, eps, weight_decay, max_grad_norm=max_grad_norm)

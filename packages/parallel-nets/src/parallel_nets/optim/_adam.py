"""Adam and AdamW."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from parallel_nets import _compat
from parallel_nets._ensemble import Ensemble
from parallel_nets.optim._base import (
    MaxNorm,
    MemberOptimizer,
    PerMemberFloat,
    each_member,
    number,
    size_of,
)

# torch's fused kernel rounds its scalar tail unlike its vector body. Members whose size is a
# multiple of this have no tail, so they get the same bits in one call for all or in one call each.
_FUSED_MULTIPLE = 64
# Below this size, a call for each member costs more than the unfused arithmetic.
_FUSED_MIN_SIZE = 2048


class Adam(MemberOptimizer):
    """`torch.optim.Adam` for each member. Every setting is one value, or one for each member."""

    _moments = ("exp_avg", "exp_avg_sq")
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
        n = size_of(ensemble)
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        settings = {k: [number(x, k) for x in each_member(v, n, k)] for k, v in numbers.items()}
        super().__init__(ensemble, max_grad_norm, betas=_betas(betas, n), **settings)

    def _factors(self, group: dict[str, Any], step: float) -> tuple[float, ...]:
        lr, (beta1, beta2), decay = float(group["lr"]), group["betas"], group["weight_decay"]
        root = math.sqrt(1 - beta2**step)
        decay = 1 - lr * decay if self._decoupled else decay
        return decay, 1 - beta1, 1 - beta2, group["eps"] * root, -lr * root / (1 - beta1**step)

    def _apply(self, p: Tensor, grad: Tensor, state: Any, factors: tuple[Tensor, ...]) -> None:
        decay, rate1, rate2, eps, step_size = (f.to(p.dtype) for f in factors)
        if self._uses("weight_decay"):
            if self._decoupled:
                p.mul_(factors[0])
            else:
                grad = torch.addcmul(grad, p, decay)
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        mean.lerp_(grad, rate1)
        scratch = grad * grad
        square.lerp_(scratch, rate2)
        torch.sqrt(square, out=scratch).add_(eps)
        p.addcmul_(torch.div(mean, scratch, out=scratch), step_size)

    def _update(
        self, parameter: Tensor, grad: Tensor, state: Any, active: list[bool], cache: dict[Any, Any]
    ) -> None:
        size = parameter.numel() // len(active)
        held = (parameter, grad, state["exp_avg"], state["exp_avg_sq"])
        if not (
            size >= _FUSED_MIN_SIZE
            and size % _FUSED_MULTIPLE == 0
            and parameter.is_cpu
            and all(tensor.is_contiguous() for tensor in held)
        ):
            super()._update(parameter, grad, state, active, cache)
            return
        cohorts: dict[tuple[float, ...], list[int]] = {}
        for i, (g, step) in enumerate(zip(self.param_groups, state["step"].tolist(), strict=True)):
            if active[i]:
                key = (step, float(g["lr"]), *g["betas"], g["eps"], g["weight_decay"])
                cohorts.setdefault(key, []).append(i)
        for (_, *settings), members in cohorts.items():
            everyone = len(members) == len(active)
            lists = [[x] if everyone else [x[i] for i in members] for x in held]
            steps = [state["step"][members[0]]] * len(lists[0])
            _compat.fused_adam(self._decoupled, [*lists, [], steps], *settings)


class AdamW(Adam):
    """`torch.optim.AdamW` for each member. Every setting is one value, or one for each member."""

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


def _betas(betas: Any, n: int) -> list[tuple[float, ...]]:
    betas = betas.tolist() if hasattr(betas, "tolist") else betas
    nested = isinstance(betas, tuple | list) and betas and isinstance(betas[0], tuple | list)
    pairs = each_member(betas, n, "betas") if nested else [betas] * n
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"betas must be a pair, or a pair for each member, got {betas!r}")
    return [tuple(number(beta, "betas", below=1) for beta in pair) for pair in pairs]

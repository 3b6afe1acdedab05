"""What the optimizers share: a param group for each member, clipping, and skipped members.

`param_groups[i]` holds member i's settings, so torch's schedulers work. The stacked parameters are
listed once, in the first group, so code that walks all groups, such as `GradScaler`, meets each
once. Every state tensor, `step` included, has a leading member axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from parallel_nets._ensemble import Ensemble
from parallel_nets._selection import mark_zeroed, unreached
from parallel_nets._stacked import stacked_tensors

PerMemberFloat: TypeAlias = float | Sequence[float] | Tensor
MaxNorm: TypeAlias = float | Sequence[float | None] | Tensor | None


def each_member(value: Any, n: int, name: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, tuple | list) else [value] * n
    if len(values) != n:
        raise ValueError(f"{name} must be one value, or {n} for the {n} members, got {len(values)}")
    return values


def number(value: Any, name: str, below: float = math.inf) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= value < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, got {value}")
    return float(value)


def size_of(ensemble: Any) -> int:
    if not isinstance(ensemble, Ensemble):
        raise TypeError(
            "ensemble must be an Ensemble or the result of make_parallel (and not its "
            f"parameters()), got {type(ensemble).__name__}"
        )
    return len(ensemble)


def columns(rows: Sequence[Sequence[float]], like: Tensor) -> tuple[Tensor, ...]:
    """A row of numbers for each member -> a tensor for each number, broadcastable to `like`."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    table = torch.tensor(rows, dtype=dtype, device=like.device).t()
    return table.reshape(*table.shape, *[1] * (like.ndim - 1)).unbind()


class MemberOptimizer(torch.optim.Optimizer):
    _moments: tuple[str, ...]

    def __init__(self, ensemble: Ensemble, max_grad_norm: MaxNorm, **settings: list[Any]) -> None:
        n = len(ensemble)
        settings["max_grad_norm"] = [
            None if limit is None or limit == math.inf else number(limit, "max_grad_norm")
            for limit in each_member(max_grad_norm, n, "max_grad_norm")
        ]
        parameters = stacked_tensors(ensemble._engine.layers(ensemble), "_parameters")
        stacked = set(map(id, parameters))
        for name, parameter in ensemble.named_parameters():
            if parameter.requires_grad and (id(parameter) not in stacked or parameter.is_complex()):
                raise ValueError(
                    f"{name} is complex or shared by all members, so it needs a torch optimizer"
                )
        groups = [{name: values[i] for name, values in settings.items()} for i in range(n)]
        super().__init__(parameters, groups[0])
        self.param_groups += [{**group, "params": []} for group in groups[1:]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise TypeError("each param group is a member; add members with select_()")
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        mark_zeroed(self.param_groups[0]["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps each member that a backward has reached, unless its gradient is not finite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        if parameters:
            self._require_size(parameters[0].shape[0])
            with torch.no_grad():
                self._step(parameters)
        return loss

    def _step(self, parameters: list[Any]) -> None:
        n = len(self.param_groups)
        grads = [p.grad for p in parameters]
        parts = torch.stack([_member_norms(grad) for grad in grads])
        totals = torch.linalg.vector_norm(parts, dim=0).tolist()
        finite = [math.isfinite(total) for total in totals]
        limits = [group["max_grad_norm"] for group in self.param_groups]
        scales = [
            [min(1.0, limit / (total + 1e-6)) if ok and limit is not None else 1.0]
            for limit, total, ok in zip(limits, totals, finite, strict=True)
        ]
        clips = scales != [[1.0]] * n
        cache: dict[Any, Any] = {}
        for parameter, grad, norms in zip(parameters, grads, parts.tolist(), strict=True):
            active = finite
            if 0.0 in norms:
                marks = unreached(parameter, grad)
                active = [ok and not mark for ok, mark in zip(finite, marks, strict=True)]
            if not any(active):
                continue
            state = self.state[parameter]
            if not state:
                state["step"] = torch.zeros(n, dtype=torch.float32, device="cpu")
                state.update({name: torch.zeros_like(parameter) for name in self._moments})
            state["step"].add_(1 if all(active) else state["step"].new_tensor(active))
            if clips:
                grad = (grad * columns(scales, grad)[0]).to(grad.dtype)
            self._update(parameter, grad, state, active, cache)

    def _update(
        self, parameter: Tensor, grad: Tensor, state: Any, active: list[bool], cache: dict[Any, Any]
    ) -> None:
        """Updates all members and then puts the skipped ones back.

        So a member's arithmetic, down to the last bit, does not depend on who else takes the step.
        """
        skipped = [i for i, steps in enumerate(active) if not steps]
        written = [parameter, *(state[name] for name in self._moments)]
        saved = [tensor[skipped] for tensor in written] if skipped else []
        steps = tuple(state["step"].tolist())
        key = (steps, parameter.ndim, parameter.dtype, parameter.device)
        if key not in cache:
            groups = zip(self.param_groups, steps, strict=True)
            cache[key] = columns([self._factors(g, max(t, 1)) for g, t in groups], parameter)
        self._apply(parameter, grad, state, cache[key])
        for tensor, rows in zip(written, saved, strict=False):
            tensor[skipped] = rows

    def _factors(self, group: dict[str, Any], step: float) -> tuple[float, ...]:
        """The numbers that one member's update needs."""
        raise NotImplementedError

    def _apply(self, p: Tensor, grad: Tensor, state: Any, factors: tuple[Tensor, ...]) -> None:
        raise NotImplementedError

    def _uses(self, setting: str) -> bool:
        return any(group[setting] for group in self.param_groups)

    def _require_size(self, n: int) -> None:
        if n != len(self.param_groups):
            raise RuntimeError(
                f"the optimizer has {len(self.param_groups)} members and the ensemble {n}; "
                "pass the optimizer to select_(), or make a new one"
            )

    def _require_trains(self, ensemble: Ensemble) -> None:
        if not set(map(id, self.param_groups[0]["params"])) <= set(map(id, ensemble.parameters())):
            raise ValueError("optimizer must be the one that trains this ensemble, got another's")
        self._require_size(len(ensemble))

    def _reset_member(self, index: int) -> None:
        for state in self.state.values():
            for tensor in state.values():
                tensor[index] = 0

    def _select_members(self, indices: list[int]) -> None:
        for state in self.state.values():
            state.update({name: tensor[indices] for name, tensor in state.items()})
        groups = [{**self.param_groups[i], "params": []} for i in indices]
        groups[0]["params"] = self.param_groups[0]["params"]
        self.param_groups[:] = groups


def _member_norms(grad: Tensor) -> Tensor:
    dtype = torch.promote_types(grad.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(grad.reshape(len(grad), -1), dim=1, dtype=dtype)
    return norms

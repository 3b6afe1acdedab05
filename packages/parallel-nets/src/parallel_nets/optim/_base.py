"""What the optimizers share: a param group for each member, clipping, and skipped members.

`param_groups[i]` holds member i's settings, so torch's schedulers work. The stacked parameters are
listed once, in the first group, so code that walks all groups, such as `GradScaler`, meets each
once. Every state tensor, `step` included, has a leading member axis.

Off the CPU a step reads no tensor into Python, so a CUDA graph can capture it: who is skipped is a
mask, and a skipped member is updated with a zero gradient and factors that change nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._ensemble import Ensemble
from parallel_nets._math import kernel
from parallel_nets._storage.blueprint import stacked_tensors
from parallel_nets._storage.selection import has_marks, mark_zeroed, reached

PerMemberFloat: TypeAlias = float | Sequence[float] | Tensor
MaxNorm: TypeAlias = float | Sequence[float | None] | Tensor | None


def _each_member(value: Any, n: int, name: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    values = list(value) if isinstance(value, tuple | list) else [value] * n
    if len(values) != n:
        raise ValueError(f"{name} must be one value, or {n} for the {n} members, got {len(values)}")
    return values


def _number(value: Any, name: str, below: float = math.inf) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= value < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, got {value}")
    return float(value)


def _betas(betas: Any, n: int) -> list[tuple[float, ...]]:
    betas = betas.tolist() if hasattr(betas, "tolist") else betas
    nested = isinstance(betas, tuple | list) and betas and isinstance(betas[0], tuple | list)
    pairs = _each_member(betas, n, "betas") if nested else [betas] * n
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"betas must be a pair, or a pair for each member, got {betas!r}")
    return [tuple(_number(beta, "betas", below=1) for beta in pair) for pair in pairs]


def _setting(name: str, value: Any, n: int) -> list[Any]:
    """A checked value for each member."""
    if name == "betas":
        return _betas(value, n)
    values = _each_member(value, n, name)
    if name == "max_grad_norm":
        return [None if x is None or x == math.inf else _number(x, name) for x in values]
    return values if name == "nesterov" else [_number(x, name) for x in values]


class Update(NamedTuple):
    parameter: Tensor
    grad: Tensor
    state: dict[str, Tensor]
    active: Tensor | None  # which members take the step; None if all do


class MemberOptimizer(torch.optim.Optimizer):
    _rule: int  # its place in `Rule`, in csrc/optimizer.h
    _moments: tuple[str, ...]
    _idle: tuple[float, ...]  # the `_factors` that leave a member as it is
    _table: tuple[list[Any], Tensor] | None = None

    def __init__(self, ensemble: Ensemble, max_grad_norm: MaxNorm, **given: Any) -> None:
        if not isinstance(ensemble, Ensemble):
            raise TypeError(
                "ensemble must be an Ensemble or the result of make_parallel (and not its "
                f"parameters()), got {type(ensemble).__name__}"
            )
        n, given["max_grad_norm"] = len(ensemble), max_grad_norm
        settings = {name: _setting(name, value, n) for name, value in given.items()}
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
        parameters = self.param_groups[0]["params"]
        if set_to_none and not compat.is_profiling():
            for parameter in parameters:
                parameter.grad = None
        else:
            super().zero_grad(set_to_none)
            mark_zeroed(parameters)

    @compat.watched_on_demand
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps each member that a backward has reached, unless its gradient is not finite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        parameters = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        if parameters:
            self._require_size(parameters[0].shape[0])
            if not self._step_natively(parameters):
                with torch.no_grad():
                    self._step(parameters)
        return loss

    def _step_natively(self, parameters: list[Any]) -> bool:
        """All that `_step` does, in one call of the kernel. False if that does not take it."""
        first = parameters[0]
        if not (first.is_cpu and first.dtype is torch.float32) or compat.is_intercepted():
            return False
        if not kernel.is_there():
            return False
        torch.autograd.graph.increment_version(parameters)
        how = kernel.TERMS, kernel.isa, torch.get_num_threads(), self._rule
        if kernel.step(*how, self.param_groups, parameters, self.state):
            return True
        for parameter in parameters:  # one of them may have had no state yet
            self._state_of(parameter)
        return kernel.step(*how, self.param_groups, parameters, self.state)

    def _step(self, parameters: list[Any]) -> None:
        grads, finite = self._clip([p.grad for p in parameters])
        updates = []
        for parameter, grad in zip(parameters, grads, strict=True):
            active = finite
            if has_marks(parameter) and parameter.numel():
                marks = reached(parameter.grad)
                active = marks if finite is None else marks & finite
            updates.append(Update(parameter, grad, self._state_of(parameter), active))
        steps = [update.state["step"] for update in updates]
        one = steps[0].new_ones(())
        compat.add_to_each(steps, [one if u.active is None else u.active for u in updates])
        self._update(updates)

    def _clip(self, grads: list[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """The clipped gradients, and which members' are finite: None if all are known to be."""
        clips = any(group["max_grad_norm"] is not None for group in self.param_groups)
        if grads[0].is_cpu and not clips:
            norm = torch.linalg.vector_norm(torch.stack(compat.norm_each(grads)))
            if math.isfinite(norm):
                return grads, None
        norms = torch.linalg.vector_norm(torch.stack([_member_norms(g) for g in grads]), dim=0)
        if clips:
            scales = (self._settings(norms.device)[0] / (norms + 1e-6)).clamp(max=1).to(norms.dtype)
            grads = [(grad * _along(scales, grad)).to(grad.dtype) for grad in grads]
        finite = norms < math.inf
        return grads, None if finite.is_cpu and finite.all() else finite

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            state["step"] = parameter.new_zeros(len(parameter), dtype=torch.float32)
            state.update({name: torch.zeros_like(parameter) for name in self._moments})
        elif state["step"].device != parameter.device:  # load_state_dict does not move it
            state["step"] = state["step"].to(parameter.device)
        return state

    def _settings(self, device: torch.device) -> Tensor:
        """Rows of a value for each member: the clip norm, the learning rate, then `_numbers`."""
        groups = self.param_groups
        rates = [group["lr"] for group in groups]
        # A rate that is a tensor is read on its device, so that a captured step follows it.
        live = any(isinstance(rate, Tensor) for rate in rates)
        rows = [
            (_limit(group), 0.0 if live else group["lr"], *self._numbers(group)) for group in groups
        ]
        known, table = self._table or (None, None)
        if table is None or table.device != device or known != rows:
            dtype = torch.float32 if device.type == "mps" else torch.float64
            fresh = torch.tensor(rows, dtype=dtype, device="cpu").t()
            if table is None or table.device != device or table.shape != fresh.shape:
                table = torch.empty_like(fresh, device=device)
            self._table = rows, table.copy_(fresh, non_blocking=True)  # a graph holds its address
        if live:
            table[1] = torch.stack([torch.as_tensor(r, device=device).reshape(()) for r in rates])
        return table

    def _update(self, updates: list[Update]) -> None:
        steps = torch.stack([update.state["step"] for update in updates])
        settings = self._settings(steps.device)[1:]
        factors = self._factors(steps.to(settings.dtype), *settings)
        factors = torch.broadcast_tensors(steps, *factors)[1:]
        if any(update.active is not None for update in updates):
            everyone = torch.ones_like(steps[0], dtype=torch.bool)
            mask = torch.stack([everyone if u.active is None else u.active for u in updates])
            factors = [f.where(mask, idle) for f, idle in zip(factors, self._idle, strict=True)]
        for (p, grad, state, active), own in zip(updates, torch.stack(factors, 1), strict=True):
            decay, *rest = _along(own.to(torch.promote_types(p.dtype, torch.float32)), p)
            if self._uses("weight_decay"):
                grad = self._decay(p, grad, decay)
            if active is not None:
                grad = grad.where(_along(active, p), 0)
            self._apply(p, grad, state, *rest)

    def _numbers(self, group: dict[str, Any]) -> tuple[float, ...]:
        """One member's settings, apart from its learning rate and clip norm."""
        raise NotImplementedError

    def _factors(self, step: Tensor, lr: Tensor, *numbers: Tensor) -> Sequence[Tensor]:
        """From steps [parameters, n] and settings [n]: `_decay`'s factor, then `_apply`'s."""
        raise NotImplementedError

    def _decay(self, p: Tensor, grad: Tensor, factor: Tensor) -> Tensor:
        return torch.addcmul(grad, p, factor).to(grad.dtype)

    def _apply(self, p: Tensor, grad: Tensor, state: dict[str, Tensor], *factors: Tensor) -> None:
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


def _along(values: Tensor, like: Tensor) -> Tensor:
    """[..., n] -> [..., n, 1, 1, ...], to broadcast along the members of `like`."""
    return values.view(*values.shape, *[1] * (like.ndim - 1))


def _limit(group: dict[str, Any]) -> float:
    return math.inf if group["max_grad_norm"] is None else float(group["max_grad_norm"])


def _member_norms(grad: Tensor) -> Tensor:
    dtype = torch.promote_types(grad.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(grad.reshape(len(grad), -1), dim=1, dtype=dtype)
    return norms

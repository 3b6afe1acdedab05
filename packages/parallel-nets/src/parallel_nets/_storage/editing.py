"""Changes an ensemble's members in place. Everything is checked before anything is written."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from parallel_nets._base import compat
from parallel_nets._base.compare import check_member, require_alike
from parallel_nets._storage import attributes, sparse
from parallel_nets._storage.blueprint import BaseLayer, stacked_tensors, walk
from parallel_nets._storage.real_modules import plain_copy
from parallel_nets._storage.selection import allow_marks


class MemberState(Protocol):
    """An optimizer whose state follows the members."""

    def _require_trains(self, ensemble: Any) -> None: ...
    def _reset_member(self, index: int) -> None: ...
    def _select_members(self, indices: list[int]) -> None: ...


def _check_optimizer(root: BaseLayer, optimizer: MemberState | None) -> None:
    if optimizer is None:
        return
    if not hasattr(optimizer, "_select_members"):
        raise TypeError(
            "optimizer must come from parallel_nets.optim, which keeps state for each member; "
            f"got {type(optimizer).__module__}.{type(optimizer).__name__}"
        )
    optimizer._require_trains(root)


def _write_member(root: BaseLayer, index: int, n: int, module: nn.Module) -> None:
    parts = dict(module.named_modules())
    pairs = [(layer, parts[path]) for path, layer in walk(root)]
    attributes.adopt(pairs, index, n)
    for layer, part in pairs:
        for group in ("_parameters", "_buffers"):
            for name, stacked in vars(layer)[group].items():
                if stacked is not None:
                    sparse.put(stacked, {index: vars(part)[group][name]})


def _check_fits(root: BaseLayer, index: int, module: nn.Module, name: str) -> None:
    """`module` may differ from the member in its own attributes and in what is frozen."""
    check_member(module, name)
    current = plain_copy(root, index)
    mine, theirs = dict(current.named_modules()), dict(module.named_modules())
    for path, layer in walk(root):
        given = vars(theirs[path]) if path in theirs else {}
        for attribute in layer._blueprint.own.keys() | layer._blueprint.edited:
            vars(mine[path]).pop(attribute, None)
            if attribute in given:
                vars(mine[path])[attribute] = given[attribute]
    ignored = root._blueprint.ignored
    require_alike(current, module, "the ensemble", name, gradients=False, ignored=ignored)


def set_member(
    root: BaseLayer, i: int, n: int, module: nn.Module, optimizer: MemberState | None
) -> None:
    _check_optimizer(root, optimizer)
    _check_fits(root, i, module, "module")
    _write_member(root, i, n, module)
    for parameter in stacked_tensors(dict(walk(root)).values(), "_parameters"):
        if parameter.grad is not None:
            allow_marks(parameter)
            parameter.grad[i] = -0.0  # as if no backward had reached the new member
    if optimizer is not None:
        optimizer._reset_member(i)


def init_members(root: BaseLayer, n: int, fn: Callable[[nn.Module], object]) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    members = [plain_copy(root, i) for i in range(n)]
    shared = {id(module) for module in root.modules()}

    def apply(module: nn.Module) -> None:
        if id(module) not in shared:
            fn(module)

    for i, member in enumerate(members):
        with torch.no_grad():
            member.apply(apply)
        _check_fits(root, i, member, f"member {i} after fn")
    for i, member in enumerate(members):
        _write_member(root, i, n, member)


def select(root: BaseLayer, indices: list[int], optimizer: MemberState | None) -> None:
    _check_optimizer(root, optimizer)
    layers = dict(walk(root)).values()
    parameters, buffers = (stacked_tensors(layers, g) for g in ("_parameters", "_buffers"))
    values = [sparse.take(tensor.detach(), indices) for tensor in (*parameters, *buffers)]
    grads = [None if p.grad is None else sparse.take(p.grad, indices) for p in parameters]
    for parameter, value, grad in zip(parameters, values, grads, strict=False):
        compat.resize_parameter(parameter, value)
        parameter.grad = grad
    for buffer, value in zip(buffers, values[len(parameters) :], strict=True):
        buffer.data = value
    attributes.select_own(list(layers), indices)
    if optimizer is not None:
        optimizer._select_members(indices)


@torch.no_grad()
def lerp(target: BaseLayer, source: BaseLayer, tau: float) -> None:
    if not 0 <= tau <= 1:
        raise ValueError(f"tau must be from 0 to 1, got {tau}")
    parameters = _matched(dict(target.named_parameters()), dict(source.named_parameters()))
    buffers = _matched(dict(target.named_buffers()), dict(source.named_buffers()))
    for mine, theirs in parameters:
        if mine.is_floating_point() or mine.is_complex():
            mine.lerp_(theirs, tau)
        else:
            mine.copy_(theirs)
    for mine, theirs in buffers:
        mine.copy_(theirs)


def _matched(mine: dict[str, Any], theirs: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    for name in {**mine, **theirs}:
        a, b = (
            (list(held[name].shape), held[name].dtype, held[name].device) if name in held else None
            for held in (mine, theirs)
        )
        if a != b:
            raise ValueError(f"source must match this ensemble, but {name} is {b} and not {a}")
    return [(mine[name], theirs[name]) for name in mine]

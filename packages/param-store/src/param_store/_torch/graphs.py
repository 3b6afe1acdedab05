"""Rows are pulled by Python code at every call, so no captured graph can hold a store layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn


def _is_exporting() -> bool:
    """Asked outside Dynamo, some releases of which answer True under `torch.compile` too."""
    return torch.compiler.is_exporting()


# `torch.compiler.assume_constant_result`, without the second that importing Dynamo takes.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def export_refusal(layer: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"param_store's {type(layer).__name__} cannot be exported or traced, since its rows are "
        "in a store; put layer.to_torch(ids) in the place of each store layer"
    )


def refuse_symbolic(layer: nn.Module, ids: Any) -> None:
    """`torch.fx` shows itself only by what it passes for the ids."""
    if isinstance(ids, fx.Proxy):
        raise export_refusal(layer)


def outside_graphs(layer: nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
    """`call`, kept out of what `torch.compile` captures. Exporting and tracing are refused."""
    is_tracing = getattr(torch.jit, "is_tracing", bool)  # torch is retiring its tracer
    if _is_exporting() or is_tracing():
        raise export_refusal(layer)
    if torch.compiler.is_compiling():
        eager: Callable[..., Any] = torch.compiler.disable(call)
        return eager
    return call

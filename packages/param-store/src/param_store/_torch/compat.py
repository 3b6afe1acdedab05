"""What the layers and their optimizer need of torch's private names."""

import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo

_CHECKPOINT = "torch.distributed.checkpoint.state_dict"

# `torch.compiler.disable`, without importing Dynamo until the first call.
never_compiled = _disable_dynamo


def is_step_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or a profiler needs torch's wrapper around `step`."""
    module: Any = sys.modules[torch.optim.Optimizer.__module__]
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or module._global_optimizer_pre_hooks
            or module._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
    except AttributeError:
        return True


def after_this_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass. The engine holds `callback` until that pass is over."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def break_graph_if_inspected(why: str) -> None:
    """For code that Dynamo runs, and does not trace, as it takes a tensor into a graph."""
    if torch._guards.TracingContext.try_get() is not None:
        raise torch._dynamo.exc.Unsupported(why)


def was_written(tensor: torch.Tensor) -> bool:
    """In place, since it was made."""
    return not tensor.is_inference() and tensor._version > 0


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def state_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """What `register_<kind>_hook` was given, for a `kind` such as "state_dict_pre"."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def _frames_in(*modules: str) -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") in modules:
            yield frame


def is_clipping_or_unscaling() -> bool:
    return any(_frames_in("torch.nn.utils.clip_grad", "torch.amp.grad_scaler"))


def distributed_checkpoint_call() -> FrameType | None:
    """The frame of `get_state_dict` or one of its kin, if this thread is inside one."""
    return [None, *_frames_in(_CHECKPOINT)][-1]


def is_setting_model_state() -> bool:
    """Whether `set_state_dict` or one of its kin is loading a model on this thread."""
    return any(
        frame.f_code.co_name == "_load_model_state_dict" for frame in _frames_in(_CHECKPOINT)
    )


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The live set of the names that `state_dict` and `load_state_dict` pass over."""
    return module._non_persistent_buffers_set


def state_notes(state: Any) -> dict[str, dict[str, Any]]:
    """What a state holds about each module beside its tensors. A plain dict has none."""
    return getattr(state, "_metadata", {})

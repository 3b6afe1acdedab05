"""Every private torch name that this package uses."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

_ORDINARY = (Tensor, torch.nn.Parameter)


def in_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()


# Dynamo folds torch's own function to False, so the exporter's second try, which uses it, would get
# past our refusals. This is `torch.compiler.assume_constant_result` without importing Dynamo.
in_onnx_export._dynamo_marked_constant = True  # type: ignore[attr-defined]


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors' memory holds their values, and nothing needs to see the operation."""
    if is_traced() or in_transform() or torch._C._len_torch_dispatch_stack():
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _ORDINARY or tensor.is_neg() or not torch._C._has_storage(tensor)
        ):
            return False
    return True


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` would do more than run its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )

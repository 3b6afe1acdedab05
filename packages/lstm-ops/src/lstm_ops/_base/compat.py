"""Every use of a private torch name, apart from `nn.Module`'s own dicts and overridable methods.

Each is looked up when it is used. Callers ask `lacks_names` before they come to those in `_NEEDED`.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable
from operator import attrgetter, is_
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ORDINARY = (Tensor, torch.nn.Parameter)
# What tells whether a kernel may stand in for torch's operations.
_NEEDED = attrgetter(
    *("_C._are_functorch_transforms_active", "_C._functorch.get_interpreter_stack"),
    *("_C._functorch.is_legacy_batchedtensor", "autograd.forward_ad._current_level"),
    *("_C._is_tracing", "_C._len_torch_dispatch_stack", "_C._has_storage"),
    *("_C._is_torch_function_mode_enabled", "_C._dispatch_tls_is_dispatch_key_included"),
    *("overrides._get_current_function_mode_stack", "_C.DispatchKey.PreDispatch"),
    "Tensor._is_zerotensor",
)
CUDNN_MODES = {"RNN_RELU": 0, "RNN_TANH": 1, "LSTM": 2, "GRU": 3}  # `cudnnRNNMode_t`


# What `nn.LSTM` and its backward node call on CUDA. A missing one counts as a refusal by cuDNN.
def cudnn_flatten(*args: Any) -> Tensor:
    return torch._cudnn_rnn_flatten_weight(*args)


def cudnn_forward(*args: Any) -> tuple[Tensor, ...]:
    return torch._cudnn_rnn(*args)


def cudnn_backward(*args: Any) -> Any:
    return torch.ops.aten._cudnn_rnn_backward.default(*args)


def in_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    try:
        return torch.compiler.is_compiling() or torch._C._is_tracing()
    except AttributeError:
        return True


def in_jit_trace() -> bool:
    """Whether `torch.jit.trace` is recording. It gives sizes as tensors; `int` would fix them."""
    try:
        return not torch.compiler.is_compiling() and torch._C._is_tracing()
    except AttributeError:
        return False


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def lacks_names() -> bool:
    return _look_for_names()


@functools.cache
def _look_for_names() -> bool:
    try:
        _NEEDED(torch)
    except AttributeError as error:
        warnings.warn(
            f"lstm-ops runs on plain torch, which is several times slower, since torch "
            f"{torch.__version__} lacks a name that its kernels need ({error}). Update lstm-ops.",
            RuntimeWarning,
            stacklevel=1,
        )
        return True
    return False


@constant_when_compiled
def in_onnx_export() -> bool:
    """Dynamo folds torch's own to False, which lets the exporter's second try past a refusal."""
    return torch.onnx.is_in_onnx_export()


@constant_when_compiled
def in_transform_of(kind: str) -> bool:
    """Whether a "Vmap", a "Grad" or a "Functionalize" is among the running transforms."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key().name == kind for level in levels)


def dynamo_skips_recurrent_layers() -> bool:
    """Whether Dynamo is at work, and breaks its graph at torch's layers, as it does by default.

    This is a frame of its own, so Dynamo answers even where it has given up on the caller's.
    """
    return torch.compiler.is_dynamo_compiling() and not _dynamo_allows_recurrent_layers()


@constant_when_compiled
def _dynamo_allows_recurrent_layers() -> bool:
    return getattr(torch._dynamo.config, "allow_rnn", True)


def is_batched_gradient(tensor: Tensor | None) -> bool:
    """Whether this is from `is_grads_batched`, whose tensors a `Function` takes for constants."""
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def graph_is_kept() -> bool:
    """Whether the backward pass that is running may have `retain_graph=True`."""
    try:
        return torch._C._autograd._get_current_graph_task_keep_graph()
    except AttributeError:
        return True


def register_for_export(named_tuple: type, name: str) -> None:
    """Lets `torch.export.save` store a program that takes or returns this type."""
    with contextlib.suppress(AttributeError):  # then saving one is refused, by torch
        torch.utils._pytree._register_namedtuple(named_tuple, serialized_type_name=name)


def in_function_mode() -> bool:
    """Whether one may replace torch's functions. That of a default device does not count."""
    if lacks_names() or not torch._C._is_torch_function_mode_enabled():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


def _in_dispatch_mode() -> bool:
    """Those that come before autograd have a stack of their own, and bring a function mode."""
    native = torch._C
    return bool(native._len_torch_dispatch_stack()) or (
        native._is_torch_function_mode_enabled()
        and native._dispatch_tls_is_dispatch_key_included(native.DispatchKey.PreDispatch)
    )


def is_unobserved() -> bool:
    """Whether no tracer, transform or dispatch mode needs to see an operation."""
    return not (is_traced() or _look_for_names() or in_transform() or _in_dispatch_mode())


def is_plain_cpu_call() -> bool:
    """`is_unobserved`, with no forward mode or autocast, in as few Python calls as can be."""
    if torch.compiler.is_compiling() or _look_for_names():
        return False
    native = torch._C
    return not (
        native._is_tracing()
        or native._are_functorch_transforms_active()
        or native._len_torch_dispatch_stack()
        or (native._is_torch_function_mode_enabled() and _in_dispatch_mode())
        or forward_ad._current_level >= 0
        or torch.is_autocast_enabled("cpu")
    )


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors' memory holds their values, and nothing needs to see the operation."""
    return is_unobserved() and _hold_their_values(tensors)


def are_plain_under_vmap(tensors: Iterable[Tensor | None]) -> bool:
    """`are_plain` inside an operator's rule for `vmap`, where that transform still counts."""
    if is_traced() or _look_for_names() or _in_dispatch_mode():
        return False
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return len(levels) <= 1 and _hold_their_values(tensors)


def is_only_mapped() -> bool:
    """Whether a single `vmap` is all that needs to see an operation."""
    if is_traced() or _look_for_names() or _in_dispatch_mode() or in_forward_mode():
        return False
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return len(levels) == 1 and levels[0].key().name == "Vmap"


def _hold_their_values(tensors: Iterable[Tensor | None]) -> bool:
    has_storage = torch._C._has_storage
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _ORDINARY
            or tensor.is_neg()
            or not has_storage(tensor)
            or tensor._is_zerotensor()  # autograd makes zeros without memory
        ):
            return False
    return True


def flat_weights(layer: Any, own: dict[str, Any]) -> list[Any]:
    """The tensors that torch's `forward` would use now, or none if this torch hides them.

    `own` are those of its attributes that are known without asking it.
    """
    try:
        if not all(map(is_, map(own.get, layer._flat_weights_names), layer._flat_weights)):
            layer._update_flat_weights()
        weights: list[Any] = layer._flat_weights
    except AttributeError:
        return []
    return weights


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` would do more than run its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )

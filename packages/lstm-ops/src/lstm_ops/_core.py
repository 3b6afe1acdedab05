"""The functional core under `LSTM` and the cells: it picks who runs a layer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lstm_ops import _compat, _dispatch, _native, _onnx, _twin
from lstm_ops._backend import NATIVE, backend, device_backend
from lstm_ops._cuda import route
from lstm_ops._problem import Operands, Options, Results

_HALVES = (torch.float16, torch.bfloat16)
_NATIVE_FORWARD = {name: partial(_native.forward, name) for name in NATIVE}


def run_layer(
    p: Operands, options: Options, activation: Callable[[Tensor], Tensor] | None = None
) -> Results:
    """One direction of one layer. Half precision may be returned in float32."""
    name = backend() if p.x.is_cpu else device_backend(p.x)
    if name == "triton":
        if activation is None and (on_cuda := route.run_layer(p, options)) is not None:
            return on_cuda
        name = "reference"
    if not (p.x.dtype is p.w_ih.dtype is p.h0.dtype is p.c0.dtype is torch.float32):
        p = Operands._make(t.float() if t is not None and t.dtype in _HALVES else t for t in p)
    plain = _compat.are_plain(p)
    if not plain and _compat.is_traced() and _compat.in_onnx_export():
        return _onnx.export_layer(p, options, activation)

    fits_kernel = p.x.dtype is torch.float32 and activation is None
    if name == "reference" or not fits_kernel or _dispatch.needs_twin(plain):
        if not _autocasts(p.x):
            return _twin.run(p, options, activation or torch.tanh)
        with torch.autocast(p.x.device.type, enabled=False):
            return _twin.run(p, options, activation or torch.tanh)
    return _dispatch.run(p, options, plain, True, _NATIVE_FORWARD[name])


def result_dtype(name: str, tensor: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype of a module's results, once `tensor` is known to suit its `weight`."""
    if tensor.device != weight.device:
        raise ValueError(f"{name} must be on {weight.device} like the weights, got {tensor.device}")
    dtype = weight.dtype
    if _autocasts(tensor) and dtype is not torch.float64:
        if tensor.dtype is torch.float32 or tensor.dtype in _HALVES:
            return torch.get_autocast_dtype(tensor.device.type)
    elif tensor.dtype is dtype and dtype.is_floating_point:
        return dtype
    raise ValueError(
        f"{name} must have the weights' floating-point dtype, {dtype}, got {tensor.dtype}"
    )


def _autocasts(tensor: Tensor) -> bool:
    if tensor.is_cpu:
        return torch.is_autocast_enabled("cpu")
    device = tensor.device.type
    # Dynamo in torch 2.11 cannot trace the question, so it is not asked about CUDA.
    available = device == "cuda" or torch.amp.is_autocast_available(device)
    return available and torch.is_autocast_enabled(device)

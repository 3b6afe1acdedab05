"""The functional core under the modules and the cells: one layer, on the backend that is chosen."""

import torch
from torch import Tensor

from lstm_ops._backends import choice, reference
from lstm_ops._backends.contract import Backend, Outputs, check
from lstm_ops._backends.cuda import cudnn_autograd, cudnn_layer
from lstm_ops._backends.cuda.layer import Cudnn, OnCuda
from lstm_ops._backends.cuda.operands import compute_dtype
from lstm_ops._backends.native import Native
from lstm_ops._base import compat
from lstm_ops._base.cell import LSTM_KIND, CellKind
from lstm_ops._base.packed_weights import unpacked
from lstm_ops._base.problem import DIFFERENTIABLE, HALVES, Operands, Options, Results
from lstm_ops._run import autograd, jit, mapping, members, onnx, operators

_BFLOAT16_ROWS = 8  # fewer, over all steps, do not repay rounding the weights


def run_layer(p: Operands, options: Options, cell: CellKind = LSTM_KIND) -> Results:
    """One direction of one layer. Half precision may be returned in float32."""
    plain = compat.are_plain(p)
    if not plain and compat.in_jit_trace() and cell.has_kernels and not compat.in_onnx_export():
        return jit.record_layer(cell, p, options)
    backend = choice.choose(cell, p, options, plain)
    if isinstance(backend, OnCuda):
        return _on_cuda(backend, cell, p, options, plain)
    if not (p.x.dtype is p.w_ih.dtype is p.h0.dtype is p.c0.dtype is torch.float32):
        p = Operands._make(t.float() if t is not None and t.dtype in HALVES else t for t in p)
    if backend is not choice.REFERENCE:
        if isinstance(backend, Native) and _multiplies_in_bfloat16(p, plain):
            options = options._replace(bfloat16_products=True)
        return _dispatch(backend, cell, p, options, plain)
    if p.x.is_complex():
        _refuse_what_needs_real_numbers(p, options)
    if not plain and compat.is_traced() and compat.in_onnx_export():
        return onnx.export_layer(cell, p, options)
    if not _autocasts(p.x):
        return reference.run(cell, p, options)
    with torch.autocast(p.x.device.type, enabled=False):
        return reference.run(cell, p, options)


jit.register(run_layer)
mapping.register()


def _multiplies_in_bfloat16(p: Operands, plain: bool) -> bool:
    if not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") != torch.bfloat16:
        return False
    few = plain and p.x.shape[0] * p.x.shape[1] < _BFLOAT16_ROWS  # a trace must serve any size
    return not few and choice.has_bfloat16_products()


def _refuse_what_needs_real_numbers(p: Operands, options: Options) -> None:
    used = {
        "cell_clip": options.cell_clip is not None,
        "proj_clip": options.proj_clip is not None,
        "layer_norm": p.gate_norm is not None,
    }
    if names := [name for name, on in used.items() if on]:
        raise ValueError(f"a layer with {', '.join(names)} must have a real dtype, got {p.x.dtype}")


def _dispatch(
    backend: Backend, cell: CellKind, p: Operands, options: Options,
    plain: bool, may_save: bool = True,
) -> Results:  # fmt: skip
    """How a call reaches a kernel: directly, as a `Function` or as an operator."""
    with_grad = torch.is_grad_enabled()
    if not plain and isinstance(backend, Native) and compat.is_only_mapped():
        call = autograd.Call(cell, options, backend, with_grad)
        mapped: Outputs = members.MappedLayer.apply(*p, call)
        return mapped[:4]
    if with_grad and compat.in_transform():
        as_function = not torch.compiler.is_compiling()
    elif with_grad and any(t is not None and t.requires_grad for t in p[:DIFFERENTIABLE]):
        as_function = plain
    elif plain:
        return backend.forward(cell, p, options, False)[:4]
    else:
        as_function = may_save = False
    outputs: Outputs
    if as_function:
        function = autograd.PlainLayer if plain else autograd.Layer
        outputs = function.apply(*p, autograd.Call(cell, options, backend, may_save))
    else:
        outputs = operators.forward(*operators.flat(cell, p, options, may_save))
    return outputs[:4]


def _on_cuda(
    backend: OnCuda, cell: CellKind, p: Operands, options: Options, plain: bool
) -> Results:
    """Results in the weights' or autocast's dtype. Untraced, cuDNN has its own autograd."""
    p = unpacked(p)
    dtype = compute_dtype(p.x, p.w_ih)
    cast = [t if t is None or t.dtype is dtype else t.to(dtype) for t in p[:DIFFERENTIABLE]]
    p = Operands._make([*cast, *p[DIFFERENTIABLE:]])
    if not isinstance(backend, Cudnn):
        return _dispatch(backend, cell, p, options, plain)
    if plain:
        check(cell, p, options, dtype, p.x.device)
    y, h, c, _ = _on_cudnn(backend, cell, cudnn_layer.rewritten(p, options), plain)
    return y.flip(0) if options.reverse else y, h, c, None


def _on_cudnn(backend: Cudnn, cell: CellKind, p: Operands, plain: bool) -> Results:
    if not plain:
        # A tracer cannot know the size of cuDNN's records, so the backward pass makes them anew.
        return _dispatch(backend, cell, p, Options(), plain, may_save=False)
    results = cudnn_autograd.run(cudnn_layer.as_call(cell, p))
    if results is None:
        return _dispatch(backend.instead, cell, p, Options(), plain)
    y, h, c = results
    return (y, h, c, None) if p.h0.ndim == 3 else (y, h[0], c[0], None)


def result_dtype(name: str, tensor: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype of a module's results, once `tensor` is known to suit its `weight`."""
    if tensor.device != weight.device:
        raise ValueError(f"{name} must be on {weight.device} like the weights, got {tensor.device}")
    dtype = weight.dtype
    if _autocasts(tensor) and dtype is not torch.float64 and not dtype.is_complex:
        if tensor.dtype is torch.float32 or tensor.dtype in HALVES:
            return torch.get_autocast_dtype(tensor.device.type)
    elif tensor.dtype is dtype:
        if dtype.is_floating_point or dtype.is_complex:
            return dtype
        raise ValueError(f"{name} and the weights must be floating-point or complex, got {dtype}")
    kind = "complex" if dtype.is_complex else "floating-point"
    raise ValueError(f"{name} must have the weights' {kind} dtype, {dtype}, got {tensor.dtype}")


def _autocasts(tensor: Tensor) -> bool:
    if tensor.is_cpu:
        return torch.is_autocast_enabled("cpu")
    device = tensor.device.type
    # Dynamo in torch 2.11 cannot trace the question, so it is not asked about CUDA.
    available = device == "cuda" or torch.amp.is_autocast_available(device)
    return available and torch.is_autocast_enabled(device)

"""Rules that run a torch function for all members at once.

A rule takes a `Batch` and then the function's own arguments, in which every tensor has a leading
member axis of size n or 1. It returns tensors of the same form, or `NotImplemented`, and then the
function is called once for each member. What `torch.nn.functional` writes in Python passes on all
its optional arguments by keyword, so their defaults need no repeating.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._math import layers, recurrent
from parallel_nets._math.layers import scale_and_shift, spread
from parallel_nets._paths.batched.workload import note_layer, note_recurrent

# From this many multiply-adds per member and step, torch's fused RNN kernels win in a loop.
_SEPARATE_RNN_MIN_WORK = {"cpu": 2**23}
_SEPARATE_RNN_MIN_WORK_ELSEWHERE = 2**28
# On the CPU few members save too little to repay much less. This is multiplied by n squared.
_SEPARATE_RNN_MIN_WORK_OF_FEW = 2**17
# A batched product on the CPU takes as long for fewer rows as for this many.
_TILE_ROWS = 16
# oneDNN runs a float32 LSTM's whole time loop natively, and multiplies faster. What a call of it
# costs, and what a batched step does, in the multiply-adds on which it gains as much:
_ONEDNN_CALL, _BATCHED_STEP = 2**23, 2**20


class Batch(Protocol):
    n: int

    def before_writing(self, tensor: Tensor) -> None: ...


def _stacked(batch: Batch, *tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.shape[0] == batch.n for tensor in tensors)


def _adaptive_mean(func: Any, axes: int, batch: Batch, input: Tensor, output_size: Any) -> Any:
    """vmap loops, and warns, where torch restrides the overall mean of a channels-last input."""
    if input.ndim - axes not in (2, 3) or not (input.numel() and input.is_floating_point()):
        return NotImplemented
    if output_size in (1, (1,) * axes, [1] * axes):
        return input.mean(tuple(range(-axes, 0)), keepdim=True)
    if input.ndim - axes == 2:
        return func(input, output_size)
    return func(input.flatten(0, 1), output_size).unflatten(0, input.shape[:2])


def _linear(batch: Batch, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 3 or (bias is not None and bias.shape[1:] != weight.shape[1:2]):
        return NotImplemented
    if _stacked(batch, weight, bias):
        return note_layer(layers.linear(input, weight, bias), weight=weight)
    if weight.shape[0] == 1 and (bias is None or bias.shape[0] == 1):
        return F.linear(input, weight[0], None if bias is None else bias[0])
    return NotImplemented


def _conv(
    kernel: Callable[..., Tensor],
    batch: Batch,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    bias = None if bias is None else spread(bias, batch.n)
    y = kernel(input, spread(weight, batch.n), bias, *args, **kwargs)
    return note_layer(y, weight=weight, may_lose=True)


def _channel_norm(
    function: Callable[..., Tensor],
    batch: Batch,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    **options: Any,
) -> Any:
    held = (running_mean, running_var, weight, bias)
    if not _stacked(batch, *held):
        return NotImplemented
    if options.get("training") or options.get("use_input_stats"):
        for statistic in (running_mean, running_var):
            if statistic is not None:
                batch.before_writing(statistic)
    norm = functools.partial(function, **options)
    return note_layer(layers.channel_norm(norm, batch.n, input, *held))


def _trailing_norm(
    function: Any, batch: Batch, input: Tensor, shape: Any, weight: Any, eps: Any, bias: Any = None
) -> Any:
    return note_layer(scale_and_shift(function(input, shape, eps=eps), weight, bias))


def _group_norm(batch: Batch, input: Tensor, groups: int, eps: float, **affine: Any) -> Any:
    y = F.group_norm(input.flatten(0, 1).contiguous(), groups, eps=eps)
    y = y.unflatten(0, input.shape[:2])
    return note_layer(scale_and_shift(y, **affine, after=input.ndim - 3))


def _embedding(batch: Batch, input: Tensor, weight: Tensor, sparse: bool, **options: Any) -> Any:
    """Ignores `sparse`: a stacked table's gradient is dense."""
    if not (_stacked(batch, weight) and weight.is_contiguous()):
        return NotImplemented
    return layers.embedding(input, weight, **options)


def _dropout(
    function: Callable[..., Tensor],
    rank: int | None,
    batch: Batch,
    input: Tensor,
    p: float,
    training: bool,
    inplace: bool,
) -> Any:
    """`rank` is that of the batched input from which `function` drops whole channels."""
    if not training:
        return input
    if inplace:
        if not _stacked(batch, input):
            raise RuntimeError("it drops values in place from a tensor that the members share")
        batch.before_writing(input)
    x = spread(input, batch.n)
    if rank is None or x.ndim == rank:
        return function(x, p, True, inplace)
    y = function(x.flatten(0, 1), p, True).unflatten(0, x.shape[:2])
    return input.copy_(y) if inplace else y


def _attention(batch: Batch, *args: Any, **kwargs: Any) -> Any:
    return note_layer(layers.attention(batch.n, *args, **kwargs), may_lose=True)


def _rnn(step: recurrent.Step, batch: Batch, input: Tensor, hx: Any, *rest: Any) -> Any:
    # Packed sequences use another overload, and each fused kernel has its own autocast policy.
    if input.ndim != 4 or compat.autocasting() or not _stacked(batch, *rest[0]):
        return NotImplemented
    weights, _, depth, dropout, training, bidirectional, batch_first = rest
    x = input.transpose(1, 2) if batch_first else input
    stacked_layers = depth * (1 + bidirectional)
    looped = _is_faster_apart(step, x, weights[: len(weights) // stacked_layers])
    note_recurrent(x, stacked_layers * weights[1].shape[1], looped=looped)
    if looped:
        return NotImplemented
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    y, state = recurrent.sequence(
        step, x, state, weights, depth, dropout if training else 0.0, bidirectional
    )
    return y.transpose(1, 2) if batch_first else y, *state


def _is_faster_apart(step: recurrent.Step, x: Tensor, weights: list[Tensor]) -> bool:
    """Whether torch's kernel for each member wins on x [n|1, T, B, in], by the first layer."""
    (n, gates, units), (_, steps, rows, inputs) = weights[1].shape, x.shape
    enough = _SEPARATE_RNN_MIN_WORK.get(x.device.type, _SEPARATE_RNN_MIN_WORK_ELSEWHERE)
    if not x.is_cpu:
        return rows * gates * units >= enough
    rows = max(rows, _TILE_ROWS)
    plain_lstm = step is recurrent.lstm_step and len(weights) % 2 == 0  # with no projection
    if plain_lstm and steps >= recurrent.SCAN_MIN_STEPS and layers.uses_onednn(x):
        return steps * (_BATCHED_STEP // n + rows * gates * (inputs + units)) >= _ONEDNN_CALL
    return rows * gates * units >= min(enough, _SEPARATE_RNN_MIN_WORK_OF_FEW * n * n)


def _rnn_cell(step: recurrent.Step, batch: Batch, input: Tensor, hx: Any, *weights: Any) -> Any:
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    expected = (input.shape[1], weights[1].shape[2])
    if (
        compat.autocasting()
        or not _stacked(batch, *weights)
        or any(part.shape[1:] != expected for part in state)
    ):
        return NotImplemented
    state = recurrent.cell(step, input, state, [w for w in weights if w is not None])
    note_layer(state[0])
    return state[0] if isinstance(hx, Tensor) else state


# dropout2d has no unbatched form: it reads three axes as [B, C, L].
_DROPOUTS = {F.dropout: None, F.alpha_dropout: None, F.dropout1d: 3, F.dropout2d: 0, F.dropout3d: 5}
_STEPS = {
    "lstm": recurrent.lstm_step,
    "gru": recurrent.gru_step,
    "rnn_tanh": recurrent.tanh_step,
    "rnn_relu": recurrent.relu_step,
}

RULES: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.group_norm: _group_norm,
    F.embedding: _embedding,
    F.adaptive_avg_pool1d: functools.partial(_adaptive_mean, F.adaptive_avg_pool1d, 1),
    F.adaptive_avg_pool2d: functools.partial(_adaptive_mean, F.adaptive_avg_pool2d, 2),
    F.scaled_dot_product_attention: _attention,
    **{f: functools.partial(_trailing_norm, f) for f in (F.layer_norm, F.rms_norm)},
    **{f: functools.partial(_channel_norm, f) for f in (F.batch_norm, F.instance_norm)},
    **{f: functools.partial(_conv, layers.conv) for f in (F.conv1d, F.conv2d, F.conv3d)},
    **{
        f: functools.partial(_conv, layers.conv_transpose)
        for f in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
    },
    **{f: functools.partial(_dropout, f, rank) for f, rank in _DROPOUTS.items()},
    **{getattr(torch, name): functools.partial(_rnn, step) for name, step in _STEPS.items()},
    **{
        getattr(torch, f"{name}_cell"): functools.partial(_rnn_cell, step)
        for name, step in _STEPS.items()
    },
}

# Functions written in Python out of others, whose bodies are batched call by call.
COMPOSITES = {
    F.multi_head_attention_forward: compat.without_dispatch(F.multi_head_attention_forward)
}

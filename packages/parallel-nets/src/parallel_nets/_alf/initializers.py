"""Variance-scaling initialisation."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from parallel_nets._alf.math_ops import identity

# The standard deviation of a unit normal that is cut off at two.
_TRUNCATED_STD = 0.87962566
_MODES = ("fan_in", "fan_out", "fan_avg")
_DISTRIBUTIONS = ("truncated_normal", "untruncated_normal", "uniform")


def _gain(activation: Callable[[Tensor], Tensor]) -> float:
    """1 / sqrt(E[f(z)^2]) for a standard normal z, integrated over [-5, 5] in steps of 0.01."""
    z = torch.linspace(-5, 5, 1001, device="cpu")
    density = torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    moment = float((activation(z.clone()).square() * density).sum()) * 0.01
    if not 0 < moment < math.inf:
        raise ValueError(f"nonlinearity must have a finite second moment above 0, got {moment}")
    return 1 / math.sqrt(moment)


def variance_scaling_init(
    tensor: Tensor,
    gain: float = 1.0,
    mode: str = "fan_in",
    distribution: str = "truncated_normal",
    calc_gain_after_activation: bool = True,
    nonlinearity: Callable[[Tensor], Tensor] = identity,
    transposed: bool = False,
) -> Tensor:
    """Fills one member's weight `[out, in, ...]`, or `[in, out, ...]` if `transposed`.

    The standard deviation is `gain * g / sqrt(fan)`. In mode "fan_in", g keeps the second moment
    of the output of `nonlinearity` at that of the input; otherwise it is 1.
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}")
    if distribution not in _DISTRIBUTIONS:
        raise ValueError(f"distribution must be one of {_DISTRIBUTIONS}, got {distribution!r}")
    if tensor.ndim < 2:
        raise ValueError(f"tensor must have at least 2 axes, got shape {list(tensor.shape)}")
    fan_out, fan_in = (size * math.prod(tensor.shape[2:]) for size in tensor.shape[:2])
    if transposed:
        fan_in, fan_out = fan_out, fan_in
    fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode]
    with torch.no_grad():
        if calc_gain_after_activation and mode == "fan_in":
            gain *= _gain(nonlinearity)
        std = gain / math.sqrt(max(fan, 1))
        if distribution == "uniform":
            return tensor.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std)
        if distribution == "untruncated_normal":
            return tensor.normal_(0, std)
        return nn.init.trunc_normal_(tensor).mul_(std / _TRUNCATED_STD)

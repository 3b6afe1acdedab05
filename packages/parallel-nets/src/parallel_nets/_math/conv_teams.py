"""A run of 2-D convolutions on oneDNN, for a team of members at a time.

A team's members are the groups of each convolution. It is as large as keeps its activations in the
cache from one layer to the next, down to a single member. Channels lie innermost throughout, which
oneDNN reads and writes without reordering them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_nets._math.fused_layers import Activation
from parallel_nets._math.layers import from_channels, pair, to_channels

_TEAM_MAX_SIZE = 2**18  # elements in one layer's output, which two cores' own caches hold
_VECTOR = 8  # oneDNN's grouped kernels are slow unless each group's channels fill whole vectors


class Conv(NamedTuple):
    weight: Tensor  # [n, out, in / groups, height, width]
    bias: Tensor | None
    geometry: tuple[Any, Any, Any]  # stride, padding and dilation
    groups: int
    activation: Activation | None


def team_size(convs: Sequence[Conv], x: Tensor) -> int | None:
    """For x [n|1, B, C, H, W]. None where one grouped convolution after another does better."""
    n, pixels, largest = len(convs[0].weight), x.shape[1] * x.shape[3] * x.shape[4], 1
    for conv in convs:
        pixels //= math.prod(pair(conv.geometry[0]))
        largest = max(largest, pixels * conv.weight.shape[1])
    fitting = max(_TEAM_MAX_SIZE // largest, 1)
    if any(conv.weight.shape[1] % _VECTOR for conv in convs):
        return None if fitting >= n else 1
    return math.ceil(n / math.ceil(n / fitting))  # as even as can be


def run(convs: Sequence[Conv], x: Tensor, size: int) -> Tensor:
    """x [n|1, B, C, H, W] -> [n, B, out, H', W'], in teams of `size`."""
    count = math.ceil(len(convs[0].weight) / size)
    weights = [_by_team(conv.weight, size, count) for conv in convs]
    biases = [_by_team(conv.bias, size, count) for conv in convs]
    # One wide convolution of a shared input serves a whole team.
    wide = len(x) == 1 and convs[0].groups == 1
    inputs = [_channels_last(x.squeeze(0))] * count if wide else _by_team(x, size, count)
    outputs = []
    for team in range(count):
        members = len(weights[0][team])
        y = inputs[team] if wide else _channels_last(to_channels(inputs[team], members))
        for k, conv in enumerate(convs):
            weight, bias = weights[k][team], biases[k][team]
            groups = 1 if wide and not k else members * conv.groups
            bias = None if bias is None else bias.flatten()
            y = F.conv2d(y, weight.flatten(0, 1), bias, *conv.geometry, groups)
            if conv.activation:
                conv.activation.apply_(y)
        outputs.append(from_channels(y, members))
    return outputs[0] if count == 1 else torch.cat(outputs)


def _by_team(stacked: Tensor | None, size: int, count: int) -> Sequence[Any]:
    if stacked is None or count == 1 or len(stacked) == 1:
        return [stacked] * count
    return torch.split(stacked, size)


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)

"""Finds the parts of a chain that can run as one, and decides for each call how they do."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_nets._math import conv_teams, custom_backward, fused_layers
from parallel_nets._math.fused_layers import Activation, Stage, Window
from parallel_nets._math.layers import pair, uses_onednn
from parallel_nets._paths import direct
from parallel_nets._paths.direct import Chain
from parallel_nets._storage.selection import Members

_ACTIVATIONS = {
    direct.relu: fused_layers.RELU,
    direct.relu_fresh: fused_layers.RELU,
    direct.tanh: fused_layers.TANH,
    direct.sigmoid: fused_layers.SIGMOID,
}
# Patches pay while they stay in the last-level cache, and the runs that are copied are not short.
# Torch's convolutions are slower backward than forward, so the limit is higher in training.
_PATCHES_MAX_SIZE = {False: 2**19, True: 2**21}
_PATCHES_MIN_BATCH = 8
_IMAGES_MAX_SIZE = 2**18  # transposing a larger input costs more than its patches save
# With no backward to gain on, linear layers on fewer rows are faster with the features innermost.
_INFERENCE_MIN_BATCH = 32


class _Unit(NamedTuple):
    """A convolution, or a linear layer with the flatten before it, and then its activation."""

    layer: Any
    is_conv: bool
    activation: Activation | None
    steps: Chain


def fuse(chain: Chain) -> Chain:
    """Replaces each run of convolutions and then linear layers by one step."""
    fused: list[Any] = []
    for step, layer in chain:
        units = fused[-1][1] if fused and fused[-1][0] is _run else None
        if units and step in _ACTIVATIONS and units[-1].activation is None:
            steps = [*units[-1].steps, (step, layer)]
            units[-1] = units[-1]._replace(activation=_ACTIVATIONS[step], steps=steps)
        elif step is direct.linear or step is direct.conv:
            unit = _Unit(layer, step is direct.conv, None, [(step, layer)])
            if units and units[-1].is_conv == unit.is_conv:
                units.append(unit)
            elif not unit.is_conv and _ends_in_flat_images(fused):
                flatten = fused.pop()
                fused[-1][1].append(unit._replace(steps=[flatten, *unit.steps]))
            else:
                fused.append((_run, [unit]))
        else:
            fused.append((step, layer))
    return fused


def _ends_in_flat_images(fused: list[Any]) -> bool:
    steps = [step for step, _ in fused[-2:]]
    return steps == [_run, direct.flatten_rows] and bool(fused[-2][1][-1].is_conv)


def _run(units: Sequence[_Unit], x: Tensor, members: Members) -> Tensor:
    """Runs units by their ordinary steps until those that remain suit a faster way."""
    for k, unit in enumerate(units):
        y = None if members.compiled else _in_columns(units[k:], x, members)
        if y is not None:
            return y
        if unit.is_conv and not members.compiled:
            convs = [each for each in units[k:] if each.is_conv]
            y = _in_teams(convs, x, members)
            if y is not None:
                return _run(units[k + len(convs) :], y, members)
        for step, layer in unit.steps:
            x = step(layer, x, members)
    return x


def _in_teams(units: Sequence[_Unit], x: Tensor, members: Members) -> Tensor | None:
    """None where `conv_teams` does not suit, or the shapes are wrong."""
    if x.ndim != 5 or not uses_onednn(x):
        return None
    convs, channels = [], x.shape[2]
    for unit in units:
        held, settings = unit.layer._parameters, unit.layer._blueprint.settings
        weight, groups = members.of(held["weight"]), settings.get("groups", 1)
        fits = weight.ndim == 5 and weight.shape[2] * groups == channels and weight.numel() > 0
        if not (fits and custom_backward.applies(x, weight)):
            return None
        geometry = settings["stride"], settings["padding"], settings.get("dilation", 1)
        bias, channels = members.of(held["bias"]), weight.shape[1]
        convs.append(conv_teams.Conv(weight, bias, geometry, groups, unit.activation))
    size = conv_teams.team_size(convs, x)
    return None if size is None else conv_teams.run(convs, x, size)


def _in_columns(units: Sequence[_Unit], x: Tensor, members: Members) -> Tensor | None:
    """None where the shapes do not suit, or are wrong: the ordinary steps explain that."""
    tensors = [members.of(u.layer._parameters[name]) for u in units for name in ("weight", "bias")]
    lone = len(units) == 1 and not units[0].is_conv and units[0].activation is None
    if lone or not custom_backward.applies(x, tensors[0]):
        return None
    if torch.is_grad_enabled() and not tensors[0].requires_grad:
        return None  # torch would not save x, so the caller is free to change it
    takes_images = len(units[0].steps) > 1 and units[0].steps[0][0] is direct.flatten_rows
    if takes_images and x.ndim > 2:
        x = x.flatten(2)
    if x.ndim < 3 or (units[0].is_conv and (x.ndim != 5 or x.numel() > _IMAGES_MAX_SIZE)):
        return None
    sources, *rows = x.shape[:2] if units[0].is_conv else x.shape[:-1]
    features, batch = tuple(x.shape[len(rows) + 1 :]), math.prod(rows)
    if not (units[0].is_conv or torch.is_grad_enabled() or batch >= _INFERENCE_MIN_BATCH):
        return None
    stages: list[Stage] = []
    for unit, weight in zip(units, tensors[::2], strict=True):
        window = None
        if not weight.numel():
            return None
        if unit.is_conv:
            window = _window(unit.layer, weight, features, members.n if stages else sources, batch)
            if window is None:
                return None
        elif math.prod(features) != weight.shape[2]:
            return None
        features = (weight.shape[1], *(window.output if window else ()))
        stages.append(Stage(window, unit.activation))
    if len(rows) > 1:
        x = x.reshape(sources, batch, -1)
    y = fused_layers.run(stages, x.movedim(1, -1), tensors)
    y = y.view(members.n, *features, batch).movedim(-1, 1)
    return y.unflatten(1, rows) if len(rows) > 1 else y


def _window(
    layer: Any, weight: Tensor, image: tuple[int, ...], sources: int, batch: int
) -> Window | None:
    settings = layer._blueprint.settings
    if (
        weight.ndim != 5
        or weight.shape[2] != image[0]
        or batch < _PATCHES_MIN_BATCH
        or settings.get("groups", 1) != 1
        or pair(settings.get("dilation", 1)) != (1, 1)
        or isinstance(settings["padding"], str)
    ):
        return None
    kernel, stride, padding = map(pair, (weight.shape[3:], settings["stride"], settings["padding"]))
    channels, height, width = image
    output = (
        (height + 2 * padding[0] - kernel[0]) // stride[0] + 1,
        (width + 2 * padding[1] - kernel[1]) // stride[1] + 1,
    )
    size = sources * channels * math.prod(kernel) * math.prod(output) * batch
    if min(output) < 1 or size > _PATCHES_MAX_SIZE[torch.is_grad_enabled()]:
        return None
    return Window((channels, height, width, batch), kernel, stride, padding, output)

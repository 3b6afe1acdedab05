"""LSTM, GRU and plain RNN layers for all members at once, with torch's weights and gate order.

Tensors have a leading member axis, as in `layers`. Inside, activations are [n, features, B], so
each gate is a contiguous block and each weight's gradient comes out in the weight's own order.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_nets._math import custom_backward, lstm_scan
from parallel_nets._math.layers import spread

# Fewer steps do not repay joining the weights.
SCAN_MIN_STEPS = 4

State: TypeAlias = tuple[Tensor, ...]
# (the input's share of the gates, state, hidden weight, hidden bias) -> the next state
Step: TypeAlias = Callable[[Tensor, State, Tensor, Tensor | None], State]


def lstm_step(gates: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    h, c = state
    i, f, g, o = torch.baddbmm(gates, weight, h).chunk(4, 1)
    c = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.tanh())
    return o.sigmoid() * c.tanh(), c


def gru_step(gates: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    (h,) = state
    hidden = torch.bmm(weight, h) if bias is None else torch.baddbmm(bias, weight, h)
    sizes = [2 * h.shape[1], h.shape[1]]
    (x_rz, x_new), (h_rz, h_new) = gates.split(sizes, 1), hidden.split(sizes, 1)
    r, z = (x_rz + h_rz).sigmoid().chunk(2, 1)
    return (torch.lerp(torch.addcmul(x_new, r, h_new).tanh(), h, z),)


def tanh_step(gates: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    return (torch.baddbmm(gates, weight, state[0]).tanh(),)


def relu_step(gates: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    return (torch.baddbmm(gates, weight, state[0]).relu(),)


def _scan(
    step: Step, x: Tensor, state: State, weights: Sequence[Tensor], reverse: bool
) -> tuple[Tensor, State]:
    """One direction of one layer: x [n|1, T, B, in] -> [n, T, B, out]; state is [n|1, B, out]."""
    if not (
        step is lstm_step
        and len(weights) % 2 == 0  # no projection
        and x.shape[1] >= SCAN_MIN_STEPS
        and x.shape[3] == weights[0].shape[2]
        and all(s.shape[1:] == (x.shape[2], weights[1].shape[2]) for s in state)
        and all(custom_backward.applies(tensor, weights[0]) for tensor in (x, *state))
    ):
        return _scan_by_steps(step, x, state, weights, reverse)
    y, c = lstm_scan.scan(_lstm_twin, x.flip(1) if reverse else x, *state, *weights)
    return y.flip(1) if reverse else y, (y[:, -1], c)


def _lstm_twin(x: Tensor, h: Tensor, c: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    y, state = _scan_by_steps(lstm_step, x, (h, c), weights, False)
    return y, state[1]


def _scan_by_steps(
    step: Step, x: Tensor, state: State, weights: Sequence[Tensor], reverse: bool
) -> tuple[Tensor, State]:
    w_input, w_hidden, *rest = weights
    projection = rest.pop() if len(rest) % 2 else None
    n = w_input.shape[0]
    _, steps, batch, depth = x.shape
    columns = spread(x.reshape(x.shape[0], steps * batch, depth), n).mT
    b_hidden = None
    if not rest:
        gates = torch.bmm(w_input, columns)
    elif step is gru_step:  # its reset gate scales the hidden bias too
        gates, b_hidden = torch.baddbmm(rest[0][..., None], w_input, columns), rest[1][..., None]
    else:
        gates = torch.baddbmm((rest[0] + rest[1])[..., None], w_input, columns)
    inputs = gates.unflatten(2, (steps, batch)).unbind(2)
    state = tuple(spread(part, n).mT.contiguous() for part in state)
    outputs = []
    for share in reversed(inputs) if reverse else inputs:
        state = step(share, state, w_hidden, b_hidden)
        if projection is not None:
            state = (torch.bmm(projection, state[0]), *state[1:])
        outputs.append(state[0])
    y = torch.stack(outputs[::-1] if reverse else outputs, 2).permute(0, 2, 3, 1)
    return y, tuple(part.mT for part in state)


def cell(step: Step, x: Tensor, state: State, weights: Sequence[Tensor]) -> State:
    """x [n|1, B, in] and state [n|1, B, out] -> the next state."""
    return _scan(step, x.unsqueeze(1), state, weights, False)[1]


def sequence(
    step: Step,
    x: Tensor,
    state: State,
    weights: Sequence[Tensor],
    layers: int,
    dropout: float,
    bidirectional: bool,
) -> tuple[Tensor, State]:
    """x [n|1, T, B, in] and state [n|1, layers * directions, B, out] -> output and last state."""
    directions = 1 + bidirectional
    count = len(weights) // (layers * directions)
    finals = []
    for layer in range(layers):
        if layer and dropout:
            x = F.dropout(x, dropout)
        outputs = []
        for direction in range(directions):
            k = layer * directions + direction
            start = tuple(part[:, k] for part in state)
            y, final = _scan(step, x, start, weights[k * count : (k + 1) * count], direction == 1)
            outputs.append(y)
            finals.append(final)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x, tuple(torch.stack(parts, 1) for parts in zip(*finals, strict=True))

"""What `nn.LSTM` lacks, each against the loop that a user would write for it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lstm_ops import LSTM, LSTMCell, dynamic_rnn
from support import close, spread_weights, with_gradients


def torch_step(lstm, x, h, c):
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    return torch.lstm_cell(x, (h, c), *(getattr(lstm, f"{name}_l0") for name in names))


def check_against_loop(lstm, step, x, **call):
    """`step(t, x_t, h, c)` gives the next state. Every step's c is compared too."""
    h0, c0 = (torch.randn(1, x.shape[1], lstm.hidden_size, requires_grad=True) for _ in range(2))
    h, c, hs, cs = h0[0], c0[0], [], []
    for t, x_t in enumerate(x.requires_grad_()):
        h, c = step(t, x_t, h, c)
        hs.append(h)
        cs.append(c)
    expected = (torch.stack(hs), (h[None], c[None]), torch.stack(cs))
    inputs = [x, h0, c0, *lstm.parameters()]
    torch.manual_seed(7)
    actual = lstm(x, (h0, c0), return_cells=True, **call)
    close(with_gradients(actual, inputs), with_gradients(expected, inputs), 1e-4)


@pytest.mark.interpret_every(3)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int64])
def test_reset_clears_the_state_before_its_step(backend, dtype):
    lstm, reset = spread_weights(LSTM(3, 6)), torch.rand(8, 5) < 0.3

    def step(t, x, h, c):
        keep = ~reset[t, :, None]
        return torch_step(lstm, x, h * keep, c * keep)

    check_against_loop(lstm, step, torch.randn(8, 5, 3), reset=reset.to(dtype))


def test_resets_cut_both_directions_into_the_same_episodes(backend):
    lstm = spread_weights(LSTM(3, 4, 2, batch_first=True, bidirectional=True))
    plain = nn.LSTM(3, 4, 2, bidirectional=True)
    plain.load_state_dict(lstm.state_dict())
    x, reset = torch.randn(1, 9, 3), torch.tensor([[1, 0, 0, 1, 1, 0, 0, 1, 0]])
    expected = torch.cat([plain(episode)[0] for episode in x[0, :7].split([3, 1, 3])])
    close(lstm(x, lengths=[7], reset=reset)[0][0, :7], expected)
    close(lstm(x[0, :7], reset=reset[0, :7])[0], expected)


def test_reset_stops_nan(backend):
    x = torch.randn(4, 1, 3)
    x[0] = torch.nan
    y, _ = LSTM(3, 4)(x, reset=torch.tensor([[0], [0], [1], [0]]))
    assert y.isnan().all(2)[:, 0].tolist() == [True, True, False, False]


def test_packed_input_takes_resets_and_returns_cells(backend):
    lstm, lengths = LSTM(3, 4), [2, 5, 3]
    x, reset = torch.randn(5, 3, 3), torch.rand(5, 3) < 0.4
    packed, packed_reset = (pack_padded_sequence(t, lengths, False, False) for t in (x, reset))
    expected = lstm(x, lengths=lengths, reset=reset, return_cells=True)
    for form in (packed_reset, packed_reset.data):
        y, state, cells = lstm(packed, reset=form, return_cells=True)
        close((pad_packed_sequence(y)[0], state, pad_packed_sequence(cells)[0]), expected)


@pytest.mark.cudnn
@pytest.mark.parametrize(("steps", "lengths"), [(3, [0, 0]), (0, None)])
def test_no_steps_return_the_initial_state(backend, steps, lengths):
    lstm = LSTM(3, 4, bidirectional=True)
    state = tuple(torch.randn(2, 2, 4, requires_grad=True) for _ in range(2))
    y, final = lstm(torch.randn(steps, 2, 3), state, lengths=lengths)
    close((y, final), (torch.zeros(steps, 2, 8), state), 0)
    (final[0].sum() + 2 * final[1].sum()).backward()
    close([s.grad for s in state], [torch.ones(2, 2, 4), torch.full((2, 2, 4), 2.0)], 0)
    assert not any(p.grad is not None and p.grad.any() for p in lstm.parameters())


def test_layer_norm_has_the_form_of_haste(backend):
    lstm = spread_weights(LSTM(3, 18, layer_norm=True))

    def step(t, x, h, c):
        z = F.layer_norm(x @ lstm.weight_ih_l0.T, (72,), lstm.gate_norm_l0[0])
        z = z + F.layer_norm(h @ lstm.weight_hh_l0.T, (72,), lstm.gate_norm_l0[1])
        i, f, g, o = (z + lstm.bias_ih_l0 + lstm.bias_hh_l0).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * F.layer_norm(c, (18,), *lstm.cell_norm_l0).tanh(), c

    check_against_loop(lstm, step, torch.randn(6, 4, 3))


def test_peepholes_and_clip_equal_those_of_lstm_cell(backend):
    lstm = spread_weights(LSTM(3, 5, bias=False, peephole=True, cell_clip=0.3))
    cell = LSTMCell(5, True, 0.3, forget_bias=0)
    i, f, g, o = torch.cat([lstm.weight_ih_l0, lstm.weight_hh_l0], 1).chunk(4)
    peepholes = dict(zip(("w_i_diag", "w_f_diag", "w_o_diag"), lstm.peephole_l0, strict=True))
    cell.load_state_dict({"kernel": torch.cat([i, g, f, o]).T, "bias": torch.zeros(20)} | peepholes)
    x = torch.randn(6, 4, 3, requires_grad=True)
    y, _, cells = lstm(x, return_cells=True)
    assert cells.abs().max() == 0.3
    close(with_gradients(y, [x]), with_gradients(dynamic_rnn(cell, x, time_major=True)[0], [x]))


def test_recurrent_dropout_keeps_one_mask_for_a_sequence(backend):
    lstm = spread_weights(LSTM(3, 6, recurrent_dropout=0.25))
    torch.manual_seed(7)
    mask = (torch.rand(4, 6) >= 0.25) / 0.75
    x = torch.randn(5, 4, 3)
    check_against_loop(lstm, lambda t, x, h, c: torch_step(lstm, x, h * mask, c), x)
    assert not torch.equal(lstm(x)[0], lstm(x)[0])
    check_against_loop(lstm.eval(), lambda t, x, h, c: torch_step(lstm, x, h, c), x)


@pytest.mark.interpret_every(3)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("zoneout", "rates"), [(0.3, (0.3, 0.3)), ((0.2, 0.6), (0.2, 0.6))])
def test_zoneout_draws_in_training_and_averages_in_eval(backend, training, zoneout, rates):
    lstm = spread_weights(LSTM(3, 6, zoneout=zoneout)).train(training)
    torch.manual_seed(7)
    keeps = [(torch.rand(5, 4, 6) < r).float() if training else torch.full((5,), r) for r in rates]

    def step(t, x, h, c):
        new = torch_step(lstm, x, h, c)
        return [torch.lerp(a, b, keep[t]) for a, b, keep in zip(new, (h, c), keeps, strict=True)]

    check_against_loop(lstm, step, torch.randn(5, 4, 3))


def test_rates_of_one(backend):
    x, state = torch.randn(3, 2, 3), (torch.randn(1, 2, 4), torch.randn(1, 2, 4))
    close(LSTM(3, 4, zoneout=1)(x, state)[1], state, 0)
    lstm = LSTM(3, 4, recurrent_dropout=1)
    close(lstm(x, state), lstm(x, (state[0] * 0, state[1])), 0)

"""Which recurrent layers are batched, and which run torch's kernel for each member."""

import pytest
import torch
from torch import nn

from oracle import loop, unbatched
from parallel_nets import Ensemble


@pytest.mark.parametrize(
    ("kind", "units", "n", "steps", "rows", "batched"),
    [
        (nn.LSTM, 16, 16, 16, 8, True),
        (nn.LSTM, 128, 8, 1, 4, True),
        (nn.LSTM, 128, 8, 16, 1, False),
        (nn.LSTM, 16, 2, 32, 8, False),
        (nn.GRU, 128, 8, 16, 1, True),
        (nn.GRU, 128, 2, 16, 1, False),
        (nn.GRU, 512, 8, 4, 1, False),
    ],
)
def test_the_shapes_decide(kind, units, n, steps, rows, batched):
    models, x = [kind(8, units) for _ in range(n)], torch.randn(steps, rows, 8)
    ensemble = Ensemble(models)
    torch.testing.assert_close(ensemble(x), loop(models, x))
    assert (not unbatched(ensemble)) == batched

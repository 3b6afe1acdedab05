import pytest
import torch
from torch import nn

from parallel_nets import Ensemble


class Pooled(nn.Module):
    def __init__(self, axes, size):
        super().__init__()
        self.axes, self.linear = axes, nn.Linear(3, 4)
        self.pool = getattr(nn, f"AdaptiveAvgPool{axes}d")(size)

    def forward(self, x):
        channels_last = self.linear(x).movedim(-1, -1 - self.axes)
        return self.pool(channels_last) + self.pool(x.movedim(-1, -1 - self.axes)).mean()


@pytest.mark.parametrize("batch", [(), (2,), (0,)])
@pytest.mark.parametrize(
    ("axes", "size"), [(1, 1), (1, (1,)), (1, 3), (2, 1), (2, (1, 1)), (2, 2), (2, (None, 1))]
)
def test_it_equals_the_members_on_channels_last_inputs(axes, size, batch):
    models, x = [Pooled(axes, size) for _ in range(3)], torch.randn(*batch, *[5] * axes, 3)
    ensemble = Ensemble(models)
    actual, expected = ensemble(x), torch.stack([model(x) for model in models], 1)
    torch.testing.assert_close(actual, expected)
    if x.numel():
        assert {row.method for row in ensemble.plan()} == {"batched"}
        (actual.square().sum() + expected.square().sum()).backward()
        lone = torch.stack([model.linear.weight.grad for model in models])
        torch.testing.assert_close(ensemble.get_parameter("linear.weight").grad, lone)

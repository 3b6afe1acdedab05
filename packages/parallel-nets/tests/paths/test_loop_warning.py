"""A model that loops as a whole says so once, with the line to blame."""

import inspect
import random
import warnings

import pytest
import torch
from torch import nn

from parallel_nets import EncodingNetwork, Ensemble, NaiveParallelNetwork, TensorSpec

pytestmark = pytest.mark.filterwarnings("error")


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.seen, self.last = nn.Linear(4, 2), [], None
        self.register_buffer("mean", torch.zeros(2))


class Branches(Base):
    advice = "torch.where"

    def forward(self, x):
        y = self.fc(x)
        if y.sum() > 0:  # here
            return y
        return -y


class Sets(Base):
    advice = "return the value"

    def reset(self):
        self.last = None

    def forward(self, x):
        return self.remember(self.fc(x))

    def remember(self, y):
        y = y if self.last is None else y + 1
        self.last = y.detach()  # here
        return y


class Appends(Base):
    advice = "return the value"

    def forward(self, x):
        y = self.fc(x)
        self.seen.append(len(y))  # here
        return y


class Seeds(Base):
    advice = "seed outside"

    def forward(self, x):
        y = self.fc(x)
        torch.manual_seed(3)  # here
        return y + torch.randn_like(y)


class Draws(Base):
    advice = "draw with torch"

    def forward(self, x):
        y = self.fc(x)
        return y * random.random()  # here


class ReplacesBuffer(Base):
    advice = "copy_"

    def forward(self, x):
        y = self.fc(x)
        self.mean = y.detach().mean(0)  # here
        return y


class Strided(Base):
    advice = "strides"

    def forward(self, x):
        y = self.fc(x)
        return y * y.stride(0)  # here


class Hooked(Base):
    advice = "register the hook on a submodule"

    def __init__(self):
        super().__init__()
        self.register_forward_hook(Hooked.double_it)

    def double_it(self, args, output):  # here
        return output * 2

    def forward(self, x):
        return self.fc(x)


def marked_line(kind):
    lines, first = inspect.getsourcelines(kind)
    return first + next(i for i, line in enumerate(lines) if line.endswith("# here\n"))


@pytest.mark.parametrize("kind", Base.__subclasses__())
def test_one_warning_gives_the_line_and_a_way_out(kind):
    ensemble, x = Ensemble(kind() for _ in range(3)), torch.randn(5, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in (ensemble, ensemble, ensemble.subset([0, 1, 2])):
            call(x)
        ensemble.eval()(x)
    [warning] = caught
    assert warning.category is RuntimeWarning
    assert (warning.filename, warning.lineno) == (__file__, marked_line(kind))
    assert f"{__file__}:{marked_line(kind)}" in str(warning.message)
    assert kind.advice in str(warning.message)


def test_a_line_deep_in_a_layer_is_found():
    ensemble = Ensemble(nn.Sequential(nn.Linear(4, 4), Sets()) for _ in range(2))
    with pytest.warns(RuntimeWarning, match=f"Sequential .*:{marked_line(Sets)}: it sets Sets"):
        ensemble(torch.randn(5, 4))


def test_one_looped_layer_a_naive_network_and_a_bad_input_give_no_warning():
    x = torch.randn(5, 4)
    partly = Ensemble(nn.Sequential(nn.Linear(4, 4), Branches()) for _ in range(2))
    assert partly(x).shape == (5, 2, 2)
    assert partly.plan()[2].method == "loop"
    naive = NaiveParallelNetwork(EncodingNetwork(TensorSpec((4,)), fc_layer_params=(3,)), 2)
    assert naive(x)[0].shape == (5, 2, 3)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        Ensemble([Branches(), Branches()])(torch.randn(5, 3))

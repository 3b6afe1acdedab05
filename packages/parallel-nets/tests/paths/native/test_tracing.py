"""Hand-written `forward`s as programs: which are taken, and that all give the loop's results."""

import collections
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from native import assert_as_in_float64, assert_near, is_native, shaken
from oracle import loop
from parallel_nets import CriticNetwork, EncodingNetwork, Ensemble, PerMember, TensorSpec

Heads = collections.namedtuple("Heads", "mean spread")
LIMIT = 0.5


class Parts(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1)
        self.wide, self.norm = nn.Linear(12, 4), nn.LayerNorm(6)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.block = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(0.0), nn.Linear(6, 6))
        self.vector, self.number = nn.Parameter(torch.randn(1, 6)), nn.Parameter(torch.tensor(0.3))
        self.register_buffer("scale", torch.rand(6) + 0.5)
        self.body, self.sizes = body, [6]

    def forward(self, x, y):
        return self.body(self, x, y)


def in_place(m, x, y):
    h = m.a(x)
    same = h
    h += m.b(y)
    h.mul_(0.5).tanh_()
    return m.c(same)


def over_layers(m, x, y):
    for k, layer in enumerate(m.layers[:-1]):
        x = layer(x).tanh() if k else F.silu(layer(x))
    return m.layers[-1](x) + m.block[:2](y) + m.block[3](y)


def squashed(m, x, y):
    mean, log_std = m.a(x).chunk(2, dim=-1)
    return Heads(mean.tanh(), (-5 + 0.5 * 7 * (log_std.tanh() + 1)).exp())


def through_a_view(m, x, y):
    h = m.a(x)
    h[..., :2].mul_(2)
    return m.b(h)


def after_a_view(m, x, y):
    h = m.a(x)
    part = h[..., :2]
    h += 1
    return part


def swallowing(m, x, y):
    try:  # noqa: SIM105
        x = x.softmax(-1)
    except BaseException:
        pass
    return m.b(m.a(x))


TAKEN = {
    "critic": lambda m, x, y: m.wide(torch.cat([x, y], dim=-1)).tanh(),
    "twin critic": lambda m, x, y: (m.a(h := x * y).tanh(), m.c(m.b(h)).squeeze(-1)),
    "two heads": lambda m, x, y: {"mean": m.b(h := m.a(x).tanh()), "value": [m.c(h), None, 3]},
    "residual": lambda m, x, y: x + m.b(F.gelu(m.a(m.norm(x)))),
    "tied": lambda m, x, y: m.a(m.a(x).tanh()) - m.a(y),
    "gated": lambda m, x, y: m.a(x).sigmoid() * m.b(y) / (2 + m.b(x).sigmoid()),
    "square": lambda m, x, y: (h := m.a(x)) * h + torch.cat([h, h], -1)[..., 3:9],
    "vectors": lambda m, x, y: m.a((x - m.vector) / m.scale) * m.number.exp() + m.number,
    "a vector out": lambda m, x, y: (h := m.a(x).tanh(), m.vector.exp(), m.vector.expand_as(h)),
    "numbers": lambda m, x, y: (1 - m.a(x) / math.sqrt(6)).clamp(max=4 * LIMIT) * -2,
    "split": lambda m, x, y: m.a(x).tanh().split([1, 5], -1)[::-1],
    "one feature": lambda m, x, y: m.a(x).tanh()[..., 4],
    "unsqueezed": lambda m, x, y: m.a(x).tanh().unsqueeze(1),
    "asks": lambda m, x, y: m.a(x).tanh() if isinstance(x, torch.Tensor) and x.ndim < 9 else y,
    "has": lambda m, x, y: m.a(x).tanh() * getattr(m, "gain", 2) * int(hasattr(m, "b")),
    "a list": lambda m, x, y: m.a(x).tanh().split(m.sizes, -1)[0] * m.sizes[0],
    "in place": in_place,
    "over layers": over_layers,
    "squashed": squashed,
}
LEFT = {
    "a lone layer": lambda m, x, y: m.a(x),
    "softmax": lambda m, x, y: m.a(x).softmax(-1),
    "mean over rows": lambda m, x, y: m.b(m.a(x) - m.a(x).mean(0)),
    "joins rows": lambda m, x, y: m.a(torch.cat([x, y]).tanh()).unflatten(0, (2, -1)).sum(0),
    "broadcasts": lambda m, x, y: m.a(x) * m.c(x),
    "computed weight": lambda m, x, y: F.linear(x, m.a.weight * 2).tanh(),
    "alpha": lambda m, x, y: torch.add(m.a(x), y, alpha=2),
    "detaches": lambda m, x, y: m.b(m.a(x).detach()),
    "asks for a type": lambda m, x, y: m.a(x).tanh() * (2 if type(x) is torch.Tensor else 3),
    "through a view": through_a_view,
    "after a view": after_a_view,
    "swallowing": swallowing,
}


@pytest.mark.parametrize("rows", [(1,), (5,), (37,), (3, 4)], ids=str)
@pytest.mark.parametrize("name", TAKEN)
@pytest.mark.slow
def test_taken(name, rows):
    x, y = torch.randn(*rows, 6), torch.randn(rows[0], 3, *rows[1:], 6)
    models = shaken(lambda: Parts(TAKEN[name]))
    assert_as_in_float64(models, x.requires_grad_(), PerMember(y.requires_grad_()))


@pytest.mark.parametrize(
    ("sizes", "native"), [((128, 32), True), ((3, 45), True), ((129, 32), False), ((8, 31), False)]
)
@pytest.mark.parametrize("rows", [1, 37])
def test_a_lone_layer_is_taken_if_it_is_wide(sizes, native, rows):
    x = torch.randn(rows, sizes[0], requires_grad=True)
    assert_as_in_float64(shaken(lambda: torch.nn.Linear(*sizes)), x, native=native)


@pytest.mark.parametrize("name", LEFT)
def test_left_to_the_other_paths(name):
    x, y = torch.randn(2, 5, 6).unbind()
    assert_as_in_float64(shaken(lambda: Parts(LEFT[name])), x, y, native=False)


@pytest.mark.parametrize("name", TAKEN)
def test_second_derivatives(name):
    models = shaken(lambda: Parts(TAKEN[name]))
    ensemble, x, y = Ensemble(models), torch.randn(9, 6, requires_grad=True), torch.randn(9, 6)
    for output in (ensemble(x, y), loop(models, x, y)):
        found = [t for t in torch.utils._pytree.tree_leaves(output) if torch.is_tensor(t)]
        (slope,) = torch.autograd.grad(sum(t.sin().sum() for t in found), x, create_graph=True)
        slope.square().sum().backward()
    assert is_native(ensemble)
    for key, parameter in ensemble.named_parameters():
        grads = [model.get_parameter(key).grad for model in models]
        assert (parameter.grad is None) == (grads[0] is None)
        if parameter.grad is not None:
            assert_near(parameter.grad, torch.stack(grads))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x, y: m.c(m.a(x)).squeeze(),
        lambda m, x, y: m.c(m.a(x)).squeeze(0),
        lambda m, x, y: m.c(m.a(x)).view(-1),
        lambda m, x, y: m.c(m.a(x.view(x.size(0), -1))) / len(x),
        lambda m, x, y: m.c(m.a(x)) * x.shape[0],
        lambda m, x, y: m.a(x).tanh().flatten(),
        lambda m, x, y: m.a(x).tanh().reshape(-1, 3),
        lambda m, x, y: m.a(x).tanh().view(-1, 2, 3),
        lambda m, x, y: m.a(x).tanh().unsqueeze(0),
        lambda m, x, y: (m.a(x).tanh(), m.b(y).tanh()),
    ],
)
def test_one_ensemble_at_many_batch_sizes(body):
    models = shaken(lambda: Parts(body))
    ensemble = Ensemble(models)
    for rows, other in [(1, 1), (4, 4), (1, 2), (20, 20), (6, 1), (4, 4)]:
        assert_as_in_float64(models, torch.randn(rows, 6), torch.randn(other, 6), ensemble=ensemble)


def test_an_input_without_a_batch_axis():
    models = shaken(lambda: nn.Sequential(nn.Linear(6, 4), nn.Tanh()))
    ensemble = assert_as_in_float64(models, torch.randn(6))
    with pytest.raises(ValueError, match="must have 6 features"):
        ensemble(torch.randn(12))


def test_images_are_flattened():
    models = shaken(lambda: nn.Sequential(nn.Flatten(), nn.Linear(12, 4), nn.Tanh()))
    assert_as_in_float64(models, torch.randn(9, 2, 3, 2).transpose(1, 3).requires_grad_())


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 6)

    @property
    def gain(self):
        return 3

    @staticmethod
    def squash(x, *, factor=2):
        return x.tanh() * factor

    def forward(self, x):
        return self.squash(self.fc(x)) * self.gain


class Derived(Base):
    def forward(self, x, shift=0.0):
        return super().forward(x) + shift

    def value(self, batch):
        return self(batch["x"], shift=batch["shift"])


def test_methods_properties_and_arguments():
    models, x = shaken(Derived), torch.randn(4, 6)
    ensemble = assert_as_in_float64(models, x)
    for shift in (1.5, 2, -0.25):
        assert_as_in_float64(models, x, shift, ensemble=ensemble)
        found = ensemble.call("value", {"x": x, "shift": shift})
        torch.testing.assert_close(found, loop(models, x, shift))
    assert is_native(ensemble, "value")


def test_parallel_critics():
    specs = TensorSpec((6,)), TensorSpec((2,))
    network = CriticNetwork(specs, joint_fc_layer_params=(9, 5)).make_parallel(3)
    x = torch.randn(8, 6), torch.randn(8, 2)
    output, _ = network(x)
    assert is_native(network)
    torch.testing.assert_close(output, torch.stack([network.member(i)(x)[0] for i in range(3)], 1))


def test_a_parallel_encoding_network():
    options = {"fc_layer_params": (9, 5), "use_fc_ln": True, "activation": torch.tanh}
    network, x = EncodingNetwork(TensorSpec((6,)), **options).make_parallel(3), torch.randn(8, 6)
    output, state = network(x)
    assert is_native(network)
    assert state == ()
    torch.testing.assert_close(output, torch.stack([network.member(i)(x)[0] for i in range(3)], 1))

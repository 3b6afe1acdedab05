"""The autograd nodes with a hand-written backward, against the loop."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from oracle import assert_matches, loop, nodes, randn
from parallel_nets import PerMember, optim
from parallel_nets._paths import fusing
from test_zoo import build

pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
pads = st.tuples(st.integers(0, 2), st.integers(0, 2))
activations = st.sampled_from([nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.Identity])
widths = st.integers(1, 4)
convs = st.lists(st.tuples(widths, pairs, pairs, pads, st.booleans(), activations), max_size=2)
linears = st.lists(st.tuples(widths, st.booleans(), activations), max_size=3)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(convs, linears, widths, st.sampled_from([1, 8, 9]), st.booleans(), st.integers(0, 7))
@pytest.mark.slow
def test_any_chain(convs, linears, n, batch, per_member, frozen):
    shape = (2, 9, 10) if convs else (2, 3)

    def factory():
        layers, probe = [nn.Identity()], torch.zeros(1, *shape)
        for filters, *geometry, bias, activation in convs:
            layers += [nn.Conv2d(probe.shape[1], filters, *geometry, bias=bias), activation()]
            probe = layers[-2](probe)
        if convs and linears:
            layers.append(nn.Flatten())
            probe = probe.flatten(1)
        for width, bias, activation in linears:
            layers += [nn.Linear(probe.shape[-1], width, bias), activation()]
            probe = layers[-2](probe)
        model = nn.Sequential(*layers)
        for parameter in list(model.parameters())[: frozen // 2]:
            parameter.requires_grad_(False)
        return model

    ensemble, models = build(factory, n)
    x = randn(batch, n, *shape) if per_member else randn(batch, *shape)
    x = x.detach().requires_grad_(frozen % 2 == 0)
    assert_matches(ensemble, models, PerMember(x) if per_member else x)
    if not frozen and linears and linears[-1][-1] in (nn.ReLU, nn.Tanh, nn.Sigmoid):
        assert "_RunBackward" in nodes(ensemble(PerMember(x) if per_member else x))
    with torch.no_grad():
        assert_matches(ensemble, models, PerMember(x) if per_member else x)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch", [1, 5, 16])
def test_wide_layers_on_few_rows(batch, bias):
    def factory():
        return nn.Sequential(nn.Linear(70, 80, bias), nn.ReLU(), nn.Linear(80, 60, bias), nn.Tanh())

    (ensemble, models), x = build(factory, 2), randn(batch, 70)
    assert_matches(ensemble, models, x)
    assert "_RunBackward" in nodes(ensemble(x))


def convnet():
    tied = nn.Linear(6, 6)
    convolutions = nn.Conv2d(2, 3, 3, 2, 1), nn.ReLU(), nn.Conv2d(3, 2, 2), nn.Tanh()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(8, 6), tied, nn.Tanh(), tied)


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True, **options)

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        return y + (h * c).sum((0, 2))[:, None, None]


MODELS = {"_RunBackward": (convnet, (8, 2, 5, 5)), "_ScanBackward": (Recurrent, (2, 5, 3))}


@pytest.fixture(params=MODELS)
def case(request):
    factory, shape = MODELS[request.param]
    (ensemble, models), x = build(factory, 3), randn(*shape)
    assert nodes(ensemble(x)).count(request.param) == 1
    return ensemble, models, x


def test_double_backward(case):
    ensemble, models, x = case

    def slope(forward):
        return lambda x: grad(forward(x).square().sum(), x, create_graph=True)[0].contiguous()

    assert_matches(
        ensemble, models, x, call=slope(ensemble), reference=slope(lambda x: loop(models, x))
    )


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")  # in torch's forward mode
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients_forward_mode_and_checkpointing(case):
    ensemble, models, x = case
    tangent, vectors = torch.randn_like(x), randn(2, *ensemble(x).shape)

    def derivatives(forward):
        y = forward(x)
        (batched,) = grad(y, x, vectors, is_grads_batched=True, retain_graph=True)
        mapped = torch.vmap(lambda v: grad(y, x, v, retain_graph=True))(vectors)
        again = grad(checkpoint(forward, x, use_reentrant=False), x, vectors[0])
        with forward_ad.dual_level():
            pushed = forward_ad.unpack_dual(forward(forward_ad.make_dual(x, tangent))).tangent
        return batched, mapped, again, pushed

    torch.testing.assert_close(derivatives(ensemble), derivatives(lambda x: loop(models, x)))


def test_backward_changes_neither_the_gradient_given_nor_what_was_saved(case):
    ensemble, _, x = case
    y = ensemble(x).add_(1)
    vector = torch.randn_like(y)
    copy, inputs = vector.clone(), [x, *ensemble.parameters()]
    first, second = (grad(y, inputs, vector, retain_graph=True) for _ in range(2))
    torch.testing.assert_close((first, vector), (second, copy), rtol=0, atol=0)


def test_gradients_that_are_equal_do_not_share_memory():
    ensemble, _ = build(Recurrent, 2)
    for _ in range(2):
        ensemble(torch.ones(2, 5, 3, dtype=torch.float64)).sum().backward()
    assert len({p.grad.untyped_storage().data_ptr() for p in ensemble.parameters()}) == 4


@pytest.mark.parametrize("per_member", [False, True])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"num_layers": 2, "bidirectional": True}])
def test_lstm_with_a_given_state(options, per_member):
    ensemble, models = build(lambda: nn.LSTM(3, 4, **options), 3)
    layers = 4 if "num_layers" in options else 1
    c = PerMember(randn(layers, 3, 2, 4)) if per_member else randn(layers, 2, 4)
    x = PerMember(randn(6, 3, 2, 3)) if per_member else randn(6, 2, 3)
    assert_matches(ensemble, models, x, (randn(layers, 2, 4), c))
    assert nodes(ensemble(x, (randn(layers, 2, 4), c))[0]).count("_ScanBackward") == layers


def test_a_chain_whose_first_patches_are_too_large(monkeypatch):
    ensemble, models = build(convnet, 3)
    for limit, unfused in ((0, 2), (1200, 1)):
        monkeypatch.setitem(fusing._PATCHES_MAX_SIZE, True, limit)
        assert_matches(ensemble, models, randn(8, 2, 5, 5))
        found = nodes(ensemble(randn(8, 2, 5, 5)))
        assert (found.count("ConvolutionBackward0"), found.count("_RunBackward")) == (unfused, 1)


def test_a_dead_layer_on_one_row_still_counts_as_reached():
    ensemble, _ = build(lambda: nn.Sequential(nn.ReLU(), nn.Linear(2, 1), nn.Tanh()), 2)
    optimizer, x = optim.Adam(ensemble), -torch.ones(1, 2, dtype=torch.float64)
    ensemble.subset([0])(x)
    assert "_RunBackward" in nodes(ensemble(x))
    (-ensemble(x)).sum().backward()
    optimizer.step()
    assert [state["step"].tolist() for state in optimizer.state.values()] == [[1, 1]] * 2


def square():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def test_the_input_of_a_frozen_layer_may_be_changed_afterwards():
    ensemble, models = build(lambda: square().requires_grad_(False), 2)
    x = randn(5, 4)

    def slope(forward):
        h = x * 1
        h += forward(h).mean(1)
        return grad(h.sum(), x)

    torch.testing.assert_close(slope(ensemble), slope(lambda h: loop(models, h)))


def test_a_sparse_input():
    assert_matches(*build(square, 2), torch.randn(40, 4, dtype=torch.float64).to_sparse())

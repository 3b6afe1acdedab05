"""A model whose layers are large runs member by member, without a warning."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import zoo
from oracle import assert_matches, randn, unbatched
from parallel_nets import Ensemble, PerMember, register_rule
from parallel_nets._paths.loop_choice import REASON
from test_zoo import build

SMALL, LARGE = (2, 3, 4, 4), (4, 3, 48, 48)


def convnet(*more):
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), *more, nn.AdaptiveAvgPool2d(1))


def test_each_size_of_input_takes_its_own_way():
    ensemble, models = build(convnet, 2)
    for shape in (LARGE, SMALL, LARGE, SMALL):
        assert_matches(ensemble, models, randn(*shape))  # the undone call updates no statistics
        assert unbatched(ensemble).get("") == (REASON if shape is LARGE else None)


@pytest.mark.parametrize(("n", "loops"), [(2, True), (16, False)])
def test_more_members_repay_larger_layers(n, loops):
    def factory():
        return nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)

    ensemble, models = build(factory, n)
    assert_matches(ensemble, models, randn(16, 16, 32))
    assert (unbatched(ensemble).get("") == REASON) == loops


@pytest.mark.parametrize(("n", "loops"), [(2, True), (4, False)])
def test_a_pair_with_many_weights_loops_even_on_a_small_input(n, loops):
    ensemble, models = build(lambda: convnet(nn.Conv2d(8, 2**12, 3, padding=1)), n)
    assert_matches(ensemble, models, randn(2, 3, 3, 3))
    assert (unbatched(ensemble).get("") == REASON) == loops


def test_linear_layers_stay_batched_at_any_size():
    ensemble, models = build(zoo.around(lambda m, x: m.b(m.a(x).cos())), 2)
    assert_matches(ensemble, models, randn(2**15, 5))
    assert not unbatched(ensemble)


def test_a_registered_rule_is_still_used():
    class Marked(nn.Identity):
        pass

    register_rule(Marked)(lambda layer, x: x)
    ensemble, models = build(lambda: convnet(Marked()), 2)
    assert_matches(ensemble, models, randn(*LARGE))
    assert unbatched(ensemble) == {"2": "a registered rule"}


def test_the_first_call_draws_what_later_ones_do():
    (ensemble, _), x, results = build(lambda: convnet(nn.Dropout()), 2), randn(*LARGE), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(ensemble(x))
    assert unbatched(ensemble)[""] == REASON
    assert torch.equal(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_first_call(reentrant):
    (ensemble, _), x, grads = build(lambda: convnet(nn.Dropout()), 2), randn(*LARGE), []
    for forward in (lambda x: checkpoint(ensemble, x, use_reentrant=reentrant), ensemble):
        torch.manual_seed(1)
        forward(x).square().sum().backward()
        grads.append(x.grad)
        x.grad = None
    torch.testing.assert_close(*grads)


class Counting(nn.Conv2d):
    def forward(self, x):
        self.calls = self.calls + 1
        return super().forward(x)


def test_a_call_that_has_stored_an_ignored_attribute_is_not_repeated():
    models = [Counting(3, 8, 3) for _ in range(2)]
    for k, model in enumerate(models):
        model.calls = torch.tensor(k)
    ensemble = Ensemble(models, ignore=("calls",))
    ensemble(torch.randn(LARGE))
    assert [ensemble.member(k).calls for k in range(2)] == [1, 2]


class Writing(nn.Module):
    def __init__(self, write, branches=False):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.shift = nn.Parameter(torch.randn(()))
        self.write, self.branches = write, branches

    def forward(self, x):
        self.write(self, x)
        if self.branches:
            bool(x.sum() > 0)
        return self.b(self.a(x).tanh()).mean((2, 3))


@pytest.mark.filterwarnings("ignore:the ensemble of Writing runs in a loop")
@pytest.mark.parametrize(("side", "branches"), [(4, False), (4, True), (32, False)])
@pytest.mark.parametrize(
    "write",
    [
        lambda m, x: x.mul_(0.5),
        lambda m, x: x[:, 0].add_(m.shift),
        lambda m, x: nn.functional.leaky_relu(x, inplace=True),
    ],
)
def test_a_write_to_an_input_is_differentiated_once(write, side, branches):
    models = [Writing(write, branches) for _ in range(3)]
    ensemble, z = Ensemble(models), torch.randn(8, 3, 3, side, side, requires_grad=True)
    rows = [z[:, i] * 1 for i in range(3)]
    total = sum(model(row).sum() for model, row in zip(models, rows, strict=True))
    (expected,) = torch.autograd.grad(total, z)
    for _ in range(2):
        x = z * 1
        (found,) = torch.autograd.grad(ensemble(PerMember(x)).sum(), z)
        torch.testing.assert_close(found, expected)
        if side == 4 and not branches:
            assert {row.method for row in ensemble.plan()} == {"batched"}
            torch.testing.assert_close(x, torch.stack(rows, 1))


def test_an_undone_call_spares_the_graph_of_an_earlier_one():
    models = [nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)) for _ in range(3)]
    ensemble, crops = Ensemble(models), [torch.randn(8, 3, side, side) for side in (8, 32)]
    sum(ensemble(x).tanh().mean() for x in crops).backward()
    assert ensemble.plan()[0].method == "loop"
    sum(model(x).tanh().mean() / 3 for x in crops for model in models).backward()
    expected = torch.stack([model[1].bias.grad for model in models])
    torch.testing.assert_close(ensemble.get_parameter("1.bias").grad, expected)


@pytest.mark.parametrize("called_again", [False, True])
def test_only_a_saved_parameter_must_stay_between_the_passes(called_again):
    def write(model, x):
        pass

    models = [Writing(write) for _ in range(3)]
    ensemble, x = Ensemble(models), torch.randn(8, 3, 32, 32)

    def backward_after_changing(name):
        y = ensemble(x)
        assert ensemble.plan()[0].reason == REASON
        with torch.no_grad():
            ensemble.get_parameter(name).add_(1)
        if called_again:
            ensemble(x)
        y.mean().backward()

    backward_after_changing("b.bias")
    torch.testing.assert_close(ensemble.get_parameter("b.bias").grad, torch.full((3, 16), 1 / 48))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward_after_changing("b.weight")


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.temperature, self.last = nn.Conv2d(3, 32, 3), 1.0, None

    def forward(self, x):
        self.last = self.conv(x).mean((2, 3)) / self.temperature
        return self.last


def test_the_choice_outlasts_settings_and_serves_subsets_and_ignored_attributes(monkeypatch):
    models, x = [Remembering() for _ in range(4)], torch.randn(16, 3, 32, 32)
    ensemble, expected = Ensemble(models, ignore=("last",)), [model(x) for model in models]
    for call, order in ((ensemble, [0, 1, 2, 3]), (ensemble.subset([3, 1]), [3, 1])):
        torch.testing.assert_close(call(x), torch.stack([expected[i] for i in order], 1))
        assert ensemble.plan()[0].reason == REASON
    monkeypatch.delattr("parallel_nets._paths.engine.Attempt")
    ensemble.temperature = 2.0
    ensemble(x)
    torch.testing.assert_close(ensemble.member(2).last, expected[2] / 2)


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: [nn.Linear(8, 9), nn.GELU(), nn.Linear(9, 8)], [(2, k, 8) for k in range(1, 99)]),
        (lambda: [nn.Conv2d(3, 16, 3), nn.GroupNorm(2, 16)], [(16, 3, 48, 48)] * 2),
        (lambda: [nn.Linear(8, 8), nn.Tanh(), Gate()], [(4, 8)] * 2),
    ],
    ids=["many traces", "chosen loop", "looped layer"],
)
def test_a_checkpoint_takes_one_path_twice(make, shapes):
    models = [nn.Sequential(*make(), nn.Dropout(0)) for _ in range(3)]
    ensemble = Ensemble(models)
    for shape in shapes:
        x = torch.randn(shape, requires_grad=True)
        y = checkpoint(ensemble, x, use_reentrant=False)
        if len(shapes) == 2:
            list(ensemble.children())[-1].p = 0
        (expected,) = torch.autograd.grad(sum(model(x).sin().sum() for model in models), x)
        (found,) = torch.autograd.grad(y.sin().sum(), x)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)

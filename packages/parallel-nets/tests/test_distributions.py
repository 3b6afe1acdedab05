"""Distributions that members return, and those that they use inside a forward."""

import contextlib

import pytest
import torch
import torch.distributions as D
from torch import nn

from distributions import ALL, COMMON, LOOPING, SquashedNormal, mixture, normal, positive
from oracle import assert_matches, gradients, loop, randn, unbatched
from parallel_nets import Ensemble, PerMember, register_rule

pytestmark = pytest.mark.filterwarnings("ignore:Singular sample")  # Wishart says so of any
both_paths = pytest.mark.parametrize("looped", [False, True], ids=["batched", "looped"])


class Actor(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.fc, self.p, self.make = nn.Linear(4, 12), nn.Parameter(torch.randn(3)), make

    def forward(self, x):
        return self.make(self.fc(x), self.p)

    def act(self, x):
        policy = self(x)
        return policy.rsample() if policy.has_rsample else policy.sample(), policy

    def draw(self, x):
        policy = self(x)
        return policy.sample(), policy.rsample() if policy.has_rsample else policy.sample()

    def score(self, x, action):
        policy = self(x)
        with contextlib.suppress(NotImplementedError):
            return policy.log_prob(action), policy.entropy()
        return policy.log_prob(action)


class LoopedActor(Actor):
    def forward(self, x):
        self.p.sum().item()
        return super().forward(x)


@pytest.fixture(autouse=True)
def _validating(monkeypatch):
    """`torch.compile` turns validation off for the whole process."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


def build(make, looped=False, n=3):
    models = [(LoopedActor if looped else Actor)(make).double() for _ in range(n)]
    return Ensemble(models), models


def assert_stacked(stacked, lone):
    axis = min(len(lone[0].batch_shape), 1)
    samples = [d.sample() for d in lone]
    sample = torch.stack(samples, axis)
    assert type(stacked) is type(lone[0])
    assert stacked.event_shape == lone[0].event_shape
    assert stacked.batch_shape + stacked.event_shape == sample.shape == stacked.sample().shape
    assert stacked.sample((2,)).shape == (2, *sample.shape)
    for read in (lambda d: d.mean, lambda d: d.variance, lambda d: d.entropy()):
        with contextlib.suppress(NotImplementedError):
            expected = torch.stack(list(map(read, lone)), axis)
            torch.testing.assert_close(read(stacked), expected, equal_nan=True)
    actual = stacked.log_prob(sample)
    expected = torch.stack(
        [d.log_prob(x.clone()) for d, x in zip(lone, samples, strict=True)], axis
    )
    torch.testing.assert_close(actual, expected)
    return actual, expected


@both_paths
@pytest.mark.parametrize("rows", [(5,), (3,), (1,), (), (2, 5)], ids=str)
@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow
def test_a_returned_distribution_is_the_members_stacked(name, rows, looped):
    ensemble, models = build(ALL[name], looped)
    x = randn(*rows, 4)
    actual, expected = assert_stacked(ensemble(x), [model(x) for model in models])
    ours = gradients(actual, [ensemble.p, ensemble.fc.weight])
    lone = gradients(expected, [model.p for model in models] + [m.fc.weight for m in models])
    torch.testing.assert_close(ours, (torch.stack(lone[:3]), torch.stack(lone[3:])))
    assert (ensemble.plan()[0].method == "loop") == (looped or name == "LowRank")


@pytest.mark.parametrize("name", ALL)
def test_inside_a_forward_the_layers_stay_batched(name):
    ensemble, models = build(ALL[name])
    x = randn(5, 4)
    action = PerMember(ensemble.call("draw", x)[0])
    assert_matches(
        ensemble,
        models,
        x,
        action,
        call=lambda *args: ensemble.call("score", *args),
        reference=lambda *args: loop([model.score for model in models], *args),
    )
    assert name in LOOPING or ensemble.plan()[0].method != "loop"
    assert name not in COMMON or not unbatched(ensemble)


@pytest.mark.parametrize("name", COMMON)
def test_equal_members_draw_independently_and_others_from_their_own_distribution(name):
    models = [Actor(ALL[name]).double() for _ in range(2)]
    ensemble, x = Ensemble([models[0], *models]), randn(1, 4).expand(4000, 4)
    for sample in ensemble.call("draw", x):
        columns = sample.double().reshape(4000, 3, -1)[..., 0].detach()
        assert torch.corrcoef(columns.atan().T)[0, 1].abs().nan_to_num() < 0.08
        assert not torch.equal(sample[:, 0], sample[:, 1])
        expected = models[1](x).sample()
        assert sample.dtype == expected.dtype
        bounded = [y.double().atan().mean(0) for y in (sample[:, 2], expected)]
        torch.testing.assert_close(*bounded, atol=0.1, rtol=0)


@pytest.mark.parametrize("name", ["Normal", "Beta", "Gamma", "MultivariateNormal", "Exponential"])
def test_a_reparametrised_sample_carries_gradients(name):
    ensemble, models = build(ALL[name])
    x = randn(1, 4).expand(20000, 4)
    ensemble.call("draw", x)[1][:, 1, 0].mean().backward()
    models[1](x).mean[:, 0].mean().backward()
    torch.testing.assert_close(
        ensemble.fc.bias.grad[1], models[1].fc.bias.grad, atol=0.05, rtol=0.1
    )
    assert not ensemble.fc.bias.grad[0].any()


def test_a_distribution_that_all_members_share_gives_each_its_own_noise():
    ensemble, _ = build(lambda h, p: D.Normal(torch.zeros(5), 1.0))
    for sample in (*ensemble.call("draw", randn(5, 4)), ensemble(randn(5, 4)).sample()):
        assert sample.shape == (5, 3)
        assert len(sample.unique()) == 15


@both_paths
def test_a_sample_keeps_its_place_in_the_cache(looped):
    ensemble, _ = build(lambda h, p: SquashedNormal(h[:, :3] + 50, positive(p)), looped)
    for target in (ensemble, ensemble.subset([2, 0])):
        action, policy = target.call("act", randn(5, 4))
        assert (action == 1).all()
        assert policy.log_prob(action).isfinite().all()
        assert not policy.log_prob(action.clone()).isfinite().any()


@both_paths
def test_distributions_may_lie_in_nests_and_be_compared(looped):
    def make(h, p):
        return {"pair": [normal(h, p), normal(-h, p)], "mixed": mixture(p, h)}

    ensemble, models = build(make, looped)
    x = randn(3, 4)
    output, lone = ensemble(x), [model(x) for model in models]
    expected = torch.stack([D.kl_divergence(*y["pair"]) for y in lone], 1)
    torch.testing.assert_close(D.kl_divergence(*output["pair"]), expected)
    value = output["mixed"].sample()
    expected = torch.stack([y["mixed"].log_prob(value[:, i]) for i, y in enumerate(lone)], 1)
    torch.testing.assert_close(output["mixed"].log_prob(value), expected)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(4, 4), LoopedActor(ALL["SquashedNormal"])

    def forward(self, x):
        policy = self.head(self.fc(x))
        return policy.mean, policy


def test_a_looped_layer_hands_its_distribution_to_batched_code():
    models = [Outer().double() for _ in range(3)]
    ensemble, x = Ensemble(models), randn(5, 4)
    mean, policy = ensemble(x)
    assert_stacked(policy, [model(x)[1] for model in models])
    torch.testing.assert_close(mean, policy.mean)
    assert set(unbatched(ensemble)) == {"head", "head.fc"}


def test_one_members_invalid_argument_raises_torchs_error_and_leaves_no_mark():
    ensemble, _ = build(lambda h, p: D.Normal(h[:, :3], p))
    x = randn(5, 4)
    ensemble.p.data.fill_(1)[1, 2] = -1
    with pytest.raises(ValueError, match=r"Expected parameter scale .* of distribution Normal"):
        ensemble(x)
    ensemble.p.data.fill_(1)
    action = torch.zeros(5, 3, 3)
    ensemble.call("score", x, PerMember(action))
    action[0, 2] = torch.nan
    with pytest.raises(ValueError, match="Expected value argument"):
        ensemble.call("score", x, PerMember(action))
    assert not unbatched(ensemble)


class Holding(D.Normal):
    def __init__(self, h, extra):
        self.extra = extra
        super().__init__(h[:, :3], 1.0)


@both_paths
@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda h, p: Holding(h, lambda: p), "Holding.extra cannot be stacked: it is a function"),
        (lambda h, p: Holding(h, [nn.Tanh()]), r"Holding.extra\[0\] cannot be stacked"),
        (lambda h, p: Holding(h, p[:2]), r"Holding.extra .* shape \[2\] does not tell"),
        (lambda h, p: Holding(h, p[0].item()), "Holding.extra .* is not a tensor, and differs"),
        (lambda h, p: D.RelaxedOneHotCategorical(p[0].exp(), logits=h), "temperature"),
        (lambda h, p: range(3), "got range"),
    ],
)
def test_what_cannot_be_stacked_is_named(make, text, looped):
    with pytest.raises(TypeError, match=text):
        build(make, looped)[0](randn(5, 4))


def test_route_and_rules_refuse_distributions():
    with pytest.raises(TypeError, match="return a Normal, but route"):
        build(normal)[0].route([0, 1], randn(2, 4))

    class Ruled(Actor):
        pass

    register_rule(Ruled)(lambda layer, x: D.Normal(x, 1.0))
    with pytest.raises(TypeError, match="rule for Ruled must return tensors, got a Normal"):
        Ensemble([Ruled(normal)])(randn(2, 4))


@pytest.mark.parametrize("name", ["Independent", "Categorical", "SquashedNormal", "inverse"])
def test_a_compiled_ensemble_returns_distributions(name):
    ensemble, models = build(ALL[name])
    x = randn(5, 4)
    D.Distribution.set_default_validate_args(False)  # as the first compile of a process does
    torch.compiler.reset()
    compiled = torch.compile(ensemble, fullgraph=True, backend="aot_eager")
    assert_stacked(compiled(x), [model(x) for model in models])


def test_a_compiled_sample_keeps_its_place_in_the_cache():
    ensemble, _ = build(lambda h, p: SquashedNormal(h[:, :3] + 50, positive(p)))
    D.Distribution.set_default_validate_args(False)
    act = torch.compile(lambda x: ensemble.call("act", x), fullgraph=True, backend="aot_eager")
    action, policy = act(randn(5, 4))
    assert policy.log_prob(action).isfinite().all()


@pytest.mark.parametrize("rows", [1, 5])
def test_a_stack_of_transforms_keeps_its_axis_and_event(rows):
    class Stacking(nn.Linear):
        def forward(self, x):
            parts = [D.ExpTransform(), D.AffineTransform(0.0, 2.0), D.SigmoidTransform()]
            base = D.Normal(super().forward(x), 1.0)
            return D.TransformedDistribution(base, D.StackTransform(parts, dim=1))

    models, x = [Stacking(4, 3) for _ in range(3)], torch.randn(rows, 4)
    value = torch.rand(rows, 3, 3)
    expected = [model(x).log_prob(value[:, i]) for i, model in enumerate(models)]
    torch.testing.assert_close(Ensemble(models)(x).log_prob(value), torch.stack(expected, 1))

"""`call` runs any method of the members, as a plain call runs `forward`."""

import copy
import functools
import operator

import pytest
import torch
from torch import nn

from oracle import assert_matches, loop, randn, unbatched
from parallel_nets import (
    EncodingNetwork,
    Ensemble,
    NaiveParallelNetwork,
    PerMember,
    TensorSpec,
)

pytestmark = pytest.mark.filterwarnings("error")


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))

    def get_action(self, x, *, method=1.0):
        return {"action": self.body(x).tanh() * method, "none": None}


class Branch(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.branch, self.size = Actor(), nn.Linear(4, 1), Branch(), 4

    def forward(self, x):
        return self.critic(x)

    def get_value(self, x):
        return self(x).squeeze(-1)

    def magnitude(self, x):
        return self.branch(self.critic(x))

    def decide(self, x):
        return x * self.critic(x).sum().item()

    def penalty(self):
        return self.critic.weight.square().sum()

    def spread(self, x):
        return self.critic(x).cumprod(0)


def build(kind=Agent, n=3):
    models = [kind().double() for _ in range(n)]
    return Ensemble(models), models


def assert_call_matches(ensemble, models, method, /, *args, **kwargs):
    methods = list(map(operator.attrgetter(method), models))
    call = functools.partial(ensemble.call, method, **kwargs)
    reference = functools.partial(loop, methods, **kwargs)
    assert_matches(ensemble, models, *args, call=call, reference=reference)


@pytest.mark.parametrize("method", ["forward", "get_value", "actor.get_action", "actor.body"])
@pytest.mark.parametrize("own", [False, True])
def test_a_method_is_batched_and_equals_the_loop(method, own):
    ensemble, models = build()
    assert_call_matches(ensemble, models, method, PerMember(randn(6, 3, 4)) if own else randn(6, 4))
    assert not unbatched(ensemble)


def test_a_method_may_take_nothing_or_a_keyword_named_method():
    ensemble, models = build()
    assert_call_matches(ensemble, models, "penalty")
    assert_call_matches(ensemble, models, "actor.get_action", randn(6, 4), method=2.0)


def test_a_chain_has_other_methods_too():
    models = [nn.Sequential(nn.Linear(4, 2), nn.Tanh()).double() for _ in range(3)]
    for method in ("forward", "0", "0.forward"):
        assert_call_matches(Ensemble(models), models, method, randn(6, 4))


def test_a_subset_reaches_only_its_members():
    ensemble, models = build()
    x = PerMember(randn(6, 2, 4))
    output = ensemble.subset([2, 0]).call("get_value", x)
    torch.testing.assert_close(output, loop([models[2].get_value, models[0].get_value], x))
    output.sum().backward()
    assert ensemble.critic.bias.grad.flatten().tolist() == [6, 0, 6]


def test_what_loops_is_remembered_for_each_method():
    ensemble, models = build()
    x = randn(6, 4)
    assert_call_matches(ensemble, models, "magnitude", x)
    assert_call_matches(ensemble, models, "spread", x)
    assert unbatched(ensemble) == {
        "": "in spread(), cumprod() is called once for each member",
        "branch": "in magnitude(), it reads a tensor into Python with bool()",
    }
    with pytest.warns(RuntimeWarning, match="runs in a loop"):
        ensemble.call("decide", x)
    assert_call_matches(ensemble, models, "decide", x)
    assert_matches(ensemble, models, x)
    assert {row.method for row in ensemble.plan(method="forward")} == {"batched"}
    assert {row.method for row in ensemble.plan(method="decide")} == {"loop"}
    assert ensemble.plan()[0].reason.startswith("in decide(), ")
    assert ensemble.plan(method="get_value")[0].reason.startswith("expected")


@pytest.mark.parametrize(
    ("method", "error", "text"),
    [
        ("value", AttributeError, "method of Agent, got 'value'"),
        ("actor.act", AttributeError, "got 'actor.act'.*Actor"),
        ("size", TypeError, "'size' is a int"),
        ("", ValueError, "method must be a name"),
        ("actor.", ValueError, "got 'actor.'"),
        (Agent.get_value, TypeError, "as a str, got function"),
    ],
)
def test_a_bad_method_is_named_and_leaves_no_mark(method, error, text):
    ensemble, _ = build()
    for target in (ensemble, ensemble.subset([0])):
        with pytest.raises(error, match=text):
            target.call(method, randn(6, 4))
    assert {row.method for row in ensemble.plan()} == {"batched"}


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.call = nn.Linear(4, 2)

    def forward(self, x):
        return self.call(x)


def test_a_submodule_or_setting_named_call_keeps_its_place():
    ensemble, models = build(Named)
    x = randn(6, 4)
    assert ensemble.call.weight is ensemble.get_parameter("call.weight")
    assert_matches(copy.deepcopy(ensemble), models, x)
    torch.testing.assert_close(Ensemble.call(ensemble, "call", x), loop(models, x))
    layer = nn.Linear(4, 2)
    layer.call = 1
    ensemble = Ensemble([layer])
    ensemble.call += 1
    assert ensemble.member(0).call == 2


class Probed(EncodingNetwork):
    def norm(self, x, scale):
        return self(x)[0].norm(dim=-1) * scale


@pytest.mark.parametrize("parallel", [Probed.make_parallel, NaiveParallelNetwork])
def test_a_parallel_network_applies_its_rank_rule_to_forward_only(parallel):
    network = parallel(Probed(TensorSpec((4,)), fc_layer_params=(5,)), 3)
    x = torch.randn(6, 3, 4)
    torch.testing.assert_close(network.call("forward", x)[0], network(x)[0])
    shared = NaiveParallelNetwork(Probed(TensorSpec((4,)), fc_layer_params=(5,)), 3)
    expected = 2 * shared(x)[0].norm(dim=-1)
    torch.testing.assert_close(shared.call("norm", PerMember(x), scale=2), expected)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.agents = Ensemble(Agent() for _ in range(2))

    def forward(self, x):
        return self.agents.call("get_value", x)


def test_members_may_call_an_ensemble_of_their_own():
    ensemble, models = build(Outer)
    assert_matches(ensemble, models, randn(6, 4))


class Caller(nn.Module):
    def __init__(self, ensemble):
        super().__init__()
        self.ensemble = ensemble

    def forward(self, x):
        some = self.ensemble.subset([1, 2]).call("critic", x)
        return self.ensemble.call("get_value", x), self.ensemble(x), some


@pytest.mark.parametrize("tool", ["compile", "export", "strict export"])
@pytest.mark.slow
def test_a_call_is_compiled_and_exported(tool):
    caller, x = Caller(build()[0].eval()), randn(6, 4).detach()
    if tool == "compile":
        program = torch.compile(caller, fullgraph=True, backend="aot_eager")
    else:
        program = torch.export.export(caller, (x,), strict=tool != "export").module()
    torch.testing.assert_close(program(x * 2), caller(x * 2))

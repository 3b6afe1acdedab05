"""The optimizers' native step, on every instruction set, against a torch optimizer a member."""

import math

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from native import each_isa  # noqa: F401
from parallel_nets import Ensemble, optim

N = 5
RULES = {
    "Adam": {
        "betas": [(0.9, 0.999), (0.5, 0.9)] * 2 + [(0.0, 0.0)],
        "eps": [1e-8, 1e-3] * 2 + [1e-2],
    },
    "AdamW": {},
    "SGD": {
        "momentum": [0, 0.9, 0.9, 0.5, 0],
        "dampening": [0, 0, 0.3, 0, 0.5],
        "nesterov": [False, True, False, False, False],
    },
}


@pytest.fixture
def only_native(monkeypatch, each_isa):  # noqa: F811
    monkeypatch.delattr(optim._base.MemberOptimizer, "_step")


def trained(name, threads, spoiled=None):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    models = [nn.Linear(131, 67) for _ in range(N)]
    ensemble, limits = Ensemble(models), [None, 1.0, 30.0, 1e4, 0.1]
    settings = {"lr": [0.01, 0.02, 0, 0.03, 0.01], "weight_decay": [0, 0.1, 0.1, 0, 0.5]}
    settings |= RULES[name]
    optimizer = getattr(optim, name)(ensemble, **settings, max_grad_norm=limits)
    lone = [
        getattr(torch.optim, name)(m.parameters(), **{k: v[i] for k, v in settings.items()})
        for i, m in enumerate(models)
    ]
    for step in range(4):
        for parameter in ensemble.parameters():
            parameter.grad = torch.randn_like(parameter)
        for i, model in enumerate(models):
            if i == spoiled and step == 1:
                ensemble.bias.grad[i, -1] = math.inf
                continue
            for mine, stacked in zip(model.parameters(), ensemble.parameters(), strict=True):
                mine.grad = stacked.grad[i].clone()
            nn.utils.clip_grad_norm_(model.parameters(), limits[i] or math.inf)
            lone[i].step()
        optimizer.step()
    for i, model in enumerate(models):
        expected = model.state_dict()
        torch.testing.assert_close(ensemble.member(i).state_dict(), expected, rtol=0, atol=5e-6)
    return ensemble.weight


@pytest.mark.usefixtures("only_native")
@pytest.mark.parametrize("name", RULES)
def test_bits_depend_neither_on_threads_nor_on_a_member_that_skips(name):
    expected = trained(name, 1)
    for threads, spoiled in [(2, None), (3, None), (1, 0), (2, 4), (4, 3)]:
        others = [i for i in range(N) if i != spoiled]
        assert torch.equal(trained(name, threads, spoiled)[others], expected[others])


def stepping():
    ensemble = Ensemble(nn.Linear(3, 2) for _ in range(2))
    ensemble(torch.randn(4, 3)).sum().backward()
    return ensemble


def test_a_gradient_that_is_not_contiguous_takes_the_plain_step():
    ensemble = stepping()
    grad = torch.randn(2, 3, 2).mT
    ensemble.weight.grad, expected = grad, ensemble.weight - grad
    optim.SGD(ensemble, lr=1).step()
    torch.testing.assert_close(ensemble.weight, expected)


@pytest.mark.parametrize("subclassed", [False, True])
def test_hooks_and_the_profiler_see_each_step_once(subclassed):
    class Own(optim.Adam):
        def step(self):
            return super().step()

    optimizer, seen = (Own if subclassed else optim.Adam)(stepping()), []
    with optimizer.register_step_pre_hook(lambda *_: seen.append("own")):
        optimizer.step()
    with register_optimizer_step_post_hook(lambda *_: seen.append("global")):
        optimizer.step()
    assert seen == ["own", "global"]
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
        optimizer.zero_grad()
    names = [event.name.partition("#")[0] for event in profile.function_events]
    assert names.count("Optimizer.step") == names.count("Optimizer.zero_grad") == 1

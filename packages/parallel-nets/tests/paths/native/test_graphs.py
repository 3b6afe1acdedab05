"""A program's autograd node allows what torch's own graph of the same layers would."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from native import is_native
from oracle import loop, nodes
from parallel_nets import Ensemble, optim


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.other = nn.Linear(6, 8), nn.Linear(6, 8)
        self.left, self.right = nn.Linear(8, 2), nn.Linear(8, 1)
        self.register_buffer("mean", torch.randn(6))

    def forward(self, x, action):
        h = self.trunk(torch.cat([x, action], 1) - self.mean).tanh()
        return self.left(h), self.right(h)

    def twins(self, x, action):
        both = torch.cat([x, action], 1)
        return self.left(self.trunk(both).tanh()), self.right(self.other(both).tanh())


@pytest.fixture
def models():
    return [Agent() for _ in range(3)]


@pytest.fixture
def given():
    return torch.randn(10, 4), torch.randn(10, 2, requires_grad=True)


def assert_same_gradients(ensemble, models):
    for name, parameter in ensemble.named_parameters():
        grads = [model.get_parameter(name).grad for model in models]
        torch.testing.assert_close(parameter.grad, None if grads[0] is None else torch.stack(grads))


def test_one_node_and_no_gradient_for_an_unused_head(models, given):
    ensemble = Ensemble(models)
    left, _ = ensemble(*given)
    assert {*nodes(left)} <= {
        "_ProgramBackward",
        "CloneBackward0",
        "torch::autograd::AccumulateGrad",
    }
    left.square().sum().backward()
    loop(models, *given)[0].square().sum().backward()
    assert ensemble.right.weight.grad is None
    assert_same_gradients(ensemble, models)


def test_twin_critics_have_separate_graphs(models, given):
    ensemble = Ensemble(models)
    for q in (*ensemble.call("twins", *given), *loop([m.twins for m in models], *given)):
        q.sum().backward()
    assert is_native(ensemble, "twins")
    assert_same_gradients(ensemble, models)


def test_heads_on_a_frozen_trunk_have_separate_graphs(models, given):
    for model in models:
        model.trunk.requires_grad_(False)
    ensemble, given = Ensemble(models), [x.detach() for x in given]
    for y in (*ensemble(*given), *loop(models, *given)):
        y.sum().backward()
    assert_same_gradients(ensemble, models)


def test_what_torch_does_not_save_may_change_between_the_passes(models, given):
    ensemble, (x, action) = Ensemble(models), given
    outputs = ensemble(x, action)[0], loop(models, x, action)[0]
    with torch.no_grad():
        x.zero_()
        for owner in (ensemble, *models):
            for tensor in (owner.mean, owner.right.weight, owner.left.bias):
                tensor += 1
    for y in outputs:
        y.mul_(2).square().sum().backward()
    assert_same_gradients(ensemble, models)


def test_a_step_between_the_passes_is_an_error(models, given):
    ensemble = Ensemble(models)
    loss = ensemble(*given)[0].sum()
    loss.backward(retain_graph=True)
    optim.Adam(ensemble).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_subset_outlives_a_step_of_other_members(models, given):
    ensemble = Ensemble(models)
    first, second = (ensemble.subset(picked)(*given)[0].sum() for picked in ([0], [2, 1, 2]))
    optimizer = optim.SGD(ensemble, lr=0.5, weight_decay=0.1)
    for loss in (first, second):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert is_native(ensemble)
    for i, model in enumerate(models):
        (model(*given)[0].sum() * max(i, 1)).backward()
        torch.optim.SGD(model.parameters(), lr=0.5, weight_decay=0.1).step()
        torch.testing.assert_close(ensemble.member(i).state_dict(), model.state_dict())
    with torch.no_grad():
        expected = loop([models[2], models[0], models[2]], *given)
        torch.testing.assert_close(ensemble.subset([2, 0, 2])(*given), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(models, given, reentrant):
    ensemble = Ensemble(models)
    for left, right in (
        checkpoint(ensemble, *given, use_reentrant=reentrant),
        loop(models, *given),
    ):
        (left * right).sum().backward()
    assert_same_gradients(ensemble, models)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # which forward mode uses
def test_jacobians(models, given):
    ensemble, (x, action) = Ensemble(models), given
    expected = torch.func.jacrev(lambda a: loop(models, x, a))(action)
    jacobian = torch.autograd.functional.jacobian(lambda a: ensemble(x, a), action, vectorize=True)
    torch.testing.assert_close(jacobian, expected)
    torch.testing.assert_close(torch.func.jacfwd(lambda a: ensemble(x, a))(action), expected)


def test_a_lazily_negated_input(models, given):
    x, action = torch.randn(10, 4, dtype=torch.cfloat).conj().imag, given[1]
    with torch.no_grad():
        torch.testing.assert_close(Ensemble(models)(x, action), loop(models, x, action))


def test_threads_share_an_ensemble(models):
    ensemble, results = Ensemble(models), {}
    inputs = [(torch.randn(50 + k, 4), torch.randn(50 + k, 2)) for k in range(4)]

    def work(k):
        results[k] = [ensemble(*inputs[k]) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for k, given in enumerate(inputs):
        torch.testing.assert_close(results[k], [loop(models, *given)] * 50)


def test_large_records_are_used_again_only_once_their_graph_is_gone():
    models = [nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 1)) for _ in range(2)]
    ensemble, places = Ensemble(models), []
    for _ in range(2):
        inputs = torch.randn(3, 2000, 4)
        outputs = [ensemble(x) for x in inputs]
        places.append({y.grad_fn.saved_tensors[0].data_ptr() for y in outputs})
        for x, y in zip(inputs, outputs, strict=True):
            y.square().mean().backward()
            loop(models, x).square().mean().backward()
    assert len(places[0]) == 3
    assert places[0] == places[1]
    assert_same_gradients(ensemble, models)


def test_a_wide_shared_input_is_not_kept_for_each_member():
    ensemble = Ensemble(nn.Sequential(nn.Linear(500, 4), nn.Tanh()) for _ in range(20))
    x = torch.randn(64, 500)
    y = ensemble(x)
    assert sum(saved.numel() for saved in y.grad_fn.saved_tensors) < 2 * x.numel()


def test_assigning_data_between_the_passes_leaves_the_gradients(models, given):
    ensemble = Ensemble(models)
    outputs = ensemble(*given)[0], loop(models, *given)[0]
    for owner in (ensemble, *models):
        doubled = 2 * nn.utils.parameters_to_vector(owner.parameters())
        nn.utils.vector_to_parameters(doubled, owner.parameters())
    for y in outputs:
        y.square().sum().backward()
    assert_same_gradients(ensemble, models)


@pytest.mark.parametrize("through", ["backward", "grad"])
def test_each_head_may_have_a_backward_of_its_own(models, given, through):
    def gradients(owner):
        found = []
        for y, head in zip(owner(*given), (owner.left, owner.right), strict=True):
            if through == "grad":
                found += torch.autograd.grad(y.square().sum(), head.weight)
            else:
                y.square().sum().backward(inputs=[head.weight])
                found.append(head.weight.grad)
            with torch.no_grad():
                owner.trunk.weight.add_(1)
        return found

    ensemble = Ensemble(models)
    expected = list(map(torch.stack, zip(*map(gradients, models), strict=True)))
    torch.testing.assert_close(gradients(ensemble), expected)
    assert is_native(ensemble)

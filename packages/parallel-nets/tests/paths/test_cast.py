"""A loop keeps its members' modules between calls. Nothing that happens meanwhile may be missed."""

import concurrent.futures
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from oracle import assert_matches, assert_same_state, loop, members, randn
from parallel_nets import Ensemble, optim

pytestmark = pytest.mark.parametrize("width", [4, 128])  # the wide gradient has nodes of its own
SEEN = []


class Branching(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.norm, self.b = nn.Linear(width, width), nn.BatchNorm1d(width), nn.Identity()
        self.gain, self.shifts = 1.0, {"by": [0.0]}
        self.register_buffer("scale", torch.rand(width))

    def project(self, x):
        return self.a(x)

    def forward(self, x, body=None):
        SEEN.append(weakref.ref(self))
        bool(self.a.bias.sum() > 0)
        x = BODIES[body](self, x) if body else x
        return self.b(self.norm(self.a(x))) * self.scale * self.gain + sum(self.shifts["by"])


def fail(m, x):
    m.norm(x)
    raise KeyError


BODIES = {
    "fail": fail,
    "count": lambda m, x: setattr(m, "gain", m.gain + 1) or x,
    "append": lambda m, x: m.shifts["by"].append(m.a.bias[0].item()) or x,
    "new data": lambda m, x: setattr(m.a.weight, "data", m.a.weight.data / 2) or x,
    "new buffer": lambda m, x: setattr(m, "scale", m.scale + 1) or x,
    "write buffer": lambda m, x: x + m.scale.data.mul_(2),
    "link": lambda m, x: setattr(m, "helper", m.project) or x,
    "use link": lambda m, x: m.helper(x),
    "tag": lambda m, x: setattr(m.a.weight, "seen", True) or x,
    "freeze": lambda m, x: m.a.requires_grad_(False)(x),
    "checkpoint": lambda m, x: checkpoint(m.a, x, use_reentrant=True),
}


def warm(width, n=3):
    models = [Branching(width).double() for _ in range(n)]
    ensemble = Ensemble(models)
    for _ in range(2):
        assert_matches(ensemble, models, randn(5, width))
    return ensemble, models, randn(5, width)


def assert_same_grads(ensemble, models):
    for name, ours in ensemble.named_parameters():
        theirs = torch.stack([model.get_parameter(name).grad for model in models])
        torch.testing.assert_close(ours.grad, theirs)


def test_training_keeps_the_modules_and_follows_torch(width):
    ensemble, models, x = warm(width)
    kept = [seen() for seen in SEEN[-6:-3]]
    ours, theirs = (
        optim.SGD(ensemble, 0.1),
        torch.optim.SGD(nn.ModuleList(models).parameters(), 0.1),
    )
    for _ in range(3):
        for forward, optimizer in ((lambda *a: loop(models, *a), theirs), (ensemble, ours)):
            optimizer.zero_grad()
            (forward(x).sin() + forward(2 * x).cos()).mean().backward()
            optimizer.step()
        assert [seen() for seen in SEEN[-3:]] == kept
        assert_same_state(ensemble, models)


EDITS = {
    "in place": lambda e: e.a.weight.data.mul_(2),
    "data": lambda e: setattr(e.a.weight, "data", e.a.weight.data * 2),
    "strides": lambda e: setattr(e.a.weight, "data", e.a.weight.data.mT),
    "parameter": lambda e: setattr(e.a, "bias", nn.Parameter(e.a.bias.data + 1)),
    "buffer data": lambda e: e.scale.data.add_(1),
    "buffer": lambda e: setattr(e, "scale", e.scale + 1),
    "setting": lambda e: setattr(e, "gain", 3.0),
    "inside a setting": lambda e: e.shifts["by"].append(2.0),
    "one mode": lambda e: e.norm.eval(),
    "frozen": lambda e: e.a.requires_grad_(False),
    "dtype": lambda e: e.float().double(),
    "shared memory": lambda e: e.share_memory().scale.add_(1),
    "hook": lambda e: e.b.register_forward_hook(lambda layer, args, y: y + 1),
    "selection": lambda e: e.select_([2, 2, 0, 1]),
    "member": lambda e: e.set_member(1, e.member(0)),
    "subset": lambda e: e.subset([1])(randn(5, e.a.in_features)),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.slow
def test_an_edit_between_calls_is_followed(width, edit, grad):
    ensemble, _, x = warm(width)
    with torch.set_grad_enabled(grad):
        ensemble(x)
        EDITS[edit](ensemble)
        assert_matches(ensemble, members(ensemble), x)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "body", ["count", "append", "new data", "new buffer", "write buffer", "freeze"]
)
def test_what_kept_modules_do_to_themselves_is_stored(width, body, grad):
    ensemble, models, x = warm(width)
    with torch.set_grad_enabled(grad):
        for each in (None, None, body, body, body, None):
            assert_matches(ensemble, models, x, each)
    for ours, theirs in zip(members(ensemble), models, strict=True):
        assert (ours.gain, ours.a.weight.requires_grad) == (
            theirs.gain,
            theirs.a.bias.requires_grad,
        )


def test_a_tag_that_a_kept_module_sets_is_stored(width):
    ensemble, _, x = warm(width)
    ensemble(x, "tag")
    assert ensemble.member(1).a.weight.seen


def test_a_method_that_a_kept_module_stores_is_its_own_in_later_calls(width):
    ensemble, models, x = warm(width)
    for body in ("link", "use link", "use link"):
        assert_matches(ensemble, models, x, body)


def test_inference_mode_and_training_take_turns(width):
    ensemble, models, x = warm(width)
    for inference in (True, True, False, True, False):
        with torch.inference_mode(inference):
            assert_matches(ensemble, models, x)


def test_a_state_that_is_loaded_by_swapping_tensors(width):
    gc.disable()  # an attempt that failed must let go of the tensors by itself
    try:
        ensemble, models, x = warm(width)
        torch.__future__.set_swap_module_params_on_conversion(True)
        ensemble.load_state_dict(Ensemble(models).state_dict())
    finally:
        gc.enable()
        torch.__future__.set_swap_module_params_on_conversion(False)
    for forward in (ensemble, lambda x: loop(models, x)):
        forward(x).sin().sum().backward()
    assert_same_grads(ensemble, models)


def test_a_call_that_fails_leaves_the_buffers_as_they_were(width):
    ensemble, models, x = warm(width)
    with pytest.raises(KeyError):
        ensemble(x, "fail")
    assert_same_state(ensemble, models)
    assert_matches(ensemble, models, x)


@pytest.mark.parametrize("called_again", [False, True])
def test_a_graph_from_before_an_update_is_refused(width, called_again):
    ensemble, _, x = warm(width)
    y = ensemble(x)
    with torch.no_grad():
        ensemble.a.weight.mul_(2)
    if called_again:
        ensemble(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_graph_keeps_the_buffers_that_it_saw(width):
    ensemble, models, x = warm(width)
    y = ensemble(x)
    ensemble.scale.add_(1)
    ensemble(x)
    y.sin().sum().backward()
    loop(models, x).sin().sum().backward()
    assert_same_grads(ensemble, models)


@pytest.mark.parametrize("body", [None, "checkpoint"])
def test_gradients_accumulate_and_one_that_is_held_is_never_overwritten(width, body):
    ensemble, models, x = warm(width)
    ensemble.zero_grad()
    for forward in (ensemble, lambda *args: loop(models, *args)):
        for scale in (1, 2):
            forward(scale * x, body).sin().sum().backward()
    assert_same_grads(ensemble, models)
    ensemble.zero_grad()
    ensemble(x).sin().sum().backward()
    held = ensemble.a.weight.grad[1]
    before = held.clone()
    for _ in range(2):
        ensemble.zero_grad()
        ensemble(x).cos().sum().backward()
    assert torch.equal(held, before)


def test_second_and_batched_derivatives(width):
    ensemble, models, x = warm(width)
    vectors = randn(2, 5, 3, width).detach()

    def derivatives(y, weights):
        batched = torch.autograd.grad(y, weights, vectors, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.sin().sum(), weights, create_graph=True)
        return batched, torch.autograd.grad(sum(g.square().sum() for g in first), weights)

    (batched,), (second,) = derivatives(ensemble(x), [ensemble.a.weight])
    expected = derivatives(loop(models, x), [model.a.weight for model in models])
    torch.testing.assert_close(batched, torch.stack(expected[0], 1))
    torch.testing.assert_close(second, torch.stack(expected[1]))


class Skipping(nn.Linear):
    def forward(self, x):
        return super().forward(x) if self.bias[0] > 0 else x * 1


def test_a_member_that_skips_a_parameter_is_not_stepped(width):
    ensemble = Ensemble(Skipping(width, width).double() for _ in range(3))
    ensemble.bias.data[:, 0] = torch.tensor([1, -1, 1])
    optimizer, before = optim.AdamW(ensemble, 0.01), ensemble.weight.detach().clone()
    for _ in range(3):
        optimizer.zero_grad()
        ensemble(randn(5, width)).square().sum().backward()
        optimizer.step()
    assert (ensemble.weight != before).flatten(1).any(1).tolist() == [True, False, True]


def test_threads_may_call_and_differentiate_at_once(width):
    ensemble, _, x = warm(width)
    ensemble.eval()

    def slope(scale):
        return torch.autograd.grad(ensemble(scale * x).sin().sum(), ensemble.a.weight)[0]

    expected = list(map(slope, range(40)))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(slope, range(40))), expected)


def test_they_are_freed_with_the_ensemble_and_no_copy_has_them(width):
    ensemble, models, x = warm(width)
    assert_matches(copy.deepcopy(ensemble), models, x)
    gc.collect()  # the first call, which failed to batch, has left a traceback
    gc.disable()
    try:
        ensemble(x)
        weight = weakref.ref(ensemble.a.weight)
        del ensemble
        assert (SEEN[-1](), weight()) == (None, None)
    finally:
        gc.enable()

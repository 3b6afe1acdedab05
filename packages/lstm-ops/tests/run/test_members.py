"""`vmap` over stacked weights, against one member after another."""

import pytest
import torch
from torch.func import functional_call, grad, stack_module_state, vmap

from lstm_ops import GRU, LSTM, RNN, freeze
from support import close, spread_weights, with_gradients

MAKERS = {
    "lstm": lambda: LSTM(3, 21, peephole=True, layer_norm=True, proj_size=5, zoneout=0.2).eval(),
    "gru": lambda: GRU(3, 21),
    "rnn": lambda: RNN(3, 21, bias=False),
}


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("members", [1, 2, 5])
@pytest.mark.parametrize("shared_input", [False, True])
@pytest.mark.parametrize("kind", MAKERS)
def test_each_pass_is_one_call(native, kernel_calls, kind, shared_input, members, threads):
    torch.set_num_threads(threads)
    models = [spread_weights(MAKERS[kind](), 0.3) for _ in range(members)]
    weights, _ = stack_module_state(models)
    x = torch.randn(4, 2, 3) if shared_input else torch.randn(4, members, 2, 3)
    lengths, axis = torch.randint(1, 5, (members, 2)), None if shared_input else 1

    def run(weights, x, lengths):
        return functional_call(models[0], weights, x, {"lengths": lengths})[0]

    y = vmap(run, (0, axis, 0))(weights, x.requires_grad_(), lengths)
    actual = with_gradients(y, [x, *weights.values()])
    assert kernel_calls == ["forward", "backward"]
    each = [
        run({k: w[m] for k, w in weights.items()}, x if shared_input else x[:, m], lengths[m])
        for m in range(members)
    ]
    close(actual, with_gradients(torch.stack(each), [x, *weights.values()]), 1e-4)


def test_members_on_the_last_axis_and_nested_maps():
    gru, x = GRU(3, 4), torch.randn(5, 2, 3)
    weights = {k: torch.randn(2, *w.shape, 3) for k, w in gru.named_parameters()}
    gradient = grad(lambda w: functional_call(gru, w, x)[0].square().sum())
    actual = vmap(vmap(gradient, -1))(weights)
    for i, j in [(0, 1), (1, 2)]:
        expected = gradient({k: w[i, ..., j] for k, w in weights.items()})
        close({k: g[i, j] for k, g in actual.items()}, expected, 1e-4)


@pytest.mark.parametrize("dtype", [None, torch.int8, torch.bfloat16])
def test_frozen_members(kernel_calls, dtype):
    models, x = [freeze(GRU(9, 10), dtype=dtype) for _ in range(3)], torch.randn(5, 2, 9)
    _, buffers = stack_module_state(models)
    ys = vmap(lambda own: functional_call(models[0], own, x)[0])(buffers)
    assert kernel_calls == ["forward"]
    close(ys, torch.stack([model(x)[0] for model in models]), 0)


@pytest.mark.parametrize("kind", MAKERS)
def test_second_and_batched_derivatives_of_mapped_members(kind):
    models = [spread_weights(MAKERS[kind](), 0.3) for _ in range(3)]
    weights, _ = stack_module_state(models)
    x = torch.randn(4, 2, 3, requires_grad=True)

    def run(own):
        return functional_call(models[0], own, x)[0]

    def derivatives(y):
        vectors = torch.stack([torch.ones_like(y), y.detach()])
        batched = torch.autograd.grad(y, x, vectors, retain_graph=True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return batched, torch.autograd.grad(slope.square().mean(), list(weights.values()))

    each = torch.stack([run({k: w[m] for k, w in weights.items()}) for m in range(3)])
    close(derivatives(vmap(run)(weights)), derivatives(each), 1e-3)

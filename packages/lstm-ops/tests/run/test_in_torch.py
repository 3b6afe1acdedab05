"""Autograd, `torch.func`, compilation, export, copying and DDP."""

import copy
import io
import pickle

import pytest
import torch
from torch.func import functional_call, grad, jacrev, jvp, stack_module_state, vmap
from torch.utils.checkpoint import checkpoint

from lstm_ops import (
    LSTM,
    LSTMBlockCell,
    LSTMBlockFusedCell,
    MultiRNNCell,
    dynamic_rnn,
    freeze,
    to_torch,
)
from lstm_ops._base.cell import KINDS
from lstm_ops._base.problem import DIFFERENTIABLE, Operands
from lstm_ops._run.operators import flat
from problems import random_problem
from support import close, spread_weights, with_gradients


def full_lstm():
    options = {"peephole": True, "layer_norm": True, "zoneout": 0.1, "proj_size": 3}
    return spread_weights(LSTM(3, 5, bidirectional=True, **options)).eval()


# opcheck reads .grad of its own copies, and hides this warning unless warnings are errors.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.interpret_every(2)
@pytest.mark.parametrize("chance", [1, 0])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.slow
def test_opcheck(engine, chance, kind):
    cell = KINDS[kind]
    p, options = random_problem(0, 3, 2, 4, 5, chance, kind)
    leaves = [t if t is None else t.detach().requires_grad_() for t in p[:DIFFERENTIABLE]]
    ops = torch.ops.lstm_ops
    report = torch.library.opcheck(
        ops.forward, flat(cell, Operands(*leaves, *p[len(leaves) :]), options, True)
    )
    y, h, c, _, records = ops.forward(*flat(cell, p, options, True))
    needs = [t is not None for t in leaves]
    second = torch.library.opcheck(
        ops.backward, flat(cell, p, options, records, y, h, c, None, needs)
    )
    assert {*report.values(), *second.values()} == {"SUCCESS"}


def test_nothing_is_kept_when_no_gradient_is_needed(monkeypatch):
    from lstm_ops import _kernel

    widths, forward = [], _kernel.forward
    monkeypatch.setattr(_kernel, "forward", lambda *a: (widths.append(a[5]), forward(*a)))
    lstm, x = LSTM(3, 16, cell_clip=9).eval(), torch.randn(5, 2, 3)
    lstm(x)[0].sum().backward()  # eval() alone does not switch gradients off
    with torch.no_grad():
        lstm(x)
    lstm.requires_grad_(False)(x)
    assert widths == [6 * 16, 0, 0]


@pytest.mark.interpret_every(0)
@pytest.mark.parametrize("k", range(8))
def test_any_one_gradient_alone(engine, k):
    lstm = full_lstm()
    x, h, c = torch.randn(4, 2, 3), torch.randn(2, 2, 3), torch.randn(2, 2, 5)
    names = ("weight_hh_l0", "bias_hh_l0", "weight_hr_l0", "peephole_l0", "cell_norm_l0")
    inputs = [t.requires_grad_() for t in (x, h, c, *map(lstm.get_parameter, names))]
    expected = with_gradients(lstm(x, (h, c)), inputs)[3 + k]
    for tensor in (x, h, c, *lstm.parameters()):
        tensor.requires_grad_(tensor is inputs[k])
    close(with_gradients(lstm(x, (h, c)), [inputs[k]])[3], expected, 0)


def test_the_twin_passes_gradcheck():
    lstm = spread_weights(LSTM(2, 3, peephole=True, cell_clip=0.3, dtype=torch.float64))
    x = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: lstm(x, lengths=[3, 2])[0], x)


@pytest.mark.interpret_every(0)
def test_double_backward(engine):
    def penalty_gradients(lstm, x):
        y, (_, c) = lstm(x.requires_grad_(), lengths=[4, 2])
        first = torch.autograd.grad(
            y.square().sum() + c.sum(), [x, lstm.weight_hh_l0], None, True, True
        )
        return torch.autograd.grad(sum(g.square().sum() for g in first), [x, *lstm.parameters()])

    lstm, x = full_lstm(), torch.randn(4, 2, 3)
    close(penalty_gradients(lstm, x), penalty_gradients(lstm.double(), x.detach().double()), 1e-3)


def test_backward_twice_and_under_checkpointing(engine):
    lstm, x = LSTM(3, 4, recurrent_dropout=0.5), torch.randn(4, 2, 3, requires_grad=True)
    torch.manual_seed(1)
    loss = lstm(x)[0].sum()
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    close(torch.autograd.grad(loss, x), expected, 0)
    torch.manual_seed(1)
    close(torch.autograd.grad(checkpoint(lstm, x, use_reentrant=False)[0].sum(), x), expected, 0)


def test_per_sample_gradients_run_on_the_kernel(kernel_calls):
    lstm, xs, lengths = full_lstm(), torch.randn(3, 4, 2, 3), torch.randint(1, 5, (3, 2))
    weights = dict(lstm.named_parameters())

    def loss(weights, x, lengths):
        return functional_call(lstm, weights, x, {"lengths": lengths})[0].square().sum()

    batched = vmap(grad(loss), (None, 0, 0))(weights, xs, lengths)
    assert kernel_calls == ["forward"] * 2 + ["backward"] * 2
    for k in range(3):
        expected = torch.autograd.grad(loss(weights, xs[k], lengths[k]), list(weights.values()))
        close([g[k] for g in batched.values()], expected)


@pytest.mark.interpret_every(0)
@pytest.mark.parametrize("with_grad", [False, True])
def test_vmap_over_models(engine, with_grad):
    models, x = [full_lstm() for _ in range(3)], torch.randn(4, 2, 3)
    weights, _ = stack_module_state(models)
    with torch.set_grad_enabled(with_grad):
        ys = vmap(lambda w: functional_call(models[0], w, x)[0])(weights)
    expected = torch.stack([model(x)[0] for model in models])
    close(ys, expected)
    if with_grad:
        (ys.sum() + expected.sum()).backward()
        close(weights["weight_hh_l0"].grad, torch.stack([m.weight_hh_l0.grad for m in models]))


# torch loads its forward-mode rules with a deprecated call of its own.
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_jacobians_in_every_mode():
    lstm, x, tangent = full_lstm(), torch.randn(3, 1, 3), torch.randn(3, 1, 3)

    def f(x):
        return lstm(x)[0]

    expected = torch.autograd.functional.jacobian(f, x)
    close(jacrev(f)(x), expected)
    close(torch.autograd.functional.jacobian(f, x, vectorize=True), expected)
    with torch.no_grad():
        close(jvp(f, (x,), (tangent,))[1], torch.tensordot(expected, tangent, 3), 1e-4)


@pytest.mark.interpret_every(0)
def test_one_graph_serves_every_length_and_batch(engine):
    torch.compiler.reset()
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    lstm = full_lstm()
    compiled = torch.compile(lstm, backend=compiler, fullgraph=True, dynamic=True)
    for steps, batch in ((6, 4), (200, 7)):
        x = torch.randn(steps, batch, 3, requires_grad=True)
        call = {"lengths": torch.randint(steps, (batch,)), "reset": torch.rand(steps, batch) < 0.2}
        inputs = [x, *lstm.parameters()]
        close(with_gradients(compiled(x, **call), inputs), with_gradients(lstm(x, **call), inputs))
    assert len(graphs) == 1
    assert sum("lstm_ops" in str(node.target) for node in graphs[0].graph.nodes) == 2


# Inductor imports deprecated parts of torch.
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is")
@pytest.mark.slow
def test_the_default_compiler():
    lstm, x = LSTM(3, 4), torch.randn(5, 2, 3, requires_grad=True)
    state = (torch.randn(1, 2, 4), torch.randn(1, 2, 4))
    compiled, inputs = torch.compile(lstm, fullgraph=True), [x, *lstm.parameters()]
    close(with_gradients(compiled(x, state), inputs), with_gradients(lstm(x, state), inputs))


@pytest.mark.interpret_every(0)
@pytest.mark.slow
def test_cells_frozen_layers_and_transforms_compile(engine):
    torch.compiler.reset()
    stack = MultiRNNCell([LSTMBlockCell(4, use_peephole=True, input_size=n) for n in (3, 4)])
    lstm, x = LSTM(3, 4), torch.randn(2, 5, 3)
    frozen = freeze(lstm)

    def run(x):
        return dynamic_rnn(stack, x, [5, 2]), frozen(x), grad(lambda x: lstm(x)[0].sum())(x)

    close(torch.compile(run, backend="aot_eager", fullgraph=True)(x), run(x))


@pytest.mark.slow
def test_a_compiled_second_derivative(engine):
    lstm, x = LSTM(3, 4), torch.randn(2, 5, 3)
    second = grad(lambda x: grad(lambda x: lstm(x)[0].sum())(x).square().sum())
    close(torch.compile(second, backend="aot_eager", fullgraph=True)(x), second(x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("with_grad", [False, True])
def test_export_with_dynamic_steps_and_batch(strict, with_grad):
    lstm, free = full_lstm(), torch.export.Dim.DYNAMIC
    with torch.set_grad_enabled(with_grad):
        program = torch.export.export(
            lstm,
            (torch.randn(6, 4, 3),),
            {"lengths": torch.tensor([6, 1, 0, 3])},
            dynamic_shapes={"input": {0: free, 1: free}, "lengths": {0: free}},
            strict=strict,
        )
    x, lengths = torch.randn(9, 2, 3, requires_grad=True), torch.tensor([4, 9])
    actual = program.module()(x, lengths=lengths)
    close(with_gradients(actual, [x]), with_gradients(lstm(x, lengths=lengths), [x]))
    with pytest.raises(ValueError, match=r"lengths must be within 0\.\.9, got 10"):
        program.module()(x, lengths=lengths + 1)


@pytest.mark.parametrize("make", [full_lstm, lambda: freeze(full_lstm())])
def test_copies(make):
    lstm, x, file = make(), torch.randn(4, 2, 3), io.BytesIO()
    torch.save(lstm.state_dict(), file)
    loaded = make()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for twin in (copy.deepcopy(lstm), pickle.loads(pickle.dumps(lstm)), loaded):
        close(twin(x), lstm(x), 0)


def jacobian_penalty(f, x):
    jacobian = torch.autograd.functional.jacobian(f, x, vectorize=True, create_graph=True)
    return jacobian.square().sum()


def penalty_under_hooks(f, x):
    with torch.autograd.graph.save_on_cpu():
        (first,) = torch.autograd.grad(f(x.requires_grad_()).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x, create_graph=True)[0].sum()


def forward_over_backward(f, x):
    y, pull_back = torch.func.vjp(f, x)
    return jvp(pull_back, (y,), (y,))[1][0].sum()


def grad_of_grad(f, x):
    return grad(lambda x: grad(lambda x: f(x).square().sum())(x).square().sum())(x).sum()


@pytest.mark.cudnn
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
@pytest.mark.parametrize(
    "loss", [jacobian_penalty, penalty_under_hooks, forward_over_backward, grad_of_grad]
)
def test_higher_derivatives_equal_torchs(engine, loss):
    ours, x = spread_weights(LSTM(3, 4)), torch.randn(3, 2, 3)

    def gradients(lstm, x):
        return torch.autograd.grad(loss(lambda x: lstm(x)[0], x), list(lstm.parameters()))

    with torch.device("cpu"):  # cuDNN has none of these
        expected = gradients(to_torch(ours).cpu().double(), x.cpu().double())
    close(gradients(ours, x.clone()), expected, 1e-4)


@pytest.mark.interpret_every(0)
@pytest.mark.slow
def test_vmap_and_per_sample_gradients_compile(engine):
    torch.compiler.reset()
    lstm, xs = LSTM(3, 4), torch.randn(2, 3, 3)

    def run(xs):
        return vmap(lambda x: lstm(x)[0])(xs), vmap(grad(lambda x: lstm(x)[0].sum()))(xs)

    close(torch.compile(run, backend="aot_eager", fullgraph=True)(xs), run(xs))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch 2.11's export.load
def test_an_exported_cell_is_saved_and_loaded_and_refuses_tangents(engine):
    cell, x, file = LSTMBlockFusedCell(4, input_size=3), torch.randn(5, 2, 3), io.BytesIO()
    torch.export.save(torch.export.export(cell, (x,)), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    close(loaded(x), cell(x), 1e-6 if engine == "cuda" else 0)  # there it is exported for cuDNN
    with pytest.raises(RuntimeError, match="no forward-mode derivative"), torch.no_grad():
        jvp(lambda x: loaded(x)[0], (x,), (x,))

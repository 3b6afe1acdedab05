"""`accelerate`: a model of torch's layers against its unchanged copy."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.jit._script import script  # later releases of torch have no public name for it
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import pack_padded_sequence

from lstm_ops import accelerate, freeze
from support import close, run_python, with_gradients

pytestmark = pytest.mark.filterwarnings(
    "ignore:LSTM with projections is not supported", r"ignore:`torch\.jit\.\w+` is"
)

X = torch.linspace(-2, 2, 9 * 8 * 16).view(9, 8, 16).sin()
LAYERS = {
    "lstm": lambda: nn.LSTM(16, 20),
    "projected": lambda: nn.LSTM(16, 20, 2, False, True, 0.3, True, proj_size=3),
    "gru": lambda: nn.GRU(16, 20, 2, batch_first=True),
    "rnn": lambda: nn.RNN(16, 20, nonlinearity="relu", bias=False, bidirectional=True),
}


class Scaled(nn.GRU):
    zoneout = 0.9  # its own business

    def forward(self, x, scale=2):
        return scale * super().forward(x)[0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.cell = nn.LSTM(16, 20), nn.GRU(20, 9), nn.LSTMCell(9, 4)

    def forward(self, x):
        return self.cell(self.gru(self.lstm(x)[0])[0][-1])[0]


def pair(make):
    stock = make()
    return accelerate(copy.deepcopy(stock)), stock


def seeded(model, *args):
    torch.manual_seed(1)
    return model(*args)


@pytest.mark.parametrize("form", ["batched", "unbatched", "packed"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_give_torchs_results_on_our_kernel(kernel_calls, name, form):
    results = []
    for layer in pair(LAYERS[name]):
        x = X.clone().requires_grad_()
        given = x[0] if form == "unbatched" else x
        if form == "packed":
            given = pack_padded_sequence(x[:, :6], [3, 9, 1, 3, 2, 6], enforce_sorted=False)
        with torch.no_grad():
            first = seeded(layer, given)
        second = with_gradients(seeded(layer, given, first[1]), [x, *layer.parameters()])
        results.append((first, second))
    close(*results, 1e-4)
    assert kernel_calls.count("forward") == 2 * kernel_calls.count("backward") > 0


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("make", [nn.LSTMCell, nn.GRUCell])
def test_cells(kernel_calls, make, bias):
    results = []
    for cell in pair(lambda: make(16, 20, bias)):
        with torch.no_grad():
            state = cell(X[:, 1], cell(X[:, 0]))
            alone = cell(X[0, 0])
        results.append((state, alone, with_gradients(cell(X[:, 2], state), cell.parameters())))
    close(*results)
    assert kernel_calls == ["forward"] * 2


@pytest.mark.parametrize("make", [nn.LSTMCell, nn.GRUCell])
def test_large_cells_train_on_our_kernel(kernel_calls, make):
    results, x = [], torch.randn(2, 100, 150, requires_grad=True)
    for cell in pair(lambda: make(150, 140)):
        results.append(with_gradients(cell(x[1], cell(x[0])), [x, *cell.parameters()]))
        with pytest.raises((RuntimeError, ValueError, TypeError, AttributeError)):
            cell(x[0], [torch.zeros(100, 140)] * (3 if make is nn.LSTMCell else 1))
    close(*results, 1e-4)
    assert kernel_calls == ["forward"] * 2 + ["backward"] * 2


def test_everything_that_a_program_holds_stays(kernel_calls):
    stock = Model()
    model, seen = copy.deepcopy(stock), []
    optimizers = [torch.optim.Adam(each.parameters(), 0.01) for each in (model, stock)]
    model.gru.register_forward_hook(lambda *_: seen.append(1))
    before = [*model.modules(), *model.parameters()]
    assert accelerate(model) is model
    classes = list(map(type, model.modules()))
    assert list(map(type, accelerate(model).modules())) == classes
    assert all(a is b for a, b in zip(before, [*model.modules(), *model.parameters()], strict=True))
    assert (repr(model), set(vars(model.gru))) == (repr(stock), set(vars(stock.gru)))
    assert isinstance(model.lstm, nn.LSTM)
    for each, optimizer in zip((model, stock), optimizers, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            each(X).square().sum().backward()
            optimizer.step()
    close(model(X), stock(X), 1e-4)
    assert (len(seen), kernel_calls.count("backward")) == (4, 6)
    accelerate(model, enabled=False)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))


@pytest.mark.slow
def test_a_state_loads_without_us(tmp_path):
    torch.save(accelerate(nn.GRU(3, 4)).state_dict(), tmp_path / "state.pt")
    program = f"""
        import sys, torch
        torch.nn.GRU(3, 4).load_state_dict(torch.load({str(tmp_path / "state.pt")!r}))
        print("lstm_ops" in sys.modules)
    """
    assert run_python(program) == ["False"]


@pytest.mark.parametrize("make", [Model, lambda: Scaled(16, 5)])
def test_copies_stay_accelerated(kernel_calls, make):
    (model, stock), file = pair(make), io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        kernel_calls.clear()
        close(twin(X), stock(X))
        assert kernel_calls
        assert type(accelerate(twin, enabled=False)) is type(stock)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("with_grad", [False, True])
def test_parametrised_and_pruned_weights(kernel_calls, first, with_grad):
    results = []
    for enabled in (True, False):
        torch.manual_seed(0)
        layer = accelerate(nn.LSTM(16, 5), enabled=enabled and first)
        parametrizations.weight_norm(layer, "weight_hh_l0")
        untouched = copy.deepcopy(layer)
        kind = type(untouched).__mro__
        prune.l1_unstructured(layer, "weight_ih_l0", 0.5)
        accelerate(layer, enabled=enabled)
        assert type(untouched).__mro__ == kind
        for parameter in layer.parameters():
            parameter.data.mul_(2)
        with torch.set_grad_enabled(with_grad):
            results.append(with_gradients(layer(X), layer.parameters()) if with_grad else layer(X))
        parametrize.remove_parametrizations(layer, "weight_hh_l0")
        assert (type(layer) is nn.LSTM) != enabled
    close(*results, 1e-4)
    assert kernel_calls == ["forward", "backward"][: 1 + with_grad]


@torch.no_grad()
def test_weights_are_read_in_every_call():
    changes = [
        lambda m: m.weight_hh_l0.data.mul_(2),
        lambda m: setattr(m.weight_ih_l0, "data", m.weight_ih_l0.data.t().contiguous().t()),
        lambda m: setattr(m, "weight_ih_l0", nn.Parameter(m.weight_hh_l0 * 3)),
        lambda m: m._parameters.update(bias_hh_l0=m.bias_ih_l0 + 1),
        lambda m: m.double().float(),
    ]
    layers = pair(lambda: nn.GRU(16, 16))
    for change in changes:
        for layer in layers:
            change(layer)
        close(*(layer(X) for layer in layers))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_layers_gain_lengths_and_reset(dtype):
    fast, stock = pair(lambda: nn.GRU(16, 5, dtype=dtype))
    x, reset = X[:6, :2].to(dtype), torch.arange(6)[:, None] == torch.tensor([9, 2])
    y, h = fast(x, lengths=[3, 6], reset=reset)
    close((y[:3, 0], h[:, 0]), stock(x[:3, 0]))
    close((y[2:, 1], h[:, 1]), stock(x[2:, 1]))
    assert not y[3:, 0].any()


@pytest.mark.parametrize(
    "arguments", [(X[..., :3],), (X.double(),), (X[None],), (X, torch.zeros(1, 7, 20)), (None,)]
)
@pytest.mark.parametrize("with_grad", [False, True])
def test_errors_stay_torchs(arguments, with_grad):
    errors = []
    for layer in pair(lambda: nn.GRU(16, 20)):
        with pytest.raises(Exception, match=r".") as caught, torch.set_grad_enabled(with_grad):
            layer(*arguments)
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.filterwarnings("ignore:The tensor attributes self._flat_weights")  # torch's own
def test_what_we_cannot_run_faster_stays_on_torch(kernel_calls):
    fast, stock = pair(LAYERS["gru"])
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fast(X), stock(X), rtol=0, atol=0)
    close(fast(X[:, :1]), stock(X[:, :1]), 0)  # a short, small call with gradients
    exported = torch.export.export(fast, (X,), strict=False)
    assert "lstm_ops" not in exported.graph_module.code
    close(exported.module()(X), stock(X), 0)
    close(fast.double()(X.double()), stock.double()(X.double()), 0)
    assert fast.to("meta")(X.double().to("meta"))[0].is_meta
    assert kernel_calls == []


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's, at any graph break
def test_a_compiled_model_runs_our_kernel(kernel_calls):
    torch.compiler.reset()
    fast, stock = pair(Model)
    compiled = torch.compile(fast, backend="aot_eager")
    for x in (X, X[:4, :5]):
        close(*(with_gradients(m(x), m.parameters()) for m in (compiled, stock)), 1e-4)
    assert kernel_calls.count("forward") == kernel_calls.count("backward") == 4


def test_scripting_uses_torchs_code_and_leaves_the_model_accelerated(kernel_calls):
    fast, stock = pair(Model)
    lstm = fast.lstm
    close(script(fast)(X), stock(X))
    assert kernel_calls == []
    for model in (pickle.loads(pickle.dumps(fast)), fast):
        close(model(X), stock(X))
    assert (kernel_calls, fast.lstm) == (["forward"] * 4, lstm)
    script(fast)
    accelerate(fast, enabled=False)(X)
    assert type(fast.lstm) is nn.LSTM


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.parametrize("make", [nn.LSTM, nn.GRU])
def test_changes_in_place_that_torch_allows(make, both):
    results = []
    for layer in pair(lambda: make(16, 16 // (1 + both), batch_first=True, bidirectional=both)):
        x = X.clone()
        x += layer(x)[0]
        if make is nn.GRU:
            with torch.no_grad():
                y = layer(X)[0]
            y += x
            x = y * 2
        results.append(with_gradients(x, layer.parameters()))
    close(*results, 1e-4)


def test_a_subclass_that_overrides_a_step_of_torchs_forward():
    class Halving(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return super().permute_hidden(hx, permutation) / 2

    close(*(layer(X) for layer in pair(lambda: Halving(16, 5))))


def test_torchs_per_sample_gradients():
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    layers = pair(lambda: nn.GRU(16, 5, batch_first=True))
    for layer in layers:
        call_for_per_sample_grads(layer)(X)[0].sum().backward()
    close(*(layer.weight_hh_l0.grad_sample for layer in layers))


def test_fx_takes_a_layer_whole():
    fast, stock = pair(Model)
    close(torch.fx.symbolic_trace(fast)(X), stock(X))


def test_an_accelerated_layer_can_be_frozen():
    fast, stock = pair(LAYERS["gru"])
    close(freeze(fast)(X), stock(X))


def test_bad_input():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        accelerate([nn.GRU(3, 4)])
    with pytest.raises(TypeError, match="enabled must be a bool"):
        accelerate(nn.GRU(3, 4), enabled="no")

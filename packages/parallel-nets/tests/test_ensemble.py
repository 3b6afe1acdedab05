"""`Ensemble` as a module, and the cases that users of other tools have reported."""

import copy
import dataclasses
import gc
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import zoo
from oracle import (
    assert_matches,
    assert_same_state,
    gradients,
    loop,
    members,
    nodes,
    randn,
    reasons,
    unbatched,
)
from parallel_nets import Ensemble, PerMember, register_rule
from parallel_nets._math import layers
from parallel_nets._paths.batched import function_rules
from test_zoo import build


def test_four_lstms_match_separate_ones():
    ensemble, models = build(lambda: nn.LSTM(8, 64), 4)
    assert_matches(ensemble, models, randn(32, 16, 8))
    state = PerMember((randn(1, 4, 16, 64), randn(1, 4, 16, 64)))
    assert_matches(ensemble, models, randn(32, 16, 8), state)
    assert not unbatched(ensemble)


def test_packed_sequences():
    def body(self, x):
        packed = pack_padded_sequence(x, torch.tensor([2, 4, 1]), True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0], True)[0]

    ensemble, models = build(lambda: zoo.Custom(body, rnn=nn.GRU(5, 3)), 3)
    assert_matches(ensemble, models, randn(3, 4, 5))
    assert_matches(ensemble, models, PerMember(randn(3, 3, 4, 5)))


@pytest.mark.parametrize(
    ("factory", "shape"),
    [
        (lambda: nn.Dropout(), (8, 64)),
        (lambda: zoo.Custom(lambda m, x: F.dropout(x, 0.5, m.training)), (8, 64)),
        (lambda: nn.Dropout2d(), (8, 16, 2, 2)),
        (lambda: nn.Dropout1d(), (64, 2)),
        (lambda: nn.AlphaDropout(), (8, 64)),
        (lambda: nn.FeatureAlphaDropout(), (8, 16, 2)),
        (lambda: zoo.Custom(lambda m, x: x + m.training * torch.randn(x.shape)), (8, 64)),
        (lambda: zoo.Custom(lambda m, x: x + m.training * random.random()), (8, 64)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5), (4, 3, 8)),
        (lambda: zoo.Custom(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(8, 8, 2, dropout=0.5)), (4, 3, 8)),
    ],
)
def test_noise_differs_between_members_and_calls(factory, shape):
    model = factory().double()
    ensemble, x = Ensemble([model] * 3), randn(*shape)
    first, second = ensemble(x), ensemble(x)
    assert not torch.equal(first[:, 0], first[:, 1])
    assert not torch.equal(first, second)
    assert_matches(ensemble.eval(), [copy.deepcopy(model.eval()) for _ in range(3)], x)


def test_dropout_keeps_its_rate_and_scale():
    output = Ensemble([nn.Dropout(0.25)] * 4)(torch.ones(100, 100))
    torch.testing.assert_close(output.unique(), torch.tensor([0, 4 / 3]))
    assert abs((output == 0).float().mean() - 0.25) < 0.02


def test_a_torch_optimizer_trains_it_and_no_parameter_is_dead():
    ensemble, models = build(zoo.TiedLanguageModel, 2)
    assert [p.shape[1:] for p in ensemble.parameters()] == [p.shape for p in models[0].parameters()]
    assert ensemble.head.weight is ensemble.embed.weight
    before = [p.detach().clone() for p in ensemble.parameters()]
    ensemble(torch.randint(6, (3, 4))).square().sum().backward()
    torch.optim.Adam(ensemble.parameters()).step()
    for old, new in zip(before, ensemble.parameters(), strict=True):
        assert (old != new).flatten(1).any(1).all()
    assert all(p.grad is None for model in models for p in model.parameters())


@pytest.mark.parametrize("name", ["mlp", "batch_norm", "linked", "lstm_unbatched"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_and_independent(name, clone):
    ensemble, models = build(zoo.BATCHED[name][0], 2)
    assert_matches(ensemble, models, randn(4, 5))
    copied = clone(ensemble)
    ensemble.init_members(lambda m: [p.zero_() for p in m.parameters()])
    assert_matches(copied, models, randn(4, 5))
    assert_matches(copied, list(map(clone, members(copied))), randn(4, 5))


def test_it_nests_converts_and_switches_modes():
    models = [zoo.mlp(nn.BatchNorm1d(8)) for _ in range(2)]
    outer = nn.Sequential(Ensemble(models), nn.Flatten())
    outer(torch.randn(4, 5))
    outer.double().eval()
    assert list(outer.state_dict()) == [f"0.{key}" for key in models[0].state_dict()]
    assert not outer[0].member(0)[1].training
    assert_matches(outer[0], members(outer[0]), randn(4, 5))
    assert outer.float().to("meta")(torch.empty(4, 5, device="meta")).shape == (4, 4)
    assert "2 x Sequential" in repr(outer)


def test_it_is_freed_without_the_collector():
    ensemble, _ = build(zoo.mlp, 2)
    ensemble(randn(4, 5))
    reference = weakref.ref(ensemble)
    gc.disable()
    try:
        del ensemble
        assert reference() is None
    finally:
        gc.enable()


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        ensemble, models = build(zoo.Critic, 3)
        wrapped = nn.parallel.DistributedDataParallel(ensemble)
        for _ in range(2):
            args = randn(4, 5), PerMember(randn(4, 3, 2))
            wrapped(*args)["q"].sum().backward()
            loop(models, *args)["q"].sum().backward()
        for name, parameter in ensemble.named_parameters():
            expected = torch.stack([model.get_parameter(name).grad for model in models])
            torch.testing.assert_close(parameter.grad, expected)
    finally:
        torch.distributed.destroy_process_group()


def test_an_init_function_sees_each_member_alone():
    def orthogonal(module):
        if isinstance(module, nn.Linear):
            nn.init.orthogonal_(module.weight)

    ensemble = Ensemble(zoo.mlp() for _ in range(3)).init_members(orthogonal)
    weight = ensemble.get_parameter("0.weight")
    torch.testing.assert_close(weight.mT @ weight, torch.eye(5).expand(3, 5, 5))
    assert not torch.equal(weight[0], weight[1])


@pytest.mark.parametrize("n", [1, 4])
def test_a_seeded_member_equals_the_lone_network(n):
    def seeded(seed):
        torch.manual_seed(seed)
        return zoo.mlp()

    ensemble = Ensemble(seeded(seed) for seed in range(n))
    assert_same_state(ensemble, [seeded(seed) for seed in range(n)], rtol=0, atol=0)


def test_split_and_restack_is_exact():
    ensemble, _ = build(zoo.ResNet, 3)
    x = randn(4, 3, 8, 8)
    ensemble(x)
    parts = members(ensemble.eval())
    assert type(parts[0]) is zoo.ResNet
    assert_matches(ensemble, parts, x)
    torch.testing.assert_close(Ensemble(parts).state_dict(), ensemble.state_dict(), rtol=0, atol=0)
    nn.init.zeros_(parts[0].fc.weight)
    assert ensemble.fc.weight[0].any()


def test_the_method_of_a_large_layer_gives_the_same_result(monkeypatch):
    monkeypatch.setitem(layers._SEPARATE_CONV_MIN_WORK, "cpu", 0)
    monkeypatch.setitem(function_rules._SEPARATE_RNN_MIN_WORK, "cpu", 0)
    assert_matches(*build(zoo.ResNet, 2), randn(2, 3, 8, 8))
    convolutions, _ = build(lambda: nn.Conv1d(2, 2, 2), 3)
    assert nodes(convolutions(PerMember(randn(4, 3, 2, 5)))).count("ConvolutionBackward0") == 3
    ensemble, models = build(lambda: nn.LSTM(5, 6), 2)
    assert_matches(ensemble, models, randn(4, 3, 5))
    assert unbatched(ensemble) == {"": "lstm() is called once for each member"}


@pytest.mark.parametrize("bad", [6, -1])
def test_an_id_out_of_range_never_reads_another_members_row(bad):
    ensemble, _ = build(lambda: nn.Embedding(6, 3), 3)
    with pytest.raises(IndexError):
        ensemble(PerMember(torch.tensor([[0, bad, 0]])))
    ensemble(PerMember(torch.tensor([[0, 5, 0]])))
    assert not unbatched(ensemble)


def test_a_failed_call_leaves_no_trace():
    ensemble, models = build(lambda: nn.Sequential(nn.BatchNorm1d(5), nn.Linear(6, 2)), 2)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ensemble(randn(4, 5))
    assert_same_state(ensemble, models)
    assert reasons(ensemble) == {"expected; the first call will tell"}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")  # torch's own fast path
def test_padded_inference_equals_torchs_fast_path():
    def body(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)

    ensemble, models = build(lambda: zoo.Custom(body, encoder=zoo.TiedLanguageModel().encoder), 2)
    args = randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
    assert_matches(ensemble, models, *args)
    with torch.no_grad():
        assert_matches(ensemble.eval(), [model.eval() for model in models], *args)
    assert "nested-tensor" in unbatched(ensemble)["encoder"]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.calls, self.history, self.hidden = nn.Linear(5, 5), 0, [], None

    def forward(self, x):
        self.calls += 1
        self.hidden = self.fc(x if self.hidden is None else x + self.hidden).detach()
        self.history.append(self.hidden)
        return self.fc(sum(self.history)) * self.calls


def test_python_state_is_kept_for_each_member():
    ensemble, models = build(lambda: nn.Sequential(Stateful(), nn.Linear(5, 2)), 3)
    for _ in range(2):
        assert_matches(ensemble, models, randn(4, 5))
    x = randn(4, 5)
    torch.testing.assert_close(ensemble.subset([1])(x)[:, 0], models[1](x))
    assert_matches(ensemble, models, x)
    assert [member[0].calls for member in members(ensemble)] == [3, 4, 3]
    assert "sets Stateful." in unbatched(ensemble)[""]


def test_hooks_see_each_member():
    ensemble, models = build(zoo.mlp, 3)
    x, seen = randn(4, 5), []
    ensemble(x)
    handle = ensemble.get_submodule("0").register_forward_hook(lambda m, i, y: seen.append(y + 0))
    assert_matches(ensemble, models, x)
    torch.testing.assert_close(seen, [model[0](x) for model in models])
    assert list(unbatched(ensemble)) == ["0"]
    handle.remove()
    assert not unbatched(ensemble)


def test_settings_can_be_read_and_set():
    ensemble, models = build(lambda: zoo.Custom(lambda m, x: x * m.gain, gain=2.0), 2)
    assert ensemble.gain == 2.0
    ensemble.gain = 3.0
    assert ensemble(torch.ones(1)).tolist() == [[3.0, 3.0]]
    assert (ensemble.member(0).gain, models[0].gain) == (3.0, 2.0)


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    note: str


def test_keywords_dataclasses_and_scalars():
    ensemble, models = build(zoo.Critic, 3)
    obs, action = randn(3, 5), PerMember(randn(3, 3, 2))
    output = ensemble(obs, action=action, gain=2.0)
    torch.testing.assert_close(output, loop(models, obs, action=action, gain=2.0))
    assert output["more"][0].mean.shape == (3,)
    result = Ensemble([zoo.Custom(lambda m, x: Result(-x, "ok"))] * 2)(torch.ones(4))
    assert (result.value.shape, result.note) == ((4, 2), "ok")


def test_members_must_return_the_same_structure():
    body = lambda m, x: [x] * (1 + int(m.count))  # noqa: E731
    models = [zoo.Custom(body, count=torch.tensor(k)) for k in range(2)]
    with pytest.raises(ValueError, match="every member must return the same structure, got a list"):
        Ensemble(models)(torch.ones(2))


def test_second_derivatives_checkpointing_and_torch_func():
    ensemble, models = build(zoo.Critic, 2)
    obs, action = randn(4, 5), randn(4, 2)

    def penalty(call):
        (slope,) = torch.autograd.grad(call(obs, action)["q"].sum(), obs, create_graph=True)
        return slope.square().sum()

    ours = gradients(penalty(ensemble), [ensemble.hidden.weight])[0]
    theirs = gradients(penalty(lambda *a: loop(models, *a)), [m.hidden.weight for m in models])
    torch.testing.assert_close(ours, torch.stack(theirs))
    assert_matches(
        ensemble, models, obs, action, call=lambda *a: checkpoint(ensemble, *a, use_reentrant=False)
    )
    torch.testing.assert_close(
        torch.func.grad(lambda x: ensemble(x, action)["q"].sum())(obs),
        torch.func.grad(lambda x: loop(models, x, action)["q"].sum())(obs),
    )
    assert not unbatched(ensemble)


def test_an_ensemble_of_ensembles():
    inner = [zoo.mlp(build(lambda: nn.BatchNorm1d(8), 2)[0]).double() for _ in range(3)]
    outer = Ensemble(inner)
    assert_matches(outer, inner, randn(4, 5))
    assert_matches(outer.eval(), [model.eval() for model in inner], randn(4, 5))
    assert_matches(outer.train(), members(outer), randn(4, 5))


def test_a_registered_rule_batches_a_layer():
    class Rectified(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.randn(8))

        def forward(self, x):
            return x * self.gain if self.gain.sum() > 0 else x

    ensemble, models = build(zoo.wrapped(Rectified), 3)
    assert_matches(ensemble, models, randn(3, 5))
    assert [row.method for row in ensemble.plan() if row.name == "1"] == ["loop"]

    @register_rule(Rectified)
    def rule(layer, x):
        return x * torch.where(layer.gain.sum(1, keepdim=True) > 0, layer.gain, 1)[:, None]

    assert_matches(ensemble, models, randn(3, 5))
    assert [row.method for row in ensemble.plan() if row.name == "1"] == ["rule"]
    register_rule(Rectified)(lambda layer, x: x[0])
    with pytest.raises(ValueError, match="leading axis of 3 members"):
        ensemble(randn(4, 5))
    with pytest.raises(TypeError, match="layer_type"):
        register_rule(rule)


def untied():
    model = zoo.TiedLanguageModel()
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    return model


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (zoo.mlp(nn.Tanh()), zoo.mlp(nn.GELU()), "class of 1: Tanh in member 0, GELU in member 1"),
        (zoo.mlp(nn.Dropout(0.1)), zoo.mlp(nn.Dropout(0.2)), r"1\.p: 0.1 in member 0, 0.2 in"),
        (zoo.mlp(), zoo.mlp(nn.Tanh()), "the modules of the model"),
        (nn.Linear(2, 3), nn.Linear(2, 4), "out_features: 3 in member 0, 4 in"),
        (nn.Linear(2, 3), nn.Linear(2, 3, bias=False), "the parameters of"),
        (nn.Linear(2, 3), nn.Linear(2, 3).double(), "weight: .*float32.*float64"),
        (nn.Linear(2, 3), nn.Linear(2, 3).requires_grad_(False), "weight.requires_grad"),
        (zoo.Custom(lambda m, x: x), zoo.Custom(lambda m, x: -x), "body"),
        (zoo.TiedLanguageModel(), untied(), "is tied to"),
    ],
)
def test_members_that_differ_are_refused(first, second, message):
    with pytest.raises(ValueError, match=message):
        Ensemble([first, second])


def test_other_bad_arguments():
    class Closure(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.shift = lambda x: x + self.bias

    with pytest.raises(ValueError, match="closes over its own module"):
        Ensemble([Closure(), Closure()])
    with pytest.raises(ValueError, match="at least one"):
        Ensemble([])
    with pytest.raises(TypeError, match="list of modules"):
        Ensemble(zoo.mlp())
    with pytest.raises(TypeError, match=r"member 0 must be an nn\.Module"):
        Ensemble([zoo.mlp])
    with pytest.raises(ValueError, match="no shape yet"):
        Ensemble([nn.LazyLinear(2)])
    ensemble, _ = build(zoo.mlp, 3)
    with pytest.raises(ValueError, match=r"\[B, 3, ...\] for 3 members, got \[4, 2, 5\]"):
        ensemble(PerMember(randn(4, 2, 5)))
    with pytest.raises(IndexError, match="from 0 to 2, got 3"):
        ensemble.member(3)
    with pytest.raises(TypeError, match="compiled module at '1'"):
        Ensemble([zoo.mlp(torch.compile(nn.Tanh(), backend="eager"))])
    with pytest.raises(TypeError, match="cannot be called alone"):
        ensemble.get_submodule("0")(randn(4, 5))
    with pytest.raises(TypeError, match="got slice"):
        Ensemble([zoo.Custom(lambda m, x: slice(x))] * 2)(randn(4))


class Tempered(nn.Module):
    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.b(self.a(x).tanh()) / self.temperature


def test_a_default_in_the_class_is_a_setting_too():
    ensemble, x = Ensemble(Tempered() for _ in range(3)), torch.randn(5, 8)
    before = ensemble(x)
    assert ensemble.temperature == 1
    ensemble.temperature = 0.1
    torch.testing.assert_close(ensemble(x), 10 * before)
    assert (ensemble.member(1).temperature, Tempered.temperature) == (0.1, 1)


def test_a_full_backward_hook_on_a_layer_runs_for_each_member():
    ensemble, x, shapes = Ensemble(Tempered() for _ in range(3)), torch.randn(5, 8), []
    ensemble(x)
    ensemble.b.register_full_backward_hook(lambda _, inner, outer: shapes.append(inner[0].shape))
    ensemble(x).sum().backward()
    assert shapes == [(5, 8)] * 3


def test_setting_a_layers_forward_warns():
    with pytest.warns(RuntimeWarning, match="will not call a forward"):
        Ensemble([Tempered()]).a.forward = torch.tanh

"""Attributes in which members may differ, and objects of which each member has its own."""

import copy
import functools
import io
import pickle
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

from oracle import assert_matches, loop, members, randn, unbatched
from parallel_nets import Ensemble, PerMember, register_rule

loops = functools.partial(pytest.warns, RuntimeWarning)


class Config:
    def __init__(self, path, gain=2.0, mode=None):
        self.path, self._gain, self.mode, self.sizes = path, gain, mode, [4, 2]

    @property
    def gain(self):
        return self._gain


class Head(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.fc = config, nn.Linear(*config.sizes)

    def forward(self, x):
        return self.fc(x) * self.config.gain * len(self.config.sizes)


class Loaded(nn.Module):
    def __init__(self, path, **settings):
        super().__init__()
        self.config, self.source = Config(path, **settings), path
        self.fc, self.head = nn.Linear(4, 4), Head(self.config)
        self.double()

    def forward(self, x):
        return self.head(self.fc(x))

    def by_source(self, x):
        return self(x) * (1 if self.source is None else 2)

    def by_mode(self, x):
        return self(x) * (1 if self.config.mode is None else 2)


def assert_call(ensemble, models, method, *args):
    actual = ensemble.call(method, *args)
    torch.testing.assert_close(actual, loop([getattr(m, method) for m in models], *args))


def test_a_refusal_names_the_field_and_all_that_ignore_needs():
    models = [Loaded("a"), Loaded("b")]
    with pytest.raises(ValueError, match=r"config\.path: 'a' in .*ignore=\('config', 'source'\)"):
        Ensemble(models)
    with pytest.raises(ValueError, match=r"differ in source: .*ignore=\('path', 'source'\)"):
        Ensemble(models, ignore=["path"])
    with pytest.raises(ValueError, match=r"config\._gain"):
        Ensemble([Loaded("a"), Loaded("b", gain=1.0)], ignore=["path", "source"])
    with pytest.raises(ValueError, match=r"weight: shape .* in member 1$"):
        Ensemble([nn.Linear(4, 2), nn.Linear(3, 2)], ignore=["in_features", "weight"])


@pytest.mark.parametrize(
    ("ignore", "error", "text"),
    [
        ("path", TypeError, "ignore must be a tuple of names.*got 'path'"),
        (None, TypeError, "got None"),
        ([3], TypeError, "each of ignore .* got 3"),
        (["config.path"], ValueError, "'config.path'; a name applies at any depth"),
        (["training"], ValueError, "cannot hold 'training'"),
    ],
)
def test_a_bad_ignore_is_named(ignore, error, text):
    with pytest.raises(error, match=text):
        Ensemble([nn.Linear(4, 2)], ignore=ignore)


@pytest.mark.parametrize("ignore", [("path", "source"), ("config", "source")])
@pytest.mark.parametrize("paths", ["abc", ["a", None, 3]])
def test_what_the_forward_does_not_read_leaves_it_batched(ignore, paths):
    models = list(map(Loaded, paths))
    ensemble = Ensemble(models, ignore=ignore)
    assert_matches(ensemble, models, randn(5, 4))
    assert not unbatched(ensemble)
    for member, path in zip(members(ensemble), paths, strict=True):
        assert member.source == member.config.path == path
        assert member.config is member.head.config
        assert (type(member), type(member.config)) == (Loaded, Config)


def test_only_the_layer_that_reads_a_differing_value_loops():
    models = [Loaded("a", gain=gain) for gain in (1.0, 2.0, 3.0)]
    ensemble = Ensemble(models, ignore=["_gain"])
    assert_matches(ensemble, models, randn(5, 4))
    assert set(unbatched(ensemble)) == {"head", "head.fc"}
    assert "config._gain, in which the members differ" in unbatched(ensemble)["head"]


def test_a_test_by_identity_sees_each_members_own_value():
    models = [Loaded("a", mode="x"), Loaded(None)]
    ensemble = Ensemble(models, ignore=["path", "source", "mode"])
    for field in ("source", "mode"):
        with loops(match=f"{field}, in which the members differ"):
            assert_call(ensemble, models, f"by_{field}", randn(5, 4))
    assert_call(ensemble, models, "forward", randn(5, 4))
    assert {row.method for row in ensemble.plan(method="forward")} == {"batched"}


def test_settings_of_torchs_layers_may_differ():
    models = [
        nn.Sequential(nn.Linear(4, 3), nn.LeakyReLU(slope), nn.BatchNorm1d(3, momentum=momentum))
        for slope, momentum in [(0.1, None), (0.5, 0.3)]
    ]
    ensemble = Ensemble([m.double() for m in models], ignore=["negative_slope", "momentum"])
    assert_matches(ensemble, models, randn(5, 4))
    assert set(unbatched(ensemble)) == {"1", "2"}


def test_a_rule_that_reads_a_differing_value_gives_way_to_the_loop():
    class Scale(nn.LeakyReLU):
        pass

    register_rule(Scale)(lambda layer, x: torch.where(x > 0, x, x * layer.negative_slope))
    models = [nn.Sequential(nn.Linear(4, 3), Scale(slope)).double() for slope in (0.1, 0.5)]
    assert_matches(Ensemble(models, ignore=["negative_slope"]), models, randn(5, 4))


class Gaussian:
    """Keeps the last distribution and sample, as stable-baselines3's do."""

    def __init__(self):
        self.noise, self.draws = None, 0

    def given(self, mean, log_std):
        self.normal = Normal(mean, log_std.exp())
        return self


class Policy(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.fc, self.log_std = nn.Linear(4, 2), nn.Parameter(torch.randn(2))
        self.double()
        self.space = types.SimpleNamespace(rng=np.random.default_rng(seed), low=torch.randn(2))
        self.dist, self.optimizer = Gaussian(), torch.optim.Adam(self.parameters(), 0.01 + seed)
        self.calls = 0

    def forward(self, x, action):
        return self.dist.given(self.fc(x) + self.space.low, self.log_std).normal.log_prob(action)

    def explore(self, x):
        self.dist.noise = self.fc(x).mean(0)
        self.dist.draws += 1
        self.last, self.calls = [self.dist.noise * 2], self.calls + 1

    def recall(self):
        return self.dist.noise + self.last[0] + self.calls

    def sample_space(self):
        return self.log_std * self.space.rng.random()


IGNORE = ("dist", "optimizer", "last", "calls")


def policies(trained=True):
    models = list(map(Policy, range(3)))
    for model in models if trained else ():
        model(randn(7, 4), randn(7, 2)).sum().backward()
        model.optimizer.step()
    return Ensemble(models, ignore=IGNORE), models


@pytest.mark.parametrize("trained", [False, True])
def test_a_forward_that_writes_to_an_ignored_object_stays_batched(trained):
    ensemble, models = policies(trained)
    for _ in range(2):
        assert_matches(ensemble, models, randn(5, 4), PerMember(randn(5, 3, 2)))
    assert not unbatched(ensemble)
    for member, model in zip(members(ensemble), models, strict=True):
        torch.testing.assert_close(member.dist.normal.loc, model.dist.normal.loc)
        assert member.dist.normal.batch_shape == (5, 2)
        assert member.optimizer.param_groups[0]["params"][0] is member.log_std
        assert member.optimizer.defaults == model.optimizer.defaults


def test_what_one_call_writes_the_next_reads_with_its_gradient():
    ensemble, models = policies()
    x = randn(5, 4)
    for _ in range(2):
        ensemble.call("explore", x)
        for model in models:
            model.explore(x)
    assert_matches(
        ensemble,
        models,
        call=lambda: ensemble.call("recall"),
        reference=lambda: loop([model.recall for model in models]),
    )
    assert not unbatched(ensemble)


def test_a_subset_writes_to_its_own_members_only():
    ensemble, models = policies(trained=False)
    x = randn(5, 4)
    ensemble.subset([2]).call("explore", x)
    ensemble.subset([0, 2])(x, randn(5, 2))
    assert [hasattr(m.dist, "normal") for m in members(ensemble)] == [True, False, True]
    assert [m.calls for m in members(ensemble)] == [0, 0, 1]
    assert_matches(ensemble, models, x, randn(5, 2))
    assert not unbatched(ensemble)


def test_a_generator_inside_an_object_is_each_members_own():
    ensemble, models = policies()
    with loops(match="it uses space.rng"):
        assert_call(ensemble, models, "sample_space")
    assert_call(ensemble, models, "sample_space")


def test_a_member_that_comes_twice_is_written_to_twice():
    ensemble, _ = policies()
    with loops(match="it edits dist"):
        ensemble.subset([1, 1]).call("explore", randn(5, 4))
    assert ensemble.member(1).dist.draws == 2


class Reader(nn.Module):
    def __init__(self, dist):
        super().__init__()
        self.dist = dist

    def forward(self, x):
        return x * x.sum().item() + self.dist.noise


class Sharing(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.dist = nn.Linear(4, 2).double(), Gaussian()
        self.dist.noise = torch.zeros(2)
        self.reader = Reader(self.dist)

    def forward(self, x):
        self.dist.noise = self.fc(x).detach()
        return self.reader(self.fc(x).detach())


def test_a_looped_layer_sees_what_was_written_before_it():
    models = [Sharing() for _ in range(3)]
    with loops(match="it edits dist before a layer that loops"):
        assert_matches(Ensemble(models, ignore=["dist"]), models, randn(5, 4))


def saved(ensemble):
    torch.save(ensemble, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved])
def test_a_copy_made_after_a_call_keeps_ignoring(clone):
    ensemble, models = policies()
    call = randn(5, 4), randn(5, 2)
    ensemble(*call)
    ensemble = clone(ensemble)
    models[1] = Policy(7)
    ensemble.set_member(1, models[1]).select_([1, 0, 0])
    models = [models[1], models[0], Policy(0)]
    models[2].load_state_dict(models[1].state_dict())
    models[2].space = models[1].space
    assert_matches(ensemble, models, *call)
    assert not unbatched(ensemble)
    assert [m.optimizer.defaults["lr"] for m in members(ensemble)] == [7.01, 0.01, 0.01]


def test_a_new_member_may_differ_where_the_first_ones_did_not():
    models = [Loaded("a"), Loaded("a")]
    ensemble = Ensemble(models, ignore=["path", "source"])
    models[1] = Loaded("b")
    ensemble.set_member(1, models[1])
    assert [(m.source, m.head.config.path) for m in members(ensemble)] == [("a", "a"), ("b", "b")]
    assert_matches(ensemble, models, randn(5, 4))
    assert not unbatched(ensemble)


def test_a_model_with_ignored_values_compiles():
    models = [Loaded("a"), Loaded("b")]
    ensemble = Ensemble(models, ignore=["path", "source"])
    compiled = torch.compile(ensemble, fullgraph=True, backend="aot_eager")
    assert_matches(ensemble, models, randn(5, 4), call=compiled)
    assert not unbatched(ensemble)


class Switch(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.fc, self.log = nn.Linear(4, 2).double(), {"outputs": []}
        self.act = getattr(self, name)

    def up(self, x):
        return self.fc(x) + 1

    def down(self, x):
        return self.fc(x) - 1

    def forward(self, x):
        return self.act(x)

    def record(self, x):
        self.log["outputs"].append(self.fc(x).detach())
        self.log["rows"] = len(x)
        return sum(self.log["outputs"])


def test_a_new_member_may_bring_another_method_or_lack_an_attribute():
    models = [Switch("up"), Switch("up")]
    for model in models:
        model.note = "old"
    ensemble = Ensemble(models, ignore=["act", "note"])
    models[1] = Switch("down")
    ensemble.set_member(1, models[1])
    assert [hasattr(member, "note") for member in members(ensemble)] == [True, False]
    with loops(match="it uses act"):
        assert_matches(ensemble, models, randn(5, 4))


def test_containers_in_an_ignored_attribute_grow_as_each_members_would():
    models = [Switch("up"), Switch("up")]
    ensemble = Ensemble(models, ignore=["log"])
    for _ in range(3):
        assert_call(ensemble, models, "record", randn(5, 4))
    assert not unbatched(ensemble)
    torch.testing.assert_close([m.log for m in members(ensemble)], [m.log for m in models])


def test_a_bad_input_leaves_no_mark():
    ensemble, models = policies()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ensemble(randn(5, 3), randn(5, 2))
    assert_matches(ensemble, models, randn(5, 4), randn(5, 2))
    assert not unbatched(ensemble)


class Choosing(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if self.act is torch.relu else 1)


def test_functions_that_differ_can_be_told_apart_by_identity():
    models = [Choosing(4, 2).double(), Choosing(4, 2).double()]
    models[0].act, models[1].act = torch.relu, torch.tanh
    with loops(match="it uses act, in which the members differ"):
        assert_matches(Ensemble(models, ignore=["act"]), models, randn(5, 4))


@pytest.mark.filterwarnings("ignore:.* runs in a loop over its members")
@pytest.mark.parametrize(
    ("values", "test"),
    [([(None, 1), (0.5, 1)], lambda v: v[0] is None), ([0.1, 0.2], callable), ([abs, 1], callable)],
)
def test_questions_that_use_no_method_of_an_ignored_value(values, test):
    class Asking(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (1 if test(self.value) else -1)

    models, x = [Asking(4, 2) for _ in values], torch.randn(5, 4)
    for model, value in zip(models, values, strict=True):
        model.value = value
    torch.testing.assert_close(Ensemble(models, ignore=("value",))(x), loop(models, x))

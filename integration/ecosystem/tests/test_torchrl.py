"""torchrl's actors, which take and return a TensorDict."""

import pytest
import torch
from comparing import assert_same_gradients, stacked, unbatched
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

from parallel_nets import Ensemble, PerMember


def actor(**bounds):
    body = nn.Sequential(MLP(4, 4, num_cells=[8]), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(body, in_keys=[("next", "observation")], out_keys=["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs=bounds,
        return_log_prob=True,
    )


def batch(*shape):
    return TensorDict({"next": {"observation": torch.randn(*shape, 4)}}, shape)


SAFE_TANH = {"module.1": "custom_function_call() is called once for each member"}
BOUNDS = [{}, {"low": torch.tensor([-2.0, 0.0]), "high": torch.tensor([2.0, 3.0])}]


@pytest.mark.parametrize("shape", [(5,), (2,), (5, 6)], ids=str)
@pytest.mark.parametrize("bounds", BOUNDS, ids=["unit", "scaled"])
def test_an_actor_takes_and_returns_a_tensordict(bounds, shape):
    actors = [actor(**bounds) for _ in range(3)]
    ensemble, given = Ensemble(actors), batch(*shape)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        actual = ensemble(given)
        expected = torch.stack([member(given.clone()) for member in actors], 1)
    assert type(actual) is TensorDict
    assert actual.batch_size == expected.batch_size == actual["next"].batch_size
    torch.testing.assert_close(actual.to_dict(), expected.to_dict())
    assert list(given.keys()) == ["next"]
    assert_same_gradients(ensemble, actors, actual["action"], expected["action"])
    assert unbatched(ensemble) == SAFE_TANH


def test_each_actor_may_get_its_own_rows_and_draws_its_own_noise():
    ensemble, given = Ensemble([actor()] * 3), batch(5, 3)
    with set_exploration_type(ExplorationType.RANDOM):
        own, shared = ensemble(PerMember(given)), ensemble(given[:, 0])
    assert own.batch_size == (5, 3)
    torch.testing.assert_close(own["loc"], ensemble.member(0)(given.clone())["loc"])
    assert len(shared["action"].unique()) == shared["action"].numel()
    assert unbatched(ensemble) == SAFE_TANH


@pytest.mark.parametrize("rows", [5, 2])
@pytest.mark.parametrize("bounds", BOUNDS, ids=["unit", "scaled"])
def test_a_tanh_normal_comes_back_stacked(bounds, rows):
    actors = [actor(**bounds) for _ in range(3)]
    ensemble, given = Ensemble(actors), batch(rows)
    policy, lone = ensemble.call("get_dist", given), [x.get_dist(given.clone()) for x in actors]
    action = policy.sample()
    assert (type(policy), policy.batch_shape) == (TanhNormal, (rows, 3))
    expected = stacked([x.log_prob(action[:, i]) for i, x in enumerate(lone)])
    torch.testing.assert_close(policy.log_prob(action), expected)
    torch.testing.assert_close(policy.loc, stacked([x.loc for x in lone]))
    expected = stacked([x.deterministic_sample for x in lone])
    torch.testing.assert_close(policy.deterministic_sample, expected)
    assert not unbatched(ensemble)


@pytest.mark.parametrize("hooked", ["", "module.0"], ids=["model", "layer"])
def test_a_loop_gives_each_actor_a_tensordict_of_its_own(hooked):
    actors, given = [actor(**BOUNDS[1]) for _ in range(3)], batch(5)
    for member in actors:
        member.get_submodule(hooked).register_forward_hook(lambda *_: None)
    ensemble = Ensemble(actors)
    with pytest.warns(RuntimeWarning, match="runs in a loop"):
        actual = ensemble(given)
    expected = torch.stack([member(given.clone()) for member in actors], 1)
    torch.testing.assert_close(actual["loc"], expected["loc"])
    assert actual.batch_size == (5, 3)
    with pytest.raises(TypeError, match=r"route takes tensors.*TensorDict"):
        ensemble.route([0] * 5, given)

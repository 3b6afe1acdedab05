"""Policies of stable-baselines3, as `learn()` leaves them."""

import copy
import pickle

import pytest
import torch
from comparing import assert_same_gradients, stacked, unbatched
from stable_baselines3 import PPO, SAC

from parallel_nets import Ensemble, PerMember

IGNORE = ("optimizer", "action_dist")


def ppo_policies(task, **options):
    agents = (
        PPO("MlpPolicy", task, n_steps=32, batch_size=32, seed=i, **options) for i in range(3)
    )
    return [agent.learn(32).policy for agent in agents]


def observations(policy):
    return torch.randn(6, *policy.observation_space.shape)


@pytest.mark.parametrize(
    ("task", "options"),
    [("CartPole-v1", {}), ("Pendulum-v1", {}), ("Pendulum-v1", {"use_sde": True})],
    ids=["discrete", "continuous", "state-dependent noise"],
)
def test_ppo_policies_act_and_evaluate_batched(task, options):
    policies = ppo_policies(task, **options)
    ensemble, x = Ensemble(policies, ignore=IGNORE), observations(policies[0])
    expected = stacked([policy(x, deterministic=True) for policy in policies])
    torch.testing.assert_close(ensemble(x, deterministic=True), expected)

    actions, values, log_prob = ensemble(x)
    actions = actions.detach()
    actual = ensemble.call("evaluate_actions", x, PerMember(actions))
    expected = stacked([p.evaluate_actions(x, actions[:, i]) for i, p in enumerate(policies)])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close((values, log_prob), expected[:2])
    assert_same_gradients(
        ensemble, policies, *(v[..., 0] + p + e for v, p, e in (actual, expected))
    )
    torch.testing.assert_close(ensemble.call("predict_values", x), values)
    assert not unbatched(ensemble)
    for i, policy in enumerate(policies):
        torch.testing.assert_close(
            ensemble.member(i).action_dist.entropy(), policy.action_dist.entropy()
        )


def test_noise_that_one_call_draws_serves_the_next():
    ensemble = Ensemble(ppo_policies("Pendulum-v1", use_sde=True), ignore=IGNORE)
    x = torch.randn(6, 3)
    before = ensemble(x)[0]
    ensemble.call("reset_noise", 6)
    after = ensemble(x)[0]
    assert not torch.equal(before, after)
    torch.testing.assert_close(after, stacked([ensemble.member(i)(x)[0] for i in range(3)]))
    assert not unbatched(ensemble)


def test_sac_policies_act_and_criticise_batched():
    options = {"learning_starts": 8, "batch_size": 8, "buffer_size": 100}
    agents = [SAC("MlpPolicy", "Pendulum-v1", seed=i, **options).learn(12) for i in range(3)]
    policies = [agent.policy for agent in agents]
    ensemble, x = Ensemble(policies, ignore=IGNORE), observations(policies[0])
    actual = ensemble(x, deterministic=True)
    expected = stacked([policy(x, deterministic=True) for policy in policies])
    torch.testing.assert_close(actual, expected)
    assert_same_gradients(ensemble, policies, actual, expected)

    actions, log_prob = ensemble.call("actor.action_log_prob", x)
    expected = [p.actor.action_dist.log_prob(actions[:, i]) for i, p in enumerate(policies)]
    torch.testing.assert_close(log_prob, stacked(expected), atol=1e-3, rtol=1e-3)
    expected = stacked([p.critic(x, actions[:, i]) for i, p in enumerate(policies)])
    torch.testing.assert_close(ensemble.call("critic", x, PerMember(actions)), expected)
    assert not unbatched(ensemble)


def test_a_refusal_says_what_to_ignore():
    with pytest.raises(ValueError, match=r"differ in .*ignore=\(.*'optimizer'"):
        Ensemble(
            PPO("MlpPolicy", "CartPole-v1", learning_rate=rate).policy for rate in (1e-3, 1e-4)
        )


def test_policies_are_copied_edited_and_taken_out_again():
    policies = ppo_policies("Pendulum-v1")
    ensemble, x = Ensemble(policies[:2], ignore=IGNORE), observations(policies[0])
    ensemble(x)
    ensemble = pickle.loads(pickle.dumps(copy.deepcopy(ensemble)))
    ensemble.select_([1, 0, 0]).set_member(2, policies[2])
    expected = stacked([policies[i](x, deterministic=True) for i in (1, 0, 2)])
    torch.testing.assert_close(ensemble(x, deterministic=True), expected)
    assert not unbatched(ensemble)

    member = ensemble.member(0)
    action, _ = member.predict(x.numpy(), deterministic=True)
    assert (action == policies[1].predict(x.numpy(), deterministic=True)[0]).all()
    for policy in (member, policies[1]):  # its optimizer goes on where the original stood
        policy.optimizer.zero_grad()
        policy.predict_values(x).sum().backward()
        policy.optimizer.step()
    torch.testing.assert_close(member.state_dict(), policies[1].state_dict())

"""Libraries' own recurrent models under `lstm_ops.accelerate`, against the same run without it."""

import copy

import pytest
import torch
from sb3_contrib import RecurrentPPO
from tensordict import TensorDict
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

import lstm_ops
from lstm_ops._modules import takeover


@pytest.fixture
def taken(monkeypatch):
    """For each call of an accelerated sequence layer, whether our kernel ran it."""

    def layer(*arguments):
        results = take(*arguments)
        calls.append(results is not None)
        return results

    calls, take = [], takeover.layer
    monkeypatch.setattr(takeover, "layer", layer)
    return calls


def recurrent_ppo(task, is_accelerated):
    # Adam would blow the last bits of a gradient near zero up to a whole step.
    options = {"lstm_hidden_size": 64, "optimizer_class": torch.optim.SGD}
    agent = RecurrentPPO(
        "MlpLstmPolicy", task, 0.01, n_steps=64, n_epochs=2, seed=0, policy_kwargs=options
    )
    if is_accelerated:
        lstm_ops.accelerate(agent.policy)
    return agent.learn(128)


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_recurrent_ppo_learns_the_same_policy_and_its_file_loads(task, taken, tmp_path):
    stock, ours = recurrent_ppo(task, False), recurrent_ppo(task, True)
    assert any(taken)
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict())
    ours.save(tmp_path / "agent")
    loaded = RecurrentPPO.load(tmp_path / "agent").policy
    assert type(loaded.lstm_actor) is torch.nn.LSTM
    torch.testing.assert_close(loaded.state_dict(), ours.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("is_recurrent", [True, False], ids=["sequences", "one step"])
@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
def test_torchrls_modules_give_the_same_outputs_states_and_gradients(kind, is_recurrent, taken):
    stock = kind(16, 64, num_layers=2, in_key="observation", out_key="features")
    ours = lstm_ops.accelerate(copy.deepcopy(stock))
    shape = (8, 30) if is_recurrent else (8,)
    batch = TensorDict(
        observation=torch.randn(*shape, 16), is_init=torch.rand(*shape, 1) < 0.1, batch_size=shape
    )
    with set_recurrent_mode(is_recurrent), torch.set_grad_enabled(is_recurrent):
        actual, expected = ours(batch.clone()), stock(batch.clone())
    assert any(taken)
    torch.testing.assert_close(actual.to_dict(), expected.to_dict())
    if is_recurrent:
        gradients = [
            torch.autograd.grad(result["features"].square().mean(), list(module.parameters()))
            for result, module in ((actual, ours), (expected, stock))
        ]
        torch.testing.assert_close(*gradients)

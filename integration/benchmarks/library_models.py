"""Other libraries' models with one changed line, against the same models on stock torch.

    python integration/benchmarks/library_models.py [NAME...]

It needs integration/ecosystem/requirements.txt. All weights and inputs are random.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial

import harness
import timm
import torch
import transformers
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch_geometric.nn import GCN
from torchrl import modules
from torchrl.envs import ExplorationType, set_exploration_type

import lstm_ops
import parallel_nets
from spec_core.comparing.report import Comparison


def sac_critics() -> Comparison:
    critic = SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"n_critics": 10}).critic
    return parallel_nets.compare(critic.q_networks, torch.randn(256, 4))


def ppo_policies() -> Comparison:
    policies = [PPO("MlpPolicy", "CartPole-v1", seed=seed).policy for seed in range(8)]
    batch = torch.randn(64, 4), parallel_nets.PerMember(torch.randint(2, (64, 8)))
    ignore = "optimizer", "action_dist"
    return parallel_nets.compare(policies, *batch, method="evaluate_actions", ignore=ignore)


def torchrl_actors() -> Comparison:
    def actor() -> torch.nn.Module:
        body = torch.nn.Sequential(modules.MLP(17, 12, num_cells=[64, 64]), NormalParamExtractor())
        module = TensorDictModule(body, in_keys=["observation"], out_keys=["loc", "scale"])
        keys = ["loc", "scale"]
        return modules.ProbabilisticActor(module, keys, distribution_class=modules.TanhNormal)

    batch = TensorDict(observation=torch.randn(64, 17), batch_size=[64])
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        return parallel_nets.compare([actor() for _ in range(8)], batch)


def graph_networks(nodes: int, features: int) -> Comparison:
    networks = [GCN(features, 32, num_layers=2, out_channels=7) for _ in range(8)]
    graph = torch.randn(nodes, features), torch.randint(nodes, (2, 4 * nodes))
    return parallel_nets.compare(networks, *graph, ignore=["inspector"])


def resnets() -> Comparison:
    models = [timm.create_model("resnet18").eval() for _ in range(4)]
    return parallel_nets.compare(models, torch.randn(8, 3, 64, 64))


def berts() -> Comparison:
    sizes = {"hidden_size": 128, "intermediate_size": 512}
    config = transformers.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    models = [transformers.BertForSequenceClassification(config) for _ in range(4)]
    return parallel_nets.compare(models, input_ids=torch.randint(config.vocab_size, (8, 32)))


def torchrl_recurrent(kind: type, *shape: int) -> Comparison:
    module = kind(32, 128, in_key="observation", out_key="features")
    starts = torch.rand(*shape, 1) < 0.02
    batch = TensorDict(observation=torch.randn(*shape, 32), is_init=starts, batch_size=shape)
    with modules.set_recurrent_mode(len(shape) > 1):
        return lstm_ops.compare(Fresh(module), batch)


class Fresh(torch.nn.Module):
    """A TensorDict module writes to its input, and so needs another in every call."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, batch: TensorDict) -> torch.Tensor:
        return self.module(batch.copy())["features"]


def recurrent_ppo() -> float:
    def rollout(*, enabled: bool) -> harness.Turn:
        agent = RecurrentPPO("MlpLstmPolicy", make_vec_env("CartPole-v1", 4), n_steps=64, seed=0)
        lstm_ops.accelerate(agent.policy, enabled=enabled)
        return harness.repeated(partial(agent.learn, 256, reset_num_timesteps=False))

    seconds = harness.race({on: rollout(enabled=on) for on in (True, False)}, rounds=3)
    return seconds[False] / seconds[True]


ENSEMBLES: dict[str, Callable[[], Comparison]] = {
    "stable-baselines3: SAC's 10 critics, B=256": sac_critics,
    "stable-baselines3: `evaluate_actions` of 8 PPO policies, B=64": ppo_policies,
    "torchrl: 8 `ProbabilisticActor`s of 17-64-64-12, B=64": torchrl_actors,
    "PyG: 8 `GCN`s of 32 units, 100 nodes with 16 features": partial(graph_networks, 100, 16),
    "PyG: the same, 2,708 nodes with 1,433": partial(graph_networks, 2708, 1433),
    "timm: 4 `resnet18`s, 8 images of 64x64": resnets,
    "transformers: 4 BERTs of 2 layers of 128, 8 texts of 32": berts,
}
RECURRENT: dict[str, Callable[[], Comparison]] = {
    f"torchrl: `{kind.__name__}(32, 128)`, {work}": partial(torchrl_recurrent, kind, *shape)
    for kind in (modules.LSTMModule, modules.GRUModule)
    for work, shape in {"B=16, T=64": (16, 64), "one step of 16": (16,)}.items()
}


def table(title: str, cases: dict[str, Callable[[], Comparison]]) -> None:
    harness.header(title, "Forward", "Training")
    for name, compare in cases.items():
        torch.manual_seed(0)
        result = compare()
        if not result.equal:
            raise SystemExit(f"{name}:\n{result}")
        ratios = [f"{ratio:.2f}x" for ratio in result.speedups.values()]
        peers = [f" ({row.peer})" * (row.peer != "torch") for row in result._rows]
        harness.row(name, *map(str.__add__, ratios, peers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = harness.parse(parser, ["parallel-nets", "lstm-ops"]).names
    print(f"torch {torch.__version__}, {os.cpu_count()} cores")
    if "parallel-nets" in names:
        table("`Ensemble`, over the faster of a loop and `vmap`", ENSEMBLES)
    if "lstm-ops" in names:
        table("`accelerate`, over torch", RECURRENT)
        name = "sb3-contrib: all of `RecurrentPPO.learn`, on 4 CartPoles"
        harness.row(name, "", f"{recurrent_ppo():.2f}x")


if __name__ == "__main__":
    main()

"""Trains 16 seeds of a PPO agent in one process, and plots their learning curves.

The task is to balance a pole on a cart for up to 500 steps. `Agent` is written for one seed, and
`Ensemble` runs its methods for all. Each seed has its own carts, noise, minibatches, optimizer
state and gradient clipping, so nothing passes between them. `--plot` needs matplotlib.
"""

import argparse
import math
import time

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from parallel_nets import Ensemble, PerMember, optim

CARTS, STEPS, EPOCHS, MINIBATCHES = 16, 64, 4, 4  # of each seed, in each round
DISCOUNT, TRACE_DECAY, CLIP, EPISODE_MAX_STEPS = 0.98, 0.9, 0.2, 500


class Carts:
    """Cart-poles, [CARTS, seeds] of them. Each starts again when it falls or its time is up."""

    def __init__(self, seeds: int) -> None:
        self.state = torch.rand(CARTS, seeds, 4) * 0.1 - 0.05
        self.age = torch.zeros(CARTS, seeds)
        self.last_episode = torch.zeros(CARTS, seeds)

    def step(self, action: Tensor) -> Tensor:
        """Pushes each cart left or right, and returns which poles have fallen or timed out."""
        _, speed, angle, spin = self.state.unbind(-1)
        push = (20 * action - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
        turn = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - angle.cos() ** 2 / 22)
        change = torch.stack([speed, push - turn * angle.cos() / 22, spin, turn], -1)
        state, age = self.state + 0.02 * change, self.age + 1
        fallen = (state[..., 0].abs() > 2.4) | (state[..., 2].abs() > math.radians(12))
        over = fallen | (age == EPISODE_MAX_STEPS)
        self.last_episode = torch.where(over, age, self.last_episode)
        self.state = torch.where(over[..., None], torch.rand_like(state) * 0.1 - 0.05, state)
        self.age = age * ~over
        return over

    def score(self) -> Tensor:
        """For each seed, the mean length of its carts' latest episodes, or longer running ones."""
        return torch.maximum(self.last_episode, self.age).mean(0)


def mlp(outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, outputs)
    )


class Agent(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.actor, self.critic = mlp(2), mlp(1)

    def forward(self, state: Tensor) -> Categorical:
        return Categorical(logits=self.actor(state))

    def get_value(self, state: Tensor) -> Tensor:
        return self.critic(state).squeeze(-1)

    def loss(
        self, state: Tensor, action: Tensor, log_prob: Tensor, advantage: Tensor, target: Tensor
    ) -> Tensor:
        policy = self(state)
        ratio = (policy.log_prob(action) - log_prob).exp()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        error = (self.get_value(state) - target).square()
        return (0.5 * error - gain - 0.01 * policy.entropy()).mean()


@torch.no_grad()
def collect(agents: Ensemble, carts: Carts) -> list[Tensor]:
    """The arguments of `Agent.loss`, each [STEPS * CARTS, seeds, ...]."""
    steps = []
    for _ in range(STEPS):
        state = carts.state
        policy = agents(PerMember(state))  # one Categorical, of batch shape [CARTS, seeds]
        action = policy.sample()
        steps.append((state, action, policy.log_prob(action), carts.step(action)))
    states, actions, log_probs, over = map(torch.stack, zip(*steps, strict=True))
    visited = torch.cat([*states, carts.state])
    values = agents.call("get_value", PerMember(visited)).unflatten(0, (STEPS + 1, CARTS))
    advantages = torch.zeros_like(values)
    for t in reversed(range(STEPS)):
        future = values[t + 1] + TRACE_DECAY * advantages[t + 1]
        advantages[t] = 0.1 + DISCOUNT * future * ~over[t] - values[t]  # a step earns 0.1
    columns = states, actions, log_probs, advantages[:-1], (advantages + values)[:-1]
    return [column.flatten(0, 1) for column in columns]


def train(seeds: int, rounds: int) -> Tensor:
    """The learning curves, [rounds, seeds]."""
    agents, carts = Ensemble(Agent(seed) for seed in range(seeds)), Carts(seeds)
    optimizer = optim.Adam(agents, lr=3e-3, max_grad_norm=0.5)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, rounds)
    curves = []
    for done in range(1, rounds + 1):
        columns = collect(agents, carts)
        for _ in range(EPOCHS):
            for rows in torch.rand(STEPS * CARTS, seeds).argsort(0).chunk(MINIBATCHES):
                minibatch = [PerMember(column[rows, torch.arange(seeds)]) for column in columns]
                optimizer.zero_grad()
                agents.call("loss", *minibatch).sum().backward()  # a loss for each seed
                optimizer.step()
        scheduler.step()
        curves.append(score := carts.score())
        if done % 10 == 0:
            spread = f"{score.min():.0f} to {score.max():.0f}"
            print(
                f"{done * STEPS * CARTS} steps a seed: episodes last {score.mean():.0f} ({spread})"
            )
    return torch.stack(curves)


def plot(path: str, curves: Tensor) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, steps = figure.subplots(), torch.arange(1, len(curves) + 1) * STEPS * CARTS
    axes.plot(steps, curves, linewidth=0.7, alpha=0.6)
    axes.plot(steps, curves.mean(1), "k", linewidth=2, label=f"mean of {curves.shape[1]} seeds")
    axes.set(xlabel="steps of each seed", ylabel="episode length")
    axes.legend()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> Tensor:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args(argv)
    if min(args.seeds, args.rounds) < 1:
        parser.error(f"--seeds and --rounds must be 1 or more, got {args.seeds} and {args.rounds}")
    start = time.perf_counter()
    curves = train(args.seeds, args.rounds)
    print(f"trained {args.seeds} seeds in {time.perf_counter() - start:.0f} s")
    if args.plot:
        plot(args.plot, curves)
    return curves


if __name__ == "__main__":
    main()

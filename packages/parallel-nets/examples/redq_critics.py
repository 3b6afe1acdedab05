"""Ten critics in the manner of REDQ, on a task where a point must be steered to the origin.

Every critic learns towards the minimum of two random target critics, and the actor follows their
mean. Transitions are drawn afresh from the known dynamics, in place of a replay buffer.
"""

import argparse
import copy

import torch
from torch import nn

from parallel_nets import Ensemble, optim

CRITICS, BATCH, DISCOUNT = 10, 128, 0.8


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.a, self.b, self.head = nn.Linear(4, 32), nn.Linear(32, 32), nn.Linear(32, 1)

    def forward(self, state: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        x = self.a(torch.cat([state, action], -1)).relu()
        return self.head(self.b(x).relu()).squeeze(-1)


def uniform() -> torch.Tensor:
    return torch.rand(BATCH, 2) * 2 - 1


def move(state: torch.Tensor, action: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    after = (state + 0.5 * action).clamp(-1, 1)
    return after, -after.norm(dim=1)


@torch.no_grad()
def distance_after_five_moves(actor: nn.Module) -> float:
    state = uniform()
    for _ in range(5):
        state, reward = move(state, actor(state))
    return -float(reward.mean())


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args(argv).steps
    torch.manual_seed(0)
    actor = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2), nn.Tanh())
    critics = Ensemble(Critic() for _ in range(CRITICS))
    targets = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer = torch.optim.Adam(actor.parameters(), lr=1e-2)
    critic_optimizer = optim.Adam(critics, lr=1e-2)
    before = distance_after_five_moves(actor)

    for step in range(steps):
        state, action = uniform(), uniform()
        after, reward = move(state, action)
        with torch.no_grad():
            pair = targets.subset(torch.randperm(CRITICS)[:2])  # only these two are computed
            goal = reward + DISCOUNT * pair(after, actor(after)).amin(1)
        critic_optimizer.zero_grad()
        (critics(state, action) - goal[:, None]).square().mean(0).sum().backward()
        critic_optimizer.step()
        targets.lerp_(critics, 0.05)
        if step % 4 == 3:
            actor_optimizer.zero_grad()
            (-critics(state, actor(state)).mean()).backward()
            actor_optimizer.step()

    trained = distance_after_five_moves(actor)
    print(f"distance from the origin after five moves: {before:.3f} before, {trained:.3f} after")
    return before, trained


if __name__ == "__main__":
    main()

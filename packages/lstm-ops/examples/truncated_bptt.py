"""Truncated backpropagation over rollouts with episode resets, as recurrent PPO does it.

Each episode shows a cue at its first step only, and the policy must repeat it at every step until
the episode ends. Episodes end at random, so they cross the borders between rollouts. The loss here
is supervised, to keep the example about the recurrence; PPO's would be computed in the same place.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lstm_ops

ENVS, ROLLOUT_STEPS, CUES, UNITS = 16, 32, 4, 32
State = tuple[Tensor, Tensor]


class Envs:
    def __init__(self) -> None:
        self.cue = torch.randint(CUES, (ENVS,))
        self.done = torch.ones(ENVS, dtype=torch.bool)  # whether the last step ended an episode

    def observe(self) -> Tensor:
        return F.one_hot(self.cue, CUES).float() * self.done[:, None]

    def step(self) -> None:
        self.done = torch.rand(ENVS) < 0.1
        self.cue = torch.where(self.done, torch.randint(CUES, (ENVS,)), self.cue)


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = lstm_ops.LSTM(CUES, UNITS)
        self.head = nn.Linear(UNITS, CUES)

    def forward(
        self, observations: Tensor, state: State | None, reset: Tensor
    ) -> tuple[Tensor, State]:
        hidden, new_state = self.lstm(observations, state, reset=reset)
        return self.head(hidden), new_state


@torch.no_grad()
def collect(envs: Envs, policy: Policy, state: State | None) -> tuple[list[Tensor], State | None]:
    """Acts one step per call. `reset[t]` is the `done` of the step before t."""
    steps = []
    for _ in range(ROLLOUT_STEPS):
        observation, reset = envs.observe(), envs.done
        logits, state = policy(observation[None], state, reset[None])
        steps.append((observation, reset, envs.cue, logits[0].argmax(1)))
        envs.step()
    return [torch.stack(column) for column in zip(*steps, strict=True)], state


def main(rollouts: int = 40) -> float:
    torch.manual_seed(0)
    envs, policy, state, accuracy = Envs(), Policy(), None, 0.0
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-2)
    for rollout in range(1, rollouts + 1):
        first_state = state  # it carries no gradient, which is the truncation
        (observations, resets, cues, actions), state = collect(envs, policy, state)
        for _ in range(2):  # each epoch replays the whole rollout in one call
            logits, _ = policy(observations, first_state, resets)
            optimizer.zero_grad()
            F.cross_entropy(logits.flatten(0, 1), cues.flatten()).backward()
            optimizer.step()
        accuracy = (actions == cues).float().mean().item()
        if rollout % 10 == 0:
            print(f"rollout {rollout}: {accuracy:.0%} of the actions repeat the cue")
    return accuracy


if __name__ == "__main__":
    main()

"""Trains one network at eight learning rates in one pass, and takes out the best."""

import argparse

import torch
from torch import nn

from parallel_nets import Ensemble, optim


def data(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.rand(size, 2) * 4 - 2
    return x, torch.sin(2 * x[:, :1]) * x[:, 1:]


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args(argv).steps
    torch.manual_seed(0)
    rates = torch.logspace(-4, 0, 8).tolist()
    model = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    sweep = Ensemble([model] * len(rates))  # every member starts from the same weights
    optimizer = optim.Adam(sweep, lr=rates, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def losses(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (sweep(x) - y[:, None]).square().mean((0, 2))

    for _ in range(steps):
        optimizer.zero_grad()
        losses(*data(64)).sum().backward()  # the sum gives each member its own gradient
        optimizer.step()
        scheduler.step()

    x, y = data(2000)
    with torch.no_grad():
        final = losses(x, y)
        best = sweep.member(int(final.argmin()))
        error = float((best(x) - y).square().mean())
    for rate, loss in zip(rates, final.tolist(), strict=True):
        print(f"lr {rate:.1e}: validation loss {loss:.5f}")
    print(f"the best, as a plain {type(best).__name__}: {error:.5f}")
    return error


if __name__ == "__main__":
    main()

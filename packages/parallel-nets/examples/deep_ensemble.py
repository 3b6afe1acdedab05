"""A deep ensemble for regression, scored over random 90/10 splits, with a plot of its uncertainty.

FILE is a table of numbers whose last column is the target, such as the UCI concrete data. Without
it, a noisy curve is made up. Each split has five networks that predict a mean and a variance, and
all networks of all splits train together as one `Ensemble`. `--plot` needs matplotlib.
"""

import argparse
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from parallel_nets import Ensemble, PerMember, optim

NETWORKS, HIDDEN, BATCH = 5, 50, 100


def load(path: str | None) -> torch.Tensor:
    if path is not None:
        return torch.from_numpy(np.loadtxt(path, dtype=np.float32, ndmin=2))
    x = torch.rand(500) * 6 - 3
    return torch.stack([x, torch.sin(2 * x) + 0.1 * (1 + x.abs()) * torch.randn(500)], 1)


def gaussian(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return output[..., 0], F.softplus(output[..., 1]) + 1e-6


def nll(mean: torch.Tensor, variance: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return 0.5 * (torch.log(2 * math.pi * variance) + (y - mean).square() / variance)


def fit(train: torch.Tensor, epochs: int) -> Ensemble:
    """`train` is [rows, members, columns]. Each member walks its rows in an order of its own."""
    rows, n, columns = train.shape
    ensemble = Ensemble(
        nn.Sequential(nn.Linear(columns - 1, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2))
        for _ in range(n)
    )
    optimizer = optim.Adam(ensemble, lr=0.03, max_grad_norm=5.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for order in torch.rand(rows, n).argsort(0).split(BATCH):
            batch = train[order, torch.arange(n)]
            optimizer.zero_grad()
            output = ensemble(PerMember(batch[..., :-1]))
            nll(*gaussian(output), batch[..., -1]).mean(0).sum().backward()
            optimizer.step()
        scheduler.step()
    return ensemble


def plot(path: str, y: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> None:
    from matplotlib.figure import Figure

    order, figure = mean.argsort(), Figure(figsize=(7, 4), layout="constrained")
    y, mean, std = y[order], mean[order], std[order]
    axes = figure.subplots()
    axes.fill_between(range(len(y)), mean - 2 * std, mean + 2 * std, alpha=0.3, label="2 std")
    axes.plot(mean, label="predicted mean")
    axes.plot(y, "k.", label="true value")
    axes.set(xlabel="test rows of the first split, by prediction", ylabel="target")
    axes.legend()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", metavar="FILE")
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    table = load(args.file)
    shuffled = table[torch.rand(len(table), args.splits).argsort(0)]  # [rows, splits, columns]
    train, test = shuffled.tensor_split([round(0.9 * len(table))])
    centre, scale = train.mean(0), train.std(0).clamp_min(1e-8)

    def for_members(rows: torch.Tensor) -> torch.Tensor:
        return ((rows - centre) / scale).repeat_interleave(NETWORKS, 1)

    ensemble = fit(for_members(train), args.epochs)
    with torch.no_grad():
        output = ensemble(PerMember(for_members(test)[..., :-1]))
    means, variances = gaussian(output.unflatten(1, (args.splits, NETWORKS)))
    # The Gaussian with the mixture's mean and variance, in the target's own units.
    mean = means.mean(2) * scale[:, -1] + centre[:, -1]
    variance = (variances.mean(2) + means.var(2, correction=0)) * scale[:, -1].square()
    y = test[..., -1]
    scores = {"RMSE": (mean - y).square().mean(0).sqrt(), "NLL": nll(mean, variance, y).mean(0)}
    for name, values in scores.items():
        print(f"{name} {values.mean():.2f} (std {values.std(correction=0):.2f} over the splits)")
    if args.plot:
        plot(args.plot, y[:, 0], mean[:, 0], variance[:, 0].sqrt())
    return float(scores["RMSE"].mean()), float(scores["NLL"].mean())


if __name__ == "__main__":
    main()

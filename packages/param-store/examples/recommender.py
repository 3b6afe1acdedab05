"""Matrix factorisation on raw 64-bit ids, with no vocabulary and no table size.

python recommender.py [--shards 2] [--steps 300]
"""

import argparse
import contextlib

import torch
from torch import nn

import param_store as ps


class Clicks:
    """Synthetic users and items, each with a random 64-bit id and a hidden taste."""

    def __init__(self, users=2000, items=500):
        self.ids = {
            name: torch.randint(-(2**63), 2**63 - 1, (count,))
            for name, count in (("user", users), ("item", items))
        }
        self.tastes = {name: torch.randn(len(ids), 4) for name, ids in self.ids.items()}

    def batch(self, size):
        picks = {name: torch.randint(len(ids), (size,)) for name, ids in self.ids.items()}
        liking = (self.tastes["user"][picks["user"]] * self.tastes["item"][picks["item"]]).sum(1)
        return {name: self.ids[name][pick] for name, pick in picks.items()}, (liking > 0).float()


class Recommender(nn.Module):
    def __init__(self, store):
        super().__init__()
        rule = ps.optim.Adagrad(lr=0.2)
        self.rows = ps.EmbeddingCollection(
            {name: ps.Embedding(store.table(name, 8, rule)) for name in ("user", "item")}
        )
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, ids):
        rows = self.rows(ids)
        return (rows["user"] * rows["item"]).sum(1) + self.bias


def train(store, steps):
    """Returns the accuracy on fresh clicks."""
    torch.manual_seed(0)
    clicks, model = Clicks(), Recommender(store)
    optimizers = ps.StoreOptimizer(model), torch.optim.Adam(model.parameters())
    for _ in range(steps):
        ids, clicked = clicks.batch(1024)
        nn.functional.binary_cross_entropy_with_logits(model(ids), clicked).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return accuracy(model, clicks)


def accuracy(model, clicks):
    ids, clicked = clicks.batch(10_000)
    with torch.no_grad():
        return ((model.eval()(ids) > 0) == clicked).float().mean().item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--shards", type=int, default=0, help="0 keeps the store in process")
    parser.add_argument("--steps", type=int, default=300)
    flags = parser.parse_args()
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(ps.LocalCluster(flags.shards)) if flags.shards else None
        store = stack.enter_context(ps.connect(cluster.addresses if cluster else None))
        print(f"accuracy {train(store, flags.steps):.3f}")
        print({name: f"{counts['rows']} rows" for name, counts in store.stats().items()})


if __name__ == "__main__":
    main()

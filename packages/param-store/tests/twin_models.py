"""A small model on store layers, and the same model on torch's."""

import copy

import torch
from torch import nn

import param_store as ps
from param_store import optim

ROWS = 12


class Net(nn.Module):
    """Two tables, one of which has two layers."""

    def __init__(self, store, rows=None, persistent=False):
        super().__init__()
        users, items = (
            store.table(name, 4, rows or optim.SGD(0.5), "normal", init_scale=1.0)
            for name in ("users", "items")
        )
        self.users = ps.Embedding(users, persistent=persistent)
        self.items = ps.Embedding(items, persistent=persistent)
        self.history = ps.EmbeddingBag(items, "max", persistent=persistent)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.head = nn.Linear(4, 1)

    def forward(self, users=None, items=None):
        features = self.head.weight.new_ones(1, 4)
        if users is not None:
            features = features * self.users(users)
        if items is not None:
            features = features * self.items(items) + self.history(items[None])
        return self.head(features)

    def rows(self):
        return [self.users.weight, self.items.weight]

    def as_stock(self):
        stock = copy.deepcopy(self)
        users, items = (rows_of(layer) for layer in (self.users, self.items))
        stock.users = nn.Embedding.from_pretrained(users, freeze=False)
        stock.items = nn.Embedding.from_pretrained(items, freeze=False)
        stock.history = nn.EmbeddingBag(ROWS, 4, mode="max")
        stock.history.weight = stock.items.weight
        return stock


def rows_of(layer):
    if isinstance(layer, nn.Embedding):
        return layer.weight.detach()
    return layer.table.pull(torch.arange(ROWS), create=False)


def twins(store, dense=lambda params: torch.optim.SGD(params, 0.5), rows=None, **options):
    """Our model and optimizer, and torch's."""
    model = Net(store, rows, options.pop("persistent", False))
    stock = model.as_stock()
    optimizer = ps.StoreOptimizer(model, dense=dense(model.parameters()), **options)
    return (model, optimizer), (stock, dense(stock.parameters()))


def batch(seed):
    return torch.randint(ROWS, (2, 6), generator=torch.Generator().manual_seed(seed))


def loss_of(model, seed):
    ids = batch(seed).to(next(model.parameters()).device)
    return (model(*ids).float() - 1).square().mean()


def values(model):
    head = [param.detach() for param in model.head.parameters()]
    return [rows_of(model.users), rows_of(model.items), *head]


def assert_same(ours, stock, **tolerances):
    torch.testing.assert_close(values(ours[0]), values(stock[0]), **tolerances)

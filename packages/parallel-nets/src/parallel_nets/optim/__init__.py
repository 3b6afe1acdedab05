"""Optimizers that train each member of an ensemble as a lone torch optimizer would."""

from parallel_nets.optim._adam import Adam, AdamW
from parallel_nets.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW"]

"""Tallies the layers of a batched call, to tell whether the members would be faster one by one.

Batching saves the fixed cost of each operation n - 1 times. But its activations are n times as
large, so they leave the cache and the allocator's pool, and convolutions and attention copy them
into other layouts. So it pays while the average layer is small. Only shapes count, never a clock.
"""

import dataclasses
from contextvars import ContextVar

from torch import Tensor

# The saving on each further member repays so many of a member's activations in the average layer,
_SIZE_FOR_EACH_MEMBER = 6000
# up to this many, from which those of a few members together fill the last-level cache.
_SIZE_FOR_ANY_NUMBER = 48000
# A model with fewer in all its layers takes less time than a call of the loop costs.
_TOTAL_MIN_SIZE, _TOTAL_MIN_SIZE_WITH_KERNELS = 2**16, 2**12
# Batched code pays more for each operation than two members do together. So for them the loop wins
# at any size of input, once this many weights keep it busy for longer than its call costs.
_PAIR_MIN_WEIGHTS = 2**18
# Batched products of few rows keep all threads busy, and a lone member's do not. That gains about
# as much on this many weights as is lost on one activation.
_WEIGHTS_FOR_EACH_ACTIVATION = 8
# Leaving batched code for a kernel that runs for each member costs as much as this many layers.
_LAYERS_FOR_EACH_LOOPED_KERNEL = 16


@dataclasses.dataclass
class Workload:
    layers: int = 0  # that ran batched
    looped_kernels: int = 0
    activations: int = 0  # of one member, like the next two
    weights: int = 0
    linear_weights: int = 0
    may_lose: bool = False  # linear layers and norms alone gain at any size
    is_on_cpu: bool = True  # a GPU's launches cost more, and its copies less

    def favours_loop(self, n: int, handicap: int) -> bool:
        """`handicap` is how many times its usual fixed costs the loop would have."""
        if not (self.may_lose and self.is_on_cpu):
            return False
        if n * handicap <= 2 and self.weights >= _PAIR_MIN_WEIGHTS:
            return True
        least = _TOTAL_MIN_SIZE_WITH_KERNELS if self.looped_kernels else _TOTAL_MIN_SIZE
        if self.activations < least:
            return False
        saved = max(n - 1, 1)
        if handicap * saved * self.layers <= _LAYERS_FOR_EACH_LOOPED_KERNEL * self.looped_kernels:
            return True
        limit = handicap * min(saved * _SIZE_FOR_EACH_MEMBER, _SIZE_FOR_ANY_NUMBER)
        size = self.activations - self.linear_weights // _WEIGHTS_FOR_EACH_ACTIVATION
        return size >= limit * self.layers


TALLY: ContextVar[Workload | None] = ContextVar("workload", default=None)


def note_layer(output: Tensor, *, weight: Tensor | None = None, may_lose: bool = False) -> Tensor:
    """Counts a layer by its `output`, which it returns. `weight` is what it multiplies by."""
    tally = TALLY.get()
    if tally is not None:
        tally.layers += 1
        tally.activations += output.numel() // len(output)
        weights = 0 if weight is None else weight.numel() // len(weight)
        tally.weights += weights
        tally.linear_weights += 0 if may_lose else weights
        tally.may_lose |= may_lose
        tally.is_on_cpu &= output.is_cpu
    return output


def note_recurrent(x: Tensor, gates: int, *, looped: bool) -> None:
    """Counts a stack on x [n|1, T, B, in], which has so many `gates` over all its layers."""
    tally = TALLY.get()
    if tally is not None:
        tally.looped_kernels += looped
        tally.layers += 0 if looped else x.shape[1]  # each step's operations are saved
        tally.activations += x.shape[1] * x.shape[2] * gates if looped else 0
        tally.may_lose = True
        tally.is_on_cpu &= x.is_cpu

"""A race in turns, so that a busy machine slows all contenders alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from spec_core.comparing.differences import Difference
from spec_core.comparing.report import Row

Turn = Callable[[], Iterable[float]]  # does some work, and gives the seconds of each sample

_TURN_S, _RACE_S, _ROUNDS = 0.1, 2.0, 3


def race(work: str, found: Difference, ours: Turn, peers: Mapping[str, Turn]) -> Row:
    """Our median, and that of the fastest peer. The first turn of each is not counted."""
    turns = {"": ours, **peers}
    for turn in turns.values():
        list(turn())
    taken: dict[str, list[float]] = {name: [] for name in turns}
    rounds, end = 0, now() + _RACE_S
    while rounds < _ROUNDS or now() < end:
        rounds += 1
        for name, turn in turns.items():
            taken[name] += turn()
    seconds = {name: statistics.median(own) for name, own in taken.items()}
    peer = min(peers, key=seconds.__getitem__)
    return Row(work, found, seconds[""], peer, seconds[peer])


def repeated(call: Callable[[], object]) -> Turn:
    def turn() -> Iterator[float]:
        start = last = now()
        while last - start < _TURN_S:
            call()
            yield (end := now()) - last
            last = end

    return turn


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()

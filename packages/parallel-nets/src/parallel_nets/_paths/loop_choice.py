"""Sends a model that could be batched to the loop, for the inputs on which that is faster.

The first call with inputs of a new size runs batched, while its `Workload` is tallied. If that
favours the loop, the engine undoes the call and loops. So a size always takes one way, with the
same rounding and the same random numbers. Grad mode has no say, since a checkpoint runs a call once
without it and once with it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._base.arguments import Stack, leaves
from parallel_nets._paths.batched.workload import TALLY, Workload
from parallel_nets._paths.cast import can_be_kept, is_plain_call
from parallel_nets._paths.layer_rules import USER_RULES
from parallel_nets._storage.blueprint import BaseLayer, is_stacked
from parallel_nets._storage.selection import Members

REASON = "its layers are large enough to run faster one member at a time"
# Modules that are made anew for each call cost about this many times what calling them does.
_HANDICAP_OF_NEW_MODULES = 4

Key = tuple[bool, str]  # the training flag and the method


class Way:
    """How the calls of one size go. The first one to succeed settles it."""

    def __init__(self, decide: Callable[[Workload], bool] | None = None) -> None:
        self._decide, self.loops = decide, False

    @property
    def is_settled(self) -> bool:
        return self._decide is None

    def run(self, batched: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The result of `batched`, which is to be undone if this `loops` afterwards."""
        decide = self._decide
        if decide is None:
            return batched(*args, **kwargs)
        workload = Workload()
        token = TALLY.set(workload)
        try:
            output = batched(*args, **kwargs)
        finally:
            TALLY.reset(token)
        self.loops, self._decide = decide(workload), None
        return output


_BATCHED = Way()


class LoopChoice:
    """What is known about one ensemble. It outlasts edits to settings, which may come each step."""

    def __init__(self) -> None:
        self._layers: Sequence[BaseLayer] = ()
        self._ways: dict[tuple[Key, int, bool, int], Way] = {}  # see `way`
        self._latest: dict[Key, Way] = {}
        self._always_batched: set[Key] = set()
        self._makeup: Any = None

    def follow(self, layers: Sequence[BaseLayer]) -> None:
        """After an edit. The first of `layers` is the root."""
        makeup = list(map(id, layers[1:])), any(map(_asks_for_batching, layers))
        if makeup != self._makeup:
            self._ways, self._latest, self._always_batched = {}, {}, set()
        self._layers, self._makeup = layers, makeup

    def way(self, key: Key, members: Members, args: Any, kwargs: dict[str, Any]) -> Way:
        if key in self._always_batched:
            return _BATCHED
        way, is_whole = _BATCHED, is_plain_call(members)
        if is_whole or (compat.runs_plainly() and not members.compiled):
            size = key, members.n, is_whole, _elements(args, kwargs).bit_length()
            if size[-1] and size not in self._ways:
                self._ways[size] = self._undecided(key, members.n, is_whole)
            way = self._ways.get(size, _BATCHED)
        self._latest[key] = way
        return way

    def reason(self, key: Key) -> str | None:
        """For `plan()`: why the latest call looped, if that was chosen here."""
        return REASON if self._latest.get(key, _BATCHED).loops else None

    def _undecided(self, key: Key, n: int, is_whole: bool) -> Way:
        layers, always_batched = list(self._layers), self._always_batched

        def decide(workload: Workload) -> bool:
            if not workload.may_lose or any(map(_asks_for_batching, layers)):
                always_batched.add(key)
                return False
            is_kept = is_whole and can_be_kept(layers)
            return workload.favours_loop(n, 1 if is_kept else _HANDICAP_OF_NEW_MODULES)

        return Way(decide)


def _elements(args: Any, kwargs: dict[str, Any]) -> int:
    """Of the arguments that are on the CPU."""
    if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
        return args[0].numel() * args[0].is_cpu
    given = (leaf.tensor if isinstance(leaf, Stack) else leaf for leaf in leaves((args, kwargs)))
    return sum(leaf.numel() for leaf in given if isinstance(leaf, Tensor) and leaf.is_cpu)


def _asks_for_batching(layer: BaseLayer) -> bool:
    """A user's rule is meant to be used, and a child that all members share to run once."""
    shares = any(child is not None and not is_stacked(child) for child in layer._modules.values())
    return shares or layer._blueprint.kind in USER_RULES

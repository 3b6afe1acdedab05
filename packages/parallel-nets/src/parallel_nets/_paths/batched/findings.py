"""What earlier attempts have taught about a model, for the next to start from."""

from typing import NamedTuple

from parallel_nets._paths.batched.own_values import Path
from parallel_nets._storage.blueprint import BaseLayer


class Findings(NamedTuple):
    """What the calls of one method in one mode have shown. The dicts hold reasons by layer id."""

    looped: dict[int, str]
    notes: dict[int, str]
    opened: frozenset[Path] = frozenset()  # the members' own objects that the code uses
    writes_to_input: bool = False

    def with_loop(self, layer: BaseLayer, reason: str) -> "Findings":
        return self._replace(looped=self.looped | {id(layer): reason})

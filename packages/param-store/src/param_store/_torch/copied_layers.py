"""Stand-ins for the copies of a table's layers, such as a moving average holds.

Such code pairs the two models' `parameters()`, and a trainer may copy before there is an optimizer.
"""

from collections.abc import Iterator, Sequence

from param_store._base.errors import warn
from param_store._torch import compat, stand_ins
from param_store._torch.stand_ins import StandIn, StandInModule


class CopiedStandIns:
    def __init__(self, layers: Sequence[StandInModule]) -> None:
        self._layers, self._has_warned = layers, False
        shared = None
        for copy in self._copies():
            if copy._stand_in is None:
                shared = StandIn(copy._like.clone(), False) if shared is None else shared
                copy.register_parameter(stand_ins.NAME, shared)

    def _copies(self) -> Iterator[StandInModule]:
        for layer in self._layers:
            if len(layer._family) > 1:
                yield from (copy for copy in layer._family if copy not in self._layers)

    def warn_if_averaged(self, table: str) -> None:
        for copy in () if self._has_warned else self._copies():
            if copy._stand_in is not None and compat.was_written(copy._stand_in):
                self._has_warned = True
                warn(
                    f"a copy of the model follows its parameters, but shares table {table!r}, so "
                    "it reads the current rows: they are not averaged, and do not lag"
                )
                return

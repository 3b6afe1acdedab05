"""What `compare` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spec_core.comparing.differences import Difference


class Row(NamedTuple):
    """One kind of work, done by us and by the fastest way that torch has."""

    work: str
    difference: Difference
    seconds: float
    peer: str
    peer_seconds: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as a line for each kind of work, and then any advice."""

    _rows: Sequence[Row]
    _notes: Sequence[str] = ()

    @property
    def equal(self) -> bool:
        return all(row.difference.equal for row in self._rows)

    @property
    def speedups(self) -> dict[str, float]:
        return {row.work: row.peer_seconds / row.seconds for row in self._rows}

    def __repr__(self) -> str:
        lines = [
            f"{row.work}: {_verdict(row.difference)}; {self.speedups[row.work]:.2f}x the speed of "
            f"{row.peer} ({_duration(row.seconds)} against {_duration(row.peer_seconds)})"
            for row in self._rows
        ]
        return "\n".join([*lines, *self._notes])


def _verdict(found: Difference) -> str:
    if found.equal:
        return f"equal within {found.size:.0e}" if found.size else "equal"
    if math.isnan(found.size):
        return f"not compared, since {found.where}"
    by = f" by {found.size:.0e}" if math.isfinite(found.size) else ""
    return f"DIFFERENT{by} at {found.where}"


def _duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.0f} us"

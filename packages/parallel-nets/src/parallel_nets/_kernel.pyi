"""The compiled kernel. A call gives False, with nothing written, if a tensor does not suit it.

`terms` is `_math.kernel.TERMS`, and `isa` a place in `instruction_sets()`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

def instruction_sets() -> list[str]: ...  # the best comes last
def step(
    terms: Any,
    isa: int,
    threads: int,
    rule: int,
    groups: list[dict[str, Any]],
    parameters: list[Tensor],  # each with a gradient
    states: dict[Tensor, Any],
) -> bool: ...
def copy_members(
    terms: Any,
    threads: int,
    places: list[int],  # for each member of the targets, one of the sources', or -1 for marks
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
) -> bool: ...

class Program:
    def __init__(
        self, ops: Sequence[Any], widths: Sequence[int], shapes: Sequence[Sequence[int]]
    ) -> None: ...
    def record_floats(self, members: int, rows: int) -> int: ...
    def forward(
        self,
        terms: Any,
        isa: int,
        threads: int,
        size: int,
        members: Sequence[int] | None,
        rows: int,
        tensors: Sequence[Tensor],
        records: Tensor | None,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> bool: ...
    def backward(
        self,
        terms: Any,
        isa: int,
        threads: int,
        size: int,
        rows: int,
        tensors: Sequence[Tensor],
        records: Tensor,
        inputs: Sequence[Tensor],
        d_outputs: Sequence[Tensor | None],
        d_inputs: Sequence[Tensor | None],
        d_tensors: Sequence[Tensor | None],
    ) -> bool: ...

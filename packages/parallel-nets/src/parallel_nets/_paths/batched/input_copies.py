"""For a `forward` that writes to its arguments while gradients are on.

Undoing an attempt can restore a tensor's values, but not its autograd history. So such code works
on copies, which reach the caller's tensors once the attempt is known to stand.
"""

from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._paths.batched.function_mode import ModelUnbatchable


class InputCopies:
    def __init__(self) -> None:
        self._copies: dict[int, tuple[Tensor, Tensor, int | None]] = {}

    def of(self, given: Tensor) -> Tensor:
        if id(given) not in self._copies:
            copy = given.clone()
            self._copies[id(given)] = given, copy, compat.version(copy)
        return self._copies[id(given)][1]

    def _written(self) -> list[tuple[Tensor, Tensor]]:
        rows = self._copies.values()
        return [(given, copy) for given, copy, old in rows if compat.version(copy) != old]

    def require_apart(self) -> None:
        for written, _ in self._written():
            others = (given for given, _, _ in self._copies.values() if given is not written)
            if any(compat.shares_memory(written, other) for other in others):
                raise ModelUnbatchable("it writes in place to arguments that share memory")

    def write_back(self) -> None:
        for given, copy in self._written():
            given.copy_(copy)

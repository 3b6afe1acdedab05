"""Runs copies of a user's model, forward and backward, and leaves the model as it was."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spec_core.comparing.differences import Difference, leaves
from spec_core.comparing.report import Row
from spec_core.comparing.timing import race, repeated

_Value = TypeVar("_Value")


class _Detaching(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def copy_of(value: _Value, name: str, kept: Iterable[object] = ()) -> _Value:
    """A deep copy of all but `kept`. Unlike `deepcopy`, it takes a tensor from a graph."""
    try:
        with _Detaching():
            return copy.deepcopy(value, {id(part): part for part in kept})
    except TypeError as error:
        raise TypeError(
            f"{name} must allow copy.deepcopy, since compare works on copies, but: {error}"
        ) from error


class Run:
    """One contender: a call of its own model on its own arguments."""

    def __init__(self, call: Callable[[], Any], parameters: Iterable[Tensor]) -> None:
        self._call, self._parameters = call, list(parameters)
        self._cotangents: dict[torch.Size, Tensor] = {}
        self.has_gradients = False  # whether the last `train` found anything to train

    @torch.no_grad()
    def forward(self) -> Any:
        return self._call()

    def train(self) -> Any:
        """Backward from every output, with random weights that depend only on its shape."""
        for parameter in self._parameters:
            parameter.grad = None
        output = self._call()
        ends = [x for _, x in leaves(output) if isinstance(x, Tensor) and x.requires_grad]
        self.has_gradients = bool(ends)
        if ends:
            torch.autograd.backward(ends, [self._cotangent(end) for end in ends])
        return output

    def _cotangent(self, end: Tensor) -> Tensor:
        if end.shape not in self._cotangents:
            generator = torch.Generator().manual_seed(0)
            self._cotangents[end.shape] = torch.randn(end.shape, generator=generator).to(end)
        return self._cotangents[end.shape].to(end)


def rows(
    ours: Run, peers: Mapping[str, Run], forward: Difference, training: Difference | None
) -> list[Row]:
    """Times both kinds of work, or only the first if there is nothing to train."""
    turns = {name: repeated(run.forward) for name, run in peers.items()}
    found = [race("forward", forward, repeated(ours.forward), turns)]
    if training is not None:
        turns = {name: repeated(run.train) for name, run in peers.items()}
        found.append(race("training", training, repeated(ours.train), turns))
    return found

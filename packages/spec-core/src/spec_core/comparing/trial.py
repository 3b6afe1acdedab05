"""First calls of a copied model, which find out how far a comparison with it can be trusted."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spec_core.comparing.differences import ROUNDING, Difference, difference, leaves, unknown
from spec_core.comparing.generators import seeded
from spec_core.comparing.models import Run

_NARROW = torch.float16, torch.bfloat16


class Watch(TorchFunctionMode):
    """Stops a copy before it touches its original, and notes any narrow type that it works in."""

    def __init__(self, originals: Iterable[nn.Module]) -> None:
        super().__init__()
        self.rounding = 0.0
        self._names = {
            id(tensor): name
            for model in originals
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for _, leaf in leaves((args, kwargs)):
            if id(leaf) in self._names:
                raise ValueError(
                    f"a copy of the model uses the original's {self._names[id(leaf)]!r}, through a "
                    "lambda, a closure or a global; expected a model that copy.deepcopy copies "
                    "whole, so make that function a method"
                )
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.dtype in _NARROW:
            self.rounding = max(self.rounding, ROUNDING[result.dtype])
        return result


class Trial:
    """`stock` gives torch's contender on a new copy of `originals`."""

    def __init__(self, originals: Iterable[nn.Module], stock: Callable[[], Run]) -> None:
        self._stock, run, self._watch = stock, stock(), Watch(originals)
        with self._watch:
            run.forward()

    def judged(self, found: Difference) -> Difference:
        """`found`, unless torch's own rounding or chance accounts for it."""
        if found.equal or found.size <= self._watch.rounding:
            return found._replace(equal=True)
        one, other = (seeded(self._stock().forward) for _ in range(2))
        if not difference(one, other, "output").equal:
            return unknown("torch's own output does not repeat under one seed")
        return found

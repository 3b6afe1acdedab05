"""The classes that `accelerate` puts under torch's layers.

Each has its torch class's name, and adds no attribute to an instance. A call that we cannot run,
would run slower, or find fault with goes to torch's `forward`, so the errors stay torch's too.
"""

import functools
import types
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lstm_ops._base import compat
from lstm_ops._base.problem import Weights
from lstm_ops._modules import takeover, torch_layers
from lstm_ops._modules.opacus import RefusesOpacus

_STEPS = (
    *("check_forward_args", "check_hidden_size", "check_input", "permute_hidden"),
    *("get_expected_cell_size", "get_expected_hidden_size"),
)


class Accelerated(nn.Module):
    _stands_for: type
    _overrides_steps = False  # those of torch's `forward`, which our kernel would pass by

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return restore, (self._stands_for,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __prepare_scriptable__(self) -> Self:
        """TorchScript reads only torch's own class, so the layer has that until its next call."""
        change(self, enabled=False)
        vars(self)["_call_impl"] = functools.partial(change_and_call, self)
        return self


class _Sequences(Accelerated, RefusesOpacus, nn.RNNBase):
    def forward(self, input: Any, hx: Any = None, *, lengths: Any = None, reset: Any = None) -> Any:
        if compat.dynamo_skips_recurrent_layers():
            uncompiled: Any = torch.compiler.disable(_Sequences.forward)
            return uncompiled(self, input, hx, lengths=lengths, reset=reset)
        if lengths is not None or reset is not None:
            names = torch_layers.names_in(self)
            weights = [Weights(*[n and getattr(self, n) for n in layer]) for layer in names]
            return takeover.stack(self, weights).run(input, hx, lengths, reset)
        stays = self._overrides_steps or compat.is_traced()
        results = None if stays else takeover.layer(self, input, hx)
        return results or super().forward(input, hx)


class LSTM(_Sequences, nn.LSTM):
    _stands_for = nn.LSTM


class GRU(_Sequences, nn.GRU):
    _stands_for = nn.GRU


class RNN(_Sequences, nn.RNN):
    _stands_for = nn.RNN


class LSTMCell(Accelerated, nn.LSTMCell):
    _stands_for = nn.LSTMCell

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        results = takeover.cell("LSTM", self, input, hx)
        return super().forward(input, hx) if results is None else results


class GRUCell(Accelerated, nn.GRUCell):
    _stands_for = nn.GRUCell

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        results = takeover.cell("GRU", self, input, hx)
        return super().forward(input, hx) if results is None else results


_OURS: dict[type, type] = {c._stands_for: c for c in (LSTM, GRU, RNN, LSTMCell, GRUCell)}
TORCH_CLASSES = tuple(_OURS)
for _theirs, _ours in _OURS.items():
    _ours.__module__ = _theirs.__module__  # by which `torch.fx` knows not to trace into a layer


def change(layer: nn.Module, *, enabled: bool) -> None:
    """Gives one of `TORCH_CLASSES` our class, or its own back."""
    if getattr(vars(layer).get("_call_impl"), "func", None) is change_and_call:
        del vars(layer)["_call_impl"]
    if isinstance(layer, Accelerated) == enabled:
        return
    old: type = parametrize.type_before_parametrizations(layer)
    new = _class_for(old) if enabled else vars(old).get("_stands_for", old)
    if old is not type(layer):  # torch's generated class stays on top; copies share the old one
        new = type(type(layer).__name__, (new,), dict(vars(type(layer))))
    layer.__class__ = new


def restore(own_class: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_class_for(own_class))


def change_and_call(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Pickles name this function."""
    change(layer, enabled=True)
    return layer(*args, **kwargs)


@functools.cache
def _class_for(own: type) -> type:
    """A subclass comes before ours, so that its `forward` reaches ours through `super()`."""
    if own in _OURS:
        return _OURS[own]
    base = next(base for base in own.__mro__ if base in _OURS)
    overrides = any(getattr(own, name, None) is not getattr(base, name, None) for name in _STEPS)
    body = {"_stands_for": own, "__module__": own.__module__, "__qualname__": own.__qualname__}
    bases = (own, _OURS[base])
    return types.new_class(
        own.__name__, bases, exec_body=lambda space: space.update(body, _overrides_steps=overrides)
    )

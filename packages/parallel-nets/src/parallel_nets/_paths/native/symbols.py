"""The tensors of traced code, and the torch functions that it may call on them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from parallel_nets._math.program import Kind
from parallel_nets._paths.native import arithmetic, shapes
from parallel_nets._paths.native.arithmetic import in_place, plain
from parallel_nets._paths.native.graph import Value
from parallel_nets._paths.native.stand_ins import Items, StandIn, meaning, require

_CPU = torch.device("cpu")
# Each of these has a form that works in place, under its name and an underscore.
_WRITABLE: dict[str, Callable[..., Any]] = {
    "relu": plain(Kind.RELU),
    "tanh": plain(Kind.TANH),
    "sigmoid": plain(Kind.SIGMOID),
    "exp": plain(Kind.EXP),
    "clamp": arithmetic.clamp,
    "clip": arithmetic.clamp,
    "neg": lambda input: arithmetic.scaled(input, -1),
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "div": arithmetic.divide,
}
_BY_NAME: dict[str, Callable[..., Any]] = {
    **_WRITABLE,
    **{f"{name}_": in_place(function) for name, function in _WRITABLE.items()},
    **{f.__name__: f for f in (shapes.reshape, shapes.flatten, shapes.squeeze, shapes.unsqueeze)},
    "chunk": shapes.chunk,
    "split": shapes.split,
}
_METHODS: dict[str, Callable[..., Any]] = {
    **_BY_NAME,
    "view": shapes.reshape,
    "expand_as": shapes.expand_as,
    "size": shapes.size,
    "dim": lambda input: len(input.shape),
    "float": lambda input: input,
    "contiguous": lambda input: input,
}
_PROPERTIES: dict[str, Callable[[Value], Any]] = {
    "shape": shapes.size,
    "ndim": lambda input: len(input.shape),
    "dtype": lambda input: torch.float32,
    "device": lambda input: _CPU,
}
_FUNCTIONAL: dict[str, Callable[..., Any]] = {
    **{name: _WRITABLE[name] for name in ("relu", "tanh", "sigmoid")},
    "linear": arithmetic.linear,
    "layer_norm": arithmetic.layer_norm,
    "dropout": arithmetic.dropout,
    "leaky_relu": arithmetic.leaky_relu,
    "elu": arithmetic.elu,
    "silu": plain(Kind.SILU),
    "mish": plain(Kind.MISH),
    "gelu": arithmetic.gelu,
    "softplus": arithmetic.softplus,
}
_JOINS = dict.fromkeys(("cat", "concat", "concatenate"), shapes.cat)


class Symbol(StandIn):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(on_symbols(_METHODS[name]), self)
        if name in _PROPERTIES:
            return _PROPERTIES[name](meaning(self))
        return StandIn.__getattribute__(self, name)


def on_symbols(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of values as one of symbols. A value that comes back is the same symbol."""

    def call(*args: Any, **kwargs: Any) -> Any:
        symbols: dict[int, Symbol] = {}
        given = _opened(args, symbols)
        named = {name: _opened(item, symbols) for name, item in kwargs.items()}
        require(symbols, "it calls torch on something other than its tensors")
        return _closed(function(*given, **named), symbols)

    return call


def _opened(item: Any, symbols: dict[int, Symbol]) -> Any:
    if type(item) in (tuple, list, Items):
        parts = [_opened(part, symbols) for part in item]
        return tuple(parts) if type(item) is tuple else parts
    if type(item) is Symbol:
        symbols[id(meaning(item))] = item
        return meaning(item)
    require(
        not issubclass(type(item), StandIn), "it gives torch an object that a program cannot hold"
    )
    return item


def _closed(item: Any, symbols: dict[int, Symbol]) -> Any:
    if type(item) is tuple:
        return tuple(_closed(part, symbols) for part in item)
    if isinstance(item, Value):
        return symbols[id(item)] if id(item) in symbols else Symbol(item)
    return item


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, other: function(other, input)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "neg": _WRITABLE["neg"],
    "getitem": shapes.index,
    "len": lambda input: shapes.size(input, 0),
}
for _name, _key in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():
    _OPERATORS[_name], _OPERATORS[f"i{_name}"] = _BY_NAME[_key], _BY_NAME[f"{_key}_"]
    _OPERATORS[f"r{_name}"] = _reflected(_BY_NAME[_key])
for _name, _function in _OPERATORS.items():
    setattr(Symbol, f"__{_name}__", on_symbols(_function))


def _is_torch_own(function: Any) -> bool:
    """False for a replacement that was put there before this module was imported."""
    origin = getattr(function, "__globals__", {"__name__": "torch"}).get("__name__", "")
    return callable(function) and origin.partition(".")[0] == "torch"


# By the id of torch's function: that function, and what traced code gets for it.
FUNCTIONS = {
    id(real): (real, on_symbols(function))
    for scope, table in ((torch, _BY_NAME | _JOINS), (F, _FUNCTIONAL))
    for name, function in table.items()
    if _is_torch_own(real := getattr(scope, name, None))
}

"""Keeps a model's traces by the form of the call, and makes new ones while that pays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._base.arguments import Stack
from parallel_nets._math.program import Kind
from parallel_nets._paths.native.graph import Graph, Value
from parallel_nets._paths.native.guards import Guards
from parallel_nets._paths.native.layer_views import ModelSandbox
from parallel_nets._paths.native.stand_ins import StandIn, Untraceable, require
from parallel_nets._paths.native.symbols import Symbol
from parallel_nets._paths.native.trace import Trace
from parallel_nets._storage.blueprint import BaseLayer
from parallel_nets._storage.selection import Members

# A trace costs as much as a few calls on the other paths. So a model whose traces keep going out of
# date gets this many, and then one for every so many calls.
_FREE_TRACES, _CALLS_PER_TRACE = 32, 50
_MOST_KEPT = 256
_PLAIN_ARGUMENTS = (type(None), bool, int, str)


class _Entry(NamedTuple):
    guards: Guards
    trace: Trace | None
    reads_batch: bool = False


class _Unsupported(Exception):
    """An argument is of a kind that traced code cannot be given."""


class Programs:
    """It holds no reference to the root, and lasts until the next edit to one of the layers."""

    def __init__(self, *, inside_forward: bool = False) -> None:
        self._inside_forward = inside_forward
        self.hopeless: set[bool] = set()  # the modes in which a trace failed while none had worked
        self._entries: dict[Any, _Entry] = {}
        self._credit = _FREE_TRACES * _CALLS_PER_TRACE
        self.natives: set[tuple[bool, str]] = set()  # modes and methods last run here
        # For those whose trace got past a linear layer and then failed: why.
        self.obstacles: dict[tuple[bool, str], str] = {}

    def run(
        self,
        layer: BaseLayer,
        method: str,
        members: Members,
        indices: list[int] | None,
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        """The result with members on axis 1, or None if the call must take another path."""
        mode = layer.training, method or "forward"
        self.natives.discard(mode)
        tensors: list[Tensor] = []
        shapes: list[torch.Size] = []
        try:
            form = _form(args[0] if len(args) == 1 else args, tensors, shapes), len(args)
            if kwargs:
                form += _form(kwargs, tensors, shapes)
        except _Unsupported:
            return None
        if not (tensors and compat.runs_plainly()) or compat.in_function_mode():
            return None
        batch = shapes[0][0]
        key: Any = mode, method, form
        if len(shapes) > 1:
            if any(shape[0] != batch for shape in shapes):
                key += tuple(shapes)
            key += _first_places(tensors)  # the code may ask whether two are one
        self._credit += 1
        entry = self._entries.get(key)
        if entry is not None and entry.reads_batch:
            entry = self._entries.get((key, batch))
        if entry is None or not entry.guards.hold():
            entry = self._trace(key, layer, method, (args, kwargs), tensors, shapes)
        result = entry.trace and entry.trace.run(tensors, batch, members, indices)
        if result is not None:
            self.natives.add(mode)
        return result

    def _trace(
        self, key: Any, layer: BaseLayer, method: str, call: Any, tensors: Any, shapes: Any
    ) -> _Entry:
        if self._credit >= _CALLS_PER_TRACE:
            self._credit -= _CALLS_PER_TRACE
        elif not compat.in_checkpoint():  # whose two runs must take the same path
            return _Entry(Guards(), None)
        guards, graph, given = Guards(), Graph(), list(map(tuple, shapes))
        distinct = [
            Symbol(Value(graph, given[k], k)) if x.dtype is torch.float32 else StandIn(x.dtype)
            for k, x in enumerate(tensors)
        ]
        symbols = map(distinct.__getitem__, _first_places(tensors))
        trace, obstacle = None, ""
        try:
            returned = ModelSandbox(guards, graph).call(layer, method, *_refill(call, symbols))
            made = Trace(graph, returned, given)
            require(not (self._inside_forward and made.returns_views), "it returns a view")
            require(not (self._inside_forward and made.is_one_layer), "it has only one layer")
            trace = made
        except Untraceable as error:
            obstacle = str(error)
        except Exception:  # the other paths will raise it, if it is the model's own
            obstacle = "it calls a function in a way that a program cannot"
        entry = _Entry(guards, trace, graph.reads_batch)
        began = any(node.kind is Kind.LINEAR for node in graph.nodes)
        self.obstacles[key[0]] = obstacle if began else ""
        if trace is None and not any(known.trace for known in self._entries.values()):
            self.hopeless.add(layer.training)
        if len(self._entries) >= _MOST_KEPT:
            self._entries.clear()
        self._entries[key] = entry
        if entry.reads_batch:
            self._entries[key, shapes[0][0]] = entry
        return entry


def _form(value: Any, tensors: list[Tensor], shapes: list[torch.Size]) -> Any:
    """All about `value` but its tensors' values and first axes. Collects them and their shapes."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind, *[_form(item, tensors, shapes) for item in value]
    if kind is Tensor or kind is Stack:
        x = value if kind is Tensor else value.tensor
        if not x.is_cpu or x.layout is not torch.strided or x.is_nested:
            raise _Unsupported
        shape = x.shape if kind is Tensor else x.shape[1:]
        if not (shape and shape[0]):
            raise _Unsupported
        tensors.append(x)
        shapes.append(shape)
        return x.dtype, shape[1:]
    if kind in _PLAIN_ARGUMENTS:
        return kind, value
    if kind is float:
        return kind, value.hex()
    if kind is dict and all(type(key) is str for key in value):
        return kind, tuple(value), _form(tuple(value.values()), tensors, shapes)
    raise _Unsupported


def _first_places(tensors: list[Tensor]) -> tuple[int, ...]:
    identities = list(map(id, tensors))
    return tuple(map(identities.index, identities))


def _refill(value: Any, symbols: Iterator[Any]) -> Any:
    if isinstance(value, Tensor | Stack):
        return next(symbols)
    if isinstance(value, dict):
        return {key: _refill(item, symbols) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)([_refill(item, symbols) for item in value])
    return value

"""What tracing a method gave for one form of call, and how a call then runs it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from parallel_nets._math import kernel
from parallel_nets._math.native_program import NativeProgram
from parallel_nets._math.program import Kind
from parallel_nets._paths.native.graph import Graph, Shape, Value
from parallel_nets._paths.native.lowering import Lowered, Result, lower
from parallel_nets._paths.native.picking import picked
from parallel_nets._paths.native.sandbox import CONSTANTS
from parallel_nets._paths.native.stand_ins import Record, meaning, require
from parallel_nets._paths.native.symbols import Symbol
from parallel_nets._storage.selection import Members

Assemble: TypeAlias = Callable[[Sequence[Tensor]], Any]  # from the outputs to a call's result
# Beyond this a weight outgrows the cache, and torch's products, which all threads share, are level.
_LARGEST_WEIGHT = 1 << 19
# Such a layer spends its time reading its input, which one product for all members does once.
_NARROW, _DEEP = 32, 2048
_FUNNEL = 4  # so does a layer that is the whole model, with more inputs than this for each output


class Trace:
    """Making one may raise `Untraceable`."""

    def __init__(self, graph: Graph, returned: Any, given: Sequence[Shape]) -> None:
        """`returned` is what the traced code gave for tensors of the `given` shapes."""
        values: list[Value] = []
        self._assemble = _assembler(returned, values)
        nodes = [value.node(any_width=True) for value in values]
        weights = [node.weight for node in graph.nodes if node.kind is Kind.LINEAR and node.weight]
        computed = [node for node in graph.nodes if node.operands]
        self.is_one_layer = len(computed) <= 1
        sizes = [weight.shape for weight in weights]
        is_wide = all(out >= max(_NARROW, depth / _FUNNEL) for out, depth in sizes)
        require(weights and nodes and (is_wide or not self.is_one_layer), "it has only one layer")
        require(
            all(x.tensor[0].numel() <= _LARGEST_WEIGHT for x in weights), "a layer is too large"
        )
        require(all(out >= _NARROW or depth < _DEEP for out, depth in sizes), "a layer is too lean")
        require(kernel.is_there(), "there is no native kernel")
        self.returns_views = len({id(value) for value in values if value.is_own}) < len(values)
        self._batch = given[0][0]
        # For each output that the kernel does not write in its final shape: a member's shape.
        self._reshaped: dict[int, Shape] = {}
        results = []
        for place, (value, node) in enumerate(zip(values, nodes, strict=True)):
            is_flat = node.width == 1 and value.shape == (node.rows,)
            if not is_flat and value.shape != (node.rows, node.width):
                follows = node.rows is not None and not graph.reads_batch
                self._reshaped[place] = (-1, *value.shape[1:]) if follows else value.shape
            results.append(Result(node, is_flat))
        self._parts = [_Part(lowered, given) for lowered in lower(graph, results)]
        order = [place for part in self._parts for place in part.results]
        self._order = None if order == sorted(order) else list(map(order.index, sorted(order)))

    def run(
        self, given: list[Tensor], batch: int, members: Members, indices: list[int] | None
    ) -> Any:
        """The result for `indices` out of `members`, or None if the kernel does not take the call.

        `given` are the arguments' tensors, those per member with that axis first, and `batch` is
        the first one's size in a member.
        """
        outputs: list[Tensor] = []
        for part in self._parts:
            rows = 1 if part.rows is None else part.rows * batch // self._batch
            inputs = []
            for k, axes, width in part.inputs:
                inputs.append(given[k] if width is None else _as_rows(given[k], axes, rows, width))
            tensors = [*map(members.of, part.tensors)] if members.tensors else part.tensors
            if not torch.is_grad_enabled():
                found = part.program.infer(indices, members.n, rows, inputs, tensors)
            elif indices is None:
                found = part.program.run(members.n, rows, inputs, tensors)
            else:
                found = part.program.run(len(indices), rows, inputs, picked(tensors, indices))
            if found is None:
                return None
            outputs += found
        if self._order:
            outputs = [outputs[k] for k in self._order]
        for place, shape in self._reshaped.items():
            y = outputs[place].transpose(0, 1)
            y = y.reshape(len(y), *shape)
            outputs[place] = (y.transpose(0, 1) if shape else y).contiguous()
        return self._assemble(outputs)


class _Part:
    def __init__(self, lowered: Lowered, given: Sequence[Shape]) -> None:
        self.program = NativeProgram(lowered.program)
        self.rows, self.tensors, self.results = lowered.rows, lowered.tensors, lowered.results
        # For each input: its argument, that one's axes in a member, and a width to reshape it to.
        self.inputs = [
            (x.place, len(given[x.place]), None if given[x.place] == (x.rows, x.width) else x.width)
            for x in lowered.inputs
        ]


def _as_rows(x: Tensor, axes: int, rows: int, width: int) -> Tensor:
    return x.reshape(*x.shape[: x.ndim - axes], rows, width)


def _assembler(returned: Any, values: list[Value]) -> Assemble:
    """Adds the tensors in `returned` to `values`."""
    kind = type(returned)
    if kind is Symbol:
        values.append(meaning(returned))
        return operator.itemgetter(len(values) - 1)
    if kind in CONSTANTS:
        return lambda outputs: returned
    if kind is dict:
        require(all(type(key) in CONSTANTS for key in returned), "it returns odd keys")
        entries = {key: _assembler(item, values) for key, item in returned.items()}
        return lambda outputs: {key: entry(outputs) for key, entry in entries.items()}
    require(kind in (tuple, list, Record), "it returns something other than tensors")
    make: Any = kind
    if kind is Record:
        make, returned = meaning(returned)[0]._make, meaning(returned)[1]
    parts = [_assembler(item, values) for item in returned]
    return lambda outputs: make([part(outputs) for part in parts])

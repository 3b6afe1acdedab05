"""Turns a traced graph into programs.

Outputs that share no layer get a program each, and so separate autograd graphs, as in torch.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from parallel_nets._math.program import MOST_TENSORS, MOST_VALUES, Kind, Op, Program
from parallel_nets._paths.native.graph import Graph, Held, Node
from parallel_nets._paths.native.stand_ins import require

# The gradients of the first need only their results, and those of the second not even these.
_MAY_OVERWRITE = (Kind.RELU, Kind.TANH, Kind.SIGMOID, Kind.EXP, Kind.SCALE)
_MAY_BE_OVERWRITTEN = (Kind.LINEAR, Kind.AFFINE, Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY)


class Result(NamedTuple):
    node: Node
    is_flat: bool


class Lowered(NamedTuple):
    program: Program
    rows: int | None
    inputs: list[Node]
    tensors: list[Tensor]
    results: list[int]  # the places of its outputs among all


def lower(graph: Graph, results: Sequence[Result]) -> list[Lowered]:
    ancestry: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        ancestry[node] = {node}.union(*map(ancestry.__getitem__, node.operands))
    groups: list[tuple[set[Node], list[int]]] = []
    for place, result in enumerate(results):
        nodes, places = ancestry[result.node], [place]
        for group in list(groups):
            if any(node.kind is Kind.LINEAR for node in group[0] & nodes):
                groups.remove(group)
                nodes, places = nodes | group[0], group[1] + places
        groups.append((nodes, places))
    return [
        _program([node for node in graph.nodes if node in nodes], results, places)
        for nodes, places in groups
    ]


def _program(nodes: list[Node], results: Sequence[Result], places: list[int]) -> Lowered:
    own = [results[place] for place in places]
    uses = collections.Counter([x for node in nodes for x in node.operands] + [r.node for r in own])
    ops: list[Op] = []
    widths: list[int] = []
    values: dict[Node, int] = {}
    held: dict[int, Held] = {}
    inputs = [node for node in nodes if node.kind is Kind.INPUT]

    def new_value(width: int) -> int:
        widths.append(width)
        return len(widths) - 1

    def number(tensor: Held | None) -> int:
        if tensor is None:
            return -1
        held.setdefault(id(tensor.tensor), tensor)
        return list(held).index(id(tensor.tensor))

    for node in nodes:
        a, b, *_ = *map(values.__getitem__, node.operands), -1, -1
        first = node.operands[0] if node.operands else node
        overwrites = node.kind in _MAY_OVERWRITE and first.kind in _MAY_BE_OVERWRITTEN
        out = values[node] = a if overwrites and uses[first] == 1 else new_value(node.width)
        if node.kind is Kind.PLACE:
            start = 0
            for part in node.operands:
                ops.append(Op(Kind.PLACE, out, values[part], place=start))
                start += part.width
            continue
        b = new_value(1) if node.kind is Kind.NORMALISE else b
        place = inputs.index(node) if node.kind is Kind.INPUT else node.place
        tensors = number(node.weight), number(node.bias)
        ops.append(Op(node.kind, out, a, b, *tensors, place, node.alpha, node.beta))
    ops += [Op(Kind.OUTPUT, a=values[result.node], place=k) for k, result in enumerate(own)]
    require(held, "an output does not depend on the model")
    require(len(widths) <= MOST_VALUES and len(held) <= MOST_TENSORS, "it is too long")
    shapes, flat = tuple(x.shape for x in held.values()), tuple(r.is_flat for r in own)
    program = Program(tuple(ops), tuple(widths), shapes, flat)
    return Lowered(program, own[0].node.rows, inputs, [x.tensor for x in held.values()], places)

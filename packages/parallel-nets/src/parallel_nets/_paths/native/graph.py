"""What a trace builds: nodes, which are [rows, width], and values, which have a member's shapes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

from parallel_nets._math.program import MOST_VALUES, Kind
from parallel_nets._paths.native.stand_ins import require

Shape = tuple[int, ...]


class Held(NamedTuple):
    """A stacked parameter or buffer."""

    tensor: Tensor
    shape: Shape  # one member's


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    kind: Kind  # PLACE stands for a whole concatenation
    width: int
    rows: int | None  # None if it comes from held tensors alone, and so serves any rows
    operands: tuple["Node", ...] = ()
    weight: Held | None = None
    bias: Held | None = None
    place: int = 0
    alpha: float = 0
    beta: float = 0


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.reads_batch = False  # whether it may hold only for inputs with this first axis

    def add(self, node: Node) -> Node:
        require(node.width > 0 and node.rows != 0, "a tensor is empty")
        require(len(self.nodes) < MOST_VALUES // 2, "it is too long")
        self.nodes.append(node)
        return node

    def widened(self, node: Node, width: int) -> Node:
        """`node`, or what is computed from one held number, for each of `width` features."""
        if node.width == width:
            return node
        require(node.width == 1 and node.rows is None, "it broadcasts along the features")
        operands = tuple(self.widened(operand, width) for operand in node.operands)
        return self.add(dataclasses.replace(node, width=width, operands=operands))


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor of the traced code. Its elements, in order, are those of its source."""

    graph: Graph
    shape: Shape
    source: Node | Held | int  # the number of an argument, whose rows are not yet known
    is_own: bool = False  # whether nothing else has its memory, so that it may be written to

    def node(self, *, any_width: bool = False) -> Node:
        """With the last axis as its features, unless `any_width` allows one that is there."""
        source, size = self.source, math.prod(self.shape)
        width = self.shape[-1] if self.shape else 1
        if isinstance(source, Node):
            require(any_width or source.width == width, "it reshapes across the features")
            return source
        require(size, "a tensor is empty")
        if isinstance(source, Held):
            require(size == width, "it computes on a matrix of its own")
            return self.graph.add(Node(Kind.VECTOR, width, None, weight=source))
        self.graph.reads_batch |= len(self.shape) < 2
        wanted = Kind.INPUT, source, width
        known = (x for x in self.graph.nodes if (x.kind, x.place, x.width) == wanted)
        fresh = Node(Kind.INPUT, width, size // width, place=source)
        return next(known, None) or self.graph.add(fresh)

    def has_rows(self) -> bool:
        source = self.source
        return source.rows is not None if isinstance(source, Node) else isinstance(source, int)

    def computed(self, shape: Sequence[int], node: Node) -> Self:
        return type(self)(self.graph, tuple(shape), self.graph.add(node), is_own=True)

    def viewed(self, shape: Sequence[int], source: Node | None = None) -> Self:
        self.is_own = False
        return type(self)(
            self.graph, tuple(shape), self.graph.add(source) if source else self.source
        )

    def overwrite(self, result: Self) -> Self:
        require(self.is_own, "it writes in place to an input, a held tensor or a view")
        same = self.shape == result.shape and self.has_rows() == result.has_rows()
        require(same, "it broadcasts in place")
        self.source = result.source
        return self

    def axis(self, dim: int, *, extra: int = 0) -> int:
        count = len(self.shape) + extra
        require(type(dim) is int and -count <= dim < count, "an axis is out of range")
        return dim % count

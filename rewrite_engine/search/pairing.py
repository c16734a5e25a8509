"""Two models' graphs as one, over the same inputs and, where they hold the same, constants."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from rewrite_engine.ir.dialect import Dialect
from rewrite_engine.ir.sizes import Size, Symbol
from rewrite_engine.ir.terms import OPAQUE, Graph, Node, Op, Type, unary_op
from rewrite_engine.language.as_given import GivenGraph
from rewrite_engine.language.contents import Contents
from rewrite_engine.layouts.permutations import permuted

_MOST_AXES = 6
"""Of a weight whose permutations are all tried."""

Model = tuple[Graph, Dialect, Hashable]
"""The last is its `surface`."""


class Unpaired(Exception):
    """The two cannot be compared."""


def side_by_side(a: Model, b: Model) -> Graph:
    """Its outputs are those of `a`, and then those of `b`. It is in the dialect of `a`."""
    graphs = a[0], b[0]
    inputs = [[node.type for node in graph.nodes if _is_input(node)] for graph in graphs]
    outputs = [[graph.nodes[i].type[:3] for i in graph.outputs] for graph in graphs]
    if a[2] is None or b[2] is None:
        raise Unpaired("a model changes its inputs or its state")
    if inputs[0] != inputs[1] or outputs[0] != outputs[1] or a[2] != b[2]:
        raise Unpaired("their inputs or their outputs differ in number or type")
    known = set(_symbols([type.shape for type in inputs[0]]))
    if not known.issuperset(_symbols([(n.type, *n.op.params.values()) for n in b[0].nodes])):
        raise Unpaired("a symbolic size is no product of the inputs' sizes")
    joined = _Joined()
    return Graph(joined.nodes, (*joined.add(*a[:2], is_first=True), *joined.add(*b[:2], False)))


def _is_input(node: Node) -> bool:
    return node.op.name == "input" and node.op.variant == OPAQUE


def _symbols(value: Any) -> Iterator[Symbol]:
    if isinstance(value, Size):
        yield from value.symbols
    elif isinstance(value, list | tuple):
        yield from itertools.chain.from_iterable(map(_symbols, value))


class _Joined:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._inputs: list[int] = []
        self._constants: dict[Contents, int] = {}
        self._weights: dict[Hashable, list[tuple[int, Any]]] = defaultdict(list)
        """By what no reordering changes."""

    def add(self, graph: Graph, dialect: Dialect, is_first: bool) -> list[int]:
        """Gives the positions of its outputs."""
        given, inputs, positions = GivenGraph(graph), iter(list(self._inputs)), list[int]()
        for index, node in enumerate(graph.nodes):
            op, origin = node.op, node.origin if is_first else -1
            if op.variant == OPAQUE and not is_first:
                op = Op(op.name, op.params, OPAQUE, (*op.notes, "second"))
            new = Node(op, tuple(map(positions.__getitem__, node.inputs)), node.type, origin)
            is_known = node.type.constant and node.type.dtype
            if (array := dialect.contents(given[index]) if is_known else None) is not None:
                positions.append(self._constant(new, array))
            elif _is_input(node) and not is_first:
                positions.append(next(inputs))
            else:
                positions.append(self._new(new))
                self._inputs += [positions[-1]] * _is_input(node)
        return [positions[output] for output in graph.outputs]

    def _new(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _constant(self, node: Node, array: Any) -> int:
        if (contents := Contents(array, node.type.dtype)) not in self._constants:
            flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            alike = self._weights[node.type[1:3], len(flat), int(flat.sum())]
            found = (
                self._reordering(*other, node.type, flat) for other in alike * (not node.inputs)
            )
            if (position := next(filter(None, found), None)) is None:
                alike.append((position := self._new(node), array))
            self._constants[contents] = position
        return self._constants[contents]

    def _reordering(self, source: int, array: Any, type: Type, wanted: Any) -> int | None:
        """A view of a permute of the source that has these bytes, if there is one."""
        for order in itertools.permutations(range(array.ndim)) if array.ndim <= _MOST_AXES else ():
            if array.transpose(order).tobytes() == wanted.tobytes():
                between = type.with_shape(permuted(array.shape, order))
                moved = self._new(Node(unary_op("permute", "dims", order), (source,), between, -1))
                view = unary_op("view", "size", type.shape)
                return self._new(Node(view, (moved,), type.with_shape(type.shape), -1))
        return None

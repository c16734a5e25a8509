"""Which permutes and views of weights are done now, and what they give."""

import numpy as np

from rewrite_engine.ir.terms import Graph
from rewrite_engine.layouts.spelling import PERMUTE, rearranges

from .lowering import Lowered
from .shapes.facts import Array
from .tensors import read

_LARGEST_TWICE = 1 << 16
"""Bytes of a weight that may be stored in a second layout. A runtime folds a larger one itself."""


class Folding:
    def __init__(self, graph: Graph, lowered: Lowered, is_on: bool) -> None:
        self.graph, self.lowered = graph, lowered
        self.weight_of: dict[int, int] = {}
        """For each weight, and each node that is folded, the position of the weight."""
        users, outputs = graph.users(), set(graph.outputs)
        for index, node in enumerate(graph.nodes if is_on else ()):
            if not node.inputs and node.type.stored and node.origin in lowered.dialect.weights:
                self.weight_of[index] = index
            elif rearranges(node.op) and (operand := node.inputs[0]) in self.weight_of:
                is_shared = len(users[operand]) > 1 or operand in outputs or self._is_outer(operand)
                if not is_shared or node.type.nbytes <= _LARGEST_TWICE:
                    self.weight_of[index] = self.weight_of[operand]
        self.folded = {index for index, weight in self.weight_of.items() if index != weight}
        self.unread = {
            index
            for index in self.weight_of
            if index not in outputs and self.folded.issuperset(users[index])
        }
        """Those that only a folded node reads."""

    def _is_outer(self, index: int) -> bool:
        """Whether it is a weight that another graph reads too."""
        value = self.lowered.sources[self.graph.nodes[index].origin]
        is_weight = self.weight_of[index] == index
        return is_weight and len({node.graph for node in value.consumers()}) > 1  # type: ignore[union-attr]

    def array(self, index: int) -> Array:
        return np.array(self._seen(index), order="C")

    def _seen(self, index: int) -> Array:
        node = self.graph.nodes[index]
        if not node.inputs:
            return read(self.lowered.dialect.weights[node.origin])
        operand, params = self._seen(node.inputs[0]), node.op.params
        if node.op.name == PERMUTE:
            return operand.transpose(params["dims"])
        return operand.reshape(params["size"])

"""Why a conversion is left: the nearest ops on either side of it that need a layout."""

from collections.abc import Callable, Iterable

from rewrite_engine.language.evaluate import Context
from rewrite_engine.terms import OPAQUE, Graph

_FAMILY = "takes_any_layout"
_HORIZON = 64
"""How many nodes one search looks at."""


class Causes:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph = graph
        self.context = context
        self.users = graph.users()
        self.outputs = set(graph.outputs)
        self._passes: dict[tuple[str, str], bool] = {}

    def producer(self, index: int) -> str:
        nodes = self.graph.nodes

        def operands(i: int) -> list[int]:
            return [operand for operand in nodes[i].inputs if not nodes[operand].type.constant]

        found = [i for i in self._near(index, operands) if i != index and not self._passes_on(i)]
        return nodes[next(iter(found), nodes[index].inputs[0])].op.name

    def consumers(self, index: int) -> tuple[str, ...]:
        names = []
        for i in self._near(index, self.users.__getitem__):
            if i != index and not self._passes_on(i):
                names.append(self.graph.nodes[i].op.name)
            elif i in self.outputs:
                names.append("output")
        direct = [self.graph.nodes[user].op.name for user in self.users[index]]
        return tuple(dict.fromkeys(names or direct))

    def _near(self, start: int, neighbours: Callable[[int], Iterable[int]]) -> list[int]:
        """The nodes reached through ops that take any layout, nearest first."""
        reached = [start]
        for index in reached:
            if len(reached) < _HORIZON and (index == start or self._passes_on(index)):
                reached += [i for i in neighbours(index) if i not in reached][:_HORIZON]
        return reached

    def _passes_on(self, index: int) -> bool:
        op = self.graph.nodes[index].op
        if (op.name, op.variant) not in self._passes:
            is_free = op.variant != OPAQUE and self.context.is_member(op, _FAMILY)
            self._passes[op.name, op.variant] = is_free
        return self._passes[op.name, op.variant]

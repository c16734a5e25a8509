"""An instance as a graph, for the rules that are matched on one."""

from collections.abc import Iterable, Sequence
from typing import Any

from rewrite_engine.ir.terms import Value, graph_of
from rewrite_engine.language.applying import ROOTS, outputs
from rewrite_engine.language.as_given import Given, GivenGraph, given_matches
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.query import Query


class InstanceGraph(GivenGraph):
    def __init__(self, terms: Iterable[Value], has_outputs: bool) -> None:
        """Without outputs, a condition on all readers of a root holds for want of any."""
        graph, self.originals = graph_of(list(terms))
        read = {position for node in graph.nodes for position in node.inputs}
        graph.outputs = tuple([position for position in graph.outputs if position not in read])
        super().__init__(graph)
        if self.users and not has_outputs:
            self.outputs = set()

    def answers(
        self, queries: Sequence[Query], roots: Sequence[Value], context: Context
    ) -> list[tuple[Value, ...]]:
        """What the rule gives for just these roots. Raises `RuleFailed`."""
        found = []
        for query in queries:
            for bindings in given_matches(query, self, context):
                own = [bindings[name] for name in query.roots]
                if original(own[0]) not in roots:
                    continue
                for solution, values in outputs(query, bindings, [r.type for r in own], context):
                    given = dict(zip(map(original, solution.get(ROOTS, own)), values, strict=True))
                    if given.keys() == set(roots):
                        found.append(tuple(map(given.__getitem__, roots)))
        return found


def original(value: Any) -> Any:
    """The generated value that one of such a graph stands for."""
    is_given = isinstance(value, Given) and isinstance(value.home, InstanceGraph)
    return value.home.originals[value.position] if is_given else value

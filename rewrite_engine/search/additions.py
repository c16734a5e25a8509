"""What the rules that read the graph make of it: more nodes, which the e-graph starts with."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from rewrite_engine.ir.terms import Graph, Node, Term, Value
from rewrite_engine.language.applying import RuleFailed, failure, outputs
from rewrite_engine.language.as_given import Given, GivenGraph, GivenTerm, given_matches
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.query import Query
from rewrite_engine.language.unify import Bindings
from rewrite_engine.limits import StopReason


class Additions:
    def __init__(self, graph: Graph, context: Context, rank: int) -> None:
        self.given = GivenGraph(graph)
        self.context = context
        self.rank = rank
        self.matches: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self.stop_reason = StopReason.SATURATED
        self.nodes: list[Node] = []
        """They come after the graph's own."""
        self.equal: list[tuple[int, int]] = []
        """Positions of nodes."""
        self.removers: dict[int, str] = {}
        """By position: the rule that computes nothing in a node's place."""
        self.watched: list[tuple[Query, Bindings]] = []
        self._positions: dict[Value, int] = {}

    @property
    def graph(self) -> Graph:
        own = self.given.graph
        return Graph(own.nodes + self.nodes, own.outputs) if self.nodes else own

    def find(
        self,
        queries: Sequence[Query],
        deadline: float,
        describe: Callable[[int], str],
        watched: str,
    ) -> None:
        try:
            self._find(
                [query for query in queries if query.rule.reads_graph], deadline, describe, watched
            )
        finally:
            self.context.scratch.clear()
            self._positions.clear()
            self.given.forget()

    def _find(
        self,
        queries: Sequence[Query],
        deadline: float,
        describe: Callable[[int], str],
        watched: str,
    ) -> None:
        for query in queries:
            for bindings in given_matches(query, self.given, self.context):
                if time.monotonic() > deadline:
                    self.stop_reason = StopReason.TIME_LIMIT
                    return
                if query.rule.name == watched:
                    self.watched.append((query, bindings))
                try:
                    self._answer(query, bindings)
                except RuleFailed as error:
                    term = bindings[query.pnodes[0].owner]
                    place = f"node {describe(self.given.graph.nodes[term.position].origin)}, {term}"
                    raise failure(error).at(query.rule, place) from error.__cause__

    def _answer(self, query: Query, bindings: Bindings) -> None:
        rule, conversions = query.rule.name, self.context.rules.conversions
        roots = [bindings[name] for name in query.roots]
        self.calls[rule] += 1
        for _, values in outputs(query, bindings, [root.type for root in roots], self.context):
            terms = self._new_terms(values)
            given = [value for root in roots for value in (root, *getattr(root, "operands", ()))]
            if any(term.rank > max(self.rank, *[v.rank for v in given]) for term in terms):
                self.stop_reason = StopReason.RANK_LIMIT
                continue
            self.matches[rule] += 1
            first = len(self.given.graph.nodes)
            origin = self.given.graph.nodes[roots[0].position].origin
            for term in terms:
                inputs = tuple(map(self._position, term.operands))
                self._positions[term] = first + len(self.nodes)
                self.nodes.append(Node(term.op, inputs, term.type, origin, (rule,)))
            for root, value in zip(roots, values, strict=True):
                self.equal.append((root.position, self._position(value)))
                while type(value) is Term and value.name in conversions:
                    value = value.operands[0]
                if isinstance(root, GivenTerm) and isinstance(value, Given):
                    self.removers.setdefault(root.position, rule)

    def _position(self, value: Value) -> int:
        return value.position if isinstance(value, Given) else self._positions[value]

    def _new_terms(self, values: Sequence[Value]) -> list[Term]:
        """Operands come before their readers."""
        found: dict[Term, None] = {}

        def visit(value: Value) -> None:
            if type(value) is Term and value not in found and value not in self._positions:
                for operand in value.operands:
                    visit(operand)
                found[value] = None

        for value in values:
            visit(value)
        return list(found)

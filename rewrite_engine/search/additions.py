"""What the rules that read the graph make of it: more nodes, which the e-graph starts with."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from rewrite_engine.ir.terms import Graph, Node, Term, Value, in_order
from rewrite_engine.language.applying import ROOTS, RuleFailed, failure, outputs
from rewrite_engine.language.as_given import Given, GivenGraph, given_matches
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.query import Query
from rewrite_engine.language.replacing import is_done, once
from rewrite_engine.language.rule import Rule
from rewrite_engine.language.searches import MEMBERS
from rewrite_engine.language.unify import Bindings
from rewrite_engine.limits import StopReason
from rewrite_engine.search.regrouping import Regrouping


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
        self.replaced: list[int] = []
        self.withdrawn: set[Rule] = set()
        """Those that have been applied in part here, since the search would never end."""
        self.watched: list[tuple[Query, int, Bindings]] = []
        """Each with the number of its p-nodes that matched."""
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
            self._regroup([*dict.fromkeys(query.rule for query in queries)], deadline)
            for query in queries:
                if query.rule.reads_graph:
                    self._find(query, deadline, describe, query.rule.name == watched)
        finally:
            self.context.scratch.clear()
            self._positions.clear()
            if not watched:
                self.given.forget()

    def _is_late(self, deadline: float) -> bool:
        if is_late := time.monotonic() > deadline:
            self.stop_reason = StopReason.TIME_LIMIT
        return is_late

    def _regroup(self, rules: Sequence[Rule], deadline: float) -> None:
        regrouping = Regrouping(self.given, rules, self.context)
        self.withdrawn.update(*regrouping.ops.values())
        for rule, root, value in regrouping.equalities():
            if self._is_late(deadline):
                return
            self._add(rule, [root], [value])

    def _find(
        self, query: Query, deadline: float, describe: Callable[[int], str], is_watched: bool
    ) -> None:
        watch = functools.partial(self._watch, query) if is_watched else None
        for bindings in given_matches(query, self.given, self.context, watch=watch):
            if self._is_late(deadline):
                return
            try:
                self._answer(query, bindings)
            except RuleFailed as error:
                term = bindings[query.pnodes[0].owner]
                place = f"node {describe(self.given.graph.nodes[term.position].origin)}, {term}"
                raise failure(error).at(query.rule, place) from error.__cause__

    def _watch(self, query: Query, count: int, bindings: Bindings) -> None:
        self.watched.append((query, count, bindings))

    def _answer(self, query: Query, bindings: Bindings) -> None:
        rule, roots = query.rule, [bindings[name] for name in query.roots]
        if not all(isinstance(root, Value) for root in roots):
            return
        self.calls[rule.name] += 1
        for solution, values in outputs(query, bindings, [r.type for r in roots], self.context):
            own = solution.get(ROOTS, roots)
            if not rule.replace:
                self._add(rule, own, values)
            elif not is_done(rule, own):
                self._add(rule, own, once(solution.get(MEMBERS, [(query, bindings)]), values))

    def _add(self, rule: Rule, roots: Sequence[Any], values: Sequence[Value]) -> None:
        terms = list(filter(self._is_new, in_order(values, self._is_new)))
        given = [value for root in roots for value in (root, *getattr(root, "operands", ()))]
        if any(term.rank > max(self.rank, *[v.rank for v in given]) for term in terms):
            self.stop_reason = self.stop_reason.joined(StopReason.RANK_LIMIT)
            return
        self.matches[rule.name] += 1
        first = len(self.given.graph.nodes)
        origin = self.given.graph.nodes[roots[0].position].origin
        for term in terms:
            inputs = tuple(map(self._position, term.operands))
            self._positions[term] = first + len(self.nodes)
            self.nodes.append(Node(term.op, inputs, term.type, origin, (rule.name,)))
        for root, value in zip(roots, values, strict=True):
            if value is root:
                continue
            self.equal.append((root.position, self._position(value)))
            self.replaced += [root.position] * rule.replace
            while type(value) is Term and value.name in self.context.rules.conversions:
                value = value.operands[0]
            if isinstance(value, Given):
                self.removers.setdefault(root.position, rule.name)

    def _position(self, value: Value) -> int:
        return value.position if isinstance(value, Given) else self._positions[value]

    def _is_new(self, value: Value) -> TypeGuard[Term]:
        return type(value) is Term and value not in self._positions

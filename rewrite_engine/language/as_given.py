"""Matching on the graph as it was given, where a value knows what makes it and what reads it.

An e-class has many forms and gains readers with each rewrite, so only the graph can tell a
function those things. A rule that asks is matched here, once, before the search.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from rewrite_engine.ir.terms import OPAQUE, Graph, Node, Term, Value
from rewrite_engine.language.evaluate import Context, derived
from rewrite_engine.language.matching import Matched, match_arguments, op_fits
from rewrite_engine.language.patterns import OpPattern, normalised
from rewrite_engine.language.query import PatternNode, Query
from rewrite_engine.language.rule import WEIGHT
from rewrite_engine.language.unify import Bindings, same, unify


class GivenGraph:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._names: set[str] | None = None
        self._values: dict[int, GivenTerm | GivenLeaf] = {}

    def __getitem__(self, position: int) -> "GivenTerm | GivenLeaf":
        if position not in self._values:
            is_opaque = self.graph.nodes[position].op.variant == OPAQUE
            self._values[position] = (GivenLeaf if is_opaque else GivenTerm)(self, position)
        return self._values[position]

    @functools.cached_property
    def users(self) -> list[list[int]]:
        """Those that an output needs."""
        users: list[list[int]] = [[] for _ in self.graph.nodes]
        for position in reversed(range(len(users))):
            if users[position] or position in self.outputs:
                for operand in set(self.graph.nodes[position].inputs):
                    users[operand].append(position)
        return [own[::-1] for own in users]

    @functools.cached_property
    def outputs(self) -> set[int]:
        return set(self.graph.outputs)

    @functools.cached_property
    def _by_op(self) -> dict[tuple[str, str], list[int]]:
        groups = defaultdict(list)
        for position, node in enumerate(self.graph.nodes):
            if node.op.variant != OPAQUE:
                groups[node.op.name, node.op.variant].append(position)
        return groups

    def _groups(self, pnode: PatternNode, context: Context) -> Iterator[list[int]]:
        nodes = self.graph.nodes
        return (own for own in self._by_op.values() if op_fits(pnode, nodes[own[0]].op, context))

    def has_ops(self, query: Query, context: Context) -> bool:
        if self._names is None:
            ops = [self.graph.nodes[own[0]].op for own in self._by_op.values()]
            self._names = {WEIGHT}.union(*map(context.names_of, ops))
        return not any(map(self._names.isdisjoint, query.op_names))

    def fitting(self, pnode: PatternNode, context: Context) -> list["GivenTerm | GivenLeaf"]:
        """The nodes whose ops have a name that the p-node takes, in the graph's order."""
        if pnode.pattern.op == (WEIGHT,):
            return [self[i] for i, node in enumerate(self.graph.nodes) if node.type.stored]
        return [self[i] for i in sorted([i for own in self._groups(pnode, context) for i in own])]

    def forget(self) -> None:
        """Its values refer back to it, and would be left for the cycle collector."""
        self._values.clear()


class GivenLeaf(Value):
    """An input, a weight, or the result of a node that no rule may see."""

    __slots__ = ("home", "position")

    def __init__(self, home: GivenGraph, position: int) -> None:
        self.type = home.graph.nodes[position].type
        self.home, self.position = home, position

    @property
    def node(self) -> Node:
        return self.home.graph.nodes[self.position]


class GivenTerm(Matched):
    __slots__ = ("_operands", "home", "position")

    def __init__(self, home: GivenGraph, position: int) -> None:
        self._operands: tuple[Value, ...] | None = None
        node = home.graph.nodes[position]
        self.op, self.type, self.owner, self._arguments = node.op, node.type, "", None
        self.home, self.position = home, position

    @property
    def operands(self) -> tuple[Value, ...]:  # type: ignore[override]
        if self._operands is None:
            inputs = self.home.graph.nodes[self.position].inputs
            self._operands = tuple(map(self.home.__getitem__, inputs))
        return self._operands


Given = GivenTerm | GivenLeaf


def readers(value: Value) -> list[Value | None]:
    """`None` stands for the caller, who reads an output. A term of no graph has no readers."""
    if not isinstance(value, Given):
        return []
    home = value.home
    return [
        *map(home.__getitem__, home.users[value.position]),
        *[None] * (value.position in home.outputs),
    ]


def given_matches(
    query: Query,
    graph: GivenGraph | None,
    context: Context,
    known: Bindings | None = None,
    watch: Callable[[int, Bindings], None] | None = None,
) -> Iterator[Bindings]:
    """All matches of the query's p-nodes. Its conditions are still to be tested.

    Without a graph, the root is `known`. `watch` is told of each match of the first p-nodes.
    """

    def extended(count: int, bindings: Bindings) -> Iterator[Bindings]:
        if watch and count:
            watch(count, bindings)
        if count == len(query.pnodes):
            yield bindings
            return
        pnode = query.pnodes[count]
        for term in _candidates(pnode, bindings, graph, context):
            for fit in fits(pnode, term, context):
                if all(same(bindings.get(name, value), value) for name, value in fit.items()):
                    yield from extended(count + 1, bindings | fit)

    is_possible = watch or graph is None or graph.has_ops(query, context)
    return extended(0, known or {}) if is_possible else iter(())


def _candidates(
    pnode: PatternNode, bindings: Bindings, graph: GivenGraph | None, context: Context
) -> list[Any]:
    if pnode.owner in bindings or graph is None:
        return [bindings[pnode.owner]]
    shared = [value for name in pnode.operands if isinstance(value := bindings.get(name), Value)]
    return readers(shared[0]) if shared else graph.fitting(pnode, context)


def fits(pnode: PatternNode, term: Any, context: Context) -> list[Bindings]:
    if pnode.pattern.op == (WEIGHT,) and isinstance(term, GivenLeaf) and term.type.stored:
        found = _weight_fits(pnode.pattern, term, context)
    elif isinstance(term, Term) and op_fits(pnode, term.op, context):
        found = match_arguments(pnode, term, context)
    else:
        return []
    if pnode.needs_single_user and len(readers(term)) > 1:
        return []
    return [
        {**fit, pnode.owner: term}
        for fit in found
        if all(same(fit[name], fit[alias]) for name, alias in pnode.twins)
    ]


def _weight_fits(pattern: OpPattern, leaf: GivenLeaf, context: Context) -> list[Bindings]:
    values = [derived(pattern.properties[name], leaf, context) for name in pattern.kwargs]
    if any(value is None for value in values):
        return []
    return unify((*pattern.kwargs.values(),), normalised(values), {})

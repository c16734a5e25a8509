"""Growing the e-graph: egglog finds and applies matches, and Python answers each key once."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from rewrite_engine.ir.terms import OPAQUE, Graph, Signature, Term, Value, record
from rewrite_engine.language.applying import RuleFailed, outputs
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.query import Query
from rewrite_engine.limits import Limits, StopReason
from rewrite_engine.search.database import open_database
from rewrite_engine.search.egraph import APPLY_EAGER, EGraph, Step
from rewrite_engine.search.encoding import Encoder, load_graph
from rewrite_engine.search.index import Index
from rewrite_engine.search.joins import Joins, Search

_PROLIFIC = 1000
"""Matches in one round from which a rule may be stopped to leave room for the others."""
_SPARE_AXES = 1
"""Two permutes within the rank limit may meet only in a form past it, which is never extracted."""


class ENode(NamedTuple):
    signature: int
    children: tuple[int, ...]
    eclass: int


@dataclass
class Saturated:
    """An e-graph that holds `graph`, and how it came to be."""

    graph: Graph
    signatures: list[Signature] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)
    """By signature."""
    nodes: list[ENode] = field(default_factory=list)
    given: list[int] = field(default_factory=list)
    """For each node of the graph, its e-node."""
    replaced: set[int] = field(default_factory=set)
    """The e-nodes that a replacement rule has done away with."""
    makers: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """For a signature, the rules that first led to it."""
    removers: dict[int, str] = field(default_factory=dict)
    """For a signature, the first rule that did without it and computed nothing instead."""
    matches: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    answered: set[str] = field(default_factory=set)
    """The rules that gave an output for some match."""
    iterations: int = 0
    stop_reason: StopReason = StopReason.SATURATED
    stopped_rules: list[str] = field(default_factory=list)


def saturate(
    graph: Graph,
    queries: Sequence[Query],
    context: Context,
    limits: Limits,
    deadline: float,
    describe: Callable[[int], str],
) -> Saturated:
    """`describe` names a node of the graph, for error messages."""
    with open_database() as database:
        egraph = EGraph(database, limits.layouts)
        search = _Search(egraph, graph, queries, context, limits, describe)
        search.run(deadline)
        search.read_back()
    result = search.result
    # Its parts refer back to it. This frees them now, and leaves the cycle collector nothing.
    vars(search).clear()
    return result


class _Search:
    def __init__(
        self,
        egraph: EGraph,
        graph: Graph,
        queries: Sequence[Query],
        context: Context,
        limits: Limits,
        describe: Callable[[int], str],
    ) -> None:
        self.egraph = egraph
        self.context = context
        self.limits = limits
        self.describe = describe
        self.result = Saturated(graph)
        self.encoder = Encoder(egraph, self.intern)
        self.signature_ids: dict[Signature, int] = {}
        self.indexed = 0
        self.ranks: dict[Term, int] = {}
        self.credited: set[Term] = set()
        self.conversion_kinds = {
            name: i for i, name in enumerate(sorted(context.rules.conversions))
        }
        self.given_signatures = [self.intern(graph.signature(node)) for node in graph.nodes]
        self.given_count = len(self.result.signatures)
        wild = {q.rule.name for q in queries if not q.is_within(context.rules.conversions)}
        tame = {query.rule.name for query in queries} - wild
        self.joins = Joins(egraph, graph, load_graph(egraph, graph, self.given_signatures), tame)
        self.index = Index(self.joins, queries, context, self.place)

    def intern(self, signature: Signature) -> int:
        number = self.signature_ids.setdefault(signature, len(self.signature_ids))
        if number == len(self.result.signatures):
            self.result.signatures.append(signature)
        return number

    def run(self, deadline: float) -> None:
        result, limits = self.result, self.limits
        node_limit = limits.node_limit(len(result.graph.nodes))
        while self.index_new_signatures(deadline):
            if not (is_last := result.iterations == limits.iterations):
                self.answer_all(self.joins.eager_questions(), deadline)
                if not self.index_new_signatures(deadline):
                    break
            step = self.egraph.step(is_last)
            if step.is_crowded:
                result.stop_reason = result.stop_reason.joined(StopReason.LAYOUT_LIMIT)
            pending = self.count_matches(step)
            if not self.joins.extend(step) and not pending and not step.changed:
                return
            if step.size > node_limit:
                result.stop_reason = StopReason.NODE_LIMIT
                return
            if pending and is_last:
                result.stop_reason = StopReason.ITERATION_LIMIT
                return
            result.iterations += bool(pending)
            self.stop_prolific_rules(pending, room=node_limit - step.size)
            self.answer_all(step.questions, deadline)
        result.stop_reason = StopReason.TIME_LIMIT

    def answer_all(self, questions: list[tuple[int, ...]], deadline: float) -> None:
        """In an order of our own, since the numbers of the searches depend on earlier calls."""
        asked = {n: [*own] for n, own in itertools.groupby(sorted(questions), itemgetter(0))}
        for number, search in self.joins.searches.items():
            if number in asked and search.query.rule.name not in self.result.stopped_rules:
                for question in asked[number]:
                    if time.monotonic() > deadline:
                        return
                    self.answer(search, question[1 : 1 + len(search.ports)])

    def count_matches(self, step: Step) -> Counter[str]:
        pending: Counter[str] = Counter()
        for search in self.joins.searches.values():
            if count := step.matches.get(search.counter):
                pending[search.query.rule.name] += count
        for name in self.result.stopped_rules:
            del pending[name]
        self.result.matches.update(pending)
        return pending

    def stop_prolific_rules(self, pending: Counter[str], room: int) -> None:
        """Rules among conversions match often but add little; `Limits.layouts` bounds those."""
        for name, count in pending.items():
            if count < max(_PROLIFIC, room // 4):
                continue
            own = [s.query for s in self.joins.searches.values() if s.query.rule.name == name]
            if not all(query.is_within(self.context.rules.conversions) for query in own):
                self.result.stopped_rules.append(name)
                self.result.stop_reason = StopReason.MATCH_LIMIT
                self.joins.withdraw(name)

    def index_new_signatures(self, deadline: float) -> bool:
        """Tells the e-graph which sites each new signature fits. False if time ran out."""
        signatures = self.result.signatures
        while time.monotonic() < deadline:
            if self.indexed == len(signatures):
                self.joins.start_queries()
                return True
            op, operands, type = signature = signatures[self.indexed]
            if op.variant != OPAQUE:
                if (kind := self.conversion_kinds.get(op.name)) is not None:
                    source = tuple([operand.shape for operand in operands])
                    self.egraph.add_conversion(self.indexed, kind, source, type.shape in source)
                self.index.add(self.indexed, signature)
            self.indexed += 1
        return False

    def answer(self, search: Search, key: tuple[int, ...]) -> None:
        query, ports, hits, _ = search
        if hits.phase == APPLY_EAGER and key[0] in ports[0].fits:
            return
        rule, result = query.rule, self.result
        bindings, signatures = self.index.match(ports, key)
        if bindings is None:
            return
        result.calls[rule.name] += 1
        types = []
        for root, site in query.placed_roots:
            types.append(
                (bindings[root] if site is None else result.signatures[signatures[site]]).type
            )
        try:
            found = outputs(query, bindings, types, self.context)
        except RuleFailed as error:
            raise error.at(rule, self.place(signatures[0])) from error.__cause__
        first_new = len(result.signatures)
        for _, values in found:
            if self.is_too_high(values, signatures):
                result.stop_reason = result.stop_reason.joined(StopReason.RANK_LIMIT)
                continue
            result.answered.add(rule.name)
            for (root, site), value in zip(query.placed_roots, values, strict=True):
                if site is None:
                    self.encoder.add_equality(hits, key, bindings[root], value)
                    continue
                self.encoder.add_equality(hits, key, root, value)
                if rule.replace:
                    self.encoder.add_replacement(hits, key, root, signatures[site])
                self.credit(rule.name, signatures[site], value)
        for number in range(first_new, len(result.signatures)):
            result.makers[number] = self.makers(number, rule.name, signatures)

    def makers(self, number: int, rule: str, matched: Sequence[int]) -> tuple[str, ...]:
        """A new op is the work of this rule, and of those that made the matched op of its name."""
        signatures, makers = self.result.signatures, self.result.makers
        name = signatures[number].op.name
        if name in self.conversion_kinds:
            return (rule,)
        earlier = [m for s in matched if signatures[s].op.name == name for m in makers.get(s, ())]
        return tuple(dict.fromkeys([*earlier, rule]))

    def is_too_high(self, values: Sequence[Value], matched: Sequence[int]) -> bool:
        """Whether an output's rank is well past the limit, and past all that it matched."""
        if (rank := self.highest_rank(values)) <= self.limits.rank + _SPARE_AXES:
            return False
        signatures = [self.result.signatures[number] for number in matched]
        return all(rank > len(type.shape) for s in signatures for type in (s.type, *s.operands))

    def highest_rank(self, values: Sequence[Value]) -> int:
        highest = 0
        for value in values:
            while type(value) is Term and len(value.operands) == 1:
                if len(value.type.shape) > highest:
                    highest = len(value.type.shape)
                value = value.operands[0]
            if type(value) is Term:
                # Each operand of a long `cat` is answered with the same term.
                if value not in self.ranks:
                    self.ranks[value] = max(value.rank, self.highest_rank(value.operands))
                highest = max(highest, self.ranks[value])
        return highest

    def credit(self, rule: str, root: int, output: Value) -> None:
        """Notes a rule that removes an op, or that builds one of a kind that the graph has."""
        while type(output) is Term and output.op.name in self.conversion_kinds:
            output = output.operands[0]
        if type(output) is Term:
            if output not in self.credited:
                self.credited.add(output)
                number = self.intern(output.signature())
                if number < self.given_count:
                    self.result.makers.setdefault(number, (rule,))
        elif root < self.given_count:
            self.result.removers.setdefault(root, rule)

    def place(self, signature: int) -> str:
        """A node of the graph that has this signature, or else the op that the rules derived."""
        term = self.result.signatures[signature].term()
        if signature >= self.given_count:
            return f"the derived term {term}"
        node = self.result.graph.nodes[self.given_signatures.index(signature)]
        return f"node {self.describe(node.origin)}, {term}"

    def read_back(self) -> None:
        result, contents = self.result, self.egraph.read()
        classes = [contents.refs[index] for index in range(len(result.graph.nodes))]
        numbers: dict[ENode, int] = {}
        # The graph's own nodes come first, which makes the order, and so ties, repeatable.
        for node, signature, eclass in zip(
            result.graph.nodes, self.given_signatures, classes, strict=True
        ):
            enode = ENode(signature, tuple([classes[i] for i in node.inputs]), eclass)
            result.given.append(numbers.setdefault(enode, len(numbers)))
        arities = [-1 if s.op.variant == OPAQUE else len(s.operands) for s in result.signatures]
        for signature, top, eclass in contents.nodes:
            if (arity := arities[signature]) >= 0:
                children = (top,) if arity == 1 else contents.operands(top, arity)
                enode = record(ENode, (signature, children, eclass))
                number = numbers.setdefault(enode, len(numbers))
                if contents.marked and (signature, top) in contents.marked:
                    result.replaced.add(number)
        result.nodes = list(numbers)

"""Growing the e-graph: egglog finds and applies matches, and Python answers each key once."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

from rewrite_engine.ir.terms import OPAQUE, Graph, record
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.query import Query
from rewrite_engine.language.query import queries as queries_of
from rewrite_engine.language.rule import Rule
from rewrite_engine.layouts.spelling import PERMUTE, rearranges
from rewrite_engine.limits import Limits, StopReason
from rewrite_engine.search.additions import Additions
from rewrite_engine.search.applier import Applier
from rewrite_engine.search.database import open_database
from rewrite_engine.search.egraph import Contents, EGraph, Step
from rewrite_engine.search.encoding import Encoder
from rewrite_engine.search.index import Index
from rewrite_engine.search.joins import Joins
from rewrite_engine.search.rearrangements import Rearrangements, are_searched_for
from rewrite_engine.search.saturated import ENode, Match, Saturated
from rewrite_engine.search.signatures import Signatures

_PROLIFIC = 1000
"""Matches in one round from which a rule may be stopped to leave room for the others."""
_QUIET = 32
"""Steps in a row with no question, after which egglog runs alone"""
_SPRINT = 256
"""for so many rounds at a time."""


def search(
    graph: Graph,
    rules: Sequence[Rule],
    context: Context,
    limits: Limits,
    deadline: float,
    describe: Callable[[int], str],
    goal: Sequence[tuple[int, int]] = (),
) -> Saturated:
    """The rules that read the graph, and then `saturate`."""
    compiled, additions = queries_of(rules), Additions(graph, context, limits.rank)
    additions.find(compiled, deadline, describe, "")
    return saturate(additions, compiled, context, limits, deadline, describe, goal=goal)


def saturate(
    additions: Additions,
    queries: Sequence[Query],
    context: Context,
    limits: Limits,
    deadline: float,
    describe: Callable[[int], str],
    watched: str = "",
    goal: Sequence[tuple[int, int]] = (),
) -> Saturated:
    """`describe` names a node of the graph. The `watched` rule's matches are kept, whole or not.

    The search ends early once the nodes of each pair in `goal` are equal.
    """
    queries = [query for query in queries if query.rule not in additions.withdrawn]
    with open_database() as database:
        egraph = EGraph(database, limits.layouts)
        runner = _Runner(egraph, additions.given.graph, queries, context, limits, describe, watched)
        runner.load(additions)
        runner.run(deadline, goal)
        runner.read_back(egraph.read())
    result = runner.result
    # Its parts refer back to it. This frees them now, and leaves the cycle collector nothing.
    vars(runner).clear()
    return result


class _Runner:
    def __init__(
        self,
        egraph: EGraph,
        graph: Graph,
        queries: Sequence[Query],
        context: Context,
        limits: Limits,
        describe: Callable[[int], str],
        watched: str,
    ) -> None:
        self.egraph = egraph
        self.context = context
        self.limits = limits
        self.describe = describe
        self.signatures = signatures = Signatures()
        self.given = [signatures.number(graph.signature(node)) for node in graph.nodes]
        self.given_count = len(signatures)
        self.rearrangements = layouts = (
            Rearrangements(egraph, signatures, queries, context)
            if are_searched_for(queries)
            else None
        )
        self.result = Saturated(graph, signatures, layouts is None, layouts.maps if layouts else {})
        self.conversion_kinds = {
            name: i for i, name in enumerate(sorted(context.rules.conversions))
        }
        self.encoder = encoder = Encoder(egraph, signatures, layouts)
        self.indexed = 0
        self.index = Index(egraph, signatures, layouts, context, self.place)
        self.applier = Applier(self.result, self.index, encoder, context, limits.rank, self.place)
        if any(query.rule.replace for query in queries):
            egraph.declare_table("replaced", ["i64", "E"])
        searched = [query for query in queries if not query.rule.reads_graph]
        self.joins = Joins(egraph, self.index, searched, watched)

    def load(self, additions: Additions) -> None:
        result, count, whole = self.result, len(self.given), additions.graph
        self.additions, result.stop_reason = additions, additions.stop_reason
        result.is_regrouped = bool(additions.withdrawn)
        result.matches.update(additions.matches)
        result.answered |= dict.fromkeys(additions.matches)
        result.calls.update(additions.calls)
        added = [self.signatures.derive(whole.signature(node)) for node in additions.nodes]
        for number, node in zip(added, additions.nodes, strict=True):
            result.makers.setdefault(number, node.rules)
        for position, rule in additions.removers.items():
            result.removers.setdefault(self.given[position], rule)
        if self.rearrangements:
            self.rearrangements.name_shapes(*added)
        refs, tops = self.encoder.load(whole, self.given + added, additions.equal)
        self.refs = refs[:count]
        self.joins.load_facts(result.graph, self.given, self.refs, tops[:count])

    def run(self, deadline: float, goal: Sequence[tuple[int, int]]) -> None:
        result, limits = self.result, self.limits
        reached = self.egraph.await_equal([(self.refs[a], self.refs[b]) for a, b in goal])
        node_limit = limits.node_limit(len(result.graph.nodes))
        quiet: list[Step] = []
        while self.index_new_signatures(deadline):
            self.joins.extend()
            step = self.egraph.step()
            if step.is_crowded:
                result.stop_reason = result.stop_reason.joined(StopReason.LAYOUT_LIMIT)
            pending = self.count_matches(step.matches)
            if step.matches.get(reached) or not (self.joins.note(step) or pending or step.changed):
                return
            if step.size > node_limit:
                result.stop_reason = StopReason.NODE_LIMIT
                return
            if pending and result.iterations == limits.iterations:
                result.stop_reason = StopReason.ITERATION_LIMIT
                return
            result.iterations += bool(pending)
            self.stop_prolific_rules(pending, room=node_limit - step.size)
            if step.questions:
                self.answer_all(step.questions, deadline)
            quiet = [] if step.questions else [*quiet[1 - _QUIET :], step]
            if len(quiet) == _QUIET and limits.iterations is None:
                self.sprint(quiet)
        result.stop_reason = StopReason.TIME_LIMIT

    def sprint(self, steps: list[Step]) -> None:
        """Goes on with the few rules that these steps used, which have asked nothing new.

        That is a permute on its way down a long chain, one op a round. Users' rules stay out:
        one might explode, and nothing can stop egglog.
        """
        used = {rule for step in steps for rule, count in step.matches.items() if count}
        used -= {rule for rule, query in self.joins.counters.items() if not query.rule.is_built_in}
        matches = self.egraph.sprint(used, _SPRINT)
        self.result.iterations += _SPRINT * bool(self.count_matches(matches))

    def index_new_signatures(self, deadline: float) -> bool:
        """Tells the e-graph which p-nodes each new signature fits. False if time ran out."""
        signatures, index, layouts = self.signatures, self.index, self.rearrangements
        while time.monotonic() < deadline:
            if (number := self.indexed) == len(signatures):
                return True
            self.indexed += 1
            op, operands, type = signature = signatures[number]
            if op.variant == OPAQUE:
                continue
            if layouts and rearranges(op):
                if op.name == PERMUTE and number not in layouts.maps:
                    layouts.add_permute(number, signature)
            elif (kind := self.conversion_kinds.get(op.name)) is not None:
                source = tuple([operand.shape for operand in operands])
                self.egraph.add_conversion(number, kind, source, type.shape in source)
            index.add(number)
        return False

    def count_matches(self, matches: dict[str, int]) -> Counter[str]:
        pending: Counter[str] = Counter()
        for counter, query in self.joins.counters.items():
            if (count := matches.get(counter)) and query.rule.name not in self.result.stopped_rules:
                pending[query.rule.name] += count
        self.result.matches.update(pending)
        return pending

    def stop_prolific_rules(self, pending: Counter[str], room: int) -> None:
        """Rules among conversions match often but add little; `Limits.layouts` bounds those."""
        for name, count in pending.items():
            if count < max(_PROLIFIC, room // 4):
                continue
            own = [query for query in self.joins.counters.values() if query.rule.name == name]
            if not all(query.is_within(self.context.rules.conversions) for query in own):
                self.result.stopped_rules.append(name)
                self.result.stop_reason = StopReason.MATCH_LIMIT
                self.joins.withdraw(name)

    def answer_all(self, questions: list[tuple[int, ...]], deadline: float) -> None:
        """In an order of our own, since the numbers of the queries depend on earlier calls."""
        asked = {n: [*own] for n, own in itertools.groupby(sorted(questions), itemgetter(0))}
        if (layouts := self.rearrangements) and layouts.question in asked:
            layouts.answer([question[1:] for question in asked[layouts.question]])
        for query, number in self.joins.numbers.items():
            if number in asked and query.rule.name not in self.result.stopped_rules:
                for question in asked[number]:
                    if time.monotonic() > deadline:
                        return
                    self.applier.answer(query, question[: 1 + len(query.pnodes)])

    def place(self, signature: int) -> str:
        """A node of the graph that has this signature, or else the op that the rules derived."""
        term = self.signatures[signature].term()
        if signature >= self.given_count:
            return f"the derived term {term}"
        node = self.result.graph.nodes[self.given.index(signature)]
        return f"node {self.describe(node.origin)}, {term}"

    def read_back(self, contents: Contents) -> None:
        result, signatures, layouts = self.result, self.signatures, self.rearrangements
        classes = contents.classes(self.refs)
        result.given = [
            record(ENode, (number, tuple(map(classes.__getitem__, node.inputs)), eclass))
            for node, number, eclass in zip(result.graph.nodes, self.given, classes, strict=True)
        ]
        # An e-node whose signature no output has is one of the graph's own.
        found = contents.nodes(signatures.derived | result.maps.keys())
        nodes = [
            record(ENode, (number, contents.operands(top, len(signatures[number][1])), eclass))
            for number, top, eclass in found
        ]
        given = set(result.given)
        result.made = [node for node in nodes if node not in given]
        result.edges = [node for node in nodes if node[0] in result.maps]
        if replaced := set(contents.rows("replaced", 1)):
            result.replaced = {
                n for n, row in zip(nodes, found, strict=True) if row[:2] in replaced
            }
        result.replaced.update(map(result.given.__getitem__, self.additions.replaced))
        for number, edge in layouts.spelled.items() if layouts else ():
            if edge in result.removers:
                result.removers.setdefault(number, result.removers[edge])
        for query in self.joins.numbers:
            if query.rule.name == self.joins.watched:
                result.watched += self.matches(query, contents)
        for query, count, bindings in self.additions.watched:
            matched = [result.given[bindings[p.owner].position] for p in query.pnodes[:count]]
            result.watched.append(Match(query, matched, [bindings] * len(matched), bindings))

    def matches(self, query: Query, contents: Contents) -> Iterator[Match]:
        """Whole or not."""
        index = self.index
        for count in range(1, len(query.pnodes) + 1):
            for number, *row in contents.rows(f"matches{count}_", 1 + count):
                key, values, tops = row[:count], row[count::2], row[count + 1 :: 2]
                if (
                    number == self.joins.numbers[query]
                    and (bindings := index.bindings(query, key)) is not None
                ):
                    nodes = []
                    for own, value, top in zip(key, values, tops, strict=True):
                        signature = index.keys[own][0]
                        arity = len(self.signatures[signature].operands)
                        nodes.append(
                            ENode(
                                signature,
                                contents.operands(top, arity),
                                *contents.operands(value, 1),
                            )
                        )
                    fits = [index.fit(*pair) for pair in zip(query.pnodes, key, strict=False)]
                    yield Match(query, nodes, fits, bindings)

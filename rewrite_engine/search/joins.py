"""Queries as chains of egglog rules that each join two tables.

egglog plans a longer join as a tree and works out its inner nodes anew at every iteration. A join
of two tables costs only what has changed in them. Queries share the joins that they begin with.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rewrite_engine.ir.terms import Graph
from rewrite_engine.language.query import Query
from rewrite_engine.search.egraph import ASK, EGraph, Step, inserting, numbered
from rewrite_engine.search.index import Index, Kind, Wiring, mark

_cached = functools.lru_cache(maxsize=1 << 12)


class _Atom(NamedTuple):
    """A table with a variable for each column. The name of an integer begins with `k` or `i`."""

    table: str
    variables: tuple[str, ...]

    def __str__(self) -> str:
        return f"({self.table} {' '.join(self.variables)})"


@dataclass(eq=False)
class _Prefix:
    """The first p-nodes of a query, joined in one of the ways in which they are wired."""

    query: Query
    wirings: tuple[Wiring, ...] = ()
    atom: _Atom | None = None
    continued: set[Wiring] = field(default_factory=set)


def matches_atom(query: str, count: int, classes: Sequence[str]) -> str:
    """A match of so many p-nodes: its query, a key for each, and each one's value and operands."""
    return f"(matches{count}_ {query} {' '.join([*numbered('k', count), *classes])})"


class Joins:
    def __init__(
        self, egraph: EGraph, index: Index, queries: Sequence[Query], watched: str
    ) -> None:
        """The matches of the `watched` rule are kept even where they stop short."""
        self.egraph = egraph
        self.index = index
        self.watched = watched
        self.numbers: dict[Query, int] = {}
        """Of the queries that have begun, in that order. Their questions begin with these."""
        self.counters: dict[str, Query] = {}
        """By the egglog rule that finds its matches."""
        self._kinds: dict[Query, list[Kind]] = {}
        self._idle = list(queries)
        self._prefixes: list[_Prefix] = []
        self._fillers: dict[str, str] = {}
        """By the table of a join: the egglog rule that fills it."""
        self._filled: set[str] = set()

    def load_facts(
        self, graph: Graph, signatures: list[int], refs: list[int], tops: list[int]
    ) -> None:
        """What only the graph as it was given can say, if a query asks."""
        pnodes = [pnode for query in self._idle for pnode in query.pnodes]
        if any(pnode.is_repeated for pnode in pnodes):
            self._add_fact("given", list(zip(signatures, tops, strict=True)))
        if any(pnode.needs_single_user for pnode in pnodes):
            tags, outputs = self.index.signatures.tags, set(graph.outputs)
            lone = [i for i, own in enumerate(graph.users()) if len(own) + (i in outputs) == 1]
            self._add_fact("single", [(tags[graph.nodes[i].type.shape], refs[i]) for i in lone])

    def _add_fact(self, table: str, rows: list[tuple[int, int]]) -> None:
        relation = self.egraph.relation(table, 2)
        relation.rows += [number for row in rows for number in row]
        self.egraph.declare_table(table, ["i64", "E"])
        action = inserting(f"({table} i (Ref id))")
        self.egraph.run_once(self.egraph.add_rule(None, relation("i", "id"), action))

    def note(self, step: Step) -> bool:
        """True if a table has its first rows, so that joins that waited for it may follow."""
        new = {
            table for table, rule in self._fillers.items() if step.matches.get(rule)
        } - self._filled
        self._filled |= new
        self.index.has_news |= bool(new)
        return bool(new)

    def extend(self) -> None:
        """Compiling is dear. A query waits until all its p-nodes fit, and a join for its rows."""
        while self.index.has_news:
            self.index.has_news = False
            self._idle = [query for query in self._idle if not self._begin(query)]
            for prefix in self._prefixes:
                if len(prefix.wirings) < 2 or (prefix.atom and prefix.atom.table in self._filled):
                    for wiring in self._kinds[prefix.query][len(prefix.wirings)].tables:
                        if wiring not in prefix.continued:
                            prefix.continued.add(wiring)
                            self._continue(prefix, wiring)

    def _begin(self, query: Query) -> bool:
        if not self.index.has_ops(query) and query.rule.name != self.watched:
            return False
        if query not in self._kinds:
            self._kinds[query] = [self.index.kind(query, pnode) for pnode in query.pnodes]
        # The last is mostly the rarest: the op at the bottom, or the one that is `given`.
        for kind in reversed(self._kinds[query]):
            if not kind.is_wanted:
                self.index.want(kind)
            if not kind.tables and query.rule.name != self.watched:
                return False
        number = self.egraph.number((query.rule.name, query.pnodes[0].kind))
        while number in self.numbers.values():
            number = self.egraph.number((number,))
        self.numbers[query] = number
        self._prefixes.append(_Prefix(query))
        return True

    def _continue(self, prefix: _Prefix, wiring: Wiring) -> None:
        query, wirings = prefix.query, (*prefix.wirings, wiring)
        count, number = len(wirings), str(self.numbers[query])
        if not _agree(query, wirings):
            return
        table = self.index.table(self._kinds[query][count - 1], wiring)
        atoms = (*filter(None, [prefix.atom]), _Atom(table, _variables(query, count - 1, wiring)))
        body, is_whole = " ".join(map(str, atoms)), count == len(query.pnodes)
        roots = [variable("v", pnode.owner) for pnode in query.pnodes[:count] if pnode.is_root]
        # Two roots are two nodes.
        pairs = itertools.combinations(roots, 2) if is_whole else ()
        body += "".join([f" (!= {a} {b})" for a, b in pairs])
        if is_whole or query.rule.name == self.watched:
            self.egraph.declare_table(f"matches{count}_", ["i64"] * (1 + count) + ["E"] * 2 * count)
            action = inserting(matches_atom(number, count, _classes(query, count)))
            asking = self.egraph.asking([number, *numbered("k", count)]) if is_whole else ""
            counter = self.egraph.add_rule(max(1, count - 1), body, f"{action} {asking}")
            if is_whole:
                self.counters[counter] = query
                return
        joined = (
            self._join(atoms, _columns(query, count, atoms), count - 1) if count > 1 else atoms[0]
        )
        self._prefixes.append(_Prefix(query, wirings, joined))

    def _join(self, atoms: tuple[_Atom, ...], columns: tuple[str, ...], stage: int) -> _Atom:
        names = [name for atom in atoms for name in atom.variables]
        key = (
            *[atom.table for atom in atoms],
            *map(names.index, names),
            None,
            *map(names.index, columns),
        )
        joined = _Atom(f"join{self.egraph.number(key)}_", columns)
        if joined.table not in self._fillers:
            self.egraph.declare_table(
                joined.table, ["i64" if n[0] in "ki" else "E" for n in columns]
            )
            body = " ".join(map(str, atoms))
            self._fillers[joined.table] = self.egraph.add_rule(stage, body, inserting(str(joined)))
        return joined

    def withdraw(self, rule: str) -> None:
        """Forgets the rule's matches that are not applied yet, and all that it finds from now."""
        self._idle = [query for query in self._idle if query.rule.name != rule]
        self._prefixes = [prefix for prefix in self._prefixes if prefix.query.rule.name != rule]
        for query in dict.fromkeys(self.counters.values()):
            if query.rule.name == rule:
                count = len(query.pnodes)
                atom = matches_atom(str(self.numbers[query]), count, numbered("e", 2 * count))
                self.egraph.run_once(self.egraph.add_rule(ASK, atom, f"(delete {atom})"))


@_cached
def variable(prefix: str, name: str, item: int | None = None) -> str:
    """The egglog variable for a rule's, whose own name may be any text."""
    return f"{prefix}{name.encode().hex()}_{'' if item is None else f'{item}_'}"


@_cached
def _variables(query: Query, position: int, wiring: Wiring) -> tuple[str, ...]:
    """For the columns of a p-node's table."""
    pnode = query.pnodes[position]
    tags = [variable("i", name) for name in (pnode.owner, *pnode.linked)]
    if pnode.pattern.takes_any_shape:
        for column in (0, *[1 + linked for linked, _ in wiring]):
            tags[column] = f"iloose{position}_{column}_"
    links = [variable("v", pnode.linked[linked], item) for linked, item in wiring]
    return *mark(pnode), f"k{position}_", *tags, variable("v", pnode.owner), f"a{position}_", *links


@_cached
def _classes(query: Query, count: int) -> list[str]:
    """The value and the operands of each of the first p-nodes."""
    pairs = [(variable("v", pnode.owner), f"a{i}_") for i, pnode in enumerate(query.pnodes[:count])]
    return [name for pair in pairs for name in pair]


@_cached
def _columns(query: Query, count: int, atoms: tuple[_Atom, ...]) -> tuple[str, ...]:
    """What the join of the first p-nodes must keep, for the match and for the later p-nodes."""
    later = {
        variable("", n) for pnode in query.pnodes[count:] for n in (pnode.owner, *pnode.linked)
    }
    kept = {*_classes(query, count), *numbered("k", count)}
    names = dict.fromkeys(name for atom in atoms for name in atom.variables)
    return tuple([n for n in names if n in kept or f"{n[1:].partition('_')[0]}_" in later])


@_cached
def _agree(query: Query, wirings: tuple[Wiring, ...]) -> bool:
    """Whether each shared variable has tensors in the same places at all its p-nodes."""
    places: dict[str, set[int | None]] = {}
    for pnode, wiring in zip(query.pnodes, wirings, strict=False):
        for position, name in enumerate(pnode.linked):
            own = {item for linked, item in wiring if linked == position}
            if places.setdefault(name, own) != own:
                return False
    return True

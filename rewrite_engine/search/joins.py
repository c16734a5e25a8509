"""Queries as chains of egglog rules that each join two tables.

egglog plans a longer join as a tree and works out its inner nodes anew at every iteration. A join
of two tables costs only what has changed in them. Queries share the joins that they begin with.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rewrite_engine.ir.terms import Graph
from rewrite_engine.language.query import Query, Site
from rewrite_engine.search.egraph import ASK, EGraph, Step, inserting, numbered
from rewrite_engine.search.index import Fits, Index, Wiring


class _Atom(NamedTuple):
    """A table with a variable for each column. The name of an integer begins with `k` or `i`."""

    table: str
    variables: tuple[str, ...]
    filler: str = ""
    """The egglog rule that fills it."""

    def __str__(self) -> str:
        return f"({self.table} {' '.join(self.variables)})"


@dataclass(eq=False)
class _Prefix:
    """The first sites of a query, joined in one of the ways in which they are wired."""

    query: Query
    wirings: tuple[Wiring, ...] = ()
    atom: _Atom | None = None
    continued: set[Wiring] = field(default_factory=set)


def matches_atom(query: str, count: int, classes: Sequence[str]) -> str:
    """A match of so many sites: its query, a key for each, and each one's value and operands."""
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
        self._fits = {q: [index.fits(q, site) for site in q.sites] for q in queries}
        self._idle = list(queries)
        self._prefixes: list[_Prefix] = []
        self._matched: set[str] = set()
        self._tables: dict[Hashable, _Atom] = {}

    def load_facts(
        self, graph: Graph, signatures: list[int], refs: list[int], tops: list[int]
    ) -> None:
        """What only the graph as it was given can say, if a query asks."""
        sites = [site for query in self._fits for site in query.sites]
        if any(site.is_repeated for site in sites):
            self._add_fact("given", list(zip(signatures, tops, strict=True)))
        if any(site.needs_single_user for site in sites):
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
        new = {name for name, count in step.matches.items() if count} - self._matched
        self._matched |= new
        is_awaited = any(p.atom and p.atom.filler in new for p in self._prefixes if p.wirings[1:])
        self.index.has_news |= is_awaited
        return is_awaited

    def extend(self) -> None:
        """Compiling is dear. So a query waits until all its sites fit, and a join for its rows."""
        while self.index.has_news:
            self.index.has_news = False
            self._idle = [query for query in self._idle if not self._begin(query)]
            for prefix in self._prefixes:
                if len(prefix.wirings) < 2 or (prefix.atom and prefix.atom.filler in self._matched):
                    for wiring in self._fits[prefix.query][len(prefix.wirings)].tables:
                        if wiring not in prefix.continued:
                            prefix.continued.add(wiring)
                            self._continue(prefix, wiring)

    def _begin(self, query: Query) -> bool:
        # The last site is mostly the rarest: the op at the bottom, or the one that is `given`.
        for fits in reversed(self._fits[query]):
            if not fits.is_wanted:
                self.index.want(fits)
            if not fits.tables and query.rule.name != self.watched:
                return False
        number = self.egraph.number((query.rule.name, query.sites[0].kind))
        while number in self.numbers.values():
            number = self.egraph.number((number,))
        self.numbers[query] = number
        self._prefixes.append(_Prefix(query))
        return True

    def _continue(self, prefix: _Prefix, wiring: Wiring) -> None:
        query, wirings = prefix.query, (*prefix.wirings, wiring)
        sites, count = query.sites, len(wirings)
        if not _agree(sites, wirings):
            return
        variables = _variables(query, count - 1, wiring)
        atoms = [
            *filter(None, [prefix.atom]),
            self._site(self._fits[query][count - 1], wiring, variables),
        ]
        body = " ".join(map(str, atoms))
        classes = [
            name
            for i, site in enumerate(sites[:count])
            for name in (variable("v", site.owner), f"a{i}_")
        ]
        if count == len(sites) or query.rule.name == self.watched:
            number = str(self.numbers[query])
            self.egraph.declare_table(f"matches{count}_", ["i64"] * (1 + count) + ["E"] * 2 * count)
            action = inserting(matches_atom(number, count, classes))
            if count == len(sites):
                action += self.egraph.asking([number, *numbered("k", count)])
                self.counters[self.egraph.add_rule(count, body, action)] = query
                return
            self.egraph.add_rule(count, body, action)
        if prefix.atom is None:
            self._prefixes.append(_Prefix(query, wirings, atoms[0]))
            return
        names = list(dict.fromkeys(name for atom in atoms for name in atom.variables))
        later = {variable("", n) for site in sites[count:] for n in (site.owner, *site.linked)}
        kept = {*classes, *numbered("k", count)}
        columns = tuple([n for n in names if n in kept or f"{n[1:].partition('_')[0]}_" in later])
        key = [(atom.table, *map(names.index, atom.variables)) for atom in atoms]
        joined = self._table((*key, *map(names.index, columns)), columns, count, body, columns)
        self._prefixes.append(_Prefix(query, wirings, joined))

    def _site(self, fits: Fits, wiring: Wiring, variables: tuple[str, ...]) -> _Atom:
        """The e-nodes that fit a site: key, tags, value, operands and linked operands."""
        tags, count = numbered("i", 1 + len(fits.site.linked)), len(wiring.links)
        places = numbered("place", 0 if wiring.is_unary else count)
        body = fits.tables[wiring]("s", "k", *tags, *places)
        body += " (view v s a)" if wiring.is_view else " (= v (Node s a))"
        body += (
            " (given s a)" * fits.site.is_repeated + " (single i0_ v)" * fits.site.needs_single_user
        )
        links = [f"(At a {place})" for place in places] or ["a"] * count
        return self._table(
            (fits.site.kind, wiring), variables, 0, body, ["k", *tags, "v", "a", *links]
        )

    def _table(
        self, key: Hashable, variables: tuple[str, ...], stage: int, body: str, row: Sequence[str]
    ) -> _Atom:
        if key not in self._tables:
            table = f"join{self.egraph.number(('join', key))}_"
            self.egraph.declare_table(table, ["i64" if n[0] in "ki" else "E" for n in variables])
            filler = self.egraph.add_rule(stage, body, inserting(f"({table} {' '.join(row)})"))
            self._tables[key] = _Atom(table, (), filler)
        return self._tables[key]._replace(variables=variables)

    def withdraw(self, rule: str) -> None:
        """Forgets the rule's matches that are not applied yet, and all that it finds from now."""
        self._idle = [query for query in self._idle if query.rule.name != rule]
        self._prefixes = [prefix for prefix in self._prefixes if prefix.query.rule.name != rule]
        for query in dict.fromkeys(self.counters.values()):
            if query.rule.name == rule:
                count = len(query.sites)
                atom = matches_atom(str(self.numbers[query]), count, numbered("e", 2 * count))
                self.egraph.run_once(self.egraph.add_rule(ASK, atom, f"(delete {atom})"))


def variable(prefix: str, name: str, item: int | None = None) -> str:
    """The egglog variable for a rule's, whose own name may be any text."""
    return f"{prefix}{name.encode().hex()}_{'' if item is None else f'{item}_'}"


def _variables(query: Query, position: int, wiring: Wiring) -> tuple[str, ...]:
    site = query.sites[position]
    tags = [variable("i", name) for name in (site.owner, *site.linked)]
    if site.pattern.takes_any_shape:
        for linked, _ in wiring.links:
            tags[1 + linked] = f"iloose{position}_"
    links = [variable("v", site.linked[linked], item) for linked, item in wiring.links]
    return f"k{position}_", *tags, variable("v", site.owner), f"a{position}_", *links


def _agree(sites: Sequence[Site], wirings: Sequence[Wiring]) -> bool:
    """Whether each shared variable has tensors in the same places at all its sites."""
    places: dict[str, set[int | None]] = {}
    for site, wiring in zip(sites, wirings, strict=False):
        for position, name in enumerate(site.linked):
            own = {item for linked, item in wiring.links if linked == position}
            if places.setdefault(name, own) != own:
                return False
    return True

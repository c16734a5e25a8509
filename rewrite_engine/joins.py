"""Queries as networks of egglog rules that each join two tables.

egglog plans a longer join as a tree and works out its inner nodes anew at every iteration. A join
of two tables costs only what has changed in them. Queries share the joins that they begin with.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rewrite_engine.egraph import EGraph, Step, inserting
from rewrite_engine.language.matching import Link
from rewrite_engine.language.query import Query, Site
from rewrite_engine.terms import Graph


class Wiring(NamedTuple):
    """How a site's operands take part in a query."""

    links: tuple[Link, ...]
    is_direct: bool
    """Whether there is no operand to look for: none is linked, or there is only one."""
    keeps_operands: bool
    parameters: tuple[int, ...]
    """The positions of the linked variables that hold no tensor."""


@dataclass(eq=False, slots=True)
class Slot:
    """A kind of site, with one wiring."""

    number: int
    wiring: Wiring
    table: str
    rows: list[tuple[int, ...]]
    """Its number, a signature, a key, the linked operands' places and the linked parameters."""
    shapes: list[set[Hashable]]
    """Those that it has met: of its value, and of each linked operand."""


class _Atom(NamedTuple):
    """A table with a variable for each column. The name of an integer begins with `k` or `i`."""

    table: str
    variables: tuple[str, ...]
    stage: int = 0

    def __str__(self) -> str:
        if self.table in ("Node", "At"):
            return f"(= {self.variables[0]} ({self.table} {' '.join(self.variables[1:])}))"
        return f"({self.table} {' '.join(self.variables)})"


class _Unfinished(NamedTuple):
    """A query whose first sites are joined."""

    query: Query
    columns: dict[str, str]
    joined: _Atom
    rest: list[tuple[Site, Slot, tuple[str, ...]]]


@functools.cache
def value_variable(name: str) -> str:
    """The egglog variable for a rule's variable, whose own name may be any text."""
    return f"v{name.encode().hex()}_"


@functools.cache
def operands_variable(holder: str) -> str:
    return f"a{holder.encode().hex()}_"


def numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{index}_" for index in range(count)]


def _sorts(variables: Iterable[str]) -> list[str]:
    return ["i64" if name[0] in "ki" else "E" for name in variables]


class Joins:
    def __init__(self, egraph: EGraph, graph: Graph) -> None:
        self.egraph = egraph
        self.graph = graph
        self.queries: list[Query] = []
        """By number. A query has one for each way in which its sites are wired."""
        self.hits: dict[int, str] = {}
        """By number: the table of a query's matches, whose first columns are its key."""
        self._tables: dict[tuple[object, ...], str] = {}
        self._slot_numbers = itertools.count()
        self._waiting: dict[str, list[_Unfinished]] = defaultdict(list)
        self._matched: set[str] = set()
        self._withdrawn: set[str] = set()
        self._facts: set[str] = set()
        self._idle: list[tuple[Query, Sequence[Slot], list[list[set[Hashable]]]]] = []

    def new_slot(self, wiring: Wiring) -> Slot:
        width = 3 + len(wiring.links) * (not wiring.is_direct) + len(wiring.parameters)
        table = self.egraph.table("fit", width)
        shapes: list[set[Hashable]] = [set() for _ in range(1 + len(wiring.links))]
        return Slot(next(self._slot_numbers), wiring, table, self.egraph.rows[table], shapes)

    def add_query(self, query: Query, slots: Sequence[Slot]) -> None:
        bearers = defaultdict(list)
        for site, slot in zip(query.sites, slots, strict=True):
            names = [site.owner, *[_link_name(site, link) for link in slot.wiring.links]]
            for name, shapes in zip(names, slot.shapes, strict=True):
                bearers[name].append(shapes)
        if _agree(query.sites, slots):
            self._idle.append((query, slots, [sets for sets in bearers.values() if len(sets) > 1]))

    def start_queries(self) -> None:
        """Compiling a query is dear, so it waits until its sites have met tensors of one shape."""
        idle, self._idle = self._idle, []
        for query, slots, shared in idle:
            if all(set.intersection(*sets) for sets in shared):
                self._start(query, slots)
            else:
                self._idle.append((query, slots, shared))

    def _start(self, query: Query, slots: Sequence[Slot]) -> None:
        linked = [
            [_link_name(site, link) for link in slot.wiring.links]
            for site, slot in zip(query.sites, slots, strict=True)
        ]
        # What the table of matches holds: the name that outputs use, and the variable.
        columns: dict[str, str] = {}
        variables = []
        for index, (site, slot) in enumerate(zip(query.sites, slots, strict=True)):
            value, links = value_variable(site.owner), [*map(value_variable, linked[index])]
            operands = links[0] if slot.wiring.is_direct and links else f"operands{index}_"
            shared = [f"i{value_variable(site.linked[i])}" for i in slot.wiring.parameters]
            inner = [] if slot.wiring.is_direct else links
            variables.append((f"k{index}_", *shared, value, operands, *inner))
            if site.is_root or site.owner in site.exported:
                columns[value] = value
            if slot.wiring.keeps_operands:
                columns[operands_variable(site.holder)] = operands
            if site.is_root and query.rule.replace:
                columns[operands_variable(f"!{site.owner}")] = operands
        site, slot = query.sites[0], slots[0]
        if (
            len(slots) == 1
            and slot.wiring.is_direct
            and not (site.is_repeated or site.needs_single_user or slot.wiring.parameters)
        ):
            key, value, operands = variables[0]
            fit = _Atom(f"{slot.table} {slot.number}", ("is", key))
            self._finish(query, [fit, _Atom("Node", (value, "is", operands))], columns)
            return
        plan = [(query.sites[i], slots[i], variables[i]) for i in _connected_order(variables)]
        self._proceed(_Unfinished(query, columns, self._site(*plan[0]), plan[1:]))

    def _proceed(self, unfinished: _Unfinished) -> None:
        query, columns, joined, rest = unfinished
        if len(rest) <= 1:
            self._finish(query, [joined, *[self._site(*entry) for entry in rest]], columns)
            return
        later = {name for *_, variables in rest[1:] for name in variables}
        kept = later | set(columns.values()) | set(numbered("k", len(query.sites)))
        joined = self._join(joined, self._site(*rest[0]), kept)
        unfinished = _Unfinished(query, columns, joined, rest[1:])
        # The later sites are joined only once the earlier ones have matched: most never do.
        if joined.table in self._matched:
            self._proceed(unfinished)
        else:
            self._waiting[joined.table].append(unfinished)

    def extend(self, step: Step) -> bool:
        """Adds the joins that were waiting for this step's matches. True if there were any."""
        ready = [table for table in self._waiting if step.matches.get(table)]
        self._matched.update(name for name, count in step.matches.items() if count)
        for table in ready:
            for unfinished in self._waiting.pop(table):
                self._proceed(unfinished)
        return bool(ready)

    def _site(self, site: Site, slot: Slot, variables: tuple[str, ...]) -> _Atom:
        """The e-nodes that fit a site: key, parameters, value, operands and linked operands."""
        count = 0 if slot.wiring.is_direct else len(slot.wiring.links)
        places, links = numbered("ip", count), numbered("link", count)
        needs = [_Atom("At", (link, "a", place)) for link, place in zip(links, places, strict=True)]
        if site.is_repeated:
            needs.append(_Atom(self._given_nodes(), ("is", "a")))
        if site.needs_single_user:
            needs.append(_Atom(self._single_user_values(), ("v",)))
        shared = numbered("iq", len(slot.wiring.parameters))
        joined = _Atom(f"{slot.table} {slot.number}", ("is", "k", *places, *shared))
        for index, atom in enumerate([_Atom("Node", ("v", "is", "a")), *needs]):
            later = {name for need in needs[index:] for name in need.variables}
            joined = self._join(joined, atom, later | {"k", *shared, "v", "a", *links})
        return joined._replace(variables=variables)

    def _join(self, left: _Atom, right: _Atom, kept: set[str]) -> _Atom:
        names = list(dict.fromkeys(left.variables + right.variables))
        columns = tuple([name for name in names if name in kept])
        shape = (left.variables + right.variables, columns)
        key = (left.table, right.table, *[tuple(map(names.index, part)) for part in shape])
        stage = max(left.stage, right.stage)
        is_new = key not in self._tables
        joined = _Atom(
            self._tables.setdefault(key, f"join{len(self._tables)}_"), columns, stage + 1
        )
        if is_new:
            self.egraph.declare_table(joined.table, _sorts(columns))
            self._add_rule(joined.table, [left, right], inserting(str(joined)))
        return joined

    def _finish(self, query: Query, atoms: list[_Atom], columns: dict[str, str]) -> None:
        if query.rule.name in self._withdrawn:
            return
        number, key = len(self.queries), numbered("k", len(query.sites))
        self.queries.append(query)
        self.hits[number] = str(_Atom(f"hit{number}_", (*key, *columns)))
        hit = _Atom(f"hit{number}_", (*key, *columns.values()))
        self.egraph.declare_table(hit.table, _sorts(hit.variables))
        actions = f"{inserting(str(hit))} {self.egraph.asking([str(number), *key])}"
        self._add_rule(str(number), atoms, actions)

    def _add_rule(self, name: str, atoms: list[_Atom], actions: str) -> None:
        stage = self.egraph.stage(max(atom.stage for atom in atoms))
        body = " ".join(map(str, atoms))
        self.egraph.declare(f'(rule ({body}) ({actions}) :ruleset {stage} :name "{name}")')

    def withdraw(self, rule: str) -> None:
        """Forgets the rule's matches that are not applied yet, and all that it finds from now."""
        self._withdrawn.add(rule)
        for number, query in enumerate(self.queries):
            if query.rule.name == rule:
                hit = self.hits[number]
                self.egraph.declare(f"(rule ({hit}) ((delete {hit})) :ruleset ask)")
        self.egraph.run("(run ask 1)")

    def _given_nodes(self) -> str:
        if "given" not in self._facts:
            self._facts.add("given")
            self.egraph.declare_table("given", ["i64", "E"])
            self.egraph.run_once("(node-row id s a)", inserting("(given s (Ref a))"))
        return "given"

    def _single_user_values(self) -> str:
        if "single" not in self._facts:
            self._facts.add("single")
            self.egraph.declare_table("single", ["E"])
            table = self.egraph.table("lone", 1)
            outputs = set(self.graph.outputs)
            for index, users in enumerate(self.graph.users()):
                if len(users) + (index in outputs) == 1:
                    self.egraph.add_row(table, (index,))
            self.egraph.run_once(f"({table} id)", inserting("(single (Ref id))"))
        return "single"


def _link_name(site: Site, link: Link) -> str:
    position, item = link
    return site.linked[position] if item is None else f"{site.linked[position]}[{item}]"


def _agree(sites: Sequence[Site], slots: Sequence[Slot]) -> bool:
    """Whether each shared variable is a tensor at all its sites, or at none."""
    bearers = Counter(name for site in sites for name in site.linked)
    wired = Counter(
        (site.linked[position], item)
        for site, slot in zip(sites, slots, strict=True)
        for position, item in set(slot.wiring.links)
    )
    return all(count == bearers[name] for (name, _), count in wired.items())


def _connected_order(variables: list[tuple[str, ...]]) -> list[int]:
    """The sites, each where it can be after one that it shares an e-class with."""
    classes = [{name for name in own if _sorts([name]) == ["E"]} for own in variables]
    order, known = [0], set(classes[0])
    while rest := [index for index in range(len(variables)) if index not in order]:
        order.append(next((i for i in rest if known & classes[i]), rest[0]))
        known |= classes[order[-1]]
    return order

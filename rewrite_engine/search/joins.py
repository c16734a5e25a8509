"""Queries as networks of egglog rules that each join two tables.

egglog plans a longer join as a tree and works out its inner nodes anew at every iteration. A join
of two tables costs only what has changed in them. Queries share the joins that they begin with.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from rewrite_engine.ir.terms import Graph
from rewrite_engine.language.query import Query
from rewrite_engine.search.egraph import (
    APPLY,
    APPLY_EAGER,
    ASK,
    FIND_EAGER,
    EGraph,
    Relation,
    Step,
    inserting,
)
from rewrite_engine.search.encoding import Hits
from rewrite_engine.search.slots import (
    Port,
    Slot,
    agree,
    column_variables,
    numbered,
    operands_variable,
)


class _Atom(NamedTuple):
    """A table with a variable for each column. The name of an integer begins with `k` or `i`."""

    table: str | Relation
    variables: tuple[str, ...]
    stage: int = 0

    def __str__(self) -> str:
        if isinstance(self.table, Relation):
            return self.table(*self.variables)
        if self.table in ("Node", "At"):
            return f"(= {self.variables[0]} ({self.table} {' '.join(self.variables[1:])}))"
        return f"({self.table} {' '.join(self.variables)})"


class Search(NamedTuple):
    """A query at work in the e-graph. It has one for each way in which its sites are wired."""

    query: Query
    ports: Sequence[Port]
    hits: Hits
    counter: str
    """The egglog rule that fills those."""


class _Unfinished(NamedTuple):
    """A query whose first sites are joined."""

    query: Query
    ports: Sequence[Port]
    columns: dict[str, str]
    joined: _Atom
    rest: list[tuple[Port, tuple[str, ...]]]


def _sorts(variables: Iterable[str]) -> list[str]:
    return ["i64" if name[0] in "ki" else "E" for name in variables]


class Joins:
    def __init__(self, egraph: EGraph, graph: Graph, nodes: Relation, tame: set[str]) -> None:
        """`tame` names the rules that match only conversions, and so are never withdrawn."""
        self.egraph = egraph
        self.graph = graph
        self.nodes = nodes
        self.tame = tame
        self.searches: dict[int, Search] = {}
        """By the number with which their questions begin, in the order in which they began."""
        self._fillers: dict[Hashable, str] = {}
        """By table: the egglog rule that fills it."""
        self._waiting: dict[Hashable, list[_Unfinished]] = defaultdict(list)
        self._sites: dict[Hashable, _Atom] = {}
        self._matched: set[str] = set()
        self._withdrawn: set[str] = set()
        self._facts: set[str] = set()
        self._idle: list[tuple[Query, Sequence[Port], list[list[set[Hashable]]]]] = []

    def new_slot(
        self, name: Hashable, keys: int, parameters: int, links: int, is_direct: bool
    ) -> Slot:
        relation = self.egraph.relation(name, 1 + keys + parameters + links * (not is_direct))
        return Slot(relation, keys, is_direct, [set() for _ in range(1 + links)])

    def add_query(self, query: Query, ports: Sequence[Port]) -> None:
        bearers = defaultdict(list)
        for port in ports:
            for name, shapes in zip([port.site.owner, *port.linked], port.slot.shapes, strict=True):
                if name is not None:
                    bearers[name].append(shapes)
        if agree(ports):
            self._idle.append((query, ports, [sets for sets in bearers.values() if len(sets) > 1]))

    def start_queries(self) -> None:
        """Compiling a query is dear, so it waits until its sites have met tensors of one shape."""
        idle, self._idle = self._idle, []
        for query, ports, shared in idle:
            if all(set.intersection(*sets) for sets in shared):
                self._start(query, ports)
            else:
                self._idle.append((query, ports, shared))

    def _start(self, query: Query, ports: Sequence[Port]) -> None:
        # What the table of matches holds: the name that outputs use, and the variable.
        columns: dict[str, str] = {}
        variables = [column_variables(index, port) for index, port in enumerate(ports)]
        for port, own in zip(ports, variables, strict=True):
            site, first = port.site, port.slot.keys + len(port.parameters)
            value, operands = own[first : first + 2]
            if site.is_root or site.owner in site.exported:
                columns[value] = value
            if port.tensors:
                columns[operands_variable(site.holder)] = operands
            if site.is_root and query.rule.replace:
                columns[operands_variable(f"!{site.owner}")] = operands
        site, slot = query.sites[0], ports[0].slot
        if len(ports) == 1 and slot.is_direct and not (site.is_repeated or site.needs_single_user):
            *integers, value, operands = variables[0]
            fit = _Atom(slot.relation, ("is", *integers))
            atoms = [fit, _Atom("Node", (value, "is", operands))]
            self._finish(query, ports, atoms, columns, is_eager=query.rule.name in self.tame)
            return
        plan = [(ports[i], variables[i]) for i in _connected_order(variables)]
        self._proceed(_Unfinished(query, ports, columns, self._site(*plan[0]), plan[1:]))

    def _proceed(self, unfinished: _Unfinished) -> None:
        query, ports, columns, joined, rest = unfinished
        if len(rest) <= 1:
            self._finish(query, ports, [joined, *[self._site(*entry) for entry in rest]], columns)
            return
        later = {name for _, variables in rest[1:] for name in variables}
        kept = later | set(columns.values()) | set(numbered("k", len(ports)))
        joined = self._join(joined, self._site(*rest[0]), kept)
        unfinished = unfinished._replace(joined=joined, rest=rest[1:])
        # The later sites are joined only once the earlier ones have matched: most never do.
        if self._fillers[joined.table] in self._matched:
            self._proceed(unfinished)
        else:
            self._waiting[joined.table].append(unfinished)

    def extend(self, step: Step) -> bool:
        """Adds the joins that were waiting for this step's matches. True if there were any."""
        ready = [table for table in self._waiting if step.matches.get(self._fillers[table])]
        self._matched.update(name for name, count in step.matches.items() if count)
        for table in ready:
            for unfinished in self._waiting.pop(table):
                self._proceed(unfinished)
        return bool(ready)

    def _site(self, port: Port, variables: tuple[str, ...]) -> _Atom:
        """The e-nodes that fit a slot: keys, parameters, value, operands and linked operands."""
        key = port.slot, port.site.is_repeated, port.site.needs_single_user
        if key not in self._sites:
            self._sites[key] = self._joined_site(port)
        return _Atom(self._sites[key].table, variables, self._sites[key].stage)

    def _joined_site(self, port: Port) -> _Atom:
        site, slot = port.site, port.slot
        count = 0 if slot.is_direct else len(port.links)
        places, links = numbered("ip", count), numbered("link", count)
        needs = [_Atom("At", (link, "a", place)) for link, place in zip(links, places, strict=True)]
        if site.is_repeated:
            needs.append(_Atom(self._given_nodes(), ("is", "a")))
        if site.needs_single_user:
            needs.append(_Atom(self._single_user_values(), ("v",)))
        integers = numbered("k", slot.keys + len(port.parameters))
        joined = _Atom(slot.relation, ("is", *integers, *places))
        for index, atom in enumerate([_Atom("Node", ("v", "is", "a")), *needs]):
            later = {name for need in needs[index:] for name in need.variables}
            joined = self._join(joined, atom, later | {*integers, "v", "a", *links})
        return joined

    def _join(self, left: _Atom, right: _Atom, kept: set[str]) -> _Atom:
        names = list(dict.fromkeys(left.variables + right.variables))
        columns = tuple([name for name in names if name in kept])
        shape = (left.variables + right.variables, columns)
        key = (left.table, right.table, *[tuple(map(names.index, part)) for part in shape])
        stage = max(left.stage, right.stage)
        table = f"join{self.egraph.number(key)}_"
        joined = _Atom(table, columns, stage + 1)
        if table not in self._fillers:
            self.egraph.declare_table(table, _sorts(columns))
            self._fillers[table] = self._add_rule([left, right], inserting(str(joined)))
        return joined

    def _finish(
        self,
        query: Query,
        ports: Sequence[Port],
        atoms: list[_Atom],
        columns: dict[str, str],
        is_eager: bool = False,
    ) -> None:
        if query.rule.name in self._withdrawn:
            return
        number = self.egraph.number((query.rule.name, *map(str, atoms), *columns.items()))
        # Two variants of a rule may differ in their conditions alone.
        while number in self.searches:
            number = self.egraph.number((number,))
        key = numbered("k", len(ports))
        hit = _Atom(f"hit{number}_", (*key, *columns.values()))
        self.egraph.declare_table(f"hit{number}_", _sorts(hit.variables))
        action = inserting(str(hit))
        if is_eager:
            counter = self.egraph.add_rule(FIND_EAGER, " ".join(map(str, atoms)), action)
        else:
            counter = self._add_rule(atoms, f"{action} {self.egraph.asking([str(number), *key])}")
        hits = Hits(str(_Atom(hit.table, (*key, *columns))), APPLY_EAGER if is_eager else APPLY)
        self.searches[number] = Search(query, ports, hits, counter)

    def eager_questions(self) -> list[tuple[int, ...]]:
        """A query of one op matches every signature that fits it, so its keys are known ahead.

        With their answers at hand, a conversion is undone in the very step that makes it. But a
        crowded value never gets the conversions that answers name, and then matches must ask.
        """
        questions: list[tuple[int, ...]] = []
        for number, (_, (port, *_), (hits, phase), _) in self.searches.items():
            if phase == APPLY_EAGER and self.egraph.may_be_crowded:
                self.egraph.add_rule(0, hits, self.egraph.asking([str(number), "k0_"]))
            elif phase == APPLY_EAGER:
                keys = itertools.islice(port.keys.values(), len(port.fits), None)
                questions += [(number, key) for key in keys]
        return questions

    def _add_rule(self, atoms: list[_Atom], actions: str) -> str:
        stage = max(atom.stage for atom in atoms)
        return self.egraph.add_rule(stage, " ".join(map(str, atoms)), actions)

    def withdraw(self, rule: str) -> None:
        """Forgets the rule's matches that are not applied yet, and all that it finds from now."""
        self._withdrawn.add(rule)
        for query, _, (hits, _), _ in self.searches.values():
            if query.rule.name == rule:
                self.egraph.run_once(self.egraph.add_rule(ASK, hits, f"(delete {hits})"))

    def _given_nodes(self) -> str:
        if "given" not in self._facts:
            self._add_fact("given", ["i64", "E"], self.nodes("id", "s", "a"), "s (Ref a)")
        return "given"

    def _single_user_values(self) -> str:
        if "single" not in self._facts:
            lone = self.egraph.relation("lone", 1)
            outputs = set(self.graph.outputs)
            for index, users in enumerate(self.graph.users()):
                if len(users) + (index in outputs) == 1:
                    lone.rows.append(index)
            self._add_fact("single", ["E"], lone("id"), "(Ref id)")
        return "single"

    def _add_fact(self, table: str, sorts: list[str], source: str, row: str) -> None:
        self._facts.add(table)
        self.egraph.declare_table(table, sorts)
        self.egraph.run_once(self.egraph.add_rule(None, source, inserting(f"({table} {row})")))


def _connected_order(variables: list[tuple[str, ...]]) -> list[int]:
    """The sites, each where it can be after one that it shares an e-class with."""
    classes = [{name for name in own if _sorts([name]) == ["E"]} for own in variables]
    order, known = [0], set(classes[0])
    while rest := [index for index in range(len(variables)) if index not in order]:
        order.append(next((i for i in rest if known & classes[i]), rest[0]))
        known |= classes[order[-1]]
    return order

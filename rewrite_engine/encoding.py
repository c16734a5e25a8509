"""Graphs, queries and rules' outputs, in the tables and rules of the e-graph.

A match leaves a row of its key and its e-classes. Python answers each key with a term. The term's
outline becomes an egglog rule, shared by all terms of that outline, and its signatures become a
row that the rule joins with the matches.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rewrite_engine.egraph import NO_OPERANDS, EGraph
from rewrite_engine.language.matching import Hole, Matched
from rewrite_engine.language.query import Query
from rewrite_engine.terms import OPAQUE, Graph, Signature, Term, Value

_LARGEST_OUTLINE = 12
"""egglog compiles a rule in quadratic time, so larger terms are built part by part."""


class Wiring(NamedTuple):
    """How a site's operands join a query."""

    links: tuple[str, ...]
    is_unary: bool
    keeps_operands: bool


class Outline(NamedTuple):
    """An egglog expression with `{}` for each of its integers."""

    text: str
    integers: tuple[int, ...]
    variables: frozenset[str]


def _value(name: str) -> str:
    """The egglog variable for a rule's variable, whose own name may be any text."""
    return f"v{name.encode().hex()}"


def _operands(owner: str) -> str:
    return f"a{owner.encode().hex()}"


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{index}" for index in range(count)]


def load_graph(egraph: EGraph, graph: Graph, signatures: Sequence[int]) -> None:
    """Node i becomes `(Ref i)`. An opaque node, which no rule can see into, becomes a leaf."""
    next_id = len(graph.nodes)
    for index, node in enumerate(graph.nodes):
        arity = 0 if node.op.variant == OPAQUE else len(node.inputs)
        heap = [*range(next_id - 1, next_id + arity - 1), *node.inputs[:arity]]
        for k in range(1, arity):
            egraph.add_row("pair-row", (heap[k], heap[2 * k], heap[2 * k + 1]))
        next_id += max(arity - 1, 0)
        egraph.add_row("node-row", (index, signatures[index], heap[1] if arity else NO_OPERANDS))
    egraph.run("(run load 1)")


class Encoder:
    def __init__(self, egraph: EGraph, graph: Graph, intern: Callable[[Signature], int]) -> None:
        self.egraph = egraph
        self.graph = graph
        self.intern = intern
        self._hits: dict[int, tuple[str, frozenset[str]]] = {}
        self._rules: dict[tuple[str, str], tuple[str, int]] = {}
        self._parts: dict[Value, Outline] = {}
        self._part_count = 0
        self._facts: set[str] = set()

    def add_fit(self, slot: int, signature: int, fit: int, places: Sequence[int]) -> None:
        """Says that the site and wiring numbered `slot` match the signature."""
        table = self.egraph.table("fit", 3 + len(places))
        self.egraph.add_row(table, (slot, signature, fit, *places))

    def add_query(self, number: int, query: Query, slots: Sequence[tuple[int, Wiring]]) -> None:
        body, columns = [], []
        for index, (site, (slot, wiring)) in enumerate(zip(query.sites, slots, strict=True)):
            value, operands, signature = _value(site.owner), _operands(site.owner), f"s{index}"
            places = [] if wiring.is_unary else _numbered(f"p{index}x", len(wiring.links))
            table = self.egraph.table("fit", 3 + len(places))
            body.append(f"(= {value} (Node {signature} {operands}))")
            body.append(f"({table} {slot} {signature} k{index} {' '.join(places)})")
            for position, name in enumerate(wiring.links):
                operand = f"(At {operands} {places[position]})" if places else operands
                body.append(f"(= {_value(name)} {operand})")
            if site.is_repeated:
                body.append(f"({self._given_nodes()} {signature} {operands})")
            if site.needs_single_user:
                body.append(f"({self._single_user_values()} {value})")
            if site.is_root or site.owner in site.exported:
                columns.append(value)
            if wiring.keeps_operands or (site.is_root and query.rule.replace):
                columns.append(operands)
        key = " ".join(_numbered("k", len(slots)))
        hit = f"(hit{number} {key} {' '.join(columns)})"
        sorts = " ".join(["i64"] * len(slots) + ["E"] * len(columns))
        self._hits[number] = hit, frozenset(columns)
        self.egraph.declare(
            f"(relation hit{number} ({sorts}))"
            f"(rule ({' '.join(body)}) ({hit} (asked (vec-of {number} {key})))"
            f' :ruleset match :name "{number}")'
        )

    def withdraw(self, number: int, slot: int, width: int) -> None:
        """Stops a query, and forgets the matches that it has not applied yet."""
        fit = f"(fit{3 + width} {slot} {' '.join(_numbered('i', 2 + width))})"
        for row in (fit, self._hits[number][0]):
            self.egraph.run_once(row, f"(delete {row})")

    def _given_nodes(self) -> str:
        if "given" not in self._facts:
            self._facts.add("given")
            self.egraph.declare("(relation given (i64 E))")
            self.egraph.run_once("(node-row id s a)", "(given s (Ref a))")
        return "given"

    def _single_user_values(self) -> str:
        if "single" not in self._facts:
            self._facts.add("single")
            self.egraph.declare("(relation single (E))")
            table = self.egraph.table("lone", 1)
            outputs = Counter(set(self.graph.outputs))
            for index, users in enumerate(self.graph.users()):
                if len(users) + outputs[index] == 1:
                    self.egraph.add_row(table, (index,))
            self.egraph.run_once(f"({table} id)", "(single (Ref id))")
        return "single"

    def add_equality(self, question: Sequence[int], root: Value | str, output: Value) -> None:
        """For every match with this key, `root` (a value, or a site's owner) equals `output`."""
        left = (
            Outline(_value(root), (), frozenset()) if isinstance(root, str) else self._outline(root)
        )
        right = self._outline(output)
        self._on_hit(question, f"(union {left.text} {right.text})", left.integers + right.integers)

    def add_replacement(self, question: Sequence[int], owner: str, signature: int) -> None:
        self.egraph.declare("(relation replaced (i64 E))")
        self._on_hit(question, f"(replaced {{}} {_operands(owner)})", (signature,))

    def _on_hit(self, question: Sequence[int], action: str, integers: tuple[int, ...]) -> None:
        number, *key = question
        self._when(self._hits[number][0], key, action, integers, "apply")

    def _when(
        self, atom: str, key: Sequence[int], action: str, integers: Sequence[int], ruleset: str
    ) -> None:
        """Runs `action` with these integers wherever `atom` holds with this key."""
        if (atom, action) not in self._rules:
            number = len(self._rules)
            table = self.egraph.table("answer", 1 + len(key) + len(integers))
            blanks = _numbered("i", len(integers))
            row = " ".join([table, str(number), *_numbered("k", len(key)), *blanks])
            self.egraph.declare(
                f"(rule ({atom} ({row})) ({action.format(*blanks)}) :ruleset {ruleset})"
            )
            self._rules[atom, action] = table, number
        table, number = self._rules[atom, action]
        self.egraph.add_row(table, (number, *key, *integers))

    def _outline(self, value: Value) -> Outline:
        if type(value) is Hole:
            operands = _operands(value.owner)
            if value.arity == 1:
                return Outline(operands, (), frozenset([operands]))
            place = (value.arity + value.index,)
            return Outline(f"(At {operands} {{}})", place, frozenset([operands]))
        if type(value) is Matched:
            return Outline(_value(value.owner), (), frozenset([_value(value.owner)]))
        assert isinstance(value, Term)
        if value in self._parts:
            return self._parts[value]
        arity = len(value.operands)
        heap = [self._outline(operand) for operand in value.operands]
        if arity > 1:
            heap = heap + heap
            for k in range(arity - 1, 0, -1):
                left, right = heap[2 * k], heap[2 * k + 1]
                text, integers = f"(Pair {left.text} {right.text})", left.integers + right.integers
                heap[k] = self._bounded(Outline(text, integers, left.variables | right.variables))
        top = heap[min(arity - 1, 1)] if arity else Outline(f"(Ref {NO_OPERANDS})", (), frozenset())
        types = tuple([operand.type for operand in value.operands])
        integers = (self.intern(Signature(value.op, types, value.type)), *top.integers)
        outline = self._bounded(Outline(f"(Node {{}} {top.text})", integers, top.variables))
        if "Part" in outline.text:
            self._parts[value] = outline
        return outline

    def _bounded(self, outline: Outline) -> Outline:
        if len(outline.integers) <= _LARGEST_OUTLINE:
            return outline
        variables = sorted(outline.variables)
        constructor = f"Part{len(variables)}"
        self.egraph.declare(f"(constructor {constructor} (i64 {'E ' * len(variables)}) E)")
        self._part_count += 1
        part = f"({constructor} {{}} {' '.join(variables)})"
        atom, action = f"(= part {part.format('k0')})", f"(union part {outline.text})"
        self._when(atom, (self._part_count,), action, outline.integers, "upkeep")
        return Outline(part, (self._part_count,), outline.variables)

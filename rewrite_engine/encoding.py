"""Graphs and rules' outputs, in the tables and rules of the e-graph.

A match leaves a row of its key and its e-classes. Python answers each key with a term. The term's
outline becomes an egglog rule, shared by all terms of that outline, and its signatures become a
row that the rule joins with the matches.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rewrite_engine.egraph import NO_OPERANDS, EGraph
from rewrite_engine.joins import numbered, operands_variable, value_variable
from rewrite_engine.language.matching import Hole, Matched
from rewrite_engine.terms import OPAQUE, Graph, Signature, Term, Value

_LARGEST_OUTLINE = 12
"""egglog compiles a rule in quadratic time, so larger terms are built part by part."""


class Outline(NamedTuple):
    """An egglog expression with `{}` for each of its integers."""

    text: str
    integers: tuple[int, ...]
    variables: frozenset[str]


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
    """`hits` gives, for the number of a query, the table of its matches."""

    def __init__(
        self, egraph: EGraph, hits: Mapping[int, str], intern: Callable[[Signature], int]
    ) -> None:
        self.egraph = egraph
        self.intern = intern
        self._hits = hits
        self._rules: dict[tuple[str, str], tuple[str, int]] = {}
        self._parts: dict[Value, Outline] = {}
        self._part_count = 0

    def add_equality(self, question: Sequence[int], root: Value | str, output: Value) -> None:
        """For every match with this key, `root` (a value, or a site's owner) equals `output`."""
        left = (
            Outline(value_variable(root), (), frozenset())
            if isinstance(root, str)
            else self._outline(root)
        )
        right = self._outline(output)
        self._on_hit(question, f"(union {left.text} {right.text})", left.integers + right.integers)

    def add_replacement(self, question: Sequence[int], owner: str, signature: int) -> None:
        self.egraph.declare("(relation replaced (i64 E))")
        self._on_hit(question, f"(replaced {{}} {operands_variable(f'!{owner}')})", (signature,))

    def _on_hit(self, question: Sequence[int], action: str, integers: tuple[int, ...]) -> None:
        number, *key = question
        self._when(self._hits[number], key, action, integers, "apply")

    def _when(
        self, atom: str, key: Sequence[int], action: str, integers: Sequence[int], ruleset: str
    ) -> None:
        """Runs `action` with these integers wherever `atom` holds with this key."""
        if (atom, action) not in self._rules:
            number = len(self._rules)
            table = self.egraph.table("answer", 1 + len(key) + len(integers))
            blanks = numbered("i", len(integers))
            row = " ".join([table, str(number), *numbered("k", len(key)), *blanks])
            self.egraph.declare(
                f"(rule ({atom} ({row})) ({action.format(*blanks)}) :ruleset {ruleset})"
            )
            self._rules[atom, action] = table, number
        table, number = self._rules[atom, action]
        self.egraph.add_row(table, (number, *key, *integers))

    def _outline(self, value: Value) -> Outline:
        if type(value) is Hole:
            operands = operands_variable(value.owner)
            if value.arity == 1:
                return Outline(operands, (), frozenset([operands]))
            place = (value.arity + value.index,)
            return Outline(f"(At {operands} {{}})", place, frozenset([operands]))
        if type(value) is Matched:
            return Outline(
                value_variable(value.owner), (), frozenset([value_variable(value.owner)])
            )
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
        integers = (self.intern(value.signature()), *top.integers)
        outline = self._bounded(Outline(f"(Node {{}} {top.text})", integers, top.variables))
        if "Part" in outline.text:
            self._parts[value] = outline
        return outline

    def _bounded(self, outline: Outline) -> Outline:
        if len(outline.integers) <= _LARGEST_OUTLINE:
            return outline
        variables = sorted(outline.variables)
        constructor = f"Part{len(variables)}_"
        self.egraph.declare(f"(constructor {constructor} (i64 {'E ' * len(variables)}) E)")
        self._part_count += 1
        part = f"({constructor} {{}} {' '.join(variables)})"
        atom, action = f"(= part {part.format('k0_')})", f"(union part {outline.text})"
        self._when(atom, (self._part_count,), action, outline.integers, "upkeep")
        return Outline(part, (self._part_count,), outline.variables)

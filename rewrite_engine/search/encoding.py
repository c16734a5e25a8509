"""Graphs and rules' outputs, in the tables and rules of the e-graph.

A match leaves a row of its key and its e-classes. Python answers each key with a term. The term's
outline becomes an egglog rule, shared by all terms of that outline, and its signatures become a
row that the rule joins with the matches.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rewrite_engine.ir.terms import OPAQUE, Graph, Signature, Term, Value
from rewrite_engine.language.matching import Hole, Matched
from rewrite_engine.search.egraph import NO_OPERANDS, UPKEEP, EGraph, Relation
from rewrite_engine.search.slots import numbered, operands_variable, value_variable

_LARGEST_OUTLINE = 12
"""egglog compiles a rule in quadratic time, so larger terms are built part by part."""


_VARIABLE = re.compile(r"\b[av][0-9a-f]*_")

Outline = tuple[str, tuple[int, ...]]
"""An egglog expression with `{}` for each of its integers, and those."""


class Hits(NamedTuple):
    atom: str
    """The table of a search's matches, whose first columns are their key."""
    phase: str
    """When they are applied."""


def load_graph(egraph: EGraph, graph: Graph, signatures: Sequence[int]) -> Relation:
    """Node i becomes `(Ref i)`. An opaque node, which no rule can see into, becomes a leaf.

    Gives the relation of each node, its signature and the `Ref` of its operands.
    """
    nodes, pairs = egraph.relation("nodes", 3), egraph.relation("pairs", 3)
    next_id = len(graph.nodes)
    for index, node in enumerate(graph.nodes):
        arity = 0 if node.op.variant == OPAQUE else len(node.inputs)
        top = node.inputs[0] if arity else NO_OPERANDS
        if arity > 1:
            heap = [*range(next_id - 1, next_id + arity - 1), *node.inputs]
            for k in range(1, arity):
                pairs.rows.extend((heap[k], heap[2 * k], heap[2 * k + 1]))
            top, next_id = next_id, next_id + arity - 1
        nodes.rows.extend((index, signatures[index], top))
    egraph.run_once(
        egraph.add_rule(None, nodes("id", "s", "a"), "(union (Ref id) (Node s (Ref a)))"),
        egraph.add_rule(None, pairs("id", "l", "r"), "(union (Ref id) (Pair (Ref l) (Ref r)))"),
    )
    return nodes


class Encoder:
    """A match is given as the `hits` that hold it, and its key there."""

    def __init__(self, egraph: EGraph, intern: Callable[[Signature], int]) -> None:
        self.egraph = egraph
        self.intern = intern
        self._rules: dict[tuple[str, str], list[int]] = {}
        self._parts: dict[Value, Outline] = {}
        self._part_count = 0

    def add_equality(
        self, hits: Hits, key: Sequence[int], root: Value | str, output: Value
    ) -> None:
        """For every match with this key, `root` (a value, or a site's owner) equals `output`."""
        left, first = (value_variable(root), ()) if isinstance(root, str) else self._outline(root)
        right, second = self._outline(output)
        self._when(hits, key, f"(union {left} {right})", first + second)

    def add_replacement(self, hits: Hits, key: Sequence[int], owner: str, signature: int) -> None:
        self.egraph.declare("(relation replaced (i64 E))")
        action = f"(replaced {{}} {operands_variable(f'!{owner}')})"
        self._when(hits, key, action, (signature,))

    def _when(self, hits: Hits, key: Sequence[int], action: str, integers: Sequence[int]) -> None:
        """Runs `action` with these integers for every match with this key."""
        atom, phase = hits
        rows = self._rules.get((atom, action))
        if rows is None:
            answers = self.egraph.relation((atom, action, phase), len(key) + len(integers))
            blanks = numbered("i", len(integers))
            body = f"{atom} {answers(*numbered('k', len(key)), *blanks)}"
            self.egraph.add_rule(phase, body, action.format(*blanks))
            rows = self._rules[atom, action] = answers.rows
        rows += key
        rows += integers

    def _outline(self, value: Value) -> Outline:
        if type(value) is Hole:
            operands = operands_variable(value.owner)
            if value.arity == 1:
                return operands, ()
            return f"(At {operands} {{}})", (value.arity + value.index,)
        if type(value) is Matched:
            return value_variable(value.owner), ()
        assert isinstance(value, Term)
        if value in self._parts:
            return self._parts[value]
        below = value.operands
        text, integers = self._outline(below[0]) if len(below) == 1 else self._pairs(below)
        outline = f"(Node {{}} {text})", (self.intern(value.signature()), *integers)
        if len(integers) >= _LARGEST_OUTLINE or "Part" in text:
            outline = self._parts[value] = self._bounded(*outline)
        return outline

    def _pairs(self, operands: Sequence[Value]) -> Outline:
        if not operands:
            return f"(Ref {NO_OPERANDS})", ()
        heap = [*map(self._outline, operands)] * 2
        for k in range(len(operands) - 1, 0, -1):
            (left, first), (right, second) = heap[2 * k], heap[2 * k + 1]
            heap[k] = self._bounded(f"(Pair {left} {right})", first + second)
        return heap[1]

    def _bounded(self, text: str, integers: tuple[int, ...]) -> Outline:
        if len(integers) <= _LARGEST_OUTLINE:
            return text, integers
        variables = sorted(set(_VARIABLE.findall(text)))
        constructor = f"Part{len(variables)}_"
        self.egraph.declare(f"(constructor {constructor} (i64 {'E ' * len(variables)}) E)")
        self._part_count += 1
        part = f"({constructor} {{}} {' '.join(variables)})"
        atom, action = f"(= part {part.format('k0_')})", f"(union part {text})"
        self._when(Hits(atom, UPKEEP), (self._part_count,), action, integers)
        return part, (self._part_count,)

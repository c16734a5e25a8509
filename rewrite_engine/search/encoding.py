"""Graphs and rules' outputs, in the tables and rules of the e-graph.

A match leaves a row of its key and its e-classes. Python answers each key with a term. The term's
outline becomes an egglog rule, shared by all terms of that outline, and its signatures become a
row that the rule joins with the matches.
"""

import re
from collections.abc import Sequence

from rewrite_engine.ir.terms import MOVED, OPAQUE, Graph, Term, Value
from rewrite_engine.language.matching import Hole, Matched
from rewrite_engine.language.query import Query
from rewrite_engine.layouts.index_maps import IndexMap, inverted, then
from rewrite_engine.layouts.spelling import VIEW, map_of
from rewrite_engine.search.egraph import APPLY, NO_OPERANDS, UPKEEP, EGraph, numbered
from rewrite_engine.search.joins import matches_atom, variable
from rewrite_engine.search.rearrangements import Rearrangements
from rewrite_engine.search.signatures import Signatures

_LARGEST_OUTLINE = 12
"""egglog compiles a rule in quadratic time, so larger terms are built part by part."""

_VARIABLE = re.compile(r"\b[ov][0-9a-f]*_")

Outline = tuple[str, tuple[int, ...]]
"""An egglog expression with `{}` for each of its integers, and those."""


class Encoder:
    def __init__(
        self, egraph: EGraph, signatures: Signatures, rearrangements: Rearrangements | None
    ) -> None:
        self.egraph = egraph
        self.signatures = signatures
        self.rearrangements = rearrangements
        self._rows: dict[tuple[Query, str], list[int]] = {}
        self._outlines: dict[Value, Outline] = {}
        self._part_count = 0

    def load(self, graph: Graph, numbers: Sequence[int]) -> tuple[list[int], list[int]]:
        """Gives for each node its `Ref` and that of its operands. An opaque node is a leaf."""
        egraph, layouts = self.egraph, self.rearrangements
        nodes, pairs = egraph.relation("nodes", 3), egraph.relation("pairs", 3)
        refs: list[int] = []
        tops: list[int] = []
        next_id = len(graph.nodes)
        for index, (node, number) in enumerate(zip(graph.nodes, numbers, strict=True)):
            arity = 0 if node.op.variant == OPAQUE else len(node.inputs)
            top = refs[node.inputs[0]] if arity else NO_OPERANDS
            if arity > 1:
                heap = [
                    *range(next_id - 1, next_id + arity - 1),
                    *map(refs.__getitem__, node.inputs),
                ]
                for k in range(1, arity):
                    pairs.rows += (heap[k], heap[2 * k], heap[2 * k + 1])
                top, next_id = next_id, next_id + arity - 1
            tops.append(top)
            if arity == 1 and layouts and layouts.hides(node.op):
                operand = graph.nodes[node.inputs[0]].type
                if not (m := map_of(node.op, operand)).atoms:
                    refs.append(top)
                    continue
                number = layouts.edge(m, operand)
                if not operand.constant:
                    nodes.rows += (top, layouts.edge(inverted(m), operand), index)
            refs.append(index)
            nodes.rows += (index, number, top)
        egraph.run_once(
            egraph.add_rule(None, nodes("id", "s", "a"), "(union (Ref id) (Node s (Ref a)))"),
            egraph.add_rule(None, pairs("id", "l", "r"), "(union (Ref id) (Pair (Ref l) (Ref r)))"),
            *([layouts.name_given_shapes(graph, refs)] if layouts else []),
        )
        return refs, tops

    def equality(self, root: Value, output: Value) -> Outline:
        """The action that unites a matched value with a rule's output."""
        left = self._outline(root)
        base, maps = self._unwrapped(output)
        if maps and type(base) is Term and not (base.type.constant and MOVED not in base.op.notes):
            # The new op becomes a layout of the value that is there, and not the other way round.
            left = self._along(left, [*map(inverted, reversed(maps))], root, _is_anchor(base))
            maps = []
        right = self._along(self._outline(base), maps, base, False)
        return f"(union {left[0]} {right[0]})", left[1] + right[1]

    def replacement(self, root: Matched, signature: int) -> Outline:
        self.egraph.declare("(relation replaced (i64 E))")
        return f"(replaced {{}} {variable('o', root.owner)})", (signature,)

    def add(self, query: Query, question: Sequence[int], action: Outline) -> None:
        """Takes the action for every match that asks this question, now or later."""
        text, integers = action
        if (rows := self._rows.get((query, text))) is None:
            names = [variable(kind, pnode.owner) for pnode in query.pnodes for kind in "vo"]
            # Rules whose outputs have one outline share this one.
            names = [n if n in text else f"e{i}_" for i, n in enumerate(names)]
            atom = matches_atom("query", len(query.pnodes), names)
            key = ["query", *numbered("k", len(query.pnodes))]
            rows = self._rows[query, text] = self._rule(APPLY, atom, key, action)
        rows += question
        rows += integers

    def _rule(self, phase: str, atom: str, key: list[str], action: Outline) -> list[int]:
        blanks = numbered("i", len(action[1]))
        answers = self.egraph.relation((atom, action[0]), len(key) + len(blanks))
        self.egraph.add_rule(phase, f"{atom} {answers(*key, *blanks)}", action[0].format(*blanks))
        return answers.rows

    def _unwrapped(self, value: Value) -> tuple[Value, list[IndexMap]]:
        """What a chain of views and permutes starts from, and its maps: mostly one, or none."""
        maps: list[IndexMap] = []
        while type(value) is Term and self.rearrangements and self.rearrangements.hides(value.op):
            op, value = value.op, value.operands[0]
            if op.name != VIEW and (m := map_of(op, value.type)).atoms:
                both = then(m, maps[0]) if maps else m
                if both is None:
                    maps.insert(0, m)
                else:
                    maps[:1] = [both] if both.atoms else []
        return value, maps

    def _along(
        self, start: Outline, maps: list[IndexMap], x: Value, ends_at_anchor: bool
    ) -> Outline:
        text, integers = start
        for m in maps:
            assert self.rearrangements  # Without them there are no maps.
            kind = "BothWays" if ends_at_anchor and not x.type.constant else "Node"
            text, integers = (
                f"({kind} {{}} {text})",
                (self.rearrangements.edge(m, x.type), *integers),
            )
        return text, integers

    def _outline(self, value: Value) -> Outline:
        if type(value) is Hole:
            operands = variable("o", value.owner)
            if value.arity == 1:
                return operands, ()
            return f"(At {operands} {{}})", (value.arity + value.index,)
        if type(value) is Matched:
            return variable("v", value.owner), ()
        assert isinstance(value, Term)
        if value not in self._outlines:
            below = []
            for operand in value.operands:
                base, maps = self._unwrapped(operand)
                outline = self._outline(base)
                below.append(
                    self._along(outline, maps, base, _is_anchor(value)) if maps else outline
                )
            text, integers = below[0] if len(below) == 1 else self._pairs(below)
            number = self.signatures.number(value.signature())
            if self.rearrangements:
                self.rearrangements.name_shapes(number)
            self._outlines[value] = self._bounded(f"(Node {{}} {text})", (number, *integers))
        return self._outlines[value]

    def _pairs(self, operands: list[Outline]) -> Outline:
        if not operands:
            return f"(Ref {NO_OPERANDS})", ()
        heap = operands * 2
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
        atom, action = f"(= part {part.format('k0_')})", (f"(union part {text})", integers)
        self._rule(UPKEEP, atom, ["k0_"], action).extend((self._part_count, *integers))
        return part, (self._part_count,)


def _is_anchor(term: Term) -> bool:
    return MOVED not in term.op.notes

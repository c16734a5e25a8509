"""Graphs and rules' outputs, in the tables and rules of the e-graph.

A match leaves a row of its key and its e-classes. Python answers each key with a term. The term's
outline becomes an egglog rule, shared by all terms of that outline, and its signatures become a
row that the rule joins with the matches.
"""

from collections.abc import Sequence

from rewrite_engine.ir.terms import OPAQUE, Graph, Signature
from rewrite_engine.language.query import Query
from rewrite_engine.layouts.index_maps import inverted
from rewrite_engine.layouts.spelling import map_of
from rewrite_engine.search.egraph import (
    APPLY,
    BRANCHES,
    NO_OPERANDS,
    UPKEEP,
    EGraph,
    numbered,
    uniting,
)
from rewrite_engine.search.joins import matches_atom, variable
from rewrite_engine.search.outlines import Part
from rewrite_engine.search.rearrangements import Rearrangements
from rewrite_engine.search.signatures import Signatures


class Encoder:
    def __init__(
        self, egraph: EGraph, signatures: Signatures, rearrangements: Rearrangements | None
    ) -> None:
        self.egraph = egraph
        self.signatures = signatures
        self.rearrangements = rearrangements
        self._rows: dict[tuple[Query, str], list[int]] = {}
        self._parts: dict[Part, int] = {}

    def load(
        self, graph: Graph, numbers: Sequence[int], equal: Sequence[tuple[int, int]]
    ) -> tuple[list[int], list[int]]:
        """Gives for each node its `Ref` and that of its operands. An opaque node is no more."""
        egraph, layouts = self.egraph, self.rearrangements
        nodes, *pairs = [egraph.relation(name, 3) for name in ("nodes", *BRANCHES)]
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
                    pairs[k > 1].rows += (heap[k], heap[2 * k], heap[2 * k + 1])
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
            if node.op.variant != OPAQUE:
                nodes.rows += (index, number, top)
        unions = egraph.relation("equal", 2)
        unions.rows += [refs[position] for pair in equal for position in pair]
        egraph.run_once(
            *[
                egraph.add_rule(None, unions("a", "b"), "(union (Ref a) (Ref b))")
                for _ in equal[:1]
            ],
            egraph.add_rule(None, nodes("id", "s", "a"), uniting("(Ref id)", "(Node s (Ref a))")),
            *[
                egraph.add_rule(
                    None, own("id", "l", "r"), uniting("(Ref id)", f"({name} (Ref l) (Ref r))")
                )
                for name, own in zip(BRANCHES, pairs, strict=True)
            ],
            *([layouts.name_given_shapes(graph, refs)] if layouts else []),
        )
        return refs, tops

    def add(self, query: Query, question: Sequence[int], action: str, integers: list[int]) -> None:
        """Takes the action for every match that asks this question, now or later."""
        if (rows := self._rows.get((query, action))) is None:
            names = [variable(kind, pnode.owner) for pnode in query.pnodes for kind in "vo"]
            # Rules whose outputs have one outline share this one.
            names = [name if name in action else f"e{i}_" for i, name in enumerate(names)]
            atom = matches_atom("query", len(query.pnodes), names)
            key = ["query", *numbered("k", len(query.pnodes))]
            rows = self._rows[query, action] = self._rule(APPLY, atom, key, action)
        rows += question
        rows += integers

    def _rule(self, phase: str, atom: str, key: list[str], action: str) -> list[int]:
        blanks = numbered("i", action.count("{}"))
        answers = self.egraph.relation((atom, action), len(key) + len(blanks))
        self.egraph.add_rule(phase, f"{atom} {answers(*key, *blanks)}", action.format(*blanks))
        return answers.rows

    def integers(self, blanks: Sequence[int | Signature | Part]) -> list[int]:
        """What fills an outline's blanks in this e-graph."""
        return [
            b
            if isinstance(b, int)
            else self._part(b)
            if isinstance(b, Part)
            else self._signature(b)
            for b in blanks
        ]

    def _signature(self, signature: Signature) -> int:
        number = self.signatures.derive(signature)
        if self.rearrangements:
            self.rearrangements.name_shapes(number)
        return number

    def _part(self, part: Part) -> int:
        if part not in self._parts:
            action, blanks = part.outline
            integers = self.integers(blanks)
            self._parts[part] = len(self._parts)
            self.egraph.declare(f"(constructor Part{part.arity}_ (i64 {'E ' * part.arity}) E)")
            rows = self._rule(UPKEEP, f"(= part {part.head.format('k0_')})", ["k0_"], action)
            rows += (self._parts[part], *integers)
        return self._parts[part]

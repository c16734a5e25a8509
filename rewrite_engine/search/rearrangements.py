"""Views and permutes, in an e-graph that is searched for index maps.

An e-class is then a value with its elements in one order, and in any shape: each signature says in
which it is read. So a view is no e-node, and a permute is an *edge* between two e-classes, with the
one signature that spells its index map. Edges lead only out of *anchors*: the e-classes beside an
op that has not moved. Those are all that ops move from, and so k layouts take k edges and not k².

A rule that names `view` or `permute` still finds them, between any two shapes in which a value is
read or made. They are worked out only where such a rule is there to see them.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from rewrite_engine.ir.sizes import product
from rewrite_engine.ir.terms import Graph, Op, Signature, Type
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.matching import op_fits
from rewrite_engine.language.query import Query
from rewrite_engine.layouts.index_maps import IndexMap, inverted
from rewrite_engine.layouts.permutations import permuted
from rewrite_engine.layouts.spelling import (
    PERMUTE,
    SPELLED_WITH,
    VIEW,
    as_permutation,
    map_of,
    permute_signature,
    rearranges,
    view_signature,
)
from rewrite_engine.search.egraph import APPLY, UPKEEP, EGraph, Relation, inserting
from rewrite_engine.search.signatures import Signatures, edge_signature

_TABLES = """
(constructor BothWays (i64 E) E)
(function edge (i64 i64 E E) Unit :no-merge) (function anchor (E) Unit :no-merge)
(function named (E i64) Unit :no-merge) (function view (E i64 E) Unit :no-merge)
(function leaving (i64 i64 E E) Unit :no-merge) (function between (i64 i64 i64 E E) Unit :no-merge)
"""
_NAME = -3
"""The stage that names shapes. Two more come before the joins, so that they see each new view."""
_NO_EDGE = -1
"""Stands for the inverse of a constant's edge, which is never needed, and for a view's edge."""


def are_searched_for(queries: Sequence[Query]) -> bool:
    return any(pnode.pattern.takes_any_shape for query in queries for pnode in query.pnodes)


class Rearrangements:
    def __init__(
        self, egraph: EGraph, signatures: Signatures, queries: Sequence[Query], context: Context
    ) -> None:
        self.egraph = egraph
        self.signatures = signatures
        self.maps: dict[int, IndexMap] = {}
        """By the signature of an edge."""
        self.spelled: dict[int, int] = {}
        """For the signature of a permute that moves data, that of its edge."""
        self.question = egraph.number("between")
        pnodes = [s for query in queries for s in query.pnodes if not s.pattern.takes_any_shape]
        self.spells_permutes, self._spells_views = (
            any(op_fits(pnode, op, context) for pnode in pnodes) for op in SPELLED_WITH
        )
        self.hidden = (VIEW,) if self.spells_permutes else (VIEW, PERMUTE)
        """The ops that are no e-nodes of their own."""
        self._edges: dict[tuple[IndexMap, str, str, bool], int] = {}
        self._types: dict[Type, int] = defaultdict(itertools.count().__next__)
        self._named: set[int] = set()
        egraph.declare(_TABLES)
        self._inverses = self._on_nodes(UPKEEP, "n", "(set (edge s n a v) ()) (set (anchor a) ())")
        both_ways = "(union v (Node s a)) (union a (Node n v))"
        egraph.add_rule(UPKEEP, f"(= v (BothWays s a)) {self._inverses('s', 'n')}", both_ways)
        wanted = "" if self.spells_permutes else "(anchor v)"
        egraph.add_rule(UPKEEP, f"(edge s n a v) (!= n -1) {wanted}", "(union a (Node n v))")
        self._results = self._on_nodes(_NAME, "t", "(set (named v t) ())")
        self._lone_operands = self._on_nodes(_NAME, "t", "(set (named a t) ())")
        self._operands = self._on_nodes(_NAME, "place t", "(set (named (At a place) t) ())")
        self._answers = egraph.relation("spelled", 4)
        if self._spells_views:
            self._ask(_NAME + 1, "(named a t) (named a u) (!= t u)", "-1 t u a a")
            self._answer(_NAME + 2, "(between -1 t u a v)", "-1", "(set (view a n a) ())")
        if self.spells_permutes:
            self._spelled_edges = self._on_nodes(UPKEEP, "n", "(union v (Node n a))")
            self._spelled_views = self._on_nodes(UPKEEP, "zero", "(union v a)")
            egraph.add_rule(_NAME + 1, "(edge s n a v) (named a t)", "(set (leaving s t a v) ())")
            self._ask(_NAME + 2, "(leaving s t a v) (named v u)", "s t u a v")
            self._answer(APPLY, "(between s t u a v) (!= s -1)", "s", "(union v (Node n a))")

    def _on_nodes(self, phase: str | int, variables: str, actions: str) -> Relation:
        """A relation of signatures, on whose e-nodes `(= v (Node s a))` the actions are taken."""
        relation = self.egraph.relation(actions, 1 + len(variables.split()))
        self.egraph.add_rule(phase, f"(= v (Node s a)) {relation('s', variables)}", actions)
        return relation

    def _ask(self, stage: int, body: str, row: str) -> None:
        asking = self.egraph.asking([str(self.question), *row.split()[:3]])
        self.egraph.add_rule(stage, body, f"{inserting(f'(between {row})')} {asking}")

    def _answer(self, phase: str | int, body: str, edge: str, actions: str) -> None:
        self.egraph.add_rule(phase, f"{body} {self._answers(edge, 't', 'u', 'n')}", actions)

    def hides(self, op: Op) -> bool:
        return op.name in self.hidden and rearranges(op)

    def edge(self, m: IndexMap, type: Type) -> int:
        """The signature that does `m` to a value of this type."""
        key = m, type.dtype, type.device, type.constant
        if key not in self._edges:
            number = self._edges[key] = self.signatures.number(edge_signature(type, m))
            self.maps[number] = m
            back = _NO_EDGE if type.constant else self.edge(inverted(m), type)
            self._inverses.rows.extend((number, back))
            may_loop = len(set(m.atoms)) < len(m.atoms)
            self.egraph.add_conversion(number, -1, product(m.atoms), may_loop)
        return self._edges[key]

    def add_permute(self, number: int, signature: Signature) -> None:
        """Ties a permute that is spelled in any way to its edge."""
        (operand,) = signature.operands
        m = map_of(signature.op, operand)
        edge = self.edge(m, operand) if m.atoms else None
        if edge is not None:
            self.spelled[number] = edge
        if self.spells_permutes and edge != number:
            relation = self._spelled_views if edge is None else self._spelled_edges
            relation.rows.extend((number, edge or 0))

    def name_given_shapes(self, graph: Graph, refs: Sequence[int]) -> str:
        """Those on either side of each view and permute. Gives the rule that loads them."""
        given = self.egraph.relation("named", 2)
        for index, node in enumerate(graph.nodes):
            if rearranges(node.op) and (
                self.spells_permutes or not node.type.constant or node.op.name == VIEW
            ):
                for side in (node.inputs[0], index):
                    given.rows.extend((refs[side], self._types[graph.nodes[side].type]))
        return self.egraph.add_rule(None, given("id", "t"), "(set (named (Ref id) t) ())")

    def name_shapes(self, *numbers: int) -> None:
        """Those in which the e-nodes of these signatures read operands and make their result."""
        for number in numbers:
            if number in self._named:
                continue
            self._named.add(number)
            op, operands, type = self.signatures[number]
            if self.hides(op):
                continue
            self._results.rows += (number, self._types[type])
            if len(operands) == 1:
                self._lone_operands.rows += (number, self._types[operands[0]])
            else:
                for place, operand in enumerate(operands, len(operands)):
                    self._operands.rows += (number, place, self._types[operand])

    def answer(self, keys: Sequence[Sequence[int]]) -> None:
        """Each key is an edge, or none, between two types. The answer is the op that does it."""
        types = list(self._types)
        for edge, before, after in keys:
            source, shape, signature = types[before], types[after].shape, None
            if edge == _NO_EDGE:
                signature = view_signature(source, shape) if source.shape != shape else None
            elif (p := as_permutation(source.shape, self.maps[edge], shape)) is not None:
                signature = (
                    permute_signature(source, p) if permuted(source.shape, p) == shape else None
                )
            if signature is not None:
                self._answers.rows.extend((edge, before, after, self.signatures.derive(signature)))

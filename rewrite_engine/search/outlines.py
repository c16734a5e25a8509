"""A rule's output as an egglog expression, with blanks for what differs from key to key."""

import re
from dataclasses import dataclass

from rewrite_engine.ir.terms import MOVED, Signature, Term, Value
from rewrite_engine.language.matching import Hole, Matched
from rewrite_engine.layouts.index_maps import IndexMap, inverted, then
from rewrite_engine.layouts.spelling import VIEW, map_of, rearranges
from rewrite_engine.search.egraph import BRANCHES, NO_OPERANDS, uniting
from rewrite_engine.search.joins import variable
from rewrite_engine.search.signatures import edge_signature

_LARGEST = 12
"""Blanks. egglog compiles a rule in quadratic time, so larger terms are built part by part."""

_VARIABLE = re.compile(r"\b[ov][0-9a-f]*_")

Outline = tuple[str, tuple["int | Signature | Part", ...]]
"""An expression with `{}` for each blank, and what fills those."""


@dataclass(eq=False)
class Part:
    """A piece of a large term. `head` stands for it, with the part's number in its blank."""

    head: str
    arity: int
    outline: Outline


class Outliner:
    def __init__(self, hidden: tuple[str, ...]) -> None:
        """`hidden` has those of `view` and `permute` that are no e-nodes of their own."""
        self.hidden = hidden
        self._known: dict[Value, Outline] = {}

    def equality(self, root: Value, output: Value) -> Outline:
        """The action that unites a matched value with a rule's output."""
        left = self._outline(root)
        base, maps = self._unwrapped(output)
        if maps and type(base) is Term and not (base.type.constant and _is_anchor(base)):
            # The new op becomes a layout of the value that is there, and not the other way round.
            left = _along(left, [*map(inverted, reversed(maps))], root, _is_anchor(base))
            maps = []
        right = _along(self._outline(base), maps, base, False)
        return uniting(left[0], right[0]), left[1] + right[1]

    def _unwrapped(self, value: Value) -> tuple[Value, list[IndexMap]]:
        """What a chain of views and permutes starts from, and its maps: mostly one, or none."""
        maps: list[IndexMap] = []
        while type(value) is Term and value.op.name in self.hidden and rearranges(value.op):
            op, value = value.op, value.operands[0]
            if op.name != VIEW and (m := map_of(op, value.type)).atoms:
                both = then(m, maps[0]) if maps else m
                if both is None:
                    maps.insert(0, m)
                else:
                    maps[:1] = [both] if both.atoms else []
        return value, maps

    def _outline(self, value: Value) -> Outline:
        if type(value) is Hole:
            operands = variable("o", value.owner)
            if value.arity == 1:
                return operands, ()
            return f"(At {operands} {{}})", (value.arity + value.index,)
        if type(value) is Matched:
            return variable("v", value.owner), ()
        assert isinstance(value, Term)
        if value not in self._known:
            below = []
            for operand in value.operands:
                base, maps = self._unwrapped(operand)
                outline = self._outline(base)
                below.append(_along(outline, maps, base, _is_anchor(value)) if maps else outline)
            text, blanks = below[0] if len(below) == 1 else _pairs(below)
            self._known[value] = _bounded(f"(Node {{}} {text})", (value.signature(), *blanks))
        return self._known[value]


def _is_anchor(term: Term) -> bool:
    return MOVED not in term.op.notes


def _along(start: Outline, maps: list[IndexMap], x: Value, ends_at_anchor: bool) -> Outline:
    text, blanks = start
    for m in maps:
        kind = "BothWays" if ends_at_anchor and not x.type.constant else "Node"
        edge = edge_signature(x.type, m)
        text, blanks = f"({kind} {{}} {text})", (edge, *blanks)
    return text, blanks


def _pairs(operands: list[Outline]) -> Outline:
    if not operands:
        return f"(Ref {NO_OPERANDS})", ()
    heap = operands * 2
    for k in range(len(operands) - 1, 0, -1):
        (left, first), (right, second) = heap[2 * k], heap[2 * k + 1]
        heap[k] = _bounded(f"({BRANCHES[k > 1]} {left} {right})", first + second)
    return heap[1]


def _bounded(text: str, blanks: tuple["int | Signature | Part", ...]) -> Outline:
    if len(blanks) <= _LARGEST:
        return text, blanks
    variables = sorted(set(_VARIABLE.findall(text)))
    head = f"(Part{len(variables)}_ {{}} {' '.join(variables)})"
    return head, (Part(head, len(variables), (f"(union part {text})", blanks)),)

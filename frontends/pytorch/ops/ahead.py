"""Which work on constants can be done before run time, op by op."""

from collections.abc import Sequence

from rewrite_engine.extract.costs import elements
from rewrite_engine.ir.terms import Ahead, Op, Term, Type

CONVERSIONS = ("permute", "view")
_FEW = 1 << 16
"""A constant of so many elements that a rule has made is stored, whatever it was made of."""


def can_run_ahead(op: Op) -> bool:
    """A delegate must see a weight's dequantise, and `empty` would store what was in memory."""
    return op.is_plain and "::" not in op.name and "empty" not in op.name


def ahead_of(op: Op, operands: Sequence[Type], keeps_training: bool = False) -> Ahead:
    """For the result of an op on these constants, whatever its size."""
    least = min([type.ahead for type in operands], default=Ahead.ALL)
    if op.name in CONVERSIONS or op.name in ("clone", "getitem"):
        return least
    if least is Ahead.LAYOUTS and not keeps_training:
        return Ahead.NOTHING
    return least if can_run_ahead(op) else Ahead.NOTHING


def ahead_of_new(term: Term, is_pointwise: bool, has_room: bool) -> Ahead:
    """For a constant that a rule makes. A weight that trains may be cut in parts, or scaled.

    The first trains as the whole did, and the second is what a fusion is asked for.
    """
    size, sizes = elements(term), list(map(elements, term.operands))
    is_like = (is_pointwise or term.name == "slice") and size <= max(sizes, default=0)
    fits = has_room and term.name != "expand" and size <= max(sum(sizes), _FEW)
    if is_like or fits or term.name in CONVERSIONS:
        return ahead_of(term.op, [operand.type for operand in term.operands], is_like)
    return Ahead.NOTHING


def with_ahead(type: Type, ahead: Ahead) -> Type:
    items = tuple([item._replace(ahead=ahead) for item in type.items])
    return type._replace(ahead=ahead, items=items)

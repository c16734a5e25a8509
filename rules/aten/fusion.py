"""The functions that fusion.rules calls."""

import math
from typing import Any

from rewrite_engine.ir.sizes import Dim, Shape
from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.patterns import OpPattern
from rewrite_engine.language.registry import register
from rewrite_engine.layouts.spelling import view

from ..core.properties import number

_COMBINERS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


@register
def factor(step: Any, operand: Any) -> float | None:
    """What a `mul` or `div` by a number scales by: 1 if it was an optional step, and skipped."""
    if operand is None:
        return 1.0
    if not (amount := number(operand)):
        return None
    return 1 / amount if step.name == "div" else amount


@register
def is_near(a: float, b: float) -> bool:
    """Equal, as nearly as float32 can say it."""
    return math.isclose(a, b, rel_tol=1e-6)


@register
def head_repeats(x: Value, split: Shape, expanded: Shape, merged: Shape) -> Dim | None:
    """How often each head of `x` is repeated in place by a view, an expand and a view."""
    if x.rank != 4 or len(expanded) != 5:
        return None
    batch, heads, *rest = x.shape
    count = expanded[2]
    wanted = (batch, heads, 1, *rest), (batch, heads, count, *rest), (batch, heads * count, *rest)
    return count if (split, expanded, merged) == wanted else None


@register
def along_first_axis(vector: Value, tensor: Value) -> Value:
    return view(vector, (*vector.shape, *[1] * (tensor.rank - 1)))


@register
def reduces_all(reduction: Term) -> bool:
    axes = reduction.arguments.get("dim")
    count = len(axes) if isinstance(axes, tuple) else 1
    return axes is None or count == reduction.operands[0].rank


@register
def combined(reduction: Term, a: Value, b: Value) -> OpPattern:
    """The binary op that `reduction` repeats."""
    return OpPattern(_COMBINERS[reduction.name], a, b)

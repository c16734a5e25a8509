"""An einsum's equation, respelled for an operand or a result whose axes are in another order."""

import string

from rewrite_engine.ir.terms import Op, Term, Value
from rewrite_engine.language.registry import register
from rewrite_engine.layouts.index_maps import IndexMap
from rewrite_engine.layouts.permutations import inverse, permuted
from rewrite_engine.layouts.spelling import as_permutation, permute

_MOST_OPERANDS = 3
"""Each form is one to move from, so that the orders of all its tensors combine."""


@register
def reading_permuted(y: Term, position: int, m: IndexMap) -> Term | None:
    operands, names = list(y.operands), _subscripts(y)
    if not names or (p := as_permutation(operands[position].shape, m)) is None:
        return None
    operands[position] = permute(operands[position], p)
    names[position] = "".join(permuted(names[position], p))
    return Term(_with_equation(y.op, names), tuple(operands), y.type)


@register
def writing_permuted(y: Term, m: IndexMap) -> Value | None:
    if not (names := _subscripts(y)) or (p := as_permutation(y.shape, m)) is None:
        return None
    names[-1] = "".join(permuted(names[-1], p))
    type = y.type.with_shape(permuted(y.shape, p))
    return permute(Term(_with_equation(y.op, names), y.operands, type), inverse(p))


def _with_equation(op: Op, names: list[str]) -> Op:
    equation = f"{','.join(names[:-1])}->{names[-1]}"
    return Op(op.name, {**op.params, "equation": equation}, op.variant, op.notes)


def _subscripts(y: Term) -> list[str]:
    """A letter for each axis of each operand, and of the result. Empty if there are too many."""
    equation = y["equation"].replace(" ", "")
    left, arrow, right = equation.partition("->")
    given, spare = left.split(","), [c for c in string.ascii_letters if c not in equation]
    if len(given) > _MOST_OPERANDS or len(spare) < max(x.rank for x in y.operands):
        return []
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    # The axes of an ellipsis broadcast from the last.
    return [
        own.replace("...", "".join(spare[: x.rank - len(own) + 3][::-1]))
        for own, x in zip([*given, right], [*y.operands, y], strict=True)
    ]

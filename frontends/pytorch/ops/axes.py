"""Axis arguments in one normal form, for the ops whose descriptions say what they count."""

from typing import Any

from rewrite_engine.ir.terms import Op, Term, Value
from rewrite_engine.language.evaluate import ANY_TENSOR
from rewrite_engine.language.rule import Description

from ...axes import counted_from_0
from . import schemas

_AXIS_ROLES = ("axis", "reduced")
_EMPTY_MEANS_ALL = {"sum", "nansum", "mean", "amax", "amin", "var", "std", "var_mean", "std_mean"}


def with_normal_axes(term: Term, description: Description | None) -> Term:
    roles = description.roles.items() if description else ()
    names = [name for name, role in roles if role in _AXIS_ROLES and name in term.op.params]
    if not names:
        return term
    axes = {name: normal_axes(term, description, name, term[name]) for name in names}
    op = Op(term.name, {**term.op.params, **axes}, term.op.variant, term.op.notes)
    return Term(op, term.operands, term.type)


def normal_axes(term: Term, description: Description | None, argument: str, value: Any) -> Any:
    """Axes counted from 0, and "all axes" spelled out. A pattern's variables stay as they are."""
    role = description and description.roles.get(argument)
    if not description or role not in _AXIS_ROLES or not (rank := _rank(term, description)):
        return value
    if "List" in schemas.kinds(schemas.overload(term.name, term.op.variant))[argument]:
        if term.name in _EMPTY_MEANS_ALL and value in (None, ()):
            return tuple(range(rank))
        value = (value,) if isinstance(value, int) else value
    return counted_from_0(value, role, rank)


def _rank(term: Term, description: Description) -> int:
    """An axis counts among those of the largest tensor that moves with the op."""
    results = term.type.items or (term.type,)
    roles = description.results or ("tensor",) * len(results)
    moving = [type for type, role in zip(results, roles, strict=False) if role != "fixed"]
    for name, value in term.arguments.items():
        if description.roles.get(name, description.roles.get(ANY_TENSOR, "fixed")) != "fixed":
            items = value if isinstance(value, tuple) else (value,)
            moving += [item.type for item in items if isinstance(item, Value)]
    return max([len(type.shape) for type in moving], default=0)

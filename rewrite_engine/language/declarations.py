"""Checking what an `op` or a `fixed` line says against the op's schema."""

from collections.abc import Sequence

from rewrite_engine.errors import RuleError
from rewrite_engine.ir.dialect import Parameter
from rewrite_engine.language import kinds
from rewrite_engine.language.calls import no_argument
from rewrite_engine.language.checks import Checker
from rewrite_engine.language.evaluate import ANY_TENSOR
from rewrite_engine.language.patterns import (
    names,
)
from rewrite_engine.language.registry import ROLES
from rewrite_engine.language.rule import (
    Description,
    did_you_mean,
)


def check_description(checker: Checker, name: str, description: Description) -> None:
    location = description.location
    for role in (*description.roles.values(), *description.results):
        if role not in ROLES:
            raise RuleError(f"unknown role `{role}`{did_you_mean(role, ROLES)}", location)
    overloads = [] if checker.is_family(name) else checker.dialect.overloads(name)
    parameters = [parameter for overload in overloads for parameter in overload]
    known_kinds = {
        p.name: kinds.kind_of([q for q in parameters if q.name == p.name]) for p in parameters
    }
    checker.conditions(description.clauses, known_kinds)
    roles = set(description.roles.values())
    has_mover = any(role == "shape" or ROLES[role] for role in roles - {"fixed"})
    if roles and not has_mover and set(description.results) != {"fixed"}:
        # The result would change its layout while no operand does.
        message = f"no tensor of `{name}` can move; to leave it as it is, write `fixed {name}`"
        raise RuleError(message, location)
    if not checker.is_family(name) and (description.roles or description.clauses):
        _check_arguments(name, overloads, description)
    for op in _members(checker, name) if description.roles else ():
        _refuse_unsaid_axes(op, checker.dialect.overloads(op), description)


def _check_arguments(
    name: str, overloads: Sequence[Sequence[Parameter]], description: Description
) -> None:
    location, parameters = description.location, [p for overload in overloads for p in overload]
    known = list(dict.fromkeys(p.name for overload in overloads for p in overload))
    natures = {(ANY_TENSOR, True), *[(p.name, p.is_tensor) for p in parameters]}
    for argument in [*description.roles, *names(description.clauses)]:
        if argument not in known and argument != ANY_TENSOR:
            raise RuleError(no_argument(name, argument, known), location)
    for argument, role in description.roles.items():
        if role != "fixed" and (argument, ROLES[role]) not in natures:
            kind = "no tensor" if ROLES[role] else "a tensor"
            raise RuleError(f"`{argument}` of `{name}` is {kind}: it cannot be `{role}`", location)
    unsaid = min(([p.name for p in o if _needs_role(p, description)] for o in overloads), key=len)
    if unsaid and description.roles:
        message = f"give `{unsaid[0]}` of `{name}` a role; `fixed` leaves it as it is"
        raise RuleError(message, location)


def _members(checker: Checker, name: str) -> list[str]:
    if not checker.is_family(name):
        return [name]
    return [
        op for member in checker.rules.families.get(name, ()) for op in _members(checker, member)
    ]


def _refuse_unsaid_axes(
    name: str, overloads: Sequence[Sequence[Parameter]], description: Description
) -> None:
    """In any overload that the description covers."""
    for overload in overloads:
        unsaid = [parameter for parameter in overload if _needs_role(parameter, description)]
        if unsaid and all(parameter.is_axis for parameter in unsaid):
            message = f"give `{unsaid[0].name}` of `{name}` a role; `fixed` leaves it as it is"
            raise RuleError(message, description.location)


def _needs_role(parameter: Parameter, description: Description) -> bool:
    if parameter.name in description.roles:
        return False
    return parameter.is_axis or (parameter.is_tensor and ANY_TENSOR not in description.roles)

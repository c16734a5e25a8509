"""`logic.equal`, compiled for the search: a pattern's arguments against values that are known."""

from collections.abc import Hashable, Sequence
from typing import Any

from rewrite_engine.ir.terms import INTEGERS, Value
from rewrite_engine.language.patterns import WILDCARD, Star, Var

Bindings = dict[str, Any]


def same(a: Any, b: Any) -> bool:
    """Equality as a parameter: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if a is b:
        return True
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return not (isinstance(a, Value) or isinstance(b, Value)) and repr(a) == repr(b)


def identity(value: Any) -> Hashable:
    """Equal for values that are the `same`."""
    if not isinstance(value, tuple | list):
        return value if isinstance(value, Value) else repr(value)
    if type(value) is tuple and INTEGERS.issuperset(map(type, value)):
        return value
    return type(value), *map(identity, value)


def bind(variable: Var, value: Any, bindings: Bindings) -> Bindings | None:
    if variable.is_constrained and not variable.admits(value):
        return None
    if variable.name == WILDCARD:
        return bindings
    if variable.name in bindings:
        return bindings if same(bindings[variable.name], value) else None
    return {**bindings, variable.name: value}


def unify(pattern: Any, value: Any, bindings: Bindings) -> list[Bindings]:
    """Every way to extend `bindings` so that the pattern is the value. Stars allow several."""
    if isinstance(pattern, Var):
        return [] if (bound := bind(pattern, value, bindings)) is None else [bound]
    if type(pattern) is not tuple:
        return [bindings] if same(pattern, value) else []
    return unify_items(pattern, value, bindings) if type(value) is tuple else []


def unify_items(
    patterns: Sequence[Any], values: Sequence[Any], bindings: Bindings, start: int = 0
) -> list[Bindings]:
    """Unifies `patterns` with `values[start:]`."""
    if not patterns:
        return [bindings] if start == len(values) else []
    first, rest = patterns[0], patterns[1:]
    found: list[Bindings] = []
    if type(first) is not Star:
        for bound in unify(first, values[start], bindings) if start < len(values) else ():
            found += unify_items(rest, values, bound, start + 1)
        return found
    stars = [*map(type, rest)].count(Star)
    latest = len(values) - len(rest) + stars
    # A plain wildcard takes no slice, which keeps a search of a long list linear.
    is_ignored = first.item.name == WILDCARD and not first.item.is_constrained
    for end in range(start if stars else max(start, latest), latest + 1):
        starred = bindings if is_ignored else bind(first.item, tuple(values[start:end]), bindings)
        if starred is not None:
            found += unify_items(rest, values, starred, end)
    return found

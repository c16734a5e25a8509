"""Unifying the arguments of a pattern with the arguments of an op."""

from collections.abc import Hashable, Sequence
from typing import Any

import unification

from rewrite_engine.ir.terms import INTEGERS, Value
from rewrite_engine.language.patterns import WILDCARD, Star, Var, variables, walk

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


class _Exact:
    """A leaf that `unification` compares with `same`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Exact) and same(self.value, other.value)

    def __hash__(self) -> int:
        return 0


def _to_logic(term: Any) -> Any:
    if isinstance(term, Var):
        return unification.var() if term.name == WILDCARD else unification.var(term.name)
    return tuple(map(_to_logic, term)) if type(term) is tuple else _Exact(term)


def _from_logic(term: Any) -> Any:
    return term.value if isinstance(term, _Exact) else tuple(map(_from_logic, term))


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
    if type(value) is not tuple:
        return []
    is_flat = tuple not in map(type, pattern)
    if is_flat or any(isinstance(part, Star) or _is_constrained(part) for part in walk(pattern)):
        return unify_items(pattern, value, bindings)
    return _unify_structure(pattern, value, bindings)


def _is_constrained(part: Any) -> bool:
    return isinstance(part, Var) and part.is_constrained


def _unify_structure(pattern: Any, value: Any, bindings: Bindings) -> list[Bindings]:
    logic = {variable.name: unification.var(variable.name) for variable in variables(pattern)}
    known = {logic[name]: _to_logic(bindings[name]) for name in logic if name in bindings}
    found = unification.unify(_to_logic(pattern), _to_logic(value), known)
    if found is False:
        return []
    return [bindings | {name: _from_logic(found[variable]) for name, variable in logic.items()}]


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

"""Unifying the arguments of a pattern with the arguments of an op."""

from collections.abc import Iterator, Sequence
from typing import Any

import unification

from rewrite_engine.language.patterns import WILDCARD, Star, Var, variables, walk
from rewrite_engine.terms import Value

Bindings = dict[str, Any]


def same(a: Any, b: Any) -> bool:
    """Equality as a parameter: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if isinstance(a, Value) or isinstance(b, Value):
        return a is b
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or repr(a) == repr(b)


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


def unify(pattern: Any, value: Any, bindings: Bindings) -> Iterator[Bindings]:
    """Every way to extend `bindings` so that the pattern is the value. Stars allow several."""
    if isinstance(pattern, Var):
        if (bound := bind(pattern, value, bindings)) is not None:
            yield bound
    elif type(pattern) is not tuple:
        if same(pattern, value):
            yield bindings
    elif type(value) is tuple:
        if any(isinstance(part, Star) or _is_constrained(part) for part in walk(pattern)):
            yield from unify_items(pattern, value, bindings)
        else:
            yield from _unify_structure(pattern, value, bindings)


def _is_constrained(part: Any) -> bool:
    return isinstance(part, Var) and part.is_constrained


def _unify_structure(pattern: Any, value: Any, bindings: Bindings) -> Iterator[Bindings]:
    logic = {variable.name: unification.var(variable.name) for variable in variables(pattern)}
    known = {logic[name]: _to_logic(bindings[name]) for name in logic if name in bindings}
    found = unification.unify(_to_logic(pattern), _to_logic(value), known)
    if found is not False:
        yield bindings | {name: _from_logic(found[variable]) for name, variable in logic.items()}


def unify_items(
    patterns: Sequence[Any], values: Sequence[Any], bindings: Bindings, start: int = 0
) -> Iterator[Bindings]:
    """Unifies `patterns` with `values[start:]`."""
    if not patterns:
        if start == len(values):
            yield bindings
        return
    first, rest = patterns[0], patterns[1:]
    if not isinstance(first, Star):
        if start < len(values):
            for bound in unify(first, values[start], bindings):
                yield from unify_items(rest, values, bound, start + 1)
        return
    latest = len(values) - sum(not isinstance(pattern, Star) for pattern in rest)
    earliest = start if any(isinstance(pattern, Star) for pattern in rest) else max(start, latest)
    for end in range(earliest, latest + 1):
        # A wildcard takes no slice, which keeps a search of a long list linear.
        taken = () if first.item.name == WILDCARD else tuple(values[start:end])
        if (starred := bind(first.item, taken, bindings)) is not None:
            yield from unify_items(rest, values, starred, end)

"""Patterns and terms as terms of `unification`, and so of `kanren`.

This is the meaning of a match. `unify.py` and `matching.py` are its compiled form, for the search.
"""

import itertools
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import unification
from unification import assoc, isvar
from unification.core import _reify, _unify, construction_sentinel, isground

from rewrite_engine.ir.terms import Op, Term
from rewrite_engine.language.patterns import (
    COMPOUND,
    WILDCARD,
    Chain,
    OpPattern,
    Star,
    Var,
    mapped,
    normalised,
    parts,
    variables,
    with_parts,
)
from rewrite_engine.language.unify import Bindings, same

State = Mapping[Any, Any]
"""A substitution."""

Goal = Callable[[State], Iterator[State]]

Readings = Callable[[Any, Any, State], Iterable[tuple[Any, Any]]]
"""For two ops, the pairs of lists of which one must unify if the ops are to."""

_ANYTHING = Var(WILDCARD)
_OPS = (Term, *COMPOUND)


@dataclass(frozen=True, eq=False)
class _Pending:
    """A constrained variable that has no value yet. `unification` would bind a bare one unasked."""

    variable: Var


def equal(left: Any, right: Any, readings: Readings) -> Goal:
    """Succeeds once for each way in which the two unify."""

    def goal(state: State) -> Iterator[State]:
        (a, of_a), (b, of_b) = _followed(left, state), _followed(right, state)
        is_ignored = isvar(a) and a == _ANYTHING
        found: Iterator[State]
        if a is b or is_ignored or (isvar(b) and b in (_ANYTHING, a)):
            found = iter([state])
        elif isvar(a) or isvar(b):
            found = iter([assoc(state, a, b) if isvar(a) else assoc(state, b, a)])
        elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
            found = _items(tuple(a), tuple(b), readings, state)
        elif isinstance(a, _OPS) and isinstance(b, _OPS):
            found = (s for pair in readings(a, b, state) for s in equal(*pair, readings)(state))
        elif isinstance(a, Number) or isinstance(b, Number):
            found = iter([state] * same(a, b))
        else:
            found = iter([] if (s := unification.unify(a, b, state)) is False else [s])
        for constrained in of_a + of_b:
            found = itertools.chain.from_iterable(
                map(_admitted(constrained, b if is_ignored else a), found)
            )
        return found

    return goal


def _followed(term: Any, state: State) -> tuple[Any, list[Var]]:
    """What a term stands for, and the constrained variables on the way there."""
    constrained = []
    while isinstance(term, _Pending) or isvar(term):
        term = term.variable if isinstance(term, _Pending) else term
        if isinstance(term, Var) and term.is_constrained:
            constrained.append(term)
        if term not in state:
            break
        term = state[term]
    return term, constrained


def _admitted(constrained: Var, term: Any) -> Goal:
    def goal(state: State) -> Iterator[State]:
        value = _followed(term, state)[0]
        if not isvar(value):
            value = normalised(unification.reify(value, state))
            is_known = not isinstance(value, OpPattern) and isground(value, state)
            return iter([state] if is_known and constrained.admits(value) else [])
        pending = _Pending(replace(constrained, name=unification.var(prefix="constrained").token))
        return iter([state if value == _ANYTHING else assoc(state, value, pending)])

    return goal


def _items(
    a: tuple[Any, ...], b: tuple[Any, ...], readings: Readings, state: State
) -> Iterator[State]:
    # In a loop, for a list may be longer than Python's stack is deep.
    while a and b and a[0] is b[0] and not isinstance(a[0], Star | Var):
        a, b = a[1:], b[1:]
    for first, rests in _first_items(a, b, state):
        for found in equal(first[0], first[1], readings)(state):
            yield from _items(rests[0], rests[1], readings, found)
    if not a and not b:
        yield state


def _first_items(a: tuple[Any, ...], b: tuple[Any, ...], state: State) -> Iterator[Any]:
    """Each way to part two lists into a pair to unify first, and the two lists that are left."""
    held = [_followed(s[0].item, state)[0] if s and type(s[0]) is Star else None for s in (a, b)]
    if isinstance(held[0], list | tuple):
        yield (a[0].item, held[0]), ((*held[0], *a[1:]), b)
    elif isinstance(held[1], list | tuple):
        yield (b[0].item, held[1]), (a, (*held[1], *b[1:]))
    elif any(map(isvar, held)):
        if not isvar(held[0]) or (isvar(held[1]) and len(b) < len(a)):
            a, b = b, a
        # A last star first takes as many items as leave the two equally long.
        likeliest = 0 if Star in map(type, a[1:]) else len(b) - len(a) + 1
        for end in sorted(range(len(b) + 1), key=lambda end: abs(end - likeliest)):
            taken = b[0].item if end == 1 and type(b[0]) is Star else b[:end]
            yield (a[0].item, taken), (a[1:], b[end:])
    elif a and b and (type(a[0]) is Star) == (type(b[0]) is Star):
        yield (a[0].item, b[0].item) if type(a[0]) is Star else (a[0], b[0]), (a[1:], b[1:])


def _built_in_readings(a: Any, b: Any, state: State) -> Iterable[tuple[Any, Any]]:
    # `unification.unify` takes no context, and only the API knows which IR and rules are built in.
    readings: Readings = pkgutil.resolve_name("rewrite_engine.api.matches:readings_under")([])
    return readings(a, b, state)


def bind_all(pattern: Any, value: Any, bindings: Bindings) -> list[Bindings]:
    """Every way to extend `bindings` so that the pattern is the value."""
    own = variables(pattern)
    state = {variable: bindings[variable.name] for variable in own if variable.name in bindings}
    return [
        bindings | {variable.name: found[variable] for variable in own}
        for found in equal(pattern, value, _built_in_readings)(state)
    ]


def _first_answer(a: Any, b: Any, state: State) -> State | bool:
    return next(equal(a, b, _built_in_readings)(state), False)


def _reified_pattern(pattern: Any, state: State) -> Any:
    inner = yield _reify(parts(pattern), state)
    yield construction_sentinel
    yield mapped(with_parts(pattern, normalised(inner)), _spliced)


def _spliced(part: Any) -> Any:
    if type(part) is not tuple:
        return part
    runs = [i.item if isinstance(i, Star) and type(i.item) is tuple else [i] for i in part]
    return tuple(itertools.chain.from_iterable(runs))


def _reified_term(term: Term, state: State) -> Any:
    op, given = term.op, (term.operands, tuple(term.op.params.values()))
    inner = yield _reify(given, state)
    yield construction_sentinel
    operands, values = inner
    op = Op(op.name, dict(zip(op.params, values, strict=True)), op.variant, op.notes)
    # A matched term is known by its identity.
    yield term if same(given, inner) else Term(op, operands, term.type)


def _register() -> None:
    for ours, other in itertools.product((Var, _Pending), (Var, _Pending, unification.Var, object)):
        _unify.add((ours, other, Mapping), _first_answer)
        _unify.add((other, ours, Mapping), _first_answer)
    for pair in itertools.product((OpPattern, Chain, Term), repeat=2):
        _unify.add((*pair, Mapping), _first_answer)
    _reify.add((_Pending, Mapping), lambda pending, state: _reify(pending.variable, state))
    _reify.add((Term, Mapping), _reified_term)
    _reify.register((Star, *COMPOUND), Mapping)(_reified_pattern)


_register()

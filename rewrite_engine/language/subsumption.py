"""Finding rules that say nothing which a more general rule does not say already.

The general rule's variables become logic variables and the special rule's become constants, so
that unification is one-way matching. It is syntactic: it may miss a case, and invents none.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import unification

from rewrite_engine.ir.terms import Value
from rewrite_engine.language.patterns import (
    WILDCARD,
    Call,
    Chain,
    Each,
    Let,
    OpPattern,
    Star,
    Var,
    walk,
)
from rewrite_engine.language.rule import Rule

_STAR = "*"


class _Encoding:
    """A rule as nested tuples. A name stands for the whole pattern that bears it."""

    def __init__(self, rule: Rule, is_general: bool) -> None:
        self.is_general = is_general
        self.heads: list[tuple[Any, frozenset[Any]]] = []
        """For each op of a general pattern, its variable and the names that it allows."""
        self.singles: list[Any] = []
        """Variables that stand for one item, and so cannot take a starred one."""
        self.conditions: list[Any] = []
        self._variables: dict[str, Any] = {}
        self._nodes: dict[int, Any] = {}
        matched = [p for p in walk((rule.roots, rule.given)) if isinstance(p, OpPattern)]
        self._named = {p.name: p for p in matched if p.name}
        self._matched = set(map(id, matched))
        self.equation = (rule.replace, self.encode(rule.roots), self.encode(rule.output))
        self.conditions += [self.encode(part) for part in (*rule.given, *rule.clauses)]

    def encode(self, part: Any) -> Any:
        match part:
            case Var():
                return self._variable(part)
            case Star(item):
                return (_STAR, self.encode(item))
            case tuple():
                return ("list", *map(self.encode, part))
            case OpPattern():
                return self._node(part)
            case Call():
                return ("call", part.function, self._arguments(part))
            case Let(pattern, value):
                return ("let", self.encode(pattern), self.encode(value))
            case Each(body, variable, items):
                return ("each", self.encode((body, Var(variable), items)))
            case Chain(base, steps, name):
                return ("chain", steps, self.encode((base, name and Var(name))))
        return ("literal", id(part) if isinstance(part, Value) else repr(part))

    def _variable(self, variable: Var) -> Any:
        name = variable.name
        if name in self._named:
            encoded = self._node(self._named[name])
        elif name in self._variables:
            encoded = self._variables[name]
        else:
            encoded = unification.var() if self.is_general else object()
            self.singles.append(encoded)
            if name != WILDCARD:
                self._variables[name] = encoded
        for field in ("shape", "dtype", "constant", "value", "where"):
            if (constraint := getattr(variable, field)) is not None:
                self.conditions.append((field, encoded, repr(constraint)))
        return encoded

    def _node(self, pattern: OpPattern) -> Any:
        if id(pattern) not in self._nodes:
            self._nodes[id(pattern)] = object()  # A pattern may mention its own name.
            head: Any
            if isinstance(pattern.op, Var):
                head = self._variable(pattern.op)
            else:
                head = frozenset(pattern.op if isinstance(pattern.op, tuple) else [pattern.op])
                if self.is_general and id(pattern) in self._matched:
                    self.heads.append((unification.var(), head))
                    head = self.heads[-1][0]
            # Two open or optional patterns that read alike need not match one value.
            is_exact = not (pattern.is_open or pattern.repeat)
            rest = None if is_exact else self._variable(Var(WILDCARD))
            arguments = self._arguments(pattern), pattern.properties
            self._nodes[id(pattern)] = ("op", head, pattern.repeat, rest, arguments)
        return self._nodes[id(pattern)]

    def _arguments(self, call: Call | OpPattern) -> Any:
        keywords = [(name, self.encode(call.kwargs[name])) for name in sorted(call.kwargs)]
        return (self.encode(call.args), *keywords)


class _Encoded(NamedTuple):
    name: str
    general: _Encoding
    special: _Encoding


def _implied(wanted: Sequence[Any], known: Sequence[Any], state: Any) -> Iterator[Any]:
    """Each way in which all the wanted conditions are among the known ones."""
    if not wanted:
        yield state
        return
    for condition in known:
        if (extended := unification.unify(wanted[0], condition, state)) is not False:
            yield from _implied(wanted[1:], known, extended)


def _subsumes(general: _Encoding, special: _Encoding) -> bool:
    state = unification.unify(general.equation, special.equation, {})
    return state is not False and any(
        all(found[head] <= names for head, names in general.heads)
        and not any(_is_starred(found.get(single)) for single in general.singles)
        for found in _implied(general.conditions, special.conditions, state)
    )


def _is_starred(encoded: Any) -> bool:
    return isinstance(encoded, tuple) and encoded[0] == _STAR


def subsumed(rules: Sequence[Rule]) -> dict[str, str]:
    """For each needless rule, one that covers it. Of two that are alike, the later is needless."""
    encoded = [_Encoded(r.name, _Encoding(r, True), _Encoding(r, False)) for r in rules]
    covers: dict[str, list[str | None]] = {}
    for index, rule in enumerate(encoded):
        candidates = (
            other.name
            for place, other in enumerate(encoded)
            if other.name != rule.name
            and _subsumes(other.general, rule.special)
            and (place < index or not _subsumes(rule.general, other.special))
        )
        covers.setdefault(rule.name, []).append(next(candidates, None))
    # A two-way rule is here twice, and is needless only if both directions are.
    return {name: found[0] for name, found in covers.items() if found[0] and all(found)}

"""Patterns that the search for instances cannot build, as plain ones that it can.

They only serve to make a graph. What is checked is the rule itself, matched on that graph.
"""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rewrite_engine.language.patterns import (
    WILDCARD,
    Each,
    Let,
    OpPattern,
    Star,
    Var,
    mapped,
    parts,
    walk,
    with_parts,
)
from rewrite_engine.language.query import Query, compile_rule
from rewrite_engine.language.rule import WEIGHT, Rule

_LENGTHS = (2, 3, 1)


def forms(rule: Rule) -> list[Query]:
    """The queries to find instances of."""
    declared = rule.declared or rule
    patterns = list(walk((declared.roots, declared.given)))
    lists = [part for part in patterns if isinstance(part, Each)]
    if declared is rule and not any(map(_is_weight, patterns)):
        return compile_rule(rule)
    lengths = _LENGTHS[: 1 if not lists else 2 if declared.siblings else None]
    firsts = range(1 + max([len(each.others) for each in lists], default=0))
    plain = [_Unrolling(*choice).rule(declared) for choice in itertools.product(lengths, firsts)]
    return [query for one in plain for query in compile_rule(one)]


def _is_weight(part: Any) -> bool:
    return isinstance(part, OpPattern) and part.op == (WEIGHT,)


class _Unrolling:
    """Each list has `length` items, which take its alternatives in turn from the `first`."""

    def __init__(self, length: int, first: int) -> None:
        self.length, self.first = length, first
        self.clauses: list[Any] = []
        self._placed: set[str | None] = set()
        self._numbers = itertools.count()

    def rule(self, declared: Rule) -> Rule:
        plain = copy.copy(declared)
        roots = self._plain(declared.roots)
        plain.roots = roots[0] if declared.siblings else roots
        given = self._plain(declared.given)
        weights = [part for part in (*plain.roots, *given) if type(part) is Var and part.constant]
        plain.given = tuple([part for part in given if type(part) is not Var])
        plain.given += tuple([OpPattern(("view",), w, Var(WILDCARD)) for w in weights])
        plain.declared, plain.absent = declared, ()
        plain.clauses = (*self.clauses, *declared.clauses)
        return plain

    def _plain(self, pattern: Any) -> Any:
        if isinstance(pattern, Each):
            return tuple(self._items(pattern))
        if _is_weight(pattern):
            return Var(pattern.name or f"weight#{next(self._numbers)}", constant=True)
        if isinstance(pattern, OpPattern) and pattern.name:
            if pattern.name in self._placed:
                return Var(pattern.name)
            self._placed.add(pattern.name)
        inner: list[Any] = []
        for part in parts(pattern):
            is_spliced = isinstance(part, Star) and isinstance(part.item, Each)
            inner += self._items(part.item) if is_spliced else [self._plain(part)]
        if isinstance(pattern, OpPattern) and len(inner) != len(parts(pattern)):
            count = len(inner) - len(pattern.kwargs)
            kwargs = dict(zip(pattern.kwargs, inner[count:], strict=True))
            return pattern.changed(args=(*inner[:count], Star(Var(WILDCARD))), kwargs=kwargs)
        return with_parts(pattern, tuple(inner))

    def _items(self, each: Each) -> Iterator[Any]:
        options, marks = (each, *each.others), [next(self._numbers) for _ in range(self.length)]
        for position, mark in enumerate(marks):
            option = options[(self.first + position) % len(options)]
            body, condition = _marked((option.body, option.condition), each.targets, mark)
            yield self._plain(body)
            self.clauses += [] if condition is True else [condition]
        for target, items in zip(each.targets, each.items, strict=True):
            self.clauses.append(Let(items, tuple([Var(f"{target}_{mark}") for mark in marks])))


def _marked(pattern: Any, targets: tuple[str, ...], mark: int) -> Any:
    def renamed(part: Any) -> Any:
        if isinstance(part, Var) and part.name in targets:
            return replace(part, name=f"{part.name}_{mark}")
        if isinstance(part, OpPattern) and part.name in targets:
            return part.named(f"{part.name}_{mark}")
        return part

    return mapped(pattern, renamed)

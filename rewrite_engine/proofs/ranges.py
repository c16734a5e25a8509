"""What is known of the integers on one path, and what plainly follows from it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rewrite_engine.proofs import solver
from rewrite_engine.proofs.polynomials import (
    ONE,
    Monomial,
    Polynomial,
    cofactor,
    constant,
    linear_in,
    minus,
    negated,
    plus,
    substituted,
    times,
    variables,
)
from rewrite_engine.proofs.solver import AT_LEAST_ZERO, EITHER, NOT_ZERO, ZERO, Answer, Statement


class Ranges:
    def __init__(self) -> None:
        self.low: list[float] = []
        self.high: list[float] = []
        """By variable: integers, or infinite."""
        self.extent: dict[int, Polynomial] = {}
        """What a variable is less than."""
        self.solved: dict[int, Polynomial] = {}
        """The variables that have been replaced, each by a polynomial of those that have not."""
        self.statements: list[Statement] = []
        """The rest."""
        self.definitions: list[Statement] = []
        """Those that only give a new variable its meaning."""
        self.remarks: list[Statement] = []
        """Those that serve only to tell whether some numbers lead along the path."""

    def normal(self, p: Polynomial) -> Polynomial:
        return substituted(p, self.solved) if self.solved else p

    def span(self, monomial: Monomial) -> tuple[float, float]:
        if len(monomial) == 1:
            return self.low[monomial[0]], self.high[monomial[0]]
        lows = [self.low[variable] for variable in monomial]
        if min(lows, default=0) < 0:
            return -math.inf, math.inf
        highs = [self.high[variable] for variable in monomial]
        return math.prod(lows), 0 if 0 in highs else math.prod(highs)

    def least(self, p: Polynomial) -> float:
        """A lower bound, term by term."""
        total, low = 0, self.low
        for monomial, term in p.items():
            bounds: Any = low if term > 0 else self.high
            for variable in monomial:
                if low[variable] < 0 and len(monomial) > 1:
                    return -math.inf
                term = term and bounds[variable] and term * bounds[variable]
            total += term
        return total

    def is_plain(self, p: Polynomial) -> bool:
        """Whether `p >= 0` follows from the variables' ranges alone, by simple steps."""
        if self.least(p) >= 0:
            return True
        for variable in sorted(self.extent.keys() & variables(p), reverse=True):
            parts = linear_in(p, variable)
            if parts and parts[0] and self._is_dominated(negated(parts[0])):
                last = minus(self.normal(self.extent[variable]), ONE)
                p = plus(times(parts[0], last), parts[1])
        return self._is_dominated(p)

    def _is_dominated(self, p: Polynomial) -> bool:
        if self.least(p) >= 0:
            return True
        gains = [monomial for monomial, c in p.items() if c > 0]
        for monomial, c in p.items():
            if c < 0 and all(cofactor(gain, monomial) is None for gain in gains):
                return False
        if any(self.low[variable] < 0 for variable in variables(p)):
            return False
        # With each variable counted from its least value, no coefficient may be negative.
        shifts = {v: {(v,): 1, (): int(self.low[v])} for v in variables(p) if self.low[v]}
        return all(c > 0 for c in substituted(p, shifts).values())

    def has_free_term(self, p: Polynomial) -> bool:
        """Whether it has a variable with no range, and that no comparison has been about."""
        own = {v for v in variables(p) if self.low[v] == -math.inf == -self.high[v]}
        defined = [parts[0] for form, parts in self.definitions if form == EITHER]
        compared = [parts[0] for _, parts in self.statements]
        return bool(own and own.difference(*map(variables, defined + compared)))

    def is_within(self, p: Polynomial, extent: Polynomial) -> bool:
        return self.is_plain(p) and self.is_plain(minus(minus(extent, ONE), p))

    def everything(self) -> list[Statement]:
        free = [(v,) for v in range(len(self.low)) if v not in self.solved]
        remarks = [Statement(form, (*map(self.normal, parts),)) for form, parts in self.remarks]
        return [*self._all_statements(), *remarks, *self._bounds(free)]

    def excludes(self, claim: Statement, is_linear: bool = True) -> bool:
        """Whether the solver shows that the claim cannot hold."""
        keys: Callable[[Polynomial], Any] = dict.keys if is_linear else _singly
        related, known = [claim], dict.fromkeys(itertools.chain(*map(keys, claim.parts)))
        others = [(s, [*itertools.chain(*map(keys, s.parts))]) for s in self._all_statements()]
        while near := [o for o in others if any(key and key in known for key in o[1])]:
            for other in near:
                others.remove(other)
                related.append(other[0])
                known.update(dict.fromkeys(other[1]))
        if is_linear and all(statement.form == NOT_ZERO for statement in related[1:]):
            return False
        return solver.ask([*related, *self._bounds(known)], is_linear) is Answer.NONE

    def _all_statements(self) -> Iterator[Statement]:
        yield from self.statements
        for form, parts in self.definitions:
            parts = tuple(map(self.normal, parts))
            yield Statement(form, (self._cancelled(parts[0]),) if form == ZERO else parts)
        for variable, extent in self.extent.items():
            room = minus(self.normal(extent), {(variable,): 1, (): 1})
            yield Statement(AT_LEAST_ZERO, (room,))

    def _cancelled(self, p: Polynomial) -> Polynomial:
        """Over the positive variables that are in every term."""
        while p and (
            shared := [v for v in min(p, key=len) if self.low[v] > 0 and all(v in m for m in p)]
        ):
            p = {cofactor(monomial, shared[:1]) or (): c for monomial, c in p.items()}
        return p

    def _bounds(self, monomials: Iterable[Monomial]) -> Iterator[Statement]:
        for monomial in filter(None, monomials):
            for sign, bound in zip((1, -1), self.span(monomial), strict=True):
                if abs(bound) != math.inf:
                    p = plus({monomial: sign}, constant(int(bound)), -sign)
                    yield Statement(AT_LEAST_ZERO, (p,))


def _singly(p: Polynomial) -> list[Monomial]:
    return [(variable,) for monomial in p for variable in monomial]

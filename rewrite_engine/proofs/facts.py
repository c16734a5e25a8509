"""Deciding comparisons of unknown integers. What is not settled is a choice, and then a fact.

Solvers are poor at products, so an equation replaces a variable wherever it can: once `a` divides
`b`, there is no `b` any more, only `a * k`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.proofs.paths import Impossible, Path, TooEarly
from rewrite_engine.proofs.polynomials import (
    ONE,
    Monomial,
    Polynomial,
    below_zero,
    cofactor,
    constant,
    divided,
    is_constant,
    linear_in,
    minus,
    negated,
    plus,
    reduced,
    solutions,
    substituted,
    times,
    variables,
)
from rewrite_engine.proofs.ranges import Ranges
from rewrite_engine.proofs.solver import AT_LEAST_ZERO, NOT_ZERO, ZERO, Statement


class Stretch(NamedTuple):
    """What a size that broadcasts is, unless it is 1."""

    whole: Polynomial
    givers: list[Polynomial]
    """If there are any, one of these sizes is the whole."""


class Division(NamedTuple):
    dividend: Polynomial
    divisor: Polynomial
    quotient: Polynomial
    remainder: Polynomial

    @property
    def equation(self) -> Polynomial:
        return minus(self.dividend, plus(times(self.divisor, self.quotient), self.remainder))


class Facts(Ranges):
    def __init__(self, path: Path, is_rough: bool = False) -> None:
        super().__init__()
        self.path = path
        self.is_rough = is_rough
        """Whether the path also stands for runs that cannot be. Then a doubt shows nothing."""
        self.stretches: dict[int, Stretch] = {}
        self.postponed: list[Callable[[], None]] = []
        """Requirements of the pattern's ops that have yet to be assumed."""
        self.positions: set[int] = set()
        """The variables that number elements. No size depends on one."""
        self.divisions: list[Division] = []
        self.sums: list[tuple[Polynomial, Polynomial]] = []
        """Each with the variable that stands for it."""
        self.is_assuming = False
        """Whether an op's requirements are taken as given, as in a pattern, or are tested."""
        self.first_universal = math.inf
        """No choice may depend on this variable or a later one."""

    def variable(self, low: float = -math.inf, extent: Polynomial | None = None) -> int:
        self.low.append(low)
        self.high.append(math.inf)
        if extent is not None:
            self.extent[len(self.low) - 1] = extent
            self.high[-1] = -self.least(negated(extent)) - 1
        return len(self.low) - 1

    def position(self, extent: Polynomial | None, low: float = 0) -> Polynomial:
        if extent == ONE:
            return {}
        self.positions.add(variable := self.variable(low, extent))
        return {(variable,): 1}

    def has_positions(self, p: Polynomial) -> bool:
        return not all(map(self.positions.isdisjoint, p))

    def is_at_least_zero(self, p: Polynomial) -> bool:
        p = self.normal(p)
        if is_constant(p):
            return p.get((), 0) >= 0
        if self.least(p) >= 0:
            return True
        if self.positions and (rows := self.path.recall(self._whole_rows, p)) is not None:
            return self.is_at_least_zero(rows)
        if (known := self.path.recall(self.sign, p)) is not None:
            return known
        holds = self._choose(p)
        self.assume_at_least_zero(p if holds else below_zero(p), is_chosen=True)
        return holds

    def sign(self, p: Polynomial) -> bool | None:
        """Whether `p >= 0`, if that is settled."""
        sides = (True, p), (False, below_zero(p))
        for answer, side in sides:
            if self.is_plain(side):
                return answer
        for answer, side in sides:
            if self.excludes(Statement(AT_LEAST_ZERO, (side,))):
                return not answer
        return None

    def _whole_rows(self, p: Polynomial) -> Polynomial | None:
        """`q`, where `p = q * stride + r` and `0 <= r < stride`: it has the sign of `p`."""
        for variable in sorted(self.positions & variables(p)):
            slope = (linear_in(p, variable) or ({}, {}))[0]
            for stride in (slope, negated(slope)):
                is_stride = stride != ONE and self.least(stride) >= 1
                if is_stride and (found := self.plain_division(p, stride)):
                    return found[0]
        return None

    def plain_division(self, a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial] | None:
        quotient, remainder = divided(a, b)
        if not remainder:
            return quotient, remainder
        for carry in (0, -1, 1):
            if self.is_within(rest := plus(remainder, b, -carry), b):
                return plus(quotient, ONE, carry), rest
        return None

    def is_zero(self, p: Polynomial) -> bool:
        p = self.normal(p)
        if is_constant(p):
            return not p
        if self.least(p) > 0:
            return False
        if (stretched := self._stretched(p)) and max(map(len, p)) == 1:
            self._decide_stretch(min(stretched))
            return self.is_zero(p)
        if not stretched and (parts := _factored(p)) is not None:
            return any(map(self.is_zero, parts))
        known = self.path.recall(self._zeroness, p)
        if holds := self._choose(p) if known is None else known:
            self.assume_zero(p, is_chosen=known is None)
        elif known is None:
            self._assume_not_zero(p)
        return holds

    def _stretched(self, p: Polynomial) -> set[int]:
        return self.stretches.keys() & variables(p) if self.stretches else set()

    def _decide_stretch(self, variable: int) -> None:
        whole, givers = self.stretches[variable]
        size: Polynomial = {(variable,): 1}
        is_giver = [p for p in map(self.normal, givers) if p != ONE] == [size]
        is_whole = is_giver or self.is_zero(minus(whole, ONE)) or self.path.choose(2)
        self.stretches.pop(variable, None)
        self.assume_zero(minus(size, whole if is_whole else ONE))

    def _zeroness(self, p: Polynomial) -> bool | None:
        if any(Statement(NOT_ZERO, (own,)) in self.statements for own in (p, negated(p))):
            return False
        if not _has_integer_roots(p) or any(map(self.is_plain, (minus(p, ONE), below_zero(p)))):
            return False
        if self.excludes(Statement(ZERO, (p,))):
            return False
        return self.excludes(Statement(NOT_ZERO, (p,))) or None

    def _choose(self, p: Polynomial) -> bool:
        if max(variables(p)) >= self.first_universal:
            raise TooEarly
        return bool(self.path.choose(2))

    def assume_at_least_zero(self, p: Polynomial, is_chosen: bool = False) -> None:
        p = reduced(self.normal(p))
        if self.least(p) >= 0:
            return
        if (most := -self.least(negated(p))) <= 0:
            if most < 0:
                raise Impossible
            self.assume_zero(p)
            return
        terms = [monomial for monomial in p if monomial]
        if self._bounds_position(p, is_chosen):
            return
        if len(terms) == 1 and len(terms[0]) == 1:
            self._narrow(terms[0][0], p[terms[0]], p.get((), 0))
        elif len(terms) == 1 and p[terms[0]] > 0 > p.get((), 0) and self.span(terms[0])[0] == 0:
            for variable in terms[0]:
                self.assume_at_least_zero({(variable,): 1, (): -1})
            self.assume_at_least_zero(p)
        elif not self.is_plain(p):
            self._note(AT_LEAST_ZERO, p)

    def _narrow(self, variable: int, sign: int, offset: int) -> None:
        if sign > 0:
            self.low[variable] = -offset
        else:
            self.high[variable] = offset

    def _bounds_position(self, p: Polynomial, is_chosen: bool) -> bool:
        """Takes `p >= 0` into the range of its one position, so that it can still be split."""
        own = self.positions & variables(p)
        if len(own) != 1 or (bound := solutions(p).get(variable := own.pop())) is None:
            return False
        if p[variable,] > 0:
            if is_chosen:
                self.replace(variable, plus(bound, self.position(None)))
            return is_chosen
        if is_taken := is_chosen or variable not in self.extent:
            self.set_extent(variable, plus(bound, ONE))
        return is_taken

    def set_extent(self, variable: int, extent: Polynomial) -> None:
        if variable in self.extent:
            room = minus(self.normal(self.extent[variable]), {(variable,): 1, (): 1})
            self._note(AT_LEAST_ZERO, room)
        self.extent[variable] = extent

    def _assume_not_zero(self, p: Polynomial) -> None:
        if is_constant(p := self.normal(p)):
            if not p:
                raise Impossible
        elif (parts := _factored(p)) is not None:
            for part in parts:
                self._assume_not_zero(part)
        elif self.least(p) >= 0:
            self.assume_at_least_zero(minus(p, ONE))
        elif self.least(negated(p)) >= 0:
            self.assume_at_least_zero(below_zero(p))
        else:
            self._note(NOT_ZERO, p)

    def assume_zero(self, p: Polynomial, is_chosen: bool = False) -> None:
        if not (p := self.normal(p)):
            return
        if not _has_integer_roots(p) or max(self.least(p), self.least(negated(p))) > 0:
            raise Impossible
        stretched = self._stretched(p)
        if not stretched and (parts := _factored(p)) is not None:
            if not self.is_zero(parts[0]):
                self.assume_zero(parts[1], is_chosen)
            return
        p = reduced(p)
        found = solutions(p)
        if self.has_positions(p):
            found = {v: value for v, value in found.items() if v in self.positions}
        if stretched:
            found = {v: value for v, value in found.items() if v in stretched}
        if found:
            best = max(found, key=lambda v: (min(found[v].values(), default=1) > 0, v))
            self.replace(best, found[best])
        elif stretched or self.has_positions(p) or not self._equate_products(p, is_chosen):
            self._note(ZERO, p)

    def _equate_products(self, p: Polynomial, is_chosen: bool) -> bool:
        """Equal products of positive integers are made of the same factors."""
        if len(p) != 2:
            return False
        (left, a), (right, b) = sorted(p.items(), key=lambda item: len(item[0]))
        both = left + right
        if a * b > 0 or len({*both}) < len(both) or min(self.low[v] for v in both) < 0:
            return False
        is_chosen &= not self.is_rough or len(both) <= _MOST_FACTORS
        if not (is_chosen or (not left and abs(a) == 1)) or abs(a * b) > _LARGEST_FACTORED:
            return False
        if left and any(self.is_zero({(variable,): 1}) for variable in both):
            self.assume_zero(p)
        elif abs(a * b) > 1:
            number, others = (abs(a), right) if abs(a) > 1 else (abs(b), left)
            prime = next(n for n in range(2, number + 1) if number % n == 0)
            self.replace(self.path.pick(others), {(self.variable(1),): prime})
            self.assume_zero(p, is_chosen)
        else:
            table = [[self.variable(1) for _ in right] for _ in left]
            columns = [[row[place] for row in table] for place in range(len(right))]
            for variable, factors in zip(both, table + columns, strict=True):
                self.assume_zero({(variable,): 1, tuple(factors): -1})
        return True

    def catch_up(self) -> None:
        """From here on, each instance of the path is one that its ops take."""
        self.is_assuming = True
        try:
            while self.postponed:
                self.postponed.pop()()
        except IllTyped:
            raise Impossible from None
        finally:
            self.is_assuming = False

    def _note(self, form: str, p: Polynomial) -> None:
        if (statement := Statement(form, (p,))) not in self.statements:
            self.statements.append(statement)

    def replace(self, variable: int, value: Polynomial) -> None:
        self.stretches.pop(variable, None)
        one = {variable: value}
        self.solved = {v: substituted(p, one) for v, p in self.solved.items()} | one
        stale = [s for s in self.statements if any(variable in m for m in s.parts[0])]
        self.statements = [s for s in self.statements if s not in stale]
        if self.low[variable] != -math.inf:
            self.assume_at_least_zero(minus(value, constant(int(self.low[variable]))))
        if (extent := self.extent.pop(variable, None)) is not None:
            self.assume_at_least_zero(minus(minus(extent, ONE), value))
        if self.high[variable] != math.inf:
            self.assume_at_least_zero(minus(constant(int(self.high[variable])), value))
        for form, (p,) in stale:
            if form == ZERO:
                self.assume_zero(p)
            elif form == NOT_ZERO:
                self._assume_not_zero(p)
            else:
                self.assume_at_least_zero(p)
        while exact := [d for d in self.divisions if not self.normal(d.remainder)]:
            self.divisions.remove(exact[0])
            self.definitions.remove(Statement(ZERO, (exact[0].equation,)))
            self.assume_zero(exact[0].equation, is_chosen=True)


_LARGEST_FACTORED = 16
"""Each prime factor of a coefficient is a choice."""
_MOST_FACTORS = 3
"""Of an equation that a rough path takes apart. Each may be 0, and that is a choice too."""


def _factored(p: Polynomial) -> tuple[Polynomial, Polynomial] | None:
    """A variable that is in every term, and the rest, unless that is a number."""
    if () in p or not (shared := set.intersection(*map(set, p))) or [*map(len, p)] == [1]:
        return None
    part: Monomial = (min(shared),)
    return {part: 1}, {cofactor(monomial, part) or (): c for monomial, c in p.items()}


def _has_integer_roots(p: Polynomial) -> bool:
    divisor = math.gcd(*[c for monomial, c in p.items() if monomial])
    return bool(divisor) and p.get((), 0) % divisor == 0

"""Sizes at which the input runs at all. Its equations are solved by splitting into cases.

A graph that views `[a, b]` as `[2, -1]` runs if `a` is `2 * t`, or if `b` is. The cases of a split
cover all positive solutions, so a result that is right in each is right wherever the input runs.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rewrite_engine.checker.certificate import Certificate
from rewrite_engine.checker.symbols import LARGEST_STATIC, Case, Symbols, primes
from rewrite_engine.errors import VerificationError

Equation = tuple[Sequence[int], Sequence[int]]
"""Two lists of sizes with one product. A negative size is any that fits."""

_MOST_CASES = 1000
_DEEPEST = 40
"""Things learnt in one case. Splitting a size that a quotient hides would never end."""
_LARGEST_FACTORED = 1 << 40


class Conditions(NamedTuple):
    """Under which the input runs, and has the types that were recorded."""

    equations: list[Equation]
    differences: list[int]
    """Sizes such as `5 - a`, which the primes make negative."""


def in_each_case(check: Callable[[Symbols, Conditions], Certificate]) -> Certificate:
    """`check` fills in the conditions. A case is split only if it fails."""
    pending, seen, found = [Symbols()], set[frozenset[tuple[int, int]]](), list[Certificate]()
    while pending:
        symbols, conditions = pending.pop(), Conditions([], [])
        try:
            found.append(check(symbols, conditions))
        except VerificationError:
            cases = _bounded(conditions.differences, symbols) or _split(
                conditions.equations, symbols
            )
            if cases is None or len(seen) > _MOST_CASES or len(symbols.case) > _DEEPEST:
                raise
            for own in map(symbols.given, cases):
                pending += [own] * (frozenset(own.case) not in seen)
                seen.add(frozenset(own.case))
            if not pending and not found:
                raise
    trusted = dict.fromkeys([step for each in found for step in each.trusted])
    caveats = dict.fromkeys([caveat for each in found for caveat in each.caveats])
    return Certificate([*trusted], [*caveats], found[0].placements)


def _bounded(differences: Iterable[int], symbols: Symbols) -> list[Case]:
    """The cases in which one of them is not negative."""
    for size, prime in itertools.product(differences, primes()):
        if (bound := size % prime) < _MOST_CASES and _is_product(bound - size):
            return [((prime, value),) for value in range(1, bound + 1)]
    return []


def _split(equations: Iterable[Equation], symbols: Symbols) -> list[Case] | None:
    """The fewest cases that one equation gives: none if it is false, and `None` if all are hard."""
    unmet = [(a, b) for a, b in equations if math.prod(a) != math.prod(b) and 0 not in (*a, *b)]
    unmet += [(b, a) for a, b in unmet]
    splits = [
        cases
        for a, b in unmet
        if all(map(_is_product, b))
        and (cases := _dividing(math.prod(filter(_is_product, a)), math.prod(b), symbols))
        is not None
    ]
    for a, b in () if splits else unmet:
        # A sum or a quotient is not taken apart, but it may be replaced as a whole.
        if len(a) == 1 and a[0] >= LARGEST_STATIC and min(b) > 0 and math.prod(b) < a[0]:
            return [((a[0], math.prod(b)),)]
    return min(splits, key=len, default=None)


def _dividing(part: int, whole: int, symbols: Symbols) -> list[Case] | None:
    """Cases that cover those in which `part` divides `whole`. `None` if it does, or for a power."""
    common = math.gcd(part, whole)
    (needed, unknowns), (number, factors) = _factored(part // common), _factored(whole // common)
    if max(needed, number) > _LARGEST_FACTORED:
        return None
    if needed > 1:
        least = _divisors(needed)[1]
        return [((n, least * symbols.named((n, least))),) for n in dict.fromkeys(factors)]
    if not unknowns or len({*factors}) < len(factors):
        return None
    # The unknown is a divisor of the number, times a divisor of each factor.
    shares = [(n, symbols.named(object()), symbols.named(object())) for n in factors]
    shared = math.prod([share for _, share, _ in shares])
    parted = [(n, share * rest) for n, share, rest in shares]
    return [((unknowns[0], divisor * shared), *parted) for divisor in _divisors(number)]


def _factored(size: int) -> tuple[int, list[int]]:
    """What is left of a size without the symbols that divide it, and those."""
    found = []
    for prime in primes():
        while size % prime == 0:
            size //= prime
            found.append(prime)
    return size, found


def _is_product(size: int) -> bool:
    return size > 0 and _factored(size)[0] < LARGEST_STATIC


def _divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *[number // n for n in low]})

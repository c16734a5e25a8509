"""Polynomials over the integers, in numbered variables. No function changes its arguments."""

import math
from collections.abc import Iterable, Mapping

Monomial = tuple[int, ...]
"""Its variables in order, each as often as it is a factor."""
Polynomial = dict[Monomial, int]
"""The coefficients that are not 0."""

ONE: Polynomial = {(): 1}


def constant(number: int) -> Polynomial:
    return {(): number} if number else {}


def is_constant(p: Polynomial) -> bool:
    return not p or (len(p) == 1 and () in p)


def variables(p: Polynomial) -> set[int]:
    return set().union(*p)


def plus(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    """`a + factor * b`."""
    total = a.copy()
    for monomial, coefficient in b.items():
        if new := total.get(monomial, 0) + factor * coefficient:
            total[monomial] = new
        else:
            total.pop(monomial, None)
    return total


def minus(a: Polynomial, b: Polynomial) -> Polynomial:
    return plus(a, b, -1)


def negated(p: Polynomial) -> Polynomial:
    return {monomial: -coefficient for monomial, coefficient in p.items()}


def below_zero(p: Polynomial) -> Polynomial:
    """What is 0 or more exactly where `p` is not."""
    return plus(negated(p), ONE, -1)


def times(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, c in a.items():
        for right, d in b.items():
            monomial = tuple(sorted(left + right)) if left and right else left + right
            if new := total.get(monomial, 0) + c * d:
                total[monomial] = new
            else:
                del total[monomial]
    return total


def substituted(p: Polynomial, values: Mapping[int, Polynomial]) -> Polynomial:
    if all(map(values.keys().isdisjoint, p)):
        return p
    total: Polynomial = {}
    for monomial, coefficient in p.items():
        term = {tuple([v for v in monomial if v not in values]): coefficient}
        for variable in monomial:
            if variable in values:
                term = times(term, values[variable])
        total = plus(total, term) if total else term
    return total


def value_of(p: Polynomial, values: Mapping[int, int]) -> int:
    return sum([c * math.prod([values[v] for v in monomial]) for monomial, c in p.items()])


def cofactor(whole: Monomial, part: Iterable[int]) -> Monomial | None:
    """`whole / part`, if that is a monomial."""
    rest = list(whole)
    for variable in part:
        if variable not in rest:
            return None
        rest.remove(variable)
    return tuple(rest)


def _degree_first(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial


def divided(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Some `q` and `r` with `a = q * b + r`, where `r` has no multiple of `b`'s leading term."""
    lead = max(b, key=_degree_first)
    quotient: Polynomial = {}
    while True:
        for monomial, coefficient in a.items():
            count, left = divmod(coefficient, b[lead])
            if count and not (left and monomial) and (rest := cofactor(monomial, lead)) is not None:
                quotient = plus(quotient, {rest: count})
                a = minus(a, times({rest: count}, b))
                break
        else:
            return quotient, a


def linear_in(p: Polynomial, variable: int) -> tuple[Polynomial, Polynomial] | None:
    """`slope` and `rest`, both without the variable, where `p = slope * variable + rest`."""
    slope, rest = {}, {}
    for monomial, coefficient in p.items():
        if variable not in monomial:
            rest[monomial] = coefficient
        elif monomial.count(variable) > 1:
            return None
        else:
            slope[tuple([v for v in monomial if v != variable])] = coefficient
    return slope, rest


def solutions(p: Polynomial) -> dict[int, Polynomial]:
    """For each variable that `p = 0` gives as a polynomial of the others, that one."""
    found = {}
    for monomial, coefficient in p.items():
        if len(monomial) == 1 and abs(coefficient) == 1:
            rest = {m: -coefficient * c for m, c in p.items() if m != monomial}
            if monomial[0] not in variables(rest):
                found[monomial[0]] = rest
    return found


def reduced(p: Polynomial) -> Polynomial:
    """Over the common divisor of its terms. The constant is rounded down, which keeps `p >= 0`."""
    divisor = math.gcd(*[c for monomial, c in p.items() if monomial])
    if divisor < 2:
        return p
    return {monomial: c // divisor for monomial, c in p.items() if c // divisor}

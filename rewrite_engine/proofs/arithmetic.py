"""Quotients and case distinctions as polynomials, and showing that two polynomials are equal."""

import math

from rewrite_engine.proofs.facts import Division, Facts
from rewrite_engine.proofs.polynomials import (
    ONE,
    Polynomial,
    below_zero,
    divided,
    linear_in,
    minus,
    negated,
    plus,
    solutions,
    substituted,
    times,
    variables,
)
from rewrite_engine.proofs.solver import AT_LEAST_ZERO, EITHER, NOT_ZERO, ZERO, Statement


def divide(facts: Facts, a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Python's `divmod`, for a positive `b`."""
    a, b = facts.normal(a), facts.normal(b)
    if b == ONE or not a:
        return a, {}
    if found := facts.path.recall(facts.plain_division, a, b):
        return found
    whole, rest = divided(a, b)
    is_position = facts.has_positions(rest)
    if is_position and _split_a_position(facts, rest, b):
        return divide(facts, a, b)
    for known in facts.divisions:
        if facts.normal(known.divisor) == b and facts.normal(known.dividend) == rest:
            return plus(whole, known.quotient), known.remainder
    may_have_bounds = not facts.has_free_term(rest)
    if is_position and may_have_bounds and facts.path.recall(_is_near, facts, rest, b):
        carry = facts.is_at_least_zero(rest) + facts.is_at_least_zero(minus(rest, b)) - 1
        return plus(whole, ONE, carry), plus(rest, b, -carry)
    low = 0 if may_have_bounds and facts.path.recall(facts.sign, rest) else -math.inf
    if is_position:
        rows = _rows(facts, rest, b) if low == 0 else None
        division = Division(rest, b, facts.position(rows, low), facts.position(b))
    else:
        division = Division(rest, b, {(facts.variable(low),): 1}, {(facts.variable(0, b),): 1})
    facts.divisions.append(division)
    facts.definitions.append(Statement(ZERO, (division.equation,)))
    return plus(whole, division.quotient), division.remainder


def _is_near(facts: Facts, a: Polynomial, b: Polynomial) -> bool:
    """Whether `-b <= a < 2 * b`."""
    return bool(facts.sign(plus(a, b))) and facts.sign(plus(a, b, -2)) is False


def _rows(facts: Facts, a: Polynomial, b: Polynomial) -> Polynomial | None:
    """A count that `a // b` plainly stays below."""
    own = facts.positions & facts.extent.keys() & variables(a)
    end = plus(substituted(a, {v: minus(facts.normal(facts.extent[v]), ONE) for v in own}), ONE)
    rows, left = divided(end, b)
    return rows if not left and facts.is_within(a, end) and not facts.has_positions(rows) else None


def _split_a_position(facts: Facts, a: Polynomial, b: Polynomial) -> bool:
    """Writes a position whose range lies across a multiple of `b` as a row and a column."""
    for variable in sorted(facts.positions & facts.extent.keys() & variables(a)):
        slope = (linear_in(a, variable) or ({}, {}))[0]
        if not slope:
            continue
        width, left = divided(b, slope if facts.least(slope) >= 0 else negated(slope))
        if left or width == ONE or not facts.is_plain(minus(width, ONE)):
            continue
        rows, left = divided(facts.normal(facts.extent[variable]), width)
        if not left and rows != ONE:
            del facts.extent[variable]
            facts.assume_at_least_zero(minus(rows, ONE))
            row, column = facts.position(facts.normal(rows)), facts.position(facts.normal(width))
            facts.replace(variable, plus(times(row, width), column))
            return True
    return False


def either(facts: Facts, test: Polynomial, first: Polynomial, second: Polynomial) -> Polynomial:
    """`first if test >= 0 else second`. The solver tells the cases apart, and no path does."""
    parts = test, first, second = tuple(map(facts.normal, (test, first, second)))
    for form, (result, *own) in facts.definitions:
        if form == EITHER and tuple(map(facts.normal, own)) == parts:
            return facts.normal(result)
    if (known := facts.path.recall(facts.sign, test)) is not None or first == second:
        return first if known else second
    result = {(variable := facts.variable(),): 1}
    facts.definitions.append(Statement(EITHER, (result, *parts)))
    if facts.path.recall(facts.sign, result):
        facts.low[variable] = 0
    return result


def single(facts: Facts, size: Polynomial) -> Polynomial:
    """A size that is a sum, as a variable. That can be replaced by a product, and a sum cannot."""
    if len(size := facts.normal(size)) < 2:
        return size
    for total, name in facts.sums:
        if facts.normal(total) == size:
            return facts.normal(name)
    name = {(facts.variable(max(facts.least(size), 0)),): 1}
    facts.sums.append((size, name))
    facts.definitions.append(Statement(ZERO, (minus(size, name),)))
    return name


def named(facts: Facts, p: Polynomial, extent: Polynomial) -> Polynomial:
    """A position that is known to be in range, in a form of which that is plain."""
    p, extent = facts.normal(p), facts.normal(extent)
    if facts.path.recall(facts.is_within, p, extent):
        return p
    if [*p.values()] == [1] and len(own := next(iter(p))) == 1 and own[0] in facts.positions:
        facts.set_extent(own[0], extent)
        facts.assume_at_least_zero(p)
        return p
    name = facts.position(extent)
    facts.definitions.append(Statement(ZERO, (minus(p, name),)))
    return name


def recombined(facts: Facts, p: Polynomial) -> Polynomial:
    """With each quotient that has met its remainder again as the dividend."""
    for division in reversed(facts.divisions):
        quotient = variables(facts.normal(division.quotient))
        if quotient & variables(p := facts.normal(p)) & facts.positions:
            own = variables(facts.normal(division.remainder))
            found = solutions(facts.normal(division.equation))
            for variable in own & found.keys() & facts.positions:
                whole = substituted(p, {variable: found[variable]})
                p = p if quotient & variables(whole) & facts.positions else whole
    return p


def spelled_out(facts: Facts, p: Polynomial) -> Polynomial:
    """With remainders and names replaced by what they stand for, the latest first."""
    p = facts.normal(p)
    for form, parts in reversed(facts.definitions):
        if p and form == ZERO and (found := solutions(facts.normal(parts[0]))):
            p = substituted(p, {max(found): found[max(found)]})
    return p


def is_surely_zero(facts: Facts, p: Polynomial, asks_solver: bool) -> bool:
    if not (p := facts.normal(p)) or not spelled_out(facts, p):
        return True
    claim = Statement(NOT_ZERO, (p,))
    return facts.excludes(claim) or (asks_solver and facts.excludes(claim, is_linear=False))


def is_surely_multiple(facts: Facts, p: Polynomial, of: Polynomial) -> bool:
    return not divided(spelled_out(facts, p), spelled_out(facts, of) or ONE)[1] and bool(of)


def is_surely_at_least_zero(facts: Facts, p: Polynomial) -> bool:
    claim = Statement(AT_LEAST_ZERO, (below_zero(p := facts.normal(p)),))
    return facts.is_plain(p) or facts.excludes(claim) or facts.excludes(claim, is_linear=False)

"""One element of a tensor, whichever shape that is read in."""

import itertools
import operator
from typing import Any, NamedTuple

from rewrite_engine.proofs import arithmetic
from rewrite_engine.proofs.facts import Facts
from rewrite_engine.proofs.integers import integer, polynomial
from rewrite_engine.proofs.meanings import Index
from rewrite_engine.proofs.polynomials import ONE, Polynomial, minus, plus, times


class Position(NamedTuple):
    shape: tuple[Any, ...]
    at: Index

    def is_in(self, shape: tuple[Any, ...]) -> bool:
        return self.shape is shape or [*map(polynomial, self.shape)] == [*map(polynomial, shape)]

    @property
    def offset(self) -> Polynomial:
        """How many elements come before it."""
        total: Polynomial = {}
        for size, place in zip(self.shape, self.at, strict=True):
            total = plus(times(total, polynomial(size)), polynomial(place))
        return total


def any_position(facts: Facts, shape: tuple[Any, ...]) -> Position:
    """From here on, the path is one on which the tensor is not empty."""
    assume_filled(facts, shape)
    return Position(shape, [integer(facts, facts.position(polynomial(size))) for size in shape])


def assume_filled(facts: Facts, shape: tuple[Any, ...]) -> None:
    for size in shape:
        facts.assume_at_least_zero(minus(polynomial(size), ONE))


def index_in(facts: Facts, position: Position, shape: tuple[Any, ...]) -> Index:
    """The same element, in another shape with as many."""
    if position.is_in(shape):
        return position.at
    assume_filled(facts, (*shape, *position.shape))
    old = [pair for pair in zip(*position, strict=True) if polynomial(pair[0]) != ONE]
    new = [axis for axis, size in enumerate(shape) if polynomial(size) != ONE]
    index: list[Any] = [0] * len(shape)
    while new:
        taken, made = _last_group([size for size, _ in old], [shape[axis] for axis in new])
        old, group = old[: len(old) - taken], old[len(old) - taken :]
        offset = group[0][1] if taken == made == 1 else _offset(facts, group)
        for _ in range(made - 1):
            axis = new.pop()
            parts = arithmetic.divide(facts, polynomial(offset), polynomial(shape[axis]))
            offset, index[axis] = (integer(facts, facts.normal(part)) for part in parts)
        index[new.pop()] = offset
    return index


def _last_group(old: list[Any], new: list[Any]) -> tuple[int, int]:
    """The fewest last axes of each shape that plainly hold as many elements."""
    counts = [[*map(polynomial, itertools.accumulate(s[::-1], operator.mul))] for s in (old, new)]
    for taken, count in enumerate(counts[0][:-1], 1):
        if count in counts[1][:-1]:
            return taken, counts[1].index(count) + 1
    return len(old), len(new)


def _offset(facts: Facts, group: list[tuple[Any, Any]]) -> Any:
    if not group:
        return 0
    plain = Position(*zip(*group, strict=True)).offset
    if (whole := arithmetic.recombined(facts, plain)) != plain:
        return integer(facts, whole)
    offset = 0
    for size, place in group:
        name = arithmetic.named(facts, polynomial(place), polynomial(size))
        offset = offset * size + integer(facts, name)
    return offset

"""Sizes that may be symbolic, with just the algebra that reshapes need: products and quotients."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Symbol(NamedTuple):
    """A size that only run time knows. The hint prices it and never decides an equality."""

    name: str
    hint: int


@dataclass(frozen=True, slots=True)
class Size:
    """A positive integer times one or more symbols, which are kept sorted."""

    coefficient: int
    symbols: tuple[Symbol, ...]

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Size):
            symbols = tuple(sorted(self.symbols + other.symbols))
            return Size(self.coefficient * other.coefficient, symbols)
        return Size(self.coefficient * other, self.symbols) if other else 0

    __rmul__ = __mul__

    def __repr__(self) -> str:
        factors = [str(self.coefficient)] if self.coefficient != 1 else []
        return "*".join(factors + [symbol.name for symbol in self.symbols])


Dim = int | Size
Shape = tuple[Dim, ...]


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """`whole / part`, if that is an integer whatever the symbols turn out to be."""
    if isinstance(whole, int):
        return whole // part if isinstance(part, int) and part and not whole % part else None
    divisor, cancelled = (part, ()) if isinstance(part, int) else (part.coefficient, part.symbols)
    if not divisor or whole.coefficient % divisor:
        return None
    left = list(whole.symbols)
    for symbol in cancelled:
        if symbol not in left:
            return None
        left.remove(symbol)
    coefficient = whole.coefficient // divisor
    return Size(coefficient, tuple(left)) if left else coefficient


def common_factor(dims: Sequence[Dim]) -> Dim:
    """The greatest that divides them all, whatever the symbols turn out to be."""
    sizes = [dim if isinstance(dim, Size) else Size(dim, ()) for dim in dims]
    coefficient = math.gcd(*[size.coefficient for size in sizes])
    shared = functools.reduce(operator.and_, [Counter(size.symbols) for size in sizes])
    return Size(coefficient, tuple(sorted(shared.elements()))) if shared else coefficient


def merged_axes(before: Shape, after: Shape) -> list[tuple[int, int]]:
    """The neighbouring axes that a view joins. Where there are none, any strides will do."""
    if 0 in before:
        return []
    long = [axis for axis, size in enumerate(before) if size != 1]
    ends, kept = (list(itertools.accumulate(shape, operator.mul)) for shape in (before, after))
    return [(outer, inner) for outer, inner in itertools.pairwise(long) if ends[outer] not in kept]


def hint(dim: Dim) -> int:
    if isinstance(dim, int):
        return dim
    return dim.coefficient * math.prod(symbol.hint for symbol in dim.symbols)

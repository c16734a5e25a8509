"""Several permutes in the place of one, for a device that prices a permute by its shape.

Or that forbids some, as one with a highest rank does.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rewrite_engine.ir.sizes import Dim, Shape, product
from rewrite_engine.layouts.index_maps import IndexMap, index_map, inverted, then
from rewrite_engine.layouts.permutations import Permutation, permuted

Step = tuple[Shape, Permutation]
"""View as the shape, and permute."""

_ORDERS: dict[int, list[Permutation]] = {2: [(1, 0)], 3: [(0, 2, 1), (1, 0, 2), (2, 1, 0)]}
"""Every map of so many atoms. All steps but the last are of these."""
_LEAST_HALVED = 16
_MOST_ORDERS = 720


class Route(NamedTuple):
    cost: float
    steps: tuple[Step, ...]


class Detours:
    """For the elements of one tensor. `price` is that of a step."""

    def __init__(self, size: Dim, price: Callable[[Shape, Permutation], float]) -> None:
        self.price = functools.cache(price)
        self.cheapest = functools.cache(self._cheapest)
        self.allowed = functools.cache(self._allowed)
        self.size = size

    @functools.cached_property
    def usual(self) -> float:
        """What the squarest matrix's transpose costs. No step is expected to beat that."""
        halves = _halves(self.size)
        plain = self.price(halves, (1, 0)) if len(halves) == 2 else 0.0
        return plain if plain < math.inf else 0.0

    def _allowed(self, m: IndexMap) -> tuple[Step, ...]:
        """The fewest steps of finite price, of which all but the last swap two runs of atoms."""
        count = len(m.atoms)
        routes: dict[Permutation, tuple[Step, ...]] = {tuple(range(count)): ()}
        orders = list(routes)
        for order in itertools.islice(orders, _MOST_ORDERS):
            shape = permuted(m.atoms, order)
            rest = index_map(shape, tuple(map(order.index, m.order)))
            if self.price(*rest) < math.inf:
                return *routes[order], rest
            for a, b, c in itertools.combinations(range(count + 1), 3):
                swap = (*range(a), *range(b, c), *range(a, b), *range(c, count))
                after, step = permuted(order, swap), index_map(shape, swap)
                if after not in routes and self.price(*step) < math.inf:
                    routes[after] = *routes[order], step
                    orders.append(after)
        return ()

    def _cheapest(self, m: IndexMap, most: int) -> Route:
        """In `most` steps or fewer."""
        best = min([Route(self.price(*step), (step,)) for step in _shapes_for(m)], key=_cost)
        for count in range(2, most + 1):
            for first, rest in _first_steps(m):
                if best.cost <= count * self.usual:
                    return best
                if len(rest.atoms) > 3 and count == 2 and best.cost < math.inf:
                    continue
                start = self.cheapest(first, 1)
                if start.cost + (count - 1) * self.usual < best.cost:
                    end = self.cheapest(rest, count - 1)
                    best = min(
                        best, Route(start.cost + end.cost, start.steps + end.steps), key=_cost
                    )
        return best


def _cost(route: Route) -> float:
    return route.cost


@functools.lru_cache(maxsize=1 << 10)
def _halves(size: Dim) -> Shape:
    """Its two factors that are nearest each other, or itself alone."""
    if not isinstance(size, int) or size < _LEAST_HALVED:
        return (size,)
    factor = next(n for n in range(math.isqrt(size), 0, -1) if size % n == 0)
    return (factor, size // factor) if factor > 1 else (size,)


def _shapes_for(m: IndexMap) -> Iterator[Step]:
    """A matrix may also be transposed with its rows, or its columns, as two axes."""
    yield m
    if len(m.atoms) == 2:
        rows, columns = m.atoms
        if len(halves := _halves(rows)) == 2:
            yield (*halves, columns), (2, 0, 1)
        if len(halves := _halves(columns)) == 2:
            yield (rows, *halves), (1, 2, 0)


@functools.lru_cache(maxsize=1 << 10)
def _first_steps(m: IndexMap) -> list[tuple[IndexMap, IndexMap]]:
    """Each with the map that is then left, if that is simple, or simpler than `m`."""
    pieces = [piece for atom in m.atoms for piece in _halves(atom)]
    found = []
    for count, orders in _ORDERS.items():
        for cuts in itertools.combinations(range(1, len(pieces)), count - 1):
            bounds = itertools.pairwise((0, *cuts, len(pieces)))
            atoms = tuple([product(pieces[start:end]) for start, end in bounds])
            for first in [IndexMap(atoms, order) for order in orders]:
                rest = then(inverted(first), m)
                if rest and 0 < len(rest.atoms) < max(4, len(m.atoms)):
                    found.append((first, rest))
    return sorted(found, key=lambda pair: len(pair[0].atoms) + len(pair[1].atoms))

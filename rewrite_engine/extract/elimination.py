"""Solving a 0-1 program exactly by eliminating one variable after another.

A network is long and thin, and so is its program. Elimination takes time in proportion to its
length, where the simplex method takes the square, and it does not mind a fractional relaxation.
A network also repeats itself, so a step is worked out once for all the places where it recurs.
"""

import heapq
import itertools
import math
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

_LARGEST_TABLE = 18.0
"""In bits. A program that is too wide for this is left to the solver."""
_LARGEST_REMEMBERED = 1024
"""In entries."""


@dataclass(eq=False, slots=True)
class _Table:
    """A cost for each joint state of some choices."""

    costs: Any


_Factor = tuple[_Table, list[int]]
"""A table, and the choices of its axes in ascending order."""
_Term = tuple[int, int, float]
"""An axis, a state on it, and what that adds to a row."""


class _Tables:
    """Equal tables are one object, and so equal steps can be known by their tables."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Table] = {}
        self._steps: dict[Hashable, tuple[Any, _Table]] = {}

    def of(self, key: Hashable, make: Any) -> _Table:
        if key not in self._known:
            self._known[key] = _Table(make(key))
        return self._known[key]

    def without(self, choice: int, factors: list[_Factor], joint: list[int]) -> tuple[Any, _Table]:
        """The choice's best state, and the cost of that, for each state of the others."""
        axis = joint.index(choice)
        key: Any = axis, *[(table, *map(joint.index, choices)) for table, choices in factors]
        if key in self._steps:
            return self._steps[key]
        total: Any = 0.0
        for table, *axes in key[1:]:
            shape = [1] * len(joint)
            for place, size in zip(axes, table.costs.shape, strict=True):
                shape[place] = size
            total = total + table.costs.reshape(shape)
        best, costs = total.argmin(axis).astype(np.uint32), total.min(axis)
        if total.size > _LARGEST_REMEMBERED:
            return best, _Table(costs)
        if (least := costs.min()) < math.inf:
            costs = costs - least
        step = self._steps[key] = best, self.of((costs.tobytes(), costs.shape), lambda _: costs)
        return step


def eliminate(matrix: Any, costs: Any, lower: Any, upper: Any, deadline: float) -> Any:
    """The optimal values, or `None`. A row with an upper bound says "exactly one of these"."""
    is_exact = np.isfinite(upper)
    # Half of the columns only pay for one row's falling short, and need no step of their own.
    row_of = np.repeat(np.arange(len(lower)), np.diff(matrix.indptr))
    can_pay = (np.bincount(matrix.indices, minlength=len(costs)) == 1) & (costs >= 0)
    entries = np.flatnonzero(can_pay[matrix.indices] & (matrix.data == 1) & ~is_exact[row_of])
    fined, first = np.unique(row_of[entries], return_index=True)
    payers = matrix.indices[entries[first]]
    fines = np.full(len(lower), math.inf)
    fines[fined] = costs[payers]
    kept = np.delete(np.arange(len(costs)), payers)
    values = np.zeros(len(costs))
    if len(kept):
        chosen = _cheapest(matrix[:, kept], costs[kept], lower, is_exact, fines, deadline)
        if chosen is None:
            return None
        values[kept] = chosen
    values[payers] = (matrix @ values < lower)[fined]
    return values if (matrix @ values >= lower).all() else None


def _cheapest(
    matrix: Any, costs: Any, lower: Any, is_exact: Any, fines: Any, deadline: float
) -> Any:
    """A row may fall short by one, for its fine."""
    columns, signs = matrix.indices.tolist(), matrix.data.tolist()
    rows = [slice(start, end) for start, end in itertools.pairwise(matrix.indptr.tolist())]
    # A choice's states are the columns of an exact row, or else one column and its absence.
    states = [columns[row] for row in itertools.compress(rows, is_exact.tolist())]
    grouped = set(itertools.chain.from_iterable(states))
    states += [[-1, column] for column in range(len(costs)) if column not in grouped]
    sizes = list(map(len, states))
    places = np.empty((2, len(costs) + 1), dtype=int)
    places[:, np.concatenate(states)] = (
        np.repeat(np.arange(len(sizes)), sizes),
        [state for size in sizes for state in range(size)],
    )
    choice_of, state_of = places[:, matrix.indices].tolist()
    rows = list(itertools.compress(rows, (~is_exact).tolist()))
    scopes = [sorted(set(choice_of[row])) for row in rows]
    order = _order(sizes, scopes)
    if order is None:
        return None

    turn = dict(zip(order, itertools.count())).__getitem__
    tables, price = _Tables(), [*costs.tolist(), 0.0].__getitem__
    buckets = [[(tables.of((*map(price, own),), np.array), [c])] for c, own in enumerate(states)]
    floors, fines = lower[~is_exact].tolist(), fines[~is_exact].tolist()
    for row, floor, fine, scope in zip(rows, floors, fines, scopes, strict=True):
        if scope:
            terms = zip(map(scope.index, choice_of[row]), state_of[row], signs[row], strict=True)
            key = (*map(sizes.__getitem__, scope),), (*terms,), floor, fine
            buckets[min(scope, key=turn)].append((tables.of(key, _constraint), scope))

    steps = []
    for choice in order:
        if time.monotonic() > deadline:
            return None
        factors, buckets[choice] = buckets[choice], []
        rest = sorted(set().union(*[choices for _, choices in factors]))
        best, table = tables.without(choice, factors, rest)
        rest.remove(choice)
        steps.append((choice, rest, best))
        if rest:
            buckets[min(rest, key=turn)].append((table, rest))
        elif not math.isfinite(table.costs):
            return None

    state = [0] * len(states)
    for choice, rest, best in reversed(steps):
        state[choice] = best.item(*map(state.__getitem__, rest))
    values = np.zeros(len(costs) + 1)
    values[list(map(list.__getitem__, states, state))] = 1
    return values[:-1]


def _constraint(key: tuple[tuple[int, ...], tuple[_Term, ...], float, float]) -> Any:
    shape, terms, floor, fine = key
    total = np.zeros(shape)
    for axis, state, sign in terms:
        np.moveaxis(total, axis, 0)[state] += sign
    return np.select([total >= floor, total >= floor - 1], [0.0, fine], math.inf)


def _order(sizes: list[int], scopes: list[list[int]]) -> list[int] | None:
    """Always the choice whose table is smallest; `None` if that ever is too large."""
    bits = list(map(math.log2, sizes)).__getitem__
    neighbours = [{choice} for choice in range(len(sizes))]
    for scope in scopes:
        if sum(map(bits, scope)) > _LARGEST_TABLE:
            return None
        for choice in scope:
            neighbours[choice].update(scope)
    width = [sum(map(bits, own)) for own in neighbours]
    queue = sorted(zip(width, itertools.count()))
    order = []
    while queue:
        table, choice = heapq.heappop(queue)
        if table != width[choice]:
            continue
        if table > _LARGEST_TABLE:
            return None
        order.append(choice)
        width[choice] = -1.0
        others = neighbours[choice]
        others.discard(choice)
        for other in others:
            own = neighbours[other]
            width[other] += sum(map(bits, others - own)) - bits(choice)
            own |= others
            own.discard(choice)
            heapq.heappush(queue, (width[other], other))
    return order

"""Dynamic programming over a graph of choices, by eliminating one after another.

A network is long and thin, so that takes time in proportion to its length. A network also repeats
itself, so a step is worked out once for all the places where it recurs.
"""

import heapq
import itertools
import math
import time
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

_LARGEST_REMEMBERED = 1024
"""In entries."""


@dataclass(eq=False, slots=True)
class Table:
    """A cost for each joint state of some choices."""

    costs: Any


Factor = tuple[Table, list[int]]
"""A table, and the choices of its axes in ascending order."""


class Tables:
    """Equal tables are one object, and so equal steps can be known by their tables."""

    def __init__(self, memo: dict[Hashable, Any]) -> None:
        self._memo = memo

    def of(self, key: Hashable, make: Callable[[], Any]) -> Table:
        key = Table, key
        if (table := self._memo.get(key)) is None:
            table = Table(make())
            if table.costs.size <= _LARGEST_REMEMBERED:
                self._memo[key] = table
        return table

    def without(self, choice: int, factors: list[Factor], joint: list[int]) -> tuple[Any, Table]:
        """The choice's best state, and the cost of that, for each state of the others."""
        axis = joint.index(choice)
        key: Any = axis, *[(table, *map(joint.index, choices)) for table, choices in factors]
        step: tuple[Any, Table] | None = self._memo.get(key)
        if step is not None:
            return step
        total: Any = None
        for table, *axes in key[1:]:
            shape = [1] * len(joint)
            for place, size in zip(axes, table.costs.shape, strict=True):
                shape[place] = size
            total = (
                table.costs.reshape(shape) if total is None else total + table.costs.reshape(shape)
            )
        best, costs = total.argmin(axis), total.min(axis)
        if total.size > _LARGEST_REMEMBERED:
            return best.astype("uint16" if total.shape[axis] < 1 << 16 else "uint32"), Table(costs)
        if len(joint) > 1 and (least := costs.min()) < math.inf:
            costs = costs - least
        step = self._memo[key] = best, self.of((costs.tobytes(), costs.shape), lambda: costs)
        return step


def elimination_order(
    sizes: list[int], scopes: list[list[int]], skipped: Collection[int], largest: float
) -> list[int]:
    """Always the choice whose table is smallest, for as long as that is not too large."""
    bits = list(map(math.log2, sizes)).__getitem__
    neighbours = [{choice} for choice in range(len(sizes))]
    for scope in scopes:
        for choice in scope if scope[0] not in skipped else ():
            neighbours[choice].update(scope)
    width = [sum(map(bits, own)) for own in neighbours]
    queue = sorted([entry for entry in zip(width, itertools.count()) if entry[1] not in skipped])
    order = []
    while queue:
        table, choice = heapq.heappop(queue)
        if table != width[choice]:
            continue
        if table > largest:
            break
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


def eliminate(
    order: list[int], factors: list[Factor], tables: Tables, deadline: float
) -> tuple[dict[int, int], list[int]]:
    """The best state of each choice, and those choices that stand for a part with no solution.

    Nothing if time runs out.
    """
    turn = dict(zip(order, itertools.count())).__getitem__
    buckets: dict[int, list[Factor]] = {choice: [] for choice in order}
    for factor in factors:
        if factor[1][0] in buckets:
            buckets[min(factor[1], key=turn)].append(factor)
    steps, stuck = [], []
    for choice in order:
        if time.monotonic() > deadline:
            return {}, []
        own = buckets.pop(choice)
        rest = (
            [*own[0][1]] if len(own) == 1 else sorted(set().union(*[choices for _, choices in own]))
        )
        best, table = tables.without(choice, own, rest)
        rest.remove(choice)
        steps.append((choice, rest, best))
        if rest:
            buckets[min(rest, key=turn)].append((table, rest))
        elif table.costs == math.inf:
            stuck.append(choice)
    states: dict[int, int] = {}
    for choice, rest, best in reversed(steps):
        states[choice] = best.item(*map(states.__getitem__, rest))
    return states, stuck

"""Solving a 0-1 program exactly by eliminating one variable after another.

A network is long and thin, and so is its program. Elimination takes time in proportion to its
length, where the simplex method takes the square, and it does not mind a fractional relaxation.
"""

import heapq
import itertools
import math
import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

_LARGEST_TABLE = 18.0
"""In bits. A program that is too wide for this is left to the solver."""


class _Table(NamedTuple):
    """A cost for each joint state of some choices, which are in ascending order."""

    choices: tuple[int, ...]
    costs: Any


def eliminate(matrix: Any, costs: Any, lower: Any, upper: Any, deadline: float) -> Any:
    """The optimal values, or `None`. A row with an upper bound says "exactly one of these"."""
    starts, columns, signs = matrix.indptr.tolist(), matrix.indices.tolist(), matrix.data.tolist()
    rows = [slice(start, end) for start, end in itertools.pairwise(starts)]
    is_exact = np.isfinite(upper).tolist()
    # A choice's states are the columns of an exact row, or else one column and its absence.
    states = [columns[row] for row, exact in zip(rows, is_exact, strict=True) if exact]
    grouped = {column for own in states for column in own}
    states += [[-1, column] for column in range(len(costs)) if column not in grouped]
    place = {column: (c, s) for c, own in enumerate(states) for s, column in enumerate(own)}
    constraints = [
        (row, floor)
        for row, floor, exact in zip(rows, lower.tolist(), is_exact, strict=True)
        if not exact
    ]
    scopes = [{place[column][0] for column in columns[row]} for row, _ in constraints]
    sizes = [len(own) for own in states]
    order = _order(sizes, scopes)
    if order is None:
        return None

    turn = {choice: index for index, choice in enumerate(order)}
    padded = np.append(costs, 0.0)
    buckets = [[_Table((choice,), padded[own])] for choice, own in enumerate(states)]
    known: dict[object, Any] = {}
    for (row, floor), scope in zip(constraints, scopes, strict=True):
        choices = tuple(sorted(scope))
        terms = [(choices.index(place[c][0]), place[c][1]) for c in columns[row]]
        key = (tuple([sizes[c] for c in choices]), tuple(terms), tuple(signs[row]), floor)
        if key not in known:
            known[key] = _constraint(*key)
        if choices:
            buckets[min(choices, key=turn.__getitem__)].append(_Table(choices, known[key]))

    best = []
    for choice in order:
        if time.monotonic() > deadline:
            return None
        joint = sorted({c for table in buckets[choice] for c in table.choices})
        total: Any = sum(
            table.costs.reshape([sizes[c] if c in table.choices else 1 for c in joint])
            for table in buckets[choice]
        )
        buckets[choice].clear()
        axis, rest = joint.index(choice), tuple([c for c in joint if c != choice])
        best.append((choice, rest, total.argmin(axis).astype(np.uint32)))
        if rest:
            buckets[min(rest, key=turn.__getitem__)].append(_Table(rest, total.min(axis)))
        elif not math.isfinite(total.min()):
            return None

    state: dict[int, int] = {}
    for choice, rest, table in reversed(best):
        state[choice] = int(table[tuple([state[c] for c in rest])])
    values = np.zeros(len(padded))
    values[[states[choice][index] for choice, index in state.items()]] = 1
    return values[:-1]


def _constraint(
    shape: tuple[int, ...], terms: tuple[tuple[int, int], ...], signs: Any, floor: float
) -> Any:
    total = np.zeros(shape)
    for (axis, state), sign in zip(terms, signs, strict=True):
        np.moveaxis(total, axis, 0)[state] += sign
    return np.where(total >= floor, 0.0, math.inf)


def _order(sizes: list[int], scopes: list[set[int]]) -> list[int] | None:
    """Always the choice whose table is smallest; `None` if that ever is too large."""
    bits = [math.log2(size) for size in sizes]
    neighbours: dict[int, set[int]] = defaultdict(set)
    for scope in scopes:
        if sum(bits[choice] for choice in scope) > _LARGEST_TABLE:
            return None
        for choice in scope:
            neighbours[choice] |= scope
    width = [sum(bits[c] for c in neighbours[choice] | {choice}) for choice in range(len(sizes))]
    queue = sorted((w, choice) for choice, w in enumerate(width))
    order = []
    while queue:
        table, choice = heapq.heappop(queue)
        if table != width[choice]:
            continue
        if table > _LARGEST_TABLE:
            return None
        order.append(choice)
        width[choice] = -1.0
        others = neighbours.pop(choice) - {choice}
        for other in others:
            own = neighbours[other]
            width[other] += sum(bits[c] for c in others - own) - bits[choice]
            own |= others
            own.discard(choice)
            heapq.heappush(queue, (width[other], other))
    return order

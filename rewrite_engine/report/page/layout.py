"""Placing an acyclic graph in rows, with each edge running downwards between the boxes."""

import itertools
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

GAP = 12
_SWEEPS = 3


class Point(NamedTuple):
    x: float
    row: int


class Layout(NamedTuple):
    centres: list[Point]
    edges: list[list[Point]]
    """Each has a point in every row from its operand's to its reader's."""
    width: float
    rows: int


def lay_out(inputs: Sequence[Sequence[int]], widths: Sequence[float]) -> Layout:
    """`inputs[i]` are the boxes that box `i` reads, all of which come before it."""
    row_of, widths = _rows(inputs), list(widths)
    # A long edge takes up a place of no width in each row that it crosses.
    paths, crossings = [], dict[tuple[int, int], int]()
    for reader, operands in enumerate(inputs):
        for operand in dict.fromkeys(operands):
            crossed = [(operand, row) for row in range(row_of[operand] + 1, row_of[reader])]
            for crossing in crossed:
                if crossing not in crossings:
                    crossings[crossing] = len(widths)
                    row_of.append(crossing[1])
                    widths.append(0)
            paths.append([operand, *map(crossings.__getitem__, crossed), reader])
    above: list[list[int]] = [[] for _ in widths]
    below: list[list[int]] = [[] for _ in widths]
    for upper, lower in dict.fromkeys(pair for path in paths for pair in itertools.pairwise(path)):
        above[lower].append(upper)
        below[upper].append(lower)
    rows: list[list[int]] = [[] for _ in range(max(row_of, default=-1) + 1)]
    for place, row in enumerate(row_of):
        rows[row].append(place)

    xs = [0.0] * len(widths)
    for order, neighbours in [(rows, above), (rows[::-1], below)] * _SWEEPS + [(rows, above)]:
        for places in order:
            wanted = {p: fmean([xs[n] for n in neighbours[p] or [p]]) for p in places}
            places.sort(key=wanted.__getitem__)
            spread = _spread([wanted[p] for p in places], [widths[p] for p in places])
            for place, x in zip(places, spread, strict=True):
                xs[place] = x
    left = min((x - width / 2 for x, width in zip(xs, widths, strict=True)), default=0)
    right = max((x + width / 2 for x, width in zip(xs, widths, strict=True)), default=0)
    points = [Point(x - left, row) for x, row in zip(xs, row_of, strict=True)]
    edges = [[points[place] for place in path] for path in paths]
    return Layout(points[: len(inputs)], edges, right - left, len(rows))


def _rows(inputs: Sequence[Sequence[int]]) -> list[int]:
    """Each box below all that it reads, and then as near its first reader as can be."""
    rows: list[int] = []
    for operands in inputs:
        rows.append(1 + max((rows[operand] for operand in operands), default=-1))
    lowest: dict[int, int] = {}
    for box in reversed(range(len(inputs))):
        rows[box] = lowest.get(box, rows[box])
        for operand in inputs[box]:
            lowest[operand] = min(lowest.get(operand, rows[box]), rows[box] - 1)
    return rows


def _spread(wanted: list[float], widths: list[float]) -> list[float]:
    """The centres nearest the wanted ones at which no two boxes touch."""
    steps = [(a + b) / 2 + GAP for a, b in itertools.pairwise(widths)]
    packed = list(itertools.accumulate(steps, initial=0.0))
    # Boxes that push against each other move as one block, by the mean of what they want.
    blocks: list[list[float]] = []
    for x, start in zip(wanted, packed, strict=True):
        blocks.append([x - start])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    shifts = [fmean(block) for block in blocks for _ in block]
    return [start + shift for start, shift in zip(packed, shifts, strict=True)]

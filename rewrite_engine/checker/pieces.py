"""Whether two tensors hold the same elements, through any concatenations, gathers and copies.

The positions are cut into boxes on which both maps are affine, so the work goes with the number of
pieces and not with that of elements.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rewrite_engine.checker.symbols import LARGEST_STATIC
from rewrite_engine.checker.tensors import Joint, Source, Tensor, address

_MOST_LISTED = 1 << 12
"""A longer digit is cut where a part ends, and not listed value by value."""
_MOST_BOXES = 1 << 17


class _TooMany(Exception):
    """A symbolic number of pieces."""


class _Box(NamedTuple):
    """For each pair of `offsets`, the pairs of positions along `digits` from there."""

    sources: tuple[Source, Source]
    offsets: tuple[Any, Any]
    digits: list[tuple[int, int, int]]
    """An extent, and a stride in either source."""

    def swapped(self) -> "_Box":
        digits = [(extent, b, a) for extent, a, b in self.digits]
        return _Box(self.sources[::-1], self.offsets[::-1], digits)


def element(x: Tensor, position: int = 0) -> tuple[Source, int]:
    """The place of one element, in a source that is not made of others."""
    source, position = x.source, x.offset + (position and address(x.digits, position))
    if (joint := source.joint) is None:
        return source, position
    outer, middle, inner = _coordinates(joint, position)
    middle = middle if joint.picks is None else int(joint.picks[middle])
    for part, count in zip(joint.parts, joint.counts, strict=True):
        if middle < count:
            return element(part, (outer * count + middle) * joint.inner + inner)
        middle -= count
    raise AssertionError("a position lies past its source")


def same(a: Tensor, b: Tensor) -> bool:
    if a == b or a.shape != b.shape or not (a.source.joint or b.source.joint):
        return a == b
    size, zero = math.prod(a.shape), np.zeros(1, np.int64)
    try:
        start = _Box((a.source, b.source), (zero, zero), [(size, 1, 1)] * (size > 1))
        pending = [_into(_into(start, a).swapped(), b)]
        for _ in range(_MOST_BOXES):
            if not pending:
                return True
            (left, right), offsets, digits = box = pending.pop()
            is_alike = left is right and all(s == t for _, s, t in digits)
            if is_alike and np.array_equal(*offsets):
                continue
            if left.joint and (not right.joint or left.serial >= right.serial):
                pending += _parts(box, left.joint)
            elif right.joint:
                pending += _parts(box.swapped(), right.joint)
            else:
                return False
    except _TooMany:
        pass
    return False


def _length(joint: Joint) -> int:
    return sum(joint.counts) if joint.picks is None else len(joint.picks)


def _coordinates(joint: Joint, position: Any) -> tuple[Any, Any, Any]:
    row, length = position // joint.inner, _length(joint)
    return row // length, row % length, position % joint.inner


def _widened(box: _Box, largest: int) -> _Box:
    """Symbolic sizes need Python's integers."""
    if largest < 1 << 62:
        return box
    return box._replace(offsets=(box.offsets[0].astype(object), box.offsets[1].astype(object)))


def _into(box: _Box, x: Tensor) -> _Box:
    """From the first side's positions in `x` to those in its source."""
    last = math.prod(x.shape) - 1
    box, bound = _widened(box, last + x.offset + address(x.digits, last)), 1
    for extent, _ in x.digits[:0:-1]:
        box = _without_carries(box, bound := bound * extent)
    offsets = x.offset + address(x.digits, box.offsets[0]), box.offsets[1]
    digits = [(extent, address(x.digits, a), b) for extent, a, b in box.digits]
    return _Box((x.source, box.sources[1]), offsets, digits)


def _without_carries(box: _Box, bound: int) -> _Box:
    """The same pairs, such that the first side's position modulo `bound` is affine."""
    digits = []
    for extent, a, b in box.digits:
        low = math.gcd(extent, bound // math.gcd(bound, a))
        is_split = 1 < low < extent and (extent - 1) * (a % bound) >= bound
        digits += [(extent // low, a * low, b * low), (low, a, b)] if is_split else [(extent, a, b)]
    box = box._replace(digits=digits)
    while (box.offsets[0] % bound).max() + sum(
        (n - 1) * (a % bound) for n, a, _ in digits
    ) >= bound:
        box = _listed(box, max(digits, key=lambda d: (d[0] < LARGEST_STATIC) * (d[1] % bound)))
        digits = box.digits
    return box


def _listed(box: _Box, digit: tuple[int, int, int]) -> _Box:
    """With an offset for each value of the digit."""
    if digit[0] >= LARGEST_STATIC:
        raise _TooMany
    values, digits = np.arange(digit[0]).astype(box.offsets[0].dtype), box.digits[:]
    digits.remove(digit)
    a, b = (np.add.outer(box.offsets[i], values * digit[1 + i]).ravel() for i in (0, 1))
    return _Box(box.sources, (a, b), digits)


def _parts(box: _Box, joint: Joint) -> Iterator[_Box]:
    """The box in the sources of the joint's parts, or else cut into smaller ones."""
    row = joint.inner * _length(joint)
    box = _widened(box, row + sum([math.prod(part.shape) for part in joint.parts]))
    box = _without_carries(_without_carries(box, joint.inner), row)
    while steps := {d: step for d in box.digits if (step := _coordinates(joint, d[1])[1])}:
        if joint.picks is None and max(steps)[0] > _MOST_LISTED:
            break
        box = _listed(box, max(steps))
    outer, middle, inner = _coordinates(joint, box.offsets[0])
    if joint.picks is not None:
        middle = joint.picks[middle.astype(np.int64)].astype(middle.dtype)
    span = sum([(digit[0] - 1) * step for digit, step in steps.items()])
    starts = [0, *itertools.accumulate(joint.counts)]
    for start in starts if span else ():
        if ((middle < start) & (middle + span >= start)).any():
            digit = max(steps, key=steps.__getitem__)
            return (yield from _cut(box, digit, (start - middle[0]) // steps[digit]))
    for part, start, count in zip(joint.parts, starts, joint.counts, strict=False):
        if (own := (middle >= start) & (middle < start + count)).any():
            rows = outer[own] * count + middle[own] - start
            offsets = rows * joint.inner + inner[own], box.offsets[1][own]
            digits = [(n, a // row * count * joint.inner + a % row, b) for n, a, b in box.digits]
            yield _into(_Box(box.sources, offsets, digits), part)


def _cut(box: _Box, digit: tuple[int, int, int], at: int) -> Iterator[_Box]:
    (a, b), (extent, *strides) = box.offsets, digit
    if len(a) > 1:
        yield from (box._replace(offsets=(a[[i]], b[[i]])) for i in range(len(a)))
        return
    at, rest = min(max(int(at), 1), extent - 1), box.digits[:]
    rest.remove(digit)
    for first, count in ((0, at), (at, extent - at)):
        offsets = a + first * strides[0], b + first * strides[1]
        yield _Box(box.sources, offsets, rest + [(count, strides[0], strides[1])] * (count > 1))

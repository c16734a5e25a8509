"""What a chain of slices, views and permutes takes of a tensor, and in which order.

Like an index map, a *window* says nothing of shapes. It views the tensor as some axes, takes evenly
spaced positions along each, and lists those axes in the order of the result. Each function here
gives `None` where no axes fit all that is asked of them.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rewrite_engine.ir.sizes import Dim, Shape, hint, product, quotient
from rewrite_engine.layouts.index_maps import IndexMap, index_map, refine
from rewrite_engine.layouts.permutations import permuted

_cached = functools.lru_cache(maxsize=1 << 12)


class Span(NamedTuple):
    """`count` positions along an axis of `size`, before which the tensor has `outer` elements."""

    outer: Dim
    size: Dim
    start: int
    step: int
    count: Dim  # type: ignore[assignment]

    @property
    def is_whole(self) -> bool:
        return self.count == self.size


Window = tuple[Span, ...]
"""No two of its spans could be one. Those that take a single position come last."""


def _whole(outer: Dim, size: Dim) -> Span:
    return Span(outer, size, 0, 1, size)


def _spans(shape: Shape) -> list[Span]:
    return [_whole(product(shape[:axis]), size) for axis, size in enumerate(shape)]


@_cached
def whole(size: Dim) -> Window:
    return window([_whole(1, size)])


@_cached
def of_map(m: IndexMap, size: Dim) -> Window:
    return window(permuted(_spans(m.atoms), m.order)) if m.atoms else whole(size)


@_cached
def of_slice(shape: Shape, axis: int, start: int, step: int, count: Dim) -> Window:
    spans = _spans(shape)
    spans[axis] = spans[axis]._replace(start=start, step=step, count=count)
    return window(spans)


def elements(w: Iterable[Span]) -> Dim:
    return product([span.count for span in w])


def in_place(w: Iterable[Span]) -> list[Span]:
    """In the order that the tensor has them."""
    return sorted(w, key=lambda span: hint(span.outer))


def window(spans: Iterable[Span]) -> Window:
    """The one form of these spans."""
    spans = [span._replace(step=1) if span.count == 1 else span for span in spans if span.size != 1]
    while True:
        long, placed = [span for span in spans if span.count != 1], in_place(spans)
        for high, low in itertools.pairwise(placed):
            if both := _merged(high, low, long):
                kept, dropped = (low, high) if high.count == 1 else (high, low)
                spans = [both if span is kept else span for span in spans if span is not dropped]
                break
        else:
            return (*long, *[span for span in placed if span.count == 1])


def _merged(high: Span, low: Span, long: list[Span]) -> Span | None:
    is_next = (high, low) in itertools.pairwise(long)
    if is_next and high.is_whole and low.is_whole:
        return _whole(high.outer, high.size * low.size)
    if not isinstance(low.size, int) or not isinstance(high.size, int):
        return None
    size, start = high.size * low.size, high.start * low.size + low.start
    if high.count == 1:
        return Span(high.outer, size, start, low.step, low.count)
    if low.count == 1:
        return Span(high.outer, size, start, high.step * low.size, high.count)
    if is_next and low.count * low.step == high.step * low.size:
        return Span(high.outer, size, start, low.step, high.count * low.count)
    return None


def _split(span: Span, inner: Dim) -> tuple[Span, Span] | None:
    """With its axis viewed as two, of which the second has this size."""
    if not (rows := quotient(span.size, inner)):
        return None
    high, low = _whole(span.outer, rows), _whole(span.outer * rows, inner)
    if span.is_whole:
        return high, low
    if not isinstance(inner, int) or not isinstance(span.count, int):
        return None
    (row, column), step, count = divmod(span.start, inner), span.step, span.count
    high, low = high._replace(start=row, count=1), low._replace(start=column, count=1)
    if column + (count - 1) * step < inner:
        return high, low._replace(step=step, count=count)
    if step % inner == 0:
        return high._replace(step=step // inner, count=count), low
    if inner % step == 0 and column < step and count % (each := inner // step) == 0:
        return high._replace(count=count // each), low._replace(step=step, count=each)
    return None


def _cut_up(span: Span, sizes: Sequence[Dim]) -> list[Span] | None:
    pieces = []
    for place in range(1, len(sizes)):
        if (pair := _split(span, product(sizes[place:]))) is None:
            return None
        pieces.append(pair[0])
        span = pair[1]
    return [*pieces, span]


@_cached
def refined(w: Window, shape: Shape) -> Sequence[Span] | None:
    """With no span across two axes of this shape of the tensor."""
    placed = in_place(w)
    if (refinement := refine(tuple([span.size for span in placed]), shape)) is None:
        return None
    pieces = {
        span: _cut_up(span, permuted(refinement.pieces, tuple(own)))
        for span, own in zip(placed, refinement.first, strict=True)
    }
    return None if None in pieces.values() else [p for span in w for p in pieces[span] or ()]


def along(spans: Iterable[Span], shape: Shape, axis: int) -> list[Span]:
    """Those of some refined spans that lie along one axis of the shape."""
    first, end = (hint(product(shape[:place])) for place in (axis, axis + 1))
    return [span for span in spans if first <= hint(span.outer) < end]


def _by_result(w: Window, shape: Shape) -> list[list[Span]] | None:
    """For each axis of this shape of the result, the spans that make it up. Then those left."""
    long = [span for span in w if span.count != 1]
    if (refinement := refine(tuple([span.count for span in long]), shape)) is None:
        return None
    pieces, single = [], [span for span in w if span.count == 1]
    for span, own in zip(long, refinement.first, strict=True):
        counts = permuted(refinement.pieces, tuple(own))
        for place in range(1, len(counts)):
            if (pair := _split(span, product(counts[place:]) * span.step)) is None:
                return None
            if pair[0].count != counts[place - 1]:
                return None
            pieces.append(pair[0])
            span = pair[1]
        pieces.append(span)
    return [*[[pieces[i] for i in own] for own in refinement.second], single]


@_cached
def within(first: Window, second: Window) -> Window | None:
    """What `second` takes of what `first` has taken."""
    placed = in_place(second)
    if (groups := _by_result(first, tuple([span.size for span in placed]))) is None:
        return None
    own = dict(zip(placed, groups, strict=False))
    spans = groups[-1]
    for span in second:
        if (pieces := _cut_up(span, [outer.count for outer in own[span]])) is None:
            return None
        for outer, piece in zip(own[span], pieces, strict=True):
            start, step = outer.start + piece.start * outer.step, outer.step * piece.step
            spans.append(Span(outer.outer, outer.size, start, step, piece.count))
    return window(spans)


@_cached
def joined(first: Window, second: Window, outer: Dim) -> Window | None:
    """The two side by side, along an axis before which each has `outer` elements."""
    sides = []
    for w in (first, second):
        rest = quotient(elements(w), outer)
        if not rest or (groups := _by_result(w, (outer, rest))) is None:
            return None
        sides.append(tuple([piece for own in groups for span in own for piece in _unstrided(span)]))
    shapes = [tuple([span.size for span in in_place(side)]) for side in sides]
    left, right = refined(sides[0], shapes[1]), refined(sides[1], shapes[0])
    if left is None or right is None:
        return None
    differing = [(a, b) for a, b in zip(in_place(left), in_place(right), strict=True) if a != b]
    if len(differing) != 1:
        return None
    ((a, b),) = differing
    others = [[s for s in own if s.count != 1 and s not in (a, b)] for own in (left, right)]
    places = [n for n in range(len(others[0]) + 1) if elements(others[0][:n]) == outer]
    if others[0] != others[1] or not places:
        return None
    for side, span in ((left, a), (right, b)):
        if span.count != 1 and [s for s in side if s.count != 1].index(span) != places[0]:
            return None
    assert isinstance(a.count, int) and isinstance(b.count, int)
    step = a.step if a.count > 1 else b.step if b.count > 1 else b.start - a.start
    if step < 1 or b.start != a.start + a.count * step or (b.count > 1 and b.step != step):
        return None
    others[0].insert(places[0], a._replace(step=step, count=a.count + b.count))
    return window([*others[0], *[span for span in left if span.count == 1 and span != a]])


def _unstrided(span: Span) -> Sequence[Span]:
    """Every k-th position is one position of an axis of size k."""
    return (span.step > 1 and _split(span, span.step)) or (span,)


def order_of(spans: Sequence[Span]) -> IndexMap:
    """What is left to do once each axis has been sliced where it is."""
    placed = in_place(spans)
    return index_map(tuple([span.count for span in placed]), tuple(map(placed.index, spans)))

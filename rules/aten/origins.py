"""Where a value's elements come from, back through the ops that only cut, join or rearrange."""

import functools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rewrite_engine.ir.sizes import Dim, Shape, common_factor, hint, product, quotient
from rewrite_engine.ir.terms import Term, Type, Value, is_symbolic
from rewrite_engine.language.as_given import readers
from rewrite_engine.language.evaluate import Context
from rewrite_engine.layouts import windows
from rewrite_engine.layouts.spelling import map_of, rearranges
from rewrite_engine.layouts.windows import Span, Window

_FURTHEST = 24
"""Steps back from one value."""


class Cut(NamedTuple):
    source: Value
    window: Window


def size_of(x: Value) -> Dim:
    return product(x.shape)


def is_traceable(x: Value) -> bool:
    return _is_traceable(x.type)


@functools.lru_cache(maxsize=1 << 12)
def _is_traceable(type: Type) -> bool:
    """Spans are put in order by their sizes, so a symbolic one must be known to count."""
    is_empty = any(hint(size) < 1 + is_symbolic(size) for size in type.shape)
    return bool(type.dtype) and not is_empty and not type.sealed


def one_step(y: Value, context: Context) -> Cut | None:
    """`y` as a window of the operand of the op that makes it."""
    if not isinstance(y, Term) or not (operands := y.operands):
        return None
    f, x = y, operands[0]
    if y.name == "getitem" and isinstance(x, Term) and x.operands:
        f, x = x, x.operands[0]
    if (key := (one_step, y.op, y.type, f.op, x.type)) not in context.memo:
        is_known = f.op.is_plain and y.op.is_plain and is_traceable(x) and is_traceable(y)
        find = _window if f is y else _part_of_split
        context.memo[key] = find(y, f, x, context) if is_known else None
    w: Window | None = context.memo[key]
    return None if w is None else Cut(x, w)


def _window(y: Term, _: Term, x: Value, context: Context) -> Window | None:
    if rearranges(y.op):
        return windows.of_map(map_of(y.op, x.type), size_of(x))
    if size_of(x) == size_of(y) and context.is_member(y.op, "moves_nothing_if_whole"):
        is_idle = y.name != "constant_pad_nd" or not any(y["pad"])
        return windows.whole(size_of(x)) if is_idle else None
    roles = description.roles.items() if (description := context.roles_of(y.op)) else ()
    given = {role: y[name] for name, role in roles if name in y.op.params}
    if "start" not in given or not isinstance(size := x.shape[axis := given["axis"]], int):
        return None
    count, step = y.shape[axis] if y.rank == x.rank else 1, given.get("step", 1)
    if not isinstance(given["start"], int | None) or is_symbolic((count, step)):
        return None
    return windows.of_slice(
        x.shape, axis, slice(given["start"], None).indices(size)[0], step, count
    )


def _part_of_split(y: Term, split: Term, x: Value, context: Context) -> Window | None:
    if not context.is_member(split.op, "splitting") or is_symbolic(x.shape[axis := split["dim"]]):
        return None
    if y.rank < x.rank:
        return windows.of_slice(x.shape, axis, y["index"], 1, 1)
    *before, count = [hint(item.shape[axis]) for item in split.type.items[: y["index"] + 1]]
    return windows.of_slice(x.shape, axis, sum(before), 1, count)


class Joint(NamedTuple):
    """Tensors side by side, along an axis before which each has `outer` elements."""

    outer: Dim
    parts: Sequence[Value]


def joint_of(y: Value, context: Context) -> Joint | None:
    if not isinstance(y, Term) or not y.op.is_plain or not context.is_member(y.op, "joining"):
        return None
    parts = y.operands
    if not is_traceable(y) or not all(is_traceable(x) and x.dtype == y.dtype for x in parts):
        return None
    return Joint(product(y.shape[: y["dim"]]), parts)


class Shares(NamedTuple):
    """A window of a joint: one of each part that it meets, side by side as in a `Joint`."""

    outer: Dim
    cuts: list[Cut]


def shares(joint: Joint, w: Window) -> Shares | None:
    if (found := _shares(joint.outer, tuple(map(size_of, joint.parts)), w)) is None:
        return None
    return Shares(found[0], [Cut(joint.parts[position], own) for position, own in found[1]])


@functools.lru_cache(maxsize=1 << 10)
def _shares(outer: Dim, sizes: Shape, w: Window) -> tuple[Dim, list[tuple[int, Window]]] | None:
    rows = [quotient(size, outer) or 0 for size in sizes]
    unit = common_factor(rows)
    if is_symbolic(lengths := tuple([quotient(row, unit) or 0 for row in rows])):
        return None
    shape: Shape = outer, sum(map(hint, lengths)), unit
    if (spans := windows.refined(w, shape)) is None:
        return None
    if not (across := windows.along(spans, shape, 1)):
        return 1, [(0, w)]
    span = min(across, key=lambda span: hint(span.outer))
    each = hint(shape[1]) // hint(span.size)
    if any(hint(length) % each for length in lengths):
        return None
    cuts, first = [], 0
    positions = range(span.start, hint(span.size), span.step)[: hint(span.count)]
    for position, length in enumerate(lengths):
        size = hint(length) // each
        if taken := positions[bisect_left(positions, first) : bisect_left(positions, first + size)]:
            own = Span(span.outer, size, taken.start - first, span.step, len(taken))
            cuts.append((position, windows.window(_beside(own, span, spans))))
        first += size
    return windows.elements(spans[: spans.index(span)]), cuts


def _beside(own: Span, span: Span, spans: Sequence[Span]) -> Iterator[Span]:
    """The spans of one part: those after the joined axis have fewer elements before them."""
    for other in spans:
        if hint(other.outer) > hint(span.outer):
            other = other._replace(outer=(quotient(other.outer, span.size) or 0) * own.size)
        yield own if other is span else other


def origins(y: Value, context: Context) -> list[Cut]:
    """`y` as a window of itself, and then of each value before it that holds all its elements."""
    if (key := (origins, y)) not in context.scratch:
        context.scratch[key] = found = [Cut(y, windows.whole(size_of(y)))]
        while len(found) < _FURTHEST and (cut := _further(found[-1], context)):
            found.append(cut)
    known: list[Cut] = context.scratch[key]
    return known


def _further(cut: Cut, context: Context) -> Cut | None:
    step = one_step(cut.source, context)
    if step is None and (joint := joint_of(cut.source, context)):
        is_part = not all(span.is_whole for span in cut.window) or len(joint.parts) == 1
        if is_part and (own := shares(joint, cut.window)) and len(own.cuts) == 1:
            return own.cuts[0]
        # A joint that is one window may have been found to be, since operands come first.
        step = context.scratch.get((runs, cut.source))
    w = step and windows.within(step.window, cut.window)
    return Cut(step.source, w) if step and w is not None else None


class Run(NamedTuple):
    """Neighbouring parts of a joint, and what they are together."""

    parts: list[Value]
    origins: list[Cut]


def runs(y: Value, joint: Joint, context: Context) -> list[Run]:
    """The parts of a joint, and of the joints that only it reads, with neighbours as one window."""
    found: list[Run] = []
    for part in _flattened(joint, context):
        found.append(Run([part], origins(part, context)))
        while len(found) > 1 and (both := _joined(found[-2], found[-1], joint.outer)):
            found[-2:] = [both]
    if len(found) == 1:
        context.scratch[runs, y] = found[0].origins[0]
    return found


def _flattened(joint: Joint, context: Context) -> list[Value]:
    found, pending = [], list(reversed(joint.parts))
    while pending:
        part = pending.pop()
        inner = next(_joints_behind(part, context), None)
        if inner and inner.outer == joint.outer:
            pending += reversed(inner.parts)
        else:
            found.append(part)
    return found


def _joints_behind(part: Value, context: Context) -> Iterator[Joint]:
    for source, w in origins(part, context):
        if w != windows.whole(size_of(source)) or len(readers(source)) > 1:
            return
        if joint := joint_of(source, context):
            yield joint


def _joined(first: Run, second: Run, outer: Dim) -> Run | None:
    later = dict(second.origins)
    both = [
        Cut(source, joined)
        for source, w in first.origins
        if source in later and (joined := windows.joined(w, later[source], outer)) is not None
    ]
    return Run(first.parts + second.parts, both) if both else None

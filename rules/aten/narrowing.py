"""A cut of a product's features, as a smaller product with a cut of its weights."""

from rewrite_engine.ir.sizes import Shape, hint, product, quotient
from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.as_given import readers
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import needs_context, reads_graph, register
from rewrite_engine.layouts import windows
from rewrite_engine.layouts.spelling import rearrange
from rewrite_engine.layouts.windows import Span

from ..core.frames import build_frame
from .cuts import spelled
from .origins import Cut, is_traceable, origins, size_of

_FURTHEST = 6
"""Ops between the product and the cut, such as a bias, a norm and an activation."""


@register
@reads_graph
@needs_context
def cut_from_weights(context: Context, y: Term) -> Value | None:
    if y.constant or not is_traceable(y):
        return None
    found = origins(y, context)
    if size_of(found[-1].source) == size_of(y) or not _is_read_once(found, context):
        return None
    return _narrowed(found[-1], y.shape, context, _FURTHEST)


def _is_read_once(found: list[Cut], context: Context) -> bool:
    """Whether the readers along the way take so little that no arithmetic is done twice."""
    for source, _ in found[1:]:
        own = [r for reader in readers(source) for r in _results(reader)]
        cuts = [origins(reader, context)[1:2] if reader else [] for reader in own]
        if not all(cuts) or sum([hint(size_of(r)) for r in own if r]) > hint(size_of(source)):
            return False
    return True


def _results(reader: Value | None) -> list[Value | None]:
    return readers(reader) if reader and reader.type.items else [reader]


def _narrowed(cut: Cut, shape: Shape, context: Context, depth: int) -> Value | None:
    """The cut, by the op that makes its source. Declines unless it ends in weights."""
    y = cut.source
    f = y.operands[0] if isinstance(y, Term) and y.name == "getitem" else y
    if not depth or not isinstance(f, Term) or not f.op.is_plain or readers(f)[1:] and f is not y:
        return None
    frame, spans = build_frame(f, context), windows.refined(cut.window, y.shape)
    if frame is None or spans is None or (f is not y and y["index"]):  # type: ignore[index]
        return None
    own = [windows.along(spans, y.shape, axis) for axis in range(y.rank)]
    axes = [axis for axis in range(y.rank) if not all(span.is_whole for span in own[axis])]
    if len(axes) != 1 or frame.results[0].axes != tuple(range(frame.rank)):
        return None
    (axis,) = axes
    is_feature = axis == frame.feature and (frame.mixes or axis == frame.channel)
    if frame.parameters.keys() - {"stride", "padding", "dilation", "output_padding"}:
        return None
    if (axis in frame.acted_on and not is_feature) or (frame.keeps_rank and not frame.mixes):
        return None
    operands, ends_in_weights = [], is_feature and frame.mixes
    for x, member in zip(f.operands, frame.operands, strict=True):
        if member.axes is None:
            place = member.features[True] if is_feature else None
        else:
            is_kept = ends_in_weights and not member.broadcasts
            place = None if is_kept or axis not in member.axes else member.axes.index(axis)
        if place is not None and x.rank and x.shape[place] != 1:
            if not is_traceable(x) or (member.axes is None and not x.constant):
                return None
            part, narrow = _along(x, place, own[axis], product(y.shape[:axis]))
            x = _operand(part, narrow, context, depth)  # type: ignore[assignment]
            if x is None:
                return None
        operands.append(x)
    if all(a is b or b.constant for a, b in zip(f.operands, operands, strict=True)) != bool(
        ends_in_weights
    ):
        return None
    arguments = f.op.arguments(operands)
    result: Value = context.dialect.build(f.name, (), arguments, like=f.op)
    if f is not y:
        result = context.dialect.build("getitem", (result, 0), {})
    return rearrange(result, windows.order_of(spans), shape)


def _along(x: Value, axis: int, spans: list[Span], outer: object) -> tuple[Cut, Shape]:
    """What these spans take, were they along this axis of `x`; and the shape of that."""
    before, after = product(x.shape[:axis]), product(x.shape[axis + 1 :])
    placed = [
        span._replace(outer=before * (quotient(span.outer, outer) or 0))  # type: ignore[arg-type]
        for span in windows.in_place(spans)
    ]
    ends = Span(1, before, 0, 1, before), Span(before * x.shape[axis], after, 0, 1, after)
    shape = *x.shape[:axis], windows.elements(spans), *x.shape[axis + 1 :]
    return Cut(x, windows.window([ends[0], *placed, ends[1]])), shape


def _operand(cut: Cut, shape: Shape, context: Context, depth: int) -> Value | None:
    if cut.source.constant:
        return spelled(cut, shape, context) if cut.source.type.is_free else None
    found = origins(cut.source, context)
    if any(readers(source)[1:] for source, _ in found):
        return None
    w = windows.within(found[-1].window, cut.window)
    return None if w is None else _narrowed(Cut(found[-1].source, w), shape, context, depth - 1)

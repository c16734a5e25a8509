"""A cut of a product's features, as a smaller product with a cut of its weights."""

from collections.abc import Sequence

from rewrite_engine.ir.sizes import Dim, Shape, hint, product, quotient
from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.as_given import readers
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import needs_context, reads_graph, register
from rewrite_engine.layouts import windows
from rewrite_engine.layouts.spelling import rearrange
from rewrite_engine.layouts.windows import Span

from ..core.frames import Frame, Member, build_frame
from .cuts import spelled
from .origins import Cut, is_traceable, one_step, origins, size_of

_FURTHEST = 6
"""Ops between the product and the cut, such as a bias, a norm and an activation."""


@register
@reads_graph
@needs_context
def cut_from_weights(context: Context, y: Term) -> Value | None:
    if y.constant or not is_traceable(y):
        return None
    _, *before = origins(y, context)
    if not before or not all(_is_shared_out(source, context) for source, _ in before):
        return None
    return _narrowed(before[-1], y.shape, context, _FURTHEST)


def _is_shared_out(x: Value, context: Context) -> bool:
    """Whether its readers only cut it, and take so little that no arithmetic is done twice."""
    if (key := (_is_shared_out, x)) not in context.scratch:
        own = [r for one in readers(x) for r in (readers(one) if one and one.type.items else [one])]
        sizes = [hint(size_of(reader)) for reader in own if reader and one_step(reader, context)]
        context.scratch[key] = len(sizes) == len(own) and sum(sizes) <= hint(size_of(x))
    return bool(context.scratch[key])


def _narrowed(cut: Cut, shape: Shape, context: Context, depth: int) -> Value | None:
    """The cut, by the op that makes its source. Declines unless that leads back to weights."""
    y = f = cut.source
    if isinstance(y, Term) and y.name == "getitem" and not y["index"]:
        f = y.operands[0] if len(readers(y.operands[0])) < 2 else y
    frame = build_frame(f, context) if depth and isinstance(f, Term) and f.op.is_plain else None
    if not isinstance(f, Term) or not frame or not (spans := windows.refined(cut.window, y.shape)):
        return None
    own = [windows.along(spans, y.shape, axis) for axis in range(y.rank)]
    axes = [axis for axis in range(y.rank) if not all(span.is_whole for span in own[axis])]
    if len(axes) != 1 or not _may_narrow(frame, axis := axes[0]):
        return None
    operands, has_ended = list(f.operands), frame.mixes and axis == frame.feature
    for position, (x, member) in enumerate(zip(f.operands, frame.operands, strict=True)):
        if (place := _place(frame, member, axis)) is not None and x.shape[place:][:1] not in (
            (),
            (1,),
        ):
            if not is_traceable(x) or (member.axes is None and not x.constant):
                return None
            part = _along(x, place, own[axis], product(y.shape[:axis]))
            if (narrow := _operand(*part, context, depth)) is None:
                return None
            operands[position], has_ended = narrow, has_ended or not x.constant
    if not has_ended:
        return None
    result = context.dialect.build(f.name, (), f.op.arguments(operands), like=f.op)
    result = result if f is y else context.dialect.build("getitem", (result, 0), {})
    return rearrange(result, windows.order_of(spans), shape)


def _may_narrow(frame: Frame, axis: int) -> bool:
    """Not where a parameter counts the positions, as a depthwise convolution's `groups` does."""
    if {*frame.parameters.values()} - {"spatial"} or (frame.keeps_rank and not frame.mixes):
        return False
    is_feature = axis == frame.feature and (frame.mixes or axis == frame.channel)
    has_all_axes = frame.results[0].axes == tuple(range(frame.rank))
    return has_all_axes and (is_feature or axis not in frame.acted_on)


def _place(frame: Frame, member: Member, axis: int) -> int | None:
    """The axis of an operand that goes with this one of the result."""
    if member.axes is None:
        return member.features[True] if axis == frame.feature else None
    is_summed = frame.mixes and axis == frame.feature and not member.broadcasts
    return None if is_summed or axis not in member.axes else member.axes.index(axis)


def _along(x: Value, axis: int, spans: Sequence[Span], outer: Dim) -> tuple[Cut, Shape]:
    """What these spans take, were they along this axis of `x`; and the shape of that."""
    before, after = product(x.shape[:axis]), product(x.shape[axis + 1 :])
    placed = [
        span._replace(outer=before * (quotient(span.outer, outer) or 0))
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

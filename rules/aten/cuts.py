"""The outputs of cuts.rules: windows, spelled as slices, rearrangements and concatenations."""

from collections.abc import Sequence

from rewrite_engine.ir.sizes import Dim, Shape, hint, product, quotient
from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.as_given import readers
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import needs_context, reads_graph, register
from rewrite_engine.layouts import windows
from rewrite_engine.layouts.spelling import rearrange, view

from .origins import Cut, is_traceable, joint_of, origins, runs, shares, size_of


@register
@reads_graph
@needs_context
def one_cut(context: Context, y: Term) -> Value | None:
    """`y`, cut straight from where its elements come. Declines if that spares no op."""
    if y.constant or not is_traceable(y):
        return None
    found = origins(y, context)
    steps = len({size_of(cut.source) for cut in found}) - 1
    joints = any(joint_of(cut.source, context) for cut in found[:-1])
    is_spare = y.name == "getitem" and found[1:] and _may_go(y.operands[0], context)
    if joints or is_spare or steps > sum([not span.is_whole for span in found[-1].window]):
        return spelled(found[-1], y.shape, context)
    return None


def _may_go(split: Value, context: Context) -> bool:
    """Whether a part is not read, or meets another again in a concatenation."""
    if (key := (_may_go, split)) not in context.scratch:
        parts = readers(split)
        after = [r for part in parts if part for r in readers(part) if isinstance(r, Term)]
        joints = [reader for reader in after if context.is_member(reader.op, "joining")]
        context.scratch[key] = len(parts) < len(split.type.items) or len({*joints}) < len(joints)
    return bool(context.scratch[key])


@register
@reads_graph
@needs_context
def cut_parts(context: Context, y: Term) -> Value | None:
    """A cut of a concatenation, as one of cuts. Declines if the whole is needed anyway."""
    if y.constant or not is_traceable(y):
        return None
    *between, (source, w) = origins(y, context)
    if not (joint := joint_of(source, context)) or not (own := shares(joint, w)):
        return None
    passed = [source, *[cut.source for cut in between[1:]], y.operands[0]]
    is_shared = any(readers(x)[1:] for x in passed)
    if size_of(y) == size_of(source) or (is_shared and len(own.cuts) == len(joint.parts)):
        return None
    parts = [spelled(cut, (windows.elements(cut.window),), context) for cut in own.cuts]
    return side_by_side(parts, own.outer, y.shape, context)


@register
@reads_graph
@needs_context
def fewer_parts(context: Context, y: Term) -> Value | None:
    """A concatenation without those inside it, and with neighbouring cuts of a tensor as one."""
    if y.constant or not (joint := joint_of(y, context)):
        return None
    found = runs(y, joint, context)
    if [run.parts for run in found] == [[part] for part in joint.parts]:
        return None
    parts = [
        spelled(cuts[0], (windows.elements(cuts[0].window),), context) if own[1:] else own[0]
        for own, cuts in found
    ]
    return side_by_side(parts, joint.outer, y.shape, context)


def spelled(cut: Cut, shape: Shape, context: Context) -> Value:
    """Along the source's own axes where those will do, and with the deepest cut first."""
    x, spans = cut.source, list(cut.window)
    sizes = tuple([span.size for span in windows.in_place(spans)])
    if own := windows.refined(cut.window, x.shape):
        axes = [windows.along(own, x.shape, axis) for axis in range(x.rank)]
        is_simple = all(len(along) == 1 or all(s.is_whole for s in along) for along in axes)
        if is_simple and _cuts_in(own) == _cuts_in(spans):
            spans, sizes = list(own), x.shape
    x = view(x, sizes)
    for span in sorted(spans, key=lambda span: hint(span.count) / hint(span.size)):
        if not span.is_whole:
            axis = next(a for a in range(x.rank) if span in windows.along(spans, sizes, a))
            end = span.start + (hint(span.count) - 1) * span.step + 1
            x = context.dialect.build("slice", (x, axis, span.start, end, span.step), {})
    return rearrange(x, windows.order_of(spans), shape)


def _cuts_in(spans: Sequence[windows.Span]) -> int:
    return sum([not span.is_whole for span in spans])


def side_by_side(parts: Sequence[Value], outer: Dim, shape: Shape, context: Context) -> Value:
    """In this shape, and joined along one of its axes if the parts allow that."""
    if len(parts) == 1:
        return view(parts[0], shape)
    sizes = [size_of(part) for part in parts]
    frames = [(shape[:a], shape[a + 1 :]) for a in range(len(shape)) if product(shape[:a]) == outer]
    fitting = [own for own in frames if all(quotient(n, outer * product(own[1])) for n in sizes)]
    before, after = fitting[-1] if fitting else ((outer,), ())
    lengths = [quotient(size, outer * product(after)) or 0 for size in sizes]
    views = [view(x, (*before, n, *after)) for x, n in zip(parts, lengths, strict=True)]
    return view(context.dialect.build("cat", (tuple(views), len(before)), {}), shape)

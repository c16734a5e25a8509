"""The outputs of movement.rules: from a layout beside an op to the form of the op that has it.

In each, `f` is the op and `y` the tensor that it gives: `f` itself, or one item of it.
"""

from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import MOVED, RESHAPED, Op, Term, Value
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import needs_context, register
from rewrite_engine.layouts.index_maps import IDENTITY, IndexMap, refine
from rewrite_engine.layouts.permutations import Permutation, is_identity, keeps_order, permuted
from rewrite_engine.layouts.spelling import as_permutation, view

from .frames import Frame, Member, build_frame
from .moves import Moved, Piece, as_moved, permuting, regrouping, restored
from .rearrangements import widened


@register
def is_moved(f: Term) -> bool:
    return MOVED in f.op.notes


@register
def is_reshaped(f: Term) -> bool:
    return RESHAPED in f.op.notes


@register
def moved(f: Term) -> Term:
    """The op, marked as one that rules need not derive others from."""
    return Term(as_moved(f.op, f.op.params), f.operands, f.type)


@register
def again(f: Term) -> Term:
    """The same op once more, as a node of its own."""
    return Term(Op(f.name, f.op.params, f.op.variant, (*f.op.notes, "again")), f.operands, f.type)


@register
@needs_context
def following(context: Context, y: Term, f: Term, x: Value, m: IndexMap) -> Value | None:
    """`y`, computed in the layout that `m` gives `x`, which is `y` or an operand."""
    frame, member = _member(context, y, f, x)
    if frame is None or member is None or not member.axes:
        return None
    if (p := as_permutation(member.shape, m)) is not None:
        return _permuted(context, y, f, frame, _order(frame, member.axes, p))
    if (refinement := refine(member.shape, m.atoms)) is None:
        return None
    own_pieces = dict(zip(member.axes, refinement.first, strict=True))
    for axis, size in enumerate(frame.sizes):
        count = len(own_pieces.get(axis, ()))
        if (count != 1) if axis in frame.acted_on else (size != 1 and not count):
            return None
    pieces = tuple([Piece(a, refinement.pieces[i]) for a, own in own_pieces.items() for i in own])
    order = tuple([piece for atom in m.order for piece in refinement.second[atom]])
    if (key := (y, f, pieces, order)) not in context.memo:
        moved = regrouping(f, frame, pieces, order, _has_any_rank(context, f))
        context.memo[key] = _restored(moved, y, f)
    found: Value | None = context.memo[key]
    return found


@register
@needs_context
def following_units(context: Context, f: Term, x: Value, shape: Shape) -> Value | None:
    """`f`, computed with `x` in this shape, which differs from its own only in axes of size 1."""
    frame, member = _member(context, f, f, x)
    if frame is None or member is None or not member.axes:
        return None
    order = _order(frame, member.axes, as_permutation(member.shape, IDENTITY, shape) or ())
    # What moves no data in `x` is no reason to move any in the op's other tensors.
    is_idle = keeps_order(tuple(frame.sizes), order)
    return _permuted(context, f, f, frame, order, RESHAPED) if is_idle else None


@register
@needs_context
def reshaped(context: Context, f: Term, shape: Shape) -> Value | None:
    """`view(f, shape)`, for an op whose operands have all its free axes, or one element."""
    frame, _ = _member(context, f, f, f)
    if frame is None or not shape or not f.shape or len(frame.acted_on) > frame.pinned:
        return None
    if len(shape) != f.rank and not _has_any_rank(context, f):
        return None
    free, old_free = len(shape) - frame.pinned, f.rank - frame.pinned
    if shape[free:] != f.shape[old_free:]:
        return None
    operands = []
    for operand, member in zip(f.operands, frame.operands, strict=True):
        if member.axes:
            if (wide := widened(operand.shape, f.rank))[:old_free] == f.shape[:old_free]:
                operand = view(operand, shape[:free] + wide[old_free:])
            elif set(operand.shape) == {1}:
                # Some back ends want equal ranks.
                operand = view(operand, (1,) * (len(shape) if "::" in f.name else 1))
            else:
                return None
        operands.append(operand)
    return Term(as_moved(f.op, f.op.params, RESHAPED), tuple(operands), f.type.with_shape(shape))


@register
def reordered(boundary: Term, p: Permutation, *operands: Value) -> Value:
    """A free input or output, in the layout that `p` leads to."""
    op = as_moved(boundary.op, {**boundary.op.params, "order": p})
    type = boundary.type if operands else boundary.type.with_shape(permuted(boundary.shape, p))
    return Term(op, operands, type)


def _member(context: Context, y: Term, f: Term, x: Value) -> tuple[Frame | None, Member | None]:
    if (build_frame, f) not in context.memo:
        description = context.description(f)
        context.memo[build_frame, f] = description and build_frame(f, description)
    frame: Frame | None = context.memo[build_frame, f]
    if frame is None or y.type.items:
        return None, None
    if x is y:
        return frame, frame.results[_index(y, f)]
    # Each operand of a long `cat` is asked about, so its place is not searched for.
    return frame, frame.operands[x.index]  # type: ignore[attr-defined]


def _index(y: Term, f: Term) -> int:
    return y["index"] if f.type.items else 0


def _has_any_rank(context: Context, f: Term) -> bool:
    """A back end's own op may be written for one rank."""
    return "::" not in f.name or context.is_member(f.op, "any_rank")


def _order(frame: Frame, axes: tuple[int, ...], p: Permutation) -> Permutation:
    """Of the frame's axes, with these permuted by `p`. The others stay put."""
    order = list(range(frame.rank))
    for place, axis in zip(axes, permuted(axes, p), strict=True):
        order[place] = axis
    return tuple(order)


def _permuted(
    context: Context, y: Term, f: Term, frame: Frame, order: Permutation, *notes: str
) -> Value | None:
    if (key := (y, f, order, notes)) not in context.memo:
        moved = None if is_identity(order) else permuting(f, frame, order, *notes)
        context.memo[key] = _restored(moved, y, f)
    found: Value | None = context.memo[key]
    return found


def _restored(moved: Moved | None, y: Term, f: Term) -> Value | None:
    if moved is None:
        return None
    index, result = _index(y, f), moved.term
    if f.type.items:
        result = Term(y.op, (result,), result.type.items[index])
    return restored(result, moved.results[index], y.shape)

"""The outputs of movement.rules: from a layout beside an op to the form of the op that has it.

In each, `f` is the op and `y` the tensor that it gives: `f` itself, or one item of it.
"""

from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import ABSORBED, MOVED, RESHAPED, Op, Term, Value
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import needs_context, register
from rewrite_engine.layouts.index_maps import IDENTITY, IndexMap, inverted, refine, then
from rewrite_engine.layouts.permutations import Permutation, is_identity, keeps_order, permuted
from rewrite_engine.layouts.spelling import as_permutation, view

from .extents import same_sizes
from .frames import INDICES, Frame, Member, build_frame, frame_of
from .moves import (
    Conversion,
    Moved,
    Piece,
    as_moved,
    merging_reduced,
    permuting,
    regrouping,
    restored,
)
from .rearrangements import widened
from .shuffles import absorbing, along_axis, feature_shuffle, may_rewrite_weights, shuffled


@register
def is_moved(f: Term) -> bool:
    return MOVED in f.op.notes


@register
def is_reshaped(f: Term) -> bool:
    return RESHAPED in f.op.notes


@register
def has_absorbed(f: Term) -> bool:
    return ABSORBED in f.op.notes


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
    if ABSORBED in f.op.notes:
        notes = tuple([note for note in f.op.notes if note != ABSORBED])
        f = Term(Op(f.name, f.op.params, f.op.variant, notes), f.operands, f.type)
    if frame.feature is None or (shuffle := feature_shuffle(frame, member, m)) is None:
        return _following(context, y, f, frame, member, m)
    is_result = x is y or member.broadcasts or not frame.mixes
    if not may_rewrite_weights(f, frame, context):
        return None
    if (absorbed := absorbing(f, frame, shuffle, is_result)) is None:
        return None
    done = along_axis(member.shape, member.axes.index(frame.feature), shuffle)
    if (rest := then(inverted(done), m)) is None:
        return None
    if rest.atoms and any(operand.role in INDICES for operand in frame.operands):
        return None  # Each such form would give the operand a layout that nothing else has.
    if rest.atoms:
        result = _following(context, y, absorbed, frame, member, rest)
    else:
        op = as_moved(f.op, f.op.params, *[ABSORBED] * (is_result and frame.mixes))
        unmoved: list[Conversion | None] = [None] * len(frame.results)
        result = _restored(Moved(Term(op, absorbed.operands, f.type), unmoved), y, f, frame)
    axes = frame.results[_index(y, f)].axes
    if result is None or not is_result or not axes:
        return result if axes else None
    unshuffled: Value = shuffled(result, axes.index(frame.feature), inverted(shuffle))
    return unshuffled


def _following(
    context: Context, y: Term, f: Term, frame: Frame, member: Member, m: IndexMap
) -> Value | None:
    assert member.axes
    if (p := as_permutation(member.shape, m)) is not None:
        return _permuted(context, y, f, frame, _order(frame, member.axes, p))
    if (refinement := refine(member.shape, m.atoms)) is None:
        return None
    own_pieces = dict(zip(member.axes, refinement.first, strict=True))
    order = [piece for atom in m.order for piece in refinement.second[atom]]
    pieces = [Piece(a, refinement.pieces[i]) for a, own in own_pieces.items() for i in own]
    if frame.rank - 1 not in own_pieces and frame.pinned:
        # Ids lack the last axis, and so leave it last.
        own_pieces[frame.rank - 1] = [len(pieces)]
        order, pieces = [*order, len(pieces)], [*pieces, Piece(frame.rank - 1, frame.sizes[-1])]
    for axis, size in enumerate(frame.sizes):
        count = len(own_pieces.get(axis, ()))
        if (count != 1) if axis in frame.acted_on else (size != 1 and not count):
            return None
    if (key := (y, f, *pieces, *order)) not in context.memo:
        context.memo[key] = _restored(regrouping(f, frame, pieces, tuple(order)), y, f, frame)
    found: Value | None = context.memo[key]
    return found


@register
@needs_context
def following_units(context: Context, f: Term, x: Value, shape: Shape) -> Value | None:
    """`f`, computed with `x` in this shape, which differs from its own only in axes of size 1."""
    frame, member = _member(context, f, f, x)
    if frame is None or member is None or not member.axes or frame.spatial:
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
    if len(shape) != f.rank and frame.keeps_rank:
        return None
    free, old_free = len(shape) - frame.pinned, f.rank - frame.pinned
    if shape[free:] != f.shape[old_free:]:
        return None
    operands = []
    for operand, member in zip(f.operands, frame.operands, strict=True):
        if member.axes:
            wide = widened(operand.shape, f.rank)
            if same_sizes(wide[:old_free], f.shape[:old_free]):
                operand = view(operand, shape[:free] + wide[old_free:])
            elif same_sizes(wide, (1,) * f.rank):
                # Some back ends want equal ranks.
                operand = view(operand, (1,) * (len(shape) if "::" in f.name else 1))
            else:
                return None
        operands.append(operand)
    return Term(as_moved(f.op, f.op.params, RESHAPED), tuple(operands), f.type.with_shape(shape))


@register
@needs_context
def compacted(context: Context, y: Term, f: Term) -> Value | None:
    """`y`, computed with as few axes as the op can have."""
    frame, _ = _member(context, y, f, y)
    if frame is None or frame.keeps_rank or 0 in frame.sizes:
        return None
    merged = merging_reduced(f, frame)
    if merged is not f and (frame := build_frame(merged, context)) is None:
        return None
    axes = [a for a, size in enumerate(frame.sizes) if a in frame.acted_on or size != 1]
    # One axis stays, since a tensor of rank 0 promotes types as no other does.
    axes = axes or [0] * bool(frame.rank)
    pieces = [Piece(axis, frame.sizes[axis]) for axis in axes]
    moved = regrouping(merged, frame, pieces, tuple(range(len(axes))), is_compact=True)
    if moved is None or not has_fewer_axes(moved.term, f):
        return None
    # It is as good a form to move from as `f` was.
    op = Op(f.name, moved.term.op.params, f.op.variant, moved.term.op.notes[: len(f.op.notes)])
    term = Term(op, moved.term.operands, moved.term.type)
    return _restored(moved._replace(term=term), y, f, frame)


def has_fewer_axes(new: Term, old: Term) -> bool:
    return _highest_rank(new) < _highest_rank(old)


def _highest_rank(f: Term) -> int:
    return max([len(t.shape) for t in (f.type, *f.type.items, *[x.type for x in f.operands])])


@register
def reordered(boundary: Term, p: Permutation, *operands: Value) -> Value:
    """A free input or output, in the layout that `p` leads to."""
    op = as_moved(boundary.op, {**boundary.op.params, "order": p})
    type = boundary.type if operands else boundary.type.with_shape(permuted(boundary.shape, p))
    return Term(op, operands, type)


def _member(context: Context, y: Term, f: Term, x: Value) -> tuple[Frame | None, Member | None]:
    if (frame := frame_of(f, context)) is None or y.type.items:
        return None, None
    if x is y:
        return frame, frame.results[_index(y, f)]
    # Each operand of a long `cat` is asked about, so its place is not searched for.
    return frame, frame.operands[x.index]  # type: ignore[attr-defined]


def _index(y: Term, f: Term) -> int:
    return y["index"] if f.type.items else 0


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
        turns_weights = frame.spatial and list(order[2:]) != list(range(2, frame.rank))
        may_move = not turns_weights or may_rewrite_weights(f, frame, context)
        moved = permuting(f, frame, order, *notes) if may_move and not is_identity(order) else None
        context.memo[key] = _restored(moved, y, f, frame)
    found: Value | None = context.memo[key]
    return found


def _restored(moved: Moved | None, y: Term, f: Term, frame: Frame) -> Value | None:
    if moved is None or frame.results[_index(y, f)].role == "lost":
        return None
    index, result = _index(y, f), moved.term
    if f.type.items:
        result = Term(y.op, (result,), result.type.items[index])
    return restored(result, moved.results[index], y.shape)

"""The outputs of movement.rules: from a permute beside an op to the op's layout that absorbs it.

In each, `f` is the op and `result` the tensor that it gives: `f` itself, or one item of it.
"""

from typing import Any

from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import MOVED, Op, Term, Value
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.matching import Hole
from rewrite_engine.language.registry import needs_context, register

from .frames import Frame, Member, build_frame
from .moves import Moved, Piece, permuting, regrouping, restored
from .permutations import Permutation, is_identity, keeps_order, permuted, view, widened
from .reshapes import refine


@register
def is_moved(f: Term) -> bool:
    return MOVED in f.op.notes


@register
@needs_context
def lifted(context: Context, result: Term, f: Term, p: Permutation) -> Value | None:
    """`permute(result, p)`."""
    moved = _moved(context, result, f, None, p)
    return view(_item(moved, result, f), permuted(result.shape, p)) if moved else None


@register
@needs_context
def sunk(context: Context, result: Term, f: Term, x: Hole, p: Permutation) -> Value | None:
    """`result`, computed from `permute(x, p)`."""
    moved = _moved(context, result, f, x, p)
    return _restored(moved, result, f) if moved else None


@register
@needs_context
def lifted_across(
    context: Context, result: Term, f: Term, shape: Shape, p: Permutation
) -> Value | None:
    """`permute(view(result, shape), p)`."""
    moved = _moved(context, result, f, None, p, shape)
    return view(_item(moved, result, f), permuted(shape, p)) if moved else None


@register
@needs_context
def sunk_across(
    context: Context, result: Term, f: Term, x: Hole, shape: Shape, p: Permutation
) -> Value | None:
    """`result`, computed from `permute(view(x, shape), p)`."""
    moved = _moved(context, result, f, x, p, shape)
    return _restored(moved, result, f) if moved else None


@register
@needs_context
def reshaped(context: Context, f: Term, shape: Shape) -> Value | None:
    """`view(f, shape)`, for a pointwise op whose operands have all its elements, or one."""
    frame = _frame(context, f, f)
    if frame is None or not shape or not f.shape or not _may_reshape(f):
        return None
    operands = []
    for operand, member in zip(f.operands, frame.operands, strict=True):
        if member.axes:
            if widened(operand.shape, f.rank) == f.shape:
                operand = view(operand, shape)
            elif set(operand.shape) == {1}:
                operand = view(operand, (1,))
            else:
                return None
        operands.append(operand)
    op = Op(f.name, f.op.params, f.op.variant, tuple(dict.fromkeys([*f.op.notes, MOVED])))
    return Term(op, tuple(operands), f.type.with_shape(shape))


@register
def reordered(boundary: Term, p: Permutation, *operands: Value) -> Value:
    """A free input or output, in the layout that `p` leads to."""
    op = Op(boundary.name, {**boundary.op.params, "order": p}, "", (*boundary.op.notes, MOVED))
    type = boundary.type if operands else boundary.type.with_shape(permuted(boundary.shape, p))
    return Term(op, operands, type)


def _remembered(context: Context, function: Any, f: Term, *args: Any, key: Any = None) -> Any:
    if (function, f, key) not in context.memo:
        context.memo[function, f, key] = function(f, *args)
    return context.memo[function, f, key]


def _described_frame(f: Term, context: Context) -> Frame | None:
    description = context.description(f)
    return build_frame(f, description) if description else None


def _frame(context: Context, result: Term, f: Term) -> Frame | None:
    frame: Frame | None = _remembered(context, _described_frame, f, context)
    return None if result.type.items else frame


def _moved(
    context: Context, result: Term, f: Term, x: Hole | None, p: Permutation, shape: Shape = ()
) -> Moved | None:
    """`f` where its operand `x`, or else `result`, is viewed as `shape` and permuted by `p`."""
    frame = _frame(context, result, f)
    if frame is None:
        return None
    member = frame.results[_index(result, f)] if x is None else frame.operands[x.index]
    if shape:
        return _across(context, f, frame, member, shape, p)
    return _following(context, f, frame, member, p)


def _index(result: Term, f: Term) -> int:
    return result["index"] if f.type.items else 0


def _item(moved: Moved, result: Term, f: Term) -> Value:
    if not f.type.items:
        return moved.term
    return Term(result.op, (moved.term,), moved.term.type.items[_index(result, f)])


def _restored(moved: Moved, result: Term, f: Term) -> Value:
    return restored(_item(moved, result, f), moved.results[_index(result, f)], result.shape)


def _may_reshape(f: Term) -> bool:
    """A back end's own op may be written for one rank."""
    return "::" not in f.name or f.name.startswith("quantized_decomposed::")


def _following(
    context: Context, f: Term, frame: Frame, member: Member, p: Permutation
) -> Moved | None:
    """The op in the layout where `member` is permuted by `p`; axes that it lacks stay put."""
    if not member.axes or is_identity(p):
        return None
    order = list(range(frame.rank))
    for place, axis in zip(member.axes, permuted(member.axes, p), strict=True):
        order[place] = axis
    # A permute that moves no data is no reason to move any.
    if keeps_order(member.shape, p) and not keeps_order(tuple(frame.sizes), tuple(order)):
        return None
    moved: Moved | None = _remembered(context, permuting, f, frame, tuple(order), key=tuple(order))
    return moved


def _across(
    context: Context, f: Term, frame: Frame, member: Member, shape: Shape, p: Permutation
) -> Moved | None:
    """The op in the layout where `member` is viewed as `shape` and permuted by `p`."""
    refinement = refine(member.shape, shape)
    if not member.axes or refinement is None:
        return None
    order = tuple([piece for axis in p for piece in refinement.second[axis]])
    whole = [axis for axis, own in enumerate(refinement.first) if own]
    whole.sort(key=lambda axis: order.index(refinement.first[axis][0]))
    if order == tuple([piece for axis in whole for piece in refinement.first[axis]]):
        moving = iter(whole)
        plain = [next(moving) if own else axis for axis, own in enumerate(refinement.first)]
        return _following(context, f, frame, member, tuple(plain))
    own_pieces = dict(zip(member.axes, refinement.first, strict=True))
    for axis, size in enumerate(frame.sizes):
        count = len(own_pieces.get(axis, ()))
        if (count != 1) if axis in frame.acted_on else (size != 1 and not count):
            return None
    pieces = tuple([Piece(a, refinement.pieces[i]) for a, own in own_pieces.items() for i in own])
    arguments = frame, pieces, order, _may_reshape(f)
    moved: Moved | None = _remembered(context, regrouping, f, *arguments, key=(pieces, order))
    return moved

"""Between index maps and the two ops that spell them in every IR, `permute` and `view`."""

import functools
from collections.abc import Iterable, Iterator

from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import (
    OPAQUE,
    Op,
    Signature,
    Term,
    Type,
    Value,
    is_symbolic,
    record,
    unary_op,
)
from rewrite_engine.layouts.index_maps import IDENTITY, IndexMap, index_map, inverted, refine
from rewrite_engine.layouts.permutations import Permutation, inverse, is_identity, permuted

PERMUTE, VIEW = "permute", "view"
SPELLED_WITH = unary_op(PERMUTE, "dims", ()), unary_op(VIEW, "size", ())
"""One of each, for asking whether a pattern names it."""


def rearranges(op: Op) -> bool:
    """One with notes means more than its index map says."""
    return (op.name == PERMUTE or op.name == VIEW) and not op.notes and op.variant != OPAQUE


def map_of(op: Op, operand: Type) -> IndexMap:
    return index_map(operand.shape, op.params["dims"]) if op.name == PERMUTE else IDENTITY


def permute(x: Value, p: Permutation) -> Value:
    if is_identity(p):
        return x
    return Term(unary_op(PERMUTE, "dims", p), (x,), x.type.with_shape(permuted(x.type.shape, p)))


def view(x: Value, shape: Shape) -> Value:
    if shape == x.type.shape:
        return x
    if type(x) is Term and x.op.name == VIEW:
        return view(x.operands[0], shape)
    return Term(unary_op(VIEW, "size", shape), (x,), x.type.with_shape(shape))


def rearrange(x: Value, m: IndexMap, shape: Shape) -> Value:
    """The elements of `x` in the order that `m` gives them, and in this shape."""
    return view(permute(view(x, m.atoms), m.order) if m.atoms else x, shape)


def permute_signature(operand: Type, p: Permutation) -> Signature:
    type = operand.with_shape(permuted(operand.shape, p))
    return record(Signature, (unary_op(PERMUTE, "dims", p), (operand,), type))


def view_signature(operand: Type, shape: Shape) -> Signature:
    type = operand.with_shape(shape)
    if type.constant and is_symbolic(shape):
        type = type._replace(constant=False)
    return record(Signature, (unary_op(VIEW, "size", shape), (operand,), type))


def spellings(source: Type, m: IndexMap, target: Shape) -> Iterator[list[Signature]]:
    """The ways to do a rearrangement with one permute at most. The likeliest come first."""
    if not m.atoms:
        yield [view_signature(source, target)]
    permutes = []
    if (back := as_permutation(target, inverted(m), source.shape)) is not None:
        permutes.append((permuted(target, back), inverse(back)))
    if (p := as_permutation(source.shape, m, target)) is not None:
        permutes.append((source.shape, p))
    for shape, p in dict.fromkeys([*permutes, m]):
        if not is_identity(p):
            yield spelled(source, [(shape, p)], target)


def spelled(
    source: Type, permutes: Iterable[tuple[Shape, Permutation]], target: Shape
) -> list[Signature]:
    """Permutes of tensors of these shapes, with the views that they need."""
    steps = []
    for shape, p in permutes:
        if shape != source.shape:
            steps.append(view_signature(source, shape))
            source = steps[-1].type
        steps.append(permute_signature(source, p))
        source = steps[-1].type
    return [*steps, view_signature(source, target)] if source.shape != target else steps


@functools.lru_cache(maxsize=1 << 13)
def as_permutation(shape: Shape, m: IndexMap, wanted: Shape = ()) -> Permutation | None:
    """The permutation that does `m` to a tensor of this shape, unless `m` splits an axis.

    Axes of size 1 go where `wanted` has them, if that gives it. Otherwise they stay.
    """
    long = [axis for axis, size in enumerate(shape) if size != 1]
    if m.atoms:
        refinement = refine(shape, m.atoms)
        if refinement is None or len(refinement.pieces) != len(long):
            return None
        long = [long[piece] for atom in m.order for piece in refinement.second[atom]]
    fits = len(wanted) == len(shape) and [shape[a] for a in long] == [n for n in wanted if n != 1]
    units, moving = (axis for axis, size in enumerate(shape) if size == 1), iter(long)
    return tuple([next(units if size == 1 else moving) for size in (wanted if fits else shape)])

"""Permutations of axes. As in torch, axis i of `permute(x, p)` is axis `p[i]` of `x`."""

from collections.abc import Sequence
from operator import itemgetter
from typing import TypeVar

from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import Term, Value, unary_op
from rewrite_engine.language.registry import register

T = TypeVar("T")
Permutation = tuple[int, ...]


@register
def permuted(items: Sequence[T], p: Permutation) -> tuple[T, ...]:
    return itemgetter(*p)(items) if len(p) > 1 else tuple([items[axis] for axis in p])


@register
def compose(p: Permutation, q: Permutation) -> Permutation:
    """First `p`, then `q`."""
    return permuted(p, q)


@register
def inverse(p: Permutation) -> Permutation:
    return tuple(sorted(range(len(p)), key=p.__getitem__))


@register
def is_identity(p: Permutation) -> bool:
    return p == tuple(range(len(p)))


@register
def keeps_order(shape: Shape, p: Permutation) -> bool:
    """Whether the axes that are not of size 1 stay in order. Equal sizes prove nothing."""
    moved = [axis for axis in p if shape[axis] != 1]
    return moved == sorted(moved)


def swap_last_two(rank: int) -> Permutation:
    return (*range(rank - 2), rank - 1, rank - 2)


@register
def is_matrix_transpose(term: Term) -> bool:
    return term.name == "permute" and term.rank > 1 and term["dims"] == swap_last_two(term.rank)


def permute(x: Value, p: Permutation) -> Value:
    if is_identity(p):
        return x
    return Term(unary_op("permute", "dims", p), (x,), x.type.with_shape(permuted(x.type.shape, p)))


@register(name="viewed")
def view(x: Value, shape: Shape) -> Value:
    if shape == x.type.shape:
        return x
    if type(x) is Term and x.op.name == "view":
        return view(x.operands[0], shape)
    return Term(unary_op("view", "size", shape), (x,), x.type.with_shape(shape))


@register
def transposed(x: Value) -> Value | None:
    return permute(x, swap_last_two(x.rank)) if x.rank > 1 else None


def widened(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


@register
def arranged(x: Value, p: Permutation) -> Value:
    """`x`, which broadcasts against a tensor, as it must be once that tensor is permuted by `p`."""
    if len(x.type.shape) == len(p):
        return permute(x, p)
    wide = widened(x.shape, len(p))
    if not keeps_order(wide, p):
        return permute(view(x, wide), p)
    # Left as it is where it can be: a tensor of rank 0 promotes types as no other does.
    return x if permuted(wide, p) == wide else view(x, permuted(wide, p))

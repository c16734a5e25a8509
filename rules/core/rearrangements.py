"""Permutations and index maps as rule files call them, and the shapes that rules rearrange to."""

from collections.abc import Sequence

from rewrite_engine.ir.sizes import Shape, product, quotient
from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.registry import register
from rewrite_engine.layouts import index_maps, permutations
from rewrite_engine.layouts.index_maps import IndexMap
from rewrite_engine.layouts.permutations import Permutation, keeps_order, permuted
from rewrite_engine.layouts.spelling import map_of, permute, rearrange, view

register(permuted)
register(permutations.compose)
register(permutations.inverse)
register(permutations.is_identity)
register(keeps_order)
register(index_maps.then)
register(rearrange)
register(name="viewed")(view)


@register
def index_map(permute: Term) -> IndexMap:
    return map_of(permute.op, permute.operands[0].type)


@register
def moves_only_units(view: Term) -> bool:
    """Whether a view is a permute of axes of size 1."""
    before, after = view.operands[0].shape, view.shape
    return len(before) == len(after) and _long(before) == _long(after) and before != after


def _long(shape: Shape) -> Shape:
    return tuple([size for size in shape if size != 1])


def swap_last_two(rank: int) -> Permutation:
    return (*range(rank - 2), rank - 1, rank - 2)


@register
def is_matrix_transpose(term: Term) -> bool:
    return term.name == "permute" and term.rank > 1 and term["dims"] == swap_last_two(term.rank)


@register
def transposed(x: Value) -> Value | None:
    return permute(x, swap_last_two(x.rank)) if x.rank > 1 else None


def widened(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


@register
def arranged(x: Value, p: Permutation) -> Value:
    """`x`, which broadcasts against a tensor, as it must be once that tensor is permuted by `p`."""
    wide = widened(x.type.shape, len(p))
    if not keeps_order(wide, p):
        return permute(view(x, wide), p)
    # Left as it is where it can be: a tensor of rank 0 promotes types as no other does.
    return x if permuted(wide, p) == wide else view(x, permuted(wide, p))


@register
def rows(x: Value) -> Value | None:
    """`x` as a matrix that keeps its last axis."""
    return view(x, (product(x.shape[:-1]), x.shape[-1])) if x.rank else None


@register
def cut_cat(whole: Term, m: IndexMap) -> Term | None:
    """The concatenation with its axis split where `m` first splits it, if each part allows that."""
    parts: Sequence[Value] = whole.operands
    axis, refinement = whole[_axis_name(whole)], index_maps.refine(whole.shape, m.atoms)
    if refinement is None or any((p.rank, p.dtype) != (whole.rank, whole.dtype) for p in parts):
        return None
    if len(pieces := refinement.first[axis]) < 2:
        return None
    outer, *inner = permuted(refinement.pieces, tuple(pieces))
    before, after = whole.shape[:axis], (product(inner), *whole.shape[axis + 1 :])
    views = []
    for part in parts:
        if not (length := quotient(part.shape[axis], after[0])):
            return None
        views.append(view(part, (*before, length, *after)))
    return Term(whole.op, tuple(views), whole.type.with_shape((*before, outer, *after)))


def _axis_name(f: Term) -> str:
    return "dim" if "dim" in f.op.params else "axis"


@register
def symbolic_sizes(shape: Shape) -> int:
    return sum(not isinstance(size, int) for size in shape)


@register
def flattened(tensors: Sequence[Value | None], count: int) -> tuple[Value | None, ...]:
    """Each with so many of its last axes as one."""
    return tuple([x and view(x, (*x.shape[:-count], product(x.shape[-count:]))) for x in tensors])

"""Shapes that split and merge axes, and permutes seen through them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rewrite_engine.ir.sizes import Dim, Shape, product, quotient
from rewrite_engine.ir.terms import OPERAND, Op, Term, Value
from rewrite_engine.language.registry import register

from .permutations import Permutation, permute, permuted, view


class Refinement(NamedTuple):
    """The coarsest shape that two shapes are both made of, and the pieces of each one's axes."""

    pieces: Shape
    first: list[list[int]]
    second: list[list[int]]


@functools.lru_cache(maxsize=1 << 12)
def refine(first: Shape, second: Shape) -> Refinement | None:
    if 0 in first:
        return None
    pieces: list[Dim] = []
    owners: tuple[list[list[int]], ...] = ([[] for _ in first], [[] for _ in second])
    left = [[axis, size] for axis, size in enumerate(first) if size != 1][::-1]
    right = [[axis, size] for axis, size in enumerate(second) if size != 1][::-1]
    while left and right:
        a, b = left[-1][1], right[-1][1]
        piece = a if quotient(b, a) else b if quotient(a, b) else None
        if piece is None:
            return None
        for stack, owner in zip((left, right), owners, strict=True):
            axis, size = stack.pop()
            assert isinstance(axis, int)
            owner[axis].append(len(pieces))
            if (rest := quotient(size, piece)) is not None and rest != 1:
                stack.append([axis, rest])
        pieces.append(piece)
    return None if left or right else Refinement(tuple(pieces), *owners)


@functools.lru_cache(maxsize=1 << 14)
def simplest(shape: Shape, p: Permutation) -> tuple[Shape, Permutation]:
    """The shape of least rank, and its permutation, that move the elements as these do."""
    kept = [axis for axis in range(len(shape)) if shape[axis] != 1]
    runs: list[list[int]] = []
    for axis in p:
        if shape[axis] != 1:
            if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
    ordered = sorted(runs)
    merged = tuple([product(permuted(shape, tuple(run))) for run in ordered])
    return merged, tuple(map(ordered.index, runs))


@register
def is_simplest(term: Term) -> bool:
    """Whether a permute moves data, and could not be written with fewer axes."""
    shape = term.operands[0].type.shape
    return 1 < len(shape) == len(simplest(shape, term["dims"])[0])


@register
def shuffle(x: Value, pieces: Shape, p: Permutation, shape: Shape) -> Value:
    """`x` viewed as `pieces`, permuted and viewed as `shape`, by way of the simplest permute."""
    merged, q = simplest(pieces, p)
    return view(permute(view(x, merged), q) if len(q) > 1 else x, shape)


@register
def compose_across(
    shape: Shape, p: Permutation, between: Shape, q: Permutation
) -> tuple[Shape, Permutation] | None:
    """One shape and permutation for: permute by `p`, view as `between`, permute by `q`."""
    refinement = refine(permuted(shape, p), between)
    if refinement is None:
        return None
    start = [piece for axis in range(len(p)) for piece in refinement.first[p.index(axis)]]
    end = [piece for axis in q for piece in refinement.second[axis]]
    return permuted(refinement.pieces, tuple(start)), tuple(map(start.index, end))


@register
def rows(x: Value) -> Value | None:
    """`x` as a matrix that keeps its last axis."""
    return view(x, (product(x.shape[:-1]), x.shape[-1])) if x.rank else None


@register
def cat_of_views(parts: Sequence[Value], axis: int, shape: Shape) -> Value | None:
    """`view(cat(parts, axis), shape)` as a concatenation, if an axis of `shape` allows it."""
    if any(part.rank <= axis or part.dtype != parts[0].dtype for part in parts):
        return None
    outer = product(parts[0].shape[:axis])
    for new_axis, size in enumerate(shape):
        before, after = shape[:new_axis], shape[new_axis + 1 :]
        if size != 1 and product(before) == outer != 0:
            views = []
            for part in parts:
                if not (length := quotient(product(part.shape[axis:]), product(after))):
                    return None
                views.append(view(part, (*before, length, *after)))
            op = Op("cat", {"tensors": (OPERAND,) * len(parts), "dim": new_axis}, "default")
            type = parts[0].type._replace(constant=all(part.constant for part in parts))
            return Term(op, tuple(views), type.with_shape(shape))
    return None


@register
def symbolic_sizes(shape: Shape) -> int:
    return sum(not isinstance(size, int) for size in shape)

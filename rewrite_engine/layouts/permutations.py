"""Permutations of axes. As in torch, axis i of `permute(x, p)` is axis `p[i]` of `x`."""

from collections.abc import Sequence
from operator import itemgetter
from typing import TypeVar

from rewrite_engine.ir.sizes import Shape

T = TypeVar("T")
Permutation = tuple[int, ...]


def permuted(items: Sequence[T], p: Permutation) -> tuple[T, ...]:
    return itemgetter(*p)(items) if len(p) > 1 else tuple([items[axis] for axis in p])


def compose(p: Permutation, q: Permutation) -> Permutation:
    """First `p`, then `q`."""
    return permuted(p, q)


def inverse(p: Permutation) -> Permutation:
    return tuple(sorted(range(len(p)), key=p.__getitem__))


def is_identity(p: Permutation) -> bool:
    return p == tuple(range(len(p)))


def keeps_order(shape: Shape, p: Permutation) -> bool:
    """Whether the axes that are not of size 1 stay in order. Equal sizes prove nothing."""
    moved = [axis for axis in p if shape[axis] != 1]
    return moved == sorted(moved)

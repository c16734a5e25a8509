"""What a chain of views and permutes does to the order of the elements, in one canonical form."""

import functools
from typing import NamedTuple

from rewrite_engine.ir.sizes import Dim, Shape, product, quotient
from rewrite_engine.layouts.permutations import Permutation, inverse, permuted

_cached = functools.lru_cache(maxsize=1 << 13)


class IndexMap(NamedTuple):
    """View the elements as `atoms`, and permute those by `order`.

    No atom is of size 1 and no two stay side by side, so equal rearrangements have equal maps.
    """

    atoms: Shape
    order: Permutation

    @property
    def image(self) -> Shape:
        return permuted(self.atoms, self.order)


IDENTITY = IndexMap((), ())


class Refinement(NamedTuple):
    """The coarsest shape that two shapes are both made of, and the pieces of each one's axes."""

    pieces: Shape
    first: list[list[int]]
    second: list[list[int]]


@_cached
def index_map(shape: Shape, p: Permutation) -> IndexMap:
    """That of permuting a tensor of this shape."""
    long = [axis for axis, size in enumerate(shape) if size != 1]
    runs: list[list[int]] = []
    previous = None
    for axis in p:
        if shape[axis] != 1:
            if (place := long.index(axis)) - 1 == previous:
                runs[-1].append(axis)
            else:
                runs.append([axis])
            previous = place
    if len(runs) < 2 or 0 in shape:
        return IDENTITY
    ordered = sorted(runs)
    atoms = [product([shape[axis] for axis in run]) for run in ordered]
    return IndexMap(tuple(atoms), tuple(map(ordered.index, runs)))


@_cached
def inverted(m: IndexMap) -> IndexMap:
    return IndexMap(m.image, inverse(m.order))


@_cached
def then(m: IndexMap, n: IndexMap) -> IndexMap | None:
    """First `m`, then `n`. `None` if no atoms fit both, as when 2×3 is transposed twice as 2×3."""
    if not m.atoms or not n.atoms:
        return m if m.atoms else n
    refinement = refine(m.image, n.atoms)
    if refinement is None:
        return None
    start = [piece for place in inverse(m.order) for piece in refinement.first[place]]
    end = [piece for atom in n.order for piece in refinement.second[atom]]
    return index_map(permuted(refinement.pieces, tuple(start)), tuple(map(start.index, end)))


@_cached
def refine(first: Shape, second: Shape) -> Refinement | None:
    if 0 in first:
        return None
    pieces: list[Dim] = []
    owners = Refinement((), [[] for _ in first], [[] for _ in second])
    left = [(axis, size) for axis, size in enumerate(first) if size != 1][::-1]
    right = [(axis, size) for axis, size in enumerate(second) if size != 1][::-1]
    while left and right:
        (i, a), (j, b) = left.pop(), right.pop()
        owners.first[i].append(len(pieces))
        owners.second[j].append(len(pieces))
        if a == b:
            pieces.append(a)
        elif rest := quotient(b, a):
            pieces.append(a)
            right.append((j, rest))
        elif rest := quotient(a, b):
            pieces.append(b)
            left.append((i, rest))
        else:
            return None
    return None if left or right else Refinement(tuple(pieces), owners.first, owners.second)

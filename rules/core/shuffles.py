"""Reordering the positions along one axis, as a weight does that absorbs a channel shuffle."""

import math
from typing import Any

import numpy as np

from rewrite_engine.ir.sizes import Shape, product
from rewrite_engine.ir.terms import Value, is_symbolic
from rewrite_engine.language.registry import register
from rewrite_engine.layouts.index_maps import IndexMap, index_map, inverted, refine
from rewrite_engine.layouts.permutations import permuted
from rewrite_engine.layouts.spelling import rearrange

register(inverted)


@register
def shuffle_of(shape: Shape, axis: int, m: IndexMap) -> IndexMap | None:
    """What `m` does to the order of an axis's pieces, wherever they go. Declines if nothing."""
    if (refinement := refine(shape, m.atoms)) is None:
        return None
    own = refinement.first[axis]
    order = [own.index(p) for atom in m.order for p in refinement.second[atom] if p in own]
    shuffle = index_map(permuted(refinement.pieces, tuple(own)), tuple(order))
    return shuffle if shuffle.atoms and not is_symbolic(shuffle.atoms) else None


@register
def shuffled(x: Any, axis: int, shuffle: IndexMap) -> Any:
    """A tensor or a list, reordered along the axis. One position for all stays as it is."""
    if not isinstance(x, Value):
        sizes: Any = shuffle.atoms
        places = np.arange(math.prod(sizes)).reshape(sizes).transpose(shuffle.order)
        return x if len(x) == 1 else permuted(x, tuple(places.flatten().tolist()))
    if x.shape[axis] == 1:
        return x
    atoms = product(x.shape[:axis]), *shuffle.atoms, product(x.shape[axis + 1 :])
    order = 0, *[atom + 1 for atom in shuffle.order], len(atoms) - 1
    return rearrange(x, index_map(atoms, order), x.shape)

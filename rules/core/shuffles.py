"""Reordering the positions along one axis, as a weight does that absorbs a channel shuffle."""

import math
from typing import Any

import numpy as np

from rewrite_engine.ir.sizes import Shape, product
from rewrite_engine.ir.terms import Term, Value, is_symbolic
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import register
from rewrite_engine.layouts.index_maps import IndexMap, index_map, inverted, refine
from rewrite_engine.layouts.permutations import permuted
from rewrite_engine.layouts.spelling import rearrange

from .frames import INDICES, Frame, Member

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
    return rearrange(x, along_axis(x.shape, axis, shuffle), x.shape)


def along_axis(shape: Shape, axis: int, shuffle: IndexMap) -> IndexMap:
    """The map of a whole tensor."""
    atoms = product(shape[:axis]), *shuffle.atoms, product(shape[axis + 1 :])
    return index_map(atoms, (0, *[atom + 1 for atom in shuffle.order], len(atoms) - 1))


def feature_shuffle(frame: Frame, member: Member, m: IndexMap) -> IndexMap | None:
    if not member.axes or frame.feature not in member.axes:
        return None
    shuffle: IndexMap | None = shuffle_of(member.shape, member.axes.index(frame.feature), m)
    return shuffle


def may_rewrite_weights(f: Term, frame: Frame, context: Context) -> bool:
    """Indices are small. Any other weight must be stored anew, and mean no more than it says."""
    pairs = zip(f.operands, frame.operands, strict=True)
    weights = [x for x, m in pairs if m.axes is None and m.role not in INDICES]
    is_stored = all(w.constant and not w.type.sealed for w in weights)
    is_noted = any(isinstance(note, tuple) for note in f.op.notes)
    return is_stored and not is_noted and (context.dialect.stores_weights or not weights)


def absorbing(f: Term, frame: Frame, shuffle: IndexMap, is_result: bool) -> Term | None:
    """The op with its result's features, or else its operand's, in another order."""
    operands, is_taken = [], is_result
    for x, member in zip(f.operands, frame.operands, strict=True):
        if member.axes is None:
            axis = member.features[is_result]
            is_taken |= axis is not None
        else:
            follows = not frame.mixes or member.broadcasts == is_result
            has_it = follows and frame.feature in member.axes
            axis = member.axes.index(frame.feature) if has_it else None
        if axis is not None and x.rank and x.shape[axis] not in (1, product(shuffle.atoms)):
            return None
        operands.append(x if axis is None or not x.rank else shuffled(x, axis, shuffle))
    return Term(f.op, tuple(operands), f.type) if is_taken else None

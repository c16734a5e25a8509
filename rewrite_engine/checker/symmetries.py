"""Elements of a result that are sure to be equal get one place, so no layout tells them apart."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rewrite_engine.checker.forms import LOST, Form, Labels
from rewrite_engine.checker.guesses import joint_digits
from rewrite_engine.checker.pieces import same
from rewrite_engine.checker.tensors import (
    Source,
    Tensor,
    axes_of,
    joint_of,
    permuted,
    reshaped,
    strided,
    whole,
)

_MOST_MIRRORED = 1 << 16


def spread(y: Any, labels: Labels | None, form: Form, operands: Sequence[Tensor]) -> Any:
    """A result repeats itself where all the operands do."""
    if labels is None or labels is LOST or y.source.joint or 0 in y.shape:
        return y
    described = [(x, own) for x, own in zip(operands, form.operands, strict=True) if own]
    digits, step = [], 1
    for label, size in zip(labels[::-1], y.shape[::-1], strict=True):
        axes = [axes_of(x)[1][own.index(label)] for x, own in described if label in own]
        found = None if label in form.ordered else joint_digits(axes)
        if not found or math.prod([extent for extent, _ in found]) != size:
            found = [(size, [1])]
        for extent, strides in found[::-1]:
            digits.append((extent, step * any(strides)))
            step *= extent
    return strided(y, 0, digits[::-1], y.shape)


def mirrored(y: Any, labels: Labels | None, form: Form, operands: Sequence[Tensor]) -> Any:
    """Axes may change places if they may in all the operands, as when one pixel is padded."""
    if labels is None or labels is LOST or 0 in y.shape:
        return y
    groups: list[list[int]] = []
    for axis, size in enumerate(y.shape):
        if 1 < size <= _MOST_MIRRORED:
            alike = (g for g in groups if _may_swap(labels[g[0]], labels[axis], form, operands))
            if group := next((g for g in alike if y.shape[g[0]] == size), None):
                group.append(axis)
            else:
                groups.append([axis])
    for axes in groups:
        sizes = [y.shape[axis] for axis in axes]
        if len(axes) > 1 and math.prod(sizes) <= _MOST_MIRRORED:
            order = [axis for axis in range(len(labels)) if axis not in axes] + axes
            x = permuted(y, order)
            picks = np.ravel_multi_index(tuple(np.sort(np.indices(sizes), 0)), sizes).ravel()
            joint = joint_of([reshaped(x, (-1, len(picks)))], 1, picks)
            x = whole(Source(y.source.name, y.source.kind, joint), x.shape)
            y = permuted(x, [*map(order.index, range(len(order)))])
    return y


def _may_swap(a: Hashable, b: Hashable, form: Form, operands: Sequence[Tensor]) -> bool:
    """Whether the call is the same with the two labels in each other's places."""
    if form.ordered.get(a) != form.ordered.get(b) or (a in form.mixed) != (b in form.mixed):
        return False
    for x, own in zip(operands, form.operands, strict=True):
        axes = [axis for axis, label in enumerate(own or ()) if label in (a, b)]
        if any(x.shape[axis] != 1 for axis in axes):
            order = [sum(axes) - axis if axis in axes else axis for axis in range(len(x.shape))]
            if len(axes) != 2 or not same(x, permuted(x, order)):
                return False
    return True

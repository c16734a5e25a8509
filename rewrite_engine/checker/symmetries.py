"""Elements of a result that are sure to be equal get one place, so no layout tells them apart."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rewrite_engine.checker.forms import LOST, Form, Labels
from rewrite_engine.checker.guesses import joint_digits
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
    """Axes that one tag makes of size 1, as when a pixel is padded, may change places."""
    if labels is None or labels is LOST or 0 in y.shape:
        return y
    pairs = zip(operands, form.operands, strict=True)
    wide = {n for x, own in pairs for n, size in zip(own or (), x.shape, strict=False) if size != 1}
    grown = [n for n in form.ordered if n not in wide and n in labels]
    for _, alike in itertools.groupby(grown, form.ordered.get):
        axes = [*map(labels.index, alike)]
        sizes = [y.shape[axis] for axis in axes]
        if len(axes) > 1 and len({*sizes}) == 1 and 1 < math.prod(sizes) <= _MOST_MIRRORED:
            order = [axis for axis in range(len(labels)) if axis not in axes] + axes
            x = permuted(y, order)
            picks = np.ravel_multi_index(tuple(np.sort(np.indices(sizes), 0)), sizes).ravel()
            joint = joint_of([reshaped(x, (-1, len(picks)))], 1, picks)
            x = whole(Source(y.source.name, y.source.kind, joint), x.shape)
            y = permuted(x, [*map(order.index, range(len(order)))])
    return y

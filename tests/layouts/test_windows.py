"""Windows, against numpy's own slices and transposes of a tensor of distinct elements."""

import itertools
import math
import random

import numpy as np
import pytest

from rewrite_engine.ir.sizes import Size, Symbol
from rewrite_engine.layouts import windows
from rewrite_engine.layouts.index_maps import index_map

SHAPES = [(4, 6, 2), (12, 3), (2, 2, 2, 6), (7, 5), (8, 9), (24,)]


def taken(w, count):
    placed = windows.in_place(w)
    x = np.arange(count).reshape([span.size for span in placed])
    x = x[tuple(slice(s.start, s.start + s.count * s.step, s.step) for s in placed)]
    assert x.shape == tuple(span.count for span in placed)
    return x.transpose([placed.index(span) for span in w]).flatten().tolist()


def step(x, draw):
    """Another array, and the window of `x` that it is."""
    axis = draw.randrange(x.ndim)
    if (kind := draw.choice(["slice", "slice", "permute", "view"])) == "permute":
        p = tuple(draw.sample(range(x.ndim), x.ndim))
        return x.transpose(p), windows.of_map(index_map(x.shape, p), x.size)
    size = x.shape[axis]
    if kind == "view":
        factor = draw.choice([n for n in range(1, size + 1) if size % n == 0])
        shape = (*x.shape[:axis], factor, -1, *x.shape[axis + 2 :])
        return x.reshape(shape), windows.whole(x.size)
    start, stride = draw.randrange(size), draw.choice([1, 1, 2, 3])
    kept = range(start, draw.choice([size, draw.randint(start + 1, size)]), stride)
    return x.take(kept, axis), windows.of_slice(x.shape, axis, start, stride, len(kept))


def chain(x, draw, steps):
    w = windows.whole(x.size)
    for _ in range(steps):
        x, own = step(x, draw)
        w = w if w is None else windows.within(w, own)
    return x, w


def test_a_chain_takes_what_its_steps_do():
    draw, composed = random.Random(0), 0
    for _ in range(2000):
        x = np.arange(math.prod(shape := draw.choice(SHAPES))).reshape(shape)
        y, w = chain(x, draw, draw.randint(1, 5))
        if w is not None:
            composed += 1
            assert taken(w, x.size) == y.flatten().tolist()
    assert composed > 1700


def test_two_windows_join_to_what_their_concatenation_is():
    draw, found = random.Random(1), 0
    for _ in range(400):
        x = np.arange(math.prod(shape := draw.choice(SHAPES))).reshape(shape)
        y, w = chain(x, draw, draw.randint(0, 2))
        parts = [step(y, draw) for _ in range(8)] if w else []
        parts = [(part, v) for part, own in parts if (v := windows.within(w, own))]
        for (a, u), (b, v) in itertools.permutations(parts, 2):
            for axis in range(min(a.ndim, b.ndim)):
                outer = math.prod(a.shape[:axis])
                if b.size % outer == 0 and (both := windows.joined(u, v, outer)):
                    found += 1
                    expected = np.hstack([a.reshape(outer, -1), b.reshape(outer, -1)])
                    assert taken(both, x.size) == expected.flatten().tolist()
    assert found > 100


@pytest.mark.parametrize("batch", [1, 3, Size(1, (Symbol("n", 4),))])
@pytest.mark.parametrize("stride", [2, 3])
def test_the_corners_of_patches_join_to_a_rearrangement(batch, stride):
    shape, rows = (batch, 5, 4 * stride, 2 * stride), []
    for j in range(stride):
        corners = [
            windows.within(
                windows.of_slice(shape, 2, i, stride, 4),
                windows.of_slice((batch, 5, 4, 2 * stride), 3, j, stride, 2),
            )
            for i in range(stride)
        ]
        rows.append(list(itertools.accumulate(corners, lambda a, b: windows.joined(a, b, batch))))
    *_, w = itertools.accumulate([r[-1] for r in rows], lambda a, b: windows.joined(a, b, batch))
    assert all(span.is_whole for span in w)
    assert windows.order_of(w) == index_map((batch, 5, 4, stride, 2, stride), (0, 5, 3, 1, 2, 4))

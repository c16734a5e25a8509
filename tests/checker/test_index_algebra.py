"""The checker finds two chains of moves the same exactly where numpy does."""

import os
from random import Random

import numpy as np
import pytest

from rewrite_engine.checker import tensors
from rewrite_engine.checker.ledger import Ledger
from rewrite_engine.checker.meanings import joined
from rewrite_engine.checker.pieces import element, same

SHAPES = [(12,), (2, 6), (6, 2), (3, 4), (4, 3), (2, 2, 3), (2, 3, 2), (3, 2, 2)]


def moved(chance, ledger, x, array):
    shape = chance.choice(SHAPES)
    x, array = tensors.reshaped(x, shape), array.reshape(shape)
    if chance.randrange(2):
        order = chance.sample(range(len(shape)), len(shape))
        return tensors.permuted(x, order), array.transpose(order)
    size = shape[axis := chance.randrange(len(shape))]
    cut = chance.randrange(size)
    parts = chance.choice([[range(cut, size), range(cut)], [range(0, size, 2), range(1, size, 2)]])
    parts = parts[:: chance.choice([1, -1])]
    x = joined(ledger, [tensors.sliced(x, axis, part) for part in parts], axis, "joined")
    return x, array.take([*parts[0], *parts[1]], axis)


@pytest.mark.fuzz
def test_chains_of_moves():
    verdicts = set()
    for seed in range(int(os.environ.get("FUZZ_EXAMPLES", "100"))):
        chance, ledger = Random(seed), Ledger()
        found = [(tensors.whole(tensors.Source("x", None), (12,)), np.arange(12))]
        for _ in range(8):
            x, array = moved(chance, ledger, *chance.choice(found))
            x, array = tensors.reshaped(x, (12,)), array.ravel()
            assert [element(x, i)[1] for i in range(12)] == array.tolist()
            for y, other in found:
                assert same(x, y) == np.array_equal(array, other)
                verdicts.add((same(x, y), x == y))
            found.append((x, array))
    assert verdicts == {(True, True), (True, False), (False, False)}

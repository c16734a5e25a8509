"""A proof trusts each op's index map, so here each is held to torch."""

import itertools
from random import Random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.terms import DType, Term, Type, Value
from rewrite_engine.proofs.meanings import MOVERS, ListTooLong, Number, Reshape
from rewrite_engine.rules.aten import movers, shapes  # noqa: F401


class Draw(Random):
    def tensor(self, shape=None):
        shape = shape or [self.choice([0, 1, 2, 2, 3, 4, 4]) for _ in range(self.randint(0, 3))]
        return (torch.randperm(torch.Size(shape).numel()) + self.randrange(999)).view(shape)

    def axis(self):
        return self.randint(-3, 2)

    def small(self):
        return self.randint(-1, 4)

    def bound(self):
        return self.choice([None, *range(-5, 6)])

    def some(self, item, count=None):
        return tuple([item() for _ in range(self.randint(0, 3) if count is None else count)])

    def indices(self, rank=1):
        return self.tensor([self.randint(1, 2)] * rank) % 2

    def parts(self):
        x = self.tensor()
        return x, x + 1000


CALLS = {
    "view": lambda d: {"size": d.some(d.small)},
    "permute": lambda d: {"dims": d.some(d.axis)},
    "flip": lambda d: {"dims": d.some(d.axis)},
    "roll": lambda d: {"shifts": d.some(d.small, d.randint(1, 2)), "dims": d.some(d.axis)},
    "slice": lambda d: {"dim": d.axis(), "start": d.bound(), "end": d.bound(), "step": d.small()},
    "narrow": lambda d: {
        "dim": d.axis(),
        "start": d.choice([int, torch.tensor])(d.axis()),
        "length": d.small(),
    },
    "select": lambda d: {"dim": d.axis(), "index": d.axis()},
    "split_with_sizes": lambda d: {"split_sizes": d.some(d.small, 2), "dim": d.axis()},
    "split": lambda d: {"split_size": d.small(), "dim": d.axis()},
    "chunk": lambda d: {"chunks": d.small(), "dim": d.axis()},
    "unbind": lambda d: {"dim": d.axis()},
    "cat": lambda d: {"tensors": d.parts(), "dim": d.axis()},
    "stack": lambda d: {"tensors": d.parts(), "dim": d.axis()},
    "constant_pad_nd": lambda d: {"pad": d.some(d.axis, d.choice([2, 4])), "value": -7},
    "expand": lambda d: {"size": d.some(d.small)},
    "repeat": lambda d: {"repeats": d.some(d.small)},
    "pixel_shuffle": lambda d: {"upscale_factor": d.randint(1, 2)},
    "pixel_unshuffle": lambda d: {"downscale_factor": d.randint(1, 2)},
    "channel_shuffle": lambda d: {"groups": d.randint(1, 2)},
    "index_select": lambda d: {"dim": d.axis(), "index": d.indices(d.randrange(2))},
    "embedding": lambda d: {"weight": d.tensor(), "indices": d.indices(2)},
    "index": lambda d: {
        "indices": (*d.some(lambda: d.choice([None, d.indices() - 1])), d.indices(2))
    },
}


class Evaluation:
    def __init__(self):
        self.data = {}

    def value(self, given):
        if isinstance(given, tuple):
            return tuple(map(self.value, given))
        if not torch.is_tensor(given):
            return given
        self.data[value := Value(Type(tuple(given.shape), DType("int64", 8), "cpu"))] = given
        return value

    def tensor(self, value):
        if not isinstance(value, Term):
            return self.data[value]
        return self.result(MOVERS[value.name].meaning(**value.arguments))

    def result(self, movement):
        if isinstance(movement, Reshape):
            return self.tensor(movement.operand).reshape(movement.shape)
        places = itertools.product(*map(range, movement.shape))
        items = [self.element(movement.source(at, self.lookup)) for at in places]
        return torch.tensor(items, dtype=torch.int64).reshape(movement.shape)

    def lookup(self, source, low, end):
        number = self.element(source)
        assert low <= number < end
        return number

    def element(self, source):
        if isinstance(source, Number):
            return source.value
        assert all(place >= 0 for place in source.at)
        return int(self.tensor(source.value)[tuple(source.at)])


@pytest.mark.parametrize("name", CALLS)
def test_an_index_map_is_what_torch_does(name):
    compared = 0
    for draw in map(Draw, range(400)):
        arguments, evaluation = CALLS[name](draw), Evaluation()
        if not {"tensors", "weight"} & arguments.keys():
            arguments = {"self": draw.tensor()} | arguments
        try:
            expected = getattr(torch.ops.aten, name)(*arguments.values())
        except (RuntimeError, IndexError):
            continue
        try:
            found = MOVERS[name].meaning(**{k: evaluation.value(v) for k, v in arguments.items()})
        except ListTooLong:
            continue
        except IllTyped:
            # Some kernels skip their checks for an empty tensor. Proofs leave such calls out.
            tensors = [*evaluation.data.values(), *tree_leaves(expected)]
            assert any(0 in x.shape for x in tensors), arguments
            continue
        pairs = zip(found, expected, strict=True) if type(found) is list else [(found, expected)]
        assert all(torch.equal(evaluation.result(own), y) for own, y in pairs), arguments
        compared += 1
    assert compared >= 5

"""A broadcast constant under a permute: widened to the region's rank, then permuted."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from rewrite_engine import Term, Value, optimize
from rewrite_engine.ir.terms import DType, Type
from rewrite_engine.layouts.permutations import inverse
from rewrite_engine.rules.core.rearrangements import arranged

CONFIGURATIONS = [
    (order, shape)
    for rank in range(2, 6)
    for order in itertools.permutations(range(rank))
    for constant_rank in range(1, rank)
    for shape in itertools.product((1, 2, 3), repeat=constant_rank)
]


def evaluate(value, array):
    """The array that a term of views and permutes makes, and the names of its ops."""
    if not isinstance(value, Term):
        return array, []
    inner, names = evaluate(value.operands[0], array)
    result = (
        inner.reshape(value["size"]) if value.name == "view" else inner.transpose(value["dims"])
    )
    assert result.shape == value.shape
    return result, [*names, value.name]


def test_every_configuration_equals_widening_then_permuting():
    single_views = 0
    for order, shape in CONFIGURATIONS:
        array = np.arange(np.prod(shape)).reshape(shape)
        expected = array.reshape((1,) * (len(order) - len(shape)) + shape).transpose(order)

        found, names = evaluate(arranged(Value(Type(shape, DType("int64", 8))), order), array)

        assert np.array_equal(found[(None,) * (len(order) - found.ndim)], expected)
        needs_permute = not np.array_equal(expected.ravel(), array.ravel())
        assert names == ["view", "permute"] if needs_permute else names in ([], ["view"])
        single_views += not needs_permute
    assert (len(CONFIGURATIONS), single_views) == (15_414, 6_810)


class Biased(nn.Module):
    def __init__(self, order, shape, constant_first=False):
        super().__init__()
        self.order, self.constant_first = order, constant_first
        self.bias = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        x = x.permute(inverse(self.order))
        return (self.bias - x if self.constant_first else x - self.bias).permute(self.order)


def op_names(module):
    return [n.target.__name__.split(".")[0] for n in module.graph.nodes if n.op == "call_function"]


@pytest.mark.parametrize("seed", range(4))
def test_a_sample_goes_through_optimize_with_no_permute_left(seed):
    rng = random.Random(seed)
    for order, shape in rng.sample(CONFIGURATIONS, 25):
        wide = (1,) * (len(order) - len(shape)) + shape
        region = [size if size > 1 else rng.choice((1, 2, 3)) for size in wide]
        x = torch.randn([region[axis] for axis in order])
        model = Biased(order, shape, constant_first=rng.random() < 0.5)

        result = optimize(torch.export.export(model, (x,)))

        assert "permute" not in op_names(result.model), (order, shape)
        assert torch.equal(result.model.module()(x), model(x)), (order, shape)


@pytest.mark.parametrize(
    ("shape", "conversions", "stored"),
    [((4, 8, 8), ["view", "permute"], (1, 8, 8, 4)), ((4, 1, 1), ["view"], (1, 1, 1, 4))],
)
def test_a_bias_is_folded_or_stays_trainable(shape, conversions, stored):
    model, x = Biased((0, 2, 3, 1), shape), torch.randn(2, 8, 8, 4)
    program = torch.export.export(model, (x,))

    folded = optimize(program).model
    (weight,) = folded.state_dict.values()
    assert op_names(folded) == ["sub"]
    assert weight.shape == stored
    assert weight.is_contiguous()

    unfolded = optimize(program, fold_constants=False).model
    assert op_names(unfolded) == [*conversions, "sub"]
    assert unfolded.state_dict["bias"] is model.bias
    unfolded.module()(x).sum().backward()
    assert torch.equal(model.bias.grad, torch.full(shape, -x.numel() / model.bias.numel()))

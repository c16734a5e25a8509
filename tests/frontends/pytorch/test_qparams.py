"""Quantisation parameters that a back end has folded into the metadata of an edge graph."""

import pytest
import torch
from executorch.backends.arm._passes.quant_args import QuantArgs
from executorch.exir import to_edge

from rewrite_engine import optimize

X = torch.randint(-100, 100, (2, 3, 4, 5), dtype=torch.int8)


def scale(value):
    return QuantArgs(value, 0, -128, 127, torch.int8)


def along(axis):
    return QuantArgs([0.1, 0.2, 0.3], [0, 0, 0], -128, 127, torch.int8, axis, per_channel=True)


def rewritten(function, *marks):
    """The calls of the result. `marks` has the parameters of each call's input and output."""

    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    program = to_edge(torch.export.export(Model(), (X,))).exported_program()
    for node, (before, after) in zip(calls(program), marks, strict=True):
        node.meta.update(input_qparams={0: before}, output_qparams={0: after})
    return calls(optimize(program, verify=True).model)


def calls(program):
    return [node for node in program.graph.nodes if node.op == "call_function"]


def there_and_back(op):
    return lambda x: op(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def test_permutes_with_parameters_cancel_and_the_op_keeps_its_own():
    a, b = scale(0.5), scale(0.25)
    (node,) = rewritten(there_and_back(torch.neg), (a, a), (a, b), (b, b))
    assert (node.meta["input_qparams"], node.meta["output_qparams"]) == ({0: a}, {0: b})


def test_a_permute_that_changes_the_scale_stays():
    a, b = scale(0.5), scale(0.25)
    nodes = rewritten(there_and_back(torch.neg), (a, b), (b, b), (b, b))
    assert [node.meta["input_qparams"][0] for node in nodes].count(a) == 1 and len(nodes) == 3


@pytest.mark.parametrize("op", [torch.neg, lambda x: x.flip(1)])
def test_parameters_per_channel_move_with_their_axis(op):
    first, last = along(1), along(3)
    (node,) = rewritten(there_and_back(op), (first, last), (last, last), (last, first))
    assert (node.meta["input_qparams"], node.meta["output_qparams"]) == ({0: first}, {0: first})


def test_an_axis_that_a_reduction_renumbers_is_followed():
    def reduced(x):
        return x.permute(0, 2, 3, 1).amax(1).permute(0, 2, 1)

    marks = (along(1), along(3)), (along(3), along(2)), (along(2), along(1))
    (node,) = rewritten(reduced, *marks)
    assert (node.meta["input_qparams"][0], node.meta["output_qparams"][0]) == (along(1), along(1))


def test_a_new_permute_gets_the_parameters_of_the_value_that_it_moves():
    def cropped(x):
        return x.permute(0, 2, 3, 1)[:, :1]

    crop, permute = rewritten(cropped, (along(1), along(3)), (along(3), along(3)))
    assert crop.meta["output_qparams"] == permute.meta["input_qparams"] == {0: along(1)}
    assert permute.meta["output_qparams"] == {0: along(3)}

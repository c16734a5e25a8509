"""Work that is done once for calls that are alike must not join calls that differ."""

import pytest
import torch
from optimizing import Function, export
from torch._export.verifier import SpecViolationError, TrainingIRVerifier
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from rewrite_engine import ModelError, optimize
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.pytorch.lower.boundary import Boundary
from rewrite_engine.frontends.pytorch.lower.lowering import lower
from rewrite_engine.frontends.pytorch.models.program import annotate_program
from rewrite_engine.frontends.pytorch.ops import fakes

A, B, CUBE = torch.randn(2, 3), torch.randn(2, 3), torch.randn(2, 3, 4)


def returned(function, *inputs):
    """The lowered nodes of the outputs."""
    annotated, _ = annotate_program(export(Function(lambda _, *xs: function(*xs)), *inputs))
    graph = lower(annotated, Boundary(), rule_set(None), {}).graph
    return [graph.nodes[index] for index in graph.outputs]


def test_equal_numbers_of_other_kinds_make_other_ops():
    nodes = returned(lambda x: [x * n for n in (1, 1.0, True, 0.0, -0.0)], A)
    assert len({node.op for node in nodes}) == 5


def test_an_axis_from_the_end_is_counted_in_each_call():
    nodes = returned(lambda x, y: (x.softmax(-1), y.softmax(-1)), A, CUBE)
    assert [node.op.params["dim"] for node in nodes] == [1, 2]


def test_each_call_keeps_its_operands_in_their_places():
    def function(x, y):
        return x - x, x - y, y - x, y - y, x.clamp(y, None), x.clamp(None, y)

    *differences, low, high = returned(function, A, B)
    assert [node.inputs for node in differences] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert low.op != high.op


def test_only_a_call_of_constants_is_constant():
    nodes = returned(lambda x: (x.sin(), torch.ones(2, 3).sin(), x.cos().sin()), A)
    assert [node.type.constant for node in nodes] == [False, True, False]


@pytest.mark.parametrize("convert", [lambda x: x.permute(1, 0), lambda x: x.view(6)])
def test_stale_metadata_is_found_in_a_second_call_too(convert):
    program = export(Function(lambda _, x, y: (convert(x), convert(y))), A, B)
    second = program.graph.output_node().args[0][1]
    second.meta["val"] = second.meta["val"][1:]
    with pytest.raises(ModelError, match=f"`{second.name}` is out of date"):
        optimize(program)


def test_the_programs_verifier_sees_a_new_op_and_the_whole_graph():
    seen = []

    class Strict(TrainingIRVerifier):
        dialect = "TEST_ALIKE_CALLS"
        refused = None

        def check_valid_op(self, op):
            if op is self.refused:
                raise SpecViolationError(f"{op} is refused")

        def check_additional(self, module):
            seen.append(len(module.graph.nodes))

    program = export(Function(lambda _, x: x.transpose(0, 1).sin().sin().transpose(1, 2)), CUBE)
    program._verifiers = [Strict]
    result = optimize(program).model
    assert seen == [len(result.graph.nodes)]
    Strict.refused = torch.ops.aten.permute.default
    with pytest.raises(SpecViolationError, match=r"permute\.default is refused"):
        optimize(program)


def test_a_blank_is_the_fake_that_torch_makes():
    mode = FakeTensorMode()
    blanks = fakes.Blanks(mode)
    first, second = (blanks.contiguous((2, 3), torch.int8, "cpu") for _ in range(2))
    own = FakeTensor(mode, torch.empty(2, 3, dtype=torch.int8, device="meta"), torch.device("cpu"))
    assert vars(second) == vars(own)
    assert torch._C._dispatch_keys(second) == torch._C._dispatch_keys(own)
    assert vars(first) is not vars(second)
    assert fakes.storage_of(first) != fakes.storage_of(second)
    assert (first + second).shape == (2, 3)

"""State, several methods and dim orders, in programs that ExecuTorch's runtime then runs."""

import pytest
import torch
import torch.nn.functional as F
from edge_cases import ops
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from optimizing import NHWC, Function, export
from torch.export import Dim
from torch.testing import assert_close

from rewrite_engine import optimize
from rewrite_engine.frontends.executorch import RewritePass

PLACES = {
    "edge": lambda program: to_edge(program).transform([RewritePass()]),
    "exported": lambda program: to_edge(optimize(program).model),
    "core": lambda program: to_edge(optimize(program.run_decompositions()).model),
}


def outputs(edge, *calls):
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])])
    program = Runtime.get().load_program(edge.to_executorch(config).buffer)
    method = program.load_method("forward")
    return [method.execute(inputs)[0].clone() for inputs in calls]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "shifted", [lambda t: t.permute(2, 1, 0), lambda t: t.clone().view(3, 1, 1)], ids=["t", "copy"]
)
def test_a_delay_line_holds_its_values_for_a_call(shifted, place):
    def step(m, x):
        oldest = m.second * 1
        m.second.copy_(shifted(m.first))
        m.first.copy_(x + 1)
        return oldest

    def model():
        return Function(step, first=torch.zeros(1, 1, 3), second=torch.zeros(3, 1, 1))

    calls = [(torch.randn(1, 1, 3),) for _ in range(4)]
    found, reference = outputs(PLACES[place](export(model(), *calls[0])), *calls), model()
    assert_close(found, [reference(*inputs) for inputs in calls])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("size", [1, 2])
def test_a_tensor_leaves_channels_last_where_it_did(place, size):
    def function(_, x, w, z):
        y = F.conv2d(x.to(memory_format=torch.channels_last), w)
        return y.clone(memory_format=torch.contiguous_format) + z

    inputs = torch.randn(2, 3, 2 + size, 2 + size), torch.randn(4, 3, 3, 3)
    inputs += (torch.randn(2, 4, size, size),)
    (found,) = outputs(PLACES[place](export(Function(function), *inputs)), inputs)
    assert_close(found, function(None, *inputs), rtol=1e-4, atol=1e-4)


def methods():
    state, x = torch.zeros(3, 2), torch.ones(2, 3)
    read = Function(lambda m, x: (x.t() * m.state).t(), state=state)
    write = Function(lambda m, x: m.state.add_(x.t().t().t()).sum(), state=state)
    return {"read": export(read, x), "write": export(write, x)}


def test_a_method_goes_on_reading_a_buffer_that_a_later_one_writes():
    read = to_edge(methods()).transform([RewritePass()]).exported_program("read")
    assert list(read.state_dict) == ["state"]
    read.state_dict["state"].fill_(2)
    assert_close(read.module()(torch.ones(2, 3)), torch.full((2, 3), 2.0))


def test_the_report_covers_all_the_methods_of_one_lowering():
    rewrite = RewritePass()
    for _ in range(2):
        to_edge_transform_and_lower(methods(), transform_passes=[rewrite])
        assert [report.before.permutes for report in rewrite.reports] == [2, 3]
        report = rewrite.report
        assert (report.before.permutes, report.after.permutes) == (5, 2)
        assert len(report.remaining) == 2 and report.optimal


def test_the_pass_can_be_called_on_a_bare_graph_module():
    x = torch.randn(2, 3)
    program = to_edge(export(Function(lambda _, x: x.t().sin().t()), x)).exported_program()
    result = RewritePass()(program.graph_module)
    assert result.modified and ops(result.graph_module.graph) == {"sin": 1}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.abs().permute(NHWC).tanh(),
        lambda x: x.permute(1, 0, 3, 2).abs().permute(0, 1, 3, 2).sigmoid(),
    ],
)
def test_the_pass_makes_no_view_that_xnnpack_refuses(function):
    sizes = (({2: Dim("rows", max=8), 3: Dim("columns", max=8)},),)
    program = export(
        Function(lambda _, x: function(x)), torch.randn(2, 1, 4, 5), dynamic_shapes=sizes
    )
    for passes in ([], [RewritePass()]):
        edge = to_edge_transform_and_lower(program, passes, [XnnpackPartitioner()])
        assert not ops(edge.exported_program().graph)


def test_the_fusion_rules_still_fold_a_batch_norm():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3)).eval()
    edge = to_edge(export(model, torch.randn(1, 2, 3, 3))).transform([RewritePass(rules="fusion")])
    assert ops(edge.exported_program().graph) == {"convolution": 1}


def test_a_quantised_weight_in_a_buffer_keeps_its_transpose():
    def linear(m, x):
        grid = 0.1, 0, -128, 127, torch.int8
        x = quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *grid), *grid)
        return F.linear(x, quantized.dequantize_per_tensor(m.w, *grid))

    quantized = torch.ops.quantized_decomposed
    model = Function(linear, w=torch.ones(4, 3, dtype=torch.int8))
    assert not RewritePass()(to_edge(export(model, torch.randn(2, 3))).exported_program()).modified


@pytest.mark.parametrize("partitioners", [[], [XnnpackPartitioner()]], ids=["portable", "xnnpack"])
@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: (x.t().t(),),
        lambda _, x: (x.relu(), x.t().relu().t()),
        lambda m, x: (x.relu(), m.last + 1, m.last.copy_(x.relu()))[:2],
    ],
    ids=["an input", "another output", "an update"],
)
def test_an_output_that_equals_another_value_gets_a_copy_that_lowers(function, partitioners):
    x, model = torch.randn(2, 3), Function(function, last=torch.zeros(2, 3))
    edge = to_edge_transform_and_lower(export(model, x), [RewritePass()], partitioners)
    assert_close(outputs(edge, (x,), (x,)), [model(x)[0]] * 2)

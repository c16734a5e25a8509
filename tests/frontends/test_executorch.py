"""RewritePass in ExecuTorch's pass managers, and its results in ExecuTorch's runtime."""

import copy

import pytest
import torch
from edge_cases import (
    Model,
    exported,
    in_one_call,
    nchw,
    nhwc,
    ops,
    portable,
    run,
    step_by_step,
)
from executorch.backends.xnnpack._passes import XNNPACKPassManager
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from executorch.exir.pass_manager import ExportedProgramPassManager, PassManager
from torch._export.verifier import SpecViolationError
from torch.testing import assert_close

from benchmarks.models.edge import edge_program
from rewrite_engine import Limits, ModelError, OptionError
from rewrite_engine.extract.ilp import Program
from rewrite_engine.frontends.executorch import RewritePass


def edge(name, precision="float"):
    program, x = exported(name, precision)
    return to_edge(program).exported_program(), x


def calls(program):
    return [node for node in program.graph.nodes if node.op == "call_function"]


def assert_agrees(found, expected, precision="float"):
    # Integer kernels may round to the neighbouring step, of 255.
    tolerance = 2e-2 if precision == "int8" else 1e-5
    assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize(
    ("name", "precision", "route", "permutes"),
    [
        ("square", "float", step_by_step, 0),
        ("rank3", "float", step_by_step, 0),
        ("rows", "float", in_one_call, 0),
        ("shuffle", "float", step_by_step, 0),
        ("convnext", "float", in_one_call, 2),
        ("softmax", "float", step_by_step, 2),
        ("mean", "float", step_by_step, 1),
        ("normed", "float", step_by_step, 2),
        ("square", "int8", step_by_step, 0),
        ("attention", "int8", step_by_step, 4),
        ("cancelling", "int8", in_one_call, 0),
        ("staying", "int8", in_one_call, 1),
        ("forked", "int8", step_by_step, 1),
    ],
)
def test_xnnpack_takes_all_that_it_took_and_computes_the_same(name, precision, route, permutes):
    program, x = exported(name, precision)
    rewrite = RewritePass()
    lowered = route(program, [rewrite])
    assert rewrite.report.after.permutes <= permutes
    if left := ops(lowered.exported_program().graph):
        assert left <= ops(route(program, []).exported_program().graph)
    assert_agrees(run(lowered, x), program.module()(x), precision)


@pytest.mark.parametrize(
    ("name", "skip_dim_order"),
    [("square", False), ("biased", False), ("shuffle", True)],
)
def test_portable_kernels_compute_the_same_with_no_permute(name, skip_dim_order):
    program, x = exported(name)
    manager = portable(program, [RewritePass()], EdgeCompileConfig(_skip_dim_order=skip_dim_order))
    assert "permute_copy" not in ops(manager.exported_program().graph)
    assert_agrees(run(manager, x), program.module()(x))


@pytest.mark.parametrize("skip_dim_order", [False, True])
def test_a_cast_that_moves_and_a_new_copy_are_spelled_as_the_verifier_wants(skip_dim_order):
    model = Model(lambda _, x: (nhwc(nchw(x).int() * 2).float(), nhwc(nchw(x))))
    x = torch.randn(1, 2, 3, 4) * 9
    config = EdgeCompileConfig(_skip_dim_order=skip_dim_order)
    manager = portable(torch.export.export(model, (x,)), [RewritePass()], config)
    assert "permute_copy" not in ops(manager.exported_program().graph)
    assert_close(run(manager, x), model(x)[0])


@pytest.mark.parametrize("route", [portable, in_one_call])
def test_a_channels_last_input(route):
    convolution = torch.nn.Conv2d(3, 4, 1)
    model = Model(lambda m, x: nchw(nhwc(m.a(x).contiguous()).relu()).contiguous(), a=convolution)
    x = torch.randn(1, 3, 5, 6).contiguous(memory_format=torch.channels_last)
    rewrite = RewritePass()
    manager = route(torch.export.export(model, (x,)), [rewrite])
    assert rewrite.report.after.permutes == 0
    assert_agrees(run(manager, x), model(x))


def test_a_dynamic_batch_stays_dynamic_and_delegated():
    model = Model(lambda _, x: nchw(nhwc(x).relu()).mean((2, 3), keepdim=True).permute(0, 2, 3, 1))
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    program = torch.export.export(model, (torch.randn(2, 3, 4, 5),), dynamic_shapes=shapes)
    rewrite = RewritePass()
    manager = step_by_step(program, [rewrite])
    assert rewrite.report.after.permutes <= 1
    assert not ops(manager.exported_program().graph)
    x = torch.randn(5, 3, 4, 5)
    assert_agrees(run(manager, x), model(x))


def test_modified_is_true_once_and_the_given_program_is_untouched():
    program, x = edge("biased")
    text, weights = str(program), copy.deepcopy(program.state_dict)
    rewrite = RewritePass(verify=True)
    assert rewrite.report is None
    first = rewrite(program)
    assert first.modified
    assert (rewrite.report.before.permutes, rewrite.report.after.permutes) == (2, 0)
    assert str(program) == text
    assert_close(program.state_dict, weights)
    second = rewrite(first.exported_program)
    assert not second.modified
    assert second.exported_program is first.exported_program
    assert rewrite.report.before.permutes == 0
    assert_close(second.exported_program.module()(x), program.module()(x))


def test_folding_alone_is_a_modification():
    program, _ = edge("square")
    assert RewritePass()(program).modified
    assert not RewritePass(fold_constants=False)(program).modified


def test_a_quantised_permute_that_stays_is_left_as_it_is():
    program = exported("staying", "int8")[0]
    config = EdgeCompileConfig(preserve_ops=[torch.ops.aten.linear.default])
    assert not RewritePass()(to_edge(program, compile_config=config).exported_program()).modified


def test_debug_handles_and_quantisation_metadata_are_kept():
    program, _ = edge("cancelling")
    (add,) = [node for node in calls(program) if "add" in node.name]
    marks = {"input_qparams": {0: (0.5, 3)}, "output_qparams": {0: (0.25, 1)}, "custom": {"a": 1}}
    add.meta.update(marks)
    handles = {n.name: n.meta["debug_handle"] for n in calls(program) if "permute" not in n.name}
    result = RewritePass()(program).exported_program
    assert {node.name: node.meta["debug_handle"] for node in calls(result)} == handles
    assert all(node.meta["from_node"] and node.meta["stack_trace"] for node in calls(result))
    (moved,) = [node for node in calls(result) if node.name == add.name]
    assert {key: moved.meta[key] for key in marks} == marks


@pytest.mark.parametrize(("name", "precision"), [("biased", "float"), ("cancelling", "int8")])
def test_a_bare_graph_module_keeps_its_placeholders(name, precision):
    program, x = edge(name, precision)
    rewrite = RewritePass()
    result = PassManager([ExportPass(), rewrite, ExportPass()])(program.graph_module).graph_module
    assert rewrite.report.after.permutes < rewrite.report.before.permutes
    stored = {**program.state_dict, **program.constants}
    inputs = [stored.get(spec.target, x) for spec in program.graph_signature.input_specs]
    assert_close(result(*inputs), program.graph_module(*inputs))


def test_a_graph_pass_manager_leaves_a_quantised_linear_delegated():
    program, x = exported("rank3", "int8")
    manager = step_by_step(program, PassManager([RewritePass()]))
    assert not ops(manager.exported_program().graph)
    assert_agrees(run(manager, x), program.module()(x), "int8")


def test_in_a_list_of_pass_classes():
    program, x = edge("biased")
    result = XNNPACKPassManager(program, [RewritePass]).transform()
    assert ops(result.graph) == {"add": 1}
    assert_close(result.module()(x), program.module()(x))


def test_in_a_channels_last_back_end_every_op_follows_the_layout():
    def excited(m, x):
        y = m.a(x)
        return m.b(y * y.mean((2, 3), keepdim=True).softmax(3)).softmax(3)

    model = Model(excited, a=torch.nn.Conv2d(3, 4, 1), b=torch.nn.Conv2d(4, 2, 1))
    x = torch.randn(1, 3, 5, 6)
    rewrite = RewritePass()
    manager = ExportedProgramPassManager([ExportPass(), rewrite, ExportPass()], steps=2)
    result = manager(edge_program(model, (x,), "nhwc")).exported_program
    assert ops(result.graph)["permute_copy"] == 2
    assert_agrees(result.module()(x), model(x))


def test_a_back_end_that_computes_on_integers_keeps_its_permutes_there():
    quantized = torch.ops.quantized_decomposed
    grid = 0.1, 0, -128, 127, torch.int8

    def integer(_, x):
        y = nhwc(quantized.quantize_per_tensor(x, *grid)).transpose(1, 2)
        return quantized.dequantize_per_tensor(y, *grid)

    program = torch.export.export(Model(integer), (torch.randn(2, 3, 4, 5),))
    result = portable(program, [RewritePass()]).exported_program()
    dtypes = [node.meta["val"].dtype for node in calls(result)]
    assert dtypes == [torch.int8, torch.int8, torch.float32]


def test_a_rule_file_can_let_an_op_move_again(tmp_path):
    path = tmp_path / "any_axis.rules"
    path.write_text("version 1\nop _softmax(self: tensor, dim: axis)")
    result = RewritePass(rules=["layout", path])(edge("softmax")[0]).exported_program
    assert ops(result.graph) == {"_softmax": 1}


def test_one_pass_serves_several_methods():
    programs = {name: exported(name)[0] for name in ("biased", "shuffle")}
    passes = [RewritePass(rules=iter(["layout"]))]
    manager = to_edge_transform_and_lower(programs, transform_passes=passes)
    for name in programs:
        assert "permute_copy" not in ops(manager.exported_program(name).graph)


def test_freed_layouts_are_told():
    program, x = exported("mean")
    rewrite = RewritePass(free_inputs=[0], free_outputs=[0])
    manager = portable(program, [rewrite])
    assert rewrite.report.after.permutes == 0
    found = run(manager, x.permute(rewrite.input_orders[0]).contiguous())
    assert_agrees(found, program.module()(x).permute(rewrite.output_orders[0]))


def test_limits_and_cost_reach_the_search():
    program, _ = edge("cancelling")
    assert not RewritePass(limits=Limits(iterations=0))(program).modified
    dear = RewritePass(cost=lambda term: 1e9 if term.name == "permute" else None)
    dear(program)
    assert dear.report.before.cost > 2e9


def test_a_fused_op_passes_the_verifier_only_where_it_is_exempted():
    def norm(m, x):
        return m.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    model, x = Model(norm, weight=torch.randn(4)), torch.randn(2, 3, 4)
    program = torch.export.export(model, (x,))
    passes = [RewritePass(rules=["layout", "fusion"])]
    with pytest.raises(Exception, match="RewritePass") as caught:
        portable(program, passes)
    assert isinstance(caught.value.__cause__, SpecViolationError)
    assert "rms_norm" in str(caught.value.__cause__)
    config = EdgeCompileConfig(preserve_ops=[torch.ops.aten.rms_norm.default])
    for manager in (
        portable(program, passes, config),
        to_edge_transform_and_lower(program, transform_passes=passes, compile_config=config),
    ):
        assert ops(manager.exported_program().graph) == {"rms_norm": 1}
        assert_close(manager.exported_program().module()(x), model(x))


def test_mistakes_are_named_at_once():
    with pytest.raises(OptionError, match="unknown rule set `layuot`"):
        RewritePass(rules=["layuot"])
    with pytest.raises(ModelError, match=r"EdgeProgramManager, use its `transform"):
        RewritePass()(to_edge(exported("softmax")[0]))


def test_the_cycles_that_quantised_groups_form_take_few_solves(monkeypatch):
    solves, solve = [], Program.solve
    monkeypatch.setattr(Program, "solve", lambda *args: solves.append(1) or solve(*args))
    rewrite = RewritePass()
    rewrite(edge("attention", "int8")[0])
    assert rewrite.report.optimal
    assert len(solves) < 10

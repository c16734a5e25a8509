"""The checker on PyTorch models: right results pass, wrong ones do not, and trust is named."""

import contextlib
import copy
import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from optimizing import NCHW, NHWC, Function, export, nodes_of, weight
from rule_helpers import write
from torch import fx

from benchmarks.models import mutations
from rewrite_engine import ModelError, OptionError, VerificationError, certify, optimize
from rewrite_engine.frontends.pytorch.emit import folding
from rewrite_engine.rules.core import moves

CUBE = (4, 4, 4, 4)


def block(m, x):
    y = (x.permute(NCHW) - m.bias).softmax(1)
    return (y - y.cumsum(2)).permute(NHWC)


def program(**options):
    return export(Function(block, bias=weight(4, 4, 4)), torch.randn(CUBE), **options)


def test_a_result_is_certified_only_once_it_has_been_checked():
    result = optimize(model := program())
    assert result.report.after.permutes == 0 and not result.report.certified
    assert certify(model, result).certified and result.report.certified
    report = optimize(model, certify=True).report
    assert json.loads(report.to_json())["certified"] is True
    assert "certificate certified" in str(report)


def test_each_node_has_a_source_and_an_index_map():
    result = optimize(model := program())
    (softmax,) = nodes_of(result.model, "softmax")
    placement = certify(model, result).placements()[softmax.name]
    assert placement == ("softmax", 0, ((4, 64), (16, 1), (4, 16)), CUBE)


@pytest.mark.parametrize(
    ("op", "edit"),
    [
        ("softmax", lambda args: (args[0], 1)),
        ("cumsum", lambda args: (args[0], 2)),
        ("sub", lambda args: args[::-1]),
    ],
)
def test_an_edited_result_is_refused_and_the_node_is_named(op, edit):
    result = optimize(model := program(), certify=True)
    node = nodes_of(result.model, op)[-1]
    node.args = edit(node.args)
    with pytest.raises(VerificationError, match=f"node `{node.name}`"):
        certify(model, result)
    assert not result.report.certified


def test_a_fault_in_renaming_axes_is_caught(monkeypatch, tmp_path):
    monkeypatch.setattr(moves, "_renamed", lambda value, *_: value)
    # Beside a user's rule, nothing that the fault makes is remembered for other tests.
    idle = write(tmp_path, "rule idle: erf(erfinv(x)) => x")
    with pytest.raises(VerificationError, match="node `softmax"):
        optimize(program(), rules=["layout", idle], certify=True)


def test_a_weight_that_is_folded_wrongly_is_caught(monkeypatch):
    monkeypatch.setattr(folding, "_stored_form", lambda t: t.flip(-1).contiguous())
    with pytest.raises(VerificationError, match="the weight of node `p_bias_folded"):
        optimize(program(), certify=True)


@pytest.mark.parametrize("kind", [mutations.TorchKind, mutations.OnnxKind], ids=["fx", "onnx"])
def test_seeded_mutations_are_caught(kind):
    outcomes = mutations.trial(45, kind)
    assert {*outcomes} == {(name, True) for name in mutations.NAMES}


def test_dynamic_sizes_stay_symbolic():
    def heads(m, x):
        y = x.view(x.shape[0], x.shape[1], 2, 4).transpose(1, 2).softmax(-1)
        return y.transpose(1, 2).flatten(2)

    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    model = export(Function(heads), torch.randn(3, 3, 8), dynamic_shapes=((sizes,),))
    result = optimize(model, certify=True)
    assert (result.report.after.permutes, result.report.certified) == (0, True)
    assert not result.report.caveats
    # At the example's sizes this would be right too.
    view = nodes_of(result.model, "view") + nodes_of(result.model, "reshape")
    view[0].args = view[0].args[0], [*view[0].args[1][1::-1], *view[0].args[1][2:]]
    with pytest.raises(VerificationError):
        certify(model, result)


def test_on_the_meta_device_the_report_says_that_weights_were_not_compared():
    with torch.device("meta"):
        result = optimize(program(), certify=True)
    assert result.report.certified
    assert "their contents were not compared" in str(result.report)


def fused(m, x):
    y = x.permute(NCHW)
    return (y * y.sigmoid()).softmax(1).permute(NHWC)


def test_a_fusion_is_trusted_by_name_and_the_rest_is_still_checked():
    model = export(Function(fused), torch.randn(CUBE))
    result = optimize(model, rules=["layout", "fusion"], certify=True)
    (step,) = result.report.trusted
    assert not result.report.certified and "silu" in step.rules
    assert all(
        str(step).partition(":")[0] in text for text in (str(result.report), result.to_html())
    )
    assert json.loads(result.report.to_json())["trusted"][0]["rules"] == [*step.rules]
    (softmax,) = nodes_of(result.model, "softmax")
    softmax.args = softmax.args[0], 1
    with pytest.raises(VerificationError, match=softmax.name):
        certify(model, result)


def test_a_fusion_that_is_folded_into_a_weight_is_trusted():
    def function(m, x):
        y = m.w.sum(0)
        return x + y * y.sigmoid()

    model = export(Function(function, w=weight(4, 4).requires_grad_(False)), torch.randn(CUBE))
    result = optimize(model, rules=["layout", "fusion"], certify=True)
    assert not nodes_of(result.model, "silu")
    assert [step.rules for step in result.report.trusted] == [("silu",)]


@pytest.mark.parametrize(
    "rule", ["replace mine: softmax(x, d) => log_softmax(x, d)", "rule mine: softmax(x, _) => x"]
)
def test_a_users_wrong_rule_is_never_passed_in_silence(rule, tmp_path):
    result = optimize(program(), rules=["layout", write(tmp_path, rule)], certify=True)
    assert not result.report.certified
    assert all("mine" in step.rules for step in result.report.trusted) and result.report.trusted


def test_a_users_wrong_description_is_not_believed(tmp_path):
    wrong = write(tmp_path, "op softmax(self: tensor, dim: fixed)")
    assert not optimize(program(), rules=["layout", wrong], certify=True).report.certified


def test_what_follows_a_symmetric_product_may_be_trusted():
    model = export(Function(lambda m, x: (x @ x.t()).t().cumsum(0)), torch.randn(4, 6))
    report = optimize(model, rules=["layout", "matmul"], certify=True).report
    assert report.certified or "with itself" in report.trusted[0].reason


def test_weights_that_absorb_a_shuffle_are_followed():
    def shuffled(m, x):
        return F.conv2d(F.channel_shuffle(F.conv2d(x, m.a).relu(), 2), m.b)

    module = Function(shuffled, a=weight(6, 6, 1, 1), b=weight(6, 6, 3, 3))
    result = optimize(model := export(module, torch.randn(1, 6, 6, 6)), certify=True)
    assert result.report.certified and not result.report.after.moved_bytes
    name = next(name for name in result.model.state_dict if "_folded" in name)
    result.model.state_dict[name] = module.get_parameter(name[0])
    with pytest.raises(VerificationError, match="the weight of node"):
        certify(model, result)


def test_a_body_of_control_flow_is_checked():
    def branching(m, x):
        return torch.cond(x.sum() > 0, lambda t: t.t().softmax(0).t().contiguous(), torch.neg, (x,))

    result = optimize(model := export(Function(branching), torch.randn(4, 4)), certify=True)
    assert result.report.certified and result.report.after.permutes == 0
    (softmax,) = nodes_of(result.model.graph_module.true_graph_0, "softmax")
    softmax.args = softmax.args[0], 0
    with pytest.raises(VerificationError, match=softmax.name):
        certify(model, result)


def test_a_write_that_is_lost_is_caught():
    model = export(Function(lambda m, x, y: (y.add_(1), x.t().sin().t())[1]), *torch.randn(2, 3, 3))
    result = optimize(model, certify=True)
    result.model.graph.erase_node(*nodes_of(result.model, "add_"))
    with pytest.raises(VerificationError, match="what is written to input 1"):
        certify(model, result)


@pytest.mark.parametrize("kind", [Function, lambda f: fx.symbolic_trace(lambda x: f(None, x))])
def test_modules_are_read_anew(kind):
    model, x = kind(fused), torch.randn(CUBE)
    result = optimize(model, x, free_outputs=[0])
    assert certify(model, result).certified
    with pytest.raises(VerificationError):
        certify(kind(lambda m, x: x.softmax(1)), result)


def test_bad_arguments_are_named():
    result = optimize(model := program())
    with pytest.raises(OptionError, match="takes the `Result` of `optimize`, not ExportedProgram"):
        certify(model, result.model)
    with pytest.raises(ModelError, match="the result's model is a"):
        certify(model, replace(result, model=copy.deepcopy(result.model.module())))
    with pytest.raises(ModelError, match="was not made of a ModelProto"):
        certify(mutations.OnnxKind.model(mutations.drawn_steps(0)), result)


def test_an_output_that_is_constant():
    def function(m, x):
        return m.w.permute(1, 2, 0).cumsum(0)[:1].permute(2, 0, 1).contiguous(), x.sin()

    model = export(Function(function, w=torch.randn(2, 3, 4)), torch.randn(3))
    reports = [optimize(model, free_outputs=free, certify=True).report for free in ([], [0])]
    assert all(report.certified for report in reports)


def test_python_code_that_reads_one_tensor_by_two_names():
    traced = fx.symbolic_trace(lambda x: x.t().t().contiguous() - x.contiguous() * x)
    assert optimize(traced, torch.randn(3), certify=True).report.certified


def test_calls_that_only_a_users_description_makes_one_are_trusted(tmp_path):
    function = Function(lambda m, x: x.renorm(2, 1, 1.0) + x.renorm(2, -1, 1.0))
    rules = ["layout", write(tmp_path, "op renorm(self: tensor, dim: axis)")]
    report = optimize(export(function, torch.randn(2, 3)), rules=rules, certify=True).report
    assert report.trusted[0].rules == ("op renorm",)


def test_a_freed_output_is_not_taken_for_the_value_that_it_was():
    def function(m, x):
        y = (x @ x).permute(1, 3, 0, 2)
        return y.neg().permute(2, 0, 3, 1), y

    model = export(Function(function), torch.randn(6, 4, 3, 3))
    assert optimize(model, free_outputs=[0], certify=True).report.certified


def test_a_list_that_is_the_default_may_be_left_out():
    graph = fx.Graph()
    x = graph.placeholder("x")
    turned = [graph.call_function(torch.ops.aten.rot90.default, a) for a in [(x, 1, [0, 1]), (x,)]]
    graph.output(graph.call_function(torch.ops.aten.sub.Tensor, (*turned,)))
    result = optimize(fx.GraphModule({}, graph), torch.randn(3, 3), certify=True)
    assert result.report.certified and len(nodes_of(result.model, "rot90")) == 1


def test_a_write_to_a_quotient_is_none_to_its_operand():
    def function(m, x):
        y = x.t().sin()
        return torch.ops.aten.divide(z := torch.cat([y]).t().t(), z).relu_(), y

    model = export(Function(function), torch.randn(3, 3))
    assert optimize(model, certify=True).report.certified


@pytest.mark.parametrize(("amounts", "is_symmetric"), [((1, 2, 1, 2), True), ((1, 2, 2, 1), False)])
def test_a_pixel_that_is_padded_alike_both_ways_is_its_own_transpose(amounts, is_symmetric):
    model = export(Function(lambda m, x: F.pad(x, amounts).mT.cumsum(1)), torch.randn(4, 1, 1))
    other = export(Function(lambda m, x: F.pad(x, amounts).cumsum(1)), torch.randn(4, 1, 1))
    with contextlib.nullcontext() if is_symmetric else pytest.raises(VerificationError):
        assert certify(model, optimize(other)).certified


@pytest.mark.parametrize(("shape", "is_symmetric"), [((4, 1, 1), True), ((4, 1, 4), False)])
def test_a_symmetry_lasts_while_every_operand_has_it(shape, is_symmetric):
    def padded(x, y):
        return (F.pad(x, (1, 2, 1, 2)).tanh() - y).softmax(0)

    inputs = torch.randn(4, 1, 1), torch.randn(shape)
    model = export(Function(lambda m, x, y: padded(x, y).mT.cumsum(1)), *inputs)
    other = export(Function(lambda m, x, y: padded(x, y).cumsum(1)), *inputs)
    with contextlib.nullcontext() if is_symmetric else pytest.raises(VerificationError):
        assert certify(model, optimize(other)).certified


@pytest.mark.parametrize("heads", [1, 2])
def test_attention_with_grouped_heads(heads):
    def function(m, *operands):
        moved = [x.transpose(0, 1) for x in operands]
        return F.scaled_dot_product_attention(*moved, enable_gqa=True).transpose(0, 1)

    operands = torch.randn(2, 3, 4, 3, 3), *torch.randn(2, 2, 3, heads, 3, 3)
    assert optimize(export(Function(function), *operands), certify=True).report.certified

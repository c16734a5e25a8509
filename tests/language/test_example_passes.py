"""Each file in examples/passes against the pass whose job it does."""

import copy
import importlib
import typing
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import typing_extensions
from optimizing import Function, assert_equivalent, export, weight
from rule_helpers import traced
from torch import nn
from torch._inductor.fx_passes import group_batch_fusion, post_grad, split_cat

from rewrite_engine import check, optimize

FOLDER = Path(__file__).parents[2] / "examples" / "passes"
INT8 = (0.1, 3, -128, 127, torch.int8)
quantize = torch.ops.quantized_decomposed.quantize_per_tensor.default
dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default


def ops(module):
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    names = [node.target.__name__.split(".") for node in calls]
    return Counter(name[-2] if name[1:] else name[0] for name in names)


def rewritten(name, model, *inputs):
    result = optimize(model, rules=[FOLDER / f"{name}.rules"])
    assert_equivalent(result.model, model, *inputs)
    assert result.report.stop_reason == "saturated"
    return result.model


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.rules")), ids=lambda path: path.stem)
def test_check_passes_it(path):
    report = check([path], instances=8)
    assert report.ok, str(report)


def _permuted_cat(_, x, y, z):
    return torch.cat([t.permute(1, 2, 0) for t in (x, y, z)], 2)


def _views(_, x, y):
    return x.view(2, 3, 1, 4).sin(), y.view(2, 1, 3).cos(), x.view(6, 4).tan()


def _pads(_, x):
    x = quantize(x, *INT8)
    padded = [nn.functional.pad(dequantize(x, *INT8), [n, 0]) for n in (1, 2, -1)]
    return padded[0].sin(), quantize(padded[1], *INT8), padded[2].cos()


def _branches(_, x, y):
    of_x = [quantize(x[start : start + 3], *INT8) for start in range(3)]
    return *of_x, quantize(y[:3], *INT8), quantize(y[1:], *INT8), y[2:].sin()


def _clamps(_, x):
    return x.clamp(-1.0, 2.0).clamp(min=0.0).clamp(max=1.5), x.clamp(max=0.5).clamp(max=1.0)


_SAME = torch.randn(3)
EXECUTORCH = {
    "permute_after_cat": (
        "cadence.aot.reorder_ops:MovePermuteAfterConcat",
        Function(_permuted_cat),
        [(5, 2, 3), (1, 2, 3), (2, 2, 3)],
    ),
    "view_as_squeeze": (
        "transforms.view_copy_to_squeeze_unsqueeze:ViewCopyToSqueezeUnsqueezePass",
        Function(_views),
        [(2, 3, 4), (1, 2, 1, 1, 3)],
    ),
    "permute_as_transpose": (
        "cadence.aot.replace_ops:ReplacePermuteWithTransposePass",
        Function(lambda _, x: (x.permute(2, 1, 0), x.permute(1, 2, 0), x.permute(0, 1, 2).sin())),
        [(2, 3, 4)],
    ),
    "constants_ahead": (
        "arm._passes.fuse_constant_ops_pass:ComputeConstantOpsAOTPass",
        Function(lambda _, x: x * torch.arange(200.0) + torch.full((200, 200), 2.0)),
        [(200, 200)],
    ),
    "equal_weights": (
        "arm._passes.fuse_equal_placeholders_pass:FuseEqualPlaceholdersPass",
        Function(
            lambda m, x: ((x + m.a) * m.b - m.c) / m.d,
            **{name: nn.Parameter(_SAME.clone()) for name in "abd"},
            c=weight(3),
        ),
        [(2, 3)],
    ),
    "quantize_pad": ("xnnpack._passes.insert_pad_qdq:InsertPadQDQPass", Function(_pads), [(2, 3)]),
    "grouped_convolution": (
        "arm._passes.decompose_grouped_conv_pass:DecomposeGroupedConvPass",
        nn.Sequential(nn.Conv2d(6, 12, 3, groups=3), nn.Conv2d(12, 12, 1, groups=12)),
        [(1, 6, 5, 5)],
    ),
    "split_as_slices": (
        "arm._passes.convert_split_to_slice:ConvertSplitToSlicePass",
        Function(lambda _, x: [part.sin() for part in (*x.split([1, 4, 2], 1), *x.split(2))]),
        [(5, 7)],
    ),
    "fuse_clamps": (
        "arm._passes.fuse_consecutive_clamps_pass:FuseConsecutiveClampsPass",
        Function(_clamps),
        [(4, 5)],
    ),
}


@pytest.fixture(autouse=True)
def _python_3_12(monkeypatch):
    """Cadence's passes import this."""
    monkeypatch.setattr(typing, "override", typing_extensions.override, raising=False)


def _both_on_edge(name, place, model, shapes):
    exir = pytest.importorskip("executorch.exir")
    importlib.import_module("executorch.backends.cadence.aot.ops_registrations")
    module, kind = place.split(":")
    kind = getattr(importlib.import_module(f"executorch.backends.{module}"), kind)
    inputs = [3 * torch.randn(shape) for shape in shapes]
    config = exir.EdgeCompileConfig(_check_ir_validity=False)
    program = exir.to_edge(export(model, *inputs), compile_config=config).exported_program()
    ours = rewritten(name, program, *inputs)
    takes_program = "exported_program" in kind.__init__.__code__.co_varnames
    theirs = kind(*[program] * takes_program).call(program.graph_module).graph_module
    theirs.graph.eliminate_dead_code()
    return ours, theirs


@pytest.mark.parametrize("name", EXECUTORCH)
def test_it_leaves_the_ops_that_executorchs_pass_leaves(name):
    ours, theirs = _both_on_edge(name, *EXECUTORCH[name])
    expected = ops(theirs)
    if name == "grouped_convolution":
        expected["slice_copy"] -= 6  # We cut the weights and the biases ahead.
    assert ops(ours) == expected
    if name in ("equal_weights", "constants_ahead"):
        inputs = [len(m.graph.find_nodes(op="placeholder")) for m in (ours, theirs)]
        assert inputs == [3, 3]


def test_a_value_is_quantised_above_its_branches_as_cadences_pass_does():
    place = "cadence.aot.reorder_ops:AdvanceQuantizeOpAboveDefInBranchPass"
    models = _both_on_edge("quantize_above_branches", place, Function(_branches), [(5, 2), (4, 2)])
    for model in models:
        inputs = model.graph.find_nodes(op="placeholder")
        readers = [["quantize" in str(user.target) for user in x.users] for x in inputs]
        assert readers == [[True], [False] * 3]


def test_clamps_whose_ranges_do_not_meet_keep_their_value():
    model = traced(lambda x: x.clamp(0.0, 1.0).clamp(2.0, 3.0), x := 3 * torch.randn(9))
    assert ops(rewritten("fuse_clamps", model, x)) == {"clamp": 1}


@pytest.mark.parametrize(
    ("order", "is_whole"), [([0, 1, 2], True), ([1, 0, 2], False), ([0, 1], False)]
)
def test_a_cat_of_a_split_goes_where_inductor_drops_it(order, is_whole):
    x = torch.randn(2, 7)
    model = traced(
        lambda x: torch.cat([*map(x.split([1, 4, 2], 1).__getitem__, order)], 1).sin(), x
    )
    assert ("cat" not in ops(rewritten("cat_of_split", model, x))) == is_whole
    entries = post_grad.pass_patterns[2].patterns["call_function", torch.ops.aten.cat.default]
    (cat,) = model.graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)
    assert any((m := e.pattern.match(cat)) and e.extra_check(m) for e in entries) == is_whole


@pytest.mark.parametrize("order", [range(5), [1, 0, 2, 3, 4], range(4)])
def test_a_cat_of_selects_is_a_view_where_inductor_makes_one(order):
    x = torch.randn(2, 5, 3)
    model = traced(lambda x: torch.cat([x.select(1, i) for i in order], 1).sin(), x)
    ours = ops(rewritten("cat_of_selects", model, x))
    for name in ("normalization_aten_pass", "select_cat_aten_pass"):
        split_cat.POST_GRAD_PATTERNS[name].apply(model.graph)
    kinds = ("cat", "select", "view")
    assert [ours[kind] for kind in kinds] == [ops(model)[kind] for kind in kinds]
    assert ours["view"] == (order == range(5))


def _fused_by_inductor(model, fusion):
    model = copy.deepcopy(model)
    options = group_batch_fusion.default_graph_search_options | {"min_fuse_set_size": 2}
    group_batch_fusion.apply_group_batch_fusion(model.graph, fusion(graph_search_options=options))
    return ops(model)


@pytest.mark.parametrize(("count", "has_bias"), [(2, True), (7, False)])
def test_linears_of_one_input_are_one_product_as_in_inductor(count, has_bias):
    layers = nn.ModuleList([nn.Linear(4, 2 * n + 2, has_bias) for n in range(count)])
    model = Function(lambda m, x: [layer(x).sin() for layer in m.layers], layers=layers)
    x, graphs = torch.randn(3, 4), []
    ours = ops(rewritten("batch_linears", export(model.requires_grad_(False), x), x))
    assert ours == {"linear": 1, "split_with_sizes": 1, "getitem": count, "sin": count}

    def backend(module, _):
        options = group_batch_fusion.default_graph_search_options | {"min_fuse_set_size": 2}
        fusion = group_batch_fusion.BatchLinearLHSFusion(graph_search_options=options)
        group_batch_fusion.apply_group_batch_fusion(module.graph, fusion)
        graphs.append(ops(module))
        return module

    torch.compile(model, backend=backend, dynamic=False)(x)
    theirs = graphs[0]
    assert (theirs["addmm"] + theirs["mm"], theirs["linear"], theirs["getitem"]) == (1, 0, count)


def test_independent_ops_of_one_type_run_once_as_in_inductor():
    def function(x, y, z, w):
        return x.tanh().sin().tanh(), y.tanh(), z.tanh(), w.tanh()

    inputs = [torch.randn(shape) for shape in [(2, 3)] * 3 + [(3, 2)]]
    model = traced(function, *inputs)
    ours = ops(rewritten("batch_pointwise", model, *inputs))
    theirs = _fused_by_inductor(model, group_batch_fusion.BatchTanhPostGradFusion)
    assert (ours["tanh"], ours["select"]) == (theirs["tanh"], theirs["select"]) == (3, 3)

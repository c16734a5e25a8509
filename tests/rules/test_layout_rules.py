"""Each built-in layout rule, by the graph that it leaves."""

import re
import shutil

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from graphs import captured, nchw, nhwc, op_names, optimized

from rewrite_engine import Limits, optimize
from rewrite_engine.rules import SETS

quantized = torch.ops.quantized_decomposed
SHAPES = [(2, 3, 5, 4), (4, 4, 4, 4), (1, 3, 1, 4)]
INDEX = torch.tensor([2, 0, 0])

BETWEEN_PERMUTES = {
    "pointwise": lambda x: torch.where(x > 0, x.sin(), x * 2),
    "untagged pointwise": F.hardswish,
    "cast": lambda x: x.double().contiguous().clone(),
    "cat": lambda x: torch.cat([x, x.neg(), x], -3),
    "wide cat": lambda x: torch.cat([x * n for n in range(40)], 2),
    "slice": lambda x: x[:, 1:, ::2],
    "split": lambda x: torch.mul(*x.chunk(2, 1)),
    "stack and select": lambda x: torch.stack([x.select(1, 2), x.select(1, 0)], 1),
    "pad": lambda x: F.pad(x, (1, 2, 0, 3), value=1.5),
    "mean": lambda x: x.mean((-1, -2), keepdim=True) * x,
    "sum of all": lambda x: x.sum() * x,
    "sum without keepdim": lambda x: x.sum(2).unsqueeze(2) * x,
    "arg-reduction": lambda x: x.argmax(1, keepdim=True),
    "softmax": lambda x: x.softmax(1),
    "scan": lambda x: x.cumsum(2),
    "sort": lambda x: torch.add(*x.sort(1)),
    "top-k": lambda x: x.topk(2, 1).values,
    "flip and roll": lambda x: x.flip(1, 3).roll((1, 2), (1, 2)),
    "repeat": lambda x: x.repeat(1, 2, 1, 3),
    "expand": lambda x: x[:, :1].expand(-1, 5, -1, -1).exp(),
    "gather": lambda x: x.gather(1, x.argsort(1)),
    "index_select": lambda x: x.index_select(1, INDEX),
    "factory": lambda x: torch.cat([x, torch.ones(x.shape[0], 2, *x.shape[2:])], 1),
    "split axis": lambda x: x.unflatten(1, (2, 2)).amax(2),
    "merged axes": lambda x: x.flatten(2).softmax(2).reshape(x.shape),
    "channel shuffle": lambda x: (
        torch.cat([x, -x], 1).unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2)
    ),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", BETWEEN_PERMUTES)
def test_permutes_cancel_across(name, shape):
    result = optimized(lambda x: nhwc(BETWEEN_PERMUTES[name](nchw(x))), torch.randn(shape))
    assert "permute" not in op_names(result.model)


def test_two_permutes_compose_in_the_right_order():
    result = optimized(lambda x: x.permute(1, 2, 0).permute(0, 2, 1), torch.randn(3, 3, 3))
    (permute,) = result.model.graph.find_nodes(
        op="call_function", target=torch.ops.aten.permute.default
    )
    assert permute.args[1] == [1, 0, 2]


def test_a_permute_of_unit_axes_is_a_view():
    assert op_names(optimized(nchw, torch.randn(2, 1, 1, 4)).model) == ["view"]


def test_a_permute_goes_to_the_smaller_side():
    assert (
        op_names(optimized(lambda x: nchw(x)[:, :2].neg(), torch.randn(2, 3, 5, 4)).model)[0]
        == "slice"
    )
    result = optimized(lambda x: nchw(F.pad(x, (1, 1))), torch.randn(2, 3, 5, 4))
    assert result.report.after.permuted_bytes == 2 * 3 * 5 * 4 * 4


def test_views_cancel_across_a_pointwise_op():
    result = optimized(lambda x: x.view(6, 4).tanh().view(2, 3, 4), torch.randn(2, 3, 4))
    assert op_names(result.model) == ["tanh"]


@pytest.mark.parametrize(
    "layer", [torch.nn.BatchNorm2d(4), torch.nn.PReLU(4)], ids=["norm", "prelu"]
)
def test_a_per_channel_op_runs_on_a_view_of_channels_last(layer):
    for tensor in [*layer.parameters(), *layer.buffers()]:
        tensor.data = torch.rand(tensor.shape).add(0.5).to(tensor.dtype)
    layer.eval().forward, forward = (lambda x: nhwc(forward(nchw(x)))), layer.forward
    x = torch.randn(2, 3, 5, 4)
    result = optimize(layer, (x,))
    assert result.report.after.permutes == 0
    torch.testing.assert_close(result.model(x), layer(x))


def test_layer_norm_keeps_its_axis_last():
    x = torch.randn(3, 3, 3)
    free = optimized(lambda x: F.layer_norm(x.transpose(0, 1), [3]).transpose(0, 1), x)
    bound = optimized(lambda x: F.layer_norm(x.transpose(0, 2), [3]).transpose(0, 2), x)
    assert (free.report.after.permutes, bound.report.after.permutes) == (0, 2)
    assert [(left.producer, left.consumers) for left in bound.report.remaining] == [
        ("input", ("native_layer_norm",)),
        ("native_layer_norm", ("output",)),
    ]


def windows(x):
    return x.view(2, 3, 2, 3, -1).transpose(1, 2).reshape(36, -1)


def test_a_permute_of_rows_crosses_a_linear_layer():
    def function(x, weight, bias):
        y = torch.addmm(bias, windows(x), weight).relu()
        return y.view(2, 2, 3, 3, 5).transpose(1, 2).reshape(6, 6, 5)

    result = optimized(function, torch.randn(6, 6, 4), torch.randn(4, 5), torch.randn(5))
    assert result.report.after.permutes == 0


@pytest.mark.parametrize(("limit", "permutes"), [(4, 2), (5, 1)])
def test_no_rewrite_passes_the_rank_limit(limit, permutes):
    def function(x):
        return x.permute(1, 0, 2).reshape(3, 2, 5, 7, 2).flatten(0, 1).permute(0, 3, 2, 1).neg()

    result = optimized(function, torch.randn(2, 3, 70), limits=Limits(rank=limit))
    assert result.report.after.permutes == permutes


def test_the_matmul_set_ends_a_permute_in_the_weight():
    weight, bias = torch.randn(4, 4), torch.randn(4)

    def function(x):
        return F.linear(x.t(), weight, bias).t()

    assert optimized(function, torch.randn(4, 4)).report.after.permutes == 2
    result = optimized(function, torch.randn(4, 4), rules=["layout", "matmul"])
    assert op_names(result.model) == ["addmm"]


@pytest.mark.parametrize("product", [torch.bmm, torch.matmul, lambda a, b: F.linear(a, b[0].t())])
def test_the_matmul_set_transposes_exported_products(product):
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return product(a.mT, b.mT).mT

    inputs = torch.randn(2, 3, 3), torch.randn(2, 3, 3)
    result = optimize(Model(), inputs, rules=["layout", "matmul"])
    assert result.report.after.permutes == 0
    torch.testing.assert_close(result.model(*inputs), Model()(*inputs))


def quantize(x):
    return quantized.quantize_per_tensor(x, 0.1, 3, -128, 127, torch.int8)


def dequantize(x):
    return quantized.dequantize_per_tensor(x, 0.1, 3, -128, 127, torch.int8)


def test_an_unavoidable_permute_lands_on_the_integers():
    result = optimized(lambda x: nchw(dequantize(quantize(x))), torch.randn(2, 3, 5, 4))
    assert op_names(result.model) == ["quantize_per_tensor", "permute", "dequantize_per_tensor"]


def test_a_weights_permute_goes_into_the_stored_integers():
    weight, scales = torch.randint(-99, 99, (3, 3), dtype=torch.int8), torch.rand(3) + 0.1

    def function(x):
        return (
            x @ quantized.dequantize_per_channel(weight, scales, None, 0, -128, 127, torch.int8).t()
        )

    model = optimized(function, torch.randn(2, 3)).model
    assert op_names(model) == ["dequantize_per_channel", "mm"]
    assert any(torch.equal(b, weight.t()) for b in model.buffers() if b.dtype == torch.int8)


@pytest.mark.parametrize(
    ("rule", "function"),
    [
        ("fuse_permutes", lambda x: nhwc(nchw(x).mT.mT.mT).sin().permute(0, 2, 1, 3)),
        ("lift_permute", lambda x: nchw(x.repeat(1, 2, 1, 1))),
        ("sink_permute", lambda x: nchw(x).sum(1)),
        ("lift_through_cat", lambda x: torch.cat([x, -x], 1).view(2, 2, 3, 20).transpose(1, 2)),
        ("lift_units", lambda x: nchw(x.view(1, 120, 1, 1).cumsum(1))),
        ("sink_units", lambda x: nchw(x.amax((1, 2), True)).cumsum(1).view(8)),
        ("view_before_pointwise", lambda x: nchw(x).flatten().half()),
        ("view_through_pointwise", lambda x: x.view(6, 20).neg().view(x.shape)),
    ],
)
def test_deleting_a_rule_from_its_file_changes_the_result(rule, function, tmp_path):
    graph = captured(function, torch.randn(2, 3, 5, 4))
    shutil.copytree(SETS["layout"].parent.parent, tmp_path, dirs_exist_ok=True)
    copied, edited = tmp_path / "aten" / "layout.rules", tmp_path / "core" / "movement.rules"
    whole = optimize(graph, rules=[copied])

    edited.write_text(re.sub(rf"rule {rule}:\n(    .*\n)+", "", edited.read_text()))
    lacking = optimize(graph, rules=[copied])

    assert set(whole.report.rules) - set(lacking.report.rules) == {rule}
    assert op_names(lacking.model) != op_names(whole.model)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.permute(1, 2, 0).flatten(1).split(2, 0)[0],
        lambda x: x.tril().permute(2, 1, 0).flatten().half(),
    ],
)
def test_a_second_run_changes_nothing(function):
    first = optimized(function, torch.randn(3, 3, 3)).model
    assert op_names(optimize(first).model) == op_names(first)


def test_an_output_stays_contiguous_where_torchs_fake_strides_are_wrong():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(9).eval()

        def forward(self, x):
            y = self.norm(x.t())
            return y.t().neg(), y

    x = torch.randn(9, 3)
    result = optimize(Model(), x)
    assert result.report.after.permutes == 1
    assert Model()(x)[1].is_contiguous()
    assert result.model(x)[1].is_contiguous()


def test_no_copy_is_added_once_a_batch_norm_has_a_contiguous_input():
    class Model(torch.nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.transpose(0, 1)).transpose(0, 1)

    program = torch.export.export(Model(3).eval(), (torch.randn(3, 3, 3),))
    assert op_names(optimize(program, verify=True).model) == ["reshape", "batch_norm", "reshape"]


@pytest.mark.parametrize(
    "function", [lambda x: nhwc(nchw(x)).sin(), lambda x: x.view(6, 20).view(x.shape).sin()]
)
def test_conversions_that_cancel_leave_nothing(function):
    result = optimized(function, torch.randn(2, 3, 5, 4))
    assert op_names(result.model) == ["sin"]

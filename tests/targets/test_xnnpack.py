"""The `xnnpack` and `portable` targets' results, in ExecuTorch's runtime."""

import math

import pytest
import torch
import torch.nn.functional as F
from edge_cases import Model, nhwc, ops
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn
from torch.export import Dim

from benchmarks.models.edge import quantize
from rewrite_engine import check, optimize
from rewrite_engine.frontends.executorch import RewritePass, rewrite_and_lower
from rewrite_engine.frontends.executorch.running import Loaded, profiles

X = torch.randn(2, 16, 24, 20, generator=torch.Generator().manual_seed(0))
LOWEST = torch.finfo(torch.float32).min


def lowered(model, *inputs, dynamic_shapes=None, **options):
    program = torch.export.export(model.eval(), inputs, dynamic_shapes=dynamic_shapes)
    result = rewrite_and_lower(program, **{"partitioner": [XnnpackPartitioner()], **options})
    return result.to_executorch().buffer, result.rewrite_reports["forward"]


def assert_runs_as(model, pte, *inputs):
    with torch.no_grad():
        expected = model(*inputs)
    expected = list(expected) if isinstance(expected, list | tuple) else [expected]
    found = Loaded(pte, inputs).run()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def left_outside(report):
    return {entry.op: entry.count for entry in report.target.after.off_device}


def with_weights(module):
    for weight in module.parameters():
        nn.init.normal_(weight)
    return module


def depthwise(size, **options):
    return nn.Conv2d(16, 16, size, groups=16, **options)


RESPELLED = {
    "square root inverse_root reciprocal_as_quotient": lambda: Model(
        lambda _, x: [x**2.0, x**3, x.exp() ** 0.5, x.exp() ** -0.5, x.exp().reciprocal()]
    ),
    "mean_as_product mean_as_pool": lambda: Model(
        lambda _, x: [x.mean(-1), x.tanh().sum(3, True), x.mean((2, 3))]
    ),
    "mean_as_convolution": lambda: Model(lambda m, x: m.a(x).mean(1, True), a=depthwise(3)),
    "layer_norm_by_means": lambda: Model(
        lambda m, x: m.a(x.view(48, 320) + 30), a=with_weights(nn.LayerNorm(320))
    ),
    "group_norm_by_means": lambda: nn.Sequential(depthwise(3), with_weights(nn.GroupNorm(4, 16))),
    "softmax_along_rows": lambda: nn.Softmax(1),
    "split_as_slice select_as_slice step_as_axis roll_as_slices": lambda: Model(
        lambda _, x: [-y for y in (*x.split([3, 13], 1), x[:, -2], x[:, 1::2], x.roll(-3, 2))]
    ),
    "pool_the_padding_too": lambda: nn.AvgPool2d(3, 2, 1),
    "upsample_as_product": lambda: nn.Sequential(depthwise(3), nn.Upsample(scale_factor=2.0)),
    "broadcast_for_expand expand_as_product": lambda: Model(
        lambda _, x: [x + x[..., :1].expand_as(x), x[..., 1:2].expand_as(x).tanh()]
    ),
    "peel_depthwise": lambda: nn.Sequential(
        depthwise(7, padding=3), depthwise((9, 4), padding=(0, 2), dilation=(2, 1), stride=(1, 2))
    ),
}


@pytest.mark.parametrize("rules", RESPELLED)
def test_what_the_delegate_refuses_is_respelled_into_one_partition(rules):
    model = RESPELLED[rules]()
    pte, report = lowered(model, X)
    assert_runs_as(model, pte, X)
    assert (left_outside(report), report.target.after.partitions) == ({}, 1)
    assert [name for name in rules.split() if not report.rules[name].kept] == []


def test_check_finds_no_fault_in_the_respellings():
    report = check("xnnpack", instances=8)
    assert {verdict.status for verdict in report.verdicts.values()} == {"passed"}, str(report)


class Attention(nn.Module):
    def forward(self, q, mask):
        return F.scaled_dot_product_attention(q, q.cos(), q.sin(), mask)


class Weights(nn.Module):
    def forward(self, q, mask):
        return torch.ops.aten._safe_softmax(q @ q.mT + mask, -1)


def masked_rows():
    mask = torch.zeros(32, 32)
    mask[0], mask[1, 1:], mask[2], mask[3, 1:] = -math.inf, -math.inf, LOWEST, LOWEST
    mask[4], mask[4, 0] = -math.inf, LOWEST
    mask[5, 2], mask[6, 3], mask[7] = math.nan, math.inf, -1e30
    return torch.randn(1, 2, 32, 16), mask


@pytest.mark.parametrize("model", [Attention(), Weights()])
@pytest.mark.parametrize("partitioners", [[XnnpackPartitioner()], []])
def test_the_guard_is_respelled_exactly(model, partitioners):
    q, mask = masked_rows()
    pte, report = lowered(model, q, mask, partitioner=partitioners)
    assert not {"where", "eq", "any"} & left_outside(report).keys()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_runs_as(model, pte, q, mask)
    assert not Loaded(pte, [q, mask]).run()[0][..., 0, :].any()


def test_only_the_finite_set_drops_the_guard():
    q, mask = masked_rows()
    pte, _ = lowered(Attention(), q, mask, rules=["layout", "finite"])
    assert Loaded(pte, [q, mask]).run()[0].isnan().any()
    assert_runs_as(Attention(), pte, q, torch.full((32, 32), -math.inf).triu(1))


def test_respellings_hold_at_other_sizes():
    def block(m, x):
        y = m.norm(x.view(1, -1, 64))
        return F.scaled_dot_product_attention(y, y, y).mean(-1) ** 2.0, x[:, ::2]

    model = Model(block, norm=nn.LayerNorm(64))
    pte, _ = lowered(model, torch.randn(24, 64), dynamic_shapes=[{0: Dim("n", min=2, max=40)}])
    for rows in (2, 24, 40):
        assert_runs_as(model, pte, torch.randn(rows, 64))


@pytest.mark.parametrize("is_default_pass", [False, True])
def test_a_softmax_after_a_convolution_is_over_the_right_axis(is_default_pass):
    model = nn.Sequential(nn.Conv2d(16, 4, 1), nn.Softmax(-1)).eval()
    program, partitioners = torch.export.export(model, (X,)), [XnnpackPartitioner()]
    if is_default_pass:
        result = to_edge_transform_and_lower(program, [RewritePass()], partitioners)
    else:
        result = rewrite_and_lower(program, partitioner=partitioners)
    assert_runs_as(model, result.to_executorch().buffer, X)


class Biased(nn.Module):
    """A table is looked up at constant places, as Swin's position bias is."""

    def __init__(self, rows):
        super().__init__()
        self.table = nn.Parameter(torch.randn(8, 64))
        self.other = nn.Parameter(torch.randn(1024, 64))
        self.register_buffer("places", torch.arange(rows) % 8)

    def forward(self, x):
        return x + self.table[self.places].tanh(), x[:1] * self.other


@pytest.mark.parametrize(("rows", "is_folded"), [(32, True), (512, False)])
def test_constants_are_folded_while_the_file_grows_little(rows, is_folded):
    model, x = Biased(rows), torch.randn(rows, 64)
    pte, report = lowered(model, x)
    assert_runs_as(model, pte, x)
    stock = to_edge_transform_and_lower(torch.export.export(model, (x,)), None, [])
    assert len(pte) <= 1.1 * len(stock.to_executorch().buffer)
    assert ("index" not in left_outside(report)) == is_folded


def test_a_buffer_that_another_method_may_write_is_not_folded():
    program = torch.export.export(Biased(32), (torch.randn(32, 64),))
    result = rewrite_and_lower({"a": program, "b": program}, partitioner=[XnnpackPartitioner()])
    assert left_outside(result.rewrite_reports["a"]) == {"index": 1}


def test_a_model_that_is_trained_keeps_its_weights():
    model, x = Biased(32), torch.randn(32, 64)
    result = optimize(torch.export.export(model, (x,)), target="xnnpack")
    assert result.model.state_dict.keys() >= {"table", "other"}


def test_a_partitioner_that_takes_less_gets_no_more_ops_to_leave():
    dynamic = XnnpackPartitioner(config_precisions=ConfigPrecisionType.DYNAMIC_QUANT)
    _, report = lowered(nn.LayerNorm(320), X.view(48, 320), partitioner=[dynamic])
    assert left_outside(report) == {"native_layer_norm": 1}


def test_a_quantised_model_keeps_its_groups_and_its_bits():
    def block(m, x):
        return m.b(F.gelu(m.a(m.norm(nhwc(m.conv(x)))))).split(8, -1)[1]

    parts = {"conv": nn.Conv2d(16, 64, 3), "norm": nn.LayerNorm(64)}
    model = quantize(Model(block, a=nn.Linear(64, 32), b=nn.Linear(32, 16), **parts).eval(), (X,))
    program = torch.export.export(model, (X,))
    sides = [
        lower(program, partitioner=[XnnpackPartitioner()])
        for lower in (to_edge_transform_and_lower, rewrite_and_lower)
    ]
    assert left_outside(sides[1].rewrite_reports["forward"]) == {"native_layer_norm": 1}
    stock, ours = [Loaded(side.to_executorch().buffer, [X]) for side in sides]
    torch.testing.assert_close(ours.run(), stock.run(), rtol=0, atol=0)
    for ops_run in profiles([stock, ours], 0):
        assert sum(op.calls for op in ops_run if "QC8" in op.name) == 3


def test_portable_kernels_get_a_shuffle_as_whole_rows():
    def shuffled(_, x):
        return torch.cat([x, -x], 1).view(2, 2, 16, 24, 20).transpose(1, 2).reshape(2, 32, 24, 20)

    program = to_edge(torch.export.export(Model(shuffled), (X,)))
    rewritten = program.transform([RewritePass(target="portable")])
    assert "permute_copy" in ops(program.exported_program().graph)
    assert "permute_copy" not in ops(rewritten.exported_program().graph)
    assert_runs_as(Model(shuffled), rewritten.to_executorch().buffer, X)

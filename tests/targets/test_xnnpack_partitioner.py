"""What the `xnnpack` target says that the delegate does, held to the delegate itself."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from edge_cases import Model, convnext, nchw, nhwc
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge
from torch import nn

from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.executorch import RewritePass, delegation, rewrite_and_lower
from rewrite_engine.frontends.executorch.running import Loaded, profiles

CONFIG = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=[torch.ops.aten.linear.default])
X = torch.randn(2, 4, 6, 8)
UNARY = "abs ceil floor neg relu sqrt rsqrt exp log sin cos tanh sigmoid erf sign round reciprocal"

FORMS = {
    "unary": lambda m, x: [getattr(torch, name)(x) for name in UNARY.split()],
    "activations": lambda m, x: [f(x) for f in (F.gelu, F.hardtanh, F.leaky_relu, F.elu, F.silu)],
    "binary": lambda m, x: [
        f(x, m.row) for f in (torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.fmod)
    ],
    "options": lambda m, x: [
        *(x.add(x, alpha=2), x.sub(x, alpha=2), x.div(m.row, rounding_mode="floor")),
        *(x.clamp(0, 1), x.clamp(m.row), x + 2, torch.ops.aten.mul.Scalar(x, 2.0)),
    ],
    "powers": lambda m, x: [x**2, x**2.0, x**3, x**0.5],
    "softmax": lambda m, x: [x.softmax(-1), x.softmax(1), x[0].softmax(2), x.log_softmax(-1)],
    "means": lambda m, x: [
        *(x.mean((2, 3), True), x.mean((-1, -2), True), x.mean((2, 3)), x.mean(1, True)),
        *(x[0].mean((1, 2), True), x.sum((2, 3), True), x.amax(1)),
    ],
    "cuts": lambda m, x: [x[:, 1:3], x[:, ::2], x[:, 1], *x.split(2, 1), x.flip(1)],
    "joins": lambda m, x: [torch.cat([x, -x]), torch.cat([x + i for i in range(7)], 1)],
    "copies": lambda m, x: [
        nhwc(x),
        x.view(8, 48),
        x[:1].expand(3, -1, -1, -1),
        x.repeat(2, 1, 1, 1),
    ],
    "pads": lambda m, x: [F.pad(x, (1, 2)), F.pad(x, (1, -1)), F.pad(x, (1, 1, 1, 1), "reflect")],
    "pools": lambda m, x: [
        *(F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 1, 1), F.avg_pool2d(x, 3, 2, ceil_mode=True)),
        *(F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), F.max_pool2d(x, 2)),
    ],
    "resizes": lambda m, x: [F.interpolate(x, None, 2.0, mode) for mode in ("nearest", "bilinear")],
    "products": lambda m, x: [
        *(m.linear(x), F.linear(x, x[0, 0]), x[0, 0] @ m.linear.weight, x[0, 0] @ x[0, 1].T),
        *(x[0] @ x[1].mT, torch.addmm(m.row, m.linear.weight, x[0, :2, :4].reshape(8, 8))),
    ],
    "convolutions": lambda m, x: [
        *(m.conv(x), F.conv2d(x, x[:, :, :1, :1]), m.conv1d(x[:, :, 0])),
        m.conv3d(x[:, :, None]),
    ],
    "norms": lambda m, x: [m.norm(x), F.layer_norm(x, [8]), F.group_norm(x, 2)],
    "types": lambda m, x: [x.long() + 1, x.half().abs(), F.gelu(x.half()), x.double().neg(), x > 0],
}


def edge(function):
    parts = {"linear": nn.Linear(8, 8), "conv": nn.Conv2d(4, 4, 1), "norm": nn.BatchNorm2d(4)}
    parts |= {"conv1d": nn.Conv1d(4, 4, 1), "conv3d": nn.Conv3d(4, 4, 1)}
    model = Model(function, row=torch.randn(8), **parts).eval()
    return to_edge(torch.export.export(model, (X,)), compile_config=CONFIG).exported_program()


@pytest.mark.parametrize("name", FORMS)
def test_the_target_refuses_what_the_partitioner_does(name):
    program, rewrite = edge(FORMS[name]), RewritePass(target="xnnpack")
    left = delegation.predicted(program, [XnnpackPartitioner()]).left
    rewrite(program)
    foreseen = Counter()
    for entry in rewrite.report.target.before.off_device:
        foreseen[entry.op] += entry.count
    # Work on constants is folded away, and so is not in the estimate.
    live = set(program.graph.find_nodes(op="placeholder", target="x"))
    for node in program.graph.nodes:
        live.update([node] * (not live.isdisjoint(node.all_input_nodes)))
    names = Counter(delegation.op_name(node) for node in left if node in live)
    # The runtime does no work for a view, in the delegate or out of it.
    assert foreseen - Counter(view=99) == names - Counter(view=99)


def test_the_partitioner_has_no_op_that_the_target_has_not_heard_of():
    theirs = {config.target_name.split(".")[0] for config in ALL_PARTITIONER_CONFIGS}
    families = rule_set("xnnpack").families
    ours = {*families["simple"], *families["curved"], *families["binary"], *families["on_floats"]}
    ours.update(families["arithmetic"])
    unpriced = {"_clone_dim_order", "_to_dim_order_copy", "unsqueeze_copy"}
    quantising = {name for name in theirs if "quantize" in name or "qparams" in name}
    assert {name.removesuffix("_copy") for name in theirs - unpriced - quantising} <= ours


@pytest.mark.parametrize(
    "function",
    [
        convnext,
        lambda m, x: m.conv(m.conv(x).relu() + x),
        lambda m, x: m.conv(m.conv(x).erf()),
        lambda m, x: m.conv(nchw(m.a(nhwc(m.conv(x)))[..., :4])) * m.scale,
    ],
)
def test_the_report_counts_the_transposes_that_the_delegate_runs(function):
    parts = {"conv": nn.Conv2d(4, 4, 3, padding=1), "norm": nn.LayerNorm(4)}
    parts |= {"a": nn.Linear(4, 8), "b": nn.Linear(8, 4), "scale": torch.randn(4, 1, 1)}
    program = torch.export.export(Model(function, **parts).eval(), (X,))
    lowered = rewrite_and_lower(program, partitioner=[XnnpackPartitioner()])
    report = lowered.rewrite_reports["forward"]
    (ops,) = profiles([Loaded(lowered.to_executorch().buffer, [X])], 0)
    run = sum(op.calls for op in ops if op.name.startswith(("Transpose", "permute")))
    assert run == report.after.permutes + report.target.after.added_transposes > 0

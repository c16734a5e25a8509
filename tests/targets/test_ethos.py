"""`rewrite_and_lower` for Ethos-U, judged by Vela's command line and TOSA's reference model."""

import pytest
import torch
from edge_cases import nchw, nhwc
from executorch.backends.arm._passes import (
    EnsureUniqueOutputNodesPass,
    PropagateViewCopyPermuteDownPass,
    arm_pass_manager,
)
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer.arm_quantizer import get_symmetric_a16w8_quantization_config
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from torch import nn

from benchmarks.models.weights import randomize
from benchmarks.peers import ethos as arm
from rewrite_engine.frontends.executorch import RewritePass, ethos, rewrite_and_lower

U85, U55 = EthosUCompileSpec("ethos-u85-256"), EthosUCompileSpec("ethos-u55-128")


class Layers(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Branches(nn.ModuleList):
    """Arm's passes take seconds over the smallest model, so the cases share one."""

    def forward(self, *inputs):
        return [branch(x) for branch, x in zip(self, inputs, strict=True)]


def shuffled(x, conv):
    return conv(x.unflatten(1, (3, -1)).transpose(1, 2).flatten(1, 2))


def heads(x, linear):
    q, k = linear(x).reshape(4, 8, 2, 2, 16).permute(2, 0, 3, 1, 4).unbind(0)
    return (q @ k.transpose(2, 3)).transpose(1, 2)


def cut_and_joined(x, first, last):
    y = nn.functional.pad(first(x)[:, 1:7, 2:, :9], (1, 0, 0, 2)).sigmoid()
    return last(torch.cat([y, y.flip(2)], 1).repeat(1, 1, 2, 1))


def patches():
    return nn.Conv2d(3, 8, (4, 6), (4, 6)), (2, 3, 16, 48)


def pixel_shuffle():
    return nn.Sequential(nn.Conv2d(3, 18, 3, padding=1), nn.PixelShuffle(3)), (1, 3, 32, 32)


def prepared(spec, *cases, config=None):
    modules, shapes = zip(*cases, strict=True)
    module, inputs = Branches(modules).eval(), tuple(map(torch.randn, shapes))
    randomize(module, inputs)
    return arm.quantized(module, inputs, spec, config), list(map(torch.randn, shapes))


def small(spec):
    return prepared(spec, (nn.Conv2d(3, 8, 3, padding=1), (1, 3, 32, 32)))


@pytest.fixture(scope="module")
def convolution():
    """A program, an input, and what stock ExecuTorch makes of the program."""
    program, (x,) = small(U85)
    return program, x, arm.for_device(to_edge_transform_and_lower, program, U85).exported_program()


def lowered_alike(program, inputs, spec):
    """Stock's program, ours, and our report, once their outputs are seen to be the same."""
    stock = arm.for_device(to_edge_transform_and_lower, program, spec).exported_program()
    ours = arm.for_device(rewrite_and_lower, program, spec)
    assert_same_outputs(ours.exported_program(), stock, inputs)
    return stock, ours.exported_program(), ours.rewrite_reports["forward"]


def assert_same_outputs(ours, stock, inputs):
    expected = arm.outputs(stock, inputs)
    assert all(len(y.unique()) > 20 for y in expected)
    torch.testing.assert_close(arm.outputs(ours, inputs), expected, rtol=0, atol=0)


def assert_twice_as_fast_as_reported(stock, ours, report, spec):
    before, after = arm.figures(stock, spec), arm.figures(ours, spec)
    assert after["cycles"] < before["cycles"] / 2 and after["memory"] <= 1.1 * before["memory"]
    assert (after["partitions"], after["cpu_ops"]) == (before["partitions"], before["cpu_ops"])
    for said, found in ((report.target.before, before), (report.target.after, after)):
        figures = [found[name] for name in ("cycles", "partitions", "cpu_ops")]
        assert [said.cost, said.partitions, said.ops_off_device] == figures
        assert said.peak_memory == pytest.approx(found["memory"], abs=16)


@pytest.mark.long
def test_each_rule_for_convolutions_is_used_on_u85_and_changes_no_bit():
    program, inputs = prepared(
        U85,
        pixel_shuffle(),
        patches(),
        (nn.Conv2d(2, 8, (3, 8), (1, 8), padding=(1, 0)), (1, 2, 12, 64)),
        (Layers(shuffled, nn.Conv2d(48, 5, 3)), (1, 48, 12, 12)),
    )
    stock, ours, report = lowered_alike(program, inputs, U85)
    assert_twice_as_fast_as_reported(stock, ours, report, U85)
    names = ["absorb_before_convolution", "absorb_after_convolution", "convolve_patches"]
    assert [name for name in [*names, "convolve_patch_rows"] if not report.rules[name].kept] == []


def test_products_and_reductions_move_on_u85_and_change_no_bit():
    program, inputs = prepared(
        U85,
        (Layers(heads, nn.Linear(16, 64)), (4, 8, 16)),
        (Layers(lambda x: x.amax(-1)), (16, 32, 16)),
        (Layers(lambda x: x * x), (4, 16, 16)),
    )
    stock, ours, report = lowered_alike(program, inputs, U85)
    assert_twice_as_fast_as_reported(stock, ours, report, U85)
    assert report.rules["reduce_columns"].kept and report.rules["rescale_each_factor"].kept


def test_u55_gains_too():
    stock, ours, report = lowered_alike(*prepared(U55, pixel_shuffle(), patches()), U55)
    assert_twice_as_fast_as_reported(stock, ours, report, U55)


def test_slices_pads_tiles_and_tables_take_a_channels_last_layout():
    case = Layers(cut_and_joined, nn.Conv2d(3, 8, 1), nn.Conv2d(12, 4, 1)), (1, 3, 12, 12)
    *_, report = lowered_alike(*prepared(U85, case), U85)
    assert all(p.producer == "input" or p.consumers == ("output",) for p in report.remaining)
    assert report.target.after.cost < report.target.before.cost


def test_sums_in_48_bits_keep_their_type(caplog):
    config = get_symmetric_a16w8_quantization_config()
    *_, report = lowered_alike(*prepared(U85, pixel_shuffle(), config=config), U85)
    assert report.target.after.cost < report.target.before.cost
    assert [record for record in caplog.records if record.name == "rewrite_engine"] == []


def test_freed_edges_leave_no_transpose_and_the_report_says_how_to_feed_the_model(convolution):
    program, x, stock = convolution
    ours = arm.for_device(rewrite_and_lower, program, U85, free_inputs=[0], free_outputs=[0])
    report = ours.rewrite_reports["forward"]
    assert "input 0: pass x.permute(0, 2, 3, 1).contiguous() in place of x" in str(report)
    assert "output 0: y.permute(0, 3, 1, 2) is what the model gave before" in str(report)
    (y,) = arm.outputs(ours.exported_program(), [nhwc(x)])
    assert torch.equal(nchw(y), arm.outputs(stock, [x])[0])
    assert report.after.permutes == 0
    assert report.target.before.cost == arm.figures(stock, U85)["cycles"]
    assert report.target.after.cost == arm.figures(ours.exported_program(), U85)["cycles"]
    assert report.target.after.cost < report.target.before.cost / 2


def test_each_method_is_priced_for_its_own_device_and_the_registry_is_left_as_it_was():
    class Own(ExportPass):
        pass

    specs = {"a": EthosUCompileSpec("ethos-u85-1024"), "b": EthosUCompileSpec("ethos-u65-256")}
    programs = {name: small(spec)[0] for name, spec in specs.items()}
    partitioners = {name: [EthosUPartitioner(spec)] for name, spec in specs.items()}
    attributes = dict(vars(partitioners["a"][0]))
    arm_pass_manager.register_pass_insertions_after(EnsureUniqueOutputNodesPass, [own := Own()])
    try:
        lowered = arm.lowered_to_tosa(rewrite_and_lower, programs, partitioner=partitioners)
        left = dict(arm_pass_manager._registered_pass_insertions)
    finally:
        arm_pass_manager.clear_registered_pass_insertions()
    assert left == {EnsureUniqueOutputNodesPass: arm_pass_manager.PassInsertions([], [own])}
    assert vars(partitioners["a"][0]) == attributes
    for name, spec in specs.items():
        target = lowered.rewrite_reports[name].target
        assert target.name == spec.target
        assert target.after.cost == arm.figures(lowered.exported_program(name), spec)["cycles"]


def test_the_registry_is_left_empty_when_lowering_fails(convolution):
    def failing(module):
        raise ZeroDivisionError

    with pytest.raises(Exception, match="failing"):
        rewrite_and_lower(convolution[0], [failing], [EthosUPartitioner(U85)])
    assert not arm_pass_manager._registered_pass_insertions


def test_a_result_that_vela_finds_slower_is_not_taken(convolution):
    program, _, stock = convolution

    def in_favour_of_the_worst(term):
        return {"permute": 1 + (term.rank != 2), "view": 0}.get(term.name)

    ours = arm.for_device(rewrite_and_lower, program, U85, cost=in_favour_of_the_worst)
    report = ours.rewrite_reports["forward"]
    assert arm.figures(ours.exported_program(), U85) == arm.figures(stock, U85)
    assert report.target.after == report.target.before and not report.optimal


def test_a_faster_result_that_needs_too_much_memory_is_not_taken(convolution, monkeypatch):
    monkeypatch.setattr(ethos, "MEMORY_GROWTH", 0.1)
    report = arm.for_device(rewrite_and_lower, convolution[0], U85).rewrite_reports["forward"]
    assert report.target.after == report.target.before and not report.optimal


def test_the_report_gives_the_partitioners_reason_for_an_op_on_the_cpu():
    case = Layers(lambda x, conv: conv(x).sort(-1).values, nn.Conv2d(3, 4, 1)), (1, 3, 16, 16)
    lowered = rewrite_and_lower(prepared(U85, case)[0], partitioner=[EthosUPartitioner(U85)])
    after = lowered.rewrite_reports["forward"].target.after
    assert "Not included" in {entry.op: entry.reason for entry in after.off_device}["sort"]


def test_the_pass_works_in_the_middle_of_arms_pass_list():
    def residual(x, first, last):
        return last((y := first(x)) + y.tanh())

    case = Layers(residual, nn.Conv2d(3, 8, 1), nn.Conv2d(8, 4, 1)), (1, 3, 12, 10)
    program, inputs = prepared(U85, case)
    stock = arm.for_device(to_edge_transform_and_lower, program, U85)
    rewrite = RewritePass()
    arm_pass_manager.register_pass_insertions_before(PropagateViewCopyPermuteDownPass, [rewrite])
    try:
        ours = arm.for_device(to_edge_transform_and_lower, program, U85)
    finally:
        arm_pass_manager.clear_registered_pass_insertions()
    assert_same_outputs(ours.exported_program(), stock.exported_program(), inputs)
    assert (rewrite.report.before.permutes, rewrite.report.after.permutes) == (4, 2)

"""Real architectures, in the edge dialect."""

import pytest

from benchmarks.measure import disagreement, run
from benchmarks.models import load
from rewrite_engine import optimize


def counts_after(name, form, rules=None):
    """What running the optimized model moves, once it has given the same outputs."""
    program, inputs = load(name, form)
    expected, before = run(program, inputs)
    result = optimize(program, rules=rules)
    outputs, after = run(result.model, inputs)
    assert disagreement(outputs, expected) == ""
    assert (result.report.stop_reason, result.report.optimal) == ("saturated", True)
    for census, counted in ((result.report.before, before), (result.report.after, after)):
        for figure in ("permutes", "permuted_bytes", "moved_bytes"):
            assert getattr(census, figure) == getattr(counted, figure), figure
    assert [left for left in result.report.remaining if not left.has_cause] == []
    assert after.other_bytes <= before.other_bytes
    return before, after


@pytest.mark.parametrize(
    "name",
    ["resnet18", "mobilenet_v3_small", "efficientnet_b0", "squeezenet1_1", "convnext_tiny"],
)
def test_a_channels_last_network_keeps_only_its_inputs_permute(name):
    assert counts_after(name, "nhwc")[1].permutes == 1


def test_swins_window_partitions_merge_into_its_attention_permutes():
    before, after = counts_after("swin_t", "nhwc")
    assert after.permuted_bytes < 0.6 * before.permuted_bytes


@pytest.mark.parametrize(("rules", "a_layer"), [(None, 4), (["layout", "matmul"], 3)])
def test_bert(rules, a_layer):
    assert counts_after("bert", "native", rules)[1].permutes == 4 * a_layer

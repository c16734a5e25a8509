"""The descriptions of ops.rules, held against samples that this project did not write."""

import os
from random import Random

import pytest
import torch
from opinfo_samples import cases_of, run_case

from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.pytorch.check import RuleChecker
from rewrite_engine.frontends.pytorch.check.calls import TorchCalls
from rewrite_engine.frontends.pytorch.ops import schemas, spelling

RULES = rule_set("layout")
pytestmark = pytest.mark.fuzz

IS_LONG = "FUZZ_EXAMPLES" in os.environ
CASES_PER_OP = int(os.environ.get("FUZZ_EXAMPLES", 2))

DESCRIBED = [
    op for op in TorchCalls.members("described", RULES) if op not in {*spelling.RESPELLED, "clone"}
]
POINTWISE = sorted(set(TorchCalls.members("pointwise", RULES)).intersection(DESCRIBED))
OTHERS = sorted(set(DESCRIBED) - set(POINTWISE))
CHOSEN = DESCRIBED if IS_LONG else Random(0).sample(OTHERS, 35) + Random(0).sample(POINTWISE, 10)
MOVEMENT = [rule for rule in RULES.rules if "described" in repr(rule.roots)]

# The samples of these have no axes to spare, or too few rows to shuffle.
NOTHING_TO_MOVE = {"mm", "addmm", "layer_norm", "native_layer_norm", "rms_norm"}
NOTHING_TO_MOVE |= {"reflection_pad3d", "replication_pad3d", "group_norm", "native_group_norm"}


@pytest.mark.parametrize("name", sorted(CHOSEN))
def test_a_change_of_layout_and_its_inverse_cancel_across_the_op(name, record_property):
    tried = removed = 0
    for case in cases_of(name):
        removed += run_case(case)
        tried += 1
        if tried >= CASES_PER_OP and (removed or name in NOTHING_TO_MOVE):
            break
    record_property("cases", tried)
    record_property("removed", removed)
    if tried and name not in NOTHING_TO_MOVE:
        assert removed, f"a permute was left in all {tried} cases"
    elif name == "native_group_norm":
        pytest.skip("its sizes are arguments, which `check` seldom draws to fit")
    elif name not in POINTWISE:
        verdict = RuleChecker(RULES, seed=0, instances=20).verdict(MOVEMENT, only=[name])
        assert verdict.status == "passed", verdict.detail
    else:
        pytest.skip("PyTorch has no sample of this op with two axes")


def core_ops():
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, variant = rest.partition(".")
        op = namespace == "aten" and getattr(schemas.packet(name), variant or "default", None)
        if op and torch.Tag.core in op.tags:
            yield op


def test_every_core_op_is_described_or_fixed_or_respelled():
    names = {spelling.plain_name(schemas.name_of(op)) for op in core_ops()}
    assert len(names) > 100
    accounted = {*DESCRIBED, *RULES.descriptions, *spelling.RESPELLED}
    assert sorted(names - accounted) == []

"""A user's rule or function comes before a built-in one of the same name."""

import pytest
import torch
from processes import python
from rule_helpers import run, traced, write
from typer.testing import CliRunner

from rewrite_engine import OpPattern, Rule, RuleError, Var, check, explain, register
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.cli.commands import app
from rewrite_engine.frontends.executorch import RewritePass
from rewrite_engine.frontends.pytorch.ops.dialect import TorchDialect
from rewrite_engine.language.loader import Loader
from rewrite_engine.language.rule import RuleSet

pytestmark = pytest.mark.usefixtures("own_registry")

x = Var("x")
MINE = "rule silu: neg(neg(x)) => x\n"
AS_OBJECT = Rule("silu", OpPattern("neg", OpPattern("neg", x)), x)


def gated(x):
    return (x * x.sigmoid()).neg().neg().sin()


ORDERS = {
    "file last": lambda file: ["fusion", file(MINE)],
    "file first": lambda file: [file(MINE), "fusion"],
    "include first": lambda file: [file(f'include "fusion" {MINE}')],
    "include last": lambda file: [file(f'{MINE} include "fusion"')],
    "object last": lambda _: ["fusion", AS_OBJECT],
    "object first": lambda _: [AS_OBJECT, "fusion"],
}


@pytest.mark.parametrize("order", ORDERS)
def test_a_rule_takes_the_place_of_a_built_in_one(tmp_path, order):
    graph, report = run(ORDERS[order](lambda text: write(tmp_path, text)), gated)
    assert graph == "sin(mul(x, sigmoid(x)))"
    assert report.rules["silu"].outcome == "kept" and "gelu" in report.rules
    assert run("fusion", gated).graph == "sin(neg(neg(silu(x))))"


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(("theirs", "mine", "count"), [("<=>", "=>", 1), ("=>", "<=>", 2)])
def test_both_directions_go_and_come(tmp_path, step, theirs, mine, count):
    (folder := tmp_path / "built_in").mkdir()
    own = write(tmp_path, f"rule r: neg(sin(x)) {mine} sin(neg(x))")
    loader = Loader(rules := RuleSet(), TorchDialect(rules), {}, folder)
    for path in [write(folder, f"rule r: neg(tan(x)) {theirs} tan(neg(x))"), own][::step]:
        loader.add_file(path)
    assert [rule.location.file for rule in rules.rules] == [str(own)] * count


@pytest.mark.parametrize("place", range(3))
def test_two_rules_of_a_user_cannot_share_a_built_in_name(tmp_path, place):
    rules = [write(tmp_path, MINE), AS_OBJECT]
    rules.insert(place, "fusion")
    with pytest.raises(RuleError, match=r"already a rule `silu` at .*mine\.rules:1:1"):
        rule_set(rules)


def test_the_rules_that_a_pass_adds_give_way_too(tmp_path):
    from torch.ao.quantization.fx import _decomposed  # noqa: F401

    def quantised(x):
        ops, scheme = torch.ops.quantized_decomposed, (0.1, 0, -128, 127, torch.int8)
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x.neg().neg(), *scheme), *scheme)

    outcomes = []
    for rules in ([], [write(tmp_path, MINE.replace("silu", "regroup_permute"))]):
        (rewrite := RewritePass(rules=rules))(traced(quantised, torch.randn(3)))
        outcomes.append(rewrite.report.rules["regroup_permute"].outcome)
    assert outcomes == ["never matched", "kept"]


def test_check_explain_and_the_listing_mean_the_users_rule(tmp_path):
    path = write(tmp_path, 'include "fusion"\nrule silu: neg(x) => x')
    verdicts = check(path, instances=5).verdicts
    assert list(verdicts) == ["silu"] and verdicts["silu"].status == "unsound"
    assert verdicts["silu"].location.file == str(path)
    silu = traced(lambda x: x * x.sigmoid(), torch.randn(3))
    assert explain(silu, rule="silu", rules=path).outcome == "never matched"
    for names in (["fusion", str(path)], [str(path), "fusion"]):
        listed = CliRunner().invoke(app, ["rules", *names]).output
        assert listed.count("rule silu:") == 1 and "rule silu: neg(x) => x" in listed


def test_a_function_is_the_users_in_their_files_only(tmp_path):
    path = write(tmp_path, 'include "layout" rule r: neg(neg(x)) => x if compose(x) == 7')
    for name in ("compose", "shape", "rank", "is_identity", "bytes", "numel"):
        register(name=name)(lambda x: 7)
    assert run(path, lambda x: x.t().neg().neg().sin().t()).graph == "sin(x)"


@pytest.mark.parametrize("is_file", [True, False])
def test_a_derived_property_is_the_users(tmp_path, is_file):
    rule = Rule("r", OpPattern("neg", OpPattern("neg", x), rank=7), x)
    rules = write(tmp_path, "rule r: neg(neg(x), rank=7) => x") if is_file else rule
    assert run(rules, lambda x: x.neg().neg().sin()).graph == "sin(neg(neg(x)))"
    register(name="rank")(lambda term: 7)
    assert run(rules, lambda x: x.neg().neg().sin()).graph == "sin(x)"


def test_a_built_in_file_keeps_its_derived_property(tmp_path):
    register(name="rank")(lambda term: 7)
    loader = Loader(rules := RuleSet(), TorchDialect(rules), {}, tmp_path)
    loader.add_file(write(tmp_path, "rule r: neg(neg(x), rank=2) => x"))
    assert rules.rules[0].roots[0].properties["rank"](1.0) == 0


def test_a_name_may_be_that_of_an_op_if_a_built_in_function_has_it(tmp_path):
    register(name="numel")(lambda x: 7)
    register(name="dtype")(lambda x: "mine")
    path = write(tmp_path, 'rule r: neg(neg(x)) => x if numel(x) == 7 and dtype(x) == "mine"')
    assert run(path, lambda x: x.neg().neg().sin()).graph == "sin(x)"


def test_a_function_registered_before_the_built_in_ones_are_imported(tmp_path):
    path = write(tmp_path, 'include "layout" rule r: neg(neg(x)) => x if shape(x) == "mine"')
    script = f"""
import sys, torch, rewrite_engine
rewrite_engine.register(name="shape")(lambda x: "mine")
assert "rewrite_engine.rules" not in sys.modules
model = torch.fx.symbolic_trace(lambda x: x.t().neg().neg().sin().t())
print(rewrite_engine.optimize(model, torch.randn(2, 3), rules={str(path)!r}).model.code)
"""
    done = python("-c", script)
    assert "sin" in done.stdout and "neg" not in done.stdout, done.stderr

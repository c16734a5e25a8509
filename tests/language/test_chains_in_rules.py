"""Optional and repeated steps, over e-classes."""

import pytest
import torch
from rule_helpers import run, write

from rewrite_engine import OpPattern, OpStep, Rule, RuleError, Var

aten = torch.ops.aten
x = Var("x")


def even(*steps, **options):
    """cos(±x) = cos(x), whatever steps change the sign."""
    chain = OpPattern.chain(OpPattern("sin", x).named("s"), steps, **options)
    return Rule("r", OpPattern("cos", chain), OpPattern("cos", Var("s")))


def negated(count):
    def function(x):
        x = x.sin()
        for _ in range(count):
            x = -x
        return x.cos()

    return function


@pytest.mark.parametrize("spelling", ["file", "python"])
@pytest.mark.parametrize(
    ("mark", "count", "fires"),
    [("?", 1, True), ("?", 2, False), ("*", 1, True), ("*", 8, True), ("*", 9, False)],
)
def test_optional_and_repeated_steps(tmp_path, spelling, mark, count, fires):
    rule = even(OpStep("neg", optional=mark == "?", repeat=mark == "*"))
    if spelling == "file":
        rule = write(tmp_path, f"rule r: cos(neg{mark}(sin(x) as s)) => cos(s)")
    assert run(rule, negated(count)).graph.count("neg") == (0 if fires else count)


@pytest.mark.parametrize("mark", ["?", "*"])
def test_a_step_may_be_absent(tmp_path, mark):
    rules = write(tmp_path, f"rule r: cos(neg{mark}(abs(x))) => cos(x)")
    assert run(rules, lambda x: x.abs().cos()).graph == "cos(x)"


def test_a_repeated_step_may_mix_ops(tmp_path):
    rules = write(tmp_path, "rule r: cos((neg | abs)*(x)) => cos(x)")
    assert run(rules, lambda x: x.sin().neg().abs().neg().cos()).graph == "cos(sin(x))"


def test_each_link_of_a_repeated_step_has_its_own_wildcards(tmp_path):
    rules = write(tmp_path, "rule r: sum(flip*(x, _)) => sum(x)")
    assert "flip" not in run(rules, lambda x: x.flip(0).flip(1).sum()).graph


def test_the_name_of_a_skipped_step_is_its_operand(tmp_path):
    rules = write(tmp_path, "rule r: mul(neg?(x) as y, sigmoid(y)) => silu(y)")
    assert run(rules, lambda x: (-x) * (-x).sigmoid()).graph == "silu(neg(x))"
    assert run(rules, lambda x: x * x.sigmoid()).graph == "silu(x)"
    assert run(rules, lambda x, y: x * y.sigmoid(), (2,), (2,)).graph == "mul(x, sigmoid(y))"


def test_a_skipped_step_over_an_op_may_be_named_twice(tmp_path):
    rules = write(tmp_path, "rule r: mul(neg?(abs?(sin(x)) as a) as y, sigmoid(y)) => silu(y)")
    assert run(rules, lambda x: x.sin() * x.sin().sigmoid()).graph == "silu(sin(x))"


def test_the_parameters_of_a_skipped_step_are_none(tmp_path):
    rules = write(tmp_path, "rule r: neg(mul?(neg(x), c)) => mul(x, otherwise(c, 1))")
    assert run(rules, lambda x: -(-x * 3)).graph == "mul(x, 3)"
    assert run(rules, lambda x: x.neg().neg()).graph == "mul(x, 1)"


def test_a_step_that_may_be_skipped_cannot_be_built_again(tmp_path):
    rules = write(tmp_path, "rule r: neg(mul?(neg(x), c) as f) => f(x)")
    with pytest.raises(RuleError, match="`f` may be skipped"):
        run(rules, lambda x: x.neg().neg())


@pytest.mark.parametrize("is_required", [True, False])
@pytest.mark.parametrize("spelling", ["file", "pattern", "step"])
@pytest.mark.parametrize("other", [lambda y: y, lambda y: y.exp()], ids=["output", "op"])
def test_single_user(tmp_path, spelling, is_required, other):
    text = f"replace r: cos(neg(x, single_user={is_required})) => cos(x)"
    inner = {
        "pattern": OpPattern("neg", x, single_user=is_required),
        "step": OpPattern.chain(x, [OpStep(aten.neg.default, require_single_user=is_required)]),
    }
    rule = write(tmp_path, text)
    if spelling != "file":
        rule = Rule("r", OpPattern("cos", inner[spelling]), OpPattern("cos", x), replace=True)
    assert run(rule, lambda x: x.neg().cos()).graph == "cos(x)"
    shared = run(rule, lambda x: ((y := -x).cos(), other(y))).graph
    assert shared.startswith("cos(neg(x))" if is_required else "cos(x)")


def test_a_chain_ends_on_a_cycle(tmp_path):
    rules = write(tmp_path, "rule twice: neg(neg(x)) => x  rule r: cos(neg*(x)) => cos(x)")
    graph, report = run(rules, negated(5))
    assert (graph, report.stop_reason) == ("cos(sin(x))", "saturated")


def test_a_step_with_a_predicate():
    rule = even(OpStep(predicate=lambda term: term.name in ("neg", "abs"), repeat=True))
    assert run(rule, lambda x: x.sin().neg().abs().cos()).graph == "cos(sin(x))"
    assert run(rule, lambda x: x.sin().exp().cos()).graph == "cos(exp(sin(x)))"


@pytest.mark.parametrize(
    ("step", "fires"),
    [
        (OpStep("add", arg_index=1, nargs=2, kwargs={"alpha"}), True),
        (OpStep("add", arg_index=-1, nargs=(2, 2), kwargs={"alpha"}), True),
        (OpStep("add", arg_index=1, nargs=2), False),
        (OpStep("add", arg_index=0, kwargs={"alpha"}), False),
        (OpStep("add", arg_index=1, nargs=3, kwargs={"alpha"}), False),
        (OpStep("add", arg_index=2, kwargs={"alpha"}), False),
    ],
)
def test_arguments_of_a_step(step, fires):
    graph = run(even(step), lambda x: torch.zeros(3).add(x.sin(), alpha=-1).cos()).graph
    assert (graph == "cos(sin(x))") == fires


def test_entries_are_those_of_walk_back():
    seen = []
    steps = [OpStep("cos"), OpStep("abs", optional=True), OpStep("neg", repeat=True), OpStep("sin")]
    chain = OpPattern.chain(x, steps, "links")
    run(Rule("r", chain, lambda links: seen.append(links)), negated(2))
    ((first, skipped, repeated, last),) = seen
    assert (first.name, skipped, last.name) == ("cos", None, "sin")
    assert [link.name for link in repeated] == ["neg", "neg"]


def test_a_step_may_name_another_spelling():
    chain = OpPattern.chain(x, [OpStep(aten.transpose.int), OpStep(aten.view_copy.default)])
    rule = Rule("r", OpPattern("amax", chain, [0, 1]), OpPattern("amax", x), replace=True)
    assert run(rule, lambda x: x.view(3, 2).t().amax((0, 1)), (6,)).graph == "amax(x, [0])"


@pytest.mark.parametrize(
    ("steps", "complaint"),
    [
        ([OpStep("nge")], "unknown op.*`nge`"),
        ([OpStep("neg", repeat=True)] * 3, "over 256 patterns"),
        (["neg"], "OpStep"),
    ],
)
def test_a_malformed_chain_is_refused(steps, complaint):
    with pytest.raises(RuleError, match=complaint):
        run(even(*steps), negated(1))

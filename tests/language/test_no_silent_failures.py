"""A rule does what it says, or is refused with the cause."""

import pytest
import torch
from rule_helpers import run, traced, write

from rewrite_engine import RuleError, check, optimize


@pytest.fixture
def applied(tmp_path):
    return lambda text, *args, **options: run(write(tmp_path, text), *args, **options)


@pytest.mark.parametrize(
    ("text", "function", "expected"),
    [
        (
            "replace r: view(x, [n, 1, m]) => unsqueeze(x, 1)  if [n, m] == shape(x)",
            lambda x: x.sin().view(2, 1, 3).cos(),
            "cos(unsqueeze(sin(x), 1))",
        ),
        (
            "replace r: permute(x, [1, 0]) => t(x)",
            lambda x: x.permute(1, 0).cos(),
            "cos(t(x))",
        ),
        ("replace r: exp(x) => abs(exp(x))", lambda x: x.exp().exp(), "abs(exp(abs(exp(x))))"),
        ("replace r: exp(x) as y => abs(y)", lambda x: x.exp().sin(), "sin(abs(exp(x)))"),
        ("replace r: cos(x) => cos(neg(x))", lambda x: x.cos().cos(), "cos(neg(cos(neg(x))))"),
        (
            "replace r: cos(x) => cos(neg(x))  if len(readers(x)) == 1",
            lambda x: x.cos().sin(),
            "sin(cos(neg(x)))",
        ),
        (
            "replace r: mul(x, a), mul(x, b) => neg(mul(x, -a)), neg(mul(x, -b))  if a > 0 < b",
            lambda x: x * 2,
            "mul(x, 2)",
        ),
        (
            "rule r: minimum(a, b) => a  if a == b",
            lambda x: torch.minimum(y := x.sin(), y) + torch.minimum(x, y),
            "add(sin(x), minimum(x, sin(x)))",
        ),
        (
            "rule r: clamp_min(clamp_min(x, a), b) => clamp_min(x, max(a, b))",
            lambda x: x.clamp_min(0.5).clamp_min(0.25),
            "clamp_min(x, 0.5)",
        ),
        ("rule r: sum(neg(neg(x))) => sum(x)", lambda x: x.neg().neg().sum(), "sum(x, [0, 1])"),
        ("replace r: amax(x) => max(x)", lambda x: x.amax(), "max(x)"),
    ],
)
def test_it_applies_once_and_as_written(applied, text, function, expected):
    found = applied(text, function)
    assert (found.graph, found.report.stop_reason) == (expected, "saturated")


def test_range_is_still_the_op_where_a_tensor_is_needed(applied):
    found = applied(
        "replace r: add(x, arange(n, ...)) => add(x, range(0, n - 1))",
        lambda x: x + torch.arange(3.0),
        fold_constants=False,
    )
    assert found.graph.startswith("add(x, range(0, 2.0")


def test_a_replacement_that_never_ends_is_named(applied):
    with pytest.raises(RuleError, match=r"rule r: .* 256 outputs"):
        applied("replace r: roll(x, [n], d) => roll(x, [n + 3], d)", lambda x: x.roll(1, 1))


def test_a_rule_that_merges_two_values_is_kept(applied):
    found = applied("rule r: mul(x, x) => pow(x, 2)", lambda x: (x * x).sin() + x**2)
    assert found.report.rules["r"].outcome == "kept"


def test_an_overload_can_be_chosen_and_asked_for(tmp_path):
    text = "replace r: mul.Tensor(x, n) => mul.Scalar(x, n)  if not is_tensor(n)"
    module = optimize(traced(lambda x: x * 2, torch.ones(2)), rules=write(tmp_path, text)).model
    assert [n.target for n in module.graph.nodes][1] is torch.ops.aten.mul.Scalar


def test_check_finds_no_graph_for_a_rule_that_none_can_match(tmp_path):
    text = "rule r: cat([relu(x) for x in xs], d) => cat(xs, d)  if len(xs) == 0"
    assert check(write(tmp_path, text), instances=1).verdicts["r"].status == "untested"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fixed mean if dim == 3", r"compares a list with a number; write `dim == \[3\]`"),
        ("rule r: add(x, y) => x if x == 0", r"compares a tensor with a number; write `number"),
        ("op cumsum(self: tensor)", "give `dim` of `cumsum` a role"),
        ("op sum(self: tensor)", "give `dim` of `sum` a role"),
        ("op diagonal(self: tensor, dim1: axis)", "give `dim2` of `diagonal` a role"),
        ("rule r: neg(split(x, 2)) => x", "has several results"),
        ("rule r: cat(neg(x)) => x", "gives one tensor, where a list is needed"),
        ("rule r: neg(x) => neg.Tensor(x)", "has no overload `Tensor`"),
        ("rule r: neg(x) => x y", r"expected a clause \(`if`, `where` or `given`\) or a new"),
        ("rule r: cat([neg(y) for x in xs]) => y", "`x` is not in the pattern"),
        ("rule r: cat([neg(x) for x in f(xs)]) => x", "a list pattern ends in"),
        ("rule r: cat([neg(x) for x in xs]) => x", "`x` is not bound"),
        ("rule r: [neg(x) as f for x in xs] => xs", "no two siblings are one `f`"),
        ("rule r: [neg(x) for x in xs], abs(y) => xs, y", "siblings are one list"),
        ("rule r: neg(x) => x given not x", "`given not` takes an op"),
        ("rule r: weight(x) => x", "takes only derived properties"),
        ("pattern relu(x) = neg(x)", "`relu` is an op"),
        ("pattern p(x) = p(x)", "unknown op `p`"),
        ("pattern p(x) = neg(x) rule r: p(x, y) => x", r"write `p\(x\)`"),
        ("rule r: neg(x) or abs(y) => x", "`x` is not bound"),
        ("phase 1.5", "a phase is an integer"),
        ("rule r: cat([" + "neg(x) or abs(x), " * 9 + "]) => x", "over 256 alternatives"),
        (
            "pattern p0(x) = neg(x)"
            + "".join(f" pattern p{n + 1}(x) = p{n}(p{n}(x))" for n in range(30)),
            "written out, this",
        ),
    ],
)
def test_what_can_mean_nothing_is_refused_at_its_place(applied, text, message):
    with pytest.raises(RuleError, match=message) as refusal:
        applied(text, torch.neg)
    assert refusal.value.location.line == 1


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("len(x) == 2", "'tensor' has no len"),
        ("len(range(10 ** 9))", "1,048,576 items at most"),
        ("len([0] * 10 ** 9)", "1,048,576 items at most"),
        ("[0 for a in range(2000) for b in range(2000) if a < 0]", "1,048,576 items at most"),
        ("9 ** 9 ** 9", "4,096 bits at most"),
    ],
)
def test_a_condition_that_cannot_be_worked_out_names_the_cause(applied, condition, message):
    with pytest.raises(RuleError, match=f"rule r: at node `neg`.*{message}"):
        applied(f"rule r: neg(x) => x  if {condition}", torch.neg)

"""`explain`: the nearest misses, the costs of a match that lost, and where a rule was kept."""

import re

import pytest
import torch
from rule_helpers import traced, write
from torch import nn

from rewrite_engine import Limits, OpPattern, OpStep, OptionError, Rule, Var, explain

x = Var("x")


def explained(function, rule, *shapes, **options):
    inputs = [torch.randn(shape) for shape in shapes or [(4, 4)]]
    return explain(traced(function, *inputs), rule=rule, **options)


def says(explanation, *lines):
    return "\n".join(lines) in re.sub(r"(?m)^ +| (?= )", "", str(explanation))


class Norm(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(self, x):
        squares = x.pow(2) if self.axis is not None else x.abs()
        variance = squares.mean(self.axis or 0, keepdim=True)
        return x * torch.rsqrt(variance + 1e-6) * x.sin()


def test_the_nearest_miss_comes_first_with_the_line_at_fault():
    explanation = explain(Norm(None), torch.randn(4, 4), rule="rms_norm")
    assert (explanation.rule, explanation.outcome) == ("rms_norm", "never matched")
    first = str(explanation).split("\n  at ")[1]
    assert says(first, "expected `pow`", "found `abs(self=float32[4, 4])`")
    assert re.search(r"test_explain.py:\d+: squares = ", first)


def test_a_failed_condition_shows_its_values():
    explanation = explain(Norm(0), torch.randn(4, 4), rule="rms_norm")
    assert says(explanation, "expected `axes == [rank(x) - 1]`", "found `axes` is [0], ")


@pytest.mark.parametrize(
    ("rule", "function", "expected", "found"),
    [
        ("neg(abs(x)) => x", lambda x: -x, "`abs`", "the input `x_1`"),
        ("neg(abs(x)) => x", lambda x: -torch.rand_like(x), "`abs`", "the node that no rule may"),
        (
            "add(x, neg(y)) => x",
            lambda x: x.add(-x, alpha=2),
            "the default for `alpha`",
            "`alpha=2`",
        ),
        ("cumsum(x, -1) => x", lambda x: x.cumsum(0), "`dim=1` in `cumsum`", "`dim=0`"),
        ("sub(x, neg(y)) => x", lambda x: x - 1, "`neg`", "the literal `1`"),
        ("sub(x, x) => x", lambda x: x - x.sin(), "the same `x` in both", "`x_1` and `sin`"),
        ("sub(add(x, c), c) => x", lambda x: x + 1 - 2, "the same `c` in both", "2 and 1"),
        (
            "neg(sin(x, single_user=True)) => x",
            lambda x: -(y := x.sin()) + y,
            "a single",
            "2 users",
        ),
        ("neg(x) => x given sin(x)", lambda x: -x, "`sin` with the same `x`", "none"),
        ("neg(x, rank=3) => x", lambda x: -x, "`rank=3`", "`rank=2`"),
        ("cat([a, b]) => a", lambda x: torch.cat([x, x, x]), "`tensors=[a, b]`", "`tensors=["),
        ("neg(x) => x if number(x) > 0", lambda x: -x, "`number(x) > 0`", "`number(x)` has no"),
        ("neg(x) => mul(x, number(x))", lambda x: -x, "a term from", "that it declined"),
        ("neg(x) => x", lambda x: x.sin().sin().cos(), "`neg`", "only sin (2), cos (1)"),
    ],
)
def test_expected_against_found(tmp_path, rule, function, expected, found):
    explanation = explained(function, "r", rules=write(tmp_path, f"rule r: {rule}"))
    assert explanation.outcome == "never matched"
    assert says(explanation, f"expected {expected}") and says(explanation, f"found {found}")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (OpPattern("add", Var("x", dtype="int8"), Var("_"), ...), "Var(x, dtype=int8)"),
        (OpPattern.chain(x, [OpStep("add")]), "kwargs=[]"),
    ],
)
def test_misses_of_python_rules(pattern, expected):
    explanation = explained(lambda x: x.add(x, alpha=2), "r", rules=Rule("r", pattern, x))
    assert expected in str(explanation)


def test_a_match_that_costs_more():
    def cost(term):
        return {"silu": 5000, "mul": 100, "sigmoid": 200}.get(term.name)

    explanation = explained(lambda x: x * x.sigmoid(), "silu", cost=cost)
    assert explanation.outcome == "matched, not chosen"
    bill = "removes mul 100 + sigmoid 200 = 300", "adds silu 5,000", "so the output costs more"
    assert says(explanation, *bill)


def test_a_match_whose_parts_are_needed_anyway():
    def cost(term):
        return {"silu": 150, "mul": 100, "sigmoid": 200}.get(term.name)

    explanation = explained(lambda x: (x * (y := x.sigmoid()), y), "silu", cost=cost)
    assert says(explanation, "removes mul 100", "adds silu 150", "leaves `sigmoid`, which other")


def test_a_match_with_a_forbidden_output(tmp_path):
    rules = ["fusion", write(tmp_path, "forbid silu(_)")]
    assert "forbidden" in str(explained(lambda x: x * x.sigmoid(), "silu", rules=rules))


def test_a_kept_rule_says_where():
    explanation = explained(lambda x: x * x.sigmoid() + x.cos() * x.cos().sigmoid(), "silu")
    assert explanation.outcome == "kept"
    assert says(explanation, "at `mul` (and 1 more like it)", "built `silu(self=float32[4, 4])`")


def test_a_match_that_only_other_rules_make_possible():
    explanation = explained(lambda x: x.t().relu().t(), "fuse_permutes")
    assert explanation.outcome != "never matched"


def test_a_limit_is_owned_up_to():
    explanation = explained(lambda x: x.t().t().sin(), "fuse_permutes", limits=Limits(iterations=0))
    assert "iteration_limit" in str(explanation)


def test_the_branches_of_a_cond_are_searched():
    class Branching(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x.cos(), lambda x: x * (-x).sigmoid(), (x,))

    explanation = explain(torch.export.export(Branching(), (torch.ones(2),)), rule="silu")
    assert says(explanation, "expected the same `x` in both places")


@pytest.mark.parametrize(
    ("rule", "rules", "complaint"),
    [
        ("rms_nrom", None, "did you mean `rms_norm`"),
        ("silu", ["layout"], "in the set `fusion`"),
        (3, None, "the name of a rule"),
    ],
)
def test_an_unknown_rule(rule, rules, complaint):
    with pytest.raises(OptionError, match=complaint):
        explained(lambda x: -x, rule, rules=rules)


def test_a_side_whose_op_the_model_lacks_is_named_first(tmp_path):
    path = write(tmp_path, "rule r: cosh(x) <=> abs(cosh(x))")
    explanation = explained(lambda x: x.cos().abs(), "r", rules=[path])
    assert says(explanation, "expected `cosh`", "found only cos (1), abs (1)", "", "Nearest misses")


@pytest.mark.parametrize("name", ["my_own", "mine.rules"])
def test_a_rule_whose_file_was_not_given(name):
    with pytest.raises(OptionError, match="file in `rules`"):
        explained(lambda x: -x, name)

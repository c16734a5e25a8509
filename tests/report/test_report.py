"""What the text report tells of what was left."""

import math

import torch
from graphs import captured

from rewrite_engine import Limits, OpPattern, Rule, Var, optimize


class Writes(torch.nn.Module):
    def forward(self, x):
        y = x.permute(0, 2, 1).clone()
        y[:, 0] += 1
        return y.permute(0, 2, 1).sin()


def test_a_write_that_holds_a_permute_is_named_and_the_advice_works():
    program = torch.export.export(Writes(), (torch.randn(2, 5, 8),))
    result = optimize(program)
    assert [bool(left.obstacle) for left in result.report.remaining] == [False, True]
    assert "written in place" in str(result.report)
    assert "written in place" in result.to_html()
    assert optimize(program.run_decompositions()).report.remaining == []


def test_a_forbidden_op_that_is_left_is_named():
    program = captured(lambda x: x.sin().cos(), torch.randn(3))
    result = optimize(program, cost=lambda term: math.inf if term.name == "cos" else None)
    assert result.report.forbidden == ["cos at node `cos`"]
    assert "forbidden   cos at node `cos`" in str(result.report)
    assert "cos at node `cos`" in result.to_html()


def test_a_users_rule_that_never_matched_is_listed_after_all_the_built_in_ones():
    own = Rule("my_rule", OpPattern("neg", OpPattern("neg", Var("x"))), Var("x"))
    program = captured(torch.relu, torch.randn(3))
    assert "my_rule" in str(optimize(program, rules=["layout", "matmul", "fusion", own]).report)


def test_no_bound_is_claimed_where_none_is_known():
    report = optimize(captured(torch.relu, torch.randn(3)), limits=Limits(seconds=0)).report
    assert (report.optimal, report.gap, report.extraction_gap) == (False, 1, 1)
    assert "a cheaper graph may exist" in str(report) and "optimal" not in str(report)

"""A permute that is left has a cause only if an op on each side of it needs a layout."""

import pytest
import torch
from graphs import optimized
from optimizing import Function

from rewrite_engine import Limits, optimize

X = torch.randn(4, 4, 4)


def causes(function, *inputs, **options):
    left = optimized(function, *inputs, **options).report.remaining
    return [(permute.producer, permute.consumers) for permute in left]


@pytest.mark.parametrize(
    "between", [torch.sin, lambda x: x.flip(0).cumsum(1), lambda x: x[None].cos()[0]]
)
def test_permutes_that_a_limit_left_have_no_cause(between):
    def function(x):
        return between(between(x.transpose(0, 1))).transpose(0, 1)

    assert causes(function, X) == []
    result = optimized(function, X, limits=Limits(iterations=0))
    left = result.report.to_dict()["remaining"]
    assert [(p["producer"], p["consumers"], p["has_cause"]) for p in left] == [
        ("input", (), False),
        ("", ("output",), False),
    ]
    assert "between input and no op that needs a layout: no cause found" in str(result.report)
    assert "2 with no cause found" in result.to_html()


def test_a_cause_is_found_however_far_it_is():
    def function(x):
        x = x.transpose(0, 1)
        for _ in range(70):
            x = x.sin()
        return torch.bmm(x, x)

    assert causes(function, X, limits=Limits(iterations=0)) == [("input", ("bmm",))]


def test_an_op_that_shares_the_layout_is_a_cause():
    def function(x):
        y = x.transpose(0, 1).sin()
        return torch.bmm(y, y), y.transpose(0, 2)

    found = causes(function, X, limits=Limits(iterations=0))
    assert found == [("input", ("bmm",)), ("bmm", ("output",))]


def test_a_view_that_two_permutes_cannot_meet_across_is_a_cause():
    found = causes(lambda x: x.t().reshape(2, 3).t(), torch.randn(2, 3))
    assert found == [("input", ("view",)), ("view", ("output",))]


def test_the_report_says_why_attention_keeps_its_permutes():
    def function(m, x):
        q = torch.nn.functional.linear(x, m.w).view(2, 5, 3, 4).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(q, q, q)

    result = optimize(Function(function, w=torch.randn(12, 6)), torch.randn(2, 5, 6))
    reason = "scaled_dot_product_attention needs the heads before the tokens"
    assert reason in str(result.report) and reason in result.to_html()
    assert result.report.to_dict()["needs"]["linear"] == "the features last"

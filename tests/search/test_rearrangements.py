"""An e-graph without views, and the rules that look for views and permutes in it all the same."""

import pytest
import torch
from graphs import nchw, nhwc, op_names, optimized
from rule_helpers import write

from rewrite_engine import RuleError, check, optimize
from rewrite_engine.api.rule_sets import rule_set

X = torch.randn(2, 3, 5, 4)


def with_rule(text, function, tmp_path, *inputs):
    path = write(tmp_path, f"version 1\nrule own:\n    {text}\n")
    return optimized(function, *inputs or [X], rules=["layout", path])


def test_views_add_no_enodes():
    def viewed(x):
        for shape in [(6, 20), (120,), (2, 60), (4, 5, 6), (2, 3, 5, 4)]:
            x = x.view(shape)
        return x.tril()

    assert optimized(viewed, X).report.enodes == optimized(lambda x: x.tril(), X).report.enodes


def test_chains_that_move_the_elements_alike_are_one_value():
    def function(x):
        return nchw(x).tril(), x.view(2, 15, 4).mT.reshape(2, 4, 3, 5).tril()

    result = optimized(function, X)
    assert (op_names(result.model).count("tril"), result.report.after.permutes) == (1, 1)


def test_a_chain_that_is_no_single_map_stays_two_and_still_cancels():
    def there(x):
        return x.t().reshape(2, 3).t()

    def and_back(x):
        return there(x).t().reshape(3, 2).t()

    assert optimized(there, torch.randn(2, 3)).report.after.permutes == 2
    assert optimized(and_back, torch.randn(2, 3)).report.after.permutes == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mT.tril(),
        lambda x: nchw(x).permute(0, 2, 1, 3).tril(),
        lambda x: x.view(6, 5, 4).mT.reshape(2, 3, 4, 5).tril(),
        lambda x: x.mT.neg().tril(),
    ],
    ids=["as given", "fused", "between views", "moved"],
)
def test_a_rule_that_names_permute_matches_however_that_came_about(function, tmp_path):
    rule = "tril(permute(x, [0, 1, 3, 2])) => permute(triu(x), [0, 1, 3, 2])\ncost triu(...) = 0"
    assert "triu" in op_names(with_rule(rule, function, tmp_path).model)


def test_a_rule_that_names_permute_matches_one_that_moves_nothing(tmp_path):
    rule = "tril(permute(x, [1, 0])) => permute(triu(x), [1, 0])\ncost triu(...) = 0"
    result = with_rule(rule, lambda x: x.t().tril(), tmp_path, torch.randn(1, 4))
    assert "triu" in op_names(result.model)


def test_a_rule_that_names_view_matches_two_views_as_one(tmp_path):
    rule = "tril(view(x, [6, 5, 4])) => view(tril(x), [6, 5, 4])  if shape(x) == [2, 3, 5, 4]\n"
    rule += "cost tril(x) = 0  if rank(x) == 4"
    result = with_rule(rule, lambda x: x.view(120).view(6, 5, 4).tril(), tmp_path)
    assert op_names(result.model) == ["tril", "view"]


@pytest.mark.parametrize(("shape", "count"), [((2, 3, 5, 4), 1), ((2, 3, 4, 5), 2)])
def test_a_pattern_does_not_match_through_a_view_that_it_does_not_name(shape, count, tmp_path):
    result = with_rule("tril(tril(x)) => tril(x)", lambda x: x.tril().view(shape).tril(), tmp_path)
    assert op_names(result.model).count("tril") == count


def test_a_variable_is_one_tensor_only_in_one_shape(tmp_path):
    def function(x):
        return x.view(4, 1) - x.view(1, 4)

    result = with_rule("sub(x, x) => zeros_like(x)", function, tmp_path, torch.randn(4))
    assert "sub" in op_names(result.model)


def test_a_users_rule_over_index_maps(tmp_path):
    rule = "sum(rearrange(x, _)) => sum(x)"
    result = with_rule(rule, lambda x: nhwc(x.view(6, 20).t().reshape(X.shape)).sum(), tmp_path)
    assert result.report.after.permutes == 0
    assert check([write(tmp_path, f"rule own: {rule}  if is_float(x)")], instances=10).ok


def test_a_rearrangement_has_the_shape_in_which_it_is_read(tmp_path):
    rule = "tril(rearrange(_, _) as y, 9) => y  if shape(y)[-1] <= 9"
    result = with_rule(rule, lambda x: (nchw(x).tril(9), nchw(x).flatten(2).tril(9)), tmp_path)
    assert op_names(result.model).count("tril") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rule r: sum(rearrange(x)) => sum(x)", r"write `rearrange\(x, m\)`"),
        ("replace r: sum(rearrange(x, _)) => sum(x)", "a replacement cannot match `rearrange`"),
    ],
)
def test_a_rearrangement_that_cannot_be_matched_is_refused(text, message, tmp_path):
    with pytest.raises(RuleError, match=message):
        rule_set([write(tmp_path, text)])


def test_a_users_family_may_be_called_rearrange(tmp_path):
    text = "family rearrange = flip | roll\nrule r: sum(rearrange(x, ...)) => sum(x)"
    result = optimized(lambda x: x.flip(0).sum(), X, rules=["layout", write(tmp_path, text)])
    assert op_names(result.model) == ["sum"]


def test_without_such_rules_views_and_permutes_are_left_alone():
    result = optimized(lambda x: nhwc(nchw(x)).reshape(6, 20).view(120), X, rules=[])
    assert optimize(result.model, rules=[]).report.after.permutes == 2
    assert op_names(result.model).count("view") == 2

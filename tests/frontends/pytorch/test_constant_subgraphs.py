"""What is priced as free is done ahead, and what cannot be is paid for."""

import pytest
import torch
import torch.nn.functional as F
from optimizing import Function, calls, checked, export, weight
from rule_helpers import write
from torch.fx.experimental.proxy_tensor import make_fx
from traffic import shuffle

from rewrite_engine import optimize


def positions(m, x):
    angles = torch.arange(x.shape[0])[:, None] * m.rates.exp()
    return x + torch.cat([angles.sin(), angles.cos()], 1) + torch.ones(x.shape).tril()


def stored(program):
    return sum(t.nbytes for t in (*program.state_dict.values(), *program.constants.values()))


def test_a_constant_subgraph_is_stored():
    x = torch.randn(5, 6)
    program = export(Function(positions, rates=torch.randn(3)), x)
    assert calls(checked(program, x).model) == ["add", "add"]


def test_a_graph_module_gets_attributes():
    x = torch.randn(5, 6)
    module = make_fx(Function(positions, rates=torch.randn(3)))(x)
    assert calls(checked(module, x).model) == ["add", "add"]


def test_work_on_a_weight_that_trains_stays_and_is_priced():
    x = torch.randn(5, 6)
    frozen, trained = (
        optimize(export(Function(positions, rates=rates), x))
        for rates in (torch.ones(3), weight(3))
    )
    assert "exp" in calls(trained.model) and "tril" not in calls(trained.model)
    assert trained.report.after.cost > frozen.report.after.cost


def test_a_constant_past_the_bound_is_priced_and_not_stored():
    def function(m, x):
        return x + (m.w[:, None] * m.w).sin() + (m.w[:, None] + m.w).sum(0)

    x = torch.randn(200, 200)
    program = export(Function(function, w=torch.randn(200)), x)
    result = checked(program, x)
    assert stored(result.model) - stored(program) <= 1 << 16
    assert "sin" in calls(result.model) and "sum" not in calls(result.model)
    assert result.report.after.cost > optimize(program, fold_constants=False).report.after.cost


def test_an_expand_is_not_stored():
    x = torch.randn(4, 3)
    program = export(Function(lambda m, x: torch.cat([m.w.neg().expand(4, 3), x]), w=x[0] + 1), x)
    assert calls(checked(program, x).model) == ["expand", "cat"]


def test_a_tied_weight_that_trains_takes_in_no_shuffle():
    def function(m, x):
        return F.linear(shuffle(x, 2), m.w) + F.linear(x, m.w)

    x = torch.randn(1, 6)
    result = checked(export(Function(function, w=weight(50, 6)), x), x)
    assert not result.report.rules["sink_permute"].kept


def test_work_that_a_rule_puts_on_weights_is_folded_or_paid_for(tmp_path):
    rules = [write(tmp_path, "rule r: mm(mm(x, a), b) => mm(x, mm(a, b))")]
    x = torch.randn(1, 8)
    for make, products in ((torch.randn, 1), (weight, 2)):
        model = Function(lambda m, x: x.mm(m.a).mm(m.b), a=make(8, 8), b=make(8, 8))
        result = checked(export(model, x), x, rules=rules)
        assert calls(result.model) == ["mm"] * products
        assert bool(result.report.rules["r"].kept) == (products == 1)


@pytest.mark.parametrize(("second", "is_stored"), [(slice(8, 16), True), (slice(4, 12), False)])
def test_a_weight_that_trains_is_stored_only_in_parts_that_do_not_overlap(second, is_stored):
    def function(m, x):
        y = F.linear(x, m.w)
        return y[:, :8] * y[:, second]

    x = torch.randn(50, 4)
    program = export(Function(function, w=weight(16, 4)), x)
    model = checked(program, x, rules=["layout", "kernels"]).model
    assert ("slice" not in calls(model)) == is_stored
    assert [p.requires_grad for p in model.parameters()] == [True] * (1 + is_stored)

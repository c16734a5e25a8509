"""Limits, scale, repeatability and threads."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from graphs import captured, nchw, nhwc, op_names, optimized
from rule_helpers import run, write

from benchmarks.models import large_graphs
from rewrite_engine import Call, Limits, OpPattern, OptionError, Rule, Var, optimize
from rewrite_engine.search.egraph import EGraph

x, y, z = map(Var, "xyz")


def add(a, b):
    return OpPattern("add", a, b)


def assert_claims_no_optimum(result):
    fields = result.report.to_dict()
    assert (fields["optimal"], fields["gap"]) == (False, 1)
    for text in (str(result.report), result.to_html(), result._repr_html_()):
        assert "optimal" not in text and "a cheaper graph may exist" in text


def chain(x):
    x = nchw(x)
    for _ in range(30):
        x = x.sin()
    return nhwc(x)


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        (Limits(iterations=2), "iteration_limit"),
        (Limits(nodes=40), "node_limit"),
        (Limits(seconds=0), "time_limit"),
    ],
)
def test_a_limit_stops_the_search_and_the_report_says_which(limits, reason):
    result = optimized(chain, torch.randn(2, 3, 5, 4), limits=limits)
    report = result.report
    assert (report.stop_reason, report.after.permutes) == (reason, 2)
    assert report.after.cost <= report.before.cost
    assert_claims_no_optimum(result)


@pytest.mark.parametrize(
    ("limits", "reason"), [(Limits(rank=2), "rank_limit"), (Limits(layouts=0), "layout_limit")]
)
def test_a_limit_that_only_leaves_forms_out_is_owned_up_to(limits, reason, tmp_path):
    def shuffles(t):
        t = t.neg().view(6, 20).t().reshape(4, 30).t()
        return t.reshape(2, 3, 20).transpose(0, 1).reshape(30, 4).t()

    high = "rule high: neg(x) => view(neg(view(x, [2, 3, 4, 5])), [120])  if rank(x) == 1"
    example, rules = torch.randn(120), ["layout", write(tmp_path, high)]
    whole, cut = (optimized(shuffles, example, rules=rules, limits=own) for own in (None, limits))
    assert (whole.report.optimal, whole.report.gap) == (True, 0)
    assert "proved optimal" in str(whole.report)
    assert cut.report.after.cost >= whole.report.after.cost
    assert (cut.report.stop_reason, cut.report.extraction_gap) == (reason, 0)
    assert_claims_no_optimum(cut)


@pytest.mark.parametrize(("rounds", "graph"), [(0, "neg(view(x, [2, 3]))"), (1, "neg(x)")])
def test_a_rule_of_one_conversion_takes_a_round_like_any_other(rounds, graph, tmp_path):
    path = write(tmp_path, "version 1\nrule idle:\n    view(x, s) => x  if shape(x) == s\n")
    found = run([path], lambda t: t.view(2, 3).neg(), limits=Limits(iterations=rounds))
    assert found.graph == graph
    assert found.report.iterations == rounds


def test_a_permute_crosses_an_op_a_round():
    def function(t):
        t = nchw(t)
        for _ in range(20):
            t = t.sin()
        return t

    assert optimized(function, torch.randn(2, 3, 5, 4)).report.iterations <= 20 + 3


def test_a_rule_that_makes_conversions_without_end_stops_at_a_limit():
    s = Var("s")
    longer = OpPattern("view", OpPattern("view", x, Call(lambda s: (*s, 1), s)), s)
    rules = [Rule("longer", OpPattern("view", x, s), longer)]
    found = run(rules, lambda t: t.view(6).neg(), limits=Limits(iterations=5, rank=100))
    assert (found.graph, found.report.stop_reason) == ("neg(view(x, [6]))", "iteration_limit")


@pytest.mark.parametrize("rank", [5, 6])
def test_a_ladder_stops_at_the_layout_limit_and_starves_nothing_else(rank):
    def function(a, b):
        for rung in range(4):
            a = a + a.permute([1, 0, *range(2, rank)] if rung % 2 else [*range(1, rank), 0])
        return a, chain(b)

    report = optimized(function, torch.randn((2,) * rank), torch.randn(2, 3, 5, 4)).report
    assert report.stop_reason == "layout_limit"
    assert report.after.permutes <= 4


def test_a_prolific_rule_is_stopped_and_starves_nothing_else():
    def function(a, b):
        total = a
        for _ in range(12):
            a = a.sin()
            total = total + a
        return total, chain(b)

    rules = ["layout", Rule("rotate", add(add(x, y), z), add(y, add(z, x)))]
    inputs = torch.randn(3), torch.randn(2, 3, 5, 4)
    report = optimized(function, *inputs, rules=rules, limits=Limits(nodes=2000, seconds=8)).report
    assert (report.stopped_rules, report.optimal, report.gap) == (["rotate"], False, 1)
    assert report.after.permutes == 0


def test_a_rule_that_has_matched_only_conversions_is_not_stopped(tmp_path):
    rule = "permute(clone?(permute(x, p)), q) => x  if is_identity(compose(p, q))"
    path = write(tmp_path, f"version 1\nrule cancel:\n    {rule}\n")
    found = run([path], lambda t: [(t + i).t().t() for i in range(1100)], limits=Limits(nodes=6000))
    assert (found.report.stop_reason, found.report.after.permutes) == ("saturated", 0)


@pytest.mark.parametrize("kind", ["pointwise", "cat", "users"])
def test_thousands_of_nodes_need_no_recursion(kind):
    module, inputs = large_graphs.KINDS[kind](2500)
    result = optimize(module)
    assert (result.report.stop_reason, result.report.optimal) == ("saturated", True)
    assert "permute" not in op_names(result.model)
    torch.testing.assert_close(result.model(*inputs), module(*inputs))


def test_several_threads_at_once_give_one_result():
    graphs = [captured(chain, torch.randn(2, 3, 5, 4)) for _ in range(6)]
    with ThreadPoolExecutor(3) as pool:
        codes = set(pool.map(lambda graph: optimize(graph).model.code, graphs))
    assert codes == {optimize(graphs[0]).model.code}
    assert gc.isenabled()


@pytest.mark.long
def test_the_hash_seed_changes_nothing():
    script = (
        "from benchmarks.models.large_graphs import transformer;"
        "from rewrite_engine import optimize;"
        "print(optimize(transformer(200)[0], rules=['layout', 'matmul']).model.code)"
    )
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    codes = {
        subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONHASHSEED": seed},
            cwd=root,
            capture_output=True,
            check=True,
        ).stdout
        for seed in ("1", "2")
    }
    assert len(codes) == 1
    assert b"def forward" in codes.pop()


@pytest.mark.parametrize("limit", [{"seconds": -1}, {"seconds": float("nan")}, {"nodes": 1.5}])
def test_a_senseless_limit_is_refused(limit):
    with pytest.raises(OptionError, match=f"limit `{next(iter(limit))}` must be"):
        Limits(**limit)


@pytest.mark.parametrize("price", [-1, float("nan"), "cheap"])
def test_a_senseless_cost_is_refused(price):
    with pytest.raises(OptionError, match=rf"gave {price!r} for permute"):
        optimize(captured(nchw, torch.randn(2, 3, 5, 4)), cost=lambda term: price)


def test_a_cost_function_steers_extraction():
    def cost(term):
        return 1e9 if term.name == "sin" and term.shape[-1] == 4 else None

    assert optimized(chain, torch.randn(2, 3, 5, 4), cost=cost).report.after.permutes == 2


def test_two_permutes_meet_across_a_long_chain_in_few_steps(monkeypatch):
    steps, step = [], EGraph.step
    monkeypatch.setattr(EGraph, "step", lambda self: steps.append(self) or step(self))
    module, inputs = large_graphs.pointwise_chain(1200)
    result = optimize(module)
    assert (result.report.after.permutes, result.report.optimal) == (0, True)
    assert torch.allclose(*result.model(*inputs), *module(*inputs))
    assert len(steps) < 60 and result.report.iterations >= 599

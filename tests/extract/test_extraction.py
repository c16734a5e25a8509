"""The extractor against brute force, on random e-graphs and on saturated real ones."""

import itertools
import math
import random
import time
from collections import defaultdict

import pytest
import torch
from graphs import captured, op_names, optimized

from benchmarks.models import large_graphs
from rewrite_engine import OpPattern, Rule, Var, optimize
from rewrite_engine.extract import ilp, narrowing, program
from rewrite_engine.extract.conversions import Conversions
from rewrite_engine.extract.costs import CostModel
from rewrite_engine.extract.extraction import extract
from rewrite_engine.extract.problem import Problem
from rewrite_engine.extract.structure import strong_components
from rewrite_engine.ir.terms import DType, Graph, Node, Op, Signature, Type
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.layouts.index_maps import inverted, then
from rewrite_engine.layouts.spelling import permute_signature, rearranges
from rewrite_engine.search.saturated import ENode, Saturated

TYPE = Type((2,), DType("float32", 4))


@pytest.fixture(params=["dynamic programming", "two steps", "integer program"])
def method(request, monkeypatch):
    """With no room for a table, every choice is the solver's."""
    if request.param != "dynamic programming":
        monkeypatch.setattr(narrowing, "LARGEST_TABLE", -1)
    if request.param == "integer program":
        monkeypatch.setattr(narrowing, "LARGEST_COARSE_TABLE", -1)


def brute_force(options, roots):
    """The least cost over every acyclic choice of `(eclass, children, cost)` for those needed."""
    members = defaultdict(list)
    for eclass, children, cost in sorted(set(options), key=lambda option: option[2]):
        members[eclass].append((children, cost))
    best = math.inf

    def reaches(start, goal, choice):
        return start == goal or any(reaches(c, goal, choice) for c in choice.get(start, ()))

    def search(pending, choice, total):
        nonlocal best
        pending = [eclass for eclass in pending if eclass not in choice]
        if total < best and not pending:
            best = total
        for children, cost in members[pending[0]] if total < best else ():
            if not any(reaches(child, pending[0], choice) for child in children):
                search([*pending[1:], *children], {**choice, pending[0]: children}, total + cost)

    search(list(roots), {}, 0.0)
    return best


def random_egraph(rng):
    """With fusions, e-classes that only rules make, and cycles. An op's parameter is its cost."""
    signatures, enodes, nodes = [], [], []

    def add(eclass, children, cost):
        op = Op(f"op{len(signatures)}", {"cost": float(cost)})
        signatures.append(Signature(op, (TYPE,) * len(children), TYPE))
        enodes.append(ENode(len(signatures) - 1, tuple(children), eclass))
        return op

    count = rng.randint(4, 9)
    for eclass in range(count):
        reads = rng.sample(range(eclass), min(eclass, rng.randint(1, 2)))
        nodes.append(Node(add(eclass, reads, rng.randint(1, 9)), tuple(reads), TYPE, eclass))
    given = list(enodes)
    for eclass in range(count, count + 3):
        add(eclass, [rng.randrange(eclass)], rng.randint(0, 5))
    for _ in range(rng.randint(2, 12)):
        reads = rng.sample(range(count + 3), rng.randint(1, 2))
        add(rng.randrange(1, count + 3), reads, rng.randint(0, 9))
    graph = Graph(nodes, (count - 1, rng.randrange(count)))
    return Saturated(graph, signatures, True, given=given, made=enodes[count:])


def extracted(saturated, seconds=60):
    cost = CostModel(Context(RuleSet(), None), lambda term: term["cost"])
    return extract(saturated, cost, (), 6, time.monotonic() + seconds)


@pytest.mark.parametrize("block", range(4))
def test_random_egraphs_match_brute_force(block, method):
    for seed in range(60 * block, 60 * block + 60):
        saturated = random_egraph(random.Random(seed))
        prices = [signature.op.params["cost"] for signature in saturated.signatures]
        options = [(n.eclass, n.children, prices[n.signature]) for n in saturated.nodes]
        graph, gap, _ = extracted(saturated)
        found = sum(node.op.params["cost"] for node in graph.nodes)
        assert (found, gap) == (brute_force(options, saturated.graph.outputs), 0), seed


def test_without_time_the_given_graph_stands_and_nothing_is_claimed():
    saturated = random_egraph(random.Random(0))
    assert extracted(saturated).graph is not saturated.graph
    assert extracted(saturated, seconds=-1) == (saturated.graph, 1, True)


def test_a_fractional_relaxation_is_not_taken_for_a_solution():
    """A vertex cover. The relaxation takes half of each corner of a triangle."""
    cover = ilp.Program()
    a, b, c = map(cover.variable, (2, 3, 4))
    for edge in [(a, b), (b, c), (a, c)]:
        cover.covers(edge, [ilp.ONE])
    assert cover.solve(1e-4, time.monotonic() + 60) == ({a, b}, 5, 5)


def random_function(rng):
    orders = [(1, 2, 0), (2, 0, 1)]
    steps = [(rng.randrange(7), rng.random(), rng.choice(orders)) for _ in range(4)]

    def function(x):
        values = [x]
        for kind, share, order in steps:
            last, other = values[-1].permute(order), values[int(share * len(values))]
            values.append(
                [
                    lambda t, u: t + u,
                    lambda t, _: t.cumsum(0),
                    lambda t, _: t.neg().abs(),
                    lambda t, _: t.reshape(4, 2).tanh().reshape(2, 2, 2),
                    lambda t, _: t.tril(),
                    lambda t, _: t.sort(0).values,
                    lambda t, _: t.amax((0, 1), True).expand(2, 2, 2),
                ][kind](last, other)
            )
        return values[-1].permute(orders[0]), values[2].permute(orders[1])

    return function


def least_cost(egraph):
    """Over its forms, and a permute between any two e-classes that one index map joins."""
    maps, types, options = defaultdict(dict), {}, []
    for number, children, eclass in egraph.nodes:
        signature = egraph.signatures[number]
        types[eclass] = signature.type
        if number in egraph.maps:
            maps[children[0]][eclass] = egraph.maps[number]
            maps[eclass][children[0]] = inverted(egraph.maps[number])
        elif not rearranges(signature.op):
            options.append((eclass, children, egraph.cost(signature)))
    for middle, around in maps.items():
        steps = [(middle, end, m) for end, m in around.items()]
        for (start, m), (end, n) in itertools.permutations(around.items(), 2):
            steps.append((start, end, then(inverted(m), n)))
        for start, end, m in steps:
            if m and m.atoms:
                permute = permute_signature(types[end].with_shape(m.atoms), m.order)
                options.append((end, (start,), egraph.cost(permute)))
    return brute_force(options, [egraph.given[output].eclass for output in egraph.graph.outputs])


@pytest.mark.parametrize("cost", [None, lambda term: None], ids=["estimated", "priced"])
@pytest.mark.parametrize("seed", range(10))
def test_saturated_graphs_with_layouts_views_and_a_fusion_match_brute_force(seed, cost, method):
    x = Var("x")
    fusion = Rule("abs_of_neg", OpPattern("abs", OpPattern("neg", x)), OpPattern("abs", x))
    function, example = random_function(random.Random(seed)), torch.randn(2, 2, 2)
    result = optimized(function, example, rules=["layout", fusion], cost=cost)
    assert result.report.optimal
    assert result.report.after.cost == pytest.approx(least_cost(result._pipeline.egraphs[0]))


def test_a_cheap_value_is_computed_again_and_not_permuted(method):
    def function(a, b):
        outer = a * b
        return outer.tril(), outer.permute(1, 2, 0).tril()

    result = optimized(function, torch.randn(16, 1, 1), torch.randn(1, 16, 1).expand(1, 16, 2))
    assert (op_names(result.model).count("mul"), result.report.after.permuted_bytes) == (2, 0)


def test_a_forbidden_permute_is_made_in_two_steps_through_a_layout_at_hand(method):
    def cost(term):
        return math.inf if term.name == "permute" and term["dims"] == (2, 1, 0) else None

    def function(x):
        return x.permute(1, 0, 2).clone().permute(2, 0, 1).clone().neg()

    x = torch.randn(2, 3, 4)
    assert optimized(function, x).report.after.permutes == 1
    report = optimized(function, x, cost=cost).report
    assert (report.after.permutes, report.forbidden) == (2, [])


def test_a_priced_value_is_converted_to_two_layouts_by_new_spellings():
    def shuffled(x, order):
        y = x.view(2, 3, 20).permute(2, 0, 1).reshape(4, 5, 6)
        return y.permute(order).reshape(12, 10).tril()

    def function(x):
        return shuffled(x, (1, 0, 2)), shuffled(x, (2, 1, 0))

    report = optimized(function, torch.randn(6, 20), cost=lambda term: None).report
    assert report.optimal and report.after.permutes == 2


def test_a_conversion_may_come_by_way_of_a_layout_that_nothing_reads():
    result = optimized(lambda x: x.t().reshape(2, 10).tril(), torch.randn(4, 5))
    egraph = result._pipeline.egraphs[0]
    problem = Problem(egraph, egraph.cost, ("permute", "view"), 6)
    x, transposed, viewed = list(dict.fromkeys(option.layout for option in problem.given))[:3]
    via = {viewed: transposed, transposed: x}
    steps = Conversions(problem).route(problem.value[x], [x], [viewed], via)
    assert [step.layout for step in steps] == [transposed, viewed]


def test_an_estimate_that_proves_too_low_is_corrected(tmp_path, method):
    """The cheapest place for the permute is after the slice, where this line forbids it."""
    path = tmp_path / "narrow.rules"
    path.write_text("forbid permute(x, _)  if 3 in shape(x)\n")

    def function(x):
        return x.t()[:3].neg().neg()

    x = torch.randn(5, 8)
    assert optimized(function, x).report.after.permuted_bytes == 5 * 3 * 4
    report = optimized(function, x, rules=["layout", path]).report
    assert (report.after.permuted_bytes, report.forbidden) == (5 * 8 * 4, [])


def test_a_users_op_stands_in_for_a_forbidden_permute(tmp_path):
    path = tmp_path / "gather.rules"
    path.write_text(
        "rule by_rotation:\n    permute(x, [1, 0]) => rot90(flip(x, [1]), 1, [0, 1])\n"
        "forbid permute(...)\n"
    )
    result = optimized(lambda x: x.t().neg(), torch.randn(2, 3), rules=["layout", path])
    assert sorted(op_names(result.model)) == ["flip", "neg", "rot90"]


def test_a_network_needs_no_integer_program(monkeypatch):
    monkeypatch.setattr(program, "solve_part", None)
    report = optimize(large_graphs.transformer(300)[0], rules=["layout", "matmul"]).report
    assert report.optimal and report.after.cost < report.before.cost


def test_many_readers_of_one_value_need_no_integer_program(monkeypatch):
    monkeypatch.setattr(program, "solve_part", None)
    graph = captured(lambda x: [(x.t() + i).t() for i in range(60)], torch.randn(2, 3))
    assert optimize(graph).report.after.permutes == 0


def test_a_wide_problem_with_a_wrong_estimate_gets_the_same_cost_but_no_proof(monkeypatch):
    def function(x):
        """Together, the two permutes need eight axes."""
        y = x.view(2, 3, 2, 3, 36).permute(3, 1, 0, 2, 4).reshape(36, 2, 3, 2, 3).neg()
        return y.permute(4, 2, 0, 1, 3).permute(0, 1, 2, 4, 3).tril()

    x = torch.randn(36, 36)
    exact = optimized(function, x).report
    monkeypatch.setattr(narrowing, "LARGEST_TABLE", -1)
    wide = optimized(function, x).report
    assert (exact.optimal, wide.optimal, wide.gap) == (True, False, 1)
    assert wide.after.cost == exact.after.cost < exact.before.cost


def test_values_that_read_nothing_have_no_cycle():
    assert strong_components({0: (), 2: ()}) == []
    assert strong_components({0: [2], 1: (), 2: [0, 1]}) == [{0, 2}]

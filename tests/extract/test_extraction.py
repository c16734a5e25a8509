"""The extractor against brute force, on random e-graphs and on saturated real ones."""

import itertools
import math
import random
import time

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from torch.fx.experimental.proxy_tensor import make_fx

from rewrite_engine import OpPattern, Rule, Var, optimize
from rewrite_engine.extract import extraction as extract
from rewrite_engine.extract import ilp
from rewrite_engine.extract.elimination import eliminate
from rewrite_engine.extract.problem import Option, Problem, derivation
from rewrite_engine.extract.solve import solve

BIAS = 1e-4


def brute_force(problem):
    """The least cost over every acyclic choice of one option for each e-class that is needed."""
    options = problem.options
    members = [[] for _ in range(problem.classes)]
    for index, option in enumerate(options):
        members[option.eclass].append(index)
    best = math.inf

    def reaches(start, goal, choice):
        if start == goal:
            return True
        children = options[choice[start]].children if start in choice else ()
        return any(reaches(child, goal, choice) for child in children)

    def search(pending, choice, cost):
        nonlocal best
        pending = [eclass for eclass in pending if eclass not in choice]
        if cost >= best:
            return
        if not pending:
            best = cost
            return
        for index in members[pending[0]]:
            children = options[index].children
            if not any(reaches(child, pending[0], choice) for child in children):
                extended = {**choice, pending[0]: index}
                search([*pending[1:], *children], extended, cost + options[index].cost)

    search(list(problem.roots), {}, 0.0)
    return best


def random_problem(rng):
    """Values in three layouts of two shapes each, with fusions and with cycles between values."""
    options, given = [], []

    def eclass(value, layout, shape=0):
        return 6 * value + 2 * layout + shape

    def add(target, children, cost, is_conversion=False):
        options.append(Option(target, tuple(children), float(cost), BIAS, is_conversion))
        return len(options) - 1

    count = rng.randint(3, 5)
    home = [rng.randrange(3) for _ in range(count)]
    for value in range(count):
        operands = rng.sample(range(value), min(value, rng.randint(1, 2)))
        reads = [eclass(v, rng.randrange(3), rng.randrange(2)) for v in operands]
        given.append(add(eclass(value, home[value]), reads, rng.randint(1, 9) if value else 0))
        for layout in range(3):
            if value and rng.random() < 0.6:
                reads = [eclass(v, layout, rng.randrange(2)) for v in operands]
                add(eclass(value, layout, rng.randrange(2)), reads, rng.randint(1, 9))
        if value > 1 and rng.random() < 0.5:
            fused = eclass(rng.randrange(value - 1), rng.randrange(3))
            add(eclass(value, rng.randrange(3)), [fused], rng.randint(1, 14))
        if value < count - 1 and rng.random() < 0.3:
            undone = eclass(rng.randrange(value + 1, count), rng.randrange(3))
            add(eclass(value, rng.randrange(3)), [undone], rng.randint(0, 2))
        price = rng.randint(1, 12)
        for a, b in itertools.permutations(range(3), 2):
            if a == home[value] or rng.random() < 0.7:
                cost = price if rng.random() < 0.7 else rng.randint(1, 20)
                index = add(eclass(value, b), [eclass(value, a)], cost, True)
                given += [index] * (a == home[value])
        for layout in range(3):
            given.append(add(eclass(value, layout, 1), [eclass(value, layout)], 0, True))
            add(eclass(value, layout), [eclass(value, layout, 1)], 0, True)
    roots = [eclass(count - 1, rng.randrange(3)), eclass(rng.randrange(count), rng.randrange(3), 1)]
    return Problem(options, 6 * count, roots, given, BIAS)


def assert_is_optimal(problem):
    found = solve(problem, time.monotonic() + 60)
    computed = derivation(problem.options, found.choice.values())
    assert set(problem.roots) <= set(computed) == set(found.choice)
    assert found.is_optimal
    assert found.cost == pytest.approx(brute_force(problem), abs=0.5)


@pytest.mark.parametrize("block", range(4))
def test_random_egraphs_match_brute_force(block):
    for seed in range(40 * block, 40 * block + 40):
        assert_is_optimal(random_problem(random.Random(seed)))


@pytest.mark.parametrize("block", range(2))
def test_programs_that_count_as_long_match_brute_force(block, monkeypatch):
    monkeypatch.setattr(ilp, "_BATCH", 2)
    for seed in range(40 * block, 40 * block + 40):
        assert_is_optimal(random_problem(random.Random(seed)))


@pytest.mark.parametrize("can_eliminate", [True, False])
def test_fractional_parts_are_solved_beside_the_integral_ones(can_eliminate, monkeypatch):
    """Vertex covers. A triangle's relaxation takes half of each corner, and a path's is whole."""
    if not can_eliminate:
        monkeypatch.setattr(ilp, "eliminate", lambda *_: None)
    program, expected = ilp.Program(), set()
    for prices, is_triangle, cover in [
        ((2, 3, 4), True, (0, 1)),
        ((2, 3, 4), False, (1,)),
        ((2, 3, 4), True, (0, 1)),
        ((4, 3, 2), True, (1, 2)),
    ]:
        a, b, c = corners = list(map(program.variable, prices))
        for edge in [(a, b), (b, c), (a, c)][: 2 + is_triangle]:
            program.covers(edge, [ilp.ONE])
        expected |= {corners[index] for index in cover}
    solution = program.solve(BIAS, time.monotonic() + 60)
    assert (solution.chosen, solution.is_optimal) == (expected, True)
    assert solution.bound == pytest.approx(18)


def test_elimination_finds_the_optimum_of_random_programs():
    """Sparse rows, so that many variables are in one row alone, at times several in the same."""
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(300):
        height, width = rng.integers(1, 6), rng.integers(1, 9)
        rows = rng.choice([-1.0, 0.0, 1.0], (height, width), p=[0.15, 0.55, 0.3])
        costs = rng.integers(-1, 6, width).astype(float)
        lower, upper = rng.integers(0, 2, height).astype(float), np.full(height, np.inf)
        if rng.random() < 0.5:
            rows[0], lower[0], upper[0] = np.arange(width) < 2, 1, 1
        feasible = [
            values
            for values in itertools.product((0, 1), repeat=width)
            if (lower <= rows @ values).all() and (rows @ values <= upper).all()
        ]
        found = eliminate(csr_array(rows), costs, lower, upper, math.inf)
        outcomes.add(found is None)
        if feasible:
            assert tuple(found) in feasible
            assert found @ costs == min(costs @ values for values in feasible)
        else:
            assert found is None
    assert outcomes == {True, False}


def test_elimination_answers_where_highs_gives_up(monkeypatch):
    monkeypatch.setattr(ilp, "_highs", lambda *_, **__: ilp._Answer(None, 0.0, False))
    program = ilp.Program()
    a, b, c = map(program.variable, (2, 3, 4))
    for edge in [(a, b), (b, c), (a, c)]:
        program.covers(edge, [ilp.ONE])
    solution = program.solve(BIAS, time.monotonic() + 60)
    assert (solution.chosen, solution.is_optimal) == ({a, b}, True)


def test_without_time_the_given_graph_stands_and_nothing_is_claimed():
    problem = random_problem(random.Random(0))
    found = solve(problem, time.monotonic() - 1)
    assert set(found.choice.values()) <= set(problem.given)
    assert not found.is_optimal
    assert found.bound <= brute_force(problem) <= found.cost


def random_function(rng):
    orders = [(1, 2, 0), (2, 0, 1)]
    steps = [(rng.randrange(5), rng.random(), rng.choice(orders)) for _ in range(4)]

    def function(x):
        values = [x]
        for kind, share, order in steps:
            last, other = values[-1], values[int(share * len(values))]
            if kind == 0:
                values.append(last.permute(order) + other)
            elif kind == 1:
                values.append(last.permute(order).cumsum(0))
            elif kind == 2:
                values.append(last.permute(order).neg().abs())
            elif kind == 3:
                values.append(last.reshape(4, 2).tanh().reshape(2, 2, 2))
            else:
                values.append(last.permute(order).tril())
        return values[-1].permute(orders[0])

    return function


@pytest.mark.parametrize("seed", range(12))
def test_saturated_graphs_with_layouts_views_and_a_fusion_match_brute_force(seed, monkeypatch):
    problems = []
    monkeypatch.setattr(extract, "solve", lambda p, end: problems.append(p) or solve(p, end))
    x = Var("x")
    fusion = Rule("abs_of_neg", OpPattern("abs", OpPattern("neg", x)), OpPattern("abs", x))
    function, example = random_function(random.Random(seed)), torch.randn(2, 2, 2)
    graph = make_fx(function, tracing_mode="fake")(example)

    result = optimize(graph, rules=["layout", fusion])

    torch.testing.assert_close(result.model(example), function(example))
    assert result.report.optimal
    assert result.report.after.cost == pytest.approx(brute_force(without_views(problems[0])))


def without_views(problem):
    """The same problem with the e-classes that free conversions join made one, to search faster."""
    merged = list(range(problem.classes))
    free = {(o.eclass, o.children[0]) for o in problem.options if o.is_conversion and not o.cost}
    assert all((b, a) in free for a, b in free)
    for a, b in free:
        merged = [merged[a] if label == merged[b] else label for label in merged]
    options = {
        Option(merged[o.eclass], tuple(merged[c] for c in o.children), o.cost, 0, False)
        for o in problem.options
    }
    ordered = sorted(options, key=lambda option: option.cost)
    return Problem(ordered, problem.classes, [merged[r] for r in problem.roots], [], BIAS)

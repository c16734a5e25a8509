"""From a saturated e-graph to the cheapest graph in it."""

import math
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from rewrite_engine.extract.choices import Solution
from rewrite_engine.extract.conversions import Conversions
from rewrite_engine.extract.costs import CostModel
from rewrite_engine.extract.elimination import Tables
from rewrite_engine.extract.narrowing import choose
from rewrite_engine.extract.plan import Plan, as_graph, plan
from rewrite_engine.extract.problem import Option, Problem
from rewrite_engine.ir.terms import Graph
from rewrite_engine.search.saturated import Saturated

_ESTIMATES = 8
"""Solves that may show estimates to be too low, before all values are priced."""


class Extracted(NamedTuple):
    graph: Graph
    """The very graph that was saturated, if none is better."""
    gap: float
    """The share of its cost that another graph of the e-graph could save at most."""
    ran_out_of_time: bool


def extract(
    saturated: Saturated,
    cost: CostModel,
    conversion_ops: Collection[str],
    rank_limit: int,
    deadline: float,
) -> Extracted:
    saturated.cost = cost
    problem = Problem(saturated, cost, conversion_ops, rank_limit)
    conversions, before = Conversions(problem), _totals(problem.given)
    chosen, solution = _solve(problem, conversions, None, deadline)
    if chosen and not solution.ran_out_of_time and _totals(chosen.values())[0] >= before[0]:
        # Where no cost is saved, values keep their orders, so that a second run changes nothing.
        known = {eclass for eclass, _ in problem.layouts[: problem.given_count]}
        new = {
            n
            for n, (eclass, _) in enumerate(problem.layouts)
            if eclass in problem.edges and eclass not in known
        }
        if not new.isdisjoint(chosen):
            chosen, solution = _solve(
                problem, conversions, lambda f: new.isdisjoint((f.layout, *f.operands)), deadline
            )
    if chosen is None:
        return Extracted(saturated.graph, 1.0, solution.ran_out_of_time)
    after = _totals(chosen.values())
    graph = as_graph(problem, chosen) if after < before else saturated.graph
    least = min(after, before)[0]
    gap = min(1.0, solution.slack / least) if least else 0.0
    return Extracted(graph, gap, solution.ran_out_of_time)


def _totals(options: Collection[Option]) -> tuple[float, float]:
    return math.fsum([o.cost for o in options]), math.fsum([o.bias for o in options])


def _solve(
    problem: Problem,
    conversions: Conversions,
    admits: Callable[[Option], bool] | None,
    deadline: float,
) -> tuple[Plan | None, Solution]:
    tables, solves = Tables(problem.cost.context.memo), 0
    while time.monotonic() < deadline:
        priced = len(conversions.priced)
        solution = choose(problem, conversions, admits, tables, deadline)
        chosen = plan(problem, conversions, solution)
        if chosen is not None or len(conversions.priced) == priced:
            solution.slack += 0 if conversions.recomputes else math.inf
            return chosen, solution
        if solution.is_wide and conversions.recomputes and not conversions.has_forbidden:
            # Weighing each such value's second computation would take the solver many seconds.
            conversions.recomputes = False
            conversions.priced.clear()
        if (solves := solves + 1) == _ESTIMATES:
            conversions.priced.update(problem.value)
    return None, Solution(ran_out_of_time=True)

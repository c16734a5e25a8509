"""A 0-1 integer program, solved by HiGHS."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import highspy
import numpy as np

from rewrite_engine.errors import RewriteError
from rewrite_engine.extract.solver_thread import run_apart

ONE = -1
"""Stands for a variable that is known to be 1."""

_LONG = 8000
"""Variables from which even the relaxation may take long."""
_TOLERANCE = 1e-6


class Answer(NamedTuple):
    chosen: set[int] | None
    """`None` if time ran out first."""
    cost: float = math.inf
    bound: float = 0.0


class Program:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self._starts = [0]
        self._columns: list[int] = []
        self._signs: list[float] = []
        self._lower: list[float] = []
        self._upper: list[float] = []

    def variable(self, cost: float) -> int:
        self.costs.append(cost)
        return len(self.costs) - 1

    def covers(self, supply: Sequence[int], demand: Sequence[int], exactly: bool = False) -> None:
        """The sum of `supply` is at least that of `demand`, which is never more than 1."""
        if ONE in supply:
            return
        needed = float(ONE in demand)
        row = dict.fromkeys(supply, 1.0)
        for variable in () if needed else demand:
            row[variable] = row.get(variable, 0.0) - 1
        self._columns += row
        self._signs += row.values()
        self._starts.append(len(self._columns))
        self._lower.append(needed)
        self._upper.append(needed if exactly else math.inf)

    def solve(self, unit: float, deadline: float) -> Answer:
        """Costs are scaled so that the solver can tell differences of a tenth of `unit`."""
        if not self.costs or not self._lower:
            return Answer(set(), 0.0)
        scale = 0.01 / unit
        values, cost, bound = self._run(scale, deadline, is_integer=False)
        if values is None or np.abs(values - values.round()).max() > _TOLERANCE:
            values, cost, closer = self._run(scale, deadline, is_integer=True)
            bound = max(bound, closer)
        if values is None and time.monotonic() < deadline - 1:
            raise RewriteError("the solver gave up on extraction; are the costs of like scale?")
        chosen = None if values is None else set(np.flatnonzero(values > 0.5).tolist())
        return Answer(chosen, cost / scale, bound / scale)

    def _run(self, scale: float, deadline: float, is_integer: bool) -> tuple[Any, float, float]:
        if (seconds := deadline - time.monotonic()) <= 0:
            return None, math.inf, 0.0
        solver: Any = highspy.Highs()
        options = {"output_flag": False, "time_limit": seconds, "parallel": "off", "threads": 1}
        options |= {"mip_rel_gap": 0.0, "mip_abs_gap": 1e-3}
        for name, value in options.items():
            solver.setOptionValue(name, value)
        if not is_integer:
            solver.setOptionValue("presolve", "off")
        width = len(self.costs)
        solver.passModel(
            *(width, len(self._lower), len(self._columns), highspy.MatrixFormat.kRowwise),
            *(highspy.ObjSense.kMinimize, 0.0, np.array(self.costs) * scale),
            *(np.zeros(width), np.ones(width), self._lower, self._upper),
            *(self._starts, self._columns, self._signs),
            np.full(width, is_integer, dtype=np.int32),
        )
        run_apart(solver, may_take_long=is_integer or width > _LONG)
        info, values = solver.getInfo(), np.array(solver.getSolution().col_value)
        cost = info.objective_function_value
        if solver.getModelStatus() == highspy.HighsModelStatus.kOptimal:
            return values, cost, cost
        if is_integer and info.primal_solution_status == highspy.kSolutionStatusFeasible:
            return values, cost, max(info.mip_dual_bound, 0.0)
        return None, math.inf, 0.0

"""A 0-1 integer program, solved piece by piece with HiGHS."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import highspy
import numpy as np
from scipy.sparse import bmat, csr_array
from scipy.sparse.csgraph import connected_components

from rewrite_engine.errors import RewriteError

ONE = -1
"""Stands for a variable that is known to be 1."""

_BATCH = 4000
"""Variables to a solver call: each call has a price, and so has each variable beyond linear."""
_TOLERANCE = 1e-6


class Solution(NamedTuple):
    chosen: set[int]
    unsolved: set[int]
    """Variables for which time ran out before any solution was found."""
    bound: float
    is_optimal: bool


class Program:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self.offset = 0.0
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
        demand = () if needed else demand
        self._columns += [*supply, *demand]
        self._signs += [1.0] * len(supply) + [-1.0] * len(demand)
        self._starts.append(len(self._columns))
        self._lower.append(needed)
        self._upper.append(needed if exactly else math.inf)

    def solve(self, unit: float, deadline: float) -> Solution:
        """Costs are scaled so that the solver can tell differences of a tenth of `unit`."""
        chosen: set[int] = set()
        unsolved: set[int] = set()
        bound, is_optimal = self.offset, True
        if not self._lower:
            return Solution(chosen, unsolved, bound, is_optimal)
        scale = 0.01 / unit
        shape = (len(self._lower), len(self.costs))
        matrix = csr_array((self._signs, self._columns, self._starts), shape)
        matrix.sum_duplicates()
        costs = np.array(self.costs) * scale
        lower, upper = np.array(self._lower), np.array(self._upper)
        batches = _batches(matrix)
        for number, (rows, columns) in enumerate(batches):
            # No batch takes more than half of what is left while others wait.
            now = time.monotonic()
            seconds = (deadline - now) / (1 if number == len(batches) - 1 else 2)
            part = matrix if len(batches) == 1 else matrix[rows][:, columns]
            values, floor, is_proved = _solve(
                part, costs[columns], lower[rows], upper[rows], now + seconds
            )
            if values is None:
                unsolved.update(columns.tolist())
            else:
                chosen.update(columns[values > 0.5].tolist())
            bound += floor / scale
            is_optimal &= is_proved
        return Solution(chosen, unsolved, bound, is_optimal)


def _batches(matrix: Any) -> list[tuple[Any, Any]]:
    """Rows and columns of parts that share no variable."""
    height, width = matrix.shape
    if width <= _BATCH:
        return [(np.arange(height), np.arange(width))]
    labels = connected_components(bmat([[None, matrix], [matrix.T, None]]), directed=False)[1]
    sizes = np.bincount(labels[height:], minlength=labels.max() + 1)
    batch = (np.cumsum(sizes) // _BATCH)[labels]
    return [
        (np.flatnonzero(batch[:height] == number), np.flatnonzero(batch[height:] == number))
        for number in np.unique(batch)
    ]


def _solve(
    matrix: Any, costs: Any, lower: Any, upper: Any, deadline: float
) -> tuple[Any, float, bool]:
    """The values if any were found, a lower bound, and whether the values are optimal."""
    height, width = matrix.shape
    floor = 0.0
    # The relaxation is nearly always integral, and much quicker than branching.
    for is_integer in (False, True):
        seconds = deadline - time.monotonic()
        if seconds <= 0:
            break
        solver: Any = highspy.Highs()
        options = {"output_flag": False, "time_limit": seconds, "mip_rel_gap": 0.0}
        for name, value in (options | {"mip_abs_gap": 1e-3, "parallel": "off"}).items():
            solver.setOptionValue(name, value)
        solver.passModel(
            *(width, height, matrix.nnz, highspy.MatrixFormat.kRowwise),
            *(highspy.ObjSense.kMinimize, 0.0, costs, np.zeros(width), np.ones(width)),
            *(lower, upper, matrix.indptr, matrix.indices, matrix.data),
            np.full(width, is_integer, dtype=np.int32),
        )
        if is_integer:
            # Python hears Ctrl-C only while it runs.
            solver.cbMipInterrupt.subscribe(lambda event: None)
        solver.run()
        status, info = solver.getModelStatus(), solver.getInfo()
        values = np.array(solver.getSolution().col_value)
        if status == highspy.HighsModelStatus.kOptimal:
            floor = info.objective_function_value
            if is_integer or np.abs(values - values.round()).max() < _TOLERANCE:
                return values, floor, True
        elif status != highspy.HighsModelStatus.kTimeLimit:
            if is_integer:
                reason = solver.modelStatusToString(status)
                raise RewriteError(f"the solver gave up ({reason}); are the costs of like scale?")
        elif is_integer and info.primal_solution_status == highspy.kSolutionStatusFeasible:
            return values, max(floor, info.mip_dual_bound), False
    return None, floor, False

"""A 0-1 integer program, solved piece by piece: by HiGHS, or by elimination."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import highspy
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from rewrite_engine.errors import RewriteError
from rewrite_engine.extract.elimination import eliminate
from rewrite_engine.extract.solver_thread import run_apart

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


class _Batch(NamedTuple):
    matrix: Any
    costs: Any
    lower: Any
    upper: Any

    def part(self, rows: Any, columns: Any) -> "_Batch":
        if len(columns) == len(self.costs) and len(rows) == len(self.lower):
            return self
        matrix = self.matrix[rows][:, columns]
        return _Batch(matrix, self.costs[columns], self.lower[rows], self.upper[rows])


class _Answer(NamedTuple):
    values: Any
    """`None` if time ran out first."""
    bound: float
    is_optimal: bool


class Program:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self.offset = 0.0
        self._familiar: list[bool] = []
        self._starts = [0]
        self._columns: list[int] = []
        self._signs: list[float] = []
        self._lower: list[float] = []
        self._upper: list[float] = []

    def variable(self, cost: float, is_familiar: bool = True) -> int:
        """The familiar variables are, together, enough for a solution."""
        self._familiar.append(is_familiar)
        self.costs.append(cost)
        return len(self.costs) - 1

    def covers(self, supply: Sequence[int], demand: Sequence[int], exactly: bool = False) -> None:
        """The sum of `supply` is at least that of `demand`, which is never more than 1."""
        if ONE in supply:
            return
        needed = float(ONE in demand)
        demand = () if needed else demand
        self._columns += supply
        self._columns += demand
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
        whole = _Batch(matrix, np.array(self.costs) * scale, *np.array([self._lower, self._upper]))
        familiar, batches = np.array(self._familiar), _batches(matrix)
        for number, (rows, columns) in enumerate(batches):
            # No batch takes more than half of what is left while others wait.
            now = time.monotonic()
            seconds = (deadline - now) / (1 if number == len(batches) - 1 else 2)
            batch = whole.part(rows, columns)
            values, floor, is_proved = _solve(batch, familiar[columns], now + seconds)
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
    labels = _components(matrix)
    sizes = np.bincount(labels[height:], minlength=labels.max() + 1)
    batch = (np.cumsum(sizes) // _BATCH)[labels]
    return [
        (np.flatnonzero(batch[:height] == number), np.flatnonzero(batch[height:] == number))
        for number in np.unique(batch)
    ]


def _components(matrix: Any) -> Any:
    """A label for each row and then for each column, the same for those that hang together."""
    height, width = matrix.shape
    starts = np.pad(matrix.indptr, (0, width), mode="edge")
    graph = csr_array((matrix.data, matrix.indices + height, starts), (height + width,) * 2)
    return connected_components(graph, directed=False)[1]


def _solve(batch: _Batch, familiar: Any, deadline: float) -> _Answer:
    """Tries the methods in the order that is quickest for a program of this size."""
    # A step of the simplex method can cost a long program its whole length.
    is_long = len(batch.costs) > 2 * _BATCH
    if is_long and (answer := _eliminated(batch, deadline)):
        return answer
    relaxed = _highs(batch, np.ones(len(batch.costs)), deadline, is_integer=False)
    if not relaxed.is_optimal:
        return _eliminated(batch, deadline) or _searched(batch, familiar, relaxed, deadline)
    values = relaxed.values
    is_fractional = np.abs(values - values.round()) > _TOLERANCE
    if not is_fractional.any():
        return relaxed
    # Mostly a few small parts are fractional, and the relaxation has solved the others.
    labels, height = _components(batch.matrix), len(batch.lower)
    is_open = np.isin(labels, labels[height:][is_fractional])
    columns = np.flatnonzero(is_open[height:])
    part = batch.part(np.flatnonzero(is_open[:height]), columns)
    start = _Answer(values[columns], float(values[columns] @ part.costs), True)
    answer = _eliminated(part, deadline) or _searched(part, familiar[columns], start, deadline)
    bound = relaxed.bound - start.bound + answer.bound
    if answer.values is None:
        return _Answer(None, bound, False)
    values[columns] = answer.values
    return _Answer(values, bound, answer.is_optimal)


def _eliminated(batch: _Batch, deadline: float) -> _Answer | None:
    values = eliminate(*batch, deadline) if time.monotonic() < deadline else None
    return None if values is None else _Answer(values, float(values @ batch.costs), True)


def _searched(batch: _Batch, familiar: Any, relaxed: _Answer, deadline: float) -> _Answer:
    """By branch and bound."""
    everything = np.ones(len(batch.costs))
    # A good answer first, among what the relaxation uses, in case the best takes too long.
    promising = familiar | (relaxed.values > _TOLERANCE if relaxed.is_optimal else False)
    halfway = (time.monotonic() + deadline) / 2
    start = _highs(batch, promising.astype(float), halfway, is_integer=True).values
    values, bound, is_optimal = _highs(batch, everything, deadline, is_integer=True, start=start)
    if values is None and start is None and time.monotonic() < deadline - 1:
        raise RewriteError("the solver gave up on extraction; are the costs of like scale?")
    return _Answer(start if values is None else values, max(bound, relaxed.bound), is_optimal)


def _highs(
    batch: _Batch,
    ceilings: Any,
    deadline: float,
    is_integer: bool,
    start: Any = None,
) -> _Answer:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        return _Answer(None, 0.0, False)
    matrix, costs, lower, upper = batch
    height, width = matrix.shape
    solver: Any = highspy.Highs()
    options = {"output_flag": False, "time_limit": seconds, "parallel": "off", "threads": 1}
    for name, value in (options | {"mip_rel_gap": 0.0, "mip_abs_gap": 1e-3}).items():
        solver.setOptionValue(name, value)
    if not is_integer:
        solver.setOptionValue("presolve", "off")
    solver.passModel(
        *(width, height, matrix.nnz, highspy.MatrixFormat.kRowwise),
        *(highspy.ObjSense.kMinimize, 0.0, costs, np.zeros(width), ceilings),
        *(lower, upper, matrix.indptr, matrix.indices, matrix.data),
        np.full(width, is_integer, dtype=np.int32),
    )
    if start is not None:
        solver.setSolution(width, np.arange(width, dtype=np.int32), start.round())
    run_apart(solver, may_take_long=is_integer or width > 2 * _BATCH)
    info = solver.getInfo()
    values = np.array(solver.getSolution().col_value)
    if solver.getModelStatus() == highspy.HighsModelStatus.kOptimal:
        return _Answer(values, info.objective_function_value, True)
    if is_integer and info.primal_solution_status == highspy.kSolutionStatusFeasible:
        return _Answer(values, max(info.mip_dual_bound, 0.0), False)
    return _Answer(None, 0.0, False)

"""The contenders of the permute benchmark, each in a process of its own and judged in one way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.export import ExportedProgram

from benchmarks import models, ours
from benchmarks.isolation import CrashError, forked
from benchmarks.measure import QUANTIZED_TOLERANCE, Counts, Outcome, disagreement, run
from benchmarks.release import RELEASED_ENGINE, with_engine
from benchmarks.suites.permutes.speed import Prepare, clocked, primed_and_warm

PIPELINES = ("et-remove", "et-propagate", "et-both")
OURS = ("ours", "ours+matmul", "ours+kernels", "greedy")
RELEASED = ("released", "released+matmul")
PEERS = (*RELEASED, *PIPELINES, "onnxruntime")
NAMES = (*OURS, *PEERS)
_RULES = {
    **dict.fromkeys(("ours", "released"), ours.DEFAULT),
    **dict.fromkeys(("ours+matmul", "released+matmul"), ours.WITH_MATMUL),
    "ours+kernels": ours.WITH_KERNELS,
}


@dataclass
class Case:
    """A row, with what its unchanged program gives."""

    row: models.Row
    inputs: tuple[Any, ...]
    expected: list[Any]
    counts: Counts

    @classmethod
    def of(cls, row: models.Row) -> "Case":
        program, inputs = models.load(*row)
        return cls(row, inputs, *run(program, inputs))

    def program(self) -> ExportedProgram:
        """A copy that the contender may ruin."""
        return models.load(*self.row)[0]

    def judge(self, outputs: list[Any], counts: Counts) -> Outcome:
        tolerance = QUANTIZED_TOLERANCE if self.row.name.endswith(models.INT8) else None
        fault = disagreement(outputs, self.expected, tolerance)
        return Outcome("wrong" if fault else "ok", counts, note=fault)


def compete(case: Case, names: Iterable[str], repeats: int = 0) -> dict[str, Outcome]:
    """With `repeats`, those whose speed is compared are timed primed and warm too."""
    outcomes = {"input": Outcome("ok", case.counts)}
    # The released engine is slow, and its speed is compared on attention alone.
    timed = {"ours", "ours+matmul"} if repeats else set()
    if repeats and case.row.name in models.ATTENTION:
        timed.add("released+matmul")
    for name in names:
        if name != "onnxruntime" or case.row.form == "native":
            try:
                outcomes[name] = _apart(name, _first_call, case, name in timed)
            except CrashError as error:
                outcomes[name] = Outcome("crashed", note=str(error))
    if repeats:
        timed.add(best_pipeline(outcomes))
    for name, outcome in outcomes.items():
        if name in timed and outcome.status == "ok":
            try:
                times, details = _apart(name, _later_calls, case, repeats)
            except CrashError as error:
                outcome.note = f"the timed run crashed: {error}"
                # A peer keeps its counts, or its crash would lower the bar for our bytes.
                outcome.status = "ok" if name in PEERS else "crashed"
            else:
                outcome.times |= times
                outcome.details |= details
    return outcomes


def best_pipeline(outcomes: dict[str, Outcome]) -> str | None:
    """ExecuTorch's correct pipeline with the fewest bytes; of equals, the fastest."""

    def rank(name: str) -> tuple[int, int, float]:
        outcome = outcomes[name]
        return outcome.counts.permuted_bytes, outcome.counts.permutes, outcome.times["cold"]

    correct = [name for name in PIPELINES if name in outcomes and outcomes[name].status == "ok"]
    return min(correct, key=rank, default=None)


def _apart(name: str, probe: Callable[..., Any], *args: Any) -> Any:
    if name in RELEASED:
        return forked(with_engine, RELEASED_ENGINE, probe, name, *args)
    return forked(probe, name, *args)


def _prepare(name: str) -> Prepare:
    if name in _RULES:
        return partial(ours.prepare, _RULES[name])
    from benchmarks.peers import executorch

    return partial(executorch.prepare, pipeline=name.removeprefix("et-"))


def _first_call(name: str, case: Case, is_timed: bool) -> Outcome:
    if name in _RULES:
        return _engine(name, case, is_timed)
    if name == "greedy":
        return case.judge(*run(ours.optimize_greedily(case.program()), case.inputs))
    if name == "onnxruntime":
        from benchmarks.peers import onnx

        return case.judge(*onnx.optimize_and_run(case.row.name, case.inputs))
    program = case.program()
    module, seconds = clocked(_prepare(name)(program))
    outcome = case.judge(*run(program, case.inputs, module))
    outcome.times["cold"] = seconds
    return outcome


def _engine(name: str, case: Case, is_timed: bool) -> Outcome:
    """The counts are of the call that a user makes, which folds constants."""
    if is_timed:
        unfolded, seconds = clocked(_prepare(name)(case.program()))
    result = ours.optimize(case.program(), _RULES[name])
    outcome = case.judge(*run(result.model, case.inputs))
    outcome.details = ours.details(result)
    if is_timed:
        outcome.times["cold"] = seconds
    if name in RELEASED:
        return outcome
    outcome.details["with_a_cause"] = ours.permutes_with_a_cause(result)
    # A time of ours counts only if the timed call gave a right result too.
    if is_timed and outcome.status == "ok":
        check = case.judge(*run(unfolded.model, case.inputs))
        outcome.status, outcome.note = check.status, check.note and f"without folding, {check.note}"
    return outcome


def _later_calls(name: str, case: Case, repeats: int) -> tuple[dict[str, float], dict[str, Any]]:
    primers = (models.load(*row)[0] for row in models.PRIMERS)
    result, times = primed_and_warm(_prepare(name), primers, case.program, repeats)
    return times, {"phases": ours.details(result)["phases"]} if name in _RULES else {}

"""The contenders of the permute benchmark, each judged in the same way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.export import ExportedProgram

from benchmarks import models, ours, speed
from benchmarks.measure import (
    QUANTIZED_TOLERANCE,
    Counts,
    Outcome,
    describe,
    disagreement,
    run,
    timed,
)

PIPELINES = ("et-remove", "et-propagate", "et-both")
OURS = ("ours", "ours+matmul", "greedy")
PEERS = (*PIPELINES, "onnxruntime")
# Not a contender of its own: it adds the count of Python calls without the index to "ours".
UNINDEXED = "unindexed"
NAMES = (*OURS, UNINDEXED, *PEERS)
_RULES = {"ours": ours.DEFAULT, "ours+matmul": ours.WITH_MATMUL}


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

    def judge(self, outputs: list[Any], counts: Counts, seconds: float) -> Outcome:
        tolerance = QUANTIZED_TOLERANCE if self.row.name.endswith(models.INT8) else None
        fault = disagreement(outputs, self.expected, tolerance)
        return Outcome("wrong" if fault else "ok", counts, seconds, fault)


def compete(case: Case, names: Iterable[str]) -> dict[str, Outcome]:
    outcomes = {"input": Outcome("ok", case.counts)}
    for name in names:
        if name == UNINDEXED:
            _count_unindexed(case, outcomes.get("ours"))
        elif name != "onnxruntime" or case.row.form == "native":
            try:
                outcomes[name] = _CONTENDERS[name](case)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # A panic in Rust is no Exception.
                outcomes[name] = Outcome("crashed", note=describe(error))
    return outcomes


def add_times(row: models.Row, outcomes: dict[str, Outcome]) -> None:
    """Times our rule sets and ExecuTorch's best pipeline, one after another and all alike."""
    timed = {name: partial(speed.prepare_ours, rules) for name, rules in _RULES.items()}
    if best := best_pipeline(outcomes):
        timed[best] = partial(speed.prepare_executorch, best.removeprefix("et-"))
    for name, prepare in timed.items():
        if (outcome := outcomes.get(name)) and outcome.status == "ok":
            found = speed.cold_and_warm(prepare, models.cache_path(*row))
            if "error" in found:
                outcome.note = f"the timed run crashed: {found['error']}"
                # The peer keeps its counts, or its crash would lower the bar for our bytes.
                outcome.status = "ok" if name in PEERS else "crashed"
            else:
                outcome.times = found


def best_pipeline(outcomes: dict[str, Outcome]) -> str | None:
    """ExecuTorch's correct pipeline with the fewest bytes; of equals, the fastest."""

    def rank(name: str) -> tuple[int, int, float]:
        outcome = outcomes[name]
        return outcome.counts.permuted_bytes, outcome.counts.permutes, outcome.seconds

    correct = [name for name in PIPELINES if name in outcomes and outcomes[name].status == "ok"]
    return min(correct, key=rank, default=None)


def _ours(rules: tuple[str, ...], case: Case) -> Outcome:
    # Cold and warm times are of a call that folds no constants, so its result is checked too.
    unfolded, seconds = timed(partial(ours.optimize, case.program(), rules, fold_constants=False))
    result = ours.optimize(case.program(), rules)
    outcome = case.judge(*run(result.model, case.inputs), seconds)
    check = case.judge(*run(unfolded.model, case.inputs), seconds)
    if outcome.status == "ok" and check.status != "ok":
        outcome.status, outcome.note = check.status, f"without folding, {check.note}"
    outcome.details = ours.details(result) | {"phases": ours.details(unfolded)["phases"]}
    return outcome


def _count_unindexed(case: Case, outcome: Outcome | None) -> None:
    if outcome is None or outcome.status != "ok":
        return
    try:
        outcome.details["python_calls_unindexed"] = ours.python_calls_without_index(case.program())
    except Exception as error:
        outcome.note = f"the run without the index crashed: {describe(error)}"


def _greedy(case: Case) -> Outcome:
    program, seconds = timed(partial(ours.optimize_greedily, case.program()))
    return case.judge(*run(program, case.inputs), seconds)


def _executorch(pipeline: str, case: Case) -> Outcome:
    from benchmarks import peer_executorch

    program = case.program()
    module, seconds = timed(peer_executorch.prepare(program, pipeline))
    return case.judge(*run(program, case.inputs, module), seconds)


def _onnxruntime(case: Case) -> Outcome:
    from benchmarks import peer_onnx

    return case.judge(*peer_onnx.optimize_and_run(case.row.name, case.inputs))


_CONTENDERS: dict[str, Callable[[Case], Outcome]] = {
    **{name: partial(_ours, rules) for name, rules in _RULES.items()},
    "greedy": _greedy,
    **{name: partial(_executorch, name.removeprefix("et-")) for name in PIPELINES},
    "onnxruntime": _onnxruntime,
}

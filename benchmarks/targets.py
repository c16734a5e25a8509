"""The project's targets for permutes and speed, judged on the rows that ran."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.measure import Outcome, geometric_mean
from benchmarks.results import RowResult

# The most that our bytes may be of ExecuTorch's, in geometric mean, with the matmul set.
MEAN_RATIO = {"main": 0.60, "sweep": 0.70}
RATIO_FLOOR = 0.1
OTHER_BYTES_RATIO = 1.1
MATRIX_PERMUTES = 44
SPEED_UP = {"ours": 3.0, "ours+matmul": 1.0}


@dataclass(frozen=True)
class Verdict:
    target: str
    met: bool
    evidence: str


def verdicts(results: list[RowResult]) -> Iterator[Verdict]:
    """A verdict for each target whose suite and contenders ran."""
    for suite in dict.fromkeys(result.suite for result in results):
        rows = [result for result in results if result.suite == suite]
        ran = {name for row in rows for name in row.outcomes}
        compared = [row for row in rows if row.peer]
        if compared and "ours" in ran:
            yield _never_worse(suite, compared)
        if compared and "ours+matmul" in ran and suite in MEAN_RATIO:
            yield _mean_ratio(suite, compared)
        if suite == "matrix" and "ours" in ran:
            yield _matrix(rows)
        if suite == "sweep" and ran & SPEED_UP.keys():
            yield _sweep(rows)
        if compared and suite in MEAN_RATIO:
            yield from (_speed(suite, compared, name) for name in SPEED_UP if name in ran)


def byte_ratio(ours: int, theirs: int) -> float:
    """Ours over theirs, floored, so that one row at zero cannot carry a geometric mean."""
    if theirs == 0:
        return 1.0 if ours == 0 else float("inf")
    return max(ours / theirs, RATIO_FLOOR)


def _never_worse(suite: str, rows: list[RowResult]) -> Verdict:
    faults = _faults(rows, "ours") + [
        f"{row.label} permutes more"
        for row, ours in _correct(rows, "ours")
        if ours.counts.permuted_bytes > row.peer.counts.permuted_bytes
    ]
    target = f"{suite}: no row permutes more bytes than ExecuTorch, default rules"
    return _verdict(target, True, f"{len(rows)} rows", faults)


def _mean_ratio(suite: str, rows: list[RowResult]) -> Verdict:
    ratios = [
        byte_ratio(ours.counts.permuted_bytes, row.peer.counts.permuted_bytes)
        for row, ours in _correct(rows, "ours+matmul")
    ]
    mean = geometric_mean(ratios) if ratios else float("nan")
    target = f"{suite}: bytes at most {MEAN_RATIO[suite]:.2f} of ExecuTorch's, with matmul"
    evidence = f"{mean:.3f} in geometric mean of {len(ratios)} rows"
    return _verdict(target, mean <= MEAN_RATIO[suite], evidence, _faults(rows, "ours+matmul"))


def _matrix(rows: list[RowResult]) -> Verdict:
    before = sum(row.outcomes["input"].counts.permutes for row, _ in _correct(rows, "ours"))
    after = sum(ours.counts.permutes for _, ours in _correct(rows, "ours"))
    target = f"matrix: at most {MATRIX_PERMUTES} permutes, default rules"
    evidence = f"{before} become {after} in {len(_correct(rows, 'ours'))} modules"
    return _verdict(target, after <= MATRIX_PERMUTES, evidence, _faults(rows, "ours"))


def _sweep(rows: list[RowResult]) -> Verdict:
    faults = []
    for name in SPEED_UP:
        faults += [f"{name} on {fault}" for fault in _failures(rows, name)]
        for row, ours in _correct(rows, name):
            named = sum(bool(r["producer"] and r["consumers"]) for r in ours.details["remaining"])
            if named < ours.counts.permutes:
                faults.append(f"{name} on {row.label} explains {named} of {ours.counts.permutes}")
    evidence = f"{len({row.name for row in rows})} architectures in {len(rows)} rows"
    target = "sweep: no crash, no wrong output, a cause for every permute left"
    return _verdict(target, True, evidence, faults)


def _speed(suite: str, rows: list[RowResult], name: str) -> Verdict:
    correct = _correct(rows, name)
    timed = [(row, row.peer.seconds / ours.seconds) for row, ours in correct if row.peer.seconds]
    # On a graph with no permute the peer returns at once, which would swamp the mean.
    ratios = [ratio for row, ratio in timed if row.outcomes["input"].counts.permutes]
    mean = geometric_mean(ratios) if ratios else float("nan")
    target = f"{suite}: {name} at least {SPEED_UP[name]:g} times as fast as ExecuTorch"
    faults = _failures(rows, name)
    if name == "ours+matmul":
        target += ", proved optimal"
        faults += [f"{row.label} not proved" for row, o in correct if not o.details["optimal"]]
    evidence = f"{mean:.2f} times in geometric mean of {len(ratios)} rows with permutes"
    if len(ratios) < len(timed):
        evidence += f" ({geometric_mean([ratio for _, ratio in timed]):.2f} of all {len(timed)})"
    return _verdict(target, mean >= SPEED_UP[name], evidence, faults)


def _correct(rows: list[RowResult], name: str) -> list[tuple[RowResult, Outcome]]:
    pairs = [(row, row.outcomes.get(name)) for row in rows]
    return [(row, outcome) for row, outcome in pairs if outcome and outcome.status == "ok"]


def _failures(rows: list[RowResult], name: str) -> list[str]:
    # A row that failed to build has no contenders, and fails with its input.
    pairs = [(row, row.outcomes.get(name, row.outcomes["input"])) for row in rows]
    return [f"{row.label} {outcome.status}" for row, outcome in pairs if outcome.status != "ok"]


def _faults(rows: list[RowResult], name: str) -> list[str]:
    """Failures, and rows where permutes were traded for too much other work."""
    faults = _failures(rows, name)
    for row, ours in _correct(rows, name):
        baseline = (row.peer or row.outcomes["input"]).counts.other_bytes
        if ours.counts.other_bytes > OTHER_BYTES_RATIO * baseline:
            faults.append(f"{row.label} has other bytes {ours.counts.other_bytes:,} > {baseline:,}")
    return faults


def _verdict(target: str, reached: bool, evidence: str, faults: list[str]) -> Verdict:
    shown = faults if len(faults) <= 8 else [*faults[:8], f"{len(faults) - 8} more"]
    return Verdict(target, reached and not faults, "; ".join([evidence, *shown]))

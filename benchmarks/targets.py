"""The project's targets for permutes and speed, judged on the rows that ran."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.ratios import correct, mean, of_bytes, speed_ups, with_permutes
from benchmarks.results import RowResult, by_suite

# The most that our bytes may be of ExecuTorch's, in geometric mean, with the matmul set.
MEAN_RATIO = {"main": 0.60, "sweep": 0.70}
OTHER_BYTES_RATIO = 1.1
MATRIX_PERMUTES = 44
# Warm against warm, on the rows that have a permute.
SPEED_UP = {"ours": 3.0, "ours+matmul": 1.0}


@dataclass(frozen=True)
class Verdict:
    target: str
    met: bool
    evidence: str


def verdicts(results: list[RowResult]) -> Iterator[Verdict]:
    """A verdict for each target whose suite and contenders ran."""
    for suite, rows in by_suite(results).items():
        ran = {name for row in rows for name in row.outcomes}
        compared = [row for row in rows if row.peer]
        if compared and "ours" in ran:
            yield _never_worse(suite, compared)
        if compared and "ours+matmul" in ran and suite in MEAN_RATIO:
            yield _mean_ratio(suite, compared)
        if suite == "matrix" and "ours" in ran:
            yield _matrix(rows)
        if ran & SPEED_UP.keys():
            yield _causes(suite, rows)
        if suite in MEAN_RATIO and any(row.peer.times for row in compared):
            yield from (_speed(suite, compared, name) for name in SPEED_UP if name in ran)


def _never_worse(suite: str, rows: list[RowResult]) -> Verdict:
    faults = _faults(rows, "ours") + [
        f"{row.label} permutes more"
        for row, ours in correct(rows, "ours")
        if ours.counts.permuted_bytes > row.peer.counts.permuted_bytes
    ]
    target = f"{suite}: no row permutes more bytes than ExecuTorch, default rules"
    return _verdict(target, True, f"{len(rows)} rows", faults)


def _mean_ratio(suite: str, rows: list[RowResult]) -> Verdict:
    permuted, moved = (of_bytes(rows, "ours+matmul", f"{k}_bytes") for k in ("permuted", "moved"))
    target = f"{suite}: permuted bytes at most {MEAN_RATIO[suite]:.2f} of ExecuTorch's, with matmul"
    evidence = f"{mean(permuted):.3f} in the mean of {len(permuted)} rows (moved {mean(moved):.3f})"
    is_met = mean(permuted) <= MEAN_RATIO[suite]
    return _verdict(target, is_met, evidence, _faults(rows, "ours+matmul"))


def _matrix(rows: list[RowResult]) -> Verdict:
    before = sum(row.outcomes["input"].counts.permutes for row, _ in correct(rows, "ours"))
    after = sum(ours.counts.permutes for _, ours in correct(rows, "ours"))
    target = f"matrix: at most {MATRIX_PERMUTES} permutes, default rules"
    evidence = f"{before} become {after} in {len(correct(rows, 'ours'))} modules"
    return _verdict(target, after <= MATRIX_PERMUTES, evidence, _faults(rows, "ours"))


def _causes(suite: str, rows: list[RowResult]) -> Verdict:
    faults = []
    for name in SPEED_UP:
        faults += [f"{name} on {fault}" for fault in _failures(rows, name)]
        for row, ours in correct(rows, name):
            named = sum(left["has_cause"] for left in ours.details["remaining"])
            if named < ours.counts.permutes:
                faults.append(f"{name} on {row.label} explains {named} of {ours.counts.permutes}")
    evidence = f"{len({row.name for row in rows})} models in {len(rows)} rows"
    target = f"{suite}: no crash, no wrong output, a cause for every permute left"
    return _verdict(target, True, evidence, faults)


def _speed(suite: str, rows: list[RowResult], name: str) -> Verdict:
    cold, warm = (speed_ups(with_permutes(rows), name, state) for state in ("cold", "warm"))
    target = f"{suite}: {name} at least {SPEED_UP[name]:g} times as fast as ExecuTorch, both warm"
    faults = _failures(rows, name)
    if name == "ours+matmul":
        target += ", with a proof of each optimum"
        unproved = [row for row, ours in correct(rows, name) if not ours.details["optimal"]]
        faults += [f"{row.label} not proved" for row in unproved]
    evidence = f"{mean(warm):.2f} times ({mean(cold):.2f} cold) in {len(warm)} rows with permutes"
    return _verdict(target, mean(warm) >= SPEED_UP[name], evidence, faults)


def _failures(rows: list[RowResult], name: str) -> list[str]:
    # A row that failed to build has no contenders, and fails with its input.
    pairs = [(row, row.outcomes.get(name, row.outcomes["input"])) for row in rows]
    return [f"{row.label} {outcome.status}" for row, outcome in pairs if outcome.status != "ok"]


def _faults(rows: list[RowResult], name: str) -> list[str]:
    """Failures, and rows where permutes were traded for too much other work."""
    faults = _failures(rows, name)
    for row, ours in correct(rows, name):
        baseline = (row.peer or row.outcomes["input"]).counts.other_bytes
        if ours.counts.other_bytes > OTHER_BYTES_RATIO * baseline:
            faults.append(f"{row.label} has other bytes {ours.counts.other_bytes:,} > {baseline:,}")
    return faults


def _verdict(target: str, reached: bool, evidence: str, faults: list[str]) -> Verdict:
    shown = faults if len(faults) <= 8 else [*faults[:8], f"{len(faults) - 8} more"]
    return Verdict(target, reached and not faults, "; ".join([evidence, *shown]))

"""The project's targets for permutes and speed, judged on the rows that ran."""

from collections.abc import Iterator

from benchmarks.measure import Verdict
from benchmarks.models import ATTENTION, SWINS
from benchmarks.suites.permutes.ratios import (
    by_model,
    correct,
    mean,
    of_bytes,
    speed_ups,
    timed_pairs,
    with_permutes,
)
from benchmarks.suites.permutes.results import RowResult, by_suite
from benchmarks.suites.permutes.speed import STATES

# The other suites are of graphs too small, or too unlike a model, to be worth timing.
TIMED_SUITES = ("main", "sweep")
# The most that our bytes may be of ExecuTorch's, in geometric mean, with the matmul set.
MEAN_RATIO = {"main": 0.60, "sweep": 0.70}
# The same of all moved bytes, with the kernels set too.
MOVED_RATIO = {"main": 0.57, "sweep": 0.576}
OTHER_BYTES_RATIO = 1.1
MATRIX_PERMUTES = 44
# Times ExecuTorch's speed, warm against warm, on the rows that have a permute.
SPEED_UP = {"ours": {"main": 10, "sweep": 7}, "ours+matmul": {"main": 1, "sweep": 1}}
# With the default rules, a row that takes longer than this must not be slower than ExecuTorch.
NOTICEABLE_SECONDS = 0.1
# Times the released engine's speed, warm against warm, with the matmul set.
OVER_RELEASED = {"Swin-T and SwinV2": (SWINS, 4), "other attention models": (ATTENTION - SWINS, 2)}
_AS_RELEASED = {"ours": "released", "ours+matmul": "released+matmul"}
_AS_RELEASED["ours+kernels"] = "released+matmul"


def verdicts(results: list[RowResult]) -> Iterator[Verdict]:
    """A verdict for each target whose suite and contenders ran."""
    for suite, rows in by_suite(results).items():
        ran = {name for row in rows for name in row.outcomes}
        compared = [row for row in rows if row.peer]
        if compared and "ours" in ran:
            yield _never_worse(suite, compared)
        if compared and "ours+matmul" in ran and suite in MEAN_RATIO:
            yield _mean_ratio(suite, compared)
        if compared and "ours+kernels" in ran and suite in MOVED_RATIO:
            yield _moved_ratio(suite, compared)
        if suite == "matrix" and "ours" in ran:
            yield _matrix(rows)
        if ran & SPEED_UP.keys():
            yield _causes(suite, rows)
        permuting = with_permutes(compared)
        if any("warm" in row.peer.times for row in permuting):
            yield from (_speed(suite, compared, name) for name in SPEED_UP if name in ran)
            if "ours" in ran:
                yield _never_slower(suite, permuting)
        for name, released in _AS_RELEASED.items():
            if {name, released} <= ran:
                yield _moves_no_more(suite, rows, name)
    for label, (models, factor) in OVER_RELEASED.items():
        rows = [row for row in results if row.name in models and "ours+matmul" in row.outcomes]
        if any("warm" in released.times for _, released in correct(rows, "released+matmul")):
            yield _faster_than_released(label, rows, factor)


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


def _moved_ratio(suite: str, rows: list[RowResult]) -> Verdict:
    moved, permuted = (of_bytes(rows, "ours+kernels", f"{k}_bytes") for k in ("moved", "permuted"))
    faults = _faults(rows, "ours+kernels") + [
        f"{row.label} does more arithmetic"
        for row, ours in correct(rows, "ours+kernels")
        if ours.counts.multiply_adds > row.outcomes["input"].counts.multiply_adds
    ]
    target = f"{suite}: moved bytes at most {MOVED_RATIO[suite]} of ExecuTorch's, with kernels"
    evidence = f"{mean(moved):.3f} in the mean of {len(moved)} rows (permuted {mean(permuted):.3f})"
    return _verdict(target, mean(moved) <= MOVED_RATIO[suite], evidence, faults)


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
            named = ours.details["with_a_cause"]
            if named < ours.counts.permutes:
                faults.append(f"{name} on {row.label} explains {named} of {ours.counts.permutes}")
    evidence = f"{len({row.name for row in rows})} models in {len(rows)} rows"
    target = f"{suite}: no crash, no wrong output, a cause for every permute left"
    return _verdict(target, True, evidence, faults)


def _speed(suite: str, rows: list[RowResult], name: str) -> Verdict:
    factor = SPEED_UP[name][suite]
    target = f"{suite}: {name} at least {factor} times as fast as ExecuTorch, both warm"
    faults = _failures(rows, name)
    if name == "ours+matmul":
        target += ", with a proof of each optimum"
        unproved = [row for row, ours in correct(rows, name) if not ours.details["optimal"]]
        faults += [f"{row.label} not proved" for row in unproved]
    rows = with_permutes(rows)
    is_met = mean(speed_ups(rows, name, "warm")) >= factor
    return _verdict(target, is_met, _mean_speed(rows, name, "executorch"), faults)


def _never_slower(suite: str, rows: list[RowResult]) -> Verdict:
    pairs = timed_pairs(rows, "ours")
    faults = _failures(rows, "ours") + [
        f"{row.label} takes {own['warm']:.2f} s against {peer['warm']:.2f}"
        for row, own, peer in pairs
        if own["warm"] > max(peer["warm"], NOTICEABLE_SECONDS)
    ]
    target = f"{suite}: no row of over {NOTICEABLE_SECONDS} s is slower than ExecuTorch, both warm"
    return _verdict(target, True, f"{len(pairs)} rows that have a permute", faults)


def _moves_no_more(suite: str, rows: list[RowResult], name: str) -> Verdict:
    released = _AS_RELEASED[name]
    # A row on which the released engine failed was not compared, and must not pass as if it was.
    faults = _failures(rows, name) + [f"{released} on {f}" for f in _failures(rows, released)]
    fewer = 0
    for row, theirs in correct(rows, released):
        if (own := row.outcomes[name]).status == "ok":
            moved, bound = own.counts.moved_bytes, theirs.counts.moved_bytes
            fewer += moved < bound
            faults += [f"{row.label} moves {moved:,} > {bound:,}"] * (moved > bound)
    target = f"{suite}: {name} moves no more bytes than the released engine on any row"
    return _verdict(target, True, f"fewer on {fewer} of {len(rows)} rows", faults)


def _faster_than_released(label: str, rows: list[RowResult], factor: float) -> Verdict:
    pair = "ours+matmul", "released+matmul"
    models = by_model(speed_ups(rows, pair[0], "warm", pair[1]))
    faults = [f"{name} on {fault}" for name in pair for fault in _failures(rows, name)]
    faults += [f"{model} {value:.2f}" for model, value in models.items() if value < factor]
    target = f"{label}: each {factor} times as fast as the released engine, with matmul, both warm"
    return _verdict(target, True, _mean_speed(rows, *pair), faults)


def _mean_speed(rows: list[RowResult], name: str, rival: str) -> str:
    cold, primed, warm = (speed_ups(rows, name, state, rival) for state in STATES)
    others = f"{mean(primed):.2f} primed, {mean(cold):.2f} cold"
    return f"{mean(warm):.2f} times ({others}) in the mean of {len(warm)} rows"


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

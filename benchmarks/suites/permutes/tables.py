"""The permute benchmark's results as tables."""

from collections.abc import Callable
from dataclasses import astuple
from statistics import fmean

from rich.markup import escape
from rich.table import Table

from benchmarks.display import table
from benchmarks.measure import Counts, Outcome
from benchmarks.suites.permutes.contenders import OURS, best_pipeline
from benchmarks.suites.permutes.results import RowResult
from benchmarks.suites.permutes.speed import STATES


def details(rows: list[RowResult]) -> Table:
    """Everything measured, one line for each contender on each row."""
    result = table(
        "Each contender (* ExecuTorch's best)",
        ("row", "contender", "outputs"),
        ("permutes", "bytes", "other ops", "other bytes", "moved bytes"),
        (f"{state} s" for state in STATES),
        ("matches", "kept", "calls", "e-nodes", "gap"),
    )
    for row in rows:
        best = best_pipeline(row.outcomes)
        for name, outcome in row.outcomes.items():
            label = row.label if name == "input" else ""
            result.add_row(label, name + "*" * (name == best), *_cells(outcome))
        result.add_section()
    return result


def phases(rows: list[RowResult]) -> Table:
    """Where our time goes. Each row weighs the same, as it does in a geometric mean."""
    runs: dict[str, list[dict[str, float]]] = {}
    for row in rows:
        for name, outcome in row.outcomes.items():
            if name in OURS and (seconds := outcome.details.get("phases")):
                runs.setdefault(name, []).append(seconds)
    names = list(dict.fromkeys(phase for found in runs.values() for run in found for phase in run))
    result = table(f"{rows[0].suite}: mean share of the time", ("contender",), names)
    for name, found in runs.items():
        shares = (fmean(run.get(phase, 0) / sum(run.values()) for run in found) for phase in names)
        result.add_row(name, *(f"{share:.0%}" for share in shares))
    return result


def comparison(rows: list[RowResult], earlier: list[RowResult]) -> Table:
    """What changed since an earlier run. Time counts as changed beyond a quarter."""
    before = {(row.label, name): o for row in earlier for name, o in row.outcomes.items()}
    result = table(
        "Changes since the earlier run",
        ("row", "contender"),
        ("permutes (bytes) before", "now", "other bytes", "moved bytes", "warm time"),
    )
    shared = 0
    for row in rows:
        for name, new in row.outcomes.items():
            if (old := before.get((row.label, name))) is None:
                continue
            shared += 1
            both_timed = "warm" in new.times and "warm" in old.times
            time = new.times["warm"] / old.times["warm"] if both_timed else 1.0
            if (old.status, old.counts) != (new.status, new.counts) or not 0.8 <= time <= 1.25:
                growth = [_growth(old, new, figure) for figure in ("other_bytes", "moved_bytes")]
                result.add_row(row.label, name, _brief(old), _brief(new), *growth, f"×{time:.2f}")
    result.caption = f"{result.row_count} of {shared} shared results changed"
    return result


def notes(rows: list[RowResult]) -> list[str]:
    """Why each wrong or crashed result is so, and each of our runs that stopped early."""
    lines = []
    for row in rows:
        for name, outcome in row.outcomes.items():
            if outcome.note:
                lines.append(f"{row.label}, {name}: {outcome.note}")
            if (reason := outcome.details.get("stop_reason", "saturated")) != "saturated":
                lines.append(f"{row.label}, {name}: stopped by {reason}")
    return [escape(line) for line in lines]


def side_by_side(row: RowResult) -> dict[str, Outcome]:
    """A row's outcomes, with ExecuTorch's pipelines reduced to the best one."""
    best = best_pipeline(row.outcomes)
    return {
        "executorch" if name.startswith("et-") else name: outcome
        for name, outcome in row.outcomes.items()
        if not name.startswith("et-") or best in (name, None)
    }


def cell(outcome: Outcome | None, show: Callable[[Counts], str]) -> str:
    if outcome is None:
        return ""
    if outcome.status != "ok":
        return f"[red]{outcome.status.upper()}[/]"
    return show(outcome.counts)


def _brief(outcome: Outcome) -> str:
    return cell(outcome, lambda counts: f"{counts.permutes} ({counts.permuted_bytes:,})")


def _growth(old: Outcome, new: Outcome, figure: str) -> str:
    before, now = (getattr(outcome.counts, figure, None) for outcome in (old, new))
    return "" if before is None or now is None else f"{now - before:+,}"


def _cells(outcome: Outcome) -> list[str]:
    status = "agree" if outcome.status == "ok" else _brief(outcome)
    if outcome.counts is None:
        return [status]
    cells = [status, *(f"{count:,}" for count in astuple(outcome.counts))]
    cells += [f"{outcome.times[state]:.3f}" if state in outcome.times else "" for state in STATES]
    if found := outcome.details:
        keys = ("matches", "kept", "python_calls", "enodes")
        cells += [f"{found[key]:,}" for key in keys]
        gap = f"{found['gap']:.2%}" if found["gap"] < 1 else "unknown"
        cells.append("optimal" if found["optimal"] else gap)
    return cells

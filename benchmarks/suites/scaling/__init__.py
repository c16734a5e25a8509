"""The scaling benchmark: which probes to run, and the target that each must meet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rich.table import Table

from benchmarks import display
from benchmarks.isolation import isolated
from benchmarks.measure import Verdict
from benchmarks.models.large_graphs import KINDS
from benchmarks.release import RELEASED_ENGINE, with_engine
from benchmarks.suites.scaling import probes
from benchmarks.suites.scaling.probes import Figures

MB = 2**20
# Ten times the nodes may take fifteen times the time and memory.
GROWTH_SLACK = 1.5
MOST_MEMORY = 2 * 10**9
SMALL_RATIO = 100
IDLE_RATIO = 1.5
OVERSHOOT_SECONDS = 1.0


@dataclass(frozen=True)
class Check:
    name: str
    target: str
    probe: Callable[..., Figures]
    calls: list[tuple[Any, ...]]
    judge: Callable[..., tuple[bool, str]]
    beside_released: bool = False
    """Whether the released engine makes each call too. Its figures are under "released"."""


def select(asked: Sequence[str], sizes: list[int], limit: float) -> list[Check]:
    if len(set(sizes)) < 2 or sizes[0] <= 0:
        raise ValueError("growth needs at least two different, positive sizes")
    checks = _checks(sizes, limit)

    def names(check: Check) -> set[str]:
        return {check.name, check.name.partition(":")[0]}

    for word in asked:
        if not any(word in names(check) for check in checks):
            known = ", ".join(check.name for check in checks)
            raise ValueError(f"unknown check {word!r}; expected one of {known}")
    return [check for check in checks if not asked or names(check) & set(asked)]


def main(checks: list[Check], out: Path, jobs: int) -> bool:
    """Run and report. False if a probe crashed or gave a wrong model."""
    environment = display.environment()
    runs: dict[str, list[Figures]] = {check.name: [] for check in checks}
    calls = [(check, args) for check in checks for args in check.calls]
    found = display.work_through(lambda call: _run(*call), calls, lambda call: call[0].name, jobs)
    for (check, _), figures in zip(calls, found, strict=True):
        runs[check.name].append(figures)
    verdicts = [verdict(check, runs[check.name]) for check in checks]
    display.write_json(out, {"environment": environment, "targets": verdicts, "runs": runs})
    if (phases := _table(runs)).row_count:
        display.show(phases)
    for judged in verdicts:
        display.show_verdict(judged.target, judged.met, judged.evidence)
    display.console.print(f"Wrote {out}", soft_wrap=True)
    return not any(_fault(figures) for figures in found)


def verdict(check: Check, runs: list[Figures]) -> Verdict:
    faults = [fault for figures in runs if (fault := _fault(figures))]
    met, evidence = (False, faults[0]) if faults else check.judge(*runs)
    return Verdict(f"{check.name}, {check.target}", met, evidence)


def _checks(sizes: list[int], limit: float) -> list[Check]:
    bound = GROWTH_SLACK * sizes[-1] / sizes[0]
    growth = (
        f"{sizes[0]:,} to {sizes[-1]:,} nodes in at most {bound:g} times the time and memory, "
        f"ending under {MOST_MEMORY / 1e9:g} GB and in no more memory than the released engine"
    )
    return [
        *(
            Check(
                f"growth:{kind}",
                growth,
                probes.sized,
                [(kind, size) for size in sizes],
                partial(_growth, bound),
                beside_released=True,
            )
            for kind in KINDS
        ),
        Check(
            "small",
            f"ten nodes in at most {SMALL_RATIO} times a deepcopy of the Graph",
            probes.small,
            [()],
            partial(_ratio, SMALL_RATIO),
        ),
        Check(
            "idle-rules",
            f"{probes.IDLE_RULES} rules that match nothing take at most {IDLE_RATIO} times as long",
            probes.idle_rules,
            [()],
            partial(_ratio, IDLE_RATIO),
        ),
        *(
            Check(
                f"weights:{kind}",
                "a 7B Llama with no weight allocated",
                probes.weightless_llama,
                [(kind,)],
                _weights,
            )
            for kind in ("meta", "fake")
        ),
        *(
            Check(
                f"exploding:{kind}",
                f"correct, no worse, and at most {OVERSHOOT_SECONDS:g} s past a {limit:g} s limit",
                probes.exploding,
                [(kind, limit)],
                partial(_exploding, limit),
            )
            for kind in ("rank5", "rank6", "sum")
        ),
        Check(
            "exploding:interrupt",
            f"Ctrl-C heard within {OVERSHOOT_SECONDS:g} s",
            probes.interrupted,
            [(limit,)],
            _interrupted,
        ),
    ]


def _run(check: Check, args: tuple[Any, ...]) -> Figures:
    figures = isolated(check.probe, *args)
    if check.beside_released:
        figures["released"] = isolated(with_engine, RELEASED_ENGINE, check.probe, *args)
    return figures


def _fault(figures: Figures) -> str:
    if "error" in figures:
        return f"CRASHED, {figures['error']}"
    return f"WRONG, {figures['wrong']}" if figures.get("wrong") else ""


def _growth(bound: float, *runs: Figures) -> tuple[bool, str]:
    first, last = runs[0], runs[-1]
    time = last["seconds"] / first["seconds"]
    # Below a megabyte, resident memory says more about the allocator than about the run.
    memory = last["memory"] / max(first["memory"], MB)
    # A run that a limit cut short would look linear.
    early = sorted({run["stop_reason"] for run in runs} - {"saturated"})
    evidence = f"time ×{time:.1f}, memory ×{memory:.1f}"
    evidence += f", stopped by {', '.join(early)}" if early else ""
    released = last["released"]
    if fault := _fault(released):
        return False, f"{evidence}; the released engine {fault}"
    shares = (last[figure] / max(released[figure], 1e-9) for figure in ("seconds", "memory"))
    evidence += "; {:.2f} of the released engine's time and {:.2f} of its memory".format(*shares)
    is_small = last["memory"] <= min(released["memory"], MOST_MEMORY)
    return max(time, memory) <= bound and is_small and not early, evidence


def _ratio(bound: float, run: Figures) -> tuple[bool, str]:
    ratio = run["seconds"] / run["baseline"]
    evidence = f"×{ratio:.2f} ({run['seconds'] * 1e3:.2f} ms against {run['baseline'] * 1e3:.2f})"
    return ratio <= bound, evidence


def _weights(run: Figures) -> tuple[bool, str]:
    evidence = (
        f"{run['parameters']:,} parameters, {run['allocated']:,} bytes stored, peak "
        f"{run['memory'] / MB:.0f} MiB (the smallest matrix is {run['smallest_matrix'] / MB:.0f})"
    )
    return max(run["allocated"], run["memory"]) < run["smallest_matrix"], evidence


def _exploding(limit: float, run: Figures) -> tuple[bool, str]:
    overshoot = max(run["wall_seconds"] - limit, 0)
    evidence = (
        f"{run['stop_reason']} after {run['wall_seconds']:.2f} s, {overshoot:.2f} s over, "
        f"{run['memory'] / MB:,.0f} MiB, cost {run['cost_before']:,.0f} to {run['cost_after']:,.0f}"
    )
    return overshoot <= OVERSHOOT_SECONDS and run["cost_after"] <= run["cost_before"], evidence


def _interrupted(run: Figures) -> tuple[bool, str]:
    evidence = f"{run['wait']:.2f} s at the worst of {run['interrupts']} moments"
    return run["wait"] <= OVERSHOOT_SECONDS, evidence


def _table(runs: dict[str, list[Figures]]) -> Table:
    rows = [
        (label, side)
        for name, found in runs.items()
        for run in found
        for label, side in ((name, run), ("  released", run.get("released", {})))
        if "phases" in side
    ]
    phases = list(dict.fromkeys(phase for _, run in rows for phase in run["phases"]))
    result = display.table(
        "Time, memory and seconds per phase",
        ("graph", "stop"),
        ("nodes", "permutes", "left", "e-nodes", "peak MiB", "CPU s"),
        phases,
    )
    for name, run in rows:
        result.add_row(
            name,
            run["stop_reason"],
            *(f"{run[key]:,}" for key in ("nodes", "permutes_before", "permutes_after", "enodes")),
            f"{run['memory'] / MB:,.1f}",
            f"{run['seconds']:.2f}",
            *(f"{run['phases'].get(phase, 0):.2f}" for phase in phases),
        )
    return result

"""The permute benchmark: every contender on every row, side by side in one run."""

import gc
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import contenders, display, models, summary, tables
from benchmarks.contenders import Case, add_times, compete
from benchmarks.measure import Outcome, describe
from benchmarks.results import RowResult, write_json
from benchmarks.targets import MEAN_RATIO, verdicts

_GROUPS = {"executorch": contenders.PIPELINES}


def select_rows(suites: Sequence[str], patterns: Sequence[str]) -> list[tuple[str, models.Row]]:
    """The rows of `suites` that match a pattern, `NAME` or `NAME:FORM` with shell wildcards."""
    if "all" in suites or (patterns and not suites):
        suites = models.SUITES
    rows = [(suite, row) for suite in suites or ["main"] for row in models.rows(suite)]

    def matches(row: models.Row, pattern: str) -> bool:
        return fnmatchcase(row.name, pattern) or fnmatchcase(":".join(row), pattern)

    for pattern in patterns:
        if not any(matches(row, pattern) for _, row in rows):
            raise ValueError(f"no model matches {pattern!r}; the `models` command lists them")
    return [(s, row) for s, row in rows if any(matches(row, p) for p in patterns or ["*"])]


def select_contenders(asked: Sequence[str], peers: bool) -> list[str]:
    chosen = {name for word in asked or contenders.NAMES for name in _GROUPS.get(word, [word])}
    if unknown := sorted(chosen - set(contenders.NAMES)):
        known = ", ".join([*contenders.NAMES, *_GROUPS])
        raise ValueError(f"unknown contender {unknown[0]!r}; expected one of {known}")
    return [n for n in contenders.NAMES if n in chosen and (peers or n not in contenders.PEERS)]


def measure(rows: list[tuple[str, models.Row]], names: list[str], speed: bool) -> list[RowResult]:
    compete(Case.of(models.WARM_UP), names)
    results = []
    for suite, row in display.track(rows, lambda item: " ".join(item[1])):
        try:
            case = Case.of(row)
        except Exception as error:
            outcomes = {"input": Outcome("crashed", note=describe(error))}
        else:
            # Otherwise a contender pays for collecting the heap of every library imported so far.
            gc.collect()
            gc.freeze()
            outcomes = compete(case, names)
            gc.unfreeze()
            # The other suites are of graphs too small, or too unlike a model, to be worth timing.
            if speed and suite in MEAN_RATIO:
                add_times(row, outcomes)
        results.append(RowResult(suite, *row, outcomes))
    return results


def main(
    rows: list[tuple[str, models.Row]],
    names: list[str],
    out: Path,
    earlier: list[RowResult] | None,
    brief: bool,
    speed: bool,
) -> bool:
    """Run and report. False if one of our results is wrong or crashed."""
    from benchmarks.plot import plot

    environment = display.environment()
    results = measure(rows, names, speed)
    judged = list(verdicts(results))
    write_json(out, {"environment": environment, "targets": judged, "rows": results})
    plot(results, out.with_suffix(".png"))
    shown = summary.summary(results)
    out.with_suffix(".md").write_text("\n".join(map(summary.markdown, shown)))

    if not brief:
        display.show(tables.details(results))
    for content in shown:
        display.show(content)
    if earlier is not None:
        display.show(tables.comparison(results, earlier))
    for line in tables.notes(results):
        display.console.print(line, soft_wrap=True)
    for verdict in judged:
        display.show_verdict(verdict.target, verdict.met, verdict.evidence)
    display.console.print(f"Wrote {out}, with a .md and a .png beside it", soft_wrap=True)
    return all(
        outcome.status == "ok"
        for result in results
        for name, outcome in result.outcomes.items()
        if name not in contenders.PEERS
    )

"""The permute benchmark: every contender on every row, side by side in one run."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from benchmarks import display, models
from benchmarks.isolation import CrashError, forked
from benchmarks.measure import Outcome
from benchmarks.release import require_released_engine
from benchmarks.suites.permutes import contenders, summary, tables
from benchmarks.suites.permutes.contenders import Case, compete
from benchmarks.suites.permutes.results import RowResult
from benchmarks.suites.permutes.targets import TIMED_SUITES, verdicts

_GROUPS = {"executorch": contenders.PIPELINES, "released": contenders.RELEASED}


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
        known = ", ".join(dict.fromkeys([*contenders.NAMES, *_GROUPS]))
        raise ValueError(f"unknown contender {unknown[0]!r}; expected one of {known}")
    names = [n for n in contenders.NAMES if n in chosen and (peers or n not in contenders.PEERS)]
    if set(names) & set(contenders.RELEASED):
        require_released_engine()
    return names


def measure(entry: tuple[str, models.Row], names: list[str], repeats: int) -> RowResult:
    suite, row = entry
    try:
        case = forked(Case.of, row)
    except CrashError as error:
        return RowResult(suite, *row, {"input": Outcome("crashed", note=str(error))})
    return RowResult(suite, *row, compete(case, names, repeats if suite in TIMED_SUITES else 0))


def main(
    rows: list[tuple[str, models.Row]],
    names: list[str],
    out: Path,
    earlier: list[RowResult] | None,
    brief: bool,
    repeats: int,
    jobs: int,
) -> bool:
    """Run and report. False if one of our results is wrong or crashed."""
    from benchmarks.suites.permutes.plot import plot

    environment = display.environment()
    for primer in models.PRIMERS if repeats else ():
        # Exported now, and not by the first process that is timed.
        forked(Case.of, primer)
    work = partial(measure, names=names, repeats=repeats)
    results = display.work_through(work, rows, lambda item: " ".join(item[1]), jobs)
    judged = list(verdicts(results))
    display.write_json(out, {"environment": environment, "targets": judged, "rows": results})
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

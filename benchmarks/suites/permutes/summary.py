"""The tables of docs/benchmarks.md, from the results of a permute run."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from rich.table import Table
from rich.text import Text

from benchmarks.display import table
from benchmarks.measure import Counts
from benchmarks.suites.permutes import ratios, tables
from benchmarks.suites.permutes.contenders import OURS
from benchmarks.suites.permutes.results import RowResult, by_suite
from benchmarks.suites.permutes.speed import STATES

_TITLES = {
    "input": "Input",
    "ours": "`layout`",
    "ours+matmul": "`layout`, `matmul`",
    "ours+kernels": "and `kernels`",
    "greedy": "Greedy",
    "released": "Released `layout`",
    "released+matmul": "Released `layout`, `matmul`",
    "executorch": "ExecuTorch",
    "onnxruntime": "ONNX Runtime",
}
_RULE_SETS = ("ours", "ours+matmul")


def summary(results: list[RowResult]) -> list[Table]:
    """Each row of the first suite, and what every suite comes to. Empty tables are left out."""
    first = next(iter(by_suite(results).values()))
    found = [
        each_row(first, "permutes (MB)", lambda c: f"{c.permutes} ({_mb(c.permuted_bytes)})"),
        each_row(first, "moved MB", lambda counts: _mb(counts.moved_bytes)),
        means(results),
        totals(results),
        effort(first),
        times(first),
        speed_ups(results),
        over_released(results),
        tables.phases(first),
    ]
    return [content for content in found if content.row_count]


def each_row(rows: list[RowResult], title: str, show: Callable[[Counts], str]) -> Table:
    names = _contenders(rows)
    result = table(f"{rows[0].suite}: {title}", ("Row",), map(_TITLES.get, names))
    for row in rows:
        outcomes = tables.side_by_side(row)
        result.add_row(row.label, *(tables.cell(outcomes.get(name), show) for name in names))
    return result


def means(results: list[RowResult]) -> Table:
    names = [name for name in _contenders(results) if name in OURS]
    result = table("Bytes over ExecuTorch's", ("Suite", "Bytes", "Figure"), map(_TITLES.get, names))
    for suite, rows in by_suite(results).items():
        for kind in ("permuted", "moved"):
            columns = [_figures(ratios.of_bytes(rows, name, f"{kind}_bytes")) for name in names]
            for figure in dict.fromkeys(figure for column in columns for figure in column):
                result.add_row(suite, kind, figure, *(c.get(figure, "") for c in columns))
    return result


def totals(results: list[RowResult]) -> Table:
    names = _contenders(results)
    result = table("Permutes (moved MB) in all", ("Suite",), ("Rows", *map(_TITLES.get, names)))
    for suite, rows in by_suite(results).items():
        result.add_row(suite, str(len(rows)), *(_total(rows, name) for name in names))
    return result


def effort(rows: list[RowResult]) -> Table:
    keys = {
        "matches": "Matches",
        "kept": "Nodes built or removed",
        "python_calls": "Python calls",
    }
    result = table(f"{rows[0].suite}: the search in all", ("Rules",), (*keys.values(), "Proved"))
    for name in (*_RULE_SETS, "ours+kernels"):
        if found := [outcome.details for _, outcome in ratios.correct(rows, name)]:
            sums = [f"{sum(run[key] for run in found):,}" for key in keys]
            proved = sum(run["optimal"] for run in found)
            result.add_row(_TITLES[name], *sums, f"{proved} of {len(rows)}")
    return result


def times(rows: list[RowResult]) -> Table:
    names = [name for name in _contenders(rows) if name in (*_RULE_SETS, "executorch")]
    headers = ("E-nodes", *map(_TITLES.get, names))
    result = table(f"{rows[0].suite}: CPU seconds, {' / '.join(STATES)}", ("Row",), headers)
    for row in rows:
        outcomes = tables.side_by_side(row)
        taken = [outcomes[name].times if name in outcomes else {} for name in names]
        cells = [" / ".join(f"{own[state]:.2f}" for state in own) for own in taken]
        if any("warm" in own for own in taken):
            enodes = outcomes["ours"].details.get("enodes") if "ours" in outcomes else None
            result.add_row(row.label, f"{enodes:,}" if enodes else "", *cells)
    return result


def speed_ups(results: list[RowResult]) -> Table:
    columns = [(name, state) for name in _RULE_SETS for state in STATES]
    headers = [f"{_TITLES[name]}: {state}" for name, state in columns]
    result = table("Times as fast as ExecuTorch, in the mean", ("Rows",), headers)
    for label, rows in _timed_groups(results):
        found = [ratios.speed_ups(rows, *column) for column in columns]
        if any(found):
            result.add_row(label, *(f"{ratios.mean(own):.2f}" if own else "" for own in found))
    return result


def over_released(results: list[RowResult]) -> Table:
    title = "Times as fast as the released engine, with `layout` and `matmul`"
    result = table(title, ("Model",), map(str.capitalize, STATES))
    columns = [
        ratios.by_model(ratios.speed_ups(results, "ours+matmul", state, "released+matmul"))
        for state in STATES
    ]
    for model in columns[0]:
        result.add_row(model, *(f"{column[model]:.2f}" for column in columns))
    return result


def markdown(content: Table) -> str:
    columns = content.columns
    lines = [[column.header for column in columns], *zip(*(c.cells for c in columns), strict=True)]
    head, *body = [f"| {' | '.join(Text.from_markup(c).plain for c in line)} |" for line in lines]
    rule = "|".join("--:" if column.justify == "right" else "---" for column in columns)
    return "\n".join([f"{content.title}", "", head, f"|{rule}|", *body, ""])


def _timed_groups(results: list[RowResult]) -> Iterator[tuple[str, list[RowResult]]]:
    for suite, rows in by_suite(results).items():
        if len(permuting := ratios.with_permutes(rows)) < len(rows):
            yield f"{suite}: the {len(permuting)} rows that have a permute", permuting
        yield f"{suite}: all {len(rows)} rows", rows


def _figures(found: Sequence[ratios.Ratio]) -> dict[str, str]:
    if not found:
        return {}
    worst = ratios.worst_without_one(found)
    return {
        "Mean": f"{ratios.mean(found):.2f}",
        "Mean without the best model": f"{worst.value:.2f} ({worst.model})" if worst else "",
        "Median": f"{statistics.median(ratio.value for ratio in found):.2f}",
        "Rows above 1": f"{sum(ratio.value > 1 for ratio in found)} of {len(found)}",
    }


def _total(rows: list[RowResult], name: str) -> str:
    outcomes = [tables.side_by_side(row).get(name) for row in rows]
    counts = [outcome.counts for outcome in outcomes if outcome and outcome.status == "ok"]
    if not counts:
        return ""
    total = f"{sum(c.permutes for c in counts):,} ({_mb(sum(c.moved_bytes for c in counts))})"
    return total if len(counts) == len(rows) else f"{total} in {len(counts)} rows"


def _contenders(rows: list[RowResult]) -> list[str]:
    ran = {name for row in rows for name in tables.side_by_side(row)}
    return [name for name in _TITLES if name in ran]


def _mb(size: int) -> str:
    return f"{size / 1e6:,.1f}"

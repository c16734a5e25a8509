"""One picture of a permute run: the share of the input's permuted bytes that is left."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.suites.permutes.results import RowResult
from benchmarks.suites.permutes.tables import side_by_side

_COLOURS = {
    "executorch": "#e69f00",
    "onnxruntime": "#cc79a7",
    "greedy": "#999999",
    "ours": "#56b4e9",
    "ours+matmul": "#0072b2",
    "ours+kernels": "#009e73",
}


def plot(rows: list[RowResult], path: Path) -> None:
    rows = [row for row in rows if (c := row.outcomes["input"].counts) and c.permuted_bytes]
    columns = [side_by_side(row) for row in rows]
    names = [name for name in _COLOURS if any(name in column for column in columns)]
    height = 1.5 + len(rows) * (0.12 + 0.09 * len(names))
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = figure.subplots()
    for slot, name in enumerate(names):
        thickness = 0.8 / len(names)
        places, shares, labels = [], [], []
        for index, outcomes in enumerate(columns):
            if outcome := outcomes.get(name):
                ok = outcome.status == "ok"
                before = outcomes["input"].counts.permuted_bytes
                places.append(index - 0.4 + (slot + 0.5) * thickness)
                shares.append(outcome.counts.permuted_bytes / before if ok else 0)
                labels.append(str(outcome.counts.permutes) if ok else f"{name}: {outcome.status}")
        bars = axes.barh(places, shares, thickness, color=_COLOURS[name], label=name)
        axes.bar_label(bars, labels, fontsize=6, padding=2)
    axes.set_yticks(range(len(rows)), [row.label for row in rows], fontsize=8)
    axes.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Permuted bytes left, of the input's (beside each bar, the permutes left)")
    axes.spines[["top", "right"]].set_visible(False)
    if names:
        figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=130)

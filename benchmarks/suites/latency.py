"""Latency of a `.pte` in ExecuTorch's runtime: its own two routes, and `rewrite_and_lower`."""

import fnmatch
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import display, models
from benchmarks.isolation import isolated
from benchmarks.measure import QUANTIZED_TOLERANCE, disagreement, geometric_mean
from benchmarks.models import sweep

TARGETS = ("xnnpack", "portable")
_FIVE = ("mobilenet_v3_small", "shufflenet_v2_x0_5", "convnext_tiny", "swin_t", "mobilevit_xxs")
_GROUPS = {
    "five": _FIVE,
    "attention": [n for n in sweep.CONVOLUTIONAL | sweep.SEQUENTIAL if n in models.ATTENTION],
    # Stock ExecuTorch cannot load its own int8 Swin.
    "int8": [name + models.INT8 for name in _FIVE if name != "swin_t"],
    "others": [name for name in sweep.CONVOLUTIONAL if name not in models.ATTENTION],
}
_BY_DEFAULT = {"xnnpack": ("five", "attention", "int8"), "portable": ("five",)}
_GOALS = {("xnnpack", "five"): 1.3, ("xnnpack", "attention"): 1.2}
_NOISE, _GROWTH = 1.05, 1.1
Run = tuple[str, str]
"""A model and a target."""


def select(patterns: Sequence[str], targets: Sequence[str]) -> list[Run]:
    """A pattern is of models' names, or is the name of a group."""
    known = [name for group in _GROUPS.values() for name in group]
    if unknown := [target for target in targets if target not in TARGETS]:
        raise ValueError(f"unknown target {unknown[0]!r}; expected {' or '.join(TARGETS)}")
    runs = []
    for target in targets or TARGETS:
        for pattern in patterns or _BY_DEFAULT[target]:
            if not (names := _GROUPS.get(pattern) or fnmatch.filter(known, pattern)):
                choices = ", ".join([*_GROUPS, *known])
                raise ValueError(f"no model matches {pattern!r}; there are {choices}")
            runs += [(name, target) for name in names]
    return list(dict.fromkeys(runs))


def measure(name: str, target: str, seconds: float) -> dict[str, Any]:
    """The figures of "ours", and of the faster of ExecuTorch's routes as "baseline"."""
    from benchmarks.peers import runtime
    from rewrite_engine.frontends.executorch import rewrite_and_lower, running

    running.use_one_thread()
    example = models.build(name)
    files = {route: runtime.cached_pte(name, target, route, example) for route in runtime.ROUTES}
    program, start = torch.export.export(*example), time.perf_counter()
    lowered = rewrite_and_lower(program, partitioner=runtime.partitioners(target))
    lowering, report = time.perf_counter() - start, lowered.rewrite_reports["forward"]
    files["ours"] = lowered.to_executorch().buffer
    loaded = {side: running.Loaded(pte, tree_leaves(example[1])) for side, pte in files.items()}
    tolerance = QUANTIZED_TOLERANCE if name.endswith(models.INT8) else None
    wrong = disagreement(loaded["ours"].run(), loaded["plain"].run(), tolerance)
    times = dict(zip(loaded, running.least_seconds([*loaded.values()], seconds), strict=True))
    route = min(runtime.ROUTES, key=times.__getitem__)
    found = {"wrong": wrong, "route": route, "times": times, "lowering": lowering}
    found["optimizing"] = sum(report.seconds.values())
    found["partitions"] = report.target.before.partitions, report.target.after.partitions
    pair = [loaded[route], loaded["ours"]]
    profiles = running.profiles(pair, seconds) if target == "xnnpack" else [[], []]
    for side, key, ops in zip(("baseline", "ours"), (route, "ours"), profiles, strict=True):
        inside, outside = running.inside_and_outside(ops)
        found[side] = {"seconds": times[key], "inside": inside, "outside": outside, "ops": ops}
        found[side] |= {"pte": len(files[key]), "arena": loaded[key].arena}
    return found


def _ratio(found: dict[str, Any], figure: str) -> float:
    return found["ours"][figure] / found["baseline"][figure]


def _faults(found: dict[str, Any]) -> list[str]:
    if fault := found.get("error") or found["wrong"]:
        return [fault]
    limits = {"seconds": _NOISE, "pte": _GROWTH, "arena": _GROWTH}
    ratios = {figure: _ratio(found, figure) for figure in limits}
    return [
        f"{ratio:.2f} times the {name}" for name, ratio in ratios.items() if ratio > limits[name]
    ]


def _cells(found: dict[str, Any]) -> list[str]:
    if "error" in found:
        return ["CRASHED"]
    pairs = [
        " → ".join(f"{1e3 * found[side][figure]:,.2f}" for side in ("baseline", "ours"))
        * bool(found["baseline"][figure])
        for figure in ("seconds", "inside", "outside")
    ]
    sizes = [f"{_ratio(found, figure):.2f}" for figure in ("pte", "arena")]
    partitions = " → ".join(map(str, found["partitions"]))
    return [f"{1 / _ratio(found, 'seconds'):.2f}", *pairs, partitions, *sizes]


def show(by_run: dict[Run, dict[str, Any]]) -> bool:
    """False if a model crashed, or is wrong, slower or larger."""
    headers = "times as fast", "ms", "ms inside", "ms outside", "partitions", ".pte", "arena"
    means = {}
    for target in dict.fromkeys(target for _, target in by_run):
        table = display.table(f"Latency on one thread: {target}", ["model"], headers)
        for title, group in _GROUPS.items():
            own = {name: by_run[name, target] for name in group if (name, target) in by_run}
            for name, found in own.items():
                table.add_row(name, *_cells(found))
            if gains := [1 / _ratio(f, "seconds") for f in own.values() if "error" not in f]:
                table.add_row(f"mean, {title}", f"{geometric_mean(gains):.2f}", end_section=True)
            if len(gains) == len(group):
                means[target, title] = geometric_mean(gains)
        display.show(table)
    for key in sorted(_GOALS.keys() & means.keys()):
        goal, mean = _GOALS[key], means[key]
        display.show_verdict(f"{', '.join(key)}: {goal} times as fast", mean >= goal, f"{mean:.2f}")
    faults = [f"{' on '.join(run)}: {fault}" for run in by_run for fault in _faults(by_run[run])]
    claim = "outputs within rounding, none 5% slower, no .pte or arena a tenth larger"
    display.show_verdict(claim, not faults, "; ".join(faults) or f"{len(by_run)} runs")
    return not faults


def main(runs: Sequence[Run], seconds: float, out: Path) -> bool:
    environment, rows = display.environment(), []

    def row(run: Run) -> dict[str, Any]:
        found = isolated(measure, *run, seconds, timeout=3600)
        rows.append({"model": run[0], "target": run[1], **found})
        # A whole run takes an hour, so what has been measured is kept as it comes.
        display.write_json(out, {"environment": environment, "rows": rows})
        return found

    return show(dict(zip(runs, display.work_through(row, runs, " on ".join), strict=True)))

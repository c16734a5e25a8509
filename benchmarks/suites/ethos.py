"""Vela's cycles for int8 models, lowered by stock ExecuTorch and by `rewrite_and_lower`."""

import fnmatch
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import display
from benchmarks.isolation import isolated
from benchmarks.measure import geometric_mean
from benchmarks.models import ethos as models

DEVICES = ("ethos-u85-256", "ethos-u55-128")
Run = tuple[str, str]
"""A model and a device."""


def select(patterns: Sequence[str], devices: Sequence[str]) -> list[Run]:
    known = [*models.SMALL, *models.FULL_SIZE]
    for pattern in patterns:
        if not fnmatch.filter(known, pattern):
            raise ValueError(f"no model matches {pattern!r}; they are {', '.join(known)}")
    names = [n for n in known if not patterns or any(fnmatch.fnmatch(n, p) for p in patterns)]
    return [(name, device) for device in devices or DEVICES for name in names]


def measure(name: str, device: str) -> dict[str, Any]:
    """For each side, its figures. Small models are lowered with freed inputs and outputs too."""
    from executorch.backends.arm.ethosu import EthosUCompileSpec
    from executorch.exir import to_edge_transform_and_lower

    from benchmarks.peers import ethos as arm
    from rewrite_engine.frontends.executorch import rewrite_and_lower

    spec, (module, (image,)) = EthosUCompileSpec(device), models.build(name)
    program, other_image = arm.quantized(module, (image,), spec), torch.randn_like(image)
    sides = {"stock": (to_edge_transform_and_lower, {}), "ours": (rewrite_and_lower, {})}
    if name in models.SMALL:
        sides["freed"] = rewrite_and_lower, {"free_inputs": [0], "free_outputs": [0]}
    found, expected = {}, None
    for side, (lower, options) in sides.items():
        start = time.perf_counter()
        lowered = arm.for_device(lower, program, spec, **options)
        found[side] = {"seconds": time.perf_counter() - start}
        report = lowered.rewrite_reports["forward"] if options else None
        x = other_image.permute(report.input_orders.get(0, (0, 1, 2, 3))) if report else other_image
        (y,) = arm.outputs(lowered.exported_program(), [x])
        expected = y if expected is None else expected
        order = report and report.output_orders.get(0)
        found[side]["exact"] = torch.equal(y, expected.permute(order) if order else expected)
        found[side]["distinct_outputs"] = len(y.unique())
        try:
            found[side] |= arm.figures(lowered.exported_program(), spec)
        except subprocess.CalledProcessError as error:
            found[side]["error"] = f"Vela ends with status {error.returncode}"
    return found


def _faults(found: dict[str, Any]) -> list[str]:
    if "error" in found:
        return [found["error"]]
    stock, faults = found["stock"], []
    for side in [side for side in ("ours", "freed") if side in found]:
        own = found[side]
        faults += [f"{side}: other outputs"] * (not own["exact"])
        if "error" not in stock:
            limits = {**stock, "memory": 1.1 * stock["memory"]}
            names = "cycles", "memory", "partitions", "cpu_ops"
            worse = [own["error"]] if "error" in own else [n for n in names if own[n] > limits[n]]
            faults += [f"{side}: {name}" for name in worse]
    return faults


def _ratio(found: dict[str, Any], side: str, figure: str) -> float | None:
    own, stock = (found.get(key, {}).get(figure) for key in (side, "stock"))
    return own / stock if own and stock else None


def _cells(found: dict[str, Any]) -> list[str]:
    stock, ours = found.get("stock", {}), found.get("ours", {})
    cycles = [f"{side['cycles']:,}" if "cycles" in side else "fails" for side in (stock, ours)]
    pairs = ("ours", "cycles"), ("freed", "cycles"), ("ours", "memory"), ("ours", "seconds")
    ratios = [_ratio(found, *pair) for pair in pairs]
    counts = [f"{stock.get(n, '-')} to {ours.get(n, '-')}" for n in ("partitions", "cpu_ops")]
    return [*cycles, *[f"{ratio:.2f}" if ratio else "" for ratio in ratios], *counts]


def main(runs: Sequence[Run], out: Path, jobs: int) -> bool:
    environment = display.environment()
    results = display.work_through(
        lambda run: isolated(measure, *run, timeout=3600), runs, " on ".join, jobs
    )
    by_run = dict(zip(runs, results, strict=True))
    rows = [{"model": name, "device": device, **by_run[name, device]} for name, device in runs]
    display.write_json(out, {"environment": environment, "rows": rows})
    headers = "stock", "ours", "ratio", "freed", "memory", "time to lower", "partitions", "CPU ops"
    for device in dict.fromkeys(device for _, device in runs):
        table = display.table(f"Cycles on {device}, by Vela", ["model"], headers)
        for title, group in (("small", models.SMALL), ("full-size", models.FULL_SIZE)):
            own = {name: by_run[name, device] for name in group if (name, device) in by_run}
            for name, found in own.items():
                table.add_row(name, *_cells(found))
            ratios = [
                [_ratio(f, side, "cycles") for f in own.values()] for side in ("ours", "freed")
            ]
            means = [f"{geometric_mean([*filter(None, r)]):.3f}" if any(r) else "" for r in ratios]
            if own:
                table.add_row(f"mean, {title}", "", "", *means, end_section=True)
        display.show(table)
    faults = [f"{' on '.join(run)}: {fault}" for run in runs for fault in _faults(by_run[run])]
    claim = "bit-exact, and no more cycles, partitions, CPU ops or 1.1 times the memory"
    display.show_verdict(claim, not faults, "; ".join(faults) or f"{len(runs)} runs")
    return not faults

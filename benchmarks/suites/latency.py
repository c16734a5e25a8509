"""Latency of a `.pte` in ExecuTorch's runtime, lowered with and without our pass."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.markup import escape
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from benchmarks import display, models, ours
from benchmarks.isolation import isolated
from benchmarks.measure import QUANTIZED_TOLERANCE, describe, disagreement, geometric_mean
from benchmarks.models.edge import aten_program

BACKENDS = ("portable", "xnnpack")
_MIN_RUNS = 3


def select(rows: Sequence[models.Row], backends: Sequence[str]) -> list[tuple[str, str]]:
    for backend in backends:
        if backend not in BACKENDS:
            raise ValueError(f"unknown back end {backend!r}; expected {' or '.join(BACKENDS)}")
    names = [row.name for row in rows if row.form == "native"]
    if not names:
        raise ValueError("latency is measured on native forms, and none of these rows has one")
    return [(name, backend) for name in names for backend in backends or BACKENDS]


def measure(name: str, backend: str, seconds: float) -> dict[str, Any]:
    """For "plain" and "rewritten": the median seconds of a run, or what went wrong."""
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
    from executorch.runtime import Runtime

    _unsafe_reset_threadpool(1)
    module, inputs = models.build(name)
    flat = tree_leaves(inputs)
    with torch.no_grad():
        expected = tree_leaves(module(*inputs))
    tolerance = QUANTIZED_TOLERANCE if name.endswith(models.INT8) else None
    found: dict[str, Any] = {}
    loaded = {}
    for side in ("plain", "rewritten"):
        try:
            passes = [ours.executorch_pass()] if side == "rewritten" else []
            # Exported anew for each side, since lowering changes a program in place.
            source = aten_program(module, inputs, fold_batch_norms=models.folds_batch_norms(name))
            pte = _lower(source, passes, backend)
            program = Runtime.get().load_program(pte)
            method = program.load_method("forward")
            wrong = disagreement(method.execute(flat), expected, tolerance)
        except Exception as error:
            found[side] = {"error": describe(error)}
        else:
            found[side] = {"wrong": wrong, "pte_bytes": len(pte)}
            # A method reads its weights from these, so they must outlive it.
            loaded[side] = method, program, pte

    samples: dict[str, list[float]] = {side: [] for side in loaded}
    deadline = time.perf_counter() + seconds
    # In turn, so that drift in the machine's speed falls on both alike.
    while any(len(t) < _MIN_RUNS or time.perf_counter() < deadline for t in samples.values()):
        for side, (method, *_) in loaded.items():
            start = time.perf_counter()
            method.execute(flat)
            samples[side].append(time.perf_counter() - start)
    for side, times in samples.items():
        found[side] |= {"seconds": statistics.median(times), "runs": len(times)}
    return found


def main(runs: list[tuple[str, str]], seconds: float, out: Path) -> bool:
    """Run and report. False if a rewritten program crashed or was wrong."""
    environment = display.environment()

    def row(run: tuple[str, str]) -> dict[str, Any]:
        found = isolated(measure, *run, seconds, timeout=3600)
        sides = {"plain": found, "rewritten": found} if "error" in found else found
        return {"name": run[0], "backend": run[1], **sides}

    rows = display.work_through(row, runs, " ".join)
    display.write_json(out, {"environment": environment, "rows": rows})

    table = display.table(
        "Median latency on one thread",
        ("model", "back end"),
        ("plain ms", "rewritten ms", "speed-up", "runs"),
    )
    gains: dict[str, list[float]] = {}
    for row in rows:
        plain, rewritten = row["plain"], row["rewritten"]
        cells = [_cell(plain), _cell(rewritten)]
        if _sound(plain) and _sound(rewritten):
            gain = plain["seconds"] / rewritten["seconds"]
            gains.setdefault(row["backend"], []).append(gain)
            cells += [f"×{gain:.3f}", str(plain["runs"])]
        table.add_row(row["name"], row["backend"], *cells)
    table.add_section()
    for backend, values in gains.items():
        table.add_row("geometric mean", backend, "", "", f"×{geometric_mean(values):.3f}")
    display.show(table)
    display.console.print(f"Wrote {out}", soft_wrap=True)
    return all(_sound(row["rewritten"]) for row in rows)


def _lower(program: ExportedProgram, passes: list[Any], backend: str) -> bytes:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    partitioners = [XnnpackPartitioner()] if backend == "xnnpack" else None
    edge = to_edge_transform_and_lower(program, transform_passes=passes, partitioner=partitioners)
    return edge.to_executorch().buffer


def _sound(side: dict[str, Any]) -> bool:
    return "error" not in side and not side["wrong"]


def _cell(side: dict[str, Any]) -> str:
    if "error" in side:
        return f"[red]CRASHED[/] {escape(side['error'][:100])}"
    if side["wrong"]:
        return f"[red]WRONG[/] {escape(side['wrong'])}"
    return f"{side['seconds'] * 1e3:,.2f}"

"""Transposes in the program that coremltools makes, without and with the `coreml` target."""

import contextlib
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from rich.markup import escape
from torch.export import ExportedProgram

from benchmarks import display, models
from benchmarks.isolation import isolated
from rewrite_engine import Report, optimize

MODELS = ("swin_t", "shufflenet_v2_x0_5", "convnext_tiny", "mobilevit_xxs", "vit_tiny", "bert")
ROUTES = ("exported", "edge")
_FIGURES = ("transposes", "bytes", "ops", "partitions")


def select(names: Sequence[str], routes: Sequence[str]) -> list[tuple[str, str]]:
    for route in routes:
        if route not in ROUTES:
            raise ValueError(f"unknown route {route!r}; expected {' or '.join(ROUTES)}")
    known = {row.name for suite in models.SUITES for row in models.rows(suite)}
    for name in set(names) - known:
        raise ValueError(f"unknown model {name!r}")
    return [(name, route) for name in names or MODELS for route in routes or ROUTES]


def converted(program: ExportedProgram, route: str, rewrites: bool) -> tuple[dict[str, int], Any]:
    """The figures of the ML programs that the route ends in, and our report if there is one."""
    import coremltools

    report: Report | None = None
    with _recorded() as programs:
        if route == "exported":
            # coremltools has no `alias`, which Swin's mask is made with.
            program = program.run_decompositions({torch.ops.aten.alias.default: torch.clone})
            if rewrites:
                result = optimize(program, target="coreml")
                program, report = result.model, result.report
            coremltools.convert(program, convert_to="mlprogram", skip_model_load=True)
        else:
            from executorch.backends.apple.coreml.partition import CoreMLPartitioner
            from executorch.exir import to_edge_transform_and_lower

            from rewrite_engine.frontends.executorch import RewritePass

            passes = [RewritePass(target="coreml")] * rewrites
            to_edge_transform_and_lower(program, passes, [CoreMLPartitioner()])
            report = passes[0].report if rewrites else None
    return _figures(programs), report


@contextlib.contextmanager
def _recorded() -> Iterator[list[Any]]:
    """The ML programs that are made meanwhile. ExecuTorch keeps only their bytes."""
    import coremltools

    programs, convert = [], coremltools.convert

    def recording(*args: Any, **options: Any) -> Any:
        model = convert(*args, **options)
        if options["convert_to"] == "mlprogram":
            programs.append(model._mil_program)
        return model

    with (
        mock.patch.object(coremltools, "convert", recording),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield programs


def _figures(programs: list[Any]) -> dict[str, int]:
    ops = [op for p in programs for op in p.functions["main"].operations if op.op_type != "const"]
    moved = [op.x for op in ops if op.op_type == "transpose"]
    return {
        "transposes": len(moved),
        "bytes": sum(int(math.prod(x.shape)) * x.dtype.get_bitwidth() // 8 for x in moved),
        "ops": len(ops),
        "partitions": len(programs),
    }


def measure(name: str, route: str) -> dict[str, Any]:
    module, inputs = models.build(name)
    try:
        plain, _ = converted(torch.export.export(module, inputs), route, rewrites=False)
    except NotImplementedError as error:
        return {"refused": str(error)}
    # Exported anew, since lowering changes a program in place.
    rewritten, report = converted(torch.export.export(module, inputs), route, rewrites=True)
    return {"plain": plain, "rewritten": rewritten, "verdicts": report.target.verdicts}


def main(runs: list[tuple[str, str]], out: Path) -> bool:
    """Run and report. False if a row crashed, or a model got worse."""
    environment = display.environment()

    def row(run: tuple[str, str]) -> dict[str, Any]:
        return {"name": run[0], "route": run[1], **isolated(measure, *run, timeout=3600)}

    rows = display.work_through(row, runs, " ".join)
    display.write_json(out, {"environment": environment, "rows": rows})
    table = display.table(
        "In the ML program, without and with the target",
        ("model", "route"),
        (*_FIGURES, "judge"),
    )
    for row in rows:
        table.add_row(row["name"], row["route"], *_cells(row))
    display.show(table)
    display.console.print(f"Wrote {out}", soft_wrap=True)
    return all(map(_is_no_worse, rows))


def _is_no_worse(row: dict[str, Any]) -> bool:
    if "plain" not in row:
        return "refused" in row
    keys = ("transposes", "bytes", "partitions")
    return all(row["rewritten"][key] <= row["plain"][key] for key in keys)


def _cells(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [f"[red]CRASHED[/] {escape(row['error'][:100])}"]
    if "refused" in row:
        return [f"does not convert without us: {escape(row['refused'][:100])}"]
    cells = [f"{row['plain'][key]:,.0f} → {row['rewritten'][key]:,.0f}" for key in _FIGURES]
    said = ["kept" if verdict.is_kept else "undone" for verdict in row["verdicts"]]
    return [*cells, ", ".join(said) or "no change"]

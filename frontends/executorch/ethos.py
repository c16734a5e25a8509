"""One partition for an Ethos-U, rewritten in TOSA's ops. Vela says whether the result is kept."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch.export import ExportedProgram

from rewrite_engine.api.optimizing import run
from rewrite_engine.frontend import Options, Orders
from rewrite_engine.limits import StopReason
from rewrite_engine.pipeline import Pipeline
from rewrite_engine.report.device import DeviceFigures
from rewrite_engine.report.summary import Report
from rewrite_engine.rules.targets.vela import FAILED, Compiled, compile_tosa

from ..pytorch.models.frontend import TorchFrontend
from . import tosa

MEMORY_GROWTH = 1.1
"""A faster model that overflows its arena does not run."""
_ROUNDS = 3
"""An op moves one step in a search, so a weight that absorbs on both sides takes two."""
_STOCK_SECONDS = 3600
_log = logging.getLogger("rewrite_engine")


class Rewritten(NamedTuple):
    program: ExportedProgram
    report: Report


def rewrite_partition(
    program: ExportedProgram, new_pipeline: Callable[[], Pipeline], arena: int = 0
) -> Rewritten:
    """The fastest of the program and the search's results, among those that fit its memory.

    Partitions take turns in one arena, so `arena` is what the others are known to need anyway.
    """
    idle, start = new_pipeline(), time.monotonic()
    stock = compiled(program, idle)
    seconds = 60 + 10 * (time.monotonic() - start)
    source, shapes = tosa.readable(program)
    best, least = None, stock
    for result, report in _rounds(source, new_pipeline):
        best = best or Rewritten(program, report.declined() if result else report)
        if result is not None:
            candidate = tosa.serializable(result, shapes)
            figures = compiled(candidate, idle, seconds)
            if figures < least and figures.memory <= MEMORY_GROWTH * max(stock.memory, arena):
                best, least = Rewritten(candidate, report), figures
    if least == FAILED:
        _log.warning("Vela fails on a partition, as Arm's passes made it and as it was rewritten")
    assert best and best.report.target
    best.report.target = dataclasses.replace(
        best.report.target, source="Vela", before=on_device(stock), after=on_device(least)
    )
    return best


def compiled(
    program: ExportedProgram, pipeline: Pipeline, seconds: float = _STOCK_SECONDS
) -> Compiled:
    return compile_tosa(tosa.serialized(program), pipeline.rules.target.flags.split(), seconds)


def on_device(figures: Compiled) -> DeviceFigures:
    return DeviceFigures(figures.cycles, 0 if figures == FAILED else int(figures.memory))


def _rounds(
    program: ExportedProgram, new_pipeline: Callable[[], Pipeline]
) -> Iterator[tuple[ExportedProgram | None, Report]]:
    """Each search's result, if it changed anything, with the report of all searches so far."""
    report = None
    for _ in range(_ROUNDS):
        frontend = TorchFrontend(program, Options())
        result = run(frontend, new_pipeline())
        program, report = result.model, report.then(result.report) if report else result.report
        yield program if frontend.is_changed else None, report
        # The next e-graph would be larger still.
        if not frontend.is_changed or report.stop_reason is StopReason.TIME_LIMIT:
            return


def best_orders(
    program: ExportedProgram, pipeline: Pipeline, inputs: Sequence[int], outputs: Sequence[int]
) -> tuple[Orders, Orders]:
    """Those that the partition would like these inputs and outputs in."""
    options = Options(free_inputs=inputs, free_outputs=outputs)
    result = run(TorchFrontend(tosa.readable(program)[0], options), pipeline)
    return result.input_orders, result.output_orders

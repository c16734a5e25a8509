"""Running the original and the optimized model on the same inputs."""

from typing import Any

import numpy as np
import onnx_ir as ir

from rewrite_engine.errors import ModelError, RewriteError, VerificationError, first_line
from rewrite_engine.frontend import Outcome
from rewrite_engine.layouts.permutations import inverse
from rewrite_engine.report.summary import Report

from .examples import Feed, drawn
from .running import difference, session, tolerance

_SIZES = ((1, 1), (2, 7), (3, 32), (2, 64), (1, 224), (1, 256), (1, 384), (1, 512))
"""A batch and a length. Many models take only some."""
_RUNS = 3


def verify(
    old: ir.Model, new: ir.Model, given: Feed | None, outcome: Outcome, report: Report
) -> None:
    runs, least = _original_runs(old, given), tolerance(old)
    try:
        with session(new) as model:
            results = [model.run(None, _reordered(feed, old, outcome)) for _, feed, _ in runs]
    except RewriteError:
        raise
    except Exception as error:
        message = f"the optimized model fails in ONNX Runtime: {first_line(error)}"
        raise VerificationError(message + _rules(report)) from error
    for (occasion, feed, expected), found in zip(runs, results, strict=True):
        for position, order in outcome.output_orders.items():
            found[position] = found[position].transpose(inverse(order))
        for value, before, after in zip(old.graph.outputs, expected, found, strict=True):
            if fault := difference(before, after, least):
                _require_repeatable(old, feed, expected)
                message = (
                    f"the optimized model differs on {occasion}: output `{value.name}` {fault}"
                )
                raise VerificationError(message + _rules(report))


def _original_runs(old: ir.Model, given: Feed | None) -> list[tuple[str, Feed, list[Any]]]:
    """The examples, and drawn inputs at those sizes that the original takes."""
    runs, refusal = [], ""
    try:
        with session(old) as model:
            if given is not None:
                runs.append(("the example inputs", given, model.run(None, given)))
            tried = [_shapes(given)] if given is not None else []
            for sizes in _SIZES:
                if len(runs) == _RUNS:
                    break
                try:
                    feed = drawn(old.graph, *sizes)
                    if (shapes := _shapes(feed)) not in tried:
                        tried.append(shapes)
                        runs.append(
                            (f"random inputs of shapes {shapes}", feed, model.run(None, feed))
                        )
                except Exception as error:
                    refusal = first_line(error)
    except RewriteError:
        raise
    except Exception as error:
        message = f"cannot verify: ONNX Runtime fails on the original model: {first_line(error)}"
        raise ModelError(message) from error
    if not runs:
        advice = "give `optimize` example inputs"
        raise ModelError(
            f"cannot verify: the original fails on random inputs ({advice}): {refusal}"
        )
    return runs


def _shapes(feed: Feed) -> dict[str, list[int]]:
    return {name: list(getattr(array, "shape", ())) for name, array in feed.items()}


def _reordered(feed: Feed, model: ir.Model, outcome: Outcome) -> Feed:
    orders = {model.graph.inputs[i].name: order for i, order in outcome.input_orders.items()}
    return {
        name: np.array(array.transpose(orders[name]), order="C") if name in orders else array
        for name, array in feed.items()
    }


def _require_repeatable(old: ir.Model, feed: Feed, expected: list[Any]) -> None:
    with session(old) as model:
        if difference(expected, model.run(None, feed), 0) or difference(
            expected, model.run(None, feed), 0
        ):
            raise ModelError("cannot verify: the original model differs from itself between runs")


def _rules(report: Report) -> str:
    kept = [name for name, rule in report.rules.items() if rule.kept]
    return f"\n  rules that were kept: {', '.join(kept)}" if kept else ""

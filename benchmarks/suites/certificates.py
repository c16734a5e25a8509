"""Certificates: whether each row gets one, at what cost, and whether wrong results are caught."""

import statistics
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.markup import escape

from benchmarks import display, models, ours
from benchmarks.isolation import CrashError, forked
from benchmarks.models import mutations
from benchmarks.models.architectures import from_transformers
from benchmarks.suites import onnx
from rewrite_engine import optimize

_RULES = {"layout": ours.DEFAULT, "layout, matmul": ours.WITH_MATMUL}
_MOST_ADDED = 0.5
_LEAST_MUTATIONS = 1000
Entry = tuple[str, str, str]
"""A suite, a model and a form."""


def entries(rows: Sequence[tuple[str, models.Row]], has_others: bool) -> list[Entry]:
    others = [("onnx", name, "") for name in (*onnx.HEADLINE, *onnx.OTHERS)]
    others += [("meta", "llama_7b", "")]
    return [(suite, *row) for suite, row in rows] + others * has_others


def _model(suite: str, name: str, form: str) -> Any:
    if suite == "onnx":
        return onnx.load(name)
    if suite != "meta":
        return models.load(name, form)[0]
    with torch.device("meta"):
        module, inputs = from_transformers("LlamaForCausalLM", (1, 64), tokens=True, field="logits")
    return torch.export.export(module.eval(), inputs)


def _certified(entry: Entry) -> dict[str, Any]:
    """For each set of rules, the first call on the model, after one on a small model."""
    model, found = _model(*entry), {}
    primer = mutations.OnnxKind if entry[0] == "onnx" else mutations.TorchKind
    for label, rules in _RULES.items():
        optimize(primer.model(mutations.drawn_steps(0)), rules=list(rules), certify=True)
        report = optimize(model, rules=list(rules), certify=True).report
        seconds = report.seconds.pop("certify")
        added = seconds / sum(report.seconds.values())
        found[label] = {"certified": report.certified, "seconds": seconds, "added": added}
    return found


def _measure(entry: Entry) -> dict[str, Any]:
    try:
        return {"row": entry, **forked(_certified, entry)}
    except CrashError as error:
        return {"row": entry, "crash": str(error)}


def main(chosen: list[Entry], count: int, out: Path, jobs: int) -> bool:
    """Run and report. False if a row is not certified, or a mutation is not caught."""
    environment = display.environment()
    rows = display.work_through(_measure, chosen, lambda entry: " ".join(entry[1:]), jobs)
    kinds = [mutations.TorchKind, mutations.OnnxKind]
    work = partial(forked, mutations.trial, count)
    trials: list[Counter[tuple[str, bool]]] = display.work_through(work, kinds, str, jobs)
    caught = {
        kind.name: {name: [own[name, True], own[name, False]] for name in mutations.NAMES}
        for kind, own in zip(kinds, trials, strict=True)
    }
    display.write_json(out, {"environment": environment, "rows": rows, "mutations": caught})
    _show_rows(rows)
    table = display.table("Mutations that change values: caught / all", ["kind"], caught)
    for name in mutations.NAMES:
        table.add_row(name, *[f"{own[name][0]} / {sum(own[name])}" for own in caught.values()])
    display.show(table)

    failed = [row for row in rows if "crash" in row or not all(row[r]["certified"] for r in _RULES)]
    for row in failed:
        display.console.print(
            escape(f"{' '.join(row['row'])}: {row.get('crash', 'trusts a step')}")
        )
    display.show_verdict(
        "every row certified", not failed, f"{len(rows) - len(failed)} of {len(rows)}"
    )
    if added := [row[label]["added"] for row in rows if "crash" not in row for label in _RULES]:
        evidence = f"{statistics.geometric_mean(added):.2f} in the mean, {max(added):.2f} at most"
        display.show_verdict("at most half of the time added", max(added) <= _MOST_ADDED, evidence)
    outcomes = Counter(is_caught for own in trials for _, is_caught in own.elements())
    is_met = not outcomes[False] and outcomes[True] >= _LEAST_MUTATIONS
    evidence = f"{outcomes[True]:,} of {outcomes.total():,}"
    display.show_verdict(f"all of {_LEAST_MUTATIONS:,} mutations caught", is_met, evidence)
    display.console.print(f"Wrote {out}", soft_wrap=True)
    return not failed and not outcomes[False]


def _show_rows(rows: Sequence[dict[str, Any]]) -> None:
    title = "Certifying, as a share of the rest of `optimize`"
    table = display.table(title, ["suite", "rules"], ["certified", "mean", "most", "most seconds"])
    for suite in dict.fromkeys(row["row"][0] for row in rows):
        own = [row for row in rows if row["row"][0] == suite]
        for label in _RULES:
            if found := [row[label] for row in own if "crash" not in row]:
                added = [each["added"] for each in found]
                figures = (
                    statistics.geometric_mean(added),
                    max(added),
                    max(f["seconds"] for f in found),
                )
                count = f"{sum(each['certified'] for each in found)} of {len(own)}"
                table.add_row(suite, label, count, *[f"{figure:.2f}" for figure in figures])
    display.show(table)

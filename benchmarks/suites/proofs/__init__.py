"""Proofs: which of the built-in rules that only move data get one, and that no wrong rule does."""

import time
from pathlib import Path
from typing import Any

from rich.markup import escape

from benchmarks import display
from benchmarks.isolation import forked
from rewrite_engine import rules
from rewrite_engine.api.frontends import ATEN, prover_for
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.report.verdicts import Verdict

WRONG = Path(__file__).with_name("wrong.rules")
_GOAL = 0.9
_MOVING = {
    "aten/layout.rules": """drop_clone drop_view drop_slice drop_pad drop_cat expand_as_view
        fuse_permutes lift_permute sink_permute merge_axes lift_through_cat lift_units sink_units
        view_through_pointwise view_before_pointwise join_cuts fuse_cuts cut_through_cat fuse_rolls
        fuse_gathers gather_from_any_order gather_into_any_order gather_between_any_orders
        pixel_shuffle_is_rearrangement pixel_unshuffle_is_rearrangement
        channel_shuffle_is_rearrangement einsum_from_any_order einsum_into_any_order
        index_by_a_list""",
    "targets/common/respellings.rules": """split_as_slice select_as_slice step_as_axis
        roll_as_slices gather_by_one_index""",
}
"""PyTorch's rules that change no arithmetic, and no order of a sum, by a file that has them."""
MOVING = [(rules.FOLDER / file, name) for file, names in _MOVING.items() for name in names.split()]
_TIMES_THE_CASES = {"view_through_pointwise": 3}
_TIMES_THE_CASES |= dict.fromkeys(["view_before_pointwise", "merge_axes", "fuse_rolls"], 15)
"""For the rules that need more to reach rank 4, and can have them within minutes."""


def wrong_rules() -> list[tuple[Path, str]]:
    return [(WRONG, rule.name) for rule in rule_set([WRONG]).rules]


def verdict(entry: tuple[Path, str], cases: int) -> dict[str, Any]:
    """The prover's alone: `check` would first sample the rule, and so refute most wrong ones."""
    path, name = entry
    chosen, start = rule_set([path]), time.process_time()
    directions = [rule for rule in chosen.rules if rule.name == name]
    cases *= _TIMES_THE_CASES.get(name, 1)
    found = prover_for(ATEN)(chosen, 0, 1).proof(directions, Verdict("passed", 0), cases)
    seconds = time.process_time() - start
    return {"name": name, "status": found.status, "detail": found.detail, "seconds": seconds}


def main(cases: int, out: Path, jobs: int) -> bool:
    """Run and report. False if a built-in rule is unsound, or a wrong one is proved."""
    environment = display.environment()
    right, wrong = (
        display.work_through(lambda e: forked(verdict, e, cases), own, lambda e: e[1], jobs)
        for own in (MOVING, wrong_rules())
    )
    display.write_json(out, {"environment": environment, "built_in": right, "wrong": wrong})
    table = display.table("Built-in rules that only move data", ["rule", "status", ""], ["seconds"])
    for row in right:
        detail = escape(row["detail"].replace("\n", ", "))
        table.add_row(row["name"], row["status"], detail, f"{row['seconds']:.0f}")
    display.show(table)
    proved, fooled = ([row for row in own if row["status"] == "proved"] for own in (right, wrong))
    is_met = len(proved) >= _GOAL * len(right)
    display.show_verdict(f"{_GOAL:.0%} of those proved", is_met, f"{len(proved)} of {len(right)}")
    refuted = sum(row["status"] == "unsound" for row in wrong)
    evidence = f"{len(fooled)} of {len(wrong)} proved, {refuted} refuted"
    display.show_verdict("no wrong rule proved", not fooled, evidence)
    display.console.print(f"Wrote {out}", soft_wrap=True)
    return not fooled and all(row["status"] != "unsound" for row in right)

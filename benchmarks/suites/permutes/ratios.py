"""A contender against a peer, row by row, and what such ratios come to."""

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.measure import Outcome, geometric_mean
from benchmarks.suites.permutes.results import RowResult

RATIO_FLOOR = 0.1


class Ratio(NamedTuple):
    model: str
    value: float


def correct(rows: Sequence[RowResult], name: str) -> list[tuple[RowResult, Outcome]]:
    pairs = [(row, row.outcomes.get(name)) for row in rows]
    return [(row, outcome) for row, outcome in pairs if outcome and outcome.status == "ok"]


def byte_ratio(ours: int, theirs: int) -> float:
    """Ours over theirs, floored, so that one row at zero cannot carry a geometric mean."""
    if theirs == 0:
        return 1.0 if ours == 0 else float("inf")
    return max(ours / theirs, RATIO_FLOOR)


def of_bytes(rows: Sequence[RowResult], name: str, figure: str) -> list[Ratio]:
    """`figure` is a field of `Counts`."""
    return [
        Ratio(row.name, byte_ratio(getattr(own.counts, figure), getattr(row.peer.counts, figure)))
        for row, own in correct(rows, name)
        if row.peer
    ]


def timed_pairs(
    rows: Sequence[RowResult], name: str, rival: str = "executorch"
) -> list[tuple[RowResult, dict[str, float], dict[str, float]]]:
    """The rows on which both were timed in every state, with our times and the rival's."""
    found = []
    for row, own in correct(rows, name):
        other = row.peer if rival == "executorch" else row.outcomes.get(rival)
        if other and "warm" in own.times and "warm" in other.times:
            found.append((row, own.times, other.times))
    return found


def speed_ups(
    rows: Sequence[RowResult], name: str, state: str, rival: str = "executorch"
) -> list[Ratio]:
    """The rival's time over this contender's, both in one `state`."""
    pairs = timed_pairs(rows, name, rival)
    return [Ratio(row.name, other[state] / own[state]) for row, own, other in pairs]


def with_permutes(rows: Sequence[RowResult]) -> list[RowResult]:
    """On a graph with no permute the peer returns at once, which would swamp a mean of speed."""
    return [row for row in rows if (counts := row.outcomes["input"].counts) and counts.permutes]


def mean(ratios: Sequence[Ratio]) -> float:
    return geometric_mean([ratio.value for ratio in ratios]) if ratios else float("nan")


def by_model(ratios: Sequence[Ratio]) -> dict[str, float]:
    models = dict.fromkeys(ratio.model for ratio in ratios)
    return {model: mean([r for r in ratios if r.model == model]) for model in models}


def worst_without_one(ratios: Sequence[Ratio]) -> Ratio | None:
    """The model that the mean owes most to, and the mean without any of its rows."""
    models = dict.fromkeys(ratio.model for ratio in ratios)
    if len(models) < 2:
        return None
    means = [Ratio(model, mean([r for r in ratios if r.model != model])) for model in models]
    return max(means, key=lambda ratio: ratio.value)

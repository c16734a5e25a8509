"""A target's judge: the device's own tool has the last word on a rewritten model."""

from collections.abc import Callable, Mapping
from typing import Any

from rewrite_engine.errors import first_line
from rewrite_engine.report.device import Verdict

Judge = Callable[[Any], Mapping[str, float]]
"""Gives the figures of a model that must not grow, and raises if the tool refuses the model."""


def judged(judge: Judge, before: Any, after: Any) -> Verdict:
    """A rewrite stands unless a figure grows, or the tool takes the model only as it was."""
    old, new = _figures(judge, before), _figures(judge, after)
    if isinstance(new, str):
        if isinstance(old, str):
            return Verdict(True, f"the judge takes neither model, so the costs decided: {new}")
        return Verdict(False, f"the judge takes the model only as it was: {new}")
    if isinstance(old, str):
        return Verdict(True, f"the judge takes the model only as it is rewritten: {old}")
    figures = ", ".join(f"{name} {old[name]:,.0f} -> {new[name]:,.0f}" for name in old)
    return Verdict(all(new[name] <= old[name] for name in old), f"by the judge, {figures}")


def _figures(judge: Judge, model: Any) -> Mapping[str, float] | str:
    try:
        return judge(model)
    except Exception as error:
        return first_line(error)

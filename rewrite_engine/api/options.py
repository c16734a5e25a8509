"""Checks of the arguments that several entry points take."""

from rewrite_engine.errors import OptionError
from rewrite_engine.extract.costs import CostFunction
from rewrite_engine.limits import Limits


def checked_cost(cost: CostFunction | None) -> CostFunction | None:
    if cost is not None and not callable(cost):
        raise OptionError(f"cost must be a function of a term, not {cost!r}")
    return cost


def checked_limits(limits: Limits | None) -> Limits:
    if limits is not None and not isinstance(limits, Limits):
        raise OptionError(f"limits must be a `Limits`, not {limits!r}")
    return limits or Limits()

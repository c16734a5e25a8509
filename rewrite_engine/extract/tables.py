"""What a value costs, for each joint state of its own choices and those of its readers."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rewrite_engine.extract.conversions import Estimate, Likeness, Matrix

_PERMUTE = 1 << 20
"""In counting conversions, a permute stands for so many views: more than a value ever has."""
_LARGEST_REMEMBERED = 4096


class Wiring(NamedTuple):
    """A column is an axis of the table, or -1, and then a row of the prices for each state."""

    shape: tuple[int, ...]
    made: tuple[tuple[int, ...], ...]
    wanted: tuple[tuple[int, ...], ...]

    def along(self, axis: int, *items: float) -> Any:
        return np.array(items).reshape([-1 if i == axis else 1 for i in range(len(self.shape))])


def value_table(prices: Estimate | Matrix, wiring: Wiring, costs: Sequence[Sequence[float]]) -> Any:
    """`costs` are those of the forms, for each column that is made."""
    if not isinstance(prices, Estimate):
        table = _converting(prices, wiring)
    elif (
        prices.view <= prices.permute
        and not prices.further
        and math.prod(wiring.shape) <= _LARGEST_REMEMBERED
    ):
        permutes, views = _counts(prices.likeness, wiring)
        table = permutes * prices.permute + views * prices.view
    else:
        table = _converting(prices.matrix(), wiring)
    for (axis, *_), own in zip(wiring.made, costs, strict=False):
        table = table + wiring.along(axis, *own)
    return table


@functools.lru_cache(maxsize=1 << 10)
def _counts(likeness: Likeness, wiring: Wiring) -> tuple[Any, Any]:
    """Of permutes and of views. They are the same for tensors of any size."""
    both = _converting(Estimate(_PERMUTE, 1, likeness).matrix(), wiring)
    views = np.where(np.isinf(both), 0, both) % _PERMUTE
    return (both - views) / _PERMUTE, views


def _converting(prices: Matrix, wiring: Wiring) -> Any:
    """Each wanted layout is converted from the nearest of those that are made or came before."""

    def total(columns: list[Any]) -> Any:
        had, price = list(made), np.zeros(wiring.shape)
        for column in columns:
            price = price + functools.reduce(np.minimum, [prices[one, column] for one in had])
            had.append(column)
        return price

    made, wanted = ([wiring.along(*column) for column in own] for own in wiring[1:])
    return total(wanted) if len(wanted) < 2 else np.minimum(total(wanted), total(wanted[::-1]))


def demand_table(asks: tuple[bool, ...]) -> Any:
    """Over a reader's choice, and whether a layout is there that some of its states ask for."""
    return np.array([[math.inf if is_asked else 0.0, 0.0] for is_asked in asks])

"""Shapes and other lists, as rule files take them apart and put them together."""

from collections.abc import Sequence
from typing import Any

from rewrite_engine.ir import sizes
from rewrite_engine.language.arithmetic import FUNCTIONS
from rewrite_engine.language.registry import register
from rewrite_engine.layouts.permutations import Permutation

register(sizes.product)
for name, function in FUNCTIONS.items():
    register(name=name)(function)


@register
def total(items: Sequence[Any]) -> Any:
    return sum(items)


@register
def greatest(*numbers: float) -> float:
    return max(numbers)


@register
def rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


@register
def counting(start: int, stop: int) -> tuple[int, ...]:
    return tuple(range(start, stop))


@register
def up_to(items: tuple[Any, ...], position: int) -> tuple[Any, ...]:
    return items[:position]


@register
def onward(items: tuple[Any, ...], position: int) -> tuple[Any, ...]:
    return items[position:]


@register
def spliced(items: tuple[Any, ...], position: int, *new: Any) -> tuple[Any, ...]:
    """With the new items in the place of one."""
    return *items[:position], *new, *items[position + 1 :]


@register
def position_of_greatest(numbers: tuple[int, ...]) -> int:
    return numbers.index(max(numbers))


@register
def to_the_end(axes: tuple[int, ...], rank: int) -> Permutation:
    """The permutation that makes these axes the last."""
    return *[axis for axis in range(rank) if axis not in axes], *axes

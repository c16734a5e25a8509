"""How a view is written, so that it is right for every size, 0 included.

In a Reshape's target, 0 copies the operand's size and -1 takes what is left. So a size that turns
out to be 0 is misread, unless the opset has `allowzero`.
"""

from collections.abc import Iterable, Set
from typing import Any, NamedTuple

from rewrite_engine.ir.sizes import Dim, Shape, Size, Symbol, product

from ..shapes.symbols import Symbols

ALLOWS_ZERO = 14
"""The opset."""


class Reshape(NamedTuple):
    op: str
    sizes: tuple[Dim, ...]
    """The target of a Reshape, or the axes of another op."""
    attributes: tuple[tuple[str, int], ...] = ()


def reshape(before: Shape, after: Shape, opset: int, nonzero: Set[Symbol]) -> Reshape | None:
    """`None` if no one op is sure to do it. `nonzero` are symbols that are known not to be 0."""

    def is_nonzero(dim: Dim) -> bool:
        return _symbols([dim]) <= nonzero

    symbolic = [axis for axis, dim in enumerate(after) if isinstance(dim, Size)]
    target = [0 if i in symbolic and before[i : i + 1] == (n,) else n for i, n in enumerate(after)]
    moved = [axis for axis in symbolic if target[axis] != 0]
    rest = [axis for axis in moved if all(is_nonzero(after[i]) for i in symbolic if i != axis)]
    if rest:
        left = min(rest, key=lambda axis: is_nonzero(after[axis]))
        target[left] = -1
        moved.remove(left)
    if not moved:
        return Reshape("Reshape", tuple(target))
    for op, short, long in (("Unsqueeze", before, after), ("Squeeze", after, before)):
        if axes := _added_units(short, long):
            return Reshape(op, axes)
    for axis in range(len(before) + 1) if len(after) == 2 else ():
        if product(before[:axis]) == after[0]:
            return Reshape("Flatten", (), (("axis", axis),))
    if all(_symbols([after[i]]) - _symbols(before[i : i + 1]) <= nonzero for i in moved):
        return Reshape("Reshape", tuple(target))
    return Reshape("Reshape", after, (("allowzero", 1),)) if opset >= ALLOWS_ZERO else None


def taken_for_nonzero(
    before: Shape, target: list[Any], allows_zero: bool, symbols: Symbols
) -> set[Symbol]:
    """The symbols that a model's own Reshape cannot take as 0."""
    sizes = [before[axis] if n == 0 and not allows_zero else n for axis, n in enumerate(target)]
    if -1 in target:
        return {symbol for size in sizes for symbol in _symbols([size])}
    # A 0 is read rightly where the operand has one too.
    return {
        symbol
        for axis, size in enumerate(() if allows_zero else sizes)
        for symbol in _symbols([size])
        if not symbols.unknowns([Size(1, (symbol,))]) & symbols.unknowns(before[axis : axis + 1])
    }


def _symbols(dims: Iterable[Any]) -> set[Symbol]:
    return {symbol for dim in dims if isinstance(dim, Size) for symbol in dim.symbols}


def _added_units(short: Shape, long: Shape) -> tuple[int, ...]:
    """The axes of size 1 that `long` has more, if that is all the difference."""
    left, added = list(short), []
    for axis, size in enumerate(long):
        if left[:1] == [size]:
            left.pop(0)
        elif size == 1:
            added.append(axis)
        else:
            return ()
    return () if left else tuple(added)

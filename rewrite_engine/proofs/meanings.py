"""The two kinds of meaning that an op can have in a proof. The `rules` folder gives them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.terms import Value

Index = Sequence[Any]
"""A position along each axis. Like the sizes here, each is an `int` or an unknown integer."""


class Element(NamedTuple):
    value: Value
    at: Index


class Number(NamedTuple):
    value: Any


Lookup = Callable[[Element, Any, Any], Any]
"""The integer that a tensor of indices holds there. It must lie in `range(low, end)`."""


class Copies(NamedTuple):
    """A tensor each of whose elements is a copy of another's, or a given number."""

    shape: tuple[Any, ...]
    source: Callable[[Index, Lookup], Element | Number]


class Reshape(NamedTuple):
    """A tensor with the elements of another, in their order."""

    shape: tuple[Any, ...]
    operand: Value


Movement = Copies | Reshape


READ, WRITTEN = "features read", "features written"


class Axes(NamedTuple):
    """What each axis of an operand or a result is to an op."""

    shared: tuple[int | None, ...]
    """Its number among the op's axes, or `None` if it is this tensor's alone."""
    features: dict[int, str]
    """The axes whose positions may be reordered, together with all others of the same name."""


class Symmetry(NamedTuple):
    """An op of which only this is known: what it computes does not depend on the layout.

    It does the same to each slice along an axis that has no label. Two calls with the same `key`
    agree if their other axes can be paired by label so that the operands' slices agree.
    """

    key: tuple[Any, ...]
    labels: dict[int, tuple[Any, ...]]
    pooled: tuple[int, ...]
    """Axes whose elements it takes as one list, whatever their shape."""
    operands: list[Axes | None]
    """`None` for one that it takes whole, and whose shape nothing has looked at. The only
    features that such a one can have are `WRITTEN`."""
    results: list[Axes | None]
    """`None` for one that is the same in every layout."""
    commutes: bool = False


class Mover(NamedTuple):
    meaning: Callable[..., Movement | list[Movement]]
    """Takes the op's arguments by name. Raises `IllTyped` where the op would raise."""
    domains: dict[str, str]
    """What kind of value each integer or list is, where its type does not say."""


MOVERS: dict[str, Mover] = {}
"""By name, the ops that only move data."""

LONGEST_LIST = 3
"""Of tensors, of results, and of numbers that are not one for each axis."""


class ListTooLong(BaseException):
    """An op has as many results as a size says, and that is more than proofs go to."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise IllTyped(what)

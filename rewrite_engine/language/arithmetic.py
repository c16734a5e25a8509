"""Python's operators and functions on numbers and lists, within bounds that no file can pass."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from rewrite_engine.ir.terms import Value, is_symbolic

MAX_ITEMS = 1 << 20
"""Of a list, and of all the turns of a comprehension with those inside it."""
MAX_BITS = 4096


def bounded(count: int) -> int:
    if count > MAX_ITEMS:
        raise ValueError(f"a list may have {MAX_ITEMS:,} items at most")
    return count


def _within_bits(bits: float) -> None:
    if bits > MAX_BITS:
        raise ValueError(f"an integer may have {MAX_BITS:,} bits at most")


def _plus(a: Any, b: Any) -> Any:
    if isinstance(a, tuple | str) and isinstance(b, tuple | str):
        bounded(len(a) + len(b))
    return a + b


def _times(a: Any, b: Any) -> Any:
    for items, count in ((a, b), (b, a)):
        if isinstance(items, tuple | str) and isinstance(count, int):
            bounded(len(items) * count)
    if isinstance(a, int) and isinstance(b, int):
        _within_bits(a.bit_length() + b.bit_length())
    return a * b


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _within_bits((abs(base).bit_length() - 1) * exponent)
    return base**exponent


def _ordered(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool | None]:
    """A comparison that declines where a size is symbolic, and so has no order."""

    def compared(a: Any, b: Any) -> bool | None:
        return compare(a, b) if isinstance(a, int | float) and isinstance(b, int | float) else None

    return compared


def item(items: Any, index: Any) -> Any:
    """Of a list; or of an op, by the argument's name."""
    if isinstance(index, str) and isinstance(items, Value):
        return getattr(items, "arguments", {}).get(index)
    return items[index] if -len(items) <= index < len(items) else None


def part(items: Any, start: Any, stop: Any, step: Any) -> Any:
    return items[start:stop:step]


BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": _ordered(operator.lt),
    "<=": _ordered(operator.le),
    ">": _ordered(operator.gt),
    ">=": _ordered(operator.ge),
    "in": lambda one, items: one in items,
    "not in": lambda one, items: one not in items,
    "is": operator.is_,
    "is not": operator.is_not,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
    "+": _plus,
    "-": operator.sub,
    "*": _times,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": lambda a, b: divmod(a, b)[1],  # Not `%`, which would format a string.
    "**": _power,
}


def _declining(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a symbolic size, which has no order and no sum."""

    def applied(*args: Any, **kwargs: Any) -> Any:
        return None if is_symbolic(args) else function(*args, **kwargs)

    return applied


def _product(numbers: Sequence[Any]) -> Any:
    _within_bits(sum([number.bit_length() for number in numbers if isinstance(number, int)]))
    return math.prod(numbers)


def _range(*bounds: int) -> tuple[int, ...]:
    numbers = range(*bounds)
    bounded(len(numbers[: MAX_ITEMS + 1]))
    return tuple(numbers)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": lambda items: len(items),
    "range": _declining(_range),
    "zip": lambda *lists: tuple(zip(*lists, strict=True)),
    "enumerate": lambda items: tuple(enumerate(items)),
    "reversed": lambda items: tuple(items)[::-1],
    "sorted": _declining(lambda items: tuple(sorted(items))),
    "int": _declining(int),
    "float": _declining(float),
}

ALSO_OPS: dict[str, Callable[..., Any]] = {
    **{function.__name__: _declining(function) for function in (abs, min, max, round)},
    "sum": _declining(lambda numbers: sum(numbers)),
    "all": all,
    "any": any,
    "prod": _product,
}
"""On a tensor these are ops."""

"""An unknown integer that Python code can compute with. Each comparison may be a choice."""

from __future__ import annotations

import math
import operator
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from rewrite_engine.proofs import arithmetic, polynomials
from rewrite_engine.proofs.facts import Facts
from rewrite_engine.proofs.paths import Unprovable
from rewrite_engine.proofs.polynomials import Polynomial, constant, minus, negated, plus, times

_MOST_VALUES = 32
"""Code that needs the number itself is run on each, if it is known to be one of so many."""
ONLY_LOOK_UP = ("unification", "kanren", "toolz", "multipledispatch")
"""These hash a term only to see whether it is a logic variable."""


class Spelling(str):
    """The `repr` of an unknown. The engine compares parameters by theirs."""

    unknown: Any

    def __new__(cls, text: str, unknown: Any) -> Spelling:
        spelling = super().__new__(cls, text)
        spelling.unknown = unknown
        return spelling

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and bool(self.unknown.is_spelled(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class Integer:
    """It is no subclass of `int`, from which C code would read a value without asking."""

    __slots__ = ("_polynomial", "_solved", "facts")

    def __init__(self, facts: Facts, polynomial: Polynomial) -> None:
        self.facts, self._polynomial, self._solved = facts, polynomial, facts.solved

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    @property
    def polynomial(self) -> Polynomial:
        if self._solved is not self.facts.solved:
            self._polynomial, self._solved = self.facts.normal(self._polynomial), self.facts.solved
        return self._polynomial

    def _operand(self, other: Any) -> Polynomial:
        if type(other) is Integer and other.facts is not self.facts:
            raise Unprovable("a function of it keeps a number from one call to the next")
        if not isinstance(other, int):
            raise Unprovable(f"it computes with an integer and a {type(other).__name__}")
        return polynomial(other)

    def __add__(self, other: Any) -> Any:
        return integer(self.facts, plus(self.polynomial, self._operand(other)))

    def __sub__(self, other: Any) -> Any:
        return integer(self.facts, minus(self.polynomial, self._operand(other)))

    def __rsub__(self, other: Any) -> Any:
        return integer(self.facts, minus(self._operand(other), self.polynomial))

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, tuple | list | str):
            return other * self.__index__()
        return integer(self.facts, times(self.polynomial, self._operand(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return integer(self.facts, negated(self.polynomial))

    def __pos__(self) -> Any:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pow__(self, exponent: Any) -> Any:
        if not isinstance(exponent, int) or exponent < 0:
            self._refuse()
        return math.prod([self] * exponent)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return _divmod(self.facts, self.polynomial, self._operand(other))

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return _divmod(self.facts, self._operand(other), self.polynomial)

    def __floordiv__(self, other: Any) -> Any:
        return self.__divmod__(other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return self.__rdivmod__(other)[0]

    def __mod__(self, other: Any) -> Any:
        return self.__divmod__(other)[1]

    def __rmod__(self, other: Any) -> Any:
        return self.__rdivmod__(other)[1]

    def __bool__(self) -> bool:
        return not self.facts.is_zero(self.polynomial)

    def __eq__(self, other: Any) -> Any:
        if other is self:
            return True
        if type(other) is int:
            p = self.polynomial
            if polynomials.is_constant(p):
                return p.get((), 0) == other
            if self.facts.least(p) > other:
                return False
        elif type(other) is Integer and self.polynomial == self._operand(other):
            return True
        if type(other) is float:
            return other.is_integer() and self == int(other)
        if type(other) not in (int, bool, Integer):
            return NotImplemented
        return self.facts.is_zero(minus(self.polynomial, self._operand(other)))

    def __ge__(self, other: Any) -> bool:
        if type(other) is float:
            return self >= math.ceil(other) if math.isfinite(other) else other < 0
        return self.facts.is_at_least_zero(minus(self.polynomial, self._operand(other)))

    def __le__(self, other: Any) -> bool:
        if type(other) is float:
            return self <= math.floor(other) if math.isfinite(other) else other > 0
        return self.facts.is_at_least_zero(minus(self._operand(other), self.polynomial))

    def __lt__(self, other: Any) -> bool:
        return other == other and not self >= other

    def __gt__(self, other: Any) -> bool:
        return other == other and not self <= other

    def __index__(self) -> int:
        for distance in range(_MOST_VALUES):
            if polynomials.is_constant(self.polynomial):
                return self.polynomial.get((), 0)
            if not distance and (self >= _MOST_VALUES // 2 or self <= -_MOST_VALUES // 2):
                break
            if self == (value := (distance + 1) // 2 * (-1) ** distance):
                return int(value)
        raise Unprovable("it needs the very value of a size or a parameter, as `range` does")

    __int__ = __index__

    def __hash__(self) -> int:
        module = sys._getframe(1).f_globals.get("__name__", "")
        if module.startswith(ONLY_LOOK_UP):
            return 0
        if not module.startswith("rewrite_engine."):
            return hash(self.__index__())
        # The only numbers that built-in functions put in a set beside sizes are these two.
        return next((number for number in (1, 0) if self == number), 2)

    def __repr__(self) -> str:
        p = self.polynomial
        return Spelling(
            str(p.get((), 0) if polynomials.is_constant(p) else sorted(p.items())), self
        )

    def is_spelled(self, text: str) -> bool:
        if type(text) is Spelling:
            return bool(text.unknown == self)
        return bool(re.fullmatch(r"-?\d+", text)) and bool(self == int(text))

    def __str__(self) -> str:
        raise Unprovable("it makes a text of a number")

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unprovable("it does arithmetic other than `+`, `-`, `*`, `//` and `%` on integers")

    def bit_length(self) -> int:
        """The engine asks only so as to refuse a number that is too long. Then no rule applies."""
        if sys._getframe(1).f_globals["__name__"].startswith("rewrite_engine.language."):
            return 0
        return self.__index__().bit_length()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(int, name):
            raise AttributeError(name)
        return getattr(self.__index__(), name)

    def __format__(self, _: str) -> str:
        return self.__str__()

    __float__ = __complex__ = __truediv__ = __rtruediv__ = __rpow__ = __round__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _refuse
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refuse


# `dtype(c)` of a literal is the name of its type.
Integer.__name__ = "int"


def integer(facts: Facts, p: Polynomial) -> Any:
    return p.get((), 0) if polynomials.is_constant(p) else Integer(facts, p)


def unknown_integer(facts: Facts, low: float = -math.inf) -> Any:
    return Integer(facts, {(facts.variable(low),): 1})


def polynomial(number: Any) -> Polynomial:
    return number.polynomial if type(number) is Integer else constant(int(number))


def facts_of(*numbers: Any) -> Facts | None:
    return next((number.facts for number in numbers if type(number) is Integer), None)


def _divmod(facts: Facts, a: Polynomial, b: Polynomial) -> tuple[Any, Any]:
    if facts.is_zero(b):
        raise ZeroDivisionError("integer division or modulo by zero")
    if facts.is_at_least_zero(b):
        quotient, remainder = arithmetic.divide(facts, a, b)
    else:
        quotient, remainder = arithmetic.divide(facts, negated(a), negated(b))
        remainder = negated(remainder)
    return integer(facts, facts.normal(quotient)), integer(facts, facts.normal(remainder))


def single(size: Any) -> Any:
    """The same size, in the form that is best for the size of a tensor."""
    if type(size) is not Integer or len(size.polynomial) < 2:
        return size
    return integer(size.facts, arithmetic.single(size.facts, size.polynomial))


def either(test: Any, first: Any, second: Any) -> Any:
    """`first if test >= 0 else second`, on one path."""
    if (facts := facts_of(test)) is None:
        return first if test >= 0 else second
    return integer(facts, arithmetic.either(facts, *map(polynomial, (test, first, second))))


def _condition(
    holds: Callable[[Any, Any], bool], assume: Callable[[Facts, Polynomial], None]
) -> Callable[[Any, Any], bool]:
    def test(a: Any, b: Any) -> bool:
        if (facts := facts_of(a, b)) is None or not facts.is_assuming:
            return holds(a, b)
        assume(facts, minus(polynomial(b), polynomial(a)))
        return True

    return test


# For what an op asks of its arguments. In a pattern, the path on which it fails is not taken.
are_equal = _condition(operator.eq, Facts.assume_zero)
are_ordered = _condition(operator.le, Facts.assume_at_least_zero)

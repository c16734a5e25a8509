"""Versions of a function that part a proof into fewer cases. None of them leaves an answer out.

Outside a case, as on another thread, each is the function itself.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from rewrite_engine.ir.terms import Term, Value, unary_op
from rewrite_engine.layouts.spelling import VIEW
from rewrite_engine.proofs.broadcasts import is_stretched_to
from rewrite_engine.proofs.facts import Facts
from rewrite_engine.proofs.integers import polynomial
from rewrite_engine.proofs.paths import TooEarly
from rewrite_engine.proofs.polynomials import is_constant, minus, negated
from rewrite_engine.proofs.solver import NOT_ZERO, any_of

Function = Callable[..., Any]

CASE: ContextVar[Facts | None] = ContextVar("case", default=None)
"""The facts of the one that is running."""


def in_one_question(are_equal: Function) -> Function:
    """For `==` on two lists of sizes: two cases, and not one for each size that may differ."""

    def ask(first: Any, second: Any) -> Any:
        facts = CASE.get()
        if facts is None or not all(isinstance(size, int) for size in (*first, *second)):
            return are_equal(first, second)
        if len(first) != len(second):
            return False
        gaps = [*filter(None, map(minus, map(polynomial, first), map(polynomial, second)))]
        if not gaps or any(map(is_constant, gaps)):
            return not gaps
        denials = [any_of(NOT_ZERO, own) for own in (gaps, [*map(negated, gaps)])]
        if any(denial in facts.remarks for denial in denials):
            return False
        if holds := bool(facts.path.choose(2)):
            for gap in gaps:
                facts.assume_zero(gap, is_chosen=True)
        else:
            facts.remarks.append(denials[0])
        return holds

    return ask


class _Sizes(tuple[Any, ...]):
    __eq__ = in_one_question(tuple.__eq__)
    __hash__ = tuple.__hash__


def comparing_in_one_question(view: Function) -> Function:
    """For `view`, which compares the shape that it is given with its operand's."""

    def call(x: Value, shape: Any) -> Any:
        if CASE.get() is None or type(shape) is not tuple:
            return view(x, shape)
        if type((made := view(x, _Sizes(shape))).type[0]) is not _Sizes:
            return made
        return Term(unary_op(VIEW, "size", shape), made.operands, made.type._replace(shape=shape))

    return call


def knowing_stretches(broadcasts_to: Function) -> Function:
    return lambda size, whole: is_stretched_to(size, whole) or broadcasts_to(size, whole)


def loosened(function: Function, any_answer: Callable[[Facts], Any]) -> Function:
    """In a rough case it may answer anything, wherever its true answer would take a choice."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if (facts := CASE.get()) is None or not facts.is_rough:
            return function(*args)
        try:
            with facts.path.without_choices():
                return function(*args)
        except TooEarly:
            return any_answer(facts)

    return call

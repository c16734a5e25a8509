"""Versions of a function that part a proof into fewer cases. None of them leaves an answer out.

Outside a case, as on another thread, each is the function itself.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from rewrite_engine.proofs.broadcasts import is_stretched_to
from rewrite_engine.proofs.facts import Facts
from rewrite_engine.proofs.integers import polynomial
from rewrite_engine.proofs.paths import TooEarly
from rewrite_engine.proofs.polynomials import is_constant, minus
from rewrite_engine.proofs.solver import NOT_ZERO, any_of

Function = Callable[..., Any]

CASE: ContextVar[Facts | None] = ContextVar("case", default=None)
"""The facts of the one that is running."""


def in_one_question(are_equal: Function) -> Function:
    """For `==` on two lists of sizes: two cases, and not one for each size that may differ."""

    def ask(first: Any, second: Any) -> Any:
        if (facts := CASE.get()) is None or len(first) != len(second):
            return are_equal(first, second)
        gaps = [*filter(None, map(minus, map(polynomial, first), map(polynomial, second)))]
        if not gaps or any(map(is_constant, gaps)):
            return not gaps
        if holds := bool(facts.path.choose(2)):
            for gap in gaps:
                facts.assume_zero(gap, is_chosen=True)
        else:
            facts.remarks.append(any_of(NOT_ZERO, gaps))
        return holds

    return ask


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

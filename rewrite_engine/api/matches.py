"""Matching as a `kanren` goal."""

import functools
from typing import Any

import kanren

from rewrite_engine.api.frontends import frontend_for
from rewrite_engine.api.rule_sets import Rules, rule_set
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.logic import Goal, Readings, equal
from rewrite_engine.language.readings import readings


def matches(pattern: Any, term: Any, rules: Rules = ()) -> Goal:
    """A goal with an answer for each way in which the two unify; `unify` gives only the first.

    Args:
        pattern: A pattern, a term, or a list of them.
        term: The same.
        rules: As for `optimize`. Their families, `commutative` lines and op descriptions count.
    """
    # `eq` is where kanren looks at its own constraints, such as `neq`.
    goal: Goal = kanren.lall(equal(pattern, term, readings_under(rules)), kanren.eq((), ()))
    return goal


def readings_under(rules: Rules) -> Readings:
    chosen = rule_set(rules)
    return functools.partial(readings, Context(chosen, frontend_for().dialect(chosen)))

"""Matching as a `kanren` goal."""

import functools
from collections.abc import Iterator
from typing import Any

import kanren

from rewrite_engine.api.frontends import ONNX, frontend_for
from rewrite_engine.api.rule_sets import Rules, listed_rules, rule_set
from rewrite_engine.api.unloaded import ir_of_names, ir_of_rules
from rewrite_engine.ir.terms import Term
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.logic import Goal, Readings, State, equal
from rewrite_engine.language.patterns import listed
from rewrite_engine.language.readings import Pair, readings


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
    """Two ops are ONNX's if either of them, or the rules, are."""
    sources = listed_rules(rules)

    @functools.cache
    def context(ir: str) -> Context:
        chosen = rule_set(sources, (), ir)
        return Context(chosen, frontend_for(ir).dialect(chosen))

    def of(a: Any, b: Any, state: State) -> Iterator[Pair]:
        ops = [x.name if isinstance(x, Term) else getattr(x, "op", ()) for x in (a, b)]
        is_onnx = ir_of_names(name for op in ops for name in listed(op)) == ONNX
        return readings(context(ONNX if is_onnx else own), a, b, state)

    own = ir_of_rules(sources)
    if sources:
        context(own)
    return of

"""`equal`: whether the rules can turn two terms, or two models, into one."""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from rewrite_engine.api.algebra import Expression, graph_of_terms
from rewrite_engine.api.frontends import frontend_for, ir_of
from rewrite_engine.api.options import checked_limits
from rewrite_engine.api.rule_sets import Rules, rule_set
from rewrite_engine.errors import ModelError
from rewrite_engine.frontend import Options
from rewrite_engine.ir.terms import Graph
from rewrite_engine.language.checks import Checker
from rewrite_engine.language.evaluate import Context
from rewrite_engine.limits import Limits, StopReason
from rewrite_engine.search.chains import shortest_chain
from rewrite_engine.search.pairing import Unpaired, side_by_side
from rewrite_engine.search.saturated import Saturated
from rewrite_engine.search.saturation import search


@dataclass(frozen=True)
class Equality:
    """True if the two are equal. Rules cannot show that they are not."""

    answer: str
    """"yes" or "unknown"."""
    chain: tuple[str, ...] = ()
    """The rules that it takes, in the order in which they first apply."""
    reason: str = ""
    """Why it is unknown."""

    def __bool__(self) -> bool:
        return self.answer == "yes"

    def __str__(self) -> str:
        if not self:
            return f"unknown: {self.reason}"
        return f"yes, by {', then '.join(self.chain)}" if self.chain else "yes, as they stand"


def equal(
    a: Any, b: Any, example_inputs: Any = None, *, rules: Rules = None, limits: Limits | None = None
) -> Equality:
    """Whether the rules show `a` and `b` to be equal.

    Args:
        a: A term of an `Algebra`, or a model as for `optimize`.
        b: Another of the same algebra or IR. Inputs and outputs are paired by position.
        example_inputs: For models, as for `optimize`.
        rules: As for `optimize`. For terms there are none by default.
        limits: Bounds on the search.
    """
    limits = checked_limits(limits)
    if isinstance(a, Expression) or isinstance(b, Expression):
        a, b = (a, b) if isinstance(a, Expression) else (b, a)
        return _decided(*graph_of_terms(a, b, rules), limits)
    if (ir := ir_of(a)) != ir_of(b):
        raise ModelError("an ONNX model cannot be compared with a PyTorch model")
    kind = frontend_for(ir)
    chosen = rule_set(rules, {*kind.traits(a), *kind.traits(b)}, ir)
    frontends = [kind(model, Options(example_inputs, is_frozen=True)) for model in (a, b)]
    lowered = []
    for frontend in frontends:
        with frontend.opened(lambda _: contextlib.nullcontext()):
            if frontend.parts[1:]:
                return Equality("unknown", reason="rules do not see into branches and loops")
            lowered.append(frontend.parts[0].lower(chosen))
    try:
        graph = side_by_side(*[(one.graph, one.dialect, one.surface()) for one in lowered])
    except Unpaired as error:
        return Equality("unknown", reason=str(error))
    return _decided(graph, Context(chosen, lowered[0].dialect), lambda _: "of the two", limits)


def _decided(
    graph: Graph, context: Context, describe: Callable[[int], str], limits: Limits
) -> Equality:
    """The graph's outputs are those of the one, and then those of the other."""
    half, deadline = len(graph.outputs) // 2, time.monotonic() + limits.seconds
    goal = list(zip(graph.outputs[:half], graph.outputs[half:], strict=True))
    checker = Checker(context.rules, context.dialect)
    rules = [*context.rules.rules, *map(checker.swap, sorted(context.rules.commutative))]

    def searched(names: Collection[str], limits: Limits) -> tuple[Saturated, list[str] | None]:
        own = [rule for rule in rules if rule.name in names]
        found = search(graph, own, context, limits, deadline, describe, goal)
        is_reached = all(found.given[a].eclass == found.given[b].eclass for a, b in goal)
        return found, list(found.answered) if is_reached else None

    first, fired = searched({rule.name for rule in rules}, limits)
    if fired is None:
        is_whole = first.stop_reason is StopReason.SATURATED
        limit = f"a limit stopped the search ({first.stop_reason})"
        return Equality("unknown", reason="the rules do not join them" if is_whole else limit)
    # A search that cannot succeed would run to its limits.
    brief = replace(limits, iterations=first.iterations + 3, nodes=4 * len(first.nodes) + 100)
    chain = shortest_chain(fired, lambda names: searched(names, brief)[1], deadline)
    return Equality("yes", tuple(chain))

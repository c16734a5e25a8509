"""`explain`: one rule's fate in a run of `optimize`."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from rewrite_engine.api.frontends import frontend_for, ir_of
from rewrite_engine.api.optimizing import new_pipeline, run
from rewrite_engine.api.rule_sets import Rules, TargetName, listed_rules, rule_set, target_file
from rewrite_engine.errors import OptionError
from rewrite_engine.extract.costs import CostFunction
from rewrite_engine.frontend import Options, Part
from rewrite_engine.language.rule import did_you_mean
from rewrite_engine.limits import Limits
from rewrite_engine.pipeline import Pipeline
from rewrite_engine.report.explanation import Explanation, Subject, explain_rule
from rewrite_engine.rules import LIBRARIES
from rewrite_engine.search.chains import shortest_chain


def explain(
    model: Any,
    example_inputs: Any = None,
    *,
    rule: str,
    target: TargetName = None,
    rules: Rules = None,
    cost: CostFunction | None = None,
    limits: Limits | None = None,
) -> Explanation:
    """Optimizes `model` and tells why the rule named `rule` did or did not change it.

    The other arguments are those of `optimize`. Without `rules`, the built-in set that has the
    rule is used together with `layout`.
    """
    if not isinstance(rule, str):
        raise OptionError(f"rule must be the name of a rule, not {rule!r}")
    kind = frontend_for(ir := ir_of(model))
    traits = kind.traits(model)
    of_target = rule_set([] if target is None else target_file(target, ir), traits, ir).rules
    chosen = rules if rule in [r.name for r in of_target] else _holding(rule, rules, traits, ir)
    pipeline = new_pipeline(chosen, cost, limits, False, target, traits, ir)
    pipeline.watched = rule
    result = run(kind(model, Options(example_inputs)), pipeline)
    subjects = {id(part.lowered.graph): _subject(part) for part in result._parts}
    # A graph's first e-graph holds it as it was lowered; those of its later passes follow.
    subject = next(iter(subjects.values()))
    for saturated in pipeline.egraphs:
        subject = subjects.get(id(saturated.graph), subject)
        subject.egraphs.append(saturated)
    chain = _chain(rule, pipeline, result._parts) if pipeline.report.rules[rule].kept else []
    return explain_rule(rule, pipeline.rules, pipeline.report, list(subjects.values()), chain)


def _chain(name: str, pipeline: Pipeline, parts: Sequence[Part]) -> list[str]:
    """The rules without which this one would not be kept at the first place where it is."""
    deadline = time.monotonic() + pipeline.limits.seconds
    places = [(part, n.origin) for part in parts for n in part.graph.nodes if name in n.rules]

    def attempt(names: Collection[str]) -> list[str] | None:
        fewer = pipeline.rules.copy()
        fewer.rules = [rule for rule in fewer.rules if rule.name in names]
        limits = replace(pipeline.limits, seconds=max(deadline - time.monotonic(), 0))
        again = Pipeline(fewer, pipeline.cost, limits)
        if name not in names:
            return None
        if places:
            nodes = again.rewritten(places[0][0].lowered)[0].nodes
            is_kept = any(name in node.rules and node.origin == places[0][1] for node in nodes)
        else:
            graphs = (again.rewritten(part.lowered) for part in parts)
            is_kept = any(again.report.rules[name].kept for _ in graphs)
        return _fired(again) if is_kept else None

    return shortest_chain(_fired(pipeline), attempt, deadline)


def _fired(pipeline: Pipeline) -> list[str]:
    return list({name: None for egraph in pipeline.egraphs for name in egraph.answered})


def _holding(name: str, rules: Rules, traits: Collection[str], ir: str) -> list[Any]:
    """The rules to run, among which is one of this name."""
    chosen = listed_rules(rules)
    known = {rule.name for rule in rule_set(chosen, traits, ir).rules}
    if name in known:
        return chosen
    homes = {
        rule.name: home for home in LIBRARIES[ir].sets for rule in rule_set(home, (), ir).rules
    }
    if name not in homes:
        advice = did_you_mean(name, known) or did_you_mean(name, homes)
        if name.endswith(".rules"):
            advice = "; give the file in `rules`, and here the name of a rule in it"
        advice = advice or "; if it is your own, give its file in `rules`"
        raise OptionError(f"unknown rule `{name}`{advice}")
    if rules is not None:
        raise OptionError(f"rule `{name}` is in the set `{homes[name]}`; add that to the rules")
    return [*chosen, homes[name]]


def _subject(part: Part) -> Subject:
    lowered = part.lowered
    return Subject([], part.graph, lowered.dialect, lowered.describe, lowered.source_line)

"""The rule checker's way in."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rewrite_engine.api.frontends import checker_for, prover_for
from rewrite_engine.api.rule_sets import Rules, listed_rules, rule_set
from rewrite_engine.api.unloaded import ir_of_rules
from rewrite_engine.errors import Location, OptionError
from rewrite_engine.language.checks import Checker
from rewrite_engine.language.evaluate import DESCRIBED
from rewrite_engine.language.patterns import OpPattern, walk
from rewrite_engine.language.rule import Description, Rule, RuleSet
from rewrite_engine.language.subsumption import subsumed
from rewrite_engine.report.verdicts import CheckReport, Verdict
from rewrite_engine.rules import LIBRARIES

_WORST_FIRST = ("unsound", "untested", "passed")


def check(
    rules: Rules = None,
    *,
    seed: int = 0,
    instances: int = 100,
    ir: str | None = None,
    prove: bool = False,
    cases: int = 20_000,
) -> CheckReport:
    """Runs both sides of random instances of each rule, and compares them.

    Args:
        rules: As for `optimize`. Their `op` and `commutative` declarations are checked too.
            A built-in set is checked if it is named here, and not if a file only includes it.
        seed: The same seed gives the same report.
        instances: How many to try for each rule. One that is hard to satisfy may get fewer.
        ir: `"aten"` runs them in torch, and `"onnx"` in ONNX Runtime. By default, the latter for
            rules that name an ONNX op.
        prove: Whether to go on to prove each rule, with the solver of the `prove` extra.
        cases: About how many a proof may take for each rule. More reach a higher rank.
    """
    if type(seed) is not int:
        raise OptionError(f"seed must be an integer, not {seed!r}")
    for option, count in (("instances", instances), ("cases", cases)):
        if type(count) is not int or count < 1:
            raise OptionError(f"{option} must be an integer, 1 or more: got {count!r}")
    if type(prove) is not bool:
        raise OptionError(f"prove must be True or False, not {prove!r}")
    if prove and importlib.util.find_spec("z3") is None:
        advice = "install the `prove` extra, or the package z3-solver"
        raise OptionError(f"proving rules needs the solver Z3: {advice}")
    sources = listed_rules(rules)
    chosen = rule_set(sources, (), ir := ir_of_rules(sources, ir))
    included = _built_in_rules(list(LIBRARIES[ir].sets), ir) - _built_in_rules(sources, ir)
    checker = checker_for(ir)(chosen, seed, instances)
    prover = prove and prover_for(ir)
    covered = subsumed(chosen.rules)
    verdicts = {}
    for name in dict.fromkeys(rule.name for rule in chosen.rules if rule.location not in included):
        directions = [rule for rule in chosen.rules if rule.name == name]
        verdict = _worst([checker.verdict([rule]) for rule in directions])
        if prover and verdict.status != "unsound":
            verdict = prover(chosen, seed, instances).proof(directions, verdict, cases)
        elif prove:
            verdict = verdict.unproved("only PyTorch's ops have a meaning given")
        location = directions[0].location
        verdicts[name] = replace(verdict, location=location, subsumed_by=covered.get(name))
    for name, verdict in _declarations(checker, ir):
        reason = "a declaration speaks of a kernel, and proofs take it as given"
        verdicts[name] = verdict.unproved(reason) if prove else verdict
    return CheckReport(verdicts)


def _built_in_rules(sources: list[object], ir: str) -> set[Location | None]:
    """Where the rules of the named sets are. A user's rule may have the name of one."""
    sets = LIBRARIES[ir].sets
    names = [source for source in sources if isinstance(source, str) and source in sets]
    return {rule.location for rule in rule_set(names, (), ir).rules}


def _worst(verdicts: list[Verdict]) -> Verdict:
    worst = min(verdicts, key=lambda verdict: _WORST_FIRST.index(verdict.status))
    return replace(worst, instances=sum(verdict.instances for verdict in verdicts))


def _declarations(checker: Any, ir: str) -> Iterator[tuple[str, Verdict]]:
    """Verdicts on what the rules declare about ops, beyond what is built in."""
    own, built_in = checker.rules, rule_set([], (), ir)
    if (own.descriptions, own.families) != (built_in.descriptions, built_in.families):
        movement = [rule for rule in rule_set("layout", (), ir).rules if _moves_any_op(rule)]
        known = _descriptions(built_in, checker)
        for op, descriptions in _descriptions(own, checker).items():
            if new := [d for d in descriptions if d.roles and d not in known.get(op, ())]:
                verdict = checker.verdict(movement, only=[op])
                yield f"op {op}", replace(verdict, location=new[0].location)
    for op in sorted(own.commutative - built_in.commutative):
        swap = Checker(own, checker.dialect).swap(op)
        yield swap.name, checker.verdict([swap])


def _moves_any_op(rule: Rule) -> bool:
    return any(isinstance(part, OpPattern) and DESCRIBED in part.op for part in walk(rule.roots))


def _descriptions(rules: RuleSet, checker: Any) -> dict[str, list[Description]]:
    """Each op's own, and those of its families."""
    found: dict[str, list[Description]] = {}
    for name, descriptions in rules.descriptions.items():
        for op in checker.calls.members(name, rules):
            found.setdefault(op, []).extend(descriptions)
    return found

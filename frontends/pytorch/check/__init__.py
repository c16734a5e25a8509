"""Checking rules by running both sides of their instances in torch."""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.patterns import Call, walk
from rewrite_engine.language.query import Query
from rewrite_engine.language.rule import Rule, RuleSet
from rewrite_engine.report.verdicts import Verdict
from rewrite_engine.rules.core.properties import assume_finite

from ...checking.instances import Instance, InstanceFinder
from ...checking.unrolling import forms
from ..ops import fakes
from ..ops.dialect import TorchDialect, target_of
from . import extremes, running
from .calls import TorchCalls
from .extremes import INFINITIES, KINDS, NANS, ORDINARY, Trial, ValueKind
from .judging import Problem, Sides

# Effort is counted in calls of ops and not in seconds, so that a seed always gives one result.
_CALLS_PER_INSTANCE = 60
_CALLS_FOR_A_FIRST = 1000
"""Times the square of the number of ops in the pattern."""
_CALLS_TO_SHRINK = 1500
_THOROUGH_INSTANCES = 5
"""So many of each query meet every kind of value."""
_ROUNDS_IN_HALF = 4
"""Few instances have a float16, and that is where a step overflows first."""
_KINDS_PER_INSTANCE = 2
_AS_GENERATED = Trial(ORDINARY, {})


@dataclass(frozen=True, order=True)
class _Counterexample:
    """The least is the easiest to follow."""

    subtlety: int
    size: int
    text: str
    kinds: Sequence[ValueKind] = field(compare=False)
    """What an instance must be tried on, beside its own values, to show the same fault."""


@dataclass
class _Variant:
    """One query of a rule, and how many of its instances have passed."""

    finder: InstanceFinder
    random: Random
    passed: int = 0


def quietly(work: Callable[[], Verdict]) -> Verdict:
    """Random arguments make torch warn and log, and an op may use the caller's random state."""
    results: list[Verdict] = []

    def inside_torch(element: float) -> float:
        results.append(work())
        return element

    log = logging.getLogger(FakeTensorMode.__module__)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, log, "disabled", log.disabled)
        log.disabled = True
        stack.enter_context(fakes.for_real())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # `torch.ops` prints a kernel's warnings, unless a tensor's method is there to catch them.
        torch.zeros(()).apply_(inside_torch)
    return results[0]


class RuleChecker:
    def __init__(self, rules: RuleSet, seed: int, instances: int) -> None:
        self.rules = rules
        self.seed = seed
        self.instances = instances
        self.dialect = TorchDialect(rules)
        self.dialect.weight_of = running.read_contents
        self.calls = TorchCalls(self.dialect)

    def verdict(self, rules: Sequence[Rule], only: Sequence[str] = ()) -> Verdict:
        """On these rules together. With `only`, on those ops in place of a family."""
        return quietly(lambda: self._verdict(rules, only))

    def _verdict(self, rules: Sequence[Rule], only: Sequence[str]) -> Verdict:
        context = Context(self.rules, self.dialect)
        random = Random(f"{self.seed} {rules[0].name} {only}")
        queries = [query for rule in rules for query in forms(rule)]
        contents = Random(f"{self.seed} contents")
        variants = [
            _Variant(InstanceFinder(query, context, self.calls, random, only), contents)
            for query in queries
        ]
        possible = [variant for variant in variants if variant.finder.is_possible]
        while active := [variant for variant in possible if self._wants_more(variant, possible)]:
            variant = min(active, key=lambda variant: variant.finder.calls)
            if found := self._try(variant):
                passed = sum(variant.passed for variant in variants)
                return Verdict("unsound", passed, self._shrunk(variant, found).text)
        passed = sum(variant.passed for variant in variants)
        missed = [variant.finder for variant in variants if not variant.passed]
        if not passed:
            nearest = max(missed, key=lambda finder: finder.progress)
            return Verdict("untested", 0, f"could not be instantiated: {nearest.obstacle}")
        note = f"no instance of {len(missed)} of its {len(variants)} forms"
        return Verdict("passed", passed, note if missed and not only else "")

    def _wants_more(self, variant: _Variant, variants: Sequence[_Variant]) -> bool:
        finder, is_tested = variant.finder, any(variant.passed for variant in variants)
        allowance = self.instances * _CALLS_PER_INSTANCE / math.sqrt(len(variants))
        if not is_tested:
            size = len(finder.query.pnodes)
            return finder.calls < allowance + _CALLS_FOR_A_FIRST * size**2 / len(variants)
        share = self.instances / sum(bool(variant.passed) for variant in variants)
        return variant.passed < share and finder.calls < finder.calls_to_first + allowance

    def _try(
        self, variant: _Variant, best: _Counterexample | None = None
    ) -> _Counterexample | None:
        """One more instance; a small one, if there is a counterexample to improve on."""
        instance = variant.finder.attempt(is_small=best is not None)
        if instance is None:
            return None
        query = variant.finder.query
        if instance.fault:
            return self._counterexample(
                query, instance, (), Problem(f"the rule fails: {instance.fault}")
            )
        roots = [instance.values[name] for name in query.roots]
        for answer in instance.answers:
            sides = Sides(roots, answer, instance.resolve, variant.random)
            if problem := sides.as_generated():
                return self._counterexample(query, instance, answer, problem)
            kinds = best.kinds if best else _kinds_for(variant, instance)
            for trial in extremes.trials(kinds, sides.leaves, variant.random):
                if problem := sides.on(trial):
                    return self._counterexample(query, instance, answer, problem, trial)
        # Two sides that are empty, or NaN throughout, agree whatever the rule says.
        left = tree_leaves([root.data for root in roots])
        variant.passed += not all(tensor.isnan().all() for tensor in left)
        return None

    def _shrunk(self, variant: _Variant, found: _Counterexample) -> _Counterexample:
        limit = variant.finder.calls + _CALLS_TO_SHRINK
        while variant.finder.calls < limit:
            found = min(found, self._try(variant, found) or found)
        return found

    def _counterexample(
        self,
        query: Query,
        instance: Instance,
        answer: Sequence[Value],
        problem: Problem,
        trial: Trial = _AS_GENERATED,
    ) -> _Counterexample | None:
        if not all(map(self._is_well_formed, instance.terms.values())):
            return None
        names = {
            value: name
            for name, value in reversed(instance.values.items())
            if isinstance(value, Value) and name.isidentifier() and name != "_"
        }
        printer = running.Printer(names, instance.resolve, self.dialect)
        terms = list(instance.terms.values())
        roots = [instance.values[name] for name in query.roots if name in instance.values]
        roots = roots or terms[-1:]
        inner = {operand for term in terms for operand in term.operands}
        lines = [f"left:  {', '.join(map(printer.show, roots))}"]
        lines += [f"given: {printer.show(t)}" for t in terms if t not in inner and t not in roots]
        lines += [f"right: {', '.join(map(printer.show, answer))}"] * bool(answer)
        lines = [
            repr(query.rule),
            *lines,
            *(f"with   {line}" for line in printer.inputs(trial.inputs)),
        ]
        size = sum(value.type.nbytes // max(value.dtype.itemsize, 1) or 64 for value in inner)
        where = [f"on {trial.kind.name}"] * (trial.kind is not ORDINARY)
        if problem.gradient_of is not None:
            where.append(f"in the gradient of {printer.show(problem.gradient_of)}")
        text = "\n".join([*lines, ", ".join([*where, problem.text])])
        kinds = [trial.kind] * bool(where)
        return _Counterexample(len(where), size * 20 + len(text), text, kinds)

    def _is_well_formed(self, term: Term) -> bool:
        """Some kernels run on arguments that no traced graph could hold."""
        # A custom op may have no fake kernel to ask, but empty tensors get past most real ones.
        is_empty = any(0 in operand.shape for operand in term.operands)
        if term.name == "getitem" or ("::" in term.name and not is_empty):
            return True
        try:
            return self.dialect.infer(target_of(term.op), term.arguments).agrees_with(term.type)
        except IllTyped:
            return False


def _kinds_for(variant: _Variant, instance: Instance) -> Sequence[ValueKind]:
    calls = [part for part in walk(variant.finder.query.rule.clauses) if isinstance(part, Call)]
    is_finite = any(call.function is assume_finite for call in calls)
    kinds = [kind for kind in KINDS if not (is_finite and kind in (INFINITIES, NANS))]
    values = [value for term in instance.terms.values() for value in (*term.operands, term)]
    if any(value.dtype == "float16" for value in values):
        return [*kinds, *[kind for kind in kinds if kind.tests_range] * (_ROUNDS_IN_HALF - 1)]
    if variant.passed < _THOROUGH_INSTANCES:
        return kinds
    return variant.random.sample(kinds, _KINDS_PER_INSTANCE)

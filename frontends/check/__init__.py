"""Checking rules by running both sides of their instances in torch."""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from rewrite_engine.dialect import IllTyped
from rewrite_engine.frontends.check import running
from rewrite_engine.frontends.check.search import Instance, Search
from rewrite_engine.frontends.fx import fakes
from rewrite_engine.frontends.fx.dialect import TorchDialect, target_of
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.query import Query, compile_rule
from rewrite_engine.language.rule import Rule, RuleSet
from rewrite_engine.terms import Value
from rewrite_engine.verdicts import Verdict

# Effort is counted in calls of ops and not in seconds, so that a seed always gives one result.
_CALLS_PER_INSTANCE = 60
_CALLS_FOR_A_FIRST = 1000
"""Times the square of the number of ops in the pattern."""
_CALLS_TO_SHRINK = 1500


class _Counterexample(NamedTuple):
    size: int
    text: str


@dataclass
class _Form:
    """One query of a rule, and how many of its instances have passed."""

    search: Search
    passed: int = 0


def _quietly(work: Callable[[], Verdict]) -> Verdict:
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

    def verdict(self, rules: Sequence[Rule], only: Sequence[str] = ()) -> Verdict:
        """On these rules together. With `only`, on those ops in place of a family."""
        return _quietly(lambda: self._verdict(rules, only))

    def _verdict(self, rules: Sequence[Rule], only: Sequence[str]) -> Verdict:
        context = Context(self.rules, self.dialect)
        random = Random(f"{self.seed} {rules[0].name} {only}")
        queries = [query for rule in rules for query in compile_rule(rule)]
        forms = [_Form(Search(query, context, random, only)) for query in queries]
        possible = [form for form in forms if form.search.is_possible]
        while active := [form for form in possible if self._wants_more(form, possible)]:
            form = min(active, key=lambda form: form.search.calls)
            if found := self._try(form, is_small=False):
                text = self._shrunk(form, found).text
                return Verdict("unsound", sum(form.passed for form in forms), text)
        passed = sum(form.passed for form in forms)
        missed = [form.search for form in forms if not form.passed]
        if not passed:
            nearest = max(missed, key=lambda search: search.progress)
            return Verdict("untested", 0, f"could not be instantiated: {nearest.obstacle}")
        note = f"no instance of {len(missed)} of its {len(forms)} forms"
        return Verdict("passed", passed, note if missed and not only else "")

    def _wants_more(self, form: _Form, forms: Sequence[_Form]) -> bool:
        search, is_tested = form.search, any(form.passed for form in forms)
        allowance = self.instances * _CALLS_PER_INSTANCE / math.sqrt(len(forms))
        if not is_tested:
            size = len(search.query.sites)
            return search.calls < allowance + _CALLS_FOR_A_FIRST * size**2 / len(forms)
        share = self.instances / sum(bool(form.passed) for form in forms)
        return form.passed < share and search.calls < search.calls_to_first + allowance

    def _try(self, form: _Form, is_small: bool) -> _Counterexample | None:
        instance = form.search.attempt(is_small)
        if instance is None:
            return None
        query = form.search.query
        if instance.fault:
            return self._counterexample(query, instance, (), f"the rule fails: {instance.fault}")
        roots = [instance.values[name] for name in query.roots]
        for answer in instance.answers:
            if problem := _disagreement(roots, answer, instance):
                return self._counterexample(query, instance, answer, problem)
        # Two sides that are empty, or NaN throughout, agree whatever the rule says.
        left = running.tensors_in(tuple([root.data for root in roots]))
        form.passed += not all(tensor.isnan().all() for tensor in left)
        return None

    def _shrunk(self, form: _Form, found: _Counterexample) -> _Counterexample:
        limit = form.search.calls + _CALLS_TO_SHRINK
        while form.search.calls < limit:
            found = min(found, self._try(form, is_small=True) or found)
        return found

    def _counterexample(
        self, query: Query, instance: Instance, answer: Sequence[Value], problem: str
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
        lines = [repr(query.rule), *lines, *(f"with   {line}" for line in printer.inputs())]
        size = sum(value.type.nbytes // max(value.dtype.itemsize, 1) or 64 for value in inner)
        text = "\n".join([*lines, problem])
        return _Counterexample(size * 20 + len(text), text)

    def _is_well_formed(self, term: running.Computed) -> bool:
        """Some kernels run on arguments that no traced graph could hold."""
        # A custom op may have no fake kernel to ask, but empty tensors get past most real ones.
        is_empty = any(0 in operand.shape for operand in term.operands)
        if term.name == "getitem" or ("::" in term.name and not is_empty):
            return True
        try:
            return self.dialect.infer(target_of(term.op), term.arguments).agrees_with(term.type)
        except IllTyped:
            return False


def _disagreement(
    roots: Sequence[running.Computed], answer: Sequence[Value], instance: Instance
) -> str | None:
    resolve = instance.resolve
    try:
        right = [running.run(value, resolve) for value in answer]
    except IllTyped as error:
        return f"on the right, {error}"
    values = [part for value in (*roots, *answer) for part in running.parts(value, resolve)]
    problem = _difference([root.data for root in roots], right, running.tolerance(values))
    if problem:
        # An ill-conditioned instance magnifies rounding past any tolerance.
        with contextlib.suppress(IllTyped):
            wide = [[running.run_wide(v, resolve) for v in side] for side in (roots, answer)]
            if not _difference(wide[0], wide[1], running.tolerance([])):
                return None
    return problem


def _difference(left: Sequence[Any], right: Sequence[Any], tolerance: float) -> str | None:
    pairs = zip(running.tensors_in(tuple(left)), running.tensors_in(tuple(right)), strict=True)
    return next(filter(None, (running.difference(a, b, tolerance) for a, b in pairs)), None)

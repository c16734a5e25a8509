"""Checking rules by running both sides of their instances in torch."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import torch

from rewrite_engine.dialect import IllTyped
from rewrite_engine.frontends import check_running as running
from rewrite_engine.frontends.check_search import Instance, Search
from rewrite_engine.frontends.fx import fakes
from rewrite_engine.frontends.fx.dialect import TorchDialect, target_of
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.query import Query, compile_rule
from rewrite_engine.language.rule import Rule, RuleSet
from rewrite_engine.terms import Value
from rewrite_engine.verdicts import Verdict

# Effort is counted in calls of ops and not in seconds, so that a seed always gives one result.
_CALLS_PER_INSTANCE = 60
_CALLS_FOR_A_FIRST = 400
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


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Random arguments draw warnings from torch, and an op may use the caller's random state."""
    with fakes.for_real(), torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class RuleChecker:
    def __init__(self, rules: RuleSet, seed: int, instances: int) -> None:
        self.rules = rules
        self.seed = seed
        self.instances = instances
        self.dialect = TorchDialect()

    def verdict(self, rules: Sequence[Rule], only: Sequence[str] = ()) -> Verdict:
        """On these rules together. With `only`, on those ops in place of a family."""
        context = Context(self.rules, self.dialect)
        random = Random(f"{self.seed} {rules[0].name} {only}")
        queries = [query for rule in rules for query in compile_rule(rule)]
        forms = [_Form(Search(query, context, random, only)) for query in queries]
        with _quietly():
            while active := [form for form in forms if self._wants_more(form, forms)]:
                for form in active:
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
        allowance = self.instances * _CALLS_PER_INSTANCE
        if not is_tested:
            return search.calls < allowance + _CALLS_FOR_A_FIRST * len(search.query.sites) ** 2
        share = self.instances / sum(bool(form.passed) for form in forms)
        return form.passed < share and search.calls < search.calls_to_first + allowance

    def _try(self, form: _Form, is_small: bool) -> _Counterexample | None:
        instance = form.search.attempt(is_small)
        if instance is None:
            return None
        query = form.search.query
        if instance.fault:
            return self._counterexample(query, instance, (), f"the rule fails: {instance.fault}")
        left = running.tensors_in(tuple([instance.values[name].data for name in query.roots]))
        for answer in instance.answers:
            if problem := _disagreement(left, answer, instance):
                return self._counterexample(query, instance, answer, problem)
        # Two sides that are empty, or NaN throughout, agree whatever the rule says.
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
        if term.name == "getitem" or "::" in term.name:
            return True
        try:
            return self.dialect.infer(target_of(term.op), term.arguments).agrees_with(term.type)
        except IllTyped:
            return False


def _disagreement(
    left: Sequence[torch.Tensor], answer: tuple[Value, ...], instance: Instance
) -> str | None:
    try:
        right = running.tensors_in(tuple([running.run(v, instance.resolve) for v in answer]))
    except IllTyped as error:
        return f"on the right, {error}"
    values = [
        p for v in (*instance.terms.values(), *answer) for p in running.parts(v, instance.resolve)
    ]
    tolerance = running.tolerance(values)
    differences = (running.difference(a, b, tolerance) for a, b in zip(left, right, strict=True))
    return next(filter(None, differences), None)

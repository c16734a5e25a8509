"""Checking rules by running both sides of their instances in ONNX Runtime."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from rewrite_engine.errors import first_line
from rewrite_engine.extract.costs import CostModel
from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.patterns import Call, walk
from rewrite_engine.language.rule import Rule, RuleSet
from rewrite_engine.report.verdicts import Verdict
from rewrite_engine.rules.core.properties import assume_finite

from ...checking.instances import Instance, InstanceFinder
from ...checking.unrolling import forms
from ..ops import schemas
from ..ops.dialect import OnnxDialect
from ..running import difference, session, tolerance
from .arguments import Leaf
from .calls import OnnxCalls
from .sides import model_of, parts, shown

# Effort is counted in calls of ops and not in seconds, so that a seed always gives one result.
_CALLS_PER_INSTANCE = 60
_CALLS_FOR_A_FIRST = 1000
"""Times the number of ops in the pattern."""
_CALLS_TO_SHRINK = 300
_ORDINARY, _INFINITIES = "ordinary values", "infinities"
_SPRINKLED = {_ORDINARY: [], "zeros": [0.0], "ties": [1.0], _INFINITIES: [math.inf, -math.inf]}


class RuleChecker:
    def __init__(self, rules: RuleSet, seed: int, instances: int) -> None:
        self.rules, self.seed, self.instances = rules, seed, instances
        self.dialect = OnnxDialect(rules)
        self.calls = OnnxCalls(self.dialect)
        self._context = Context(rules, self.dialect)
        self._cost = CostModel(self._context, None)

    def verdict(self, rules: Sequence[Rule], only: Sequence[str] = ()) -> Verdict:
        """On these rules together. With `only`, on those ops in place of a family."""
        random = Random(f"{self.seed} {rules[0].name} {only}")
        queries = [query for rule in rules for query in forms(rule)]
        finders = [InstanceFinder(q, self._context, self.calls, random, only) for q in queries]
        possible = [finder for finder in finders if finder.is_possible]
        first = _CALLS_FOR_A_FIRST * max(len(query.pnodes) for query in queries)
        passed, refusal = 0, ""
        while possible and passed < self.instances:
            allowance = self.instances * _CALLS_PER_INSTANCE + first * (not passed)
            if sum(finder.calls for finder in possible) > allowance:
                break
            finder = min(possible, key=lambda finder: finder.calls)
            try:
                instance = finder.attempt()
                if instance and (fault := self._fault(instance, finder)):
                    return Verdict("unsound", passed, self._shrunk(fault, finder))
                passed += instance is not None
            except _CannotRun as error:
                refusal = str(error)
        if passed:
            return Verdict("passed", passed)
        obstacle = refusal or max(finders, key=lambda finder: finder.progress).obstacle
        return Verdict("untested", 0, f"could not be instantiated: {obstacle}")

    def _shrunk(self, fault: str, finder: InstanceFinder) -> str:
        faults, limit = [fault], finder.calls + _CALLS_TO_SHRINK
        while finder.calls < limit:
            try:
                instance = finder.attempt(is_small=True)
                if instance and (smaller := self._fault(instance, finder)):
                    faults.append(smaller)
            except _CannotRun:
                continue
        return min(faults, key=lambda text: (_ORDINARY not in text, len(text)))

    def _fault(self, instance: Instance, finder: InstanceFinder) -> str | None:
        rule, resolve = finder.query.rule, instance.resolve
        if instance.fault:
            return f"{rule!r}\nthe rule fails: {instance.fault}"
        roots = [instance.values[name] for name in finder.query.roots]
        own = {
            v: name for name, v in instance.values.items() if isinstance(v, Leaf) and name != "_"
        }
        leaves = dict.fromkeys(parts(list(instance.terms.values()), resolve))
        inputs = {
            leaf: own[leaf] if own.get(leaf, "").isidentifier() else f"_{position}"
            for position, leaf in enumerate(leaves)
            if isinstance(leaf, Leaf) and leaf.type.number is None
        }
        is_finite = any(
            isinstance(c, Call) and c.function is assume_finite for c in walk(rule.clauses)
        )
        kinds = [kind for kind in _SPRINKLED if not (is_finite and kind == _INFINITIES)]
        random = np.random.default_rng(finder.random.getrandbits(32))
        feeds = [{n: _contents(leaf, kind, random) for leaf, n in inputs.items()} for kind in kinds]
        answers = [answer for answer in instance.answers if not self._is_forbidden(answer)]
        if not answers:
            raise _CannotRun("its output is always forbidden")
        expected, least = self._results(roots, inputs, instance, feeds)
        for answer in answers:
            try:
                found, coarsest = self._results(answer, inputs, instance, feeds)
                faults = [
                    difference(*pair, max(least, coarsest))
                    for pair in zip(expected, found, strict=True)
                ]
            except _CannotRun as error:
                faults = [f"does not run: {error}"]
            for kind, fault in zip(kinds, faults, strict=False):
                if fault:
                    left, right = (shown(tuple(s), inputs, resolve)[1:-1] for s in (roots, answer))
                    lines = [repr(rule), f"left:  {left}", f"right: {right}"]
                    lines += [f"with   {name}: {leaf.type}" for leaf, name in inputs.items()]
                    return "\n".join([*lines, f"on {kind}, the right side {fault}"])
        return None

    def _is_forbidden(self, values: Sequence[Value]) -> bool:
        terms = [value for value in parts(values, lambda value: value) if type(value) is Term]
        return any(
            self._cost(term.signature()._replace(type=_live(term))) == math.inf for term in terms
        )

    def _results(
        self, values: Sequence[Value], inputs: dict[Leaf, str], instance: Instance, feeds: list[Any]
    ) -> tuple[list[Any], float]:
        """For each feed; and the least tolerance."""
        try:
            model = model_of(values, inputs, instance.resolve)
            with session(model) as running:
                return [running.run(None, feed) for feed in feeds], tolerance(model)
        except Exception as error:
            raise _CannotRun(f"in ONNX Runtime, {first_line(error)}") from None


class _CannotRun(Exception):
    pass


def _live(term: Term) -> Any:
    """Work on constants is free, and so never forbidden."""
    return term.type._replace(constant=False)


def _contents(leaf: Leaf, kind: str, random: np.random.Generator) -> Any:
    """Its elements differ from each other as far as the type allows, so that any move shows."""
    shape: Any = leaf.shape
    places = random.permutation(count := math.prod(shape)).reshape(shape)
    if leaf.bound or leaf.dtype == "bool":
        data = places % (leaf.bound or 2)
    elif "float" not in leaf.dtype:
        data = places % 19 + 1
        data = data if "uint" in leaf.dtype else data * random.choice([1, 1, -1], shape)
    else:
        data = (places + random.choice([0.25, 0.375, 0.75])) * 4 / count - 2
        # A rule's threshold may lie anywhere.
        data = data * random.choice([1, 1, 1, 8])
        if _SPRINKLED[kind] and not leaf.constant:
            data = np.where(
                random.random(shape) < 0.4, random.choice(_SPRINKLED[kind], shape), data
            )
    return np.asarray(data).astype(schemas.DATA_TYPES[leaf.dtype].numpy())

"""One path of a proof: an instance over unknowns, and whether the rule is right on it."""

from collections.abc import Sequence
from typing import Any

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.terms import Value
from rewrite_engine.language.applying import RuleFailed, failure, outputs
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.query import Query
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.language.unify import Bindings
from rewrite_engine.proofs.comparing import Comparison, resting_on
from rewrite_engine.proofs.meanings import MOVERS, ListTooLong
from rewrite_engine.proofs.paths import Impossible, Path, Unprovable
from rewrite_engine.proofs.reading import Differ
from rewrite_engine.proofs.shortcuts import CASE

from ...checking.instances import Instance
from .dialect import SymbolicDialect
from .forms import Form
from .instances import InstanceMaker, Outline, fits_of, matches

_UNEQUAL: Any = object()
"""In a root's type, so that the engine goes straight to comparing shapes and dtypes."""


class Case:
    def __init__(
        self,
        outline: Outline,
        forms: Sequence[Form],
        rules: RuleSet,
        path: Path,
        rank: int,
        is_rough: bool,
    ) -> None:
        self.outline, self._forms = outline, forms
        self.dialect = SymbolicDialect(rules, path, rank, is_rough)
        self.maker = InstanceMaker(outline, forms, self.dialect)
        self.instance = self.maker.instance
        self.comparison = Comparison(self.dialect)
        self.answers = 0
        self.doubt: Differ | None = None

    def run(self) -> bool:
        """Whether the path has an instance that no lower rank has."""
        for function in self.outline.functions:
            getattr(function, "cache_clear", lambda: None)()
        before = CASE.set(self.dialect.facts)
        try:
            self._judge(self._answers())
        except Impossible:
            return False
        except ListTooLong:
            raise Unprovable("it makes a list whose length is a size") from None
        except (RuleFailed, IllTyped) as error:
            terms = self.instance.terms.values()
            reason = resting_on([t for t in terms if t.name not in MOVERS and t.name != "getitem"])
            self.doubt = Differ(reason or "it may raise, or give a result of another type")
            self.doubt.__cause__ = error
        except Differ as doubt:
            self.doubt = doubt
        finally:
            CASE.reset(before)
        return True

    def _answers(self) -> list[tuple[Value, Value]]:
        """Each root, with each value that the rule gives for it."""
        query, context, facts = self.outline.query, self.dialect.context, self.dialect.facts
        fits: dict[Any, list[Bindings]] = {}
        found: list[tuple[Value, Value]] = []
        try:
            for pnode, form in zip(self.outline.pnodes, self._forms, strict=True):
                self.maker.build(pnode, form)
                if len(fits) + 1 == len(self._forms) and not self.maker.arguments.is_new:
                    raise Impossible
                fits[pnode] = fitted(pnode, self.instance, context)
                if not fits[pnode]:
                    raise Impossible
            for bindings in matches(fits, query):
                roots = roots_of(query, self.instance, bindings)
                for answer in answers_to(query, roots, bindings, context):
                    found += zip(roots, answer, strict=True)
        except RuleFailed:
            facts.catch_up()
            raise
        return found

    def _judge(self, answers: Sequence[tuple[Value, Value]]) -> None:
        """One tensor on each path, so that the cases of several add up and do not multiply."""
        if answers:
            self.dialect.facts.catch_up()
            self.answers = 1
            left, right = self.dialect.path.pick(answers)
            self.dialect.validate(right)
            pairs = [*zip(self._items(left), self._items(right), strict=True)]
            self.comparison.everywhere(*self.dialect.path.pick(pairs))

    def _items(self, value: Value) -> list[Value]:
        places = range(len(value.type.items))
        return [self.dialect.build("getitem", (value, i), {}) for i in places] or [value]


def fitted(pnode: Any, instance: Instance, context: Context) -> list[Bindings]:
    try:
        return fits_of(pnode, instance, context)
    except Exception as error:
        raise failure(error) from error


def roots_of(query: Query, instance: Instance, bindings: Bindings) -> list[Any]:
    return [
        instance.terms[name] if name in instance.terms else instance.resolve(bindings[name])
        for name in query.roots
    ]


def answers_to(
    query: Query, roots: Sequence[Any], bindings: Bindings, context: Context
) -> list[tuple[Value, ...]]:
    if not all(isinstance(root, Value) for root in roots):
        return []
    types = [root.type._replace(constant=_UNEQUAL) for root in roots]
    return [values for _, values in outputs(query, bindings, types, context)]

"""Rewriting terms of a user's own ops."""

import os
import time
import weakref
from collections import ChainMap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rewrite_engine.api.options import checked_cost, checked_limits
from rewrite_engine.api.rule_sets import Rules, listed_rules
from rewrite_engine.errors import ModelError, OptionError
from rewrite_engine.extract.costs import CostFunction, CostModel
from rewrite_engine.extract.trees import cheapest_trees
from rewrite_engine.ir.declared import ANY_OP, TERM, DeclaredDialect
from rewrite_engine.ir.dialect import REQUIRED, IllTyped, Parameter
from rewrite_engine.ir.terms import Graph, Op, Term, Value, graph_of, in_order
from rewrite_engine.language.checks import Checker
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.loader import Loader
from rewrite_engine.language.passes import most_searches, passes
from rewrite_engine.language.patterns import OpPattern, show
from rewrite_engine.language.registry import FUNCTIONS
from rewrite_engine.language.rule import Rule, RuleSet
from rewrite_engine.limits import Limits, StopReason
from rewrite_engine.rules import FOLDER
from rewrite_engine.search.saturated import Saturated
from rewrite_engine.search.saturation import search


class Expression(Term):
    """A term of an algebra. Equal ones are one object."""

    __slots__ = ("__weakref__", "algebra")
    algebra: "Algebra"

    def __repr__(self) -> str:
        texts: dict[Any, Any] = {}
        for term in in_order([self]):
            assert isinstance(term, Term)
            arguments = term.op.arguments([texts[operand] for operand in term.operands])
            texts[term] = _Text(f"{term.name}({show((*arguments.values(),))[1:-1]})")
        return repr(texts[self])


class _Text(str):
    __repr__ = str.__str__


class Algebra:
    """A set of ops, and the terms that are built of them."""

    def __init__(self) -> None:
        self._dialect = DeclaredDialect()
        self._terms: weakref.WeakValueDictionary[Any, Expression] = weakref.WeakValueDictionary()

    def op(self, name: str, /, *operands: str, **parameters: Any) -> Callable[..., Term]:
        """Declares an op, and gives the function that builds its terms.

        Args:
            name: What rules call it.
            operands: The names of its terms. One that starts with `*` is a list of terms.
            parameters: The arguments after those, with their defaults; `...` for none.
        """
        names = [own.removeprefix("*") if isinstance(own, str) else own for own in operands]
        for word in (name, *names):
            if not isinstance(word, str) or not word.isidentifier():
                raise OptionError(f"an op and its operands have names, and {word!r} is none")
        if name in self._dialect.ops:
            raise OptionError(f"there is already an op `{name}`")
        if len({*names, *parameters}) < len(names) + len(parameters):
            raise OptionError(f"two arguments of `{name}` have one name")
        self._dialect.ops[name] = (
            *[Parameter(n, is_tensor=True, is_list=f"*{n}" in operands) for n in names],
            *[Parameter(n, REQUIRED if v is ... else v) for n, v in parameters.items()],
        )

        def build(*args: Any, **kwargs: Any) -> Term:
            try:
                term = self._dialect.build(name, args, kwargs)
            except IllTyped as error:
                raise ModelError(str(error)) from None
            return self._term(term.op, self._own(term.operands))

        build.__name__ = name
        return build

    def saturate(self, *terms: Term, rules: Rules, limits: Limits | None = None) -> "EGraph":
        """Every form of the terms that the rules allow, as far as the limits go."""
        limits, context = checked_limits(limits), self._context(rules)
        deadline, stop = time.monotonic() + limits.seconds, StopReason.SATURATED
        forms: Sequence[Value] = self._own(terms)
        for own in passes(context.rules):
            for _ in range(most_searches(own)):
                graph, values = graph_of(forms)
                saturated = search(graph, own, context, limits, deadline, _describer(values))
                stop = stop.joined(saturated.stop_reason)
                egraph, before = EGraph(self, terms, saturated, context, stop), forms
                is_whole = not (saturated.is_regrouped or any(rule.reads_graph for rule in own))
                forms = egraph._extracted(None)
                if is_whole or forms == before:
                    break
        return egraph

    def _own(self, terms: Sequence[Any]) -> tuple[Value, ...]:
        for term in terms:
            if getattr(term, "algebra", None) is not self:
                raise ModelError(f"{term!r} is no term of this algebra")
        return tuple(terms)

    def _term(self, op: Op, operands: tuple[Value, ...]) -> Expression:
        term = Expression(op, operands, TERM)
        term.algebra = self
        return self._terms.setdefault((op, operands), term)

    def _context(self, rules: Rules) -> Context:
        ops, chosen = self._dialect.ops, RuleSet()
        # In an output a function comes before an op, and no built-in one may hide a user's op.
        functions = ChainMap({name: found for name, found in FUNCTIONS.items() if name not in ops})
        loader = Loader(chosen, self._dialect, {}, FOLDER, functions=functions)
        one_each = Rule("cost", OpPattern(ANY_OP, ...), 1)
        chosen.costs.append(Checker(chosen, self._dialect).cost(one_each))
        for source in [] if rules is None else listed_rules(rules):
            if isinstance(source, Rule):
                loader.add_rule(source)
            elif isinstance(source, str | os.PathLike):
                loader.add_file(Path(source).absolute())
            else:
                raise OptionError(f"rules are paths and `Rule`s, not {source!r}")
        return Context(chosen, self._dialect)


def _describer(values: Sequence[Value]) -> Callable[[int], str]:
    return lambda position: f"`{repr(values[position])[:80]}`"


def graph_of_terms(
    a: Expression, b: Any, rules: Rules
) -> tuple[Graph, Context, Callable[[int], str]]:
    graph, values = graph_of(a.algebra._own([a, b]))
    return graph, a.algebra._context(rules), _describer(values)


class EGraph:
    """What `Algebra.saturate` has found."""

    def __init__(
        self,
        algebra: Algebra,
        terms: Sequence[Term],
        saturated: Saturated,
        context: Context,
        stop_reason: StopReason,
    ) -> None:
        self._algebra, self._terms = algebra, terms
        self._saturated, self._context = saturated, context
        self.stop_reason = stop_reason
        self.enodes = len(saturated.nodes)

    def extract(self, term: Term, cost: CostFunction | None = None) -> Term:
        """The cheapest form of one of the terms that were saturated, as a tree.

        `cost` prices one op, or returns `None` to leave it to the `cost` lines, or else at 1.
        """
        if term not in self._terms:
            raise OptionError(f"{term!r} was not among the terms that were saturated")
        return self._extracted(checked_cost(cost))[self._terms.index(term)]

    def _extracted(self, cost: CostFunction | None) -> tuple[Expression, ...]:
        saturated, terms = self._saturated, dict[int, Expression]()
        # Prices are remembered in the context, and each call may have its own.
        model = CostModel(Context(self._context.rules, self._context.dialect), cost)
        for eclass, node in cheapest_trees(saturated, model).items():
            op, operands = saturated.signatures[node.signature].op, node.children
            terms[eclass] = self._algebra._term(
                Op(op.name, op.params), (*map(terms.__getitem__, operands),)
            )
        return tuple([terms[saturated.given[output].eclass] for output in saturated.graph.outputs])

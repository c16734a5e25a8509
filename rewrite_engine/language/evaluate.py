"""Evaluating a rule's conditions and its output, once the pattern has matched."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import kanren
import unification

from rewrite_engine.ir.dialect import Dialect, IllTyped
from rewrite_engine.ir.terms import OPAQUE, Op, Signature, Term, Value
from rewrite_engine.language.arithmetic import ALSO_OPS, bounded
from rewrite_engine.language.logic import bind_all
from rewrite_engine.language.patterns import (
    Call,
    Choice,
    Each,
    Goal,
    Let,
    OpPattern,
    Search,
    Star,
    Var,
    parts,
)
from rewrite_engine.language.patterns import names as names_in
from rewrite_engine.language.patterns import normalised as as_tuples
from rewrite_engine.language.registry import ROLES
from rewrite_engine.language.rule import Description, RuleSet
from rewrite_engine.language.unify import Bindings, identity, unify

MAX_ANSWERS = 256
"""A relation may have endless answers; this many are taken."""

DESCRIBED = "described"
"""The family of all ops whose arguments have declared roles."""

ANY_TENSOR = "*"

_MOST_REMEMBERED = 40_000
"""Entries of a memo that outlasts its run."""


class Declined(Exception):
    """A function answered `None` where a value was needed."""


class _Known(NamedTuple):
    """What the rules declare about an op."""

    names: set[str]
    """Its own, and those of its families."""
    descriptions: list[Description]
    """Those that cover all its tensors: its own, then its families'."""


@dataclass
class Context:
    """The rules and the IR of one run, and what its functions have worked out so far."""

    rules: RuleSet
    dialect: Dialect
    memo: dict[Hashable, Any] = field(default_factory=dict)
    scratch: dict[Hashable, Any] = field(default_factory=dict)
    """The same for the values of the graph as given, while rules read it."""
    cost: Callable[[Signature], float] | None = None
    outlasts_its_run: bool = False

    @classmethod
    def continued(cls, rules: RuleSet, dialect: Dialect, has_own_costs: bool) -> "Context":
        """With what earlier runs have worked out about signatures, where that still holds."""
        context = cls(rules, dialect)
        if rules.is_built_in and dialect.setting is not None and not has_own_costs:
            context.outlasts_its_run = True
            context.memo = rules.memo.setdefault(("signatures", dialect.setting), {})
        return context

    def finish(self) -> None:
        self.cost = None
        if not self.outlasts_its_run or len(self.memo) > _MOST_REMEMBERED:
            self.memo.clear()

    def is_member(self, op: Op, name: str) -> bool:
        """Whether `name` is the op's own, or that of a family it belongs to."""
        return name in self.names_of(op)

    def names_of(self, op: Op) -> set[str]:
        return self._known(op).names

    def _known(self, op: Op) -> _Known:
        key, declared = ("op", op.name, op.variant), self.rules.descriptions
        known: _Known | None = self.rules.memo.get(key)
        if known is None:
            names = {op.name}
            if op.variant == OPAQUE:
                self._add_families(names)
                return _Known(names, [])
            names.update([tag for tag in self.dialect.tags if self.dialect.has_tag(op, tag)])
            self._add_families(names)
            families = dict.fromkeys([*self.rules.families, *self.dialect.tags])
            owners = [op.name, *[family for family in families if family in names]]
            descriptions = [d for name in owners for d in declared.get(name, ())]
            if any(description.roles for description in descriptions):
                names.add(DESCRIBED)
                self._add_families(names)
            tensors = {p.name for p in self.dialect.parameters(op) if p.is_tensor}
            covering = [
                d
                for d in descriptions
                if not d.roles or all(_is_for_tensors(d.roles, name) for name in tensors)
            ]
            known = self.rules.memo[key] = _Known(names, covering)
        return known

    def _add_families(self, names: set[str]) -> None:
        families = self.rules.families.items()
        while more := [f for f, own in families if f not in names and not names.isdisjoint(own)]:
            names.update(more)

    def roles_of(self, op: Op) -> Description | None:
        """What the op's arguments mean, whether or not a condition holds it in place."""
        return next((d for d in self._known(op).descriptions if d.roles), None)

    def description(self, term: Term) -> Description | None:
        """The first description that covers all the term's tensors and whose conditions hold."""
        for description in self._known(term.op).descriptions:
            unset, conditions = _conditions(description)
            for _ in conditions(unset | term.arguments, self):
                return description if description.roles else None
        return None


def _is_for_tensors(roles: Mapping[str, str], name: str) -> bool:
    """An argument may be a number in one overload and a tensor in another."""
    role = roles.get(name, roles.get(ANY_TENSOR, ""))
    return role == "fixed" or ROLES.get(role, False)


Evaluator = Callable[[Bindings, Context], Any]
Solver = Callable[[Bindings, Context], Iterable[Bindings]]

_TURNS = "#turns"
_NEEDS_WORK = frozenset([type(None), list, tuple, OpPattern])


def evaluate(expression: Any, bindings: Bindings, context: Context) -> Any:
    return evaluator(expression)(bindings, context)


def solve(clauses: Sequence[Any], bindings: Bindings, context: Context) -> Iterable[Bindings]:
    """Every extension of `bindings` under which all the clauses hold."""
    return solver(clauses)(bindings, context)


def evaluator(expression: Any) -> Evaluator:
    """`evaluate`, with the walk over the expression done ahead."""
    kind = type(expression)
    if kind is Var:
        name = expression.name
        return lambda bindings, _: bindings[name]
    if kind is Call:
        return _caller(expression)
    if kind is OpPattern:
        return _builder(expression)
    if kind is tuple:
        return _lister(expression)
    if kind is Each:
        return _comprehension(expression)
    if kind is Choice:
        first, test, second = map(evaluator, parts(expression))
        return lambda known, context: (first if holds(test(known, context)) else second)(
            known, context
        )
    return lambda _, __: expression


def derived(function: Callable[..., Any], term: Value, context: Context) -> Any:
    """A property of an op."""
    return function(context, term) if hasattr(function, "needs_context") else function(term)


def holds(answer: Any) -> bool:
    if type(answer) is Term:
        raise IllTyped(
            f"`{answer.name}` is an op here, whose value is not known before the model runs"
        )
    return bool(answer)


def items_of(value: Any, context: Context) -> Any:
    """An op with several results is a list of them."""
    if isinstance(value, Value) and value.type.items:
        positions = range(len(value.type.items))
        return tuple([context.dialect.build("getitem", (value, i), {}) for i in positions])
    return value


def _comprehension(each: Each) -> Evaluator:
    body, items, test = _lister([each.body]), evaluator(each.items), evaluator(each.condition)

    def listed(bindings: Bindings, context: Context) -> tuple[Any, ...]:
        # Those inside it count with it, or a few short lists could take for ever.
        turns, found = bindings.get(_TURNS) or itertools.count(1), list[Any]()
        for item in items_of(items(bindings, context), context):
            bounded(max(next(turns), len(found)))
            values = item if each.targets[1:] else (item,)
            own = {**bindings, **dict(zip(each.targets, values, strict=True)), _TURNS: turns}
            if holds(test(own, context)):
                found += body(own, context)
        return tuple(found)

    return listed


def _lister(expressions: Sequence[Any]) -> Evaluator:
    if len(expressions) > 1 and all(type(expression) is Var for expression in expressions):
        select = operator.itemgetter(*[variable.name for variable in expressions])
        return lambda bindings, _: select(bindings)
    steps = [(type(e) is Star, evaluator(e.item if type(e) is Star else e)) for e in expressions]

    def listed(bindings: Bindings, context: Context) -> tuple[Any, ...]:
        items: list[Any] = []
        for is_starred, part in steps:
            if is_starred:
                items.extend(items_of(part(bindings, context), context))
                bounded(len(items))
            else:
                items.append(part(bindings, context))
        return tuple(items)

    return listed


def _arguments(call: Call | OpPattern) -> Evaluator:
    args = _lister(call.args)
    kwargs = {name: evaluator(value) for name, value in call.kwargs.items()}

    def both(bindings: Bindings, context: Context) -> tuple[Any, Any]:
        named = kwargs and {name: value(bindings, context) for name, value in kwargs.items()}
        return args(bindings, context), named

    return both


@functools.lru_cache(maxsize=1 << 14)
def _caller(call: Call) -> Evaluator:
    function, needs_context = call.function, hasattr(call.function, "needs_context")
    is_simple = not (needs_context or call.kwargs or Star in map(type, call.args))
    count = len(call.args) if is_simple else None
    name = call.args[0].name if count == 1 and type(call.args[0]) is Var else None
    first, second, *_ = map(evaluator, (*call.args, None, None))
    arguments = _arguments(call)

    def run(bindings: Bindings, context: Context) -> Any:
        if name is not None:
            result = function(bindings[name])
        elif count == 1:
            result = function(first(bindings, context))
        elif count == 2:
            result = function(first(bindings, context), second(bindings, context))
        else:
            args, kwargs = arguments(bindings, context)
            result = function(*[context] * needs_context, *args, **kwargs)
        if type(result) not in _NEEDS_WORK:
            return result
        if result is None:
            raise Declined
        return _built(as_tuples(result) if type(result) is list else result, bindings, context)

    return run


def _built(result: Any, bindings: Bindings, context: Context) -> Any:
    """Callables and relations hand back patterns, which still have to become terms."""
    if type(result) is OpPattern or (type(result) is tuple and OpPattern in map(type, result)):
        return evaluate(result, bindings, context)
    return result


def _builder(pattern: OpPattern) -> Evaluator:
    arguments = _arguments(pattern)

    plain = (
        ALSO_OPS.get(pattern.op) if isinstance(pattern.op, str) and not pattern.overload else None
    )

    def build(bindings: Bindings, context: Context) -> Any:
        args, kwargs = arguments(bindings, context)
        if plain and not any(isinstance(arg, Value) for arg in (*args, *kwargs.values())):
            if (result := plain(*args, **kwargs)) is None:
                raise Declined
            return result
        if pattern.overload is not None:
            return context.dialect.written(str(pattern.op), pattern.overload, args, kwargs)
        op = bindings[pattern.op.name] if isinstance(pattern.op, Var) else pattern.op
        if not isinstance(op, Term):
            if (name := context.dialect.op_name(op)) is None:
                raise IllTyped(f"{op!r} is no op")
            if name != "getitem":
                args = [items_of(arg, context) for arg in args]
            return context.dialect.build(name, args, kwargs)
        if Star in map(type, pattern.args):
            # As in a pattern, starred arguments are the tensors alone.
            if len(args) != len(op.operands):
                raise IllTyped(f"{op.name} has {len(op.operands)} tensors, not {len(args)}")
            return context.dialect.build(op.name, (), op.op.arguments(args) | kwargs, like=op.op)
        carried = dict(list(op.arguments.items())[len(args) :])
        return context.dialect.build(op.name, args, carried | kwargs, like=op.op)

    return build


def solver(clauses: Sequence[Any]) -> Solver:
    """`solve`, with the walk over the clauses done ahead."""
    tests = list(map(evaluator, itertools.takewhile(lambda c: type(c) not in _SOLVERS, clauses)))
    extend = rest = None
    if others := clauses[len(tests) :]:
        extend = _SOLVERS[type(others[0])](others[0])
        rest = solver(others[1:]) if others[1:] else None

    def solutions(bindings: Bindings, context: Context) -> Iterable[Bindings]:
        try:
            for test in tests:
                if not holds(test(bindings, context)):
                    return ()
            found = (bindings,) if extend is None else extend(bindings, context)
        except Declined:
            return ()
        return found if rest is None else (more for one in found for more in rest(one, context))

    return solutions


@functools.lru_cache(maxsize=1 << 10)
def _conditions(description: Description) -> tuple[Bindings, Solver]:
    return dict.fromkeys(names_in(description.clauses)), solver(description.clauses)


def _let(clause: Let) -> Solver:
    value = evaluator(clause.value)
    if type(clause.pattern) is Var:
        # Each skipped step of a pattern is one of these, which the library would take long over.
        return lambda bindings, context: unify(clause.pattern, value(bindings, context), bindings)
    return lambda bindings, context: bind_all(clause.pattern, value(bindings, context), bindings)


@functools.lru_cache(maxsize=1 << 10)
def _goal(goal: Goal) -> Solver:
    variables = {name: unification.var(name) for name in names_in(goal)}
    arguments = _arguments(goal)

    def answers(bindings: Bindings, context: Context) -> list[Bindings]:
        known = tuple([bindings[name] for name in variables if name in bindings])
        unknown = tuple([name for name in variables if name not in bindings])
        key = goal, unknown, identity(known)
        if key not in context.memo:
            args, kwargs = arguments(variables | bindings, context)
            wanted = tuple(map(variables.__getitem__, unknown))
            found = kanren.run(MAX_ANSWERS, wanted, goal.function(*args, **kwargs))
            context.memo[key] = [
                as_tuples(row) for row in found if not any(map(unification.isvar, row))
            ]
        return [
            bindings | {n: _built(v, bindings, context) for n, v in zip(unknown, row, strict=True)}
            for row in context.memo[key]
        ]

    return answers


_SOLVERS: dict[type, Callable[[Any], Solver]] = {
    Let: _let,
    Goal: _goal,
    Search: operator.attrgetter("function"),
}

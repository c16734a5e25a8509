"""Evaluating a rule's conditions and its output, once the pattern has matched."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import kanren
import unification

from rewrite_engine.dialect import Dialect, IllTyped
from rewrite_engine.language.patterns import Call, Each, Goal, Let, OpPattern, Star, Var
from rewrite_engine.language.patterns import names as names_in
from rewrite_engine.language.patterns import normalised as as_tuples
from rewrite_engine.language.rule import Description, RuleSet
from rewrite_engine.language.unify import Bindings, unify
from rewrite_engine.terms import Op, Term, split_operands

MAX_ANSWERS = 256
"""A relation may have endless answers; this many are taken."""

DESCRIBED = "described"
"""The family of all ops whose arguments have declared roles."""

ANY_TENSOR = "*"


class Declined(Exception):
    """A function answered `None` where a value was needed."""


@dataclass
class Context:
    """The rules and the IR of one run, and what its functions have worked out so far."""

    rules: RuleSet
    dialect: Dialect
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def is_member(self, op: Op, name: str) -> bool:
        """Whether `name` is the op's own, or that of a family it belongs to."""
        if name == op.name:
            return True
        if name != DESCRIBED and name not in self.rules.families and name not in self.dialect.tags:
            return False
        key = ("member", op.name, op.variant, name)
        if key not in self.memo:
            self.memo[key] = self._is_in_family(op, name)
        return bool(self.memo[key])

    def _is_in_family(self, op: Op, name: str) -> bool:
        if name == DESCRIBED:
            return any(description.roles for description in self.descriptions(op))
        if name in self.dialect.tags and self.dialect.has_tag(op, name):
            return True
        members = self.rules.families.get(name, ())
        inner = {DESCRIBED, *self.rules.families, *self.dialect.tags}.intersection(members)
        return op.name in members or any(self.is_member(op, family) for family in inner)

    def descriptions(self, op: Op) -> list[Description]:
        """The op's own descriptions, then those of its families."""
        key = ("descriptions", op.name, op.variant)
        if key not in self.memo:
            declared = self.rules.descriptions
            families = dict.fromkeys([*self.rules.families, *self.dialect.tags])
            inherited = [f for f in families if f in declared and self.is_member(op, f)]
            self.memo[key] = [d for name in [op.name, *inherited] for d in declared.get(name, ())]
        return self.memo[key]  # type: ignore[no-any-return]

    def description(self, term: Term) -> Description | None:
        """The first description that covers all the term's tensors and whose conditions hold."""
        tensors = [p.name for p in self.dialect.parameters(term.op) if p.is_tensor]
        for description in self.descriptions(term.op):
            roles = description.roles
            if not roles or ANY_TENSOR in roles or all(name in roles for name in tensors):
                arguments = dict.fromkeys(names_in(description.clauses)) | term.arguments
                for _ in solve(description.clauses, arguments, self):
                    return description if roles else None
        return None


def evaluate(expression: Any, bindings: Bindings, context: Context) -> Any:
    kind = type(expression)
    if kind is Var:
        return bindings[expression.name]
    if kind is Call:
        return _compiled(expression)(bindings, context)
    if kind is OpPattern:
        return _build(expression, bindings, context)
    if kind is tuple:
        return tuple(_items(expression, bindings, context))
    if kind is Each:
        scopes = (
            {**bindings, expression.variable: item}
            for item in evaluate(expression.items, bindings, context)
        )
        return tuple([evaluate(expression.body, scope, context) for scope in scopes])
    return expression


_Evaluator = Callable[[Bindings, Context], Any]


@functools.lru_cache(maxsize=1 << 14)
def _compiled(call: Call) -> _Evaluator:
    """Conditions run for every signature, so the walk over their parts is done ahead."""
    function, needs_context = call.function, hasattr(call.function, "needs_context")
    is_simple = not (needs_context or call.kwargs or Star in map(type, call.args))
    count = len(call.args) if is_simple else None
    first, second, *_ = map(_evaluator, (*call.args, None, None))

    def run(bindings: Bindings, context: Context) -> Any:
        if count == 1:
            result = function(first(bindings, context))
        elif count == 2:
            result = function(first(bindings, context), second(bindings, context))
        else:
            args, kwargs = _arguments(call, bindings, context)
            result = function(*[context] * needs_context, *args, **kwargs)
        if type(result) is bool:
            return result
        if result is None:
            raise Declined
        return _built(as_tuples(result) if type(result) is list else result, bindings, context)

    return run


def _evaluator(expression: Any) -> _Evaluator:
    if type(expression) is Var:
        name = expression.name
        return lambda bindings, _: bindings[name]
    if type(expression) is Call:
        return _compiled(expression)
    return functools.partial(evaluate, expression)


def _built(result: Any, bindings: Bindings, context: Context) -> Any:
    """Callables and relations hand back patterns, which still have to become terms."""
    if type(result) is OpPattern or (type(result) is tuple and OpPattern in map(type, result)):
        return evaluate(result, bindings, context)
    return result


def _items(expressions: Sequence[Any], bindings: Bindings, context: Context) -> list[Any]:
    items = []
    for expression in expressions:
        if type(expression) is Var:
            items.append(bindings[expression.name])
        elif type(expression) is Star:
            items.extend(evaluate(expression.item, bindings, context))
        else:
            items.append(evaluate(expression, bindings, context))
    return items


def _arguments(
    call: Call | OpPattern, bindings: Bindings, context: Context
) -> tuple[list[Any], dict[str, Any]]:
    kwargs = call.kwargs and {k: evaluate(v, bindings, context) for k, v in call.kwargs.items()}
    return _items(call.args, bindings, context), kwargs


def _build(pattern: OpPattern, bindings: Bindings, context: Context) -> Term:
    args, kwargs = _arguments(pattern, bindings, context)
    op = bindings[pattern.op.name] if isinstance(pattern.op, Var) else pattern.op
    if isinstance(op, Term):
        if Star in map(type, pattern.args):
            # As in a pattern, starred arguments are the tensors alone.
            if len(args) != len(op.operands):
                raise IllTyped(f"{op.name} has {len(op.operands)} tensors, not {len(args)}")
            return context.dialect.build(op.name, (), op.op.arguments(args) | kwargs, like=op.op)
        carried = dict(list(op.arguments.items())[len(args) :])
        return context.dialect.build(op.name, args, carried | kwargs, like=op.op)
    name = context.dialect.op_name(op)
    if name is None:
        raise IllTyped(f"{op!r} is no op")
    return context.dialect.build(name, args, kwargs)


def solve(clauses: Sequence[Any], bindings: Bindings, context: Context) -> Iterable[Bindings]:
    """Every extension of `bindings` under which all the clauses hold."""
    try:
        for index, clause in enumerate(clauses):
            if type(clause) is Let:
                found = [
                    *unify(clause.pattern, evaluate(clause.value, bindings, context), bindings)
                ]
            elif type(clause) is Goal:
                found = _answers(clause, bindings, context)
            elif evaluate(clause, bindings, context):
                continue
            else:
                return ()
            rest = clauses[index + 1 :]
            return (more for solution in found for more in solve(rest, solution, context))
    except Declined:
        return ()
    return (bindings,)


@functools.lru_cache(maxsize=1 << 10)
def _logic_variables(goal: Goal) -> dict[str, Any]:
    return {name: unification.var(name) for name in names_in(goal)}


def _answers(goal: Goal, bindings: Bindings, context: Context) -> list[Bindings]:
    unknown = {name: var for name, var in _logic_variables(goal).items() if name not in bindings}
    known = [bindings[name] for name in _logic_variables(goal) if name in bindings]
    key = (goal, (*unknown,), repr(known), split_operands({"": known})[1])
    if key not in context.memo:
        args, kwargs = _arguments(goal, bindings | unknown, context)
        found = kanren.run(MAX_ANSWERS, (*unknown.values(),), goal.function(*args, **kwargs))
        context.memo[key] = [
            as_tuples(row) for row in found if not any(map(unification.isvar, row))
        ]
    return [
        bindings | {n: _built(v, bindings, context) for n, v in zip(unknown, row, strict=True)}
        for row in context.memo[key]
    ]

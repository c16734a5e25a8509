"""How the arguments of two ops line up, for `logic.equal`."""

from collections.abc import Iterator
from typing import Any

from unification import isvar, reify

from rewrite_engine.errors import RuleError
from rewrite_engine.ir.dialect import REQUIRED, Parameter
from rewrite_engine.ir.terms import OPAQUE, Term, Value
from rewrite_engine.language.calls import properties
from rewrite_engine.language.evaluate import Context, derived
from rewrite_engine.language.logic import State
from rewrite_engine.language.matching import commutes, unmentioned
from rewrite_engine.language.patterns import WILDCARD, OpPattern, Star, Var, listed, show
from rewrite_engine.language.query import SINGLE_USER, PatternNode

Pair = tuple[Any, Any]


def readings(context: Context, a: Any, b: Any, state: State) -> Iterator[Pair]:
    if isinstance(a, Term):
        a, b = b, a
    if isinstance(a, Term):
        # The type tells apart ops without operands, such as two inputs.
        is_alike = a.op.variant != OPAQUE and (a.operands or a.type == b.type)
        if is_alike and _head(a) == _head(b):
            yield [*b.arguments.values()], [*a.arguments.values()]
        return
    a = _checked(a, state, context)
    if isinstance(b, Term):
        heads, pairs = _heads(a, b, context), _against_term(a, b, context)
    else:
        b = _checked(b, state, context)
        heads, pairs = _heads(a, b, context), _against_pattern(a, b, context)
    if heads is not None:
        yield from (((heads[0], left), (heads[1], right)) for left, right in pairs)


def _head(term: Term) -> Any:
    return term.name, term.op.variant, term.op.notes


def _checked(pattern: Any, state: State, context: Context) -> OpPattern:
    """With its op as a variable, or else as a tuple of names."""
    if not isinstance(pattern, OpPattern) or pattern.repeat or SINGLE_USER in pattern.kwargs:
        raise RuleError(f"`{show(pattern)}` is for rules only: it needs a graph, or a whole match")
    op = reify(pattern.op, state)
    if isinstance(op, Term):
        carried = [] if _has_star(pattern) else [*op.arguments.items()][len(pattern.args) :]
        return pattern.changed(op=(op.name,), kwargs=dict(carried) | pattern.kwargs)
    names = op if isvar(op) else tuple([context.dialect.op_name(o) or o for o in listed(op)])
    return pattern.changed(op=names)


def _heads(a: OpPattern, b: OpPattern | Term, context: Context) -> Pair | None:
    """What the ops' names and `named` bind, or `None` if the ops differ."""
    if isinstance(b, Term):
        if b.op.variant == OPAQUE or not (isvar(a.op) or context.names_of(b.op) & {*a.op}):
            return None
        return (a.op if isvar(a.op) else b.name, Var(a.name or WILDCARD)), (b.name, b)
    if isvar(a.op) or isvar(b.op):
        ops = [p.op if isvar(p.op) or len(p.op) > 1 else p.op[0] for p in (a, b)]
    elif {*a.op} & {*b.op}:
        ops = [None, None]
    else:
        return None
    names = [Var(p.name or WILDCARD) for p in (a, b)]
    value = b.changed(name=None, op=b.op[0] if not isvar(b.op) and len(b.op) == 1 else b.op)
    return (ops[0], *names), (ops[1], value, value)


def _has_star(pattern: OpPattern) -> bool:
    return Star in map(type, pattern.args)


def _against_term(pattern: OpPattern, term: Term, context: Context) -> Iterator[Pair]:
    dialect, arguments = context.dialect, term.arguments
    if not pattern.is_open and unmentioned(PatternNode("", pattern), term, context):
        return
    functions = pattern.properties or properties(pattern.kwargs)
    declared = {p.name for overload in dialect.overloads(term.name) for p in overload}
    wanted, found = [], []
    for name, part in pattern.kwargs.items():
        if name not in arguments and (name in declared or name not in functions):
            return
        wanted.append(dialect.literal(term, name, part) if name in arguments else part)
        found.append(
            arguments[name] if name in arguments else derived(functions[name], term, context)
        )
    if _has_star(pattern):
        yield (pattern.args, wanted), (term.operands, found)
    elif len(pattern.args) <= len(arguments):
        args = [dialect.literal(term, *pair) for pair in zip(arguments, pattern.args, strict=False)]
        values = [*arguments.values()][: len(args)]
        yield (args, wanted), (values, found)
        # A number moves to the front only for a pattern that has a literal there.
        may_swap = len(args) > 1 and (isinstance(values[1], Value) or not isvar(args[0]))
        if may_swap and commutes(term, context):
            yield (args, wanted), ([values[1], values[0], *values[2:]], found)


def _against_pattern(a: OpPattern, b: OpPattern, context: Context) -> Iterator[Pair]:
    """By the overload that knows most of the keywords. Without one, positions stay positions."""
    count, keywords = max(len(a.args), len(b.args)), {*a.kwargs, *b.kwargs}
    has_star = _has_star(a) or _has_star(b)
    shared = [] if has_star or isvar(a.op) or isvar(b.op) else [op for op in a.op if op in b.op]
    known = [op for op in shared if context.dialect.op_name(op)]
    overloads = [o for op in known for o in context.dialect.overloads(op) if len(o) >= count]
    unnamed = [] if has_star else [Parameter(str(place)) for place in range(count)]
    parameters = max(overloads, key=lambda o: sum(p.name in keywords for p in o), default=unnamed)
    defaults = {p.name: p.default for p in parameters}
    given = [dict(zip(defaults, p.args, strict=False)) | p.kwargs for p in (a, b)]
    left, right = [
        [
            own.get(name, Var(WILDCARD) if p.is_open else defaults.get(name, REQUIRED))
            for name in given[0] | given[1]
        ]
        for p, own in zip((a, b), given, strict=True)
    ]
    if not any(value is REQUIRED for value in left + right):
        yield ((a.args, left), (b.args, right)) if has_star else (left, right)

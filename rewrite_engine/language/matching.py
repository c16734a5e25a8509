"""Matching one p-node of a query against one signature, and joining the p-nodes' results."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rewrite_engine.ir.dialect import REQUIRED
from rewrite_engine.ir.terms import INTEGERS, Op, Signature, Term, Type, Value
from rewrite_engine.language.evaluate import Context, derived
from rewrite_engine.language.patterns import WILDCARD, Star, Var
from rewrite_engine.language.query import PatternNode
from rewrite_engine.language.unify import Bindings, same, unify, unify_items

MEANINGFUL = "meaningful"
"""Opens a note on an op that, like an argument, must not be dropped unmentioned."""


class Hole(Value):
    """A matched value that is known by its place: operand `index` of `arity` of a p-node's op."""

    __slots__ = ("arity", "index", "owner")

    def __init__(self, type: Type, owner: str, index: int, arity: int) -> None:
        self.type = type
        self.owner = owner
        self.index = index
        self.arity = arity


class Matched(Term):
    """The op that a p-node matched. As a value, it is what that op computes."""

    __slots__ = ("owner",)

    def __init__(self, signature: Signature, owner: str) -> None:
        self.op, types, self.type = signature
        if len(types) == 1:
            self.operands = (Hole(types[0], owner, 0, 1),)
        else:
            self.operands = tuple([Hole(t, owner, i, len(types)) for i, t in enumerate(types)])
        self.owner = owner
        self._arguments = None


Link = tuple[int, int | None]
"""A position among a p-node's linked variables and, if that one holds a list, in the list."""


Links = tuple[tuple[Link, int], ...]
"""Each with the index of the operand that stands there."""

NodeMatch = tuple[Bindings, Links]
"""One way in which a p-node matches a signature: what it binds, and its linked operands, each of
which must be the same e-class as every other bearer of its name."""


Matcher = Callable[[Matched, Context], list[NodeMatch]]


def op_fits(pnode: PatternNode, op: Op, context: Context) -> bool:
    """Whether the op's name allows a match."""
    step = pnode.pattern.step
    if step is None:
        return not context.names_of(op).isdisjoint(pnode.pattern.op)
    if step.op is None:
        return step.predicate is not None
    name = context.dialect.op_name(step.op) or str(step.op)
    return context.is_member(op, context.dialect.respelled(name) or name)


def match_pnode(pnode: PatternNode, term: Matched, context: Context) -> list[NodeMatch]:
    match = matcher(pnode, term.op, context)
    return match(term, context) if match else []


def matcher(pnode: PatternNode, op: Op, context: Context) -> Matcher | None:
    """`match_pnode`, for any term with this op's name and variant. `None` if none can match."""
    key, memo = (pnode, op.name, op.variant), context.rules.memo
    if key not in memo:
        memo[key] = _compiled(pnode, op, context) if op_fits(pnode, op, context) else None
    found: Matcher | None = memo[key]
    return found


def _compiled(pnode: PatternNode, op: Op, context: Context) -> Matcher:
    match = _argument_matcher(pnode, op, context)
    owner, solve = pnode.owner, pnode.solve if pnode.clauses else None

    def fits(term: Matched, context: Context) -> list[NodeMatch]:
        found = []
        for bindings in match(term, context):
            bindings[owner] = term
            if (links := _links(pnode, bindings) if pnode.linked else ()) is not None:
                for solution in solve(bindings, context) if solve else (bindings,):
                    found.append((solution, links))
        return found

    return fits


def exported(pnode: PatternNode, bindings: Bindings) -> Bindings:
    """What the rest of the rule takes from a fit."""
    return {
        name: bindings[name]
        for name in pnode.exported
        if type(bindings[name]) is not Hole or name not in pnode.borrowed
    }


def match_arguments(pnode: PatternNode, term: Term, context: Context) -> list[Bindings]:
    return _argument_matcher(pnode, term.op, context)(term, context)


def _argument_matcher(
    pnode: PatternNode, op: Op, context: Context
) -> Callable[[Term, Context], list[Bindings]]:
    pattern, plain = pnode.pattern, pnode.plain_args
    if pattern.step is not None:
        return lambda term, context: list(_match_step(pnode, term, context))
    properties = {n: pattern.properties.get(n) for n in pattern.kwargs if n not in op.params}
    if any(
        not entry or name in _schema_names(op.name, context) for name, entry in properties.items()
    ):
        return lambda *_: []
    if pattern.overload and pattern.overload != op.variant:
        return lambda *_: []
    if plain is not None and len(op.params) < len(plain):
        return lambda *_: []
    names = plain if op.name not in context.rules.commutative or not plain else None
    has_star = Star in map(type, pattern.args)
    each = _any_operand(pattern.args)
    mentions_all = plain is not None and len(plain) == len(op.params)

    # A property that must have one value is the quickest test there is.
    quick = {
        name: (f, pattern.kwargs[name])
        for name, f in properties.items()
        if f and type(pattern.kwargs[name]) is bool and not hasattr(f, "needs_context")
    }
    tests = list(quick.values())
    keywords = [item for item in pattern.kwargs.items() if item[0] not in quick]

    def match(term: Term, context: Context) -> list[Bindings]:
        for test, wanted in tests:
            if test(term) is not wanted:
                return []
        if names is not None:
            # A keyword would make `zip` slow.
            found = [dict(zip(names, term.arguments.values())) if names else {}]  # noqa: B905
        elif each:
            found = [{each: operand} for operand in term.operands]
        elif has_star:
            found = unify_items(pattern.args, term.operands, {})
        else:
            found = list(_match_positions(pattern.args, term, context))
        is_complete = pattern.is_open or (mentions_all and not term.op.notes)
        if not is_complete and unmentioned(pnode, term, context):
            return []
        for name, wanted in keywords:
            if entry := properties.get(name):
                value = derived(entry, term, context)
                if value is None and hasattr(entry, "reads_graph"):
                    return []
            else:
                value, wanted = term[name], context.dialect.literal(term, name, wanted)
            earlier, found = found, []
            for bindings in earlier:
                found += unify(wanted, value, bindings)
        return found

    return match


def _any_operand(args: tuple[Any, ...]) -> str:
    """The `x` of `*_, x, *_`, if that is all."""
    rest = Star(Var(WILDCARD))
    is_so = len(args) == 3 and args[0] == rest == args[2] and type(args[1]) is Var
    is_free = is_so and not any(v.is_constrained for v in (args[0].item, args[1], args[2].item))
    return str(args[1].name) if is_free else ""


def _schema_names(op: str, context: Context) -> Any:
    if ("parameters", op) not in context.rules.memo:
        overloads = context.dialect.overloads(op)
        context.rules.memo["parameters", op] = {p.name for overload in overloads for p in overload}
    return context.rules.memo["parameters", op]


def holds_tensor(value: Any) -> bool:
    if type(value) is not tuple:
        return isinstance(value, Value)
    return not INTEGERS.issuperset(map(type, value)) and any(map(holds_tensor, value))


def _match_positions(patterns: Sequence[Any], term: Term, context: Context) -> Iterator[Bindings]:
    names = list(term.arguments)[: len(patterns)]
    values = [term.arguments[name] for name in names]
    if len(values) < len(patterns):
        return
    patterns = [
        wanted if type(wanted) is Var else context.dialect.literal(term, name, wanted)
        for name, wanted in zip(names, patterns, strict=True)
    ]
    yield from unify_items(patterns, values, {})
    if len(values) < 2 or not commutes(term, context):
        return
    # A number moves to the front only for a pattern that has a literal there.
    if isinstance(values[1], Value) or not isinstance(patterns[0], Var):
        yield from unify_items(patterns, [values[1], values[0], *values[2:]], {})


def commutes(term: Term, context: Context) -> bool:
    """A further argument, such as the `alpha` of a sum, may tell the operands apart."""
    return term.name in context.rules.commutative and all(
        same(term[p.name], p.default) for p in context.dialect.parameters(term.op)[2:]
    )


def unmentioned(pnode: PatternNode, term: Term, context: Context) -> str | None:
    """An argument that the pattern is silent on and that a match would lose."""
    args, kwargs = pnode.pattern.args, pnode.pattern.kwargs
    mentioned = list(term.arguments)[: len(args)]
    if Star in map(type, args):
        mentioned = [name for name, value in term.arguments.items() if holds_tensor(value)]
    if len(mentioned) < len(term.arguments):
        has_property = any(name not in term.arguments for name in kwargs)
        for parameter in context.dialect.parameters(term.op):
            name, default = parameter.name, parameter.default
            if name in mentioned or name in kwargs or (default is REQUIRED and has_property):
                continue
            if default is REQUIRED and parameter.is_axis:
                default = None  # No axis named is all of them.
            if not same(term[name], context.dialect.literal(term, name, default)):
                return name
    for note in term.op.notes:
        if type(note) is tuple and note[0] == MEANINGFUL:
            return str(note[1])
    return None


def _match_step(pnode: PatternNode, term: Term, context: Context) -> Iterator[Bindings]:
    step = pnode.pattern.step
    assert step is not None
    parameters = context.dialect.parameters(term.op)
    given = [p for p in parameters if not same(term[p.name], p.default)]
    positional = [p for p in parameters if not p.keyword_only]
    fewest = max((i + 1 for i, p in enumerate(positional) if p in given), default=0)
    # Defaults are filled in, so the call may have been written with any of these counts.
    counts = [n for n in range(fewest, len(positional) + 1) if step.accepts_argument_count(n)]
    if not counts or not step.accepts_keywords(p.name for p in given if p.keyword_only):
        return
    operand = term[positional[: counts[0]][step.arg_index].name]
    if isinstance(operand, Value) and (step.predicate is None or step.predicate(term)):
        yield from unify(pnode.pattern.args[0], operand, {})


def _links(pnode: PatternNode, bindings: Bindings) -> Links | None:
    if (
        len(pnode.linked) == 1
        and not pnode.twins
        and type(one := bindings[pnode.linked[0]]) is Hole
    ):
        return (((0, None), one.index),)
    values = list(enumerate(map(bindings.__getitem__, pnode.linked)))
    for name, alias in pnode.twins:
        if not _may_be_one(bindings[name], bindings[alias]):
            return None
        values.append((pnode.linked.index(name), bindings[alias]))
    links: list[tuple[Link, int]] = []
    for position, value in values:
        if type(value) is Hole:
            links.append(((position, None), value.index))
        elif pnode.linked[position] in pnode.nested:
            return None
        elif type(value) is tuple:
            links += [((position, i), v.index) for i, v in enumerate(value) if type(v) is Hole]
    return tuple(links)


def _may_be_one(a: Any, b: Any) -> bool:
    """Parameters must be the same; whether tensors are is the e-graph's business."""
    if isinstance(a, Value) or isinstance(b, Value):
        return isinstance(a, Value) and isinstance(b, Value) and a.shape == b.shape
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_may_be_one, a, b))
    return same(a, b)


def join(parts: Sequence[Bindings]) -> Bindings | None:
    """The bindings of a whole match, if its p-nodes agree on the variables that they share."""
    bindings = parts[0]
    for part in parts[1:]:
        for name in part:
            if name in bindings and not _may_be_one(bindings[name], part[name]):
                return None
        bindings = part | bindings
    return bindings

"""Retracing a query over a finished e-graph, to learn how far it gets at a node and what stops it.

The search itself is egglog's, which keeps no record of a failure.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.terms import OPAQUE, Term, Value
from rewrite_engine.language.applying import RuleFailed, outputs
from rewrite_engine.language.evaluate import Context, Declined, evaluate, solve
from rewrite_engine.language.matching import Hole, Matched, match_arguments, op_fits, unmentioned
from rewrite_engine.language.patterns import Call, Let, Star, Var, names, parts, show, walk
from rewrite_engine.language.query import Query, Site
from rewrite_engine.language.unify import Bindings, same, unify
from rewrite_engine.search.saturation import Saturated

_MOST_TRIES = 2000
"""At one node. An e-class may hold many forms, and each site multiplies them."""


@dataclass(frozen=True)
class Attempt:
    """A match, whole or in part. It is whole if it has `outputs`."""

    query: Query
    nodes: dict[Site, int] = field(default_factory=dict)
    bindings: Bindings = field(default_factory=dict)
    classes: dict[str, Any] = field(default_factory=dict)
    """The bindings, with an e-class in the place of each tensor."""
    progress: float = 0
    expected: str = ""
    found: str = ""
    culprit: int | None = None
    """The e-node at which the attempt failed."""
    outputs: tuple[Value, ...] = ()

    def failed(self, expected: str, found: str, culprit: int | None, credit: float) -> "Attempt":
        progress = self.progress + credit
        return replace(self, expected=expected, found=found, culprit=culprit, progress=progress)


@dataclass(frozen=True)
class _Class:
    number: int


class Retracer:
    def __init__(self, saturated: Saturated, context: Context, name: Callable[[int], str]) -> None:
        """`name` tells the reader which value an e-class is."""
        self.saturated = saturated
        self.context = context
        self.name = name
        self.given = set(saturated.given)
        self.members: dict[int, list[int]] = defaultdict(list)
        self.readers: dict[int, list[int]] = defaultdict(list)
        for index, node in enumerate(saturated.nodes):
            self.members[node.eclass].append(index)
            for child in dict.fromkeys(node.children):
                self.readers[child].append(index)
        graph = saturated.graph
        self.users = {
            saturated.nodes[index].eclass: len(users) + (position in graph.outputs)
            for position, (index, users) in enumerate(
                zip(saturated.given, graph.users(), strict=True)
            )
        }
        self._fits: dict[tuple[Site, int], tuple[Matched, list[Bindings]]] = {}

    def has_op(self, site: Site, index: int) -> bool:
        op = self.saturated.signatures[self.saturated.nodes[index].signature].op
        return op.variant != OPAQUE and op_fits(site, op, self.context)

    def best(self, query: Query, index: int) -> Attempt:
        """The attempt that gets furthest, of those that start at this e-node."""
        best = Attempt(query, progress=-1)
        attempts = self._at(Attempt(query), query.sites[0], index)
        for _, attempt in zip(range(_MOST_TRIES), attempts, strict=False):
            if attempt.outputs:
                return attempt
            best = attempt if attempt.progress > best.progress else best
        return best

    def _extend(self, attempt: Attempt) -> Iterator[Attempt]:
        left = [site for site in attempt.query.sites if site not in attempt.nodes]
        if not left:
            yield from self._conditions(attempt, _clauses(attempt.query))
            return
        for site in left:
            if isinstance(known := attempt.classes.get(site.owner), _Class):
                for index in self.members[known.number]:
                    yield from self._at(attempt, site, index)
                return
        site, shared = next(
            (site, shared)
            for site in left
            if (shared := [name for name in site.linked if name in attempt.classes])
        )
        tensors = [c for n in shared for c in walk(attempt.classes[n]) if isinstance(c, _Class)]
        candidates = self.readers[tensors[0].number] if tensors else sorted(self.given)
        yield attempt.failed(f"{wanted(site)} with the same `{shared[0]}`", "none", None, 0)
        for index in candidates:
            if self.has_op(site, index):
                yield from self._at(attempt, site, index)

    def _at(self, attempt: Attempt, site: Site, index: int) -> Iterator[Attempt]:
        number, children, eclass = self.saturated.nodes[index]
        signature = self.saturated.signatures[number]
        if not self.has_op(site, index):
            name = signature.op.name
            found = f"`{signature.term()}`"
            if signature.op.variant == OPAQUE:
                kind = name if name in ("input", "weight") else "node that no rule may touch"
                found = f"the {kind} {self.name(eclass)}"
            yield attempt.failed(wanted(site), found, index, 0)
            return
        if (site, number) not in self._fits:
            term = Matched(signature, site.owner)
            self._fits[site, number] = term, match_arguments(site, term, self.context)
        term, fits = self._fits[site, number]
        if not fits:
            yield attempt.failed(*_difference(site, term, self.context), index, 0.5)
        elif site.needs_single_user and (users := self.users.get(eclass)) != 1:
            found = f"{users} users" if users else "a value that only rules have made"
            yield attempt.failed(f"a single user of `{term.name}`", found, index, 0.75)
        elif site.is_repeated and index not in self.given:
            yield attempt.failed(f"{wanted(site)} in the model", "one that rules made", index, 0.5)
        else:
            for fit in fits:
                joined = self._join(attempt, site, index, {**fit, site.owner: term}, children)
                yield from [joined] if joined.expected else self._extend(joined)

    def _join(
        self, attempt: Attempt, site: Site, index: int, fit: Bindings, children: tuple[int, ...]
    ) -> Attempt:
        def identity(value: Any) -> Any:
            if isinstance(value, Hole):
                return _Class(children[value.index])
            if isinstance(value, Matched):
                return _Class(self.saturated.nodes[index].eclass)
            return tuple(map(identity, value)) if type(value) is tuple else value

        originals = {alias: name for name, alias in site.twins}
        classes = dict(attempt.classes)
        for alias, value in fit.items():
            name, now = originals.get(alias, alias), identity(value)
            if name in site.nested and not isinstance(now, _Class):
                inner = next(other for other in attempt.query.sites if other.owner == name)
                return attempt.failed(wanted(inner), f"the literal `{value!r}`", index, 0.25)
            if not same(before := classes.setdefault(name, now), now):
                found = f"{self._shown(before)} and {self._shown(now)}"
                return attempt.failed(f"the same `{name}` in both places", found, index, 0.75)
        bindings = fit | attempt.bindings | {site.owner: fit[site.owner]}
        nodes = attempt.nodes | {site: index}
        return Attempt(attempt.query, nodes, bindings, classes, attempt.progress + 1)

    def _shown(self, value: Any) -> str:
        if type(value) is tuple:
            return f"[{', '.join(map(self._shown, value))}]"
        return self.name(value.number) if isinstance(value, _Class) else repr(value)

    def _conditions(self, attempt: Attempt, clauses: list[Any]) -> Iterator[Attempt]:
        bindings = attempt.bindings
        if not clauses:
            yield self._output(attempt)
            return
        clause, credit = clauses[0], 1 / len(_clauses(attempt.query))
        try:
            solutions = list(solve([clause], bindings, self.context))
        except IllTyped as error:
            yield attempt.failed(f"`{show(clause)}`", str(error), None, 0)
            return
        if not solutions:
            yield attempt.failed(f"`{show(clause)}`", self._values(clause, bindings), None, 0)
        for solution in solutions:
            passed = replace(attempt, bindings=solution, progress=attempt.progress + credit)
            yield from self._conditions(passed, clauses[1:])

    def _output(self, attempt: Attempt) -> Attempt:
        query = replace(attempt.query, clauses=[])
        types = [attempt.bindings[root].type for root in query.roots]
        try:
            found = outputs(query, attempt.bindings, types, self.context)
        except RuleFailed as error:
            return attempt.failed("an output that fits", f"that {error}", None, 1)
        if found:
            return replace(attempt, outputs=found[0][1])
        reason = "that it declined, or was given a number where it needs a tensor"
        return attempt.failed(f"a term from `{show(query.rule.output)}`", reason, None, 1)

    def _values(self, clause: Any, bindings: Bindings) -> str:
        """What the operands of a failed condition came to."""
        values = {}
        pending = [clause.value] if isinstance(clause, Let) else list(parts(clause))
        for part in pending:
            if not isinstance(part, Var | Call):
                pending += parts(part)
            elif set(names(part)) <= set(bindings):
                try:
                    values[show(part)] = f"is {show(evaluate(part, bindings, self.context))}"
                except Declined:
                    values[show(part)] = "has no value"
        return ", ".join(f"`{name}` {value}" for name, value in values.items()) or "that it fails"


def _clauses(query: Query) -> list[Any]:
    """In the order written, after those that give the names in skipped steps their values."""
    written = query.rule.clauses
    return [*(c for c in query.clauses if not any(c is other for other in written)), *written]


def wanted(site: Site) -> str:
    """The op that a site asks for."""
    step = site.pattern.step
    if step is None:
        return " or ".join(f"`{op}`" for op in site.pattern.op)
    return f"`{step.op}`" if step.op is not None else "an op that the step's predicate accepts"


def _difference(site: Site, term: Term, context: Context) -> tuple[str, str]:
    """What a site expected of the arguments of an op of the right name, and what it found."""
    pattern, arguments = site.pattern, term.arguments
    if step := pattern.step:
        limits = f"nargs={step.nargs}, kwargs={sorted(step.kwargs)}, arg_index={step.arg_index}"
        return f"a call within {limits}{' and the predicate' * bool(step.predicate)}", f"`{term}`"
    if Star in map(type, pattern.args):
        return f"the tensors `{_spelled(pattern.args)}`", f"`{term}`"
    said = dict(zip(arguments, pattern.args, strict=False))
    if not pattern.is_open and (name := unmentioned(site, term, context)):
        found = f"`{name}={show(arguments[name])}`" if name in arguments else f"`{name}`"
        return f"the default for `{name}`, which the pattern does not mention", found
    for name, part in (said | pattern.kwargs).items():
        if name in arguments:
            value, part = arguments[name], context.dialect.literal(term, name, part)
        elif name in pattern.properties:
            value = pattern.properties[name](term)
        else:
            return f"an argument `{name}`", f"`{term}`"
        if not unify(part, value, {}):
            return f"`{name}={_spelled(part)}` in `{term.name}`", f"`{name}={show(value)}`"
    return f"the arguments `{_spelled(pattern.args)}`", f"`{term}`"


def _spelled(pattern: Any) -> str:
    """With the constraints on variables, and without the names that compiling gave them."""
    if type(pattern) is tuple:
        return f"[{', '.join(map(_spelled, pattern))}]"
    if not isinstance(pattern, Var):
        return show(pattern)
    keys = ("shape", "dtype", "constant", "value", "where")
    limits = [
        f"{key}={getattr(value, '__name__', value)}"
        for key in keys
        if (value := getattr(pattern, key)) is not None
    ]
    name = pattern.name.partition("#")[0] or "_"
    return f"Var({name}, {', '.join(limits)})" if limits else name

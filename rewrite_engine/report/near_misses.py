"""How far the search got with a rule at a node, and what stopped it there."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.terms import OPAQUE, Term, Value
from rewrite_engine.language.applying import RuleFailed, outputs
from rewrite_engine.language.as_given import Given
from rewrite_engine.language.evaluate import Context, Declined, derived, evaluate, solve
from rewrite_engine.language.matching import Hole, Matched, match_arguments, op_fits, unmentioned
from rewrite_engine.language.patterns import Call, Let, Search, Star, Var, names, parts, show
from rewrite_engine.language.query import PatternNode, Query
from rewrite_engine.language.unify import Bindings, same, unify
from rewrite_engine.search.saturated import ENode, Match, Saturated

_MOST_TRIES = 200
"""At one node. An e-class may hold many forms, and each p-node multiplies them."""


class Attempt(NamedTuple):
    """A match and what came of it: `outputs`, or else what was expected and found."""

    match: Match
    credit: float
    """How much of the next step it took, from 0 to 1."""
    expected: str = ""
    found: str = ""
    culprit: ENode | None = None
    outputs: tuple[Value, ...] = ()

    @property
    def progress(self) -> float:
        return len(self.match.nodes) + self.credit


class _Tensor(NamedTuple):
    eclass: int
    shape: Any


class NearMisses:
    def __init__(
        self, saturated: Saturated, context: Context, name: Callable[[int, Any], str]
    ) -> None:
        """`name` tells the reader which value an e-class in some shape is."""
        self.saturated = saturated
        self.context = context
        self.name = name
        self.given = set(saturated.given)
        self.matches: dict[tuple[Query, ENode], list[Match]] = defaultdict(list)
        for match in saturated.watched:
            self.matches[match.query, match.nodes[0]].append(match)
        self.nodes = list(
            dict.fromkeys([*saturated.given, *saturated.nodes, *[node for _, node in self.matches]])
        )
        self.members: dict[int, list[ENode]] = defaultdict(list)
        self.readers: dict[int, list[ENode]] = defaultdict(list)
        for node in self.nodes:
            self.members[node.eclass].append(node)
            for child in dict.fromkeys(node.children):
                self.readers[child].append(node)
        graph = saturated.graph
        self.users = {
            self.result(node): len(users) + (position in graph.outputs)
            for position, (node, users) in enumerate(
                zip(saturated.given, graph.users(), strict=True)
            )
        }

    def result(self, node: ENode) -> _Tensor:
        return _Tensor(node.eclass, self.saturated.signatures[node.signature].type.shape)

    def operands(self, node: ENode) -> list[_Tensor]:
        shapes = [type.shape for type in self.saturated.signatures[node.signature].operands]
        return list(map(_Tensor, node.children, shapes))

    def has_op(self, pnode: PatternNode, node: ENode) -> bool:
        if pnode.pattern.takes_any_shape:
            return node.signature in self.saturated.maps
        op = self.saturated.signatures[node.signature].op
        return op.variant != OPAQUE and op_fits(pnode, op, self.context)

    def best(self, query: Query, node: ENode) -> Attempt:
        """The attempt that gets furthest, of those that start at this e-node."""
        matches = self.matches.get((query, node)) or [Match(query, [], [], {})]
        most = max(len(match.nodes) for match in matches)
        attempts: list[Attempt] = []
        for match in [match for match in matches if len(match.nodes) == most][:_MOST_TRIES]:
            if most == len(query.pnodes):
                attempts += self._conditions(match, match.bindings, query.clauses)
            elif most:
                attempts += self._next_pnode(match)
            else:
                attempts.append(self._misfit(match, node))
        return max(attempts, key=lambda attempt: (bool(attempt.outputs), attempt.credit))

    def _next_pnode(self, match: Match) -> Iterator[Attempt]:
        pnode, known = match.query.pnodes[len(match.nodes)], self._known(match)
        if isinstance(tensor := known.get(pnode.owner), _Tensor):
            members = self.members[tensor.eclass]
            makers = [node for node in members if self.result(node) == tensor]
            yield from (self._misfit(match, node) for node in makers or members)
            return
        shared = [name for name in pnode.linked if name in known] or [pnode.owner]
        yield Attempt(match, 0, f"{wanted(pnode)} with the same `{shared[0]}`", "none")
        tensors = [t for name in shared for t in _leaves(known.get(name)) if isinstance(t, _Tensor)]
        candidates = self.readers[tensors[0].eclass] if tensors else self.saturated.given
        yield from (self._misfit(match, node) for node in candidates if self.has_op(pnode, node))

    def _known(self, match: Match) -> dict[str, Any]:
        known: dict[str, Any] = {}
        for node, fit in zip(match.nodes, match.fits, strict=True):
            known = {name: self._identity(value, node) for name, value in fit.items()} | known
        return known

    def _identity(self, value: Any, node: ENode) -> Any:
        if isinstance(value, Given):
            return self.result(self.saturated.given[value.position])
        if isinstance(value, Hole | Matched):
            return self.operands(node)[value.index] if type(value) is Hole else self.result(node)
        return tuple([self._identity(v, node) for v in value]) if type(value) is tuple else value

    def _misfit(self, match: Match, node: ENode) -> Attempt:
        """Why the search did not take this e-node for the match's next p-node."""
        pnode = match.query.pnodes[len(match.nodes)]
        term = Matched(self.saturated.signatures[node.signature], pnode.owner)
        if term.op.variant == OPAQUE:
            kind = term.name if term.name in ("input", "weight") else "node that no rule may touch"
            return Attempt(
                match, 0, wanted(pnode), f"the {kind} {self.name(*self.result(node))}", node
            )
        if not self.has_op(pnode, node):
            return Attempt(match, 0, wanted(pnode), f"`{term}`", node)
        if not (fits := match_arguments(pnode, term, self.context)):
            return Attempt(match, 0.5, *_difference(pnode, term, self.context), node)
        if pnode.needs_single_user and (users := self.users.get(self.result(node))) != 1:
            found = f"{users} users" if users else "a value that only rules have made"
            return Attempt(match, 0.75, f"a single user of `{term.name}`", found, node)
        if pnode.is_repeated and node not in self.given:
            return Attempt(match, 0.5, f"{wanted(pnode)} in the model", "one that rules made", node)
        misses = [self._disagreement(match, pnode, node, fit) for fit in fits]
        return max(misses, key=lambda miss: miss.credit)

    def _disagreement(
        self, match: Match, pnode: PatternNode, node: ENode, fit: Bindings
    ) -> Attempt:
        known, originals = self._known(match), {alias: name for name, alias in pnode.twins}
        for alias, value in fit.items():
            name, now = originals.get(alias, alias), self._identity(value, node)
            if name in pnode.nested and not isinstance(now, _Tensor):
                inner = next(other for other in match.query.pnodes if other.owner == name)
                return Attempt(match, 0.25, wanted(inner), f"the literal `{value!r}`", node)
            if not same(before := known.setdefault(name, now), now):
                found = f"{self._shown(before)} and {self._shown(now)}"
                return Attempt(match, 0.75, f"the same `{name}` in both places", found, node)
        return Attempt(match, 0.1, wanted(pnode), "one that the search stopped short of", node)

    def _shown(self, value: Any) -> str:
        if type(value) is tuple:
            return f"[{', '.join(map(self._shown, value))}]"
        return self.name(*value) if isinstance(value, _Tensor) else repr(value)

    def _conditions(
        self, match: Match, bindings: Bindings, clauses: list[Any]
    ) -> Iterator[Attempt]:
        if not clauses:
            yield self._output(match, bindings)
            return
        clause, credit = clauses[0], 1 - len(clauses) / len(match.query.clauses)
        try:
            solutions = list(solve([clause], bindings, self.context))
        except IllTyped as error:
            yield Attempt(match, credit, f"`{show(clause)}`", str(error))
            return
        if not solutions:
            yield Attempt(match, credit, f"`{show(clause)}`", self._values(clause, bindings))
        for solution in solutions:
            yield from self._conditions(match, solution, clauses[1:])

    def _output(self, match: Match, bindings: Bindings) -> Attempt:
        query = replace(match.query, clauses=[])
        roots = [bindings[n] if i is None else match.fits[i][n] for n, i in query.placed_roots]
        try:
            found = outputs(query, bindings, [root.type for root in roots], self.context)
        except RuleFailed as error:
            return Attempt(match, 1, "an output that fits", f"that {error}")
        if found:
            return Attempt(match, 1, outputs=found[0][1])
        reason = "that it declined, or was given a number where it needs a tensor"
        return Attempt(match, 1, f"a term from `{show(query.rule.output)}`", reason)

    def _values(self, clause: Any, bindings: Bindings) -> str:
        """What the operands of a failed condition came to."""
        if isinstance(clause, Search):
            lists = [evaluate(holder, bindings, self.context) for holder in clause.args]
            return f"`{show(lists[0])}`" if lists else "that it is not so"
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


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if type(value) is tuple else [value]


def wanted(pnode: PatternNode) -> str:
    """The op that a p-node asks for."""
    step = pnode.pattern.step
    if pnode.pattern.takes_any_shape:
        return "a rearrangement"
    if step is None:
        return " or ".join(f"`{op}`" for op in pnode.pattern.op)
    return f"`{step.op}`" if step.op is not None else "an op that the step's predicate accepts"


def _difference(pnode: PatternNode, term: Term, context: Context) -> tuple[str, str]:
    """What a p-node expected of the arguments of an op of the right name, and what it found."""
    pattern, arguments = pnode.pattern, term.arguments
    if step := pattern.step:
        limits = f"nargs={step.nargs}, kwargs={sorted(step.kwargs)}, arg_index={step.arg_index}"
        return f"a call within {limits}{' and the predicate' * bool(step.predicate)}", f"`{term}`"
    if Star in map(type, pattern.args):
        return f"the tensors `{_spelled(pattern.args)}`", f"`{term}`"
    said = dict(zip(arguments, pattern.args, strict=False))
    if not pattern.is_open and (name := unmentioned(pnode, term, context)):
        found = f"`{name}={show(arguments[name])}`" if name in arguments else f"`{name}`"
        return f"the default for `{name}`, which the pattern does not mention", found
    for name, part in (said | pattern.kwargs).items():
        if name in arguments:
            value, part = arguments[name], context.dialect.literal(term, name, part)
        elif name in pattern.properties:
            value = derived(pattern.properties[name], term, context)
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

"""Finding instances of a query: built op by op, and accepted by the engine's own matcher."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.terms import ABSORBED, MOVED, Op, Signature, Term, Value
from rewrite_engine.language.applying import RuleFailed, failure, outputs
from rewrite_engine.language.as_given import Given
from rewrite_engine.language.evaluate import DESCRIBED, Context, Declined, evaluate
from rewrite_engine.language.matching import (
    Hole,
    Links,
    Matched,
    exported,
    join,
    match_pnode,
)
from rewrite_engine.language.patterns import Call, Goal, Let, OpPattern, Var, names, parts, show
from rewrite_engine.language.patterns import walk as walk_parts
from rewrite_engine.language.query import PatternNode, Query, compile_rule
from rewrite_engine.language.searches import with_searches
from rewrite_engine.language.unify import Bindings
from rewrite_engine.rules.core.properties import contents, readers

from .calls import Calls, Scene, Suggestions
from .graphs import InstanceGraph, original

_TRIES_PER_PNODE = 6
NOTES = {"is_moved": (MOVED,), "has_absorbed": (MOVED, ABSORBED)}
"""By the property that asks for them. Only a rule's output bears these; they change no value."""
_HARD = 150
"""Calls per instance past which an attempt starts from its last find more often than afresh."""


@dataclass(frozen=True)
class Instance:
    """The first p-nodes of a query as real calls; all, once it has `answers` or a `fault`."""

    suggested: Suggestions
    terms: dict[str, Term] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    """The generated value of each variable."""
    bindings: Bindings = field(default_factory=dict)
    """The variables as the matcher binds them."""
    answers: list[tuple[Value, ...]] = field(default_factory=list)
    fault: str | None = None

    def resolve(self, value: Any) -> Any:
        if isinstance(value, Given):
            return original(value)
        if isinstance(value, Hole):
            return self.terms[value.owner].operands[value.index]
        if isinstance(value, Matched):
            return self.terms[value.owner]
        return tuple(map(self.resolve, value)) if type(value) is tuple else value


class _Miss(Exception):
    """A call does not fit. The arguments say why: a text, or the condition that failed."""


class InstanceFinder:
    """Keeps the furthest attempt, and tries again from a random point along it.

    `only` holds the ops to try in place of every described one.
    """

    def __init__(
        self,
        query: Query,
        context: Context,
        source: Calls,
        random: Random,
        only: Sequence[str] = (),
    ) -> None:
        self.query = query
        self.context = context
        self.source = source
        self.random = random
        self.calls = 0
        self.calls_to_first = 0
        self.found = 0
        declared = query.rule.declared
        self._as_matched = compile_rule(with_searches(declared)) if declared else [query]
        self._has_past = query.rule.reads_graph and query.rule.is_built_in
        self._pnodes = bottom_up(query.pnodes)
        self._ops = [self._candidates(pnode, only) for pnode in self._pnodes]
        self._aliases = _aliases(query)
        self._early_tests = _early_tests(query, self._pnodes, self._aliases)
        self._nearby = [_literals(_clauses_about(pnode, query)) for pnode in self._pnodes]
        self._suggested = Suggestions().plus(_literals(query.rule.clauses))
        rule = declared or query.rule
        self._suggested.reads_contents = any(
            _calls(part, contents) or contents in getattr(part, "properties", {}).values()
            for part in walk_parts((rule.roots, rule.given, rule.output, rule.clauses))
        )
        self._literals = _literals((query.rule.roots, query.rule.output, *query.rule.clauses))
        self._last: Instance | None = None
        self._furthest: tuple[tuple[int, int], Any] = ((-1, 0), "")

    @property
    def is_possible(self) -> bool:
        return all(self._ops)

    @property
    def progress(self) -> float:
        """The share of the pattern that the furthest attempt built."""
        return self._furthest[0][0] / len(self._pnodes)

    @property
    def obstacle(self) -> str:
        """What stopped the attempt that came nearest to an instance."""
        (depth, _), reason = self._furthest
        if not self.is_possible:
            return "`getitem` needs an op with several results"
        if not isinstance(reason, str):
            return f"`{show(reason)}` never held"
        if depth == len(self._pnodes):
            return reason
        return f"no call of `{' | '.join(self._ops[depth][:4])}` fitted: {reason}"

    def attempt(self, is_small: bool = False) -> Instance | None:
        """One climb, in one style, until it reaches an instance or stops making headway."""
        self.context.scratch.clear()
        style = self.source.style(self.random, is_small, self._literals)
        is_hard = self.calls > _HARD * self.found
        last = self._last.terms if self._last and is_hard and self.random.random() < 0.8 else {}
        best, idle = [Instance(self._suggested)], 0
        while idle < (4 if last else 2 + (len(best) - 1) ** 2 * 4):
            back = min(int(self.random.expovariate(0.5)), len(best) - 1)
            path = best[: min(len(best) - back, len(self._pnodes))]
            while len(path) <= len(self._pnodes) and (step := self._extend(path[-1], style, last)):
                path.append(step)
                if step.fault:
                    break
            if len(path) > len(self._pnodes) or path[-1].fault:
                self.calls_to_first = self.calls_to_first or self.calls
                self.found += 1
                self._last = path[-1]
                return path[-1]
            idle = 0 if len(path) > len(best) else idle + 1
            best = path if len(path) >= len(best) else best
        return None

    def _candidates(self, pnode: PatternNode, only: Sequence[str]) -> list[str]:
        spellings, dialect = pnode.pattern.op, self.context.dialect
        if step := pnode.pattern.step:
            name = DESCRIBED if step.op is None else dialect.op_name(step.op) or str(step.op)
            spellings = [dialect.respelled(name) or name]
        rules = self.context.rules
        ops = [op for name in spellings for op in self.source.members(name, rules)]
        ops = list(only) if only and ops != list(spellings) else ops
        if any(pnode.owner in s.nested and s.pattern.op == ("getitem",) for s in self._pnodes):
            return list(filter(self.source.may_have_several_results, ops))
        return ops

    def _extend(self, state: Instance, style: Any, last: Mapping[str, Term]) -> Any:
        depth = len(state.terms)
        pnode, earlier = self._pnodes[depth], last.get(self._pnodes[depth].owner)
        name = self.random.choice(self._ops[depth])
        name = earlier.name if earlier and len(self._ops[depth]) < 5 else name
        suggested = state.suggested.plus(self._nearby[depth] * 3)
        shapes: list[Any] = [v.shape for t in state.terms.values() for v in (*t.operands, t)]
        for _ in range(_TRIES_PER_PNODE):
            self.calls += 1
            values = dict(state.values)
            scene = Scene(self.random, style, suggested, shapes, values, self._aliases, earlier)
            try:
                term = self.source.make(name, pnode.pattern, scene, self._has_past)
                for asked, notes in NOTES.items():
                    if pnode.pattern.kwargs.get(asked) is True:
                        term.op = Op(term.name, term.op.params, term.op.variant, notes)
                return self._matched(state, pnode, term, values)
            except IllTyped as error:
                self._note((depth, 0), str(error))
            except _Miss as miss:
                self._note(*miss.args)
        return None

    def _note(self, progress: tuple[int, int], reason: Any) -> None:
        if progress > self._furthest[0]:
            self._furthest = progress, reason

    def _matched(
        self, state: Instance, pnode: PatternNode, term: Term, values: dict[str, Any]
    ) -> Instance:
        depth = len(state.terms)
        values[pnode.owner] = term
        new = Instance(state.suggested, {**state.terms, pnode.owner: term}, values)
        signature = Signature(term.op, tuple([v.type for v in term.operands]), term.type)
        try:
            matched = Matched(signature, pnode.owner)
            fits = match_pnode(pnode, matched, self.context)
        except Exception as error:
            return Instance(new.suggested, new.terms, values, fault=str(failure(error)))
        self.random.shuffle(fits)
        for fit, links in fits:
            own = exported(pnode, fit)
            bindings = join([state.bindings, own])
            if (
                bindings is not None
                and (linked := _linked(pnode, matched, links, state, new)) is not None
            ):
                values |= linked | {name: new.resolve(v) for name, v in own.items()}
                suggested = state.suggested.plus(self._early_values(depth, values))
                new = Instance(suggested, new.terms, values, bindings)
                return self._answered(new) if depth + 1 == len(self._pnodes) else new
        conditions = " and ".join(f"`{show(clause)}`" for clause in pnode.clauses)
        reason = f"the pattern{' with ' * bool(conditions)}{conditions} did not match"
        raise _Miss((depth, 1), reason)

    def _early_values(self, depth: int, values: Bindings) -> Iterator[Any]:
        """Evaluates the parts of conditions that this p-node completes, so as to fail early."""
        known = {a: values[b] for a, b in self._aliases.items() if b in values} | values
        for index, (clause, part) in enumerate(self._early_tests[depth]):
            try:
                value = evaluate(part, known, self.context)
            except Declined:
                raise _Miss((depth, 2 + index), clause) from None
            except Exception:
                continue  # An earlier condition may guard this one; the whole match will tell.
            if part is clause and not value:
                raise _Miss((depth, 2 + index), clause)
            yield value

    def _answered(self, state: Instance) -> Instance:
        roots = [state.values[name] for name in self.query.roots]
        if not all(isinstance(root, Value) for root in roots):
            raise _Miss((len(self._pnodes), 0), "what it rewrites was never a tensor")
        try:
            if self.query.rule.reads_graph:
                graph = InstanceGraph(state.terms.values(), has_outputs=self.calls % 2 == 0)
                answers = graph.answers(self._as_matched, roots, self.context)
            else:
                found = outputs(self.query, state.bindings, [r.type for r in roots], self.context)
                answers = [values for _, values in found]
        except RuleFailed as error:
            return Instance(state.suggested, state.terms, state.values, fault=str(error))
        if not answers:
            reason = "the pattern matched, but its conditions or its output always declined"
            raise _Miss((len(self._pnodes), 0), reason)
        return Instance(state.suggested, state.terms, state.values, state.bindings, answers)


def _linked(
    pnode: PatternNode, term: Matched, links: Links, before: Instance, after: Instance
) -> dict[str, Any] | None:
    """The tensors that the p-node shares with others, if each is one tensor throughout."""
    linked: dict[str, Any] = {}
    for (position, index), operand in links:
        name, found = pnode.linked[position], after.resolve(term.operands[operand])
        if index is None:
            known = linked.setdefault(name, before.values.get(name, found))
        else:
            items = after.values.get(name)
            known = items[index] if type(items) is tuple and index < len(items) else None
        if known is not found:
            return None
    return linked


def bottom_up(pnodes: Sequence[PatternNode]) -> list[PatternNode]:
    by_owner = {pnode.owner: pnode for pnode in pnodes}
    ordered: list[PatternNode] = []
    seen: set[str] = set()

    def visit(owner: str) -> None:
        if owner not in seen:
            seen.add(owner)
            for inner in by_owner[owner].nested:
                visit(inner)
            ordered.append(by_owner[owner])

    for owner in by_owner:
        visit(owner)
    return ordered


def _aliases(query: Query) -> dict[str, str]:
    """Variables that must have another's value: repeated ones, and names of skipped steps."""
    aliases = {alias: name for pnode in query.pnodes for name, alias in pnode.twins}
    for clause in query.clauses:
        if isinstance(clause, Let) and type(clause.pattern) is type(clause.value) is Var:
            aliases[clause.pattern.name] = clause.value.name
    return aliases


def _early_tests(
    query: Query, pnodes: Sequence[PatternNode], aliases: Mapping[str, str]
) -> list[list[tuple[Any, Any]]]:
    """For each p-node, the parts of conditions that it completes, each with its condition."""
    pending = [
        (clause, part)
        for clause in query.clauses
        if not isinstance(clause, Goal)
        for part in _computations(clause.value if isinstance(clause, Let) else clause)
    ]
    # A function in the output may decline too. The last p-node leaves that to the whole match.
    pending += [(Let(Var("_"), part), part) for part in _computations(query.rule.output)]
    known: set[str] = set()
    stages = []
    for pnode in pnodes:
        if pnode is pnodes[-1]:
            pending = [entry for entry in pending if entry[0] in query.clauses]
        known.update(pnode.exported)
        known.update([alias for alias, name in aliases.items() if name in known])
        stages.append([entry for entry in pending if known.issuperset(names(entry[1]))])
        pending = [entry for entry in pending if not known.issuperset(names(entry[1]))]
    return stages


def _computations(expression: Any) -> Iterator[Any]:
    """The calls and lists in an expression that build no term, innermost first."""
    if isinstance(expression, Call | tuple):
        for part in parts(expression):
            yield from _computations(part)
        if not any(
            isinstance(part, OpPattern) or _calls(part, readers) for part in walk_parts(expression)
        ):
            yield expression


def _calls(part: Any, function: Any) -> bool:
    return isinstance(part, Call) and part.function is function


def _clauses_about(pnode: PatternNode, query: Query) -> tuple[Any, ...]:
    own = {pnode.owner, *names(pnode.pattern)} - set(pnode.nested)
    return tuple([clause for clause in query.rule.clauses if own.intersection(names(clause))])


def _literals(clauses: tuple[Any, ...]) -> list[Any]:
    return [part for part in walk_parts(clauses) if isinstance(part, int | float | str | tuple)]

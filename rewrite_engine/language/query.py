"""Compiling a rule to queries: flat lists of p-nodes, each of which matches one e-node."""

import copy
import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rewrite_engine.language.evaluate import Evaluator, Solver, evaluator, solver
from rewrite_engine.language.patterns import (
    WILDCARD,
    Call,
    Chain,
    Goal,
    Let,
    OpPattern,
    Star,
    Var,
    mapped,
    names,
    parts,
    variables,
    walk,
)
from rewrite_engine.language.rule import Rule

SINGLE_USER = "single_user"
MAX_REPEATS = 8
MAX_VARIANTS = 256


@dataclass(eq=False)
class PatternNode:
    """A p-node: one op of a pattern, with variables in the places of the ops nested in it."""

    owner: str
    """The variable for the value that the op computes."""
    pattern: OpPattern
    is_repeated: bool = False
    needs_single_user: bool = False
    is_root: bool = False
    twins: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of a variable and the alias that it has where it occurs again in this p-node."""
    clauses: list[Any] = field(default_factory=list)
    """Conditions that concern this op alone, and so are part of the index."""
    linked: tuple[str, ...] = ()
    """Variables that occur elsewhere in the pattern too."""
    nested: tuple[str, ...] = ()
    """Those of the linked variables that stand for other p-nodes."""
    exported: tuple[str, ...] = ()
    """Variables whose values the rest of the rule needs."""
    borrowed: tuple[str, ...] = ()
    """Those that, if they are tensors, another p-node supplies or nothing needs."""
    plain_args: tuple[str, ...] | None = None
    """The positional arguments, if all are bare variables."""

    @functools.cached_property
    def solve(self) -> Solver:
        return solver(self.clauses)

    @functools.cached_property
    def names(self) -> list[str]:
        """All that it binds, in an order that is the same for all p-nodes of its kind."""
        pattern = self.pattern
        bound = names((pattern.args, (*pattern.kwargs.values(),), (*self.clauses,)))
        return list(dict.fromkeys([self.owner, *bound]))

    @functools.cached_property
    def operands(self) -> list[str]:
        """The variables that stand for one of its arguments, or for an item of one."""
        given = [v for k, v in self.pattern.kwargs.items() if k not in self.pattern.properties]
        return names((self.pattern.args, (*given,)))

    @functools.cached_property
    def kind(self) -> str:
        """Equal for p-nodes that match the same e-nodes in the same ways, whatever their names."""
        pattern, numbers = self.pattern, {name: i for i, name in enumerate(self.names)}
        outline = _outline((pattern.args, (*pattern.kwargs.items(),), (*self.clauses,)), numbers)
        shared = self.linked, self.nested, itertools.chain(*self.twins)
        wiring = [tuple([numbers[name] for name in own]) for own in shared]
        flags = pattern.is_open, pattern.takes_any_shape, self.is_repeated, self.needs_single_user
        functions = id(pattern.step), *map(id, pattern.properties.values())
        return repr((pattern.op, pattern.overload, outline, wiring, flags, functions))


def _outline(part: Any, numbers: dict[str, int]) -> Hashable:
    if isinstance(part, Var):
        constraints = part.shape, part.dtype, part.constant, part.value, part.where
        number = part.name == WILDCARD or str(numbers[part.name])
        return number, *map(id, constraints)
    if type(part) in (bool, int, float, str, type(None)):
        return repr(part)
    if type(part) not in (tuple, Star, Let, Call):
        return (id(part),)  # Two objects may print alike, and yet a function may tell them apart.
    head = (id(part.function), *part.kwargs) if type(part) is Call else type(part).__name__
    return head, *[_outline(inner, numbers) for inner in parts(part)]


@dataclass(eq=False)
class Query:
    rule: Rule
    pnodes: list[PatternNode]
    roots: list[str]
    clauses: list[Any]

    @functools.cached_property
    def solve(self) -> Solver:
        return solver(self.clauses)

    @functools.cached_property
    def output(self) -> Evaluator:
        return evaluator(self.rule.output)

    @functools.cached_property
    def op_names(self) -> list[tuple[str, ...]]:
        """For each p-node that names ops or families, those."""
        return [pnode.pattern.op for pnode in self.pnodes if not pnode.pattern.step]

    @functools.cached_property
    def placed_roots(self) -> list[tuple[str, int | None]]:
        """Each root with the position of its p-node; `None` for one that is a bare variable."""
        places = {pnode.owner: place for place, pnode in enumerate(self.pnodes)}
        return [(root, places.get(root)) for root in self.roots]

    def is_within(self, ops: set[str]) -> bool:
        """Whether the query matches these ops and no others."""
        return all(pnode.pattern.op and ops.issuperset(pnode.pattern.op) for pnode in self.pnodes)


def compile_rule(rule: Rule, has_views: bool = True, is_watched: bool = False) -> list[Query]:
    """One query for each way of taking the rule's optional and repeated steps.

    An e-graph that is searched for rearrangements has no view before them to step over.
    A watched rule's conditions wait for whole matches, so that a miss can be put down to them.
    """
    fresh = (f"#{number}" for number in itertools.count())
    patterns = rule.roots, rule.given
    patterns = patterns if has_views else mapped(patterns, _without_view)
    queries = []
    for (roots, given), aliases in _unroll(patterns, fresh, rule):
        if any(isinstance(p, OpPattern) for p in roots + given) and Var(WILDCARD) not in roots:
            queries.append(_flatten(rule, roots, given, aliases, fresh, is_watched))
    return queries


def compile_part(rule: Rule, pattern: Any, clauses: tuple[Any, ...]) -> list[Query]:
    """For a pattern inside a rule that is matched by itself. A query may then have no p-node."""
    part, fresh = copy.copy(rule), (f"#{number}" for number in itertools.count())
    part.clauses, part.output = clauses, ()
    return [
        _flatten(part, roots, (), aliases, fresh, is_watched=True)
        for roots, aliases in _unroll((pattern,), fresh, rule)
    ]


@functools.lru_cache(maxsize=4096)
def _searched_for(rule: Rule, is_watched: bool) -> list[Query]:
    return compile_rule(rule, has_views=False, is_watched=is_watched)


def queries(rules: Iterable[Rule], watched: str = "") -> list[Query]:
    """What the search looks for."""
    return [query for rule in rules for query in _searched_for(rule, rule.name == watched)]


def _without_view(part: Any) -> Any:
    if isinstance(part, OpPattern) and part.takes_any_shape:
        return part.changed(args=(part.args[0].args[0], *part.args[1:]))
    return part


Variant = tuple[Any, list[Let]]


def _unroll(pattern: Any, fresh: Iterator[str], rule: Rule) -> list[Variant]:
    """The pattern without `?` and `*`, and what the names in skipped steps then stand for."""
    if isinstance(pattern, Chain):
        variants = _unroll_chain(pattern, fresh, rule)
    elif isinstance(pattern, tuple):
        choices = [_unroll(item, fresh, rule) for item in pattern]
        _check_count(math.prod(map(len, choices)), rule)
        variants = [
            (tuple([item for item, _ in choice]), [let for _, lets in choice for let in lets])
            for choice in itertools.product(*choices)
        ]
    elif isinstance(pattern, OpPattern):
        variants = []
        for (args, values), lets in _unroll(
            (pattern.args, (*pattern.kwargs.values(),)), fresh, rule
        ):
            once = pattern.changed(args=args, kwargs=dict(zip(pattern.kwargs, values, strict=True)))
            variants += [(p, lets + more) for p, more in _repeats(once, fresh)]
    else:
        variants = [(pattern, [])]
    _check_count(len(variants), rule)
    return variants


def _check_count(count: int, rule: Rule) -> None:
    if count > MAX_VARIANTS:
        raise rule.error(f"its optional and repeated steps allow over {MAX_VARIANTS} patterns")


def _repeats(step: OpPattern, fresh: Iterator[str]) -> Iterator[Variant]:
    if not step.repeat:
        yield step, []
        return
    inner, rest = step.args[0], step.args[1:]
    skipped = [Let(Var(name), None) for name in names((rest, (*step.kwargs.values(),)))]
    if step.name:
        if isinstance(inner, OpPattern):
            inner = inner.named(inner.name or next(fresh))
        elif inner == Var(WILDCARD):
            inner = Var(next(fresh))
        skipped.append(Let(Var(step.name), Var(inner.name) if hasattr(inner, "name") else inner))
    yield inner, skipped
    for _ in range(MAX_REPEATS if step.repeat == "*" else 1):
        yield step.changed(args=(inner, *rest)), []
        inner = step.changed(args=(inner, *rest), name=None)


def _unroll_chain(chain: Chain, fresh: Iterator[str], rule: Rule) -> list[Variant]:
    counts = [
        range(MAX_REPEATS + 1) if step.repeat else (0, 1) if step.optional else (1,)
        for step in chain.steps
    ]
    _check_count(math.prod(map(len, counts)), rule)
    variants = []
    bases = _unroll(chain.base, fresh, rule)
    for (pattern, lets), choice in itertools.product(bases, itertools.product(*counts)):
        entries: list[Any] = []
        for step, count in zip(reversed(chain.steps), reversed(choice), strict=True):
            links = tuple([Var(next(fresh)) for _ in range(count)])
            for link in reversed(links):
                pattern = OpPattern((), pattern, ...).changed(
                    name=link.name, step=step, repeat="*" if step.repeat else ""
                )
            entries.insert(0, links if step.repeat else links[0] if links else None)
        named = [Let(Var(chain.name), tuple(entries))] if chain.name else []
        variants.append((pattern, lets + named))
    return variants


def _flatten(
    rule: Rule, roots: Any, given: Any, aliases: list[Let], fresh: Iterator[str], is_watched: bool
) -> Query:
    pnodes: list[PatternNode] = []
    roots, given = _without_aliases((roots, given), aliases)

    def link(pattern: Any) -> Any:
        if isinstance(pattern, tuple):
            return tuple(map(link, pattern))
        if not isinstance(pattern, OpPattern):
            return pattern
        pnode = PatternNode(pattern.name or next(fresh), pattern, is_repeated=pattern.repeat == "*")
        pnodes.append(pnode)
        kwargs = dict(pattern.kwargs)
        asked = kwargs.pop(SINGLE_USER, False)
        pnode.needs_single_user = bool(pattern.step.require_single_user if pattern.step else asked)
        seen: set[str] = set()
        args = _rename_twins(link(pattern.args), pnode, seen)
        kwargs = {key: _rename_twins(link(value), pnode, seen) for key, value in kwargs.items()}
        pnode.pattern = pattern.changed(args=args, kwargs=kwargs)
        return Var(pnode.owner)

    root_names = [root.name for root in link(roots)]
    link(given)
    pnodes = _connected(pnodes)
    owners = [pnode.owner for pnode in pnodes]
    if len(set(owners)) < len(owners):
        raise rule.error("two ops of the pattern have one name")
    own_names = [names(pnode.pattern.changed(name=pnode.owner)) for pnode in pnodes]
    occurrences = Counter(itertools.chain.from_iterable(own_names))
    # A variable of a skipped step keeps the value that another part of the pattern gives it.
    aliases = [a for a in aliases if a.value is not None or a.pattern.name not in occurrences]
    waits = is_watched or rule.reads_graph
    clauses = [*aliases, *(rule.clauses if waits else _push_down(rule.clauses, pnodes, own_names))]
    needed = {*names((rule.output, *clauses)), *(n for n in root_names if n not in owners)}
    earlier: set[str] = set()
    # Any other op that reads a tensor knows its shape better than a rearrangement does.
    firm = [pnode.pattern for pnode in pnodes if not pnode.pattern.takes_any_shape]
    firmly_read = set(names(tuple([pattern.changed(name=None) for pattern in firm])))
    rearranged = firmly_read & {p.owner for p in pnodes if p.pattern.takes_any_shape}
    for pnode, own in zip(pnodes, own_names, strict=True):
        pnode.is_root = pnode.owner in root_names
        twinned = {name for name, _ in pnode.twins}
        inner = [name for name in own if name != pnode.owner]
        pnode.linked = tuple([n for n in inner if occurrences[n] > 1 or n in twinned])
        pnode.nested = tuple([n for n in pnode.linked if n in owners])
        unsure = firmly_read.intersection(own if pnode.pattern.takes_any_shape else ())
        supplied = (set(pnode.nested) - rearranged) | (rearranged & unsure)
        pnode.exported = tuple(
            n
            for n in dict.fromkeys(own + names(tuple(pnode.clauses)))
            if n not in supplied and (n in needed or n in pnode.linked)
        )
        pnode.borrowed = tuple(
            [n for n in pnode.exported if n in earlier | unsure or n not in needed]
        )
        earlier.update(set(pnode.exported) - unsure)
        args = pnode.pattern.args
        if all(type(arg) is Var and not arg.is_constrained for arg in args):
            pnode.plain_args = tuple([arg.name for arg in args])
    return Query(rule, pnodes, root_names, clauses)


def _connected(pnodes: list[PatternNode]) -> list[PatternNode]:
    """In the order written, except that each comes after one that it shares a variable with."""
    ordered: list[PatternNode] = []
    known: set[str] = set()
    own = {pnode: {pnode.owner, *names(pnode.pattern)} for pnode in pnodes}
    while own:
        ordered.append(next((pnode for pnode in own if own[pnode] & known), next(iter(own))))
        known |= own.pop(ordered[-1])
    return ordered


def _without_aliases(pattern: Any, aliases: list[Let]) -> Any:
    """The name of a skipped step is, elsewhere in the pattern too, the name of its operand."""
    stands_for = {a.pattern.name: a.value.name for a in aliases if isinstance(a.value, Var)}

    def resolved(part: Any) -> Any:
        for _ in stands_for:
            if isinstance(part, Var) and part.name in stands_for:
                part = replace(part, name=stands_for[part.name])
        return part

    return mapped(pattern, resolved)


def _rename_twins(pattern: Any, pnode: PatternNode, seen: set[str]) -> Any:
    """Whether two operands are one value is for the e-graph to say, so each gets its own name."""
    if isinstance(pattern, tuple):
        return tuple([_rename_twins(item, pnode, seen) for item in pattern])
    if isinstance(pattern, Star):
        return Star(_rename_twins(pattern.item, pnode, seen))
    if not isinstance(pattern, Var) or pattern.name == WILDCARD:
        return pattern
    if pattern.name not in seen:
        seen.add(pattern.name)
        return pattern
    alias = f"{pattern.name}#{len(pnode.twins)}"
    pnode.twins.append((pattern.name, alias))
    return replace(pattern, name=alias)


def _push_down(
    clauses: tuple[Any, ...], pnodes: list[PatternNode], own_names: list[list[str]]
) -> list[Any]:
    """Hands leading clauses to the p-node that can decide them alone, and returns the others."""
    owners = {pnode.owner for pnode in pnodes}
    known = [
        set() if pnode.pattern.takes_any_shape else set(own) - owners | {pnode.owner}
        for pnode, own in zip(pnodes, own_names, strict=True)
    ]
    for index, clause in enumerate(clauses):
        inputs = {v.name for v in variables(clause.value if isinstance(clause, Let) else clause)}
        homes = [i for i, own in enumerate(known) if inputs <= own]
        if not homes or not _is_built_in(clause):
            return list(clauses[index:])
        pnodes[homes[0]].clauses.append(clause)
        known[homes[0]].update(names(clause))
    return []


def _is_built_in(clause: Any) -> bool:
    """Users' functions are promised to see only whole matches."""
    return not any(
        isinstance(part, Goal | OpPattern)
        or (
            isinstance(part, Call)
            and not str(part.function.__module__).startswith(("rewrite_engine.", "_operator"))
        )
        for part in walk(clause)
    )

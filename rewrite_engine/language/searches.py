"""List patterns, siblings and `given not`, as clauses that look further in the graph as given."""

import copy
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from rewrite_engine.language.applying import ROOTS
from rewrite_engine.language.as_given import Given, GivenGraph, given_matches
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.patterns import (
    Each,
    Let,
    OpPattern,
    Search,
    Var,
    names,
    parts,
    show,
    walk,
    with_parts,
)
from rewrite_engine.language.query import Query, compile_part
from rewrite_engine.language.rule import Rule
from rewrite_engine.language.unify import Bindings, identity

MEMBERS = "#members"
"""Of a match of siblings: each one's query and bindings."""
_ITEM, _FIRST = "#item", "#first"


def with_searches(rule: Rule) -> Rule:
    """The same rule, with a pattern that p-nodes can match. It keeps the other as `declared`."""
    has_lists = any(isinstance(part, Each) for part in walk((rule.roots, rule.given)))
    if not (has_lists or rule.absent):
        return rule
    plain = copy.copy(rule)
    plain.declared, plain.absent, searches = rule, (), list[Search]()
    if each := rule.siblings:
        ops = [op for p in walk(each) if isinstance(p, OpPattern) for op in p.op]
        plain.roots = (OpPattern([*dict.fromkeys(ops)], ...).named(_FIRST),)
        wanted = f"two or more of {show(each.body)}, none of which needs another"
        searches.append(Search(_Items(rule, each).siblings, wanted))
    else:
        plain.roots, plain.given = _without_lists(rule, (rule.roots, rule.given), searches)
    absences = [_absence(rule, pattern) for pattern in rule.absent]
    plain.clauses = (*searches, *rule.clauses, *absences)
    return plain


def _without_lists(rule: Rule, pattern: Any, searches: list[Search]) -> Any:
    if not isinstance(pattern, Each):
        inner = [_without_lists(rule, part, searches) for part in parts(pattern)]
        return with_parts(pattern, tuple(inner))
    holder = f"#list{len(searches)}"
    match = functools.partial(_Items(rule, pattern).all_of, holder)
    searches.append(Search(match, show(pattern), Var(holder)))
    return Var(holder)


def _queries(rule: Rule, pattern: Any, condition: Any = True) -> list[Query]:
    """Of a pattern for one value, which is their `_ITEM`."""
    searches: list[Search] = []
    pattern = _without_lists(rule, pattern, searches)
    if any(isinstance(part, OpPattern) for part in walk(pattern)):
        if not isinstance(pattern, OpPattern):
            raise rule.error(f"an item of a list pattern is one op, not `{show(pattern)}`")
        return compile_part(rule, pattern, (*searches, condition))
    return compile_part(rule, Var(_ITEM), (Let(pattern, Var(_ITEM)), *searches, condition))


class _Items:
    """Matches the items of a list pattern. They share each variable that the loop does not name."""

    def __init__(self, rule: Rule, each: Each) -> None:
        self.targets, self.lists = each.targets, [items.name for items in each.items]
        options = (each, *each.others)
        self.queries = [q for one in options for q in _queries(rule, one.body, one.condition)]
        self.outer = set(names(each)) - {*self.targets, *self.lists}
        bound = [names(option.body) for option in options]
        self.shared = [n for n in bound[0] if n not in self.targets and all(n in b for b in bound)]

    def _fits(self, item: Any, known: Bindings, context: Context) -> Iterator[tuple[Query, Any]]:
        known = {name: known[name] for name in self.outer.intersection(known)}
        for query in self.queries:
            for found in given_matches(query, None, context, known | {query.roots[0]: item}):
                if identity(known.get(query.roots[0], item)) == identity(item):
                    yield from ((query, one) for one in query.solve(found, context))

    def _key(self, fit: Bindings) -> Hashable:
        return identity([fit[name] for name in self.shared])

    def _joined(self, bindings: Bindings, fits: list[Bindings]) -> Iterator[Bindings]:
        new = {name: fits[0][name] for name in self.shared}
        for name, target in zip(self.lists, self.targets, strict=True):
            items = tuple([fit[target] for fit in fits])
            if identity((bindings | new).get(name, items)) != identity(items):
                return
            new[name] = items
        yield bindings | new

    def all_of(self, holder: str, bindings: Bindings, context: Context) -> Iterator[Bindings]:
        items = bindings[holder]
        if items is None:  # An optional step was skipped, or the argument is not set.
            yield dict.fromkeys([*self.shared, *self.lists]) | bindings
        if type(items) is not tuple or not items:
            return
        firsts = [fit for _, fit in self._fits(items[0], bindings, context)]
        for first in {self._key(fit): fit for fit in reversed(firsts)}.values():
            known, fits = bindings | {name: first[name] for name in self.shared}, [first]
            for item in items[1:]:
                if (found := next(self._fits(item, known, context), None)) is None:
                    break
                fits.append(found[1])
            else:
                yield from self._joined(bindings, fits)

    def siblings(self, bindings: Bindings, context: Context) -> Iterator[Bindings]:
        """A batch is one match, at its first member."""
        first = bindings[_FIRST]
        if (key := (self, first.home)) not in context.scratch:
            context.scratch[key] = self._batches(first.home, context)
        for batch in context.scratch[key].get(first.position, ()):
            roots = tuple([fit[query.roots[0]] for query, fit in batch])
            known = bindings | {ROOTS: roots, MEMBERS: batch}
            yield from self._joined(known, [fit for _, fit in batch])

    def _batches(self, graph: GivenGraph, context: Context) -> dict[int, list[Any]]:
        groups: dict[Hashable, dict[int, tuple[Query, Bindings]]] = defaultdict(dict)
        for query in self.queries:
            for found in given_matches(query, graph, context) if query.pnodes else ():
                for fit in query.solve(found, context):
                    groups[self._key(fit)].setdefault(fit[query.roots[0]].position, (query, fit))
        batches = defaultdict(list)
        for group in groups.values():
            for positions in _independent(sorted(group), graph):
                batches[positions[0]].append([group[position] for position in positions])
        return batches


def _independent(members: list[int], graph: GivenGraph) -> list[list[int]]:
    """Two or more that have equally many of the others on their longest way from the inputs."""
    depths: dict[int, int] = {}
    levels, is_member = defaultdict(list), set(members).__contains__
    for position in range(members[0], members[-1] + 1):
        depth = max([depths.get(i, 0) for i in graph.graph.nodes[position].inputs], default=0)
        if is_member(position):
            levels[depth].append(position)
        depths[position] = depth + is_member(position)
    return [level for level in levels.values() if level[1:]]


def _absence(rule: Rule, pattern: Any) -> Search:
    queries, mentioned = _queries(rule, pattern), names(pattern)

    def unless_found(bindings: Bindings, context: Context) -> list[Bindings]:
        known = {name: bindings[name] for name in mentioned if name in bindings}
        graph = next(value.home for value in bindings.values() if isinstance(value, Given))
        found = (
            solution
            for query in queries
            for match in given_matches(query, graph, context, known)
            for solution in query.solve(match, context)
        )
        return [] if next(found, None) else [bindings]

    return Search(unless_found, f"no {show(pattern)}")

"""Long chains of an op that rules call associative and commutative.

A sum of n terms has 3**n e-nodes. In place of all those, a long one gets its terms in one fixed
order, and each two of them side by side, which is where another rule can take hold.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.sizes import hint, product
from rewrite_engine.ir.terms import OPAQUE, Term, Value
from rewrite_engine.language.as_given import Given, GivenGraph, readers
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.patterns import WILDCARD, OpPattern, Var
from rewrite_engine.language.rule import Rule, RuleSet
from rewrite_engine.language.unify import same

MOST_SATURATED = 6
MOST_PAIRED = 32
MOST_SORTED = 4096
"""Terms of a chain. The last bound is for one that reads its own links twice."""

_SWAPS = {((0, 1), (1, 0))}
_REGROUPINGS = {(((0, 1), 2), (0, (1, 2))), ((0, (1, 2)), ((0, 1), 2))}


@functools.lru_cache(maxsize=1 << 12)
def _laws(rule: Rule) -> list[tuple[str, bool]]:
    """The ops of which it says no more than that they associate (true) or commute (false)."""
    root, numbers = rule.roots[0], dict[str, int]()
    if rule.replace or rule.clauses or rule.given or rule.roots[1:] or type(root) is not OpPattern:
        return []

    def outline(part: Any) -> Hashable:
        if type(part) is Var and not part.is_constrained and part.name != WILDCARD:
            return numbers.setdefault(part.name, len(numbers))
        is_plain = type(part) is OpPattern and not (part.kwargs or part.repeat or part.overload)
        if is_plain and (part.op in (root.op, Var(str(root.name))) or (part.op,) == root.op):
            return tuple(map(outline, part.args))
        return None

    law = outline(root), outline(rule.output)
    is_law = law in _SWAPS or (law in _REGROUPINGS and not root.op[1:])
    return [(op, law in _REGROUPINGS) for op in root.op] if is_law else []


class Regrouping:
    """`ops` has those with a chain too long to saturate, and the rules that this stands in for."""

    def __init__(self, graph: GivenGraph, rules: Sequence[Rule], context: Context) -> None:
        self.graph, self.context = graph, context
        self.ops = _associative_and_commutative(rules, context.rules)
        self._counts: dict[int, int] = {}
        self._ranks: list[int] = []
        self._built: dict[tuple[Any, ...], Any] = {}
        if self.ops:
            self._measure()
        long = {graph.graph.nodes[i].op.name for i, n in self._counts.items() if n > MOST_SATURATED}
        self.ops = {op: own for op, own in self.ops.items() if op in long}

    def _measure(self) -> None:
        """Counts the terms of each link, and gives values that differ only in order one rank."""
        numbers: dict[Hashable, int] = {}
        for position, node in enumerate(self.graph.graph.nodes):
            key: Hashable = node.op, *map(self._ranks.__getitem__, node.inputs)
            is_link = node.op.variant != OPAQUE and node.op.name in self.ops
            if is_link and _is_plain(link := self.graph[position], self.context):
                sides = [self._count(side, link) for side in _sides(link)]
                self._counts[position] = min(sum(sides), MOST_SORTED + 1)
                if self._counts[position] <= MOST_PAIRED:
                    key = node.op.name, *sorted(map(self._order, self._terms(link, True)))
            self._ranks.append(numbers.setdefault(key, len(numbers)))

    def _count(self, x: Any, link: Any) -> int:
        is_alike = isinstance(x, Term) and x.name == link.name
        return self._counts.get(x.position, 1) if is_alike else 1

    def _terms(self, link: Any, enters_shared: bool) -> list[Any]:
        terms, pending = [], list(_sides(link))
        while pending:
            x = pending.pop()
            if self._count(x, link) > 1 and (enters_shared or len(readers(x)) == 1):
                pending += _sides(x)
            else:
                terms.append(x)
        return terms

    def _order(self, x: Any) -> tuple[Any, ...]:
        """Constants meet first, then the small. A number can only stand second."""
        if not isinstance(x, Given):
            return 2, 0, repr(x)
        return not x.constant, hint(product(x.shape)), self._ranks[x.position]

    def equalities(self) -> Iterator[tuple[Rule, Any, Value]]:
        """Each with the rule that it is credited to, and the last link of a chain."""
        for position, count in self._counts.items():
            link: Any = self.graph[position]
            own = readers(link)
            is_inner = len(own) == 1 and self._count(own[0], link) > 1
            if link.name in self.ops and own and not is_inner:
                for enters_shared in [False, True][: 1 + (count <= MOST_SORTED)]:
                    terms = sorted(self._terms(link, enters_shared), key=self._order)
                    for form in self._forms(link.name, terms):
                        if form is not None and form.type.agrees_with(link.type):
                            yield self.ops[link.name][0], link, form

    def _forms(self, op: str, terms: list[Any]) -> Iterator[Any]:
        join = functools.partial(self._joined, op)
        yield functools.reduce(join, terms)
        for i, j in itertools.permutations(range(len(terms) * (len(terms) <= MOST_PAIRED)), 2):
            rest, pair = (
                [x for k, x in enumerate(terms) if k not in (i, j)],
                join(terms[i], terms[j]),
            )
            yield join(functools.reduce(join, rest), pair) if rest else pair

    def _joined(self, op: str, a: Any, b: Any) -> Any:
        a, b = (a, b) if isinstance(a, Value) else (b, a)
        if (key := (op, a, b if isinstance(b, Value) else repr(b))) not in self._built:
            try:
                is_possible = isinstance(a, Value) and b is not None
                self._built[key] = (
                    self.context.dialect.build(op, (a, b), {}) if is_possible else None
                )
            except IllTyped:
                self._built[key] = None
        return self._built[key]


def _associative_and_commutative(rules: Sequence[Rule], known: RuleSet) -> dict[str, list[Rule]]:
    regrouping, swapping = defaultdict[str, list[Rule]](list), defaultdict[str, list[Rule]](list)
    for rule in rules:
        for op, regroups in _laws(rule):
            (regrouping if regroups else swapping)[op].append(rule)
    return {
        op: own + swapping[op]
        for op, own in regrouping.items()
        if swapping[op] or op in known.commutative
    }


def _sides(link: Any) -> list[Any]:
    return [*link.arguments.values()][:2]


def _is_plain(link: Any, context: Context) -> bool:
    further = context.dialect.parameters(link.op)[2:]
    is_bare = all(same(link[parameter.name], parameter.default) for parameter in further)
    return is_bare and link.op.is_plain and len(link.arguments) > 1

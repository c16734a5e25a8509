"""What it costs to get one layout of a value from another, and the ops that do it.

Spelling a conversion is dear, and few are ever made. So where the costs allow it, a value is first
*estimated*: each of its permutes at the least that one can cost. If the conversions that are then
chosen cost more, it is *priced*: each one as the cheapest chain through the value's layouts.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rewrite_engine.extract.problem import NEW, Option, Problem
from rewrite_engine.ir.sizes import Shape, product
from rewrite_engine.ir.terms import Signature, Type
from rewrite_engine.layouts.detours import Detours
from rewrite_engine.layouts.index_maps import IDENTITY, IndexMap, then
from rewrite_engine.layouts.spelling import (
    PERMUTE,
    permute_signature,
    spelled,
    spellings,
    view_signature,
)

Matrix = Any
"""The price of each layout from each. Row and column 0 are no layout: free, and of no use."""

Chain = list[Option]

Likeness = tuple[tuple[int, ...], ...]
"""For each layout, numbers for its order, the sizes of its axes, and the sequence of those."""

_MOST_BIAS = 200
"""Of a conversion, in units."""


class Estimate(NamedTuple):
    """The least that the conversions between some layouts can cost."""

    permute: float
    view: float
    likeness: Likeness
    apart: tuple[tuple[int, int], ...] = ()
    """The pairs of orders that no one permute is between,"""
    further: float = 0.0
    """and what those cost besides."""

    def matrix(self) -> Matrix:
        order, sizes, sequence = (np.equal.outer(n, n) for n in zip(*self.likeness, strict=True))
        # Without a view, a permute keeps the sizes of the axes, and changes their sequence.
        matrix = np.where(order, self.view, self.permute + self.view * (~sizes | sequence))
        np.fill_diagonal(matrix, 0)
        if self.apart:
            orders = [number for number, _, _ in self.likeness]
            extra = np.zeros((max(orders) + 1,) * 2)
            extra[*zip(*self.apart, strict=True)] = self.further
            matrix += (extra + extra.T)[np.ix_(orders, orders)]
        return _bordered(matrix)


class Conversions:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.priced: set[int] = set()
        self.recomputes = True
        """Whether a value may be computed again to spare a conversion of several permutes."""
        self._given: dict[int, dict[int, Option]] = defaultdict(dict)
        """The graph's own, by the layout that they make and that they read."""
        for option in problem.given_conversions:
            if option.layout != option.operands[0]:
                self._given[option.layout].setdefault(option.operands[0], option)
        self._floors: dict[Hashable, tuple[float, float, float]] = {}
        self._chains: dict[tuple[int, int], Chain | None] = {}
        self._spelled: dict[Hashable, list[list[tuple[Signature, float]]]] = {}
        self._detours: dict[Type, Detours] = {}
        self._shortest: dict[int, tuple[dict[int, int], Matrix, Any]] = {}
        self._layouts: dict[int, list[int]] = defaultdict(list)

    def _type(self, value: int) -> Type:
        forms = self.problem.forms[value]
        constants = [form.signature.type for form in forms if form.signature.type.constant]
        return max(constants, key=lambda type: type.ahead, default=forms[0].signature.type)

    def _floor(self, value: int) -> tuple[float, float, float]:
        """The least that a permute of the value costs; the same with its bias; that of a view."""
        problem, type = self.problem, self._type(value)
        size = product(type.shape)
        key = size, type.dtype, type.device, type.is_free, type.sealed, problem.leaves.get(value)
        if key not in self._floors:
            sample = type.with_shape((size, 1))
            both = permute_signature(sample, (1, 0)), view_signature(sample, (size,))
            permute, view = [
                problem.weigh(s, min(problem.cost.floor(s), problem.penalty), value) for s in both
            ]
            self._floors[key] = permute[0], sum(permute), sum(view)
        return self._floors[key]

    def _is_priced(self, value: int) -> bool:
        return value in self.priced or not self.problem.cost.has_floors

    def estimate(self, value: int, layouts: Sequence[int]) -> Estimate | None:
        """`None` unless the value is estimated."""
        problem = self.problem
        if not self._converts(value) or self._is_priced(value):
            return None
        least, permute, view = self._floor(value)
        numbers: dict[Hashable, int] = {}
        likeness = []
        for eclass, shape in map(problem.layouts.__getitem__, layouts):
            sizes, sequence = _traits(shape)
            traits = eclass, sizes, sequence or (eclass, None)
            likeness.append(tuple([numbers.setdefault(trait, len(numbers)) for trait in traits]))
        orders = [order for order in numbers if type(order) is int]
        if len(orders) < 3 or not least:
            return Estimate(permute, view, tuple(likeness))
        pairs = itertools.combinations(orders, 2)
        apart = [(numbers[a], numbers[b]) for a, b in pairs if self._are_apart(value, a, b)]
        # Past that, the value had better be computed again, which an estimate leaves out.
        again = min([form.cost for form in problem.forms[value] if form.cost], default=0.0)
        further = min(least, max(again - least, 0.0)) if self.recomputes else least
        return Estimate(permute, view, tuple(likeness), tuple(apart), further * bool(apart))

    def _are_apart(self, value: int, start: int, end: int) -> bool:
        m = self._map(start, end)
        return m is None or len(m.atoms) > self.problem.ceiling(value)

    def _converts(self, value: int) -> bool:
        forms = self.problem.forms[value]
        return not self.problem.saturated.has_views and bool(
            forms and forms[0].signature.type.dtype
        )

    def prices(self, value: int, layouts: Sequence[int]) -> Matrix:
        if estimate := self.estimate(value, layouts):
            return estimate.matrix()
        if not self._converts(value):
            return _bordered(np.where(np.eye(len(layouts)), 0, math.inf))
        places, prices, _ = self._shortest_chains(value)
        rows = [places[layout] for layout in layouts]
        return _bordered(prices[np.ix_(rows, rows)])

    def is_cheaper(self, cost: float, value: int, sources: list[int], targets: list[int]) -> bool:
        """Whether a form that costs so much beats some conversion from these layouts to those."""
        if self._converts(value) and not self._is_priced(value):
            floor, _, view = self._floor(value)
            is_reordered = len({self.problem.layouts[one][0] for one in sources + targets}) > 1
            return cost < max(floor * is_reordered, view - _MOST_BIAS * self.problem.unit)
        layouts = list(dict.fromkeys(sources + targets))
        rows, columns = ([1 + layouts.index(one) for one in own] for own in (sources, targets))
        dearest = float(self.prices(value, layouts)[np.ix_(rows, columns)].max(initial=0))
        return cost < dearest - _MOST_BIAS * self.problem.unit

    def route(
        self, value: int, made: Sequence[int], wanted: Sequence[int], via: Mapping[int, int]
    ) -> Chain | None:
        """Conversions that give the wanted layouts. `via` may say from which layout to get one.

        `None` if there are none, or if they cost more than was estimated. The value is then priced.
        """
        if len(made) == len(wanted) == 1 and wanted[0] in self._given:
            step = self._given[wanted[0]].get(made[0])
            if step and not step.cost:
                return [step]
        had, steps = dict.fromkeys(made), []
        orders = {self.problem.layouts[layout][0] for layout in had}
        missing = [layout for layout in wanted if layout not in had]
        for layout in missing:
            # It may come by way of a layout that nothing else reads.
            if (source := via.get(layout, layout)) not in had and source not in missing:
                missing.append(source)
        permutes = len({self.problem.layouts[layout][0] for layout in missing} - orders)
        while missing:
            pairs = [(s, t) for t in missing for s in had if via.get(t, s) == s]
            chains = [chain for pair in pairs if (chain := self._chain(value, *pair))]
            if not chains:
                break
            for step in chains[0] if len(chains) == 1 else min(chains, key=_weight):
                if step.layout not in had:
                    had[step.layout] = None
                    steps.append(step)
            missing = [layout for layout in missing if layout not in had]
        if not self._is_priced(value):
            cost = math.inf if missing else sum([step.cost for step in steps])
            if cost and cost > permutes * self._floor(value)[0] * (1 + 1e-12):
                self.priced.add(value)
                return None
        return None if missing else steps

    def _chain(self, value: int, source: int, target: int) -> Chain | None:
        # A layout that an earlier chain only passed through has no place among the shortest ones.
        if not self._is_priced(value) or source >= self.problem.named_count:
            return self._direct(source, target)
        places, prices, hops = self._shortest_chains(value)
        if prices[places[source], places[target]] == math.inf:
            return None
        chain: Chain = []
        while source != target:
            start, source = source, self._layouts[value][hops[places[source], places[target]]]
            chain += self._direct(start, source) or ()
        return chain

    def _shortest_chains(self, value: int) -> tuple[dict[int, int], Matrix, Any]:
        """The place of each layout; and for each two, their price and the first step's place."""
        if not self._layouts:
            for layout in range(self.problem.named_count):
                self._layouts[self.problem.value[layout]].append(layout)
        if value not in self._shortest:
            layouts = self._layouts[value]
            prices = np.array(
                [[_weight(self._direct(s, t)) if s != t else 0 for t in layouts] for s in layouts],
                float,
            )
            hops = np.tile(np.arange(len(layouts)), (len(layouts), 1))
            for middle in range(len(layouts)):
                detour = prices[:, middle, None] + prices[middle]
                hops = np.where(detour < prices, hops[:, middle, None], hops)
                prices = np.minimum(prices, detour)
            self._shortest[value] = {layout: i for i, layout in enumerate(layouts)}, prices, hops
        return self._shortest[value]

    def _direct(self, source: int, target: int) -> Chain | None:
        """The cheapest way that passes through no other layout of the value."""
        if (source, target) not in self._chains:
            given = self._given[target].get(source) if target in self._given else None
            if given is not None and self._is_unbeatable(given):
                self._chains[source, target] = [given]
            else:
                found = [*self._given_chain(source, target), *self._spell(source, target)]
                self._chains[source, target] = min(found, key=_weight, default=None)
        return self._chains[source, target]

    def _is_unbeatable(self, step: Option) -> bool:
        layouts, value = self.problem.layouts, self.problem.value[step.layout]
        is_reordered = layouts[step.layout][0] != layouts[step.operands[0]][0]
        return not step.cost or (is_reordered and step.cost <= self._floor(value)[0])

    def _given_chain(self, source: int, target: int) -> list[Chain]:
        chain: Chain = []
        while len(chain) < 3 and (into := self._given.get(target)):
            chain.insert(0, into.get(source) or next(iter(into.values())))
            if (target := chain[0].operands[0]) == source:
                return [chain]
        return []

    def _spell(self, source: int, target: int) -> Iterable[Chain]:
        problem, value = self.problem, self.problem.value[source]
        (start, shape), (end, wanted) = problem.layouts[source], problem.layouts[target]
        if (m := self._map(start, end)) is None:
            return
        key = self._type(value).with_shape(shape), m, wanted
        if key not in self._spelled:
            ways = [*spellings(*key), *self._detour(*key)]
            if m.atoms and all(math.inf in map(problem.cost, steps) for steps in ways):
                ways += self._stepwise(*key)
            self._spelled[key] = [[(s, problem.cost(s)) for s in steps] for steps in ways]
        ceiling = max(problem.ceiling(value), len(shape), len(wanted))
        for steps in self._spelled[key]:
            chain, eclass, operand = [], start, source
            permutes = [signature for signature, _ in steps if signature.op.name == PERMUTE]
            for signature, cost in steps:
                if cost == math.inf or len(signature.type.shape) > ceiling:
                    break
                if signature.op.name == PERMUTE:
                    is_last = signature is permutes[-1]
                    eclass = end if is_last else problem.waypoint(eclass, signature)
                layout = problem.layout(eclass, signature.type.shape)
                step = self._given[layout].get(operand) if layout in self._given else None
                if step is None or step.signature.op != signature.op:
                    rules = problem.makers.get(eclass) or problem.makers.get(start) or ("",)
                    step = Option(
                        layout,
                        (operand,),
                        *problem.weigh(signature, cost, value),
                        signature,
                        NEW,
                        rules,
                    )
                chain.append(step)
                operand = layout
            else:
                yield chain

    def _detour(self, source: Type, m: IndexMap, target: Shape) -> Iterable[list[Signature]]:
        most = self.problem.cost.target.permutes
        if most > 1 and m.atoms and not source.is_free:
            yield spelled(source, self._detours_of(source).cheapest(m, most).steps, target)

    def _stepwise(self, source: Type, m: IndexMap, target: Shape) -> Iterable[list[Signature]]:
        # This asks for thousands of prices, and each may be a run of the target's compiler.
        if self.problem.cost.target.permutes > 1 and not self.has_forbidden:
            return
        if steps := self._detours_of(source).allowed(m):
            yield spelled(source, steps, target)

    @functools.cached_property
    def has_forbidden(self) -> bool:
        """Of the graph as it was given."""
        return math.inf in self.problem.given_costs

    def _detours_of(self, source: Type) -> Detours:
        cost = self.problem.cost
        flat = source.with_shape((product(source.shape),))
        if flat not in self._detours:
            self._detours[flat] = Detours(
                flat.shape[0], lambda shape, p: cost(permute_signature(flat.with_shape(shape), p))
            )
        return self._detours[flat]

    def _map(self, start: int, end: int) -> IndexMap | None:
        """Two e-classes of a value are neighbours, or else mostly have an anchor in common."""
        edges = self.problem.edges
        if start == end or end in edges[start]:
            return IDENTITY if start == end else edges[start][end]
        through = (
            then(m, edges[middle][end])
            for middle, m in edges[start].items()
            if end in edges[middle]
        )
        return next((m for m in through if m is not None and m.atoms), None)


@functools.lru_cache(maxsize=1 << 12)
def _traits(shape: Shape) -> tuple[Hashable, Shape]:
    """Its sizes, and their sequence. That says nothing where two are equal, and is then empty."""
    long = tuple([size for size in shape if size != 1])
    return frozenset(Counter(shape).items()), long if len(set(long)) == len(long) else ()


def _weight(chain: Chain | None) -> float:
    return math.inf if chain is None else sum([step.cost + step.bias for step in chain])


def _bordered(prices: Matrix) -> Matrix:
    matrix = np.zeros((len(prices) + 1,) * 2)
    matrix[0, 1:], matrix[1:, 1:] = math.inf, prices
    return matrix

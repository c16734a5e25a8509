"""An e-graph as extraction sees it: values, their layouts, and the forms that compute them.

A *layout* is an e-class in one shape. The layouts that views and permutes lead to from each other
are one *value*, and a *form* is any other e-node. Conversions are no part of the problem: their
price follows from the forms that are chosen.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from rewrite_engine.extract.costs import CostModel
from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import MOVED, Signature, record
from rewrite_engine.layouts.index_maps import IndexMap, inverted
from rewrite_engine.layouts.spelling import rearranges
from rewrite_engine.search.saturated import ENode, Saturated

NEW = -1
"""The position in the graph of a node that it does not have."""

_BIAS_SHARE = 2.0**-16
"""A unit of bias, as a share of the smallest real cost."""
_NOVELTY = 1.25
"""Of two equal choices, the one that the graph came with wins."""
_UNSTORED = 64.0
"""A costly conversion of a constant that folding cannot do is put off to the stored tensor."""


class Option(NamedTuple):
    """One way to compute a layout. `bias` only breaks ties: it is far below any real cost."""

    layout: int
    operands: tuple[int, ...]
    cost: float
    bias: float
    signature: Signature
    position: int
    rules: tuple[str, ...] = ()


class Problem:
    def __init__(
        self, saturated: Saturated, cost: CostModel, conversions: Collection[str], rank_limit: int
    ) -> None:
        self.saturated = saturated
        self.cost = cost
        self.conversions = conversions
        self.rank_limit = rank_limit
        self.layouts: list[tuple[int, Shape]] = []
        self.value: list[int] = []
        """By layout. The graph's values are numbered in its order."""
        self.edges: dict[int, dict[int, IndexMap]] = defaultdict(dict)
        """From each e-class to its neighbours."""
        self.makers: dict[int, tuple[str, ...]] = {}
        """By e-class: the rules that made an edge to it."""
        self.forms: dict[int, list[Option]] = defaultdict(list)
        """By value, those of the graph first."""
        self.stored: set[int] = set()
        """The values that are constants, and need no computing."""
        self.ceilings: dict[int, int] = {}
        """The values that the graph's forms have in a rank past the limit, and that rank."""
        self._numbers: dict[tuple[int, Shape], int] = {}
        signatures, given = saturated.signatures, set(saturated.given)
        is_form = [saturated.has_views or not rearranges(s.op) for s in signatures]
        made = sorted(
            node for node in saturated.nodes if is_form[node.signature] and node not in given
        )
        self._value_of = self._join_values([*saturated.given, *made])
        numbers = dict.fromkeys([node.signature for node in (*saturated.given, *made)])
        self._costs = {number: cost(signatures[number]) for number in numbers}
        least = min([c for c in self._costs.values() if 0 < c < math.inf], default=1.0)
        self.unit = _BIAS_SHARE * least
        own = [self._costs[node.signature] for node in saturated.given]
        self.penalty = 1e3 * max(sum([c for c in own if c < math.inf]), least)
        """What a forbidden node costs that must stay. Any other cost weighs less."""
        self.given = self._given_options(is_form)
        """For each node of the graph."""
        self.given_count = len(self.layouts)
        self.roots = [self.given[output].layout for output in saturated.graph.outputs]
        self._add_new_forms(made)
        self.named_count = len(self.layouts)
        """Of the layouts that the graph or a form names. Conversions add those on their way."""

    def _join_values(self, nodes: list[ENode]) -> dict[int, int]:
        """For each e-class, its value."""
        saturated, signatures = self.saturated, self.saturated.signatures
        for number, children, eclass in saturated.nodes if saturated.maps else ():
            if (m := saturated.maps.get(number)) and eclass != children[0]:
                self.edges[children[0]][eclass] = m
                if number in saturated.makers:
                    self.makers[eclass] = saturated.makers[number]
                self.edges[eclass].setdefault(children[0], inverted(m))
        value_of = components([node.eclass for node in nodes], self.edges)
        # The forms of an op with several results are one value too, with no conversions.
        alike: dict[int, dict[int, None]] = defaultdict(dict)
        first: dict[tuple[int, str], int] = {}
        tuples = {
            n.eclass: signatures[n.signature].op
            for n in nodes
            if signatures[n.signature].type.items
        }
        for _, children, eclass in nodes if tuples else ():
            if len(children) == 1 and (op := tuples.get(children[0])):
                whole = first.setdefault((value_of[eclass], op.name), children[0])
                if MOVED in op.notes:
                    alike[whole][children[0]] = alike[children[0]][whole] = None
        if not alike:
            return value_of
        return components([node.eclass for node in nodes], {**self.edges, **alike})

    def layout(self, eclass: int, shape: Shape) -> int:
        number = self._numbers.setdefault((eclass, shape), len(self.layouts))
        if number == len(self.layouts):
            self.layouts.append((eclass, shape))
            self.value.append(self._value_of[eclass])
        return number

    def _given_options(self, is_form: list[bool]) -> list[Option]:
        saturated, options, seen = self.saturated, [], set()
        layouts: list[int] = []
        for position, (node, enode) in enumerate(
            zip(saturated.graph.nodes, saturated.given, strict=True)
        ):
            layouts.append(layout := self.layout(enode.eclass, node.type.shape))
            signature, value = saturated.signatures[enode.signature], self.value[layout]
            if node.type.stored:
                self.stored.add(value)
            cost, bias = self.weigh(signature, self._costs[enode.signature], value)
            if cost > self.penalty or (saturated.replaced and enode in saturated.replaced):
                cost = self.penalty
            operands = tuple(map(layouts.__getitem__, node.inputs))
            option = record(
                Option, (layout, operands, cost, bias / _NOVELTY, signature, position, node.rules)
            )
            options.append(option)
            if is_form[enode.signature] and enode not in seen:
                seen.add(enode)
                self.forms[value].append(option)
                for port in (layout, *operands) if layout not in operands else ():
                    if (rank := len(self.layouts[port][1])) > self.rank_limit:
                        self.ceilings[self.value[port]] = max(rank, self.ceiling(self.value[port]))
        return options

    def _add_new_forms(self, made: list[ENode]) -> None:
        saturated, given_values = self.saturated, set(self.value)
        for node in made:
            number, children, eclass = node
            _, types, type = signature = saturated.signatures[number]
            layout = self.layout(eclass, type.shape)
            operands = tuple(map(self.layout, children, [operand.shape for operand in types]))
            cost, bias = self.weigh(signature, self._costs[number], value := self.value[layout])
            cost = self.penalty if saturated.replaced and node in saturated.replaced else cost
            if value not in given_values and len(type.shape) > self.rank_limit:
                self.ceilings[value] = max([self.ceiling(value), *[len(t.shape) for t in types]])
            if cost < math.inf and not any(map(self._is_too_high, (layout, *operands))):
                rules = saturated.makers.get(number, ("",))
                self.forms[value].append(
                    record(Option, (layout, operands, cost, bias, signature, NEW, rules))
                )

    def _is_too_high(self, layout: int) -> bool:
        rank = len(self.layouts[layout][1])
        is_new = layout >= self.given_count
        return rank > self.rank_limit and is_new and rank > self.ceiling(self.value[layout])

    def ceiling(self, value: int) -> int:
        """The highest rank that a value may take."""
        return self.ceilings.get(value, self.rank_limit)

    def weigh(self, signature: Signature, cost: float, value: int) -> tuple[float, float]:
        """The cost and the bias of a new node."""
        op, operands, type = signature
        if op.name not in self.conversions or len(operands) != 1:
            return cost, _NOVELTY * self.unit
        if type.constant and value in self.stored:
            return cost, _NOVELTY * self.unit / 2
        if type.constant:
            live = [t._replace(constant=False) for t in (*operands, type)]
            cost = _UNSTORED * self.unit if self.cost(Signature(op, (live[0],), live[1])) else cost
        # A conversion on a narrower type is preferred even where it is free.
        return cost, _NOVELTY * self.unit * (4 + type.dtype.itemsize)


def components(vertices: list[int], neighbours: Mapping[int, Collection[int]]) -> dict[int, int]:
    """A number for each connected component, in the order of their first vertices."""
    found: dict[int, int] = {}
    numbers = itertools.count()
    for start in vertices:
        if start not in found:
            found[start] = number = next(numbers)
            reached = [start]
            for vertex in reached:
                for other in neighbours.get(vertex, ()):
                    if other not in found:
                        found[other] = number
                        reached.append(other)
    return found

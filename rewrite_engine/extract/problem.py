"""An e-graph as extraction sees it: values, their layouts, and the forms that compute them.

A *layout* is an e-class in one shape. The layouts that views and permutes lead to from each other
are one *value*, and a *form* is any other e-node. Conversions are no part of the problem: their
price follows from the forms that are chosen.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from rewrite_engine.extract.costs import CostModel, default_cost
from rewrite_engine.ir.sizes import Shape
from rewrite_engine.ir.terms import MOVED, OPAQUE, Signature, record
from rewrite_engine.layouts.index_maps import IndexMap, inverted
from rewrite_engine.layouts.spelling import map_of, rearranges
from rewrite_engine.search.saturated import ENode, Saturated

NEW = -1
"""The position in the graph of a node that it does not have."""

_SIGNATURE = operator.itemgetter(0)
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
        self.edges: dict[int, dict[int, IndexMap]] = defaultdict(dict)
        """From each e-class to its neighbours."""
        self.makers: dict[int, tuple[str, ...]] = {}
        """By e-class: the rules that made an edge to it."""
        self.forms: dict[int, list[Option]] = defaultdict(list)
        """By value, those of the graph first."""
        self.leaves: dict[int, bool] = {}
        """The values that no op computes, and whether each can be stored in any layout."""
        self.ceilings: dict[int, int] = {}
        """The values that the graph's forms have in a rank past the limit, and that rank."""
        self.given_conversions: list[Option] = []
        """The graph's views and permutes, and the other conversions that rules show to be such."""
        self._waypoints: dict[tuple[int, IndexMap], int] = {}
        signatures, given = saturated.signatures, saturated.given
        is_form = [saturated.has_views or not rearranges(op) for op, _, _ in signatures]
        made = sorted([node for node in saturated.made if is_form[node[0]]])
        self._value_of = self._join_values(given + made)
        self._costs = {n: cost(signatures[n]) for n in set(map(_SIGNATURE, given + made))}
        least = min([c for c in self._costs.values() if 0 < c < math.inf], default=1.0)
        self.unit = _BIAS_SHARE * least
        self.given_costs = list(map(self._costs.__getitem__, map(_SIGNATURE, given)))
        # What takes a forbidden node's place may cost more than all the rest of the graph.
        forbidden = [signatures[n[0]] for n in given if self._costs[n[0]] == math.inf]
        guesses = [guess for s in forbidden for guess in (cost.floor(s), default_cost(s))]
        stand_ins = sum(filter(math.isfinite, guesses))
        self.penalty = 1e3 * max(sum(filter(math.isfinite, self.given_costs)), stand_ins, least)
        """What a forbidden node costs that must stay. Any other cost weighs less."""
        layouts = [(node[2], signatures[node[0]][2][0]) for node in given]
        self.layouts = list(dict.fromkeys(layouts))
        self.value = [self._value_of[eclass] for eclass, _ in self.layouts]
        """By layout. The graph's values are numbered in its order."""
        self._numbers = dict(zip(self.layouts, itertools.count()))
        self.given_count = len(self.layouts)
        self.given = self._given_options(list(map(self._numbers.__getitem__, layouts)), is_form)
        """For each node of the graph."""
        self.roots = [self.given[output].layout for output in saturated.graph.outputs]
        self._add_new_forms(made)
        self.named_count = len(self.layouts)
        """Of the layouts that the graph or a form names. Conversions add those on their way."""

    def _join_values(self, nodes: list[ENode]) -> dict[int, int]:
        """For each e-class, its value."""
        saturated, signatures = self.saturated, self.saturated.signatures
        for number, children, eclass in saturated.edges:
            if eclass != children[0]:
                m = saturated.maps[number]
                self.edges[children[0]][eclass] = m
                if number in saturated.makers:
                    self.makers[eclass] = saturated.makers[number]
                self.edges[eclass].setdefault(children[0], inverted(m))
        value_of = components([node.eclass for node in nodes], self.edges)
        # The forms of an op with several results are one value too, with no conversions.
        alike: dict[int, dict[int, None]] = defaultdict(dict)
        first: dict[tuple[int, str], int] = {}
        several = {number for number, s in enumerate(signatures) if s.type.items}
        tuples = {n[2]: signatures[n[0]].op for n in nodes if n[0] in several} if several else {}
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

    def waypoint(self, eclass: int, permute: Signature) -> int:
        """A number for an order that a conversion only passes through. No e-class has it."""
        key = eclass, map_of(permute.op, permute.operands[0])
        number = self._waypoints.setdefault(key, -1 - len(self._waypoints))
        self._value_of[number] = self._value_of[eclass]
        return number

    def _given_options(self, layouts: list[int], is_form: list[bool]) -> list[Option]:
        saturated, options, seen = self.saturated, [], set()
        signatures, replaced, forms = saturated.signatures, saturated.replaced, self.forms
        columns = saturated.graph.nodes, saturated.given, layouts, self.given_costs
        for position, (node, enode, layout, cost) in enumerate(zip(*columns, strict=True)):
            signature, value, bias = signatures[enode[0]], self.value[layout], self.unit
            if node.op.name in self.conversions:
                cost, bias = self.weigh(signature, cost, value)
                bias /= _NOVELTY
            elif not node.inputs and node.op.variant == OPAQUE:
                self.leaves[value] = node.type.stored and node.type.is_free
            if cost > self.penalty or (replaced and enode in replaced):
                cost = self.penalty
            operands = tuple(map(layouts.__getitem__, node.inputs)) if node.inputs else ()
            option = record(Option, (layout, operands, cost, bias, signature, position, node.rules))
            options.append(option)
            if not is_form[enode[0]] or (
                node.op.name in self.conversions
                and not saturated.has_views
                and [self.value[operand] for operand in operands] == [value]
            ):
                self.given_conversions.append(option)
            elif enode not in seen:
                seen.add(enode)
                forms[value].append(option)
        if high := {n for n, (_, shape) in enumerate(self.layouts) if len(shape) > self.rank_limit}:
            for form in itertools.chain.from_iterable(forms.values()):
                if form.layout not in form.operands:
                    for port in high.intersection((form.layout, *form.operands)):
                        rank, value = len(self.layouts[port][1]), self.value[port]
                        self.ceilings[value] = max(rank, self.ceiling(value))
        return options

    def _add_new_forms(self, made: list[ENode]) -> None:
        saturated, given_values = self.saturated, set(self.value)
        for node in made:
            number, children, eclass = node
            _, types, type = signature = saturated.signatures[number]
            layout = self.layout(eclass, type.shape)
            shapes = [operand.shape for operand in types]
            operands = tuple(map(self.layout, children, shapes))
            is_high = max(map(len, (type.shape, *shapes))) > self.rank_limit
            cost, bias = self.weigh(signature, self._costs[number], value := self.value[layout])
            cost = self.penalty if saturated.replaced and node in saturated.replaced else cost
            if value not in given_values and len(type.shape) > self.rank_limit:
                self.ceilings[value] = max([self.ceiling(value), *[len(t.shape) for t in types]])
            if cost < math.inf and not (
                is_high and any(map(self._is_too_high, (layout, *operands)))
            ):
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
        if type.constant and self.leaves.get(value):
            return cost, _NOVELTY * self.unit / 2
        if type.is_free:
            live = [t._replace(constant=False) for t in (*operands, type)]
            cost = _UNSTORED * self.unit if self.cost(Signature(op, (live[0],), live[1])) else cost
        # Even a free conversion is best on a narrow type, and off an input, which may need a copy.
        return cost, _NOVELTY * self.unit * (4 + type.dtype.itemsize + (value in self.leaves) / 8)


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

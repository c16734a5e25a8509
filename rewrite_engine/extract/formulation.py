"""The extraction problem as an integer program.

Each producer has a variable. A value is *relaxed* at first: it pays once for each layout that is
asked of it and not produced, at the price of the cheapest conversion into that layout. That is a
lower bound, admits no cycle of conversions, and is exact when any layout is one step from any
other. An *explicit* value has a variable for each conversion instead, and cycles are cut off as
solutions show them.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Container, Hashable, Iterable, Iterator
from typing import NamedTuple

from rewrite_engine.extract.ilp import ONE, Program
from rewrite_engine.extract.problem import Structure

MANY_LAYOUTS = 16
"""Past this, computing a value twice and chaining its conversions are too dear to weigh exactly."""
_WIDEST_CUT = 64


class Cut(NamedTuple):
    """If `target` is computed, something computes one of `layouts` from outside them."""

    layouts: frozenset[int]
    target: int


class Formulation:
    def __init__(self, structure: Structure, explicit: Collection[int]) -> None:
        self.structure = structure
        self.options = structure.problem.options
        self.explicit = explicit
        self.program = Program()
        self.is_restricted = False
        """Whether, to stay tractable, it rules out choices that might be the best."""
        self.variables: dict[int, int] = {}
        self.by_class: dict[int, list[int]] = defaultdict(list)
        """Variables of the options that compute an e-class."""
        self.by_layout: dict[int, list[int]] = defaultdict(list)
        """The options with variables that compute a layout."""
        self.asked: dict[int, dict[int, int | None]] = defaultdict(dict)
        """By value: the layouts that something reads, each with its e-class if there is but one."""
        self._settled: set[int] = set()
        """The e-classes that every solution computes, and in one way."""
        self._given = set(structure.problem.given)
        self._surcharges: dict[Hashable, int] = {}
        self._sources: dict[int, list[int]] = {}

        readers = [self.options[i].children for ids in structure.producers.values() for i in ids]
        for eclass in dict.fromkeys(itertools.chain(structure.problem.roots, *readers)):
            asked, layout = self.asked[structure.value[eclass]], structure.layout[eclass]
            asked[layout] = None if layout in asked else eclass
        rivals = [group for value in structure.producers for group in self._add_value(value)]
        for target, arcs in structure.arcs.items() if explicit else ():
            for index in arcs.values():
                if structure.value[self.options[index].eclass] in explicit:
                    rivals.append([self._add_variable(index, target)])
        for region in structure.required & structure.cyclic:
            self.program.covers(self._of(structure.entries[region]), [ONE])
        self._add_demands({ONE: structure.problem.roots})
        for group in rivals:
            self._add_demands({self.variables[i]: self.options[i].children for i in group})

    def _of(self, indices: Iterable[int]) -> list[int]:
        return list(map(self.variables.__getitem__, indices))

    def _add_variable(self, index: int, layout: int, paid: float = 0.0) -> int:
        option = self.options[index]
        self.variables[index] = self.program.variable(
            option.cost + option.bias - paid, index in self._given or option.is_conversion
        )
        self.by_class[option.eclass].append(self.variables[index])
        self.by_layout[layout].append(index)
        return index

    def _add_value(self, value: int) -> list[list[int]]:
        """Adds the value's producers. Returns them in sets of which one at most is chosen."""
        structure, options = self.structure, self.options
        producers = structure.producers[value]
        region = structure.region[value]
        is_required = region in structure.required and region not in structure.cyclic
        if is_required and len(producers) == 1:
            option = options[producers[0]]
            self.program.offset += option.cost + option.bias
            self.variables[producers[0]] = ONE
            self._settled.add(option.eclass)
            self.by_layout[structure.layout[option.eclass]].append(producers[0])
            return [producers] if option.children else []
        layouts = [structure.layout[options[index].eclass] for index in producers]
        cheapest = min(options[index].cost for index in producers)
        is_computed_once = region not in structure.cyclic and (
            len(producers) == 1 or self._dearest_conversion(value, set(layouts)) <= cheapest
        )
        if (
            not is_computed_once
            and region not in structure.cyclic
            and len(set(layouts)) > MANY_LAYOUTS
        ):
            is_computed_once = self.is_restricted = True
        # What every choice pays stays out of the solver, whose precision is relative.
        paid = cheapest if is_required and is_computed_once else 0.0
        self.program.offset += paid
        by_layout = defaultdict(list)
        for index, layout in zip(producers, layouts, strict=True):
            by_layout[layout].append(self._add_variable(index, layout, paid))
        if is_required:
            self.program.covers(self._of(producers), [ONE], exactly=is_computed_once)
        return [producers] if is_computed_once else list(by_layout.values())

    def _dearest_conversion(self, value: int, produced: set[int]) -> float:
        """Computing a value a second time pays only if converting it can cost more."""
        dearest = 0.0
        for target in self.asked[value]:
            arcs = self.structure.arcs.get(target, {})
            for source in produced - {target}:
                if source not in arcs:
                    return math.inf
                option = self.options[arcs[source]]
                # Between constants, which cost nothing, the biases decide.
                dearest = max(dearest, option.cost or option.bias)
        return dearest

    def _add_demands(self, readers: dict[int, Iterable[int]]) -> None:
        """Whichever one of these variables is chosen, the e-classes that it reads are there."""
        structure, covers = self.structure, self.program.covers
        of_class: dict[int, dict[int, None]] = {}
        for variable, children in readers.items():
            for eclass in children:
                if eclass not in self._settled:
                    of_class.setdefault(eclass, {})[variable] = None
        if not of_class:
            return
        of_layout: dict[tuple[int, int], dict[int, None]] = {}
        for eclass, demand in of_class.items():
            of_layout.setdefault((structure.value[eclass], structure.layout[eclass]), {}).update(
                demand
            )
            if not self._is_whole_layout(eclass) and (bias := self._bias_into(eclass)):
                supply = self.by_class.get(eclass, ())
                covers([self._surcharge(eclass, bias), *supply], [*demand])
        of_value: dict[int, dict[int, None]] = {}
        for (value, layout), demand in of_layout.items():
            self._add_layout_demand(value, layout, [*demand])
            region = structure.region[value]
            if region in structure.cyclic or region not in structure.required:
                of_value.setdefault(value, {}).update(demand)
        for value, demand in of_value.items():
            covers(self._of(structure.producers[value]), [*demand])
            region = structure.region[value]
            if region in structure.cyclic and region not in structure.required:
                covers(self._of(structure.entries[region]), [*demand])

    def _is_whole_layout(self, eclass: int) -> bool:
        """Whether one surcharge serves the e-class and its layout, as they are needed alike."""
        value, layout = self.structure.value[eclass], self.structure.layout[eclass]
        return (
            value not in self.explicit
            and self.asked[value][layout] == eclass
            and len(self.by_class.get(eclass, ())) == len(self.by_layout.get(layout, ()))
        )

    def _bias_into(self, eclass: int) -> float:
        into = self.structure.conversions_into.get(eclass)
        return min([self.options[index].bias for index in into]) if into else 0.0

    def _surcharge(self, key: Hashable, price: float) -> int:
        if key not in self._surcharges:
            self._surcharges[key] = self.program.variable(price)
        return self._surcharges[key]

    def _add_layout_demand(self, value: int, layout: int, demand: list[int]) -> None:
        supply = self._of(self.by_layout.get(layout, ()))
        producers = self.structure.producers[value]
        if value in self.explicit:
            self.program.covers(supply, demand)
        elif len(supply) < len(producers):
            arcs = self.structure.arcs.get(layout)
            price = min([self.options[index].cost for index in arcs.values()]) if arcs else 0.0
            if (eclass := self.asked[value][layout]) is not None and self._is_whole_layout(eclass):
                price += self._bias_into(eclass)
            if price:
                self.program.covers([self._surcharge(("layout", layout), price), *supply], demand)
            if len(sources := self._producers_that_reach(layout)) < len(producers):
                self.program.covers(sources, demand)

    def _producers_that_reach(self, layout: int) -> list[int]:
        if layout not in self._sources:
            reached = [layout]
            for target in reached:
                reached += [s for s in self.structure.arcs.get(target, ()) if s not in reached]
            found = [index for source in reached for index in self.by_layout.get(source, ())]
            self._sources[layout] = self._of(found)
        return self._sources[layout]

    def add_cut(self, cut: Cut) -> None:
        entering, inner = [], []
        for layout in cut.layouts:
            for index in self.by_layout[layout]:
                children = self.options[index].children
                if not any(self.structure.layout[child] in cut.layouts for child in children):
                    entering += [index] * (layout != cut.target)
                elif layout == cut.target:
                    inner.append(index)
        self.program.covers(self._of(entering), self._of(inner))

    def cuts(self, target: int, chosen: Container[int], based: Container[int]) -> Iterator[Cut]:
        """Cuts around a layout that the chosen options compute only from a cycle.

        The first rules out that cycle. The next-cheapest cycles would then each take a solve of
        their own, so the set grows by its cheapest way in until it meets a layout with a basis.
        """
        structure, options = self.structure, self.options
        region = structure.region[structure.value[options[self.by_layout[target][0]].eclass]]
        inside: dict[int, None] = {}
        queue, level = [(0.0, target)], 0.0
        while queue:
            distance, layout = heapq.heappop(queue)
            if layout in inside:
                continue
            if distance > level:
                yield Cut(frozenset(inside), target)
                level = distance
            if layout in based or (level and len(inside) > _WIDEST_CUT):
                return
            inside[layout] = None
            for index in self.by_layout[layout]:
                _, children, cost, bias, _ = options[index]
                step = 0.0 if index in chosen else cost or bias
                near = [
                    structure.layout[c]
                    for c in children
                    if structure.region[structure.value[c]] == region
                ]
                for source in [s for s in near if s not in based] or near:
                    heapq.heappush(queue, (distance + step, source))
        yield Cut(frozenset(inside), target)

"""The choice of forms as an integer program, for the parts that dynamic programming cannot take.

Each form has a variable, and so has each conversion into a layout that is read. Cycles are cut off
as solutions show them.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping
from typing import NamedTuple

from rewrite_engine.extract.choices import Solution
from rewrite_engine.extract.conversions import Conversions
from rewrite_engine.extract.ilp import ONE, Program
from rewrite_engine.extract.problem import Option
from rewrite_engine.extract.structure import Structure

_WIDEST_CUT = 64


class _Step(NamedTuple):
    """A form or a conversion among the values that may need themselves."""

    variable: int
    layout: int
    operands: list[int]


def solve_part(
    structure: Structure,
    conversions: Conversions,
    values: list[int],
    repeated: Container[int],
    needed: Mapping[int, Collection[int]],
    deadline: float,
) -> Solution:
    """The `repeated` values may be computed twice or more. The `needed` layouts are read anyway."""
    part = _Part(structure, conversions)
    for number in values:
        part.add_forms(number, number in repeated)
    for number in dict.fromkeys([*values, *part.readers]):
        part.add_conversions(number, needed.get(number, ()))
    floor = 0.0
    while True:
        chosen, cost, bound = part.program.solve(structure.problem.unit, deadline)
        floor = max(floor, bound)
        if chosen is None:
            return Solution(slack=math.inf, ran_out_of_time=True)
        if not part.cut_cycles(chosen):
            break
    forms = {
        n: [form for variable, form in part.forms[n].items() if variable in chosen] for n in values
    }
    via = dict([part.arcs[variable] for variable in chosen & part.arcs.keys()])
    return Solution(forms, via, cost - floor, ran_out_of_time=cost > floor)


class _Part:
    def __init__(self, structure: Structure, conversions: Conversions) -> None:
        self.structure = structure
        self.conversions = conversions
        self.program = Program()
        self.forms: dict[int, dict[int, Option]] = {}
        """By value and variable."""
        self.readers: dict[int, dict[int, list[list[int]]]] = defaultdict(lambda: defaultdict(list))
        """By value and layout: sets of variables, of each of which one at most is chosen."""
        self.steps: dict[int, list[_Step]] = defaultdict(list)
        """By layout."""
        self.arcs: dict[int, tuple[int, int]] = {}
        """By variable: a layout of a cyclic value, and the one that it is converted from."""
        self._askers: dict[int, list[list[int]]] = defaultdict(list)
        """As `readers`, in any layout."""

    def add_forms(self, number: int, is_repeated: bool) -> None:
        structure, options = self.structure, self.structure.options(number)
        is_required, is_cyclic = number in structure.required, number in structure.cyclic
        is_tuple = any(form.signature.type.items for form in options[:1])
        is_once = not (is_repeated or is_cyclic or is_tuple)
        # What every choice pays stays out of the solver, whose precision is relative.
        paid = min([form.cost for form in options]) if is_required and is_once else 0.0
        forms = self.forms[number] = {
            self.program.variable(f.cost + f.bias - paid): f for f in options
        }
        if is_required:
            self.program.covers(self._first(number), [ONE], exactly=is_once)
        rivals = defaultdict(list)
        for variable, form in forms.items():
            rivals[is_once or (form.layout,)].append(variable)
            if is_cyclic:
                cycle = structure.cyclic[number]
                inside = [
                    o for o in form.operands if structure.cyclic.get(structure.value[o]) == cycle
                ]
                self.steps[form.layout].append(_Step(variable, form.layout, inside))
        for variables in rivals.values():
            by_layout, by_value = defaultdict(list), defaultdict(list)
            for variable in variables:
                for operand in dict.fromkeys(forms[variable].operands):
                    by_layout[operand].append(variable)
                for other in dict.fromkeys(
                    map(structure.value.__getitem__, forms[variable].operands)
                ):
                    by_value[other].append(variable)
            for operand, own in by_layout.items():
                self.readers[structure.value[operand]][operand].append(own)
            for other, own in by_value.items():
                self._askers[other].append(own)

    def _first(self, number: int) -> list[int]:
        """The variables of the forms that do not need the value itself."""
        return list(self.forms[number])[: len(self.structure.forms[number])]

    def add_conversions(self, number: int, needed: Collection[int]) -> None:
        structure, program = self.structure, self.program
        if number in self.forms:
            forms = self.forms[number]
            for askers in self._askers[number] if number not in structure.required else ():
                program.covers(self._first(number), askers)
        elif number in structure.required and len(structure.options(number)) == 1:
            forms = {ONE: structure.forms[number][0]}
        else:
            return  # All forms read it alike, which leaves it to another part.
        made = defaultdict(list)
        for variable, form in forms.items():
            made[form.layout].append(variable)
        readers = {**self.readers.get(number, {}), **{layout: [[ONE]] for layout in needed}}
        place = {layout: 1 + i for i, layout in enumerate(dict.fromkeys([*made, *readers]))}
        prices = self.conversions.prices(number, list(place))
        order_of = {layout: structure.problem.layouts[layout][0] for layout in place}
        supplies: dict[int, list[int]] = {}
        for target, demands in readers.items():
            supply = list(made.get(target, ()))
            alike = {s: own for s, own in supplies.items() if order_of[s] == order_of[target]}
            # Conversions of one price share a variable, unless one of them may close a cycle.
            groups: dict[tuple[float, int], list[int]] = defaultdict(list)
            for source, variables in (made | alike).items():
                price = prices[place[source], place[target]]
                if source != target and price < math.inf:
                    groups[price, source if number in structure.cyclic else -1] += variables
            for (price, source), variables in groups.items():
                supply.append(variable := program.variable(price))
                program.covers(variables, [variable])
                if number in structure.cyclic:
                    self.arcs[variable] = target, source
                    self.steps[target].append(_Step(variable, target, [source]))
            supplies[target] = supply
            for demand in demands:
                program.covers(supply, demand)

    def cut_cycles(self, chosen: set[int]) -> bool:
        """Rules out the cycles of this solution. False if it has none."""
        taken = [step for own in self.steps.values() for step in own if step.variable in chosen]
        baseless = {step.layout for step in taken}
        made = set(baseless)
        while based := {
            s.layout for s in taken if s.layout in baseless and baseless.isdisjoint(s.operands)
        }:
            baseless -= based
        for target in sorted(baseless):
            for inside in self._surroundings(target, chosen, made - baseless):
                # If the target is computed from the others, something computes one from outside.
                steps = [
                    (step, inside.isdisjoint(step.operands))
                    for n in inside
                    for step in self.steps[n]
                ]
                entering = [
                    step.variable for step, enters in steps if enters and step.layout != target
                ]
                inner = [
                    step.variable for step, enters in steps if not enters and step.layout == target
                ]
                self.program.covers(entering, inner)
        return bool(baseless)

    def _surroundings(self, target: int, chosen: set[int], based: set[int]) -> Iterator[set[int]]:
        """Ever larger sets of layouts around one that is computed only from a cycle.

        The first holds that cycle. The next-cheapest cycles would then each take a solve of their
        own, so the set grows by its cheapest way in until it meets a layout with a basis.
        """
        inside: set[int] = set()
        queue, level = [(0.0, target)], 0.0
        while queue:
            distance, layout = heapq.heappop(queue)
            if layout in inside:
                continue
            if distance > level:
                yield inside
                level = distance
            if layout in based or (level and len(inside) > _WIDEST_CUT):
                return
            inside.add(layout)
            for step in self.steps[layout]:
                price = 0.0 if step.variable in chosen else self.program.costs[step.variable]
                for source in [o for o in step.operands if o not in based] or step.operands:
                    heapq.heappush(queue, (distance + price, source))
        yield inside

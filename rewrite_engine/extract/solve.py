"""Finding the cheapest set of options that computes the roots without a cycle."""

import heapq
import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from rewrite_engine.extract.formulation import MANY_LAYOUTS, Cut, Formulation
from rewrite_engine.extract.ilp import ONE
from rewrite_engine.extract.problem import Option, Problem, Structure, derivation

_CUTS_A_REGION = 16

Choice = dict[int, int]
"""For each e-class that is computed, the option that computes it."""


class Extraction(NamedTuple):
    choice: Choice
    cost: float
    bound: float
    """No choice costs less."""
    is_optimal: bool
    ran_out_of_time: bool
    value: list[int]
    """For each e-class, the value of which it is a layout."""


def solve(problem: Problem, deadline: float) -> Extraction:
    options = problem.options
    structure = Structure(problem, _usable(problem))
    best = _needed(problem, derivation(options, dict.fromkeys(problem.given)))
    explicit = {v for v in structure.producers if structure.region[v] in structure.cyclic}
    cuts: dict[Cut, None] = {}
    bound, is_optimal, ran_out_of_time = 0.0, False, True
    while time.monotonic() < deadline:
        formulation = Formulation(structure, explicit)
        for cut in cuts:
            formulation.add_cut(cut)
        solution = formulation.program.solve(problem.bias_unit, deadline)
        is_exact = not formulation.is_restricted
        bound = max(bound, solution.bound if is_exact else formulation.program.offset)
        given = set(problem.given) if solution.unsolved else set()
        chosen = [
            index
            for index, variable in formulation.variables.items()
            if variable == ONE
            or variable in solution.chosen
            or (variable in solution.unsolved and index in given)
        ]
        supports, found = _supports(structure, chosen, explicit)
        taken = set(chosen)
        for layout in found:
            cuts.update(dict.fromkeys(formulation.cuts(layout, taken, supports)))
        # Even a solution with cycles mostly points to good producers.
        builder = _Builder(structure, chosen, {} if found else supports)
        choice = builder.build()
        if choice is not None and _weight(options, choice) <= _weight(options, best):
            best = choice
        underpaid = builder.underpaid() - explicit
        explicit |= underpaid
        is_done = not (found or underpaid)
        if is_done or not solution.is_optimal or _is_hopeless(structure, underpaid):
            ran_out_of_time = not solution.is_optimal
            is_optimal = is_done and is_exact and solution.is_optimal and choice is not None
            break
    cost = math.fsum(options[index].cost for index in best.values())
    bias = math.fsum(options[index].bias for index in best.values())
    bound = cost if is_optimal else max(0.0, min(bound - bias, cost))
    return Extraction(best, cost, bound, is_optimal, ran_out_of_time, structure.value)


def _is_hopeless(structure: Structure, values: Collection[int]) -> bool:
    """A value in very many layouts, not all a step apart, makes a Steiner problem of itself."""
    options = structure.problem.options
    layouts = Counter(
        structure.value[options[next(iter(arcs.values()))].eclass]
        for arcs in structure.arcs.values()
        if arcs
    )
    return any(layouts[value] > MANY_LAYOUTS for value in values)


def _weight(options: list[Option], choice: Choice) -> float:
    return math.fsum([options[index].cost + options[index].bias for index in choice.values()])


def _usable(problem: Problem) -> list[int]:
    options = problem.options
    usable = [i for i, option in enumerate(options) if option.cost < math.inf]
    if len(usable) < len(options):
        computable = set(derivation(options, usable))
        usable = [i for i in usable if computable.issuperset(options[i].children)]
    return [i for i in usable if options[i].eclass not in options[i].children]


def _needed(problem: Problem, choice: Choice) -> Choice:
    needed: Choice = {}
    pending = list(problem.roots)
    while pending:
        if (eclass := pending.pop()) not in needed:
            needed[eclass] = choice[eclass]
            pending += problem.options[choice[eclass]].children
    return needed


def _supports(
    structure: Structure, chosen: Iterable[int], explicit: Collection[int]
) -> tuple[dict[int, int], list[int]]:
    """The chosen option that first computes each explicit layout; and some left to cycles."""
    options, layout, value = structure.problem.options, structure.layout, structure.value
    inside = [index for index in chosen if value[options[index].eclass] in explicit]
    between_layouts = []
    for index in inside:
        eclass, children, *_ = option = options[index]
        region = structure.region[value[eclass]]
        near = [layout[child] for child in children if structure.region[value[child]] == region]
        between_layouts.append(option._replace(eclass=layout[eclass], children=tuple(near)))
    first = derivation(between_layouts, range(len(inside)))
    baseless = defaultdict(list)
    for index, option in zip(inside, between_layouts, strict=True):
        if option.eclass not in first:
            baseless[structure.region[value[options[index].eclass]]].append(option.eclass)
    found = [layout for own in baseless.values() for layout in own[:_CUTS_A_REGION]]
    return {key: inside[position] for key, position in first.items()}, found


class _Builder:
    """Completes chosen producers with the conversions that their readers need."""

    def __init__(self, structure: Structure, chosen: list[int], supports: dict[int, int]) -> None:
        self.structure = structure
        self.options = options = structure.problem.options
        self.supports = supports
        self.restricted = {structure.value[options[index].eclass] for index in supports.values()}
        self.choice: Choice = {
            options[index].eclass: index
            for index in chosen
            if not options[index].is_conversion
            and supports.get(structure.layout[options[index].eclass], index) == index
        }
        self.produced = {structure.layout[eclass] for eclass in self.choice}
        self.asked: dict[int, set[int]] = defaultdict(set)
        self.paid: dict[int, float] = defaultdict(float)

    def build(self) -> Choice | None:
        structure = self.structure
        producers = set(self.choice)
        pending, seen = list(structure.problem.roots), set()
        while pending:
            if (eclass := pending.pop()) in seen:
                continue
            seen.add(eclass)
            self.asked[structure.value[eclass]].add(structure.layout[eclass])
            if eclass not in self.choice and not self._convert_into(eclass):
                return None
            while eclass not in producers:
                eclass = self.options[self.choice[eclass]].children[0]
            seen.add(eclass)
            pending += self.options[self.choice[eclass]].children
        choice = _needed(structure.problem, self.choice)
        if structure.cyclic and len(derivation(self.options, choice.values())) < len(choice):
            return None
        return choice

    def _convert_into(self, target: int) -> bool:
        """Adds the cheapest path of conversions from an e-class that is already there."""
        options, layout = self.options, self.structure.layout
        value = self.structure.value[target]
        onward: dict[int, int] = {}
        queue = [(0.0, -1, target)]
        while queue:
            distance, step, eclass = heapq.heappop(queue)
            if eclass in onward:
                continue
            onward[eclass] = step
            if eclass in self.choice:
                while eclass != target:
                    step = onward[eclass]
                    eclass = options[step].eclass
                    self.choice[eclass] = step
                    self.paid[value] += options[step].cost
                return True
            for index in self.structure.conversions_into.get(eclass, ()):
                _, (source,), cost, bias, _ = options[index]
                if source not in onward and (
                    value not in self.restricted
                    or self._is_supported(layout[eclass], layout[source])
                ):
                    heapq.heappush(queue, (distance + cost + bias, index, source))
        return False

    def _is_supported(self, target: int, source: int) -> bool:
        return source == target or self.structure.arcs[target][source] == self.supports.get(target)

    def underpaid(self) -> set[int]:
        """The values whose conversions cost more than their relaxed form was charged."""
        found = set()
        for value, paid in self.paid.items():
            arcs = [self.structure.arcs[layout] for layout in self.asked[value] - self.produced]
            charged = sum(min(self.options[i].cost for i in into.values()) for into in arcs)
            if paid > charged * (1 + 1e-12):
                found.add(value)
        return found

"""Choosing forms: a choice for each value, and a table for what its conversions then cost.

A value's table is over its own choice and those of its readers. Dynamic programming minimises
their sum, and the parts that are too wide for it, or have cycles, go to an integer program.
"""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from rewrite_engine.extract.conversions import Conversions, Estimate
from rewrite_engine.extract.elimination import (
    Factor,
    Tables,
    eliminate,
    elimination_order,
)
from rewrite_engine.extract.problem import Option, components
from rewrite_engine.extract.structure import Structure
from rewrite_engine.extract.tables import Wiring, demand_table, value_table

NOTHING = -1
"""In the place of a layout: the state of a choice that makes none, or reads none."""

_MOST_STATES = 2**15
"""Of all a value's choices together. Past that it gets fewer, and no optimum is claimed."""

_Column = tuple[int, tuple[int, ...]]
"""A choice, and a layout for each of its states."""


@dataclass
class Solution:
    forms: dict[int, list[Option]] = field(default_factory=dict)
    """By value. One that is missing keeps the form that it came with."""
    via: dict[int, int] = field(default_factory=dict)
    """For some layouts, the one that they must be converted from, lest there be a cycle."""
    slack: float = 0.0
    """How much a better solution could save at most."""
    ran_out_of_time: bool = False
    is_wide: bool = False
    """Whether it took two steps."""


class Choices:
    def __init__(
        self, structure: Structure, conversions: Conversions, tables: Tables, largest: float
    ) -> None:
        """`largest` is the size of a table, in bits, past which its part goes to the solver."""
        self.largest = largest
        self.structure = structure
        self.conversions = conversions
        self.tables = tables
        self.solution = Solution()
        self.sizes: list[int] = []
        self.states: dict[int, list[Option | None]] = {}
        """By choice, if it is of a form."""
        self.own: dict[int, list[int]] = {}
        """By value: its choices. It has several if it may be worth computing more than once."""
        self.read: dict[int, list[_Column]] = defaultdict(list)
        self.needed: dict[int, dict[int, None]] = defaultdict(dict)
        """By value: the layouts that are read whatever is chosen."""
        self.scopes: dict[int, list[int]] = {}
        """By value: all the choices that its conversions depend on."""
        self.factors: list[Factor] = []
        self.hard: set[int] = set()
        """Choices that are the integer program's."""
        value = structure.value
        for root in structure.problem.roots:
            self.needed[value[root]][root] = None
        # Readers come first, so that a value knows in how many layouts it may be asked for.
        for number in sorted(structure.forms.keys() - structure.left_out, reverse=True):
            forms = structure.options(number)
            if len(forms) == 1 and number in structure.required and number not in structure.cyclic:
                self.solution.forms[number] = forms
                for operand in forms[0].operands:
                    self.needed[value[operand]][operand] = None
            else:
                is_optional = number not in structure.required
                self.own[number] = [self._add_choice([*forms, *[None] * is_optional])]
                if repeats := self._repeats(number, forms):
                    most = max(1, int(math.log(_MOST_STATES, len(forms) + 1)) - 1)
                    self.own[number] += [
                        self._add_choice([None, *forms]) for _ in range(min(repeats, most))
                    ]
                    self.solution.slack += math.inf if repeats > most else 0
        for number in {**self.own, **self.read}:
            if number not in structure.left_out:
                self._add_table(number)
        scopes = [scope for _, scope in self.factors]
        self.skipped = skipped = self._joined_with(self.hard)
        self.order = order = elimination_order(self.sizes, scopes, skipped, largest)
        if len(order) + len(skipped) < len(self.sizes):
            self.skipped = self._joined_with(set(range(len(self.sizes))) - set(order))
            self.order = [choice for choice in order if choice not in self.skipped]

    @property
    def is_too_wide(self) -> bool:
        """Whether dynamic programming would leave anything out, though there is no cycle."""
        return bool(self.skipped) and not self.structure.cyclic

    def _add_choice(self, states: list[Option | None]) -> int:
        choice, value = len(self.sizes), self.structure.value
        self.sizes.append(len(states))
        self.states[choice] = states
        columns: dict[tuple[int, int], list[int]] = {}
        for state, form in enumerate(states):
            for operand in dict.fromkeys(form.operands) if form else ():
                # A form may read one value in several layouts.
                key = value[operand], 0
                while (column := columns.setdefault(key, [NOTHING] * len(states)))[
                    state
                ] != NOTHING:
                    key = key[0], key[1] + 1
                column[state] = operand
        for (number, _), column in columns.items():
            if NOTHING not in column and len(set(column)) == 1:
                self.needed[number][column[0]] = None
            else:
                self.read[number].append((choice, tuple(column)))
        return choice

    def _repeats(self, number: int, forms: list[Option]) -> int:
        """How many more times than once the value may be worth computing."""
        readers = len(self.read.get(number, ())) + len(self.needed.get(number, ()))
        problem = self.structure.problem
        if readers < 2 or len(forms) < 2 or not forms[0].signature.type.dtype:
            return 0
        if number in self.conversions.priced and not self.conversions.recomputes:
            return 0
        layouts = list(dict.fromkeys([form.layout for form in forms]))
        cheapest = min(forms, key=lambda form: form.cost)
        cost = cheapest.cost
        if cheapest.signature.operands and cheapest.signature.operands[0].items:
            # One of several results comes free, but only with the op that makes them.
            cost += min(
                [form.cost for form in problem.forms[problem.value[cheapest.operands[0]]]],
                default=0,
            )
        if forms[0].signature.type.is_free or not self.conversions.is_cheaper(
            cost, number, layouts, layouts
        ):
            return 0
        return min(readers, len({problem.layouts[layout][0] for layout in layouts})) - 1

    def _add_table(self, number: int) -> None:
        own, read = self.own.get(number, []), self.read.get(number, [])
        if not own and self.structure.problem.leaves.get(number):
            return  # Any layout of it can be stored.
        needed = list(self.needed.get(number, ()))
        scope = self.scopes[number] = sorted({*own, *[choice for choice, _ in read]})
        if len(scope) > 3:
            read = self._shared(read, needed)
            scope = sorted({*own, *[choice for choice, _ in read]})
            self.scopes[number] = sorted({*scope, *self.scopes[number]})
        shape = [*map(self.sizes.__getitem__, scope)]
        if number in self.structure.cyclic or math.prod(shape) > 2**self.largest:
            self.hard.add(scope[0])
            return
        if own:
            sources = [
                (c, tuple([f.layout if f else NOTHING for f in self.states[c]])) for c in own
            ]
        else:
            sources = [(NOTHING, (self.solution.forms[number][0].layout,))]
        # With choices and layouts numbered afresh, one table serves all values that are alike.
        axes, places = {choice: axis for axis, choice in enumerate(scope)}, {NOTHING: 0}
        columns = [
            (axes.get(choice, NOTHING), *[places.setdefault(one, len(places)) for one in layouts])
            for choice, layouts in (*sources, *[(NOTHING, (one,)) for one in needed], *read)
        ]
        costs = [tuple([f.cost + f.bias if f else 0.0 for f in self.states[c]]) for c in own]
        wiring = Wiring((*shape,), (*columns[: len(sources)],), (*columns[len(sources) :],))
        layouts = list(places)[1:]
        prices = self.conversions.estimate(number, layouts) or self.conversions.prices(
            number, layouts
        )
        key = prices if isinstance(prices, Estimate) else prices.tobytes()
        table = self.tables.of((key, wiring, *costs), lambda: value_table(prices, wiring, costs))
        self.factors.append((table, scope))

    def _shared(self, read: list[_Column], needed: list[int]) -> list[_Column]:
        """For many readers, a choice for each layout: whether it is there. That is narrower."""
        layouts = dict.fromkeys([layout for _, column in read for layout in column])
        layouts = {layout: None for layout in layouts if layout != NOTHING and layout not in needed}
        width = sum([math.log2(self.sizes[choice]) for choice in dict(read)])
        if not layouts or width <= len(layouts):
            return read
        flags = {layout: len(self.sizes) + index for index, layout in enumerate(layouts)}
        self.sizes += [2] * len(flags)
        for choice, column in read:
            for layout in dict.fromkeys(column):
                if layout in flags:
                    asks = tuple([other == layout for other in column])
                    table = self.tables.of(asks, functools.partial(demand_table, asks))
                    self.factors.append((table, [choice, flags[layout]]))
        return [(flag, (NOTHING, layout)) for layout, flag in flags.items()]

    def solve(self, deadline: float) -> Solution:
        solution, order, skipped = self.solution, self.order, self.skipped
        states, stuck = eliminate(order, self.factors, self.tables, deadline)
        if order and not states:
            return Solution(slack=math.inf, ran_out_of_time=True)
        skipped |= self._joined_with(stuck)
        parts: dict[int, list[int]] = defaultdict(list)
        for number, choices in self.own.items():
            if choices[0] in skipped:
                parts[skipped[choices[0]]].append(number)
            else:
                forms = [self.states[choice][states[choice]] for choice in choices]
                solution.forms[number] = [form for form in forms if form]
        if parts:
            self._solve_hard(sorted(parts.values(), key=len), deadline)
        return solution

    def _joined_with(self, choices: Iterable[int]) -> dict[int, int]:
        """The choices that hang together with any of these, each with its part's least."""
        if not (choices := sorted(choices)):
            return {}
        neighbours: dict[int, list[int]] = defaultdict(list)
        for first, *others in self.scopes.values():
            neighbours[first] += others
            for other in others:
                neighbours[other].append(first)
        part = components(choices, neighbours)
        least: dict[int, int] = {}
        return {choice: least.setdefault(number, choice) for choice, number in sorted(part.items())}

    def _solve_hard(self, parts: list[list[int]], deadline: float) -> None:
        # The solver takes longer to import than most graphs take to solve without it.
        from rewrite_engine.extract.program import solve_part

        solution, repeated = self.solution, {n for n, own in self.own.items() if len(own) > 1}
        for values in parts:
            # No part takes more than half of what is left while others wait.
            now = time.monotonic()
            until = deadline if values is parts[-1] else (now + deadline) / 2
            part = solve_part(
                self.structure, self.conversions, values, repeated, self.needed, until
            )
            solution.forms |= part.forms
            solution.via |= part.via
            solution.slack += part.slack
            solution.ran_out_of_time |= part.ran_out_of_time

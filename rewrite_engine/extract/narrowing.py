"""Choosing in two steps where one is too wide: first the orders, and then the shapes.

Many forms differ only in shapes between which a view is free, and work on constants is free too.
Both only break ties, so the first step leaves them out and still finds the least cost.
"""

from collections import defaultdict
from collections.abc import Callable

from rewrite_engine.extract.choices import Choices, Solution
from rewrite_engine.extract.conversions import Conversions
from rewrite_engine.extract.elimination import Tables
from rewrite_engine.extract.problem import Option, Problem
from rewrite_engine.extract.structure import Structure

LARGEST_TABLE = 18.0
"""In bits. What is too wide for this is chosen in two steps."""
LARGEST_COARSE_TABLE = 22.0
"""The same for each of those, past which the solver takes over."""

Admits = Callable[[Option], bool] | None


def choose(
    problem: Problem, conversions: Conversions, admits: Admits, tables: Tables, deadline: float
) -> Solution:
    structure = Structure(problem, conversions, admits)
    choices = Choices(structure, conversions, tables, LARGEST_TABLE)
    if not choices.is_too_wide:
        return choices.solve(deadline)
    leaders = _leaders(structure, conversions)

    def is_coarse(form: Option) -> bool:
        return leaders.get(id(form)) is form

    coarse = Structure(problem, conversions, is_coarse, _is_free)
    first = Choices(coarse, conversions, tables, LARGEST_COARSE_TABLE).solve(deadline)
    if not first.forms:
        return first
    chosen = {id(form) for forms in first.forms.values() for form in forms}

    def is_alike(form: Option) -> bool:
        leader, is_open = leaders.get(id(form)), structure.value[form.layout] not in first.forms
        return leader is not None and (is_open or id(leader) in chosen)

    fine = Structure(problem, conversions, is_alike)
    second = Choices(fine, conversions, tables, LARGEST_COARSE_TABLE).solve(deadline)
    if second.ran_out_of_time:
        return first
    second.slack, second.ran_out_of_time = first.slack, first.ran_out_of_time
    second.is_wide = True
    return second


def _is_free(forms: list[Option]) -> bool:
    return all(form.signature.type.is_free and not form.cost for form in forms)


def _leaders(structure: Structure, conversions: Conversions) -> dict[int, Option]:
    """For each form, by its `id`, the cheapest that free views make of it."""
    problem, value = structure.problem, structure.value

    def are_alike(a: Option, b: Option) -> bool:
        return not any(
            conversions.is_cheaper(0.0, value[one], [one, other], [one, other])
            for one, other in zip((a.layout, *a.operands), (b.layout, *b.operands), strict=True)
            if one != other
        )

    leaders = {}
    for number in structure.forms:
        groups: dict[tuple[int, ...], list[Option]] = defaultdict(list)
        for form in sorted(structure.options(number), key=lambda form: (form.cost, form.bias)):
            own = groups[tuple([problem.layouts[n][0] for n in (form.layout, *form.operands)])]
            leaders[id(form)] = next((other for other in own if are_alike(form, other)), form)
            own += [form] * (leaders[id(form)] is form)
    return leaders

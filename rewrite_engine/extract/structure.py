"""What can be told of a problem before solving it: the forms of any use, and the values needed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from rewrite_engine.extract.conversions import Conversions
from rewrite_engine.extract.problem import Option, Problem

_LOOKAHEAD = 10
_LARGEST_CYCLE = 64
"""In values. A larger one is left to the solver as it is."""


class Structure:
    def __init__(
        self,
        problem: Problem,
        conversions: Conversions,
        admits: Callable[[Option], bool] | None,
        is_left_out: Callable[[list[Option]], bool] | None = None,
    ) -> None:
        """A value whose forms are left out is taken to be at hand in any layout."""
        self.problem = problem
        self.value = value = problem.value
        self.forms: dict[int, list[Option]] = {}
        """By value that the roots may need: the forms that can compute it first."""
        self.detours: dict[int, list[Option]] = defaultdict(list)
        """Those that need the value itself, and yet are cheaper than a conversion."""
        self.cyclic: dict[int, int] = {}
        """The values that may need themselves, each with one that stands for its cycle."""
        self.left_out: set[int] = set()
        is_ordered = True
        reached = list(dict.fromkeys(map(value.__getitem__, problem.roots)))
        seen = set(reached)
        for number in reached:
            forms = problem.forms[number]
            self.forms[number] = forms = [*filter(admits, forms)] if admits else forms
            if is_left_out and is_left_out(forms):
                self.forms[number] = forms = []
                self.left_out.add(number)
            for form in forms:
                for operand in form.operands:
                    if (other := value[operand]) >= number:
                        is_ordered &= other == number
                        if other == number and form in self.forms[number]:
                            self._set_aside(number, form)
                    if other not in seen:
                        seen.add(other)
                        reached.append(other)
        for cycle in [] if is_ordered else self._cycles():
            for number in cycle if len(cycle) <= _LARGEST_CYCLE else ():
                stuck = self._needing(number, cycle)
                for form in self.forms[number]:
                    if not stuck.isdisjoint(self._reads(form)):
                        self._set_aside(number, form)
        for number, detours in list(self.detours.items()):
            detours[:] = [form for form in detours if self._is_shortcut(number, form, conversions)]
            if detours:
                self.cyclic[number] = number
        for cycle in [] if is_ordered else self._cycles():
            self.cyclic |= dict.fromkeys(cycle, min(cycle))
        self._implications: dict[tuple[int, int], set[int]] = {}
        self.required = self._required()
        """The values that every solution computes."""

    def _is_shortcut(self, number: int, detour: Option, conversions: Conversions) -> bool:
        read = [operand for operand in detour.operands if self.value[operand] == number]
        sources = read or [form.layout for form in self.forms[number]]
        return conversions.is_cheaper(detour.cost, number, sources, [detour.layout])

    def _reads(self, form: Option) -> set[int]:
        return set(map(self.value.__getitem__, form.operands))

    def _set_aside(self, number: int, form: Option) -> None:
        self.forms[number] = [other for other in self.forms[number] if other is not form]
        if form.layout not in form.operands:
            self.detours[number].append(form)

    def options(self, number: int) -> list[Option]:
        return (
            self.forms[number] + self.detours[number]
            if number in self.cyclic
            else self.forms[number]
        )

    def _cycles(self) -> list[set[int]]:
        forms = {n: own + self.detours.get(n, []) for n, own in self.forms.items()}
        return strong_components(
            {n: set().union(*map(self._reads, own)) for n, own in forms.items()}
        )

    def _needing(self, number: int, cycle: set[int]) -> set[int]:
        """The values of a cycle that cannot be computed without this one."""
        stuck = set(cycle)
        while free := [
            other
            for other in stuck - {number}
            if any(stuck.isdisjoint(self._reads(form)) for form in self.forms[other])
        ]:
            stuck.difference_update(free)
        return stuck

    def _required(self) -> set[int]:
        pending = list(set(map(self.value.__getitem__, self.problem.roots)))
        required = set(pending)
        while pending:
            below = [*map(self._reads, self.forms[pending.pop()])]
            found = (
                below[0] if len(below) == 1 else self._common(below, _LOOKAHEAD, is_outermost=True)
            )
            pending += found - required
            required |= found
        return required

    def _common(self, below: list[set[int]], depth: int, is_outermost: bool = False) -> set[int]:
        """The values that are needed whichever of these sets is, looking `depth` values down."""
        shared = set.intersection(*below) if below else set()
        if not depth or not below or (is_outermost and shared in below):
            return shared
        skipped = shared if is_outermost else set()
        return set.intersection(
            *[own.union(*[self._implied(n, depth - 1) for n in own - skipped]) for own in below]
        )

    def _implied(self, number: int, depth: int) -> set[int]:
        if (number, depth) not in self._implications:
            below = [*map(self._reads, self.forms[number])]
            self._implications[number, depth] = self._common(below, depth)
        return self._implications[number, depth]


def strong_components(successors: Mapping[int, Collection[int]]) -> list[set[int]]:
    """Those of more than one vertex."""
    # Most graphs have no cycle to look for, and scipy takes longer to import than they to solve.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    tails = [a for a, own in successors.items() for _ in own]
    heads = [b for own in successors.values() for b in own]
    matrix = coo_array(([1] * len(tails), (tails, heads)), (max(successors) + 1,) * 2)
    members = defaultdict(set)
    for vertex, label in enumerate(connected_components(matrix, connection="strong")[1].tolist()):
        members[label].add(vertex)
    return [own for own in members.values() if len(own) > 1]

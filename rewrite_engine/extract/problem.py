"""The extraction problem, and the structure that conversions give it.

E-classes that conversions join are one *value* in several layouts. Those that reach each other for
free, as views do, are one *layout*. Values that depend on each other in a cycle are one *region*.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

_LOOKAHEAD = 10


class Option(NamedTuple):
    """An e-node. `bias` only breaks ties: it is positive, and far below any real cost."""

    eclass: int
    children: tuple[int, ...]
    cost: float
    bias: float
    is_conversion: bool


@dataclass
class Problem:
    options: list[Option]
    classes: int
    roots: Sequence[int]
    given: Sequence[int]
    """Options that are known to compute the roots, children first."""
    bias_unit: float


def components(
    size: int, tails: Sequence[int], heads: Sequence[int], connection: Literal["weak", "strong"]
) -> list[int]:
    """For each vertex, the number of its component. Each edge goes from a tail to its head."""
    if not tails:
        return list(range(size))
    # scipy's search for strong components never ends if an edge is there twice.
    starts, ends = np.divmod(np.unique(np.array(tails) * size + heads), size)
    rows = np.searchsorted(starts, np.arange(size + 1)).astype(np.int32)
    matrix = csr_array((np.ones(len(ends)), ends.astype(np.int32), rows), (size, size))
    labels: list[int] = connected_components(matrix, connection=connection)[1].tolist()
    return labels


def derivation(options: Sequence[Option], candidates: Iterable[int]) -> dict[int, int]:
    """For each e-class that the candidates can compute without a cycle, the first that does."""
    waiting = defaultdict(list)
    missing = {}
    ready = []
    for index in candidates:
        children = options[index].children
        missing[index] = len(children)
        for child in children:
            waiting[child].append(index)
        if not children:
            ready.append(index)
    first: dict[int, int] = {}
    for index in ready:
        eclass = options[index].eclass
        if eclass not in first:
            first[eclass] = index
            for user in waiting[eclass]:
                missing[user] -= 1
                if not missing[user]:
                    ready.append(user)
    return first


class Structure:
    """The options that can be of use, sorted into values, layouts and regions."""

    def __init__(self, problem: Problem, usable: Sequence[int]) -> None:
        self.problem = problem
        options, size = problem.options, problem.classes
        usable = _reachable(problem, usable)
        conversions = [i for i in usable if options[i].is_conversion]
        targets = [options[i].eclass for i in conversions]
        sources = [options[i].children[0] for i in conversions]
        is_free = [not options[i].cost for i in conversions]
        self.value = value = components(size, targets, sources, "weak")
        self.layout = layout = components(
            size, [*compress(targets, is_free)], [*compress(sources, is_free)], "strong"
        )

        self.conversions_into: dict[int, list[int]] = defaultdict(list)
        """By e-class."""
        self.arcs: dict[int, dict[int, int]] = defaultdict(dict)
        """The cheapest conversion into a layout from each other layout."""
        for index, target, source in zip(conversions, targets, sources, strict=True):
            self.conversions_into[target].append(index)
            if layout[target] != layout[source]:
                arcs = self.arcs[layout[target]]
                best = arcs.setdefault(layout[source], index)
                if best != index and options[index].cost < options[best].cost:
                    arcs[layout[source]] = index

        self.producers: dict[int, list[int]] = defaultdict(list)
        """By value: its options that are no conversion."""
        readers: list[int] = []
        read: list[int] = []
        for index in usable:
            eclass, children, _, _, is_conversion = options[index]
            if not is_conversion and layout[eclass] not in map(layout.__getitem__, children):
                self.producers[value[eclass]].append(index)
                for child in children:
                    readers.append(value[eclass])
                    read.append(value[child])
        self.region = region = components(size, readers, read, "strong")
        self.cyclic = {
            region[a] for a, b in zip(readers, read, strict=True) if region[a] == region[b]
        }
        self.entries: dict[int, list[int]] = defaultdict(list)
        """By region: the producers that need nothing of it."""
        for number, producers in self.producers.items():
            if (own := region[number]) in self.cyclic:
                self.entries[own] += [i for i in producers if own not in self._regions_below(i)]
            else:
                self.entries[own] = producers
        self._implications: dict[tuple[int, int], set[int]] = {}
        self.required = self._required_regions()

    def _regions_below(self, index: int) -> set[int]:
        return {self.region[self.value[child]] for child in self.problem.options[index].children}

    def _required_regions(self) -> set[int]:
        """Regions that every solution computes. Knowing them keeps the relaxation tight."""
        pending = list({self.region[self.value[root]] for root in self.problem.roots})
        required = set(pending)
        while pending:
            below = [*map(self._regions_below, self.entries[pending.pop()])]
            found = self._common(below, _LOOKAHEAD, is_outermost=True) - required
            required |= found
            pending += found
        return required

    def _common(self, below: list[set[int]], depth: int, is_outermost: bool = False) -> set[int]:
        """The regions that are needed whichever of these sets is, looking `depth` regions down."""
        shared = set.intersection(*below)
        if not depth or (is_outermost and shared in below):
            return shared
        skipped = shared if is_outermost else set()
        return set.intersection(
            *[own.union(*[self._implied(r, depth - 1) for r in own - skipped]) for own in below]
        )

    def _implied(self, region: int, depth: int) -> set[int]:
        if (region, depth) not in self._implications:
            below = [self._regions_below(entry) for entry in self.entries[region]]
            self._implications[region, depth] = self._common(below, depth)
        return self._implications[region, depth]


def _reachable(problem: Problem, usable: Sequence[int]) -> list[int]:
    members = defaultdict(list)
    for index in usable:
        members[problem.options[index].eclass].append(index)
    pending = list(problem.roots)
    found = []
    while pending:
        for index in members.pop(pending.pop(), ()):
            found.append(index)
            pending += problem.options[index].children
    return sorted(found)

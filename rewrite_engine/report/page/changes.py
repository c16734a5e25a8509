"""Where a rewritten graph differs from its input: connected regions, grouped by likeness."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rewrite_engine.ir.terms import Graph, Node

Rewrite = tuple[Graph, Graph, list[str]]
"""A graph before and after, and a name for each node before."""


class Box(NamedTuple):
    """A node in a picture. Boxes refer to each other by position, as nodes do."""

    node: Node | None
    """None for an output of the graph."""
    name: str
    inputs: tuple[int, ...]
    is_changed: bool
    is_cut: bool = False
    """Whether it has readers that the picture leaves out."""


@dataclass
class Side:
    """A region in one of the two graphs."""

    graph: Graph
    names: list[str]
    changed: list[int] = field(default_factory=list)
    readers: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The unchanged nodes that the region feeds, with what each reads. Output n is node ~n."""

    @property
    def permuted_bytes(self) -> int:
        nodes = [self.graph.nodes[index] for index in self.changed]
        return sum(node.type.nbytes for node in nodes if is_permute(node))

    def boxes(self, count: int) -> list[Box]:
        """The first `count` changed nodes, between the unchanged ones that they touch."""
        nodes, left_out = self.graph.nodes, set(self.changed[count:])
        cut = {operand for index in left_out for operand in nodes[index].inputs}
        boxes: list[Box] = []
        places: dict[int, int] = {}

        def add(index: int, operands: Sequence[int], is_changed: bool, is_cut: bool) -> int:
            for operand in operands:
                if operand not in places:
                    places[operand] = add(operand, (), is_changed=False, is_cut=False)
            node = nodes[index] if index >= 0 else None
            name = self.names[node.origin] if node else f"output {~index}"
            inputs = tuple([places[operand] for operand in operands])
            boxes.append(Box(node, name, inputs, is_changed, is_cut))
            return len(boxes) - 1

        for index in self.changed[:count]:
            places[index] = add(index, nodes[index].inputs, is_changed=True, is_cut=index in cut)
        # A node that both feeds and reads the region has a box for each, so no picture has a cycle.
        for index, operands in self.readers.items():
            if shown := [i for i in operands if i in places or not left_out]:
                add(index, shown, is_changed=False, is_cut=False)
        return boxes

    def outline(self) -> Hashable:
        """The ops and their wiring, whatever the sizes."""
        return tuple(
            (_kind(box.node) if box.node else None, box.inputs, box.is_changed)
            for box in self.boxes(len(self.changed))
        )


class Region(NamedTuple):
    before: Side
    after: Side

    @property
    def saved_bytes(self) -> int:
        return self.before.permuted_bytes - self.after.permuted_bytes

    @property
    def rules(self) -> list[str]:
        nodes = self.after.graph.nodes
        return [rule for index in self.after.changed for rule in nodes[index].rules if rule]

    def beginning(self, limit: int) -> tuple[int, int]:
        """How many nodes of each side cover one stretch of the graph, with at most `limit` each."""
        old, new = self.before.changed, self.after.changed
        origins = [self.after.graph.nodes[index].origin for index in new]
        ends = [side[limit] for side in (old, origins) if len(side) > limit]
        if not ends:
            return len(old), len(new)
        before, after = (
            min(len(side), max(1, sum(place < min(ends) for place in side[:limit])))
            for side in (old, origins)
        )
        return before, after


def thinned(boxes: list[Box], limit: int) -> list[Box]:
    """At most `limit` boxes: the last of the unchanged ones go."""
    ranked = sorted(range(len(boxes)), key=lambda index: not boxes[index].is_changed)
    places = {index: place for place, index in enumerate(sorted(ranked[:limit]))}
    return [
        boxes[index]._replace(inputs=tuple([places[i] for i in boxes[index].inputs if i in places]))
        for index in places
    ]


def is_permute(node: Node) -> bool:
    """Whether the report counts it as one."""
    return node.op.name == "permute" and not node.type.constant


def _kind(node: Node) -> Hashable:
    return node.op.name, node.type.constant, repr(node.op) if is_permute(node) else ""


def grouped_regions(rewrites: Sequence[Rewrite]) -> list[list[Region]]:
    """Regions with the same ops and wiring together; those that save the most come first."""
    groups = defaultdict(list)
    for rewrite in rewrites:
        for region in regions(*rewrite):
            groups[region.before.outline(), region.after.outline()].append(region)
    return sorted(
        groups.values(), key=lambda group: (-sum(r.saved_bytes for r in group), -len(group))
    )


def regions(before: Graph, after: Graph, names: list[str]) -> list[Region]:
    # The nodes of both graphs in one numbering: an unchanged node has its number from before.
    offset = len(before.nodes)
    numbers = [offset + i if node.rules else node.origin for i, node in enumerate(after.nodes)]
    kept = {number for number in numbers if number < offset}
    sets = _Sets()
    for index, node in enumerate(before.nodes):
        if index not in kept:
            sets.join(index, [i for i in node.inputs if i not in kept])
    for number, node in zip(numbers, after.nodes, strict=True):
        if number not in kept:
            related = [node.origin, *(numbers[i] for i in node.inputs)]
            sets.join(number, [i for i in related if i not in kept])
    rewired = [edge for edge in _edges(before, after) if edge.old != numbers[edge.new]]
    for edge in rewired:
        sets.join(edge, [i for i in (edge.old, numbers[edge.new]) if i not in kept])

    found: dict[Hashable, Region] = defaultdict(
        lambda: Region(Side(before, names), Side(after, names))
    )
    for index, node in enumerate(before.nodes):
        # An input that nothing ever read is missing from the result, but that is no change.
        if index not in kept and (node.inputs or not sets.is_alone(index)):
            found[sets.find(index)].before.changed.append(index)
    for index, number in enumerate(numbers):
        if number not in kept:
            found[sets.find(number)].after.changed.append(index)
    for edge in rewired:
        region = found[sets.find(edge)]
        region.before.readers[edge.old_reader].append(edge.old)
        region.after.readers[edge.new_reader].append(edge.new)
    return list(found.values())


class _Edge(NamedTuple):
    """An operand of an unchanged node, or an output, by its positions in both graphs."""

    old_reader: int
    new_reader: int
    old: int
    new: int


def _edges(before: Graph, after: Graph) -> Iterator[_Edge]:
    for index, node in enumerate(after.nodes):
        if not node.rules:
            for old, new in zip(before.nodes[node.origin].inputs, node.inputs, strict=True):
                yield _Edge(node.origin, index, old, new)
    for slot, (old, new) in enumerate(zip(before.outputs, after.outputs, strict=True)):
        yield _Edge(~slot, ~slot, old, new)


class _Sets:
    """Union-find."""

    def __init__(self) -> None:
        self.parents: dict[Hashable, Hashable] = {}
        self.joined: set[Hashable] = set()

    def find(self, item: Hashable) -> Hashable:
        parents = self.parents
        while (parent := parents.get(item, item)) != item:
            parents[item] = parents.get(parent, parent)
            item = parents[item]
        return item

    def join(self, item: Hashable, others: Sequence[Hashable]) -> None:
        for other in others:
            self.parents[self.find(item)] = self.find(other)
            self.joined.update((item, other))

    def is_alone(self, item: Hashable) -> bool:
        return item not in self.joined

"""Why a conversion is left: the ops on either side of it that need a layout.

Ops that take any layout join values into regions. If nothing in the region on one side of a
conversion needs a layout, that region could change its own, and the conversion has no cause.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto

from rewrite_engine.ir.terms import OPAQUE, Graph, Signature
from rewrite_engine.language.evaluate import Context

_FAMILY = "takes_any_layout"
_FREE_ROLES = {"tensor", "broadcast", "fixed", "axis", "reduced", "shape", "repeats", "pads"}
_FREE_ROLES |= {"offsets", "leading_pads", "start", "step", "picks"}
"""Those that tie no axis of an op to a position."""
_HORIZON = 64
"""How many nodes the search for the nearest ops looks at. That of a region has no bound."""


class _Kind(Enum):
    PASSES_ON = auto()
    NEEDS_LAYOUT = auto()
    CONVERTS = auto()
    """Another conversion of the kind in question, which is no reason for this one."""


class Causes:
    def __init__(self, graph: Graph, context: Context, conversion: str) -> None:
        self.graph = graph
        self.context = context
        self.conversion = conversion
        self.outputs = set(graph.outputs)
        self._kind = functools.cache(self._classify)
        self._described: dict[Signature, _Kind] = {}
        self._holders: dict[int, str] = {}
        self.needs: dict[str, str] = {}
        """What the rules say of each op that has been named as a cause."""

    @functools.cached_property
    def _users(self) -> list[list[int]]:
        return self.graph.users()

    def producer(self, index: int) -> str:
        """Empty if no op before the conversion, or beside it, needs a layout."""
        for near in self._near(index, self._operands)[1:]:
            if self._kind(near) is _Kind.NEEDS_LAYOUT:
                return self._name(near)
        return self._holder(self.graph.nodes[index].inputs[0])

    def consumers(self, index: int) -> tuple[str, ...]:
        """Empty if no op after the conversion, or beside those, needs a layout."""
        names = []
        for near in self._near(index, self._users.__getitem__):
            if near != index and self._kind(near) is _Kind.NEEDS_LAYOUT:
                names.append(self._name(near))
            elif near in self.outputs and (near == index or self._passes_on(near)):
                names.append("output")
        return tuple(dict.fromkeys(names or filter(None, [self._holder(index)])))

    def _near(self, start: int, neighbours: Callable[[int], Iterable[int]]) -> list[int]:
        """The nodes reached through ops that take any layout, nearest first."""
        reached = [start]
        for index in reached:
            if len(reached) < _HORIZON and (index == start or self._passes_on(index)):
                reached += [i for i in neighbours(index) if i not in reached][:_HORIZON]
        return reached

    def _holder(self, start: int) -> str:
        """An op that holds the region of this value to its layout, if there is one."""
        if start not in self._holders:
            region, seen = [start], {start}
            for index in region:
                joined = [user for user in self._users[index] if self._passes_on(user)]
                joined += self._operands(index) if self._passes_on(index) else []
                fresh = [i for i in dict.fromkeys(joined) if i not in seen]
                region += fresh
                seen.update(fresh)
            self._holders.update(dict.fromkeys(region, next(self._holding(region), "")))
        return self._holders[start]

    def _holding(self, region: list[int]) -> Iterator[str]:
        for index in region:
            for near in (index, *self._users[index]):
                if self._kind(near) is _Kind.NEEDS_LAYOUT:
                    yield self._name(near)
            if index in self.outputs:
                yield "output"
        yield from map(self._name, filter(self._regroups, region))

    def _regroups(self, index: int) -> bool:
        """A view that splits or merges axes lets only some layouts through."""
        node = self.graph.nodes[index]
        if node.op.name not in self.context.rules.conversions or not self._passes_on(index):
            return False
        shapes = node.type.shape, self.graph.nodes[node.inputs[0]].type.shape
        after, before = ([size for size in shape if size != 1] for shape in shapes)
        return before != after

    def _operands(self, index: int) -> list[int]:
        nodes = self.graph.nodes
        return [operand for operand in nodes[index].inputs if not nodes[operand].type.constant]

    def _name(self, index: int) -> str:
        op, needs = self.graph.nodes[index].op, self.context.rules.needs
        if op.name not in self.needs and op.variant != OPAQUE:
            names = self.context.names_of(op)
            self.needs.update([(op.name, text) for name, text in needs.items() if name in names])
        return op.name

    def _passes_on(self, index: int) -> bool:
        return self._kind(index) is _Kind.PASSES_ON

    def _classify(self, index: int) -> _Kind:
        node = self.graph.nodes[index]
        if node.op.variant == OPAQUE:
            return _Kind.NEEDS_LAYOUT
        if node.op.name == self.conversion:
            # Several in a row may be one conversion, with one cause.
            return _Kind.CONVERTS if self.context.rules.target.permutes == 1 else _Kind.PASSES_ON
        if self.context.is_member(node.op, _FAMILY):
            return _Kind.PASSES_ON
        if (signature := self.graph.signature(node)) not in self._described:
            description = self.context.description(signature.term())
            is_free = description is not None and _FREE_ROLES.issuperset(description.roles.values())
            self._described[signature] = _Kind.PASSES_ON if is_free else _Kind.NEEDS_LAYOUT
        return self._described[signature]

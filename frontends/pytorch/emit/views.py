"""Whether a `view` in the new graph is legal wherever the old graph was."""

import functools

from torch import fx

from rewrite_engine.ir.sizes import Shape, merged_axes

from ..lower.strides import Joint, Layout, Strides
from ..ops import fakes
from ..ops.natures import may_refuse


class Views:
    def __init__(self, old: Strides, new: Strides) -> None:
        self.old, self.new, self.symbols = old, new, old.symbols

    def is_legal(self, operand: fx.Node, shape: Shape) -> bool:
        value = self.new.graph.values[operand]
        if not (merged := merged_axes(own := self.symbols.type(value).shape, shape)):
            return True
        if not fakes.are_neighbours(value, merged):
            return False
        facts = self.new[operand]
        return facts.is_fixed or any(
            _joints(layout, own, shape) - self.new.neighbours <= self._granted
            for layout in (facts.exact, facts.loose)
        )

    @functools.cached_property
    def _granted(self) -> set[Joint]:
        """What the old graph's own views ask of the strides, and so any input that it takes has."""
        graph, found = self.old.graph, set()
        for node, call in graph.calls.items():
            if may_refuse(call.op) and (type := self.symbols.type(graph.values[node])).dtype:
                # A view of a view is a view of what that one reads.
                while node in graph.calls and may_refuse(graph.calls[node].op):
                    node = graph.calls[node].arguments["self"]
                    own = self.symbols.type(graph.values[node]).shape
                    for layout in (self.old[node].exact, self.old[node].loose):
                        found |= _joints(layout, own, type.shape)
        return found


def _joints(layout: Layout, before: Shape, after: Shape) -> set[Joint]:
    base, axes = layout
    return {(base, axes[outer], axes[inner]) for outer, inner in merged_axes(before, after)}

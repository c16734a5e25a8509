"""What the search leaves for extraction and the reports."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from rewrite_engine.ir.terms import Graph, Signature
from rewrite_engine.language.query import Query
from rewrite_engine.language.unify import Bindings
from rewrite_engine.layouts.index_maps import IndexMap
from rewrite_engine.layouts.spelling import rearranges
from rewrite_engine.limits import StopReason


class ENode(NamedTuple):
    signature: int
    children: tuple[int, ...]
    eclass: int


class Match(NamedTuple):
    """The e-nodes at the first p-nodes of a query, or at all."""

    query: Query
    nodes: list[ENode]
    fits: list[Bindings]
    """What each of those p-nodes binds."""
    bindings: Bindings


@dataclass
class Saturated:
    """An e-graph that holds `graph`, and how it came to be."""

    graph: Graph
    signatures: list[Signature]
    has_views: bool
    """If not, an e-class is an order of elements in any shape, and `maps` has the edges."""
    maps: dict[int, IndexMap] = field(default_factory=dict)
    """By signature."""
    given: list[ENode] = field(default_factory=list)
    """Each node of the graph, over e-classes. Its views may be no e-nodes."""
    made: list[ENode] = field(default_factory=list)
    """The e-nodes that the graph does not have."""
    edges: list[ENode] = field(default_factory=list)
    """Those of either list that have a map."""
    replaced: set[ENode] = field(default_factory=set)
    """Those that a replacement rule has done away with."""
    watched: list[Match] = field(default_factory=list)
    makers: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """For a signature, the rules that first led to it."""
    removers: dict[int, str] = field(default_factory=dict)
    """For a signature, the first rule that did without it and computed nothing instead."""
    mergers: dict[tuple[int, int], str] = field(default_factory=dict)
    """For two signatures of the graph, the first rule that gave the one in place of the other."""
    matches: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    answered: dict[str, None] = field(default_factory=dict)
    """The rules that gave an output for some match, the earliest first."""
    cost: Callable[[Signature], float] = lambda _: 0.0
    """What extraction went by."""
    is_regrouped: bool = False
    """Whether it holds only some forms of a long sum."""
    iterations: int = 0
    stop_reason: StopReason = StopReason.SATURATED
    stopped_rules: list[str] = field(default_factory=list)

    @property
    def nodes(self) -> list[ENode]:
        """All the e-nodes, the graph's own first."""
        signatures = self.signatures
        own = [
            node
            for node in self.given
            if self.has_views or node[1] != (node[2],) or not rearranges(signatures[node[0]].op)
        ]
        return [*dict.fromkeys(own), *self.made]

"""Seeing that a back end finds the quantised groups of a new graph as it found the old one's.

Prices steer the search to such a graph. This is what holds whatever the prices are.
"""

import functools
import math
from collections.abc import Iterator, Mapping

from torch import fx

from rewrite_engine.ir.terms import Graph

from ..lower.groups import ARM_MARK, OPENS, Groups, is_marked, operand, readers
from ..ops.calls import nodes_in
from . import provenance
from .builder import Builder

_BROKEN = "a delegate finds it by the dequantises before it and the quantise after it"
_JOINED = "without it, a delegate would compute on integers what it computes on floats"
_ON_INTEGERS = "a permute or a view of its integers would be in no quantised group"
_RESCALED = "without it, a delegate would round differently"
_ON_FLOATS = "a permute or a view would leave the part that Arm's quantizer took"


def finish_groups(builder: Builder, graph: Graph, nodes: Mapping[int, fx.Node]) -> None:
    """Mends what a back end asks of new nodes, and objects to the rest."""
    if OPENS in builder.dialect.rules.families:
        sources = builder.lowered.sources
        origins = {new: sources[graph.nodes[index].origin] for index, new in nodes.items()}
        _Review(builder, origins).run()


class _Review:
    def __init__(self, builder: Builder, origins: dict[fx.Node, fx.Node]) -> None:
        self.builder, self.origins = builder, origins
        families = builder.dialect.rules.families
        self.old = Groups(builder.lowered.annotated, families)
        self._part_dequantises(Groups(builder, families))
        self.new = new = Groups(builder, families)
        self.ops = {
            node: old
            for node, old in origins.items()
            if node in new.names and new.names[node] == self.old.names.get(old)
            if node not in new.conversions and not new.is_bound(node)
        }
        """Those that compute, each with the old node that it is."""

    def run(self) -> None:
        self._check_ops()
        self._check_integers()
        self._check_requantisations()
        if marked := next(filter(is_marked, self.old.calls), None):
            self._mark_conversions(marked)
            self._check_rescales()

    def _part_dequantises(self, new: Groups) -> None:
        """One that two partitions read is in neither, and takes its readers off the device."""
        builder = self.builder
        for node in new.dequantises:
            users, old = readers(node), builder.sources.get(node)
            for user in users[1:] if old is None or len(users) > len(readers(old)) else ():
                with builder.graph.inserting_before(user):
                    twin = builder.again(node, node, node, builder.type_of(node))
                provenance.inherit(twin, node, keeps_value=False)
                builder.replace_operand(user, node, twin)
                self.origins[twin] = self.origins[node]

    def _check_ops(self) -> None:
        old, new = self.old, self.new
        on_integers = new.members("computes_on_integers")
        for node, source in self.ops.items():
            near = [source, *source.all_input_nodes, *source.users]
            is_closed = new.is_quantised_at_once(node) and len(node.users) <= len(source.users)
            if _dequantised(node, new) < _dequantised(source, old) or (
                old.is_quantised_at_once(source) and not is_closed
            ):
                self._object(_BROKEN, near)
            elif node in on_integers and new.is_whole(node) and not old.is_whole(source):
                self._object(_JOINED, near)

    def _check_integers(self) -> None:
        new, builder = self.new, self.builder
        for node in new.conversions:
            if node not in builder.sources or builder.sources.get(operand(node)) is None:
                bounds = [user for user in node.users if user in new.dequantises]
                bounds += [operand(node)] if operand(node) in new.quantises else []
                for bound in bounds:
                    self._object(_ON_INTEGERS, self._around(bound))

    def _check_requantisations(self) -> None:
        """A dequantise and a quantise with no op between them are a change of scale, or a group."""
        old, new = self.old, self.new
        for quantise in new.quantises:
            *chain, source = new.before(operand(quantise))
            if source not in new.dequantises or (chain and new.grid(source) == new.grid(quantise)):
                continue
            if (origin := self.origins.get(quantise)) in old.quantises:
                *old_chain, old_source = old.before(operand(origin))
                if old_source in old.dequantises and bool(chain) == bool(old_chain):
                    continue
            self._object(_RESCALED, self._around(quantise))

    def _mark_conversions(self, marked: fx.Node) -> None:
        """Arm takes a permute or a view of floats only if its quantizer has marked it."""
        new, mark = self.new, marked.meta["custom"][ARM_MARK]
        for node in new.conversions:
            if node in self.builder.sources or not self.builder.values[node].is_floating_point():
                continue
            ends = [new.before(node)[-1], *new.after(node)]
            if all(new.is_bound(end) or is_marked(end) for end in ends):
                node.meta["custom"] = {**node.meta.get("custom", {}), ARM_MARK: mark}
            else:
                for bound in filter(new.is_bound, ends):
                    self._object(_ON_FLOATS, self._around(bound))

    def _check_rescales(self) -> None:
        before = set(_unrounded(self.old))
        after = {(self.ops.get(a, a), self.ops.get(b, b)) for a, b in _unrounded(self.new)}
        for first, second in before ^ after:
            between = [n for n in second.all_input_nodes if n in self.old.calls]
            for node in between:
                if node in self.old.conversions or self.old.is_bound(node):
                    between += [operand(node)]
            kept = [node for node in between if node in self.old.conversions]
            self._object(_RESCALED, [first, second, *kept])

    def _around(self, bound: fx.Node) -> list[fx.Node]:
        old = self.origins[bound]
        return [old, *old.all_input_nodes, *old.users]

    def _object(self, reason: str, nodes: list[fx.Node]) -> None:
        """Ops are held first: beside a held quantise, a conversion can get no group of its own."""
        ops = [node for node in nodes if not self.old.is_bound(node)]
        self.builder.object(reason, ops, nodes, self._on_integers)

    @functools.cached_property
    def _on_integers(self) -> list[fx.Node]:
        return [
            node for node in self.old.members("computes_on_integers") if self.old.is_whole(node)
        ]


def _dequantised(op: fx.Node, groups: Groups) -> int:
    return sum(node in groups.dequantises for node in nodes_in([op.args, op.kwargs]))


def _unrounded(groups: Groups) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Pairs of ops between which Arm may leave a value in 32 bits, neither rounded nor clamped.

    It does where the two work at one scale, which each takes from those of its operands.
    """

    def scales(op: fx.Node) -> list[float]:
        grids = [groups.grid(node) for node in op.all_input_nodes if node in groups.dequantises]
        return [grid[0] for grid in grids if isinstance(grid[0], float)]

    wide = groups.members("computes_in_32_bits")
    for second in wide:
        for node in second.all_input_nodes:
            if node in groups.dequantises and operand(node) in groups.quantises:
                first = operand(operand(node))
                pairs = [(a, b) for a in scales(first) for b in scales(second)]
                if first in wide and any(math.isclose(a, b, rel_tol=1e-5) for a, b in pairs):
                    yield first, second

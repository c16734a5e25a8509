"""From the engine's terms to a new FX graph. What did not change is copied as it was written."""

import copy
from dataclasses import dataclass, field

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from rewrite_engine.ir.terms import Graph, Node

from ..lower.boundary import Boundary
from ..lower.lowering import Lowered
from ..ops.calls import nodes_in
from . import objections, provenance
from .assertions import assert_assumptions
from .builder import Builder, Objection
from .calls import CallEmitter
from .delegates import put_channels_back
from .folding import Folding
from .groups import finish_groups
from .moved import Meter
from .outputs import finish_outputs

_FREED = ("free_input", "free_output")


@dataclass
class Constant:
    """A folded constant: its node, its data, and the old node of the weight that it comes from."""

    node: fx.Node
    tensor: torch.Tensor
    source: fx.Node | None
    suffix: str
    """What its name adds to that weight's."""


@dataclass
class Emitted:
    graph: fx.Graph
    nodes: dict[int, fx.Node] = field(default_factory=dict)
    """By position in the engine's graph."""
    inputs: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """Placeholders, old to new."""
    watched: dict[fx.Node, fx.Node] = field(default_factory=dict)
    constants: list[Constant] = field(default_factory=list)
    dropped: list[fx.Node] = field(default_factory=list)
    """The old nodes of weights that were read before, and are not now."""
    input_orders: dict[fx.Node, tuple[int, ...]] = field(default_factory=dict)
    output_orders: dict[int, tuple[int, ...]] = field(default_factory=dict)
    moved_bytes: int = 0
    objections: list[Objection] = field(default_factory=list)
    """If there are any, the graph has the right values but must not be used."""


def emit(
    graph: Graph, lowered: Lowered, boundary: Boundary, folding: Folding, gain: float
) -> Emitted:
    """`gain` is how much less `graph` costs than the lowered one."""
    builder = Builder(lowered)
    is_freed = boundary.free_inputs or boundary.free_outputs
    if graph is lowered.graph and not folding.tensors and not is_freed:
        result = _verbatim(builder, boundary)
    else:
        result = _Emitter(graph, builder, boundary, folding).run()
        finish_groups(builder, graph, result.nodes)
        put_channels_back(builder, graph, result.nodes)
        objections.check_aliased_inputs(builder)
        objections.check_copies(builder, graph, gain)
    result.moved_bytes = Meter(builder, lowered).total(
        result.graph.nodes, graph, result.nodes.items()
    )
    result.objections = builder.objections
    result.graph.set_codegen(copy.copy(lowered.annotated.module.graph._codegen))
    if not lowered.annotated.sizes_are_guessed:
        for new, value in builder.values.items():
            if isinstance(value, (FakeTensor, torch.Tensor, torch.SymInt, list, tuple)):
                new.meta["val"] = value
    # Its helpers refer back to it, so its tables would be left for the collector to walk.
    vars(builder).clear()
    return result


def _verbatim(builder: Builder, boundary: Boundary) -> Emitted:
    """With nothing rewritten, nothing is assumed either: even sizes are worked out as before."""
    lowered = builder.lowered
    copies: dict[fx.Node, fx.Node] = {}
    for old in lowered.annotated.nodes:
        copies[old] = builder.copied(old, copies.__getitem__)
        provenance.inherit(copies[old], old, keeps_value=True)
    return Emitted(
        builder.graph,
        nodes={index: copies[old] for index, old in enumerate(lowered.sources)},
        inputs={old: copies[old] for old in lowered.annotated.placeholders},
        watched={old: copies[old] for old in boundary.watched},
    )


class _Emitter:
    def __init__(
        self, graph: Graph, builder: Builder, boundary: Boundary, folding: Folding
    ) -> None:
        self.graph = graph
        self.builder = builder
        self.lowered = builder.lowered
        self.boundary = boundary
        self.folding = folding
        self.calls = CallEmitter(graph, builder, {*folding.tensors, *folding.skipped})
        self.result = Emitted(
            builder.graph, inputs=builder.inputs, input_orders=builder.input_orders
        )
        self.checks = dict(self.lowered.checks)

    def run(self) -> Emitted:
        lowered, result = self.lowered, self.result
        for node in self.graph.nodes if self.boundary.free_inputs else ():
            if node.op.name == "free_input":
                source = lowered.sources[node.origin]
                result.input_orders.setdefault(source, node.op.params["order"])
        for source in lowered.annotated.placeholders:
            result.inputs[source] = self._leaf(source)
        for source, new in result.inputs.items() if self.checks else ():
            self._check_types(source, new)
        if lowered.annotated.sizes_are_guessed:
            assert_assumptions(self.builder)
        emitted, values, folding = result.nodes, self.builder.values, self.folding
        for index, node in enumerate(self.graph.nodes):
            source = lowered.sources[node.origin]
            if index in folding.tensors:
                emitted[index] = self._constant(index, node)
            elif index in folding.skipped:
                continue
            elif node.op.name in _FREED:
                emitted[index] = self._freed(node, source)
            elif node.rules or source.op not in ("placeholder", "get_attr"):
                first, operands = len(values), [*map(emitted.__getitem__, node.inputs)]
                new = emitted[index] = self.calls.emit(node, source, operands)
                if len(values) > first + 1:
                    self._describe_helpers(first, source)
                if self.checks and node.op.name == lowered.graph.nodes[node.origin].op.name:
                    self._check_types(source, new)
            else:
                emitted[index] = result.inputs.get(source) or self._leaf(source)
                if self.checks:
                    self._check_types(source, emitted[index])
        self._outputs()
        self._drop_unread_weights()
        return result

    def _freed(self, node: Node, source: fx.Node) -> fx.Node:
        if node.op.name == "free_output":
            return self.result.nodes[node.inputs[0]]
        have, wanted = self.result.input_orders[source], node.op.params["order"]
        new, dims = self.result.inputs[source], tuple(map(have.index, wanted))
        return new if have == wanted else self.builder.permute(new, dims)

    def _leaf(self, source: fx.Node) -> fx.Node:
        builder, order = self.builder, self.result.input_orders.get(source)
        new = builder.copied(source, builder.inputs.__getitem__)
        provenance.inherit(new, source, not order)
        builder.sources[new] = source
        if order:
            # A freed input arrives contiguous, whichever order it has.
            type = builder.type_of(new)
            shape = tuple([type.shape[axis] for axis in order])
            builder.values[new] = builder.dialect.fake(type.with_shape(shape))
        else:
            builder.untouched[new] = source
        return new

    def _constant(self, index: int, node: Node) -> fx.Node:
        value, graph = self.builder.dialect.fake(node.type), self.builder.graph
        suffix, leaf = f"_folded{self.folding.recipes[index]}", self.folding.leaves[index]
        if leaf is None:
            source, first_input = None, self.boundary.first_input
            if first_input is None:
                new = self.builder.add("get_attr", "", (), {}, value, f"c{suffix}")
            else:
                with graph.inserting_before(self.result.inputs[first_input]):
                    new = self.builder.add("placeholder", "", (), {}, value, f"c{suffix}")
        else:
            source = self.lowered.sources[self.graph.nodes[leaf].origin]
            before = self.result.inputs.get(source) or next(iter(reversed(graph.nodes)), None)
            with graph.inserting_after(before):
                new = self.builder.add(source.op, "", (), {}, value, source.name + suffix)
            # Only calls have a stack trace or a handle, where weights are placeholders.
            is_lifted = source.op == "placeholder"
            provenance.derive(new, source, ["custom"] if is_lifted else provenance.ALWAYS_TRUE)
        new.target = new.name
        self.result.constants.append(Constant(new, self.folding.tensors[index], source, suffix))
        return new

    def _describe_helpers(self, first: int, source: fx.Node) -> None:
        """Sizes and copies made on the way belong to the same line of the user's code."""
        added = reversed(self.builder.values)
        for _ in range(len(self.builder.values) - first):
            if not (new := next(added)).meta:
                provenance.derive(new, source)

    def _check_types(self, source: fx.Node, new: fx.Node) -> None:
        for check in self.checks.pop(source, ()):
            copied = self.builder.copied(check, lambda _: new)
            provenance.inherit(copied, check, keeps_value=True)

    def _outputs(self) -> None:
        lowered, result, builder = self.lowered, self.result, self.builder
        roots = iter(self.graph.outputs)
        slots = {}
        for slot, old in enumerate(lowered.outputs):
            if old not in lowered.sizes:
                node = self.graph.nodes[root := next(roots)]
                slots[slot] = result.nodes[root]
                if node.op.name == "free_output":
                    result.output_orders[slot] = node.op.params["order"]
        watched = [old for old in self.boundary.watched if old not in lowered.sizes]
        result.watched = {old: result.nodes[next(roots)] for old in watched}

        first, old_output = len(builder.values), lowered.annotated.nodes[-1]
        unfinished, slots = slots, finish_outputs(slots, builder, self.boundary)
        values = [
            slots.get(slot) or builder.sized(lowered.sizes[old])
            for slot, old in enumerate(lowered.outputs)
        ]
        self._describe_helpers(first, next(iter(nodes_in(old_output.args)), old_output))
        supply = iter(values)
        returned = fx.node.map_arg(old_output.args[0], lambda _: next(supply))
        output = result.graph.output(returned, old_output.type)
        provenance.inherit(output, old_output, keeps_value=False)
        self._drop_unread_views(list(unfinished.values()))

    def _drop_unread_views(self, pending: list[fx.Node]) -> None:
        """Those that were written again, over a copy."""
        builder, watched = self.builder, set(self.result.watched.values())
        for node in pending:
            if node in builder.calls and not node.users and node not in watched:
                pending += node.all_input_nodes[:1]
                builder.graph.erase_node(node)
                del builder.values[node], builder.calls[node]

    def _drop_unread_weights(self) -> None:
        if not self.folding.leaves:
            return
        leaves = [new for new in self.builder.values if not new.op.startswith("call")]
        kept = {self.builder.sources.get(new): new for new in leaves}
        for old in self.lowered.annotated.stored:
            new = kept.get(old)
            if old.users and (new is None or not new.users):
                self.result.dropped.append(old)
                if new is not None:
                    self.result.graph.erase_node(new)
                    del self.builder.values[new]
                    self.result.inputs.pop(old, None)

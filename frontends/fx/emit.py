"""From the engine's terms to a new FX graph. What did not change is copied as it was written."""

import copy
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from rewrite_engine.errors import RewriteError
from rewrite_engine.frontends.fx import fakes, provenance, schemas, strides
from rewrite_engine.frontends.fx.builder import Builder, Style
from rewrite_engine.frontends.fx.calls import nodes_in
from rewrite_engine.frontends.fx.dialect import target_of
from rewrite_engine.frontends.fx.folding import Folding
from rewrite_engine.frontends.fx.lower import Boundary, Lowered
from rewrite_engine.frontends.fx.outputs import Memory, finish_outputs
from rewrite_engine.frontends.fx.strides import Need
from rewrite_engine.frontends.fx.symbols import UNKNOWN
from rewrite_engine.terms import OPAQUE, Graph, Node


@dataclass
class Constant:
    """A folded constant: its node, its data, and the old node of the weight that it comes from."""

    node: fx.Node
    tensor: torch.Tensor
    source: fx.Node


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


def emit(graph: Graph, lowered: Lowered, boundary: Boundary, folding: Folding) -> Emitted:
    return _Emitter(graph, lowered, boundary, folding).run()


class _Emitter:
    def __init__(
        self, graph: Graph, lowered: Lowered, boundary: Boundary, folding: Folding
    ) -> None:
        self.graph = graph
        self.lowered = lowered
        self.boundary = boundary
        self.folding = folding
        self.old_values = lowered.annotated.values
        self.builder = builder = Builder(lowered)
        self.memory = Memory(lowered, builder)
        self.result = Emitted(
            builder.graph, inputs=builder.inputs, input_orders=builder.input_orders
        )
        self.broken: set[int] = set()
        if graph is not lowered.graph or folding.tensors:
            self.broken = provenance.broken_calls(
                graph, lowered, {*folding.tensors, *folding.skipped}
            )
        self.readers = [len(users) for users in graph.users()]
        for output in graph.outputs:
            self.readers[output] += 1
        self.untouched: set[fx.Node] = set()
        """New nodes that nothing before them has changed for."""
        self.checks = dict(lowered.checks)

    def run(self) -> Emitted:
        result, builder, annotated = self.result, self.builder, self.lowered.annotated
        for node in self.graph.nodes:
            if node.op.name == "free_input":
                result.input_orders.setdefault(
                    self.lowered.sources[node.origin], node.op.params["order"]
                )
        for source in annotated.placeholders:
            builder.inputs[source] = self._leaf(source)
        if annotated.sizes_are_guessed and self.graph is not self.lowered.graph:
            self._assert_sizes()
        for index, node in enumerate(self.graph.nodes):
            if index not in self.folding.skipped:
                result.nodes[index] = self._node(index, node)
        self._outputs()
        self._drop_unread_weights()
        if not annotated.sizes_are_guessed:
            for new, value in builder.values.items():
                if isinstance(value, torch.Tensor | torch.SymInt | list | tuple):
                    new.meta["val"] = value
        return result

    def _leaf(self, source: fx.Node) -> fx.Node:
        value = self.old_values.get(source)
        order = self.result.input_orders.get(source)
        if is_reordered := bool(order and list(order) != sorted(order)):
            type = self.builder.dialect.symbols.type(value)
            value = self.builder.dialect.fake(
                type.with_shape(tuple([type.shape[i] for i in order or ()]))
            )
        new = self.builder.add(source.op, source.target, source.args, {}, value, source.name)
        new.type = source.type
        new.meta = provenance.inherited(source, True, not is_reordered, is_broken=False)
        self.memory.record(new, source, is_intact=not is_reordered)
        if not is_reordered:
            self.untouched.add(new)
        self._check_types(source, new)
        return new

    def _assert_sizes(self) -> None:
        """A graph that took any size now says which sizes its rewrites have counted on."""
        builder = self.builder
        for source, new in builder.inputs.items():
            for axis, size in enumerate(builder.type_of(new).shape):
                known = builder.sized(size)
                if not isinstance(known, fx.Node) or known.args != (new, axis):
                    found = builder.graph.call_method("size", (new, axis))
                    is_equal = builder.graph.call_function(operator.eq, (found, known))
                    message = f"axis {axis} of input {source.name} must keep the size it was optimized for"
                    builder.graph.call_function(torch._assert, (is_equal, message))

    def _node(self, index: int, node: Node) -> fx.Node:
        source = self.lowered.sources[node.origin]
        if index in self.folding.tensors:
            return self._constant(index, node)
        if node.op.name == "free_input":
            have, wanted = self.result.input_orders[source], node.op.params["order"]
            new = self.builder.inputs[source]
            return (
                new if have == wanted else self.builder.permute(new, tuple(map(have.index, wanted)))
            )
        operands = [self.result.nodes[i] for i in node.inputs]
        if node.op.name == "free_output":
            return operands[0]
        if not node.rules and not source.op.startswith("call"):
            return self.builder.inputs.get(source) or self._leaf(source)
        first = len(self.builder.values)
        new = self._copied(node, source, operands) or self._built(node, source, operands)
        self._describe_helpers(first, source)
        if node.op.name == self.lowered.graph.nodes[node.origin].op.name:
            self._check_types(source, new)
        return new

    def _describe_helpers(self, first: int, source: fx.Node) -> None:
        """Sizes and copies made on the way belong to the same line of the user's code."""
        added = reversed(self.builder.values)
        for _ in range(len(self.builder.values) - first):
            if not (new := next(added)).meta:
                new.meta = provenance.inherited(source, False, False, is_broken=True)

    def _constant(self, index: int, node: Node) -> fx.Node:
        source = self.lowered.sources[self.graph.nodes[self.folding.leaves[index]].origin]
        value = self.builder.dialect.fake(node.type)
        is_input = source.op == "placeholder"
        with self.builder.graph.inserting_after(self.builder.inputs.get(source) or self._last()):
            new = self.builder.add(source.op, "", (), {}, value, f"{source.name}_folded")
        new.target = new.name
        new.meta = {} if is_input else provenance.inherited(source, False, False, is_broken=True)
        self.memory.record(new, None, is_intact=False)
        self.result.constants.append(Constant(new, self.folding.tensors[index], source))
        return new

    def _last(self) -> fx.Node | None:
        return next(iter(reversed(self.builder.graph.nodes)), None)

    def _copied(self, node: Node, source: fx.Node, operands: list[fx.Node]) -> fx.Node | None:
        """The old call on the new operands, if it still means what the node does."""
        lowered, builder = self.lowered, self.builder
        old_operands = lowered.operands[node.origin]
        if not self._is_same_call(node, source):
            return None
        mapping = dict(zip(old_operands, operands, strict=False))
        if any(mapping[old] is not new for old, new in zip(old_operands, operands, strict=False)):
            return None
        for other in source.all_input_nodes:
            if other in lowered.sizes:
                continue
            if other not in mapping:
                if other not in builder.inputs or torch.is_tensor(self.old_values[other]):
                    return None
                mapping[other] = builder.inputs[other]
        call = lowered.annotated.calls.get(source)
        is_untouched = not node.rules and all(
            new in self.untouched and self.memory.sources[new] is old
            for old, new in mapping.items()
        )
        if not is_untouched:
            if call and node.op.name == "view" and node.op.variant != OPAQUE:
                if strides.may_refuse(call.op) and not self._allow_view(call.op, node, mapping):
                    return None
            elif (need := self._need(node, source)) is not Need.ANY:
                mapping = {old: self._meeting(need, new, old) for old, new in mapping.items()}

        def argument(old: fx.Node) -> Any:
            return mapping[old] if old in mapping else builder.sized(lowered.sizes[old])

        args, kwargs = fx.node.map_arg((source.args, source.kwargs), argument)
        if node.rules and kwargs.get("dim_order") is not None:
            kwargs = {**kwargs, "dim_order": list(range(len(node.type.shape)))}
        new = builder.add(
            source.op, source.target, args, kwargs, self.old_values.get(source), source.name
        )
        new.type = source.type
        keeps_value = is_untouched or (
            not node.rules
            and all(
                fakes.same_strides(builder.values[n], self.old_values.get(o))
                for o, n in mapping.items()
            )
        )
        keeps_value |= node.op.variant == OPAQUE and (
            node.type == UNKNOWN or source in lowered.effects.pinned
        )
        if not keeps_value:
            self._evaluate(new, node)
        new.meta = provenance.inherited(source, True, keeps_value, node.origin in self.broken)
        self.memory.record(new, source if not node.rules else None, keeps_value)
        if is_untouched:
            self.untouched.add(new)
        return new

    def _is_same_call(self, node: Node, source: fx.Node) -> bool:
        old = self.lowered.graph.nodes[node.origin]
        if source in self.lowered.effects.functional:
            return not node.rules and self._may_overwrite(node, old)
        if not node.rules:
            return True
        # A call may count its axes from the end, or name none, so only rank-blind ones move.
        is_rank_blind = node.op.name == "_to_copy" or self.lowered.dialect.has_tag(
            node.op, "pointwise"
        )
        return is_rank_blind and node.op.same_call(old.op)

    def _may_overwrite(self, node: Node, old: Node) -> bool:
        """An in-place op stays so if it writes a tensor that is still made for it alone."""
        operand = self.graph.nodes[node.inputs[0]]
        new = self.result.nodes[node.inputs[0]]
        is_own = not operand.rules and operand.origin == old.inputs[0] and not operand.type.constant
        is_fresh = (
            self.memory.is_fresh(new) or self.memory.sources[new] in self.lowered.effects.functional
        )
        return (
            is_own
            and self.readers[node.inputs[0]] == 1
            and (is_fresh or self.graph is self.lowered.graph)
        )

    def _allow_view(self, op: Any, node: Node, mapping: dict[fx.Node, fx.Node]) -> bool:
        """Makes the old spelling of a view legal again. False if another spelling is better."""
        if self.builder.style is Style.PYTHON or "strided" in schemas.name_of(op):
            return False
        old = self.lowered.operands[node.origin][0]
        value = self.builder.values[mapping[old]]
        if not fakes.same_strides(value, self.old_values[old]) and not strides.can_view(
            value, node.type.shape
        ):
            mapping[old] = self.builder.contiguous(mapping[old])
        return True

    def _need(self, node: Node, source: fx.Node) -> Need:
        call = self.lowered.annotated.calls.get(source)
        if node.op.variant != OPAQUE:
            return Need.ANY if node.op.name == "getitem" else strides.need_of(target_of(node.op))
        if source in self.lowered.effects.pinned:
            is_blind = call and call.op.namespace == "aten" and not call.op._schema.returns
            return Need.ANY if is_blind else Need.EXACT
        if node.type == UNKNOWN:
            return Need.EXACT
        return strides.need_of(call.op) if call else Need.CONTIGUOUS

    def _meeting(self, need: Need, new: fx.Node, old: fx.Node | None) -> fx.Node:
        value, old_value = self.builder.values[new], self.old_values.get(old)  # type: ignore[arg-type]
        if not isinstance(value, torch.Tensor) or self.builder.type_of(new) == UNKNOWN:
            return new
        if not isinstance(old_value, torch.Tensor):
            return self.builder.contiguous(new)
        if need is Need.EXACT:
            return self.builder.restrided(new, old_value)
        return new if fakes.same_strides(value, old_value) else self.builder.contiguous(new)

    def _built(self, node: Node, source: fx.Node, operands: list[fx.Node]) -> fx.Node:
        builder = self.builder
        if node.op.name == "view":
            is_legal = builder.style is not Style.CORE or strides.can_view(
                builder.values[operands[0]], node.type.shape
            )
            operands = operands if is_legal else [builder.contiguous(operands[0])]
        elif (need := self._need(node, source)) is not Need.ANY:
            operands = [self._meeting(need, operand, None) for operand in operands]
        is_same_op = node.op.name == self.lowered.graph.nodes[node.origin].op.name
        is_same_op &= not (node.rules and node.op.name in ("permute", "view"))
        new = builder.term(node.op, operands, node.type, source.name if is_same_op else None)
        self._check_value(new, node)
        new.meta = provenance.inherited(source, is_same_op, False, node.origin in self.broken)
        self.memory.record(new, None, is_intact=False)
        return new

    def _evaluate(self, new: fx.Node, node: Node) -> None:
        self.builder.evaluate(new, node.type)
        self._check_value(new, node)

    def _check_value(self, new: fx.Node, node: Node) -> None:
        """Torch's own opinion of each new node is the last check on an op's description."""
        if self.builder.style is Style.EDGE or node.type == UNKNOWN:
            return
        found = self.builder.type_of(new)
        sizes = [
            n for type in (*node.type.items, node.type, *found.items, found) for n in type.shape
        ]
        if all(isinstance(size, int) for size in sizes) and not found.agrees_with(node.type):
            raise RewriteError(
                f"`{node.op}` gives {found} where {', '.join(node.rules) or 'the graph'} expected "
                f"{node.type}, at node `{self.lowered.sources[node.origin].name}`: "
                "is the op's description right?"
            )

    def _check_types(self, source: fx.Node, new: fx.Node) -> None:
        for check in self.checks.pop(source, ()):
            args, kwargs = fx.node.map_arg((check.args, check.kwargs), lambda _: new)
            copied = self.builder.add(check.op, check.target, args, kwargs, None, check.name)
            copied.meta = provenance.inherited(check, True, True, is_broken=False)

    def _outputs(self) -> None:
        lowered, result = self.lowered, self.result
        old_output = lowered.annotated.nodes[-1]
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
        first = len(self.builder.values)
        slots = finish_outputs(slots, self.memory, self.untouched, self.boundary)
        values = iter(
            [
                slots.get(i) or self.builder.sized(lowered.sizes[old])
                for i, old in enumerate(lowered.outputs)
            ]
        )
        self._describe_helpers(first, next(iter(nodes_in(old_output.args)), old_output))
        output = result.graph.output(
            fx.node.map_arg(old_output.args[0], lambda _: next(values)), old_output.type
        )
        output.meta = provenance.inherited(
            old_output, True, self.graph is lowered.graph, is_broken=False
        )
        result.graph.set_codegen(copy.copy(lowered.annotated.module.graph._codegen))

    def _drop_unread_weights(self) -> None:
        stored = self.lowered.annotated.stored
        kept = {
            self.memory.sources.get(new): new
            for new in self.builder.values
            if not new.op.startswith("call")
        }
        for old in stored:
            new = kept.get(old)
            if old.users and (new is None or not new.users) and self.folding.leaves:
                self.result.dropped.append(old)
                if new is not None:
                    self.result.graph.erase_node(new)
                    del self.builder.values[new]
                    self.result.inputs.pop(old, None)

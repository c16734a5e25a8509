"""One call of the new graph: the old one on new operands where that will do, else a new one."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from rewrite_engine.errors import RewriteError
from rewrite_engine.frontends.fx import fakes, provenance, schemas, strides
from rewrite_engine.frontends.fx.builder import Style
from rewrite_engine.frontends.fx.dialect import target_of
from rewrite_engine.frontends.fx.memory import Memory
from rewrite_engine.frontends.fx.strides import Need
from rewrite_engine.frontends.fx.symbols import UNKNOWN
from rewrite_engine.terms import OPAQUE, Graph, Node

_Operands = dict[fx.Node, fx.Node]
"""A call's operands, old to new."""


class CallEmitter:
    def __init__(self, graph: Graph, memory: Memory, folded: Collection[int]) -> None:
        self.graph = graph
        self.memory = memory
        self.builder = memory.builder
        self.lowered = memory.builder.lowered
        self.old_values = self.lowered.annotated.values
        self.broken = provenance.broken_calls(graph, self.lowered, folded)
        self.users = graph.users() if self.lowered.effects.functional else []

    def emit(self, node: Node, operands: list[fx.Node]) -> fx.Node:
        new, builder = self._call(node, operands), self.builder
        if builder.doubts_old_strides and not builder.doubts_strides:
            inputs = new.all_input_nodes
            builder.doubts_strides = strides.is_misjudged(node.op.name, inputs, builder.values)
        return new

    def _call(self, node: Node, operands: list[fx.Node]) -> fx.Node:
        source = self.lowered.sources[node.origin]
        is_same = self._is_same_call(node, source, operands)
        mapping = self._mapping(node, source, operands) if is_same else None
        if mapping is None:
            return self._built(node, source, operands)
        untouched = self.memory.untouched
        if not node.rules and all(untouched.get(new) is old for old, new in mapping.items()):
            return self._copied(node, source, mapping, is_untouched=True)
        mapping = self._with_strides(node, source, mapping)
        if mapping is None:
            return self._built(node, source, operands)
        return self._copied(node, source, mapping, is_untouched=False)

    def _is_same_call(self, node: Node, source: fx.Node, operands: list[fx.Node]) -> bool:
        old = self.lowered.graph.nodes[node.origin]
        if source in self.lowered.effects.functional:
            return not node.rules and self._may_overwrite(node.inputs[0], operands[0], old)
        if not node.rules:
            return True
        # A call may count its axes from the end, or name none, so only rank-blind ones move.
        is_pointwise = self.lowered.dialect.has_tag(node.op, "pointwise")
        return (is_pointwise or node.op.name == "_to_copy") and node.op.same_call(old.op)

    def _may_overwrite(self, index: int, new: fx.Node, old: Node) -> bool:
        """An in-place op stays so if it writes a tensor that is still made for it alone."""
        operand, memory = self.graph.nodes[index], self.memory
        is_own = not operand.rules and operand.origin == old.inputs[0] and not operand.type.constant
        is_private = len(self.users[index]) == 1 and index not in self.graph.outputs
        is_fresh = (
            memory.is_fresh(new) or memory.sources.get(new) in self.lowered.effects.functional
        )
        return is_own and is_private and is_fresh

    def _mapping(self, node: Node, source: fx.Node, operands: list[fx.Node]) -> _Operands | None:
        """`None` if the old call reads something that has no one counterpart now."""
        mapping: _Operands = {}
        for old, new in zip(self.lowered.operands[node.origin], operands, strict=False):
            if mapping.setdefault(old, new) is not new:
                return None
        for other in source.all_input_nodes:
            if other not in mapping and other not in self.lowered.sizes:
                if other not in self.builder.inputs or torch.is_tensor(self.old_values[other]):
                    return None
                mapping[other] = self.builder.inputs[other]
        return mapping

    def _with_strides(self, node: Node, source: fx.Node, mapping: _Operands) -> _Operands | None:
        """Operands that the old call can take. `None` if another spelling is better."""
        call = self.lowered.annotated.calls.get(source)
        if not call or node.op.name != "view" or node.op.variant == OPAQUE:
            if (need := self._need(node, source)) is Need.ANY:
                return mapping
            mapping = {old: self._meeting(need, new, old) for old, new in mapping.items()}
            if source.op == "call_module":
                return mapping
            return {old: self._for_any_input(new, old) for old, new in mapping.items()}
        if not strides.may_refuse(call.op):
            return mapping
        is_lenient = self.builder.style in (Style.COMPOSITE, Style.PYTHON)
        if is_lenient or "strided" in schemas.name_of(call.op):
            return None
        old = self.lowered.operands[node.origin][0]
        if fakes.same_strides(self.builder.values[mapping[old]], self.old_values[old]):
            return mapping
        return {**mapping, old: self._viewable(mapping[old], node)}

    def _for_any_input(self, new: fx.Node, old: fx.Node) -> fx.Node:
        """Python's operands have the strides of run time, which a dropped copy may have set."""
        builder, old_value = self.builder, self.old_values.get(old)
        if builder.style is not Style.PYTHON or not builder.type_of(new).dtype:
            return new
        is_touched = self.memory.untouched.get(new) is not old
        if is_touched and isinstance(old_value, torch.Tensor) and fakes.is_contiguous(old_value):
            # What is written must be the tensor itself.
            is_kept = old in self.lowered.effects.pinned or old in self.lowered.effects.written
            return new if is_kept else builder.contiguous(new, is_sure=False)
        return new

    def _viewable(self, operand: fx.Node, view: Node) -> fx.Node:
        if self.builder.doubts_strides:
            return self.builder.contiguous(operand, is_sure=False)
        is_legal = strides.can_view(self.builder.values[operand], view.type.shape)
        return operand if is_legal else self.builder.contiguous(operand)

    def _need(self, node: Node, source: fx.Node) -> Need:
        if node.op.variant != OPAQUE:
            return Need.ANY if node.op.name == "getitem" else strides.need_of(target_of(node.op))
        call = self.lowered.annotated.calls.get(source)
        if source in self.lowered.effects.pinned:
            return strides.need_of_pinned(*call) if call else Need.EXACT
        if node.type == UNKNOWN:
            return Need.EXACT
        return strides.need_of(call.op) if call else Need.CONTIGUOUS

    def _meeting(self, need: Need, new: fx.Node, old: fx.Node | None) -> fx.Node:
        """`new`, or a copy of it that has the strides that are needed."""
        if need is Need.ANY or not self.builder.type_of(new).dtype:
            return new
        old_value = None if old is None else self.old_values.get(old)
        if need is Need.ALIGNED:
            value = self.builder.values[new]
            is_aligned = fakes.same_place(value, old_value) or fakes.is_packed(value)
            return new if is_aligned or self.lowered.is_edge else self.builder.copy(new)
        if not isinstance(old_value, torch.Tensor):
            return self.builder.contiguous(new)
        if need is Need.SAME_LAYOUT and fakes.same_layout(self.builder.values[new], old_value):
            return new
        if need in (Need.SAME_LAYOUT, Need.EXACT):
            return self.builder.restrided(new, old_value)
        is_as_before = fakes.same_strides(self.builder.values[new], old_value)
        return new if is_as_before else self.builder.contiguous(new)

    def _copied(
        self, node: Node, source: fx.Node, mapping: _Operands, is_untouched: bool
    ) -> fx.Node:
        def argument(old: fx.Node) -> Any:
            return mapping[old] if old in mapping else self.builder.sized(self.lowered.sizes[old])

        args, kwargs = fx.node.map_arg((source.args, source.kwargs), argument)
        if node.rules and kwargs.get("dim_order") is not None:
            kwargs = {**kwargs, "dim_order": list(range(len(node.type.shape)))}
        new = self.builder.like(source, args, kwargs, self.old_values.get(source))
        keeps_value = is_untouched or self._keeps_value(node, source, mapping)
        if not keeps_value:
            self.builder.evaluate(new, node.type)
            self._check_value(new, node)
        new.meta.update(provenance.inherited(source, keeps_value, node.origin in self.broken))
        if not node.rules:
            self.memory.record(new, source, keeps_value, is_untouched)
        return new

    def _keeps_value(self, node: Node, source: fx.Node, mapping: _Operands) -> bool:
        """Whether the old fake value still describes the result, strides included."""
        if node.op.variant == OPAQUE and (
            node.type == UNKNOWN or source in self.lowered.effects.pinned
        ):
            return True
        return not node.rules and all(
            fakes.same_place(self.builder.values[new], self.old_values.get(old))
            for old, new in mapping.items()
        )

    def _built(self, node: Node, source: fx.Node, operands: list[fx.Node]) -> fx.Node:
        if node.op.name != "view":
            need = self._need(node, source)
            operands = [self._meeting(need, operand, None) for operand in operands]
        elif self.builder.style is Style.CORE:
            operands = [self._viewable(operands[0], node)]
        is_same_op = node.op.name == self.lowered.graph.nodes[node.origin].op.name
        is_same_op &= not (node.rules and node.op.name in ("permute", "view"))
        new = self.builder.term(node.op, operands, node.type, source.name if is_same_op else None)
        self._check_value(new, node)
        if is_same_op:
            new.meta.update(provenance.inherited(source, False, node.origin in self.broken))
        else:
            new.meta.update(provenance.origin_of(source))
        return new

    def _check_value(self, new: fx.Node, node: Node) -> None:
        """Torch's own opinion of each new node is the last check on an op's description."""
        if self.builder.style is Style.EDGE or node.type == UNKNOWN:
            return
        found = self.builder.type_of(new)
        types = (*node.type.items, node.type, *found.items, found)
        is_static = all(isinstance(size, int) for type in types for size in type.shape)
        if is_static and not found.agrees_with(node.type):
            raise RewriteError(
                f"`{node.op}` gives {found} where {', '.join(node.rules) or 'the graph'} expected "
                f"{node.type}, at node {self.lowered.describe(node.origin)}: "
                "is the op's description right?"
            )

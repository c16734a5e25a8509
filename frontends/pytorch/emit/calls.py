"""One call of the new graph: the old one on new operands where that will do, else a new one."""

from collections.abc import Collection

import torch
from torch import fx

from rewrite_engine.errors import RewriteError
from rewrite_engine.ir.terms import OPAQUE, Graph, Node, Type, written_as
from rewrite_engine.language.evaluate import Context

from ..ops import fakes, natures, qparams
from ..ops.dialect import target_of
from ..ops.symbols import UNKNOWN
from . import needs, provenance
from .builder import Builder, Style
from .needs import Need

_SEEN = "a later op sees its strides"

_Operands = dict[fx.Node, fx.Node]
"""A call's operands, old to new."""


class CallEmitter:
    def __init__(self, graph: Graph, builder: Builder, folded: Collection[int]) -> None:
        self.graph = graph
        self.builder = builder
        self.lowered = builder.lowered
        self.old_values = self.lowered.annotated.values
        self.context = Context(self.lowered.dialect.rules, self.lowered.dialect)
        self.broken = provenance.broken_calls(graph, self.lowered, folded)
        self.functional = self.lowered.effects.functional
        self.users = graph.users() if self.functional else []
        self.is_edge = builder.is_edge

    def emit(self, node: Node, source: fx.Node, operands: list[fx.Node]) -> fx.Node:
        new = self._call(node, source, operands)
        if node.rules and node.op.notes:
            qparams.follow(new, node.op, self.builder.values)
        elif node.rules and node.op.name in ("permute", "view"):
            qparams.pass_through(new, node.op)
        return new

    def _call(self, node: Node, source: fx.Node, operands: list[fx.Node]) -> fx.Node:
        if source in self.lowered.reformatted and node.op.variant != OPAQUE:
            return self._built(node, source, operands)
        if (node.rules or source in self.functional) and not self._is_same_call(node, operands):
            return self._built(node, source, operands)
        olds = self.lowered.operands[node.origin]
        mapping = dict(zip(olds, operands))  # noqa: B905 (a keyword is slow)
        is_whole = len(mapping) == len(olds) == len(source._input_nodes)
        if not (is_whole or self._complete(mapping, olds, operands, source)):
            return self._built(node, source, operands)
        is_untouched, untouched = not node.rules, self.builder.untouched
        for old, new in mapping.items():
            is_untouched = is_untouched and untouched.get(new) is old
        if is_untouched or (self.is_edge and node.op.name != "view"):
            return self._copied(node, source, mapping, is_untouched)
        if (mended := self._with_strides(node, source, mapping)) is None:
            return self._built(node, source, operands)
        return self._copied(node, source, mended, is_untouched=False)

    def _is_same_call(self, node: Node, operands: list[fx.Node]) -> bool:
        """For a node that a rule has built, or that was in place."""
        old = self.lowered.graph.nodes[node.origin]
        if self.lowered.sources[node.origin] in self.functional:
            return not node.rules and self._may_overwrite(node.inputs[0], operands[0], old)
        # A call may count its axes from the end, or name none, so only rank-blind ones move.
        return (
            node.op.same_call(old.op)
            and not written_as(node.op)
            and (node.op.name == "_to_copy" or self.lowered.dialect.has_tag(node.op, "pointwise"))
        )

    def _may_overwrite(self, index: int, new: fx.Node, old: Node) -> bool:
        """An in-place op stays so if it writes a tensor that is still made for it alone."""
        operand, builder = self.graph.nodes[index], self.builder
        is_own = not operand.rules and operand.origin == old.inputs[0] and not operand.type.constant
        is_private = len(self.users[index]) == 1 and index not in self.graph.outputs
        is_fresh = new.op.startswith("call") and not builder.memory.link(new).operands
        is_fresh |= builder.sources.get(new) in self.functional
        return is_own and is_private and is_fresh

    def _complete(
        self, mapping: _Operands, olds: list[fx.Node], news: list[fx.Node], source: fx.Node
    ) -> bool:
        """False if the old call reads something that has no one counterpart now."""
        for other in source.all_input_nodes:
            if other not in mapping and other not in self.lowered.sizes:
                if other not in self.builder.inputs or torch.is_tensor(self.old_values[other]):
                    return False
                mapping[other] = self.builder.inputs[other]
        return [*map(mapping.get, olds)] == news[: len(olds)]

    def _with_strides(self, node: Node, source: fx.Node, mapping: _Operands) -> _Operands | None:
        """Operands that the old call can take. `None` if another spelling is better."""
        call = self.lowered.annotated.calls.get(source)
        if not call or node.op.name != "view" or node.op.variant == OPAQUE:
            need = self._need(node, source)
            return {old: self._meeting(need, new, old) for old, new in mapping.items()}
        if not natures.may_refuse(call.op):
            return None if natures.sees_storage(call.op) else mapping
        if self.builder.style in (Style.COMPOSITE, Style.PYTHON):
            return None
        old = self.lowered.operands[node.origin][0]
        if self.builder.is_as_before(mapping[old], old) and self._fakes_agree(mapping[old], old):
            return mapping
        return {**mapping, old: self._viewable(mapping[old], node, old)}

    def _fakes_agree(self, new: fx.Node, old: fx.Node) -> bool:
        return fakes.same_layout(self.builder.values[new], self.old_values[old])

    def _viewable(self, operand: fx.Node, view: Node, old: fx.Node) -> fx.Node:
        is_legal = self.builder.views.is_legal(operand, view.type.shape)
        return operand if is_legal else self.builder.contiguous(operand, old)

    def _need(self, node: Node, source: fx.Node) -> Need:
        if self.is_edge:
            return Need.ANY
        if node.op.variant == OPAQUE:
            return needs.need_of_node(source, self.lowered, self.context)
        is_item = node.op.name == "getitem"
        return Need.ANY if is_item else needs.need_of(target_of(node.op), self.context)

    def _meeting(self, need: Need, new: fx.Node, old: fx.Node, is_new_op: bool = False) -> fx.Node:
        """`new`, or a copy of it that has the strides that are needed."""
        builder, effects, value = self.builder, self.lowered.effects, self.builder.values[new]
        if need is Need.ANY or not fakes.is_strided(value):
            return new
        if need is Need.UNEXPANDED:
            is_newly = fakes.is_expanded(value) and not fakes.is_expanded(self.old_values[old])
            return builder.contiguous(new, old) if is_newly else new
        if need is Need.EXACT:
            return self._as_it_was(new, old)
        # Written memory must be the tensor itself. What makes it has kept its strides.
        if old in effects.written or old in effects.exposed:
            return new
        has_units = need is Need.ALIGNED and any(map(fakes.is_unit, value.shape))
        if has_units and builder.untouched.get(new) is not old:
            return builder.copy(new, old)  # Nothing is known of the strides of such axes.
        was_contiguous = self.lowered.strides.is_contiguous(old)
        if need is Need.UNKNOWN and was_contiguous and fakes.is_either_format(value):
            need = Need.ALIGNED
        is_as_before = not is_new_op and builder.is_as_before(new, old, need is Need.ALIGNED)
        if need is Need.ALIGNED:
            is_packed = builder.strides.is_contiguous(new) and fakes.is_packed(value)
            is_in_place = is_as_before and fakes.same_place(value, self.old_values[old])
            return new if is_packed or is_in_place else builder.copy(new, old)
        if is_as_before and self._fakes_agree(new, old):
            return new
        is_enough = need is Need.UNKNOWN and not was_contiguous and builder.strides[new].is_known
        return new if is_enough and fakes.is_contiguous(value) else builder.contiguous(new, old)

    def _as_it_was(self, new: fx.Node, old: fx.Node) -> fx.Node:
        builder, effects = self.builder, self.lowered.effects
        if self._has_exact_strides(new, old) and self._fakes_agree(new, old):
            return new
        if builder.type_of(new).dtype and old not in effects.written and old not in effects.exposed:
            new = builder.restrided(new, old)
        if not self._has_exact_strides(new, old):
            builder.object(_SEEN, self.lowered.strides.upstream(old))
        return new

    def _has_exact_strides(self, new: fx.Node, old: fx.Node) -> bool:
        builder = self.builder
        if builder.untouched.get(new) is old:
            return True
        # For an expanded input, the untracked strides of unit axes decide the order of the others.
        has_units = any(map(fakes.is_unit, builder.values[new].shape))
        is_open = has_units and not builder.strides[new].is_fixed
        if is_open and builder.memory.trail(new).home.op == "placeholder":
            return False
        return builder.is_as_before(new, old, is_exact=True)

    def _copied(
        self, node: Node, source: fx.Node, mapping: _Operands, is_untouched: bool
    ) -> fx.Node:
        builder, sizes = self.builder, self.lowered.sizes
        sized = (
            {n: builder.sized(sizes[n]) for n in source._input_nodes if n in sizes} if sizes else {}
        )
        new = builder.copied(source, (sized | mapping if sized else mapping).__getitem__)
        if node.rules and new.kwargs.get("dim_order") is not None:
            new.update_kwarg("dim_order", list(range(len(node.type.shape))))
        is_alike = not node.rules
        for old, operand in () if is_untouched else mapping.items():
            now, before = builder.values.get(operand), self.old_values.get(old)
            # The old fake value describes the result, strides included, only of such operands.
            is_alike = is_alike and (now is before or fakes.same_place(now, before))
        keeps_value = is_alike or not self._evaluated(new, node, source)
        if keeps_value and not is_alike:
            builder.strides.stale.add(new)
        provenance.inherit(new, source, keeps_value, node.origin in self.broken)
        if not node.rules:
            builder.sources[new] = source
            if is_untouched:
                builder.untouched[new] = source
        return new

    def _evaluated(self, new: fx.Node, node: Node, source: fx.Node) -> bool:
        """False for a call that cannot run again: it has effects, or sizes that its data tell."""
        lowered = self.lowered
        if node.op.variant == OPAQUE and (
            node.type == UNKNOWN or source in lowered.effects.pinned or source in lowered.unsure
        ):
            return False
        try:
            self.builder.evaluate(new, node.type)
            self._check_value(new, node)
        except (RuntimeError, ValueError, RewriteError):
            # A fake kernel may need data, or be wrong. The old call did run, on the same values.
            if node.rules:
                raise
            self.builder.values[new] = self.old_values.get(source)
            return False
        return True

    def _built(self, node: Node, source: fx.Node, operands: list[fx.Node]) -> fx.Node:
        if not self.is_edge:
            # Each operand stands in for the one that the old call had in its place.
            olds = [*self.lowered.operands[node.origin], *[source] * len(operands)]
            if node.op.name != "view":
                need, pairs = self._need(node, source), zip(operands, olds, strict=False)
                operands = [self._meeting(need, new, old, is_new_op=True) for new, old in pairs]
            elif self.builder.style is Style.CORE or written_as(node.op):
                operands = [self._viewable(operands[0], node, olds[0])]
        is_same_op = node.op.name == self.lowered.graph.nodes[node.origin].op.name
        is_same_op &= not (node.rules and node.op.name in ("permute", "view"))
        new = self.builder.term(node.op, operands, node.type, source.name if is_same_op else None)
        self._check_value(new, node)
        if is_same_op:
            provenance.inherit(new, source, False, node.origin in self.broken)
        else:
            provenance.derive(new, source)
        return new

    def _check_value(self, new: fx.Node, node: Node) -> None:
        """Torch's own opinion of each new node is the last check on an op's description."""
        if self.is_edge or node.type == UNKNOWN:
            return
        found = self.builder.type_of(new)
        types = (*node.type.items, node.type, *found.items, found)
        is_static = all(isinstance(size, int) for type in types for size in type.shape)
        if not is_static and node.op.name == "view" and found.shape != node.type.shape:
            self._resize(new, node.type)
        if is_static and not found.agrees_with(node.type):
            raise RewriteError(
                f"`{node.op}` gives {found} where {', '.join(node.rules) or 'the graph'} expected "
                f"{node.type}, at node {self.lowered.describe(node.origin)}: "
                "is the op's description right?"
            )

    def _resize(self, view: fx.Node, type: Type) -> None:
        """Torch's fake view divides sizes that divide only in the example, as in `s * (6 // s)`."""
        builder, old = self.builder, self.builder.values[view]
        new = builder.dialect.fake(type)
        with fakes.faking(builder.dialect.mode):
            strides = new.stride() if fakes.is_contiguous(old) else old.stride()
            builder.values[view] = old.as_strided(new.shape, strides)

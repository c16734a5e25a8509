"""What is certain about each node's strides: for the traced inputs, and for inputs of any strides.

The engine's values have no strides, but views, random draws and callers see them. A fake tensor
is believed only where `rules/aten/strides.rules` bears it out. Elsewhere strides have only a
name, which is the same in two graphs if they come about in the same way.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

from rewrite_engine.ir.sizes import merged_axes

from ..ops import fakes, schemas, spelling
from ..ops.calls import Described, is_item, nodes_in, tensors_in
from ..ops.natures import COPY_IF_NEEDED, aliased_arguments, is_view
from ..ops.symbols import Symbols

Joint = tuple[int, int | None, int | None]
"""A layout's base, and two of its axes that a view can make one."""


class Layout(NamedTuple):
    """Strides by name: those of `base`, with its axes in this order."""

    base: int
    axes: tuple[int | None, ...]
    """`None` for an axis of size 1, whose stride means nothing."""

    def is_same(self, other: "Layout") -> bool:
        return self.base == other.base and _long(self.axes) == _long(other.axes)


class Facts(NamedTuple):
    is_known: bool
    """For the traced inputs, the fake value has the real strides."""
    is_fixed: bool
    """It has them for any inputs."""
    is_dense: bool
    """Its elements fill their memory, each once."""
    exact: Layout
    loose: Layout
    """The same, unless an input is expanded: the new graph may then have it contiguous instead."""


class Strides:
    def __init__(
        self,
        graph: Described,
        families: Mapping[str, Collection[str]],
        symbols: Symbols,
        free: Collection[fx.Node],
    ) -> None:
        """The `free` inputs may arrive with any strides."""
        self.graph, self.symbols = graph, symbols
        self._always_contiguous = families["always_contiguous"]
        self._ordered_like_operand = families["ordered_like_operand"]
        self._unless_image = families["contiguous_unless_image"]
        self._images = families["contiguous_or_channels_last"]
        self._minds_units = families["minds_unit_strides"]
        self._keeps_gaps = families["keeps_gaps"]
        self._cuts = {*families["cutting"], *families["splitting"]}
        self._free = free
        self._is_copy = False
        self._names: dict[Hashable, int] = defaultdict(itertools.count().__next__)
        self._facts: dict[fx.Node, Facts] = {}
        self._inherited: Callable[[fx.Node], Facts | None] = lambda _: None
        self.neighbours: set[Joint] = set()
        """Axes that are neighbours in memory, though no more is known of their layout."""
        self.stale: set[fx.Node] = set()
        """Nodes whose fake values were made for operands of other strides."""

    def for_copy(self, graph: Described, untouched: Mapping[fx.Node, fx.Node]) -> "Strides":
        """For a graph that is being written, whose `untouched` nodes are nodes of this one."""
        other = copy.copy(self)
        other.graph, other._facts, other.stale, other._free = graph, {}, set(), ()
        other._is_copy = True
        other._inherited = lambda node: self[untouched[node]] if node in untouched else None
        return other

    def __getitem__(self, node: fx.Node) -> Facts:
        pending: list[tuple[fx.Node, list[fx.Node] | None]] = [(node, None)]
        while pending:
            top, operands = pending.pop()
            if operands is not None:
                self._facts[top] = self._derive(top, operands)
            elif top in self._facts:
                continue
            elif inherited := self._inherited(top):
                self._facts[top] = inherited
            else:
                operands = self.depends_on(top)
                pending += [(top, operands), *[(operand, None) for operand in operands]]
        return self._facts[node]

    def is_contiguous(self, node: fx.Node) -> bool:
        """For any inputs."""
        return fakes.is_contiguous(self.graph.values[node]) and self[node].is_fixed

    def can_view(self, reshape: fx.Node) -> bool:
        """Whether the strides of its operand's fake let it be a view."""
        given = self.graph.values[self.graph.calls[reshape].arguments["self"]]
        before, after = map(self.symbols.type, (given, self.graph.values[reshape]))
        return bool(after.dtype) and fakes.are_neighbours(
            given, merged_axes(before.shape, after.shape)
        )

    def keeps_channels_last(self, node: fx.Node) -> bool:
        """Whether its result is channels-last wherever the images that it reads are."""
        values = self.graph.values
        tensors = tensors_in(
            [values.get(node), values.get(next(iter(self.depends_on(node)), node))]
        )
        if self[node].is_fixed or any(t.dim() != 4 or fakes.is_either_format(t) for t in tensors):
            return False
        op = self._op(node)
        name = schemas.name_of(op) if op and not self._names_format(node) else ""
        is_ordered = name in self._ordered_like_operand or name in self._unless_image
        firm = [values[n] for n in self.depends_on(node) if self[n].is_fixed]
        if is_ordered and any(len(_extents(tensor)) > 1 for tensor in firm):
            return False
        return is_ordered or name in self._images or name in self._cuts or is_item(node, values)

    def depends_on(self, node: fx.Node) -> list[fx.Node]:
        """The operands whose strides may decide the node's own."""
        op = self._op(node)
        if op is not None and self._sets_layout(node, op):
            return []
        call = self.graph.calls.get(node)
        operands = nodes_in([*call.arguments.values()]) if call else node.all_input_nodes
        operands = [n for n in operands if tensors_in(self.graph.values.get(n))]
        return operands[:1] if op is not None and is_view(op) else operands

    def upstream(self, node: fx.Node) -> set[fx.Node]:
        """The calls that, if they stay as they are, leave the node the strides that it has."""
        found, pending = set(), [node]
        while pending:
            if (top := pending.pop()) not in found and top.op.startswith("call"):
                found.add(top)
                pending += self.depends_on(top)
        return found

    def _op(self, node: fx.Node) -> OpOverload | None:
        known = self.graph.calls.get(node) or self.graph.observed.get(node)
        return known.op if known else None

    def _arguments(self, node: fx.Node) -> Mapping[str, Any]:
        return self.graph.calls[node].arguments if node in self.graph.calls else {}

    def _names_format(self, node: fx.Node) -> bool:
        return self._arguments(node).get("memory_format") not in (None, torch.preserve_format)

    def _makes_dense(self, op: OpOverload) -> bool:
        is_fresh = op.namespace == "aten" and not aliased_arguments(op)
        return is_fresh and schemas.name_of(op) not in self._keeps_gaps

    def _sets_layout(self, node: fx.Node, op: OpOverload) -> bool:
        """Whether the result has its fake value's strides, whichever the operands have."""
        name = schemas.name_of(op)
        is_listed = name in self._always_contiguous or name == f"{spelling.plain_name(name)}_copy"
        if not is_listed and not self._makes_dense(op):
            return False
        if self._names_format(node):
            return True
        tensors = tensors_in(self.graph.values.get(node))
        is_listed |= name in self._unless_image and all(t.dim() < 4 for t in tensors)
        return all(fakes.is_contiguous(t) and (is_listed or len(_extents(t)) < 2) for t in tensors)

    def _derive(self, node: fx.Node, operands: list[fx.Node]) -> Facts:
        value, op = self.graph.values.get(node), self._op(node)
        if not all(map(fakes.is_strided, tensors_in(value))):
            return self._unknown(node, operands)
        if not node.op.startswith("call"):
            return self._named(node, node, True) if node in self._free else self._fixed(node)
        if is_item(node, self.graph.values) and operands:
            whole = self._facts[operands[0]]
            return self._following(node, operands, whole.is_known, whole.is_dense)
        if op is None:
            return self._unknown(node, operands)
        if not operands and self._sets_layout(node, op):
            return self._fixed(node)
        if not operands or not torch.is_tensor(self.graph.values[operands[0]]):
            return self._following(node, operands, self._has_plain_operands(node, operands), False)
        if is_view(op):
            return self._view(node, op, operands[0])
        if op._schema.is_mutable and node in self.graph.calls:
            return self._in_place(node, op, operands)
        name = schemas.name_of(op)
        is_ordered = ("_to_copy" if name == "to" else name) in self._ordered_like_operand
        is_ordered &= schemas.parameters(op)[0].is_tensor and not self._names_format(node)
        if is_ordered and (facts := self._elementwise(node, operands, name == "to")):
            return facts
        is_known = self._has_plain_operands(node, operands)
        facts = self._following(node, operands, is_known, self._makes_dense(op))
        if name in self._images and fakes.is_strided(value):
            pixels = _long(facts.exact.axes[2:])
            self.neighbours.update((facts.exact.base, *pair) for pair in itertools.pairwise(pixels))
        return facts

    def _view(self, node: fx.Node, op: OpOverload, operand: fx.Node) -> Facts:
        value, given = self.graph.values[node], self.graph.values[operand]
        facts, name = self._facts[operand], schemas.name_of(op)
        if name == "contiguous":
            return self._fixed(node)
        kind = spelling.RESPELLED.get(name, name)
        if name in COPY_IF_NEEDED and not fakes.is_contiguous(value) and not self.can_view(node):
            return self._unknown(node, [operand])
        if facts.is_fixed or not torch.is_tensor(value):
            return self._following(node, [operand], facts.is_known, False)
        if kind == "permute" and node in self.graph.calls:
            dims = spelling.permutation(name, given.dim(), self._arguments(node))
            exact, loose = (Layout(b, tuple([axes[d] for d in dims])) for b, axes in facts[3:])
            return facts._replace(exact=exact, loose=loose)
        is_reshape = kind == "view" and value.dtype == given.dtype and name != "ravel"
        keeps_order = is_reshape or name in ("alias", "detach", "expand", "slice", "select")
        if keeps_order and _extents(value) == _extents(given):
            return self._like(value, facts)
        return self._following(node, [operand], facts.is_known, False)

    def _in_place(self, node: fx.Node, op: OpOverload, operands: list[fx.Node]) -> Facts:
        is_result = self._arguments(node).get("self") is operands[0]
        is_result &= bool(op._schema.returns) and torch.Tag.inplace_view not in op.tags
        if is_result and fakes.same_layout(self.graph.values[node], self.graph.values[operands[0]]):
            return self._facts[operands[0]]
        return self._unknown(node, operands)

    def _elementwise(self, node: fx.Node, operands: list[fx.Node], may_alias: bool) -> Facts | None:
        """`None` if no one operand decides the order."""
        values, value = self.graph.values, self.graph.values[node]
        lead = next((n for n in operands if len(_extents(values[n])) > 1), None)
        if lead is None or not fakes.same_shape(values[lead], value):
            return None
        facts = self._facts[lead]
        if fakes.is_expanded(values[lead]) or (may_alias and not facts.is_dense):
            return None
        is_right = node not in self.stale and fakes.same_order(value, values[lead])
        if is_right and facts.is_fixed:
            return self._fixed(node)
        facts = facts._replace(is_known=is_right and facts.is_known, is_fixed=False)
        if facts.is_dense:
            return facts
        # The axes of an expanded input take the order that they have here, or in other operands.
        *_, exact, loose = self._unknown(node, operands)
        is_in_order = _long(facts.loose.axes) == sorted(_long(facts.loose.axes))
        is_in_order &= all(fakes.is_contiguous(values[operand]) for operand in operands)
        if is_in_order or not self._is_copy:
            loose = Layout(self._names["dense", facts.loose.base], facts.loose.axes)
        return facts._replace(is_dense=True, exact=exact, loose=loose)

    def _has_plain_operands(self, node: fx.Node, operands: list[fx.Node]) -> bool:
        """Of contiguous operands, an op makes a contiguous result if its fake kernel does."""
        values = self.graph.values
        tensors = [t for n in (node, *operands) for t in tensors_in(values.get(n))]
        is_known = all(self._facts[operand].is_known for operand in operands)
        name = schemas.name_of(op) if (op := self._op(node)) else ""
        # These ask only whether an operand looks channels-last, and a part of a plain one does not.
        takes_parts = name in self._images or name in self._unless_image
        is_plain = is_known and all(
            fakes.is_contiguous(t) or (takes_parts and _is_part_of_plain(t)) for t in tensors
        )
        return is_plain and not self._may_see_unit_strides(node, operands)

    def _may_see_unit_strides(self, node: fx.Node, operands: list[fx.Node]) -> bool:
        """A kernel may read channels-last from the strides of unit axes, which are not tracked."""
        values, op = self.graph.values, self._op(node)
        if op is None or is_view(op) or torch.Tag.pointwise in op.tags:
            return False
        if schemas.name_of(op) in self._minds_units:
            tensors = tensors_in([values[operand] for operand in operands])
            return any(fakes.is_unit(size) for tensor in tensors for size in tensor.shape)
        if all(fakes.is_either_format(t) or t.dim() < 3 for t in tensors_in(values.get(node))):
            return False
        return any(
            fakes.is_either_format(tensor) and not self._is_plain_weight(operand)
            for operand in operands
            for tensor in tensors_in(values[operand])
        )

    def _is_plain_weight(self, node: fx.Node) -> bool:
        is_leaf = not node.op.startswith("call") and self._facts[node].is_fixed
        return is_leaf and fakes.is_packed(self.graph.values[node])

    def _following(
        self, node: fx.Node, operands: list[fx.Node], is_known: bool, is_dense: bool
    ) -> Facts:
        """For strides that the operands' own decide."""
        is_known &= node not in self.stale
        if is_known and all(self._facts[operand].is_fixed for operand in operands):
            return self._fixed(node)
        return self._unknown(node, operands)._replace(is_known=is_known, is_dense=is_dense)

    def _unknown(self, node: fx.Node, operands: list[fx.Node]) -> Facts:
        if not operands or self._may_see_unit_strides(node, operands):
            return self._named(node, node, False)
        call, value = self.graph.calls.get(node), self.graph.values.get(node)
        arguments = call.arguments if call else (node.args, node.kwargs)
        recipe = (
            call.op if call else node.target,
            repr(fx.node.map_arg(arguments, self._outline)),
            *[str(t.shape) for t in tensors_in(value) if not t.is_nested],
        )
        exact = self._named(node, (recipe, *[self._facts[n].exact for n in operands]), False)
        loose = self._named(node, (recipe, *[self._facts[n].loose for n in operands]), False)
        return exact._replace(loose=loose.loose)

    def _outline(self, node: fx.Node) -> str:
        """What, besides its strides, an operand tells a kernel."""
        value = self.graph.values.get(node)
        tensors = [t for t in tensors_in(value) if not t.is_nested]
        return str([(t.shape, t.dtype) for t in tensors] or value)

    def _named(self, node: fx.Node, name: Hashable, is_known: bool) -> Facts:
        value = self.graph.values.get(node)
        axes = _spread(value, itertools.count()) if fakes.is_strided(value) else ()
        layout = Layout(self._names[name], axes)
        return Facts(is_known, False, False, layout, layout)

    def _fixed(self, node: fx.Node) -> Facts:
        value = self.graph.values.get(node)
        if not fakes.is_strided(value):
            return self._named(node, node, True)._replace(is_fixed=True)
        order = [axis for axis in fakes.memory_order(value) if not fakes.is_unit(value.shape[axis])]
        name = str([(value.shape[axis], value.stride(axis)) for axis in order])
        layout = Layout(self._names[name], _spread(value, map(order.index, sorted(order))))
        return Facts(True, True, fakes.is_dense(value), layout, layout)

    def _like(self, value: torch.Tensor, facts: Facts) -> Facts:
        """The same strides, with other unit axes."""
        exact, loose = (Layout(base, _spread(value, iter(_long(axes)))) for base, axes in facts[3:])
        return facts._replace(exact=exact, loose=loose)


def _is_part_of_plain(tensor: torch.Tensor) -> bool:
    if not fakes.is_strided(tensor) or any(map(fakes.is_unit, tensor.shape[1:])):
        return False
    return not fakes.is_expanded(tensor) and fakes.memory_order(tensor) == [*range(tensor.dim())]


def _long(axes: tuple[int | None, ...]) -> list[int]:
    return [axis for axis in axes if axis is not None]


def _spread(value: Any, axes: Any) -> tuple[int | None, ...]:
    return tuple([None if fakes.is_unit(size) else next(axes) for size in value.shape])


def _extents(tensor: torch.Tensor) -> list[str]:
    """The sizes other than 1, in a form that compares without a guard."""
    return [str(size) for size in tensor.shape if not fakes.is_unit(size)]

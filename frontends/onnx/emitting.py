"""Writing the extracted graph in the place of the ONNX graph that was lowered."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from rewrite_engine.frontend import Orders
from rewrite_engine.ir.sizes import Size
from rewrite_engine.ir.terms import OPAQUE, Graph, Node, Type, written_as
from rewrite_engine.layouts.permutations import compose, inverse, is_identity, permuted

from .building import Builder
from .folding import Folding
from .graphs import nodes_inside
from .lowering import Kind, Lowered
from .ops import schemas, spelling
from .shapes.facts import Fact


class Emitter:
    def __init__(
        self,
        target: ir.Graph,
        lowered: Lowered,
        folding: Folding,
        builder: Builder,
        facts: Mapping[ir.Value, Fact],
    ) -> None:
        self.target, self.lowered, self.folding = target, lowered, folding
        self.graph: Graph = folding.graph
        self.builder, self.facts = builder, facts
        self.values: list[Any] = []
        """For each node of the graph, its value, or the list of them."""
        self.input_orders: dict[ir.Value, tuple[int, ...]] = {}
        self.output_orders: Orders = {}

    def run(self) -> None:
        old, outputs = list(self.target), list(self.target.outputs)
        for node in self.graph.nodes:
            if node.op.name == "free_input":
                self._reorder_input(node)
        for value in self.target.inputs:
            shape = self.facts[value].shape or ()
            order = self.input_orders.get(value)
            self.builder.offer(value, permuted(shape, order) if order else shape)
        for index, node in enumerate(self.graph.nodes):
            self.values.append(self._emitted(index, node))
        results = self._outputs(outputs)
        self._name_the_rest({value.name for value in results})
        del self.target.outputs[:]
        kept = set(self.builder.nodes)
        for gone in old:
            for position in range(len(gone.inputs)) if gone not in kept else ():
                gone.replace_input_with(position, None)
        self.target.remove(old)
        for value in self.builder.initializers:
            self.target.register_initializer(value)
        self.target.extend(self.builder.nodes)
        self.target.outputs.extend(results)

    def _emitted(self, index: int, node: Node) -> Any:
        if index in self.folding.unread:
            return None
        if index in self.folding.folded:
            weight = self.graph.nodes[self.folding.weight_of[index]]
            name = f"{self.lowered.name(weight.origin)}_rearranged"
            return self.builder.constant(self.folding.array(index), name)
        operands = [self.values[operand] for operand in node.inputs]
        if node.op.variant == OPAQUE:
            return self._as_it_was(node, operands)
        result = self._term(node, operands)
        if not node.type.items:
            self.builder.offer(result, node.type.shape)
        return result

    def _as_it_was(self, node: Node, operands: list[ir.Value]) -> Any:
        source, kind = self.lowered.sources[node.origin], node.op.notes[0]
        own = self.lowered.node(node.origin)
        if kind is Kind.SIZES and isinstance(source, ir.Value):
            fact = self.facts[source]
            assert fact.content is not None and fact.dtype is not None
            sizes = self.builder.array(fact.content)
            is_typed = fact.is_static or fact.dtype == ir.DataType.INT64
            return sizes if is_typed else self.builder.op("Cast", sizes, to=int(fact.dtype))
        if kind is Kind.NODE and own is not None:
            new = dict(zip(self.lowered.operands.get(node.origin, ()), operands, strict=True))
            for reader in (own, *nodes_inside(own)):
                for position, value in enumerate(reader.inputs):
                    if value in new:
                        reader.replace_input_with(position, new[value])
            self.builder.nodes.append(own)
        if isinstance(source, ir.Value):
            self.builder.offer(source, self.facts[source].shape or ())
        return source

    def _term(self, node: Node, operands: list[Any]) -> Any:
        builder, name, params = self.builder, node.op.name, node.op.params
        old = self.lowered.node(node.origin)
        match name:
            case "getitem":
                return operands[0][params["index"]]
            case "free_input":
                return self._freed_input(node)
            case "free_output":
                return operands[0]
            case "Constant":
                dtype = schemas.DATA_TYPES[params["dtype"]].numpy()
                return builder.array(np.array(params["value"], dtype))
            case "permute" if is_identity(params["dims"]):
                return operands[0]
            case "permute":
                new = builder.node("Transpose", operands, {"perm": list(params["dims"])})
            case "view" if call := written_as(node.op):
                new = self._onnx_op(dataclasses.replace(node, op=call), operands, None)
            case "view":
                how = self.lowered.dialect.reshape(self._operand(node).shape, params["size"])
                x, shape = operands[0], params["size"]
                new = builder.reshaped(x, how) if how else builder.reshaped_by_a_copy(x, shape)
            case _:
                new = self._onnx_op(node, operands, old)
        if old is not None and old.op_type == new.op_type and old.graph is self.target:
            new.name, new.doc_string = old.name, old.doc_string
            new.metadata_props.update(old.metadata_props)
        for value, type in zip(new.outputs, node.type.items or [node.type], strict=True):
            self._annotate(value, type)
        return list(new.outputs) if node.type.items else new.outputs[0]

    def _onnx_op(self, node: Node, operands: list[ir.Value], old: ir.Node | None) -> ir.Node:
        """It is spelled as nearly like the `old` one as can be."""
        name, arguments = node.op.name, node.op.arguments(operands)
        rank, given = len(self._operand(node).shape) if operands else 0, []
        if old is not None and old.op_type == name:
            given = list(old.attributes)
            if key := self.lowered.from_the_end.get(node.origin):
                arguments[key] = _from_the_end(arguments[key], rank)
        inputs, attributes = spelling.written(name, arguments, self.builder.opset, rank, given)
        return self.builder.node(name, inputs, attributes, len(node.type.items) or 1)

    def _operand(self, node: Node) -> Type:
        return self.graph.nodes[node.inputs[0]].type

    def _annotate(self, value: ir.Value, type: Type) -> None:
        """In a function, one call's sizes would be taken for those of all."""
        if (dtype := schemas.DATA_TYPES[type.dtype]) and self.builder.has_initializers:
            dims = [None if isinstance(dim, Size) else dim for dim in type.shape]
            value.type, value.shape = ir.TensorType(dtype), ir.Shape(dims)

    def _reorder_input(self, node: Node) -> None:
        value, order = self._input(node), node.op.params["order"]
        if self.input_orders.setdefault(value, order) is order and value.shape is not None:
            value.shape = ir.Shape(permuted(list(value.shape), order))

    def _input(self, node: Node) -> ir.Value:
        return next(value for value in self.target.inputs if value.name == node.op.notes[0])

    def _freed_input(self, node: Node) -> ir.Value:
        """It arrives in one order only."""
        value = self._input(node)
        rest = compose(inverse(self.input_orders[value]), node.op.params["order"])
        return value if is_identity(rest) else self.builder.op("Transpose", value, perm=list(rest))

    def _outputs(self, old: Sequence[ir.Value]) -> list[ir.Value]:
        """Each has the name, the type and the metadata that the graph gave it."""
        made = {value for node in self.builder.nodes for value in node.outputs}
        found: dict[ir.Value, ir.Value] = {}
        for slot, (was, index) in enumerate(zip(old, self.graph.outputs, strict=False)):
            if was in found:
                continue
            value, node = self.values[index], self.graph.nodes[index]
            if value is not was:
                if value not in made or value in old or value in found.values():
                    value = self.builder.op("Identity", value)
                _take_place(value, was)
                if was in made:
                    was.name = None
            if node.op.name == "free_output":
                order = self.output_orders[slot] = node.op.params["order"]
                value.shape = value.shape and ir.Shape(permuted(list(value.shape), order))
            found[was] = value
        return [found[was] for was in old]

    def _name_the_rest(self, taken: set[str | None]) -> None:
        """A value that the old graph had keeps its name, unless a body has a value of that name."""
        nodes, names = self.builder.nodes, self.builder.names
        inner = [each for node in nodes for each in nodes_inside(node)]
        taken |= {value.name for node in (*nodes, *inner) for value in node.outputs}
        for node, value in zip(self.graph.nodes, self.values, strict=True):
            was = None if node.equals is None else self.lowered.sources[node.equals]
            if not isinstance(value, ir.Value) or not isinstance(was, ir.Value):
                continue
            is_own = was.producer() is not None and was.graph is self.target
            if value.name is None and is_own and was.name not in taken:
                taken.add(was.name)
                _take_place(value, was)
        seen: set[str | None] = {None}
        for own in nodes:
            if own.name in seen and own.name != "":
                own.name = names.new(own.name or own.op_type)
            seen.add(own.name)
            for value in own.outputs:
                if value.name is None:
                    value.name = names.new(f"{own.name or own.op_type}_output")


def _from_the_end(axes: Any, rank: int) -> Any:
    if isinstance(axes, tuple):
        return tuple([_from_the_end(axis, rank) for axis in axes])
    return axes - rank if isinstance(axes, int) and 0 <= axes < rank else axes


def _take_place(value: ir.Value, old: ir.Value) -> None:
    value.name, value.doc_string = old.name, old.doc_string
    if old.type is not None or old.is_graph_output():
        value.type, value.shape = old.type, old.shape
    value.metadata_props.update(old.metadata_props)
    value.meta.update(old.meta)

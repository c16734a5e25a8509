"""From one ONNX graph to the engine's terms."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import onnx_ir as ir

from rewrite_engine.errors import ModelError
from rewrite_engine.ir.sizes import product
from rewrite_engine.ir.terms import OPAQUE, OPERAND, Graph, Node, Op, Type, Value, split_operands
from rewrite_engine.ir.terms import unary_op as conversion
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.patterns import listed
from rewrite_engine.language.rule import RuleSet

from .graphs import RANDOM, bodies, is_pure, read_by
from .groups import sealed_values
from .ops import schemas, spelling
from .ops.dialect import OnnxDialect, Results, item, type_of, typed
from .ops.reshapes import taken_for_nonzero
from .shapes.analysis import Analysis
from .shapes.inference import schema_of
from .tensors import Tensor, constant_of, is_readable


class Kind(Enum):
    """What an opaque node is. It is the first of its notes."""

    GIVEN = auto()
    """An input, an initializer, or a value of an outer graph."""
    NODE = auto()
    """A node that stays as it is."""
    RESULT = auto()
    """One of the several results of such a node."""
    SIZES = auto()
    """Worked out from shapes alone. It keeps no tensor alive, and is written anew."""
    TWIN = auto()
    """It would stay as it is, but an earlier node gives the same. It is no node of the graph."""


class Freed(NamedTuple):
    """The positions of the inputs and of the outputs whose layout may change."""

    inputs: Collection[int] = ()
    outputs: Collection[int] = ()


@dataclass
class Lowered:
    dialect: OnnxDialect
    graph: Graph = field(default_factory=lambda: Graph([], ()))
    sources: list[ir.Value | ir.Node] = field(default_factory=list)
    """For each node of the graph, its value; or the ONNX node, if that has not exactly one."""
    operands: dict[int, list[ir.Value]] = field(default_factory=dict)
    """For each node that stays as it is, what it and its bodies read."""
    from_the_end: dict[int, str] = field(default_factory=dict)
    """For a node that counts its axes so, their argument. Some fusions look for an axis of -1."""
    names: list[str] = field(default_factory=list)
    """Those of the sources, which emitting may change."""

    def node(self, origin: int) -> ir.Node | None:
        source = self.sources[origin]
        return source if isinstance(source, ir.Node) else source.producer()

    def name(self, origin: int) -> str:
        return self.names[origin]

    def describe(self, origin: int) -> str:
        return f"`{self.name(origin)}`"

    def source_line(self, origin: int) -> str:
        return ""

    def surface(self) -> Hashable:
        return ()


class _Reading(NamedTuple):
    """A node with the values that it needs. Without an op, it is of an opaque `kind`."""

    operands: list[ir.Value]
    op: Op | None = None
    kind: Kind = Kind.NODE


class Lowering:
    def __init__(
        self, graph: ir.Graph, analysis: Analysis, rules: RuleSet, freed: Freed, is_held: bool
    ) -> None:
        self.graph = graph
        self.facts, self.symbols = analysis.facts, analysis.symbols
        self.twins = analysis.twins
        self.functions = analysis.model.functions
        self.opset = analysis.opsets[graph]
        self.freed, self.is_held = freed, is_held
        self.result = Lowered(OnnxDialect(rules, self.opset, analysis.inference))
        self.index: dict[ir.Value, int] = {}
        context = Context(rules, self.result.dialect)
        self.sealed = sealed_values(
            graph, lambda node, family: context.is_member(Op(node.op_type, {}, OPAQUE), family)
        )
        self._alike: dict[Any, int] = {}

    def run(self) -> Lowered:
        needed, readings, kept = set(self.graph.outputs), {}, []
        for node in reversed(self.graph):
            is_read = not needed.isdisjoint(node.outputs)
            if is_read or self._may_have_effects(node):
                readings[node] = self._reading(node, needed)
                needed.update(readings[node].operands)
                kept += [] if is_read else [node]
        for position, value in enumerate(self.graph.inputs):
            self._add_input(value, position in self.freed.inputs)
        places = {node: self._add_node(node, readings[node]) for node in reversed(readings)}
        outputs = [self._output(slot, value) for slot, value in enumerate(self.graph.outputs)]
        self.result.graph.outputs = (*outputs, *map(places.__getitem__, kept))
        return self.result

    def _may_have_effects(self, node: ir.Node) -> bool:
        return bool(node.domain or bodies(node))

    def _reading(self, node: ir.Node, needed: set[ir.Value]) -> _Reading:
        as_it_is = _Reading(read_by(node))
        twins = [self.twins[value] for value in node.outputs]
        if twins != list(node.outputs) and not self.is_held:
            as_it_is = _Reading(twins, kind=Kind.TWIN)
        schema = None if node.domain else schema_of(node.op_type, self.opset)
        if schema is None or self.is_held or node.op_identifier() in self.functions:
            return as_it_is
        fact = self.facts[node.outputs[0]]
        is_list = len(fact.shape or ()) < 2 and None not in (fact.items or [None])
        if fact.is_measured and (fact.is_static or is_list):
            return _Reading(self._inner_origins(fact.items or ()), kind=Kind.SIZES)
        results = list(node.outputs)
        # Whether a batch norm trains depended on the number of its results.
        while node.op_type != "BatchNormalization" and results[-1] not in needed:
            if len(results) == 1 or not schemas.is_optional(schema, len(results) - 1, True):
                break
            results.pop()
        if node.op_type.startswith((*RANDOM, "Constant", "Shape", "Size")):
            return as_it_is
        try:
            op, operands = self._op(node, len(results))
        except spelling.Unspelled:
            return as_it_is
        if not all(value.name and type_of(self.facts[value]).dtype for value in results + operands):
            return as_it_is
        # A size that only this node knows must come from it, wherever else it is needed.
        dims = [dim for value in results for dim in self.facts[value].shape or ()]
        dims += [item for value in op.params.values() for item in listed(value)]
        known = [d for v in operands for d in (*self._shape(v), *(self.facts[v].items or ()))]
        return (
            as_it_is if self.result.dialect.has_own_sizes(dims, known) else _Reading(operands, op)
        )

    def _shape(self, value: ir.Value) -> Any:
        return self.facts[value].shape

    def _is_made_here(self, value: ir.Value) -> bool:
        return value.graph is self.graph and value.producer() is not None

    def _inner_origins(self, dims: Any) -> list[ir.Value]:
        """The results of nodes of this graph that these sizes are read from."""
        values = [self.symbols.origins[s].value for s in sorted(self.symbols.unknowns(dims))]
        return list(filter(self._is_made_here, values))

    def _op(self, node: ir.Node, count: int) -> tuple[Op, list[ir.Value]]:
        if node.op_type != "Transpose" and node.op_type not in schemas.VIEWS:
            arguments = spelling.arguments_of(node, self.opset, self.facts)
            params, operands = split_operands(arguments, ir.Value)
            return Op(node.op_type, params, "", (Results(count),) * (count > 1)), list(operands)
        operand = node.inputs[0]
        assert operand is not None
        before, after = self._shape(operand), self._shape(node.outputs[0])
        if before is None or after is None or any(a.is_ref() for a in node.attributes.values()):
            raise spelling.Unspelled
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm") or range(len(before))[::-1]
            if sorted(order) != list(range(len(before))):
                raise spelling.Unspelled
            return conversion("permute", "dims", tuple(order)), [operand]
        if product(before) != product(after):
            raise spelling.Unspelled
        dialect = self.result.dialect
        if node.op_type == "Reshape" and node.inputs[1] is not None:
            if (target := self.facts[node.inputs[1]].items) is None:
                raise spelling.Unspelled
            allows_zero = bool(node.attributes.get_int("allowzero"))
            dialect.nonzero |= taken_for_nonzero(before, target, allows_zero, self.symbols)
        if dialect.reshape(before, after) is None:
            raise spelling.Unspelled
        return conversion("view", "size", after), [operand]

    def _add(self, op: Op, inputs: Any, type: Type, source: ir.Value | ir.Node) -> int:
        result, position = self.result, len(self.result.sources)
        if isinstance(source, ir.Value):
            self.index[source] = position
            type = type._replace(sealed=True) if source in self.sealed and type.dtype else type
        result.graph.nodes.append(Node(op, tuple(inputs), type, position, (), position))
        result.sources.append(source)
        result.names.append(source.name or op.name)
        return position

    def _opaque(self, name: str, kind: Kind) -> Op:
        return Op(name, {}, OPAQUE, (kind, len(self.result.sources)))

    def _add_input(self, value: ir.Value, is_free: bool) -> None:
        type = type_of(self.facts[value])
        if not is_free:
            self._add(self._opaque("input", Kind.GIVEN), (), type, value)
        elif type.dtype and not value.is_initializer() and not value.is_graph_output():
            op = Op("free_input", {"order": tuple(range(len(type.shape)))}, "", (value.name,))
            self._add(op, (), type, value)
        else:
            raise ModelError(f"input `{value.name}` is no plain tensor: its layout is fixed")

    def _operand(self, value: ir.Value) -> int:
        """One that no node of the graph has made is an initializer, or is an outer graph's."""
        if value not in self.index:
            if (tensor := _stored(value)) is None:
                self._add(self._opaque("input", Kind.GIVEN), (), type_of(self.facts[value]), value)
            else:
                self._add_weight(value, tensor, Kind.GIVEN)
        return self.index[value]

    def _add_weight(self, value: ir.Value, tensor: Tensor | None, kind: Kind) -> int:
        """Equal short ones are one node, so that a rule can ask for one scale in two places."""
        fact = self.facts[value]
        key = fact.content is not None and (*fact[:2], fact.content.tobytes())
        if key and key in self._alike:
            self.index[value] = self._alike[key]
            return self._alike[key]
        type = type_of(fact)
        is_stored = bool(type.dtype) and tensor is not None and is_readable(tensor)
        is_number = type.dtype and fact.content is not None and not type.shape
        number = fact.content.item() if is_number and fact.content is not None else None
        type = type._replace(constant=True, stored=is_stored, number=number)
        position = self._alike[key] = self._add(self._opaque("weight", kind), (), type, value)
        if is_stored and tensor is not None:
            self.result.dialect.weights[position] = tensor
        return position

    def _add_node(self, node: ir.Node, reading: _Reading) -> int:
        inputs, first = list(map(self._operand, reading.operands)), node.outputs[:1]
        if reading.op is not None:
            return self._add_term(node, reading.op, inputs)
        if reading.kind is Kind.TWIN:
            self.index.update(zip(node.outputs, inputs, strict=True))
            return inputs[0]
        if reading.kind is Kind.SIZES:
            fact = self.facts[first[0]]
            if fact.content is not None and fact.is_static:
                return self._add_weight(first[0], ir.Tensor(fact.content), Kind.SIZES)
            return self._add(self._opaque("sizes", Kind.SIZES), inputs, type_of(fact), first[0])
        if first and (tensor := _stored(first[0])) is not None:
            return self._add_weight(first[0], tensor, Kind.NODE)
        name = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        name = "permute" if name == "Transpose" else name
        nodes = self.result.graph.nodes
        is_constant = is_pure(node) and bool(inputs) and all(nodes[i].type.constant for i in inputs)
        types = [type_of(self.facts[v])._replace(constant=is_constant) for v in node.outputs]
        op = self._opaque(name, Kind.NODE)
        self.result.operands[len(nodes)] = reading.operands
        if len(types) == 1:
            return self._add(op, inputs, types[0], first[0])
        whole = self._add(op, inputs, Type(constant=is_constant), node)
        for value, type in zip(node.outputs, types, strict=True):
            self._add(self._opaque(name, Kind.RESULT), [whole], type, value)
        return whole

    def _add_term(self, node: ir.Node, op: Op, inputs: list[int]) -> int:
        nodes = self.result.graph.nodes
        results = node.outputs[: op.notes[0].number if op.notes else 1]  # type: ignore[attr-defined]
        operands = tuple([Value(nodes[index].type) for index in inputs])
        term = typed(op, operands, [type_of(self.facts[value]) for value in results])
        if op.name not in schemas.ENGINES_OWN:
            term = self.result.dialect.normalised(term)
            for name, given in op.params.items():
                if given != term.op.params[name] and max(listed(given)) < 0:
                    self.result.from_the_end[len(nodes)] = name
        if len(results) == 1:
            return self._add(term.op, inputs, term.type, results[0])
        whole = self._add(term.op, inputs, term.type, node)
        for position, value in enumerate(results):
            part = item(term, position)
            self._add(part.op, [whole], part.type, value)
        return whole

    def _output(self, slot: int, value: ir.Value) -> int:
        position = self._operand(value)
        if slot not in self.freed.outputs:
            return position
        type = self.result.graph.nodes[position].type
        if not type.dtype or value.producer() is None or self.graph.outputs.count(value) > 1:
            raise ModelError(f"output `{value.name}` is no plain tensor: its layout is fixed")
        op = Op(
            "free_output", {"self": OPERAND, "order": tuple(range(len(type.shape)))}, "", (slot,)
        )
        freed = self._add(op, [position], Type(*type[:2]), value)
        self.index[value], self.result.graph.nodes[freed].equals = position, None
        return freed


def _stored(value: ir.Value) -> Tensor | None:
    """An initializer that is also an input is only a default, which the caller may override."""
    if (node := value.producer()) is None:
        return None if value.is_graph_input() else value.const_value
    is_literal = node.op_identifier() == ("", "Constant", "") and len(node.attributes) == 1
    if is_literal and not any(attribute.is_ref() for attribute in node.attributes.values()):
        return constant_of(node.attributes)
    return None

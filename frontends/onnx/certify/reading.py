"""The value of each tensor of an ONNX model, in terms of the calls that the ledger has."""

import contextlib
import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from rewrite_engine.checker.cases import Equation
from rewrite_engine.checker.comparison import Comparison, Side
from rewrite_engine.checker.forms import Form
from rewrite_engine.checker.ledger import Ledger
from rewrite_engine.checker.meanings import MISFITS
from rewrite_engine.checker.tensors import Tensor

from ..graphs import bodies, is_pure
from ..ops import spelling
from ..shapes.analysis import Analysis
from ..shapes.facts import Fact
from ..shapes.inference import schema_of
from ..tensors import constant_of
from .meanings import MEANINGS, Call, Computed, equations_of
from .sizes import Sizes
from .weights import Weights

Names = Mapping[tuple[str | None, str | None], str]
"""By the names of a graph and of a value in it."""
_OF_SIZES = "it chooses between sizes in a way that the checker does not follow"
_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


class Reading:
    def __init__(self, analysis: Analysis, ledger: Ledger, sizes: Sizes, weights: Weights) -> None:
        self.analysis, self.facts = analysis, analysis.facts
        self.ledger, self.sizes, self.weights = ledger, sizes, weights
        self.values: dict[ir.Value, Tensor] = {}
        self.side = Side(self.values, _read_for)
        self.comparison: Comparison | None = None
        """Only the result has one."""
        self.former_names: Names = {}
        self._forms: dict[Hashable, tuple[Form, list[int]]] = {}
        """With the places of their operands, for calls that are written alike."""
        self._draws: set[Hashable] = set()

    def given(self, value: ir.Value) -> Tensor:
        return self.sizes.fresh(self.facts[value], value.name or "")

    def read(self, graph: ir.Graph, inputs: Sequence[Tensor], depth: int = 0) -> list[Tensor]:
        """Gives the graph's outputs."""
        for value, x in zip(graph.inputs, inputs, strict=True):
            self._set(value, x)
        for value in graph.initializers.values():
            if not value.is_graph_input() and value.const_value is not None:
                self._set(value, self._stored(value, value.const_value))
        for node in graph:
            results = self._results(node, self.analysis.opsets[graph], depth)
            for value, x in zip(node.outputs, results, strict=False):
                self._set(value, x)
        return [self.values[value] for value in graph.outputs]

    def equations(self, graph: ir.Graph) -> Iterator[Equation]:
        """What must hold of the sizes for the nodes that were read to run."""
        for node in filter(self._is_standard, graph):
            known = [self.values.get(v) for v in (*node.inputs[:2], *node.outputs[:1]) if v]
            shapes = [x.shape for x in known if x and x.source.kind is not None]
            if len(shapes) == 3 and all(shapes[:2]):
                yield from equations_of(node, *shapes)

    def _is_standard(self, node: ir.Node) -> bool:
        return not node.domain and node.op_identifier() not in self.analysis.model.functions

    def _set(self, value: ir.Value, x: Tensor) -> None:
        self.values[value] = x
        if self.comparison and self.comparison.may_trust:
            self.values[value] = self.comparison.settled(value)
        self.sizes.identify(self.facts[value], self.values[value])

    def _stored(self, value: ir.Value, tensor: ir.TensorProtocol) -> Tensor:
        weight = self.weights.find if self.comparison else self.weights.add
        return weight(value.name or "", tensor, self.facts[value])

    def _results(self, node: ir.Node, opset: int, depth: int) -> Sequence[Tensor]:
        if self._is_standard(node) and schema_of(node.op_type, opset):
            if (known := self._constant(node)) is not None:
                return [known]
            with contextlib.suppress(spelling.Unspelled, *MISFITS):
                if (meant := self._meant(node, opset)) is not None:
                    return meant
        return self._opaque(node, depth)

    def _constant(self, node: ir.Node) -> Tensor | None:
        """What a node gives that is stored in it, or that follows from shapes alone."""
        value, attributes = node.outputs[0], node.attributes
        if node.op_type == "Constant" and not any(a.is_ref() for a in attributes.values()):
            return self._stored(value, constant_of(attributes))
        fact, name = self.facts[value], value.name or ""
        if not fact.is_measured or fact.content is None or None in (items := fact.items or []):
            return None
        if fact.is_static:
            return self._stored(value, ir.Tensor(fact.content))
        return self.weights.listed(name, fact.dtype, self.sizes.plain(items), fact.content.shape)

    def _meant(self, node: ir.Node, opset: int) -> Sequence[Tensor] | None:
        if node.op_type not in MEANINGS:
            return None
        operands = [self.values[value] for value in node.inputs if value is not None]
        attributes = [*node.attributes.values()]
        if any(x.source.kind is None for x in operands) or any(a.is_ref() for a in attributes):
            return None
        # All that a form depends on.
        key = (
            (node.op_type, opset, *[(a.name, _plain(a)) for a in attributes]),
            *[(x.shape, x.source.kind) for x in operands],
            *[value and _outline(self.facts[value]) for value in node.inputs],
            *[self.facts[value][:2] for value in node.outputs],
        )
        if known := self._forms.get(key):
            return self._called(node, known[0], [operands[i] for i in known[1]])
        call = Call(node, opset, self.facts, self.values, self.sizes, self.ledger)
        if not isinstance(found := MEANINGS[node.op_type](call), Computed):
            return found
        if any(self.facts[value].shape is None for value in node.outputs if value.name):
            return None
        # Whether a quantisation undoes another depends on more.
        if node.op_type != "QuantizeLinear" and all(operands.count(x) == 1 for x in found.operands):
            self._forms[key] = found.form, [*map(operands.index, found.operands)]
        return self._called(node, *found)

    def _opaque(self, node: ir.Node, depth: int) -> Sequence[Tensor]:
        operands = [self.values[value] for value in node.inputs if value is not None]
        key: list[Any] = [*node.op_identifier(), [value is None for value in node.inputs]]
        key += [(name, _plain(a)) for name, a in sorted(node.attributes.items())]
        if bodies(node):
            operands += [
                y
                for number, body in enumerate(bodies(node))
                for y in self.read(
                    body, self._bound(body, (key, number, depth), operands), depth + 1
                )
            ]
        elif not is_pure(node):
            key.append(self._draw(node))
        # Before opset 14, the number of its results says whether a batch norm trains.
        key += [len(node.outputs)] * (node.op_type in ("Split", "BatchNormalization"))
        return self._called(node, Form(repr(key), [None] * len(operands)), operands)

    def _draw(self, node: ir.Node) -> Hashable:
        """Tells apart calls that may give other results for the same operands."""
        place = place_of(node.outputs[0] if node.outputs else node)
        name = self.former_names.get(place, place[1])
        is_repeated = (node.graph, name) in self._draws
        self._draws.add((node.graph, name))
        return name, is_repeated and len(self.values)

    def _bound(self, body: ir.Graph, key: Any, operands: Sequence[Tensor]) -> list[Tensor]:
        """A body's inputs in any one round."""
        shapes = [self.facts[value].shape or () for value in body.inputs]
        static = [[n if type(n) is int else None for n in shape] for shape in shapes]
        name: Hashable = repr((key, static))
        form = Form(name, [None] * len(operands))
        return [*self.ledger.results(form, [*operands], lambda: [*map(self.given, body.inputs)])]

    def _compares_sizes(self, node: ir.Node) -> bool:
        is_test = node.op_type in ("Less", "Greater", "Equal")
        return is_test and any(self.facts[value].is_measured for value in filter(None, node.inputs))

    def _called(self, node: ir.Node, form: Form, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        def fresh() -> list[Tensor]:
            for value in node.outputs if self.comparison else ():
                assert self.comparison
                self.comparison.note_unmatched(value, _OF_SIZES * self._compares_sizes(node))
            return [*map(self.given, node.outputs)]

        results = [*self.ledger.results(form, operands, fresh)]
        if len(results) < len(node.outputs):
            # An earlier call left out optional results.
            form = copy.copy(form)
            form.key += f" with {len(node.outputs)} results"
            results += self.ledger.results(form, operands, fresh)[len(results) :]
        return results


def _plain(attribute: ir.Attr) -> Any:
    """Its value. That of a graph is in the operands."""
    if attribute.is_ref():
        return ir.serde.serialize_reference_attribute(attribute).SerializeToString()
    if attribute.type is ir.AttributeType.INT:
        return int(attribute.value)
    if attribute.type is ir.AttributeType.INTS:
        return tuple(map(int, attribute.value))
    if attribute.type in _GRAPHS:
        return None
    return ir.serde.serialize_attribute(attribute).SerializeToString()


def _outline(fact: Fact) -> Hashable:
    return fact.dtype, fact.shape, fact.content is not None and repr(fact.items)


def place_of(named: ir.Value | ir.Node) -> tuple[str | None, str | None]:
    return None if named.graph is None else named.graph.name, named.name


def _read_for(value: ir.Value) -> list[ir.Value]:
    if (node := value.producer()) is None:
        return []
    return [*filter(None, node.inputs), *[y for body in bodies(node) for y in body.outputs]]

"""The facts of every value of a model, through its branches, loops and functions.

They follow from the inputs' types. Shapes that a file notes for inner values are often stale, and
count only after an op that ONNX does not define.
"""

import graphlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.sizes import Dim, Size

from ..graphs import bodies, is_pure
from ..tensors import constant_of, is_readable, read
from .facts import LONGEST_CONTENT, Call, Fact, joined
from .inference import Inference, schema_of
from .symbols import Origin

_Attributes = Mapping[str, ir.Attr]
_NAMELESS = re.compile(r"\W*|-?\d+|none|unk|unknown|dynamic", re.IGNORECASE)
"""Names that say only that a size is not known, and not that two are equal."""


class Analysis:
    def __init__(
        self,
        model: ir.Model,
        examples: Mapping[str, Any],
        inference: Inference | None = None,
        told_rank: Callable[[ir.Value], int] | None = None,
    ) -> None:
        """The shapes of `examples` are what symbolic sizes are priced at.

        `told_rank` gives one that inference leaves open, or 0. By default, a Transpose tells it.
        """
        self._told_rank = told_rank or transposed_rank
        self.model = model
        self.inference = inference or Inference()
        self.symbols = self.inference.symbols
        self.facts: dict[ir.Value, Fact] = {}
        self.opsets: dict[ir.Graph, int] = {}
        """For each graph that can run."""
        self.faults: set[ir.Node] = set()
        """The nodes that ONNX's inference refuses."""
        self.twins: dict[ir.Value, ir.Value] = {}
        """For a value, the first in its graph that the same op makes of the same operands."""
        self._named: dict[str, Size] = {}
        self._calls: dict[ir.Function, dict[ir.Node, tuple[list[Fact], _Attributes]]]
        self._calls = defaultdict(dict)
        self._name_inputs(examples)
        self._walk(model.graph, model.opset_imports.get("", 0), {})
        for function in self._callers_first():
            if function in self._calls:
                self._walk_for_all_calls(function)

    def _name_inputs(self, examples: Mapping[str, Any]) -> None:
        named = self._named
        for value in self.model.graph.inputs:
            fact, example = _declared(value), getattr(examples.get(value.name or ""), "shape", ())
            dims, own = list(fact.shape or ()), set()
            for axis, dim in enumerate(value.shape or () if fact.shape else ()):
                if dims[axis] is None:
                    name = str(getattr(dim, "value", "") or "")
                    # One name for a height and a width seldom means that the image is square.
                    name = "" if _NAMELESS.fullmatch(name) or name in own else name
                    own.add(name)
                    size = example[axis] if len(example) == len(dims) else None
                    if not name or name not in named:
                        named[name] = self.symbols.new(Origin(value, axis), name, size)
                    dims[axis] = named[name]
            self._set(value, fact._replace(shape=fact.shape and tuple(dims)))

    def _set(self, value: ir.Value, fact: Fact) -> None:
        if fact.shape is None and not fact.container and (rank := self._told_rank(value)):
            fact = Fact(fact.dtype or ir.DataType.UNDEFINED, (None,) * rank)
        if fact.shape is not None and None in fact.shape:
            dims = [
                self.symbols.new(Origin(value, axis)) if dim is None else dim
                for axis, dim in enumerate(fact.shape)
            ]
            fact = fact._replace(shape=tuple(dims))
        self.facts[value] = fact

    def _walk(self, graph: ir.Graph, opset: int, bound: _Attributes) -> list[Fact]:
        """`bound` has the attributes of the function that the graph is in. Gives its outputs."""
        self.opsets[graph] = opset
        for value in graph.initializers.values():
            if not value.is_graph_input() and value.const_value is not None:
                self.facts[value] = _stored(value.const_value)
        firsts: dict[Hashable, tuple[ir.Node, list[Fact]]] = {}
        for node in graph:
            facts, first = self._results(node, opset, bound), node
            has_ranks = all(fact.shape is not None for fact in facts)
            if is_pure(node) and has_ranks and all(value.name for value in node.outputs):
                # Equal calls get the very same list, which the entry keeps alive.
                key = id(facts), *map(self._identity, node.inputs)
                first = firsts.setdefault(key, (node, facts))[0]
            for value, twin, fact in zip(node.outputs, first.outputs, facts, strict=False):
                self.twins[value] = twin
                self._set(value, fact if twin is value else self.facts[twin])
        return [self.facts[value] for value in graph.outputs]

    def _identity(self, value: ir.Value | None) -> Hashable:
        """Contents are part of a call already."""
        if value is None or None not in (self.facts[value].items or [None]):
            return None
        return self.twins.get(value, value)

    def _results(self, node: ir.Node, opset: int, bound: _Attributes) -> list[Fact]:
        inputs = [None if value is None else self.facts[value] for value in node.inputs]
        attributes = _resolved(node, bound)
        unknown = [Fact()] * len(node.outputs)
        call = Call(node.op_type, opset, inputs, attributes, len(node.outputs))
        known = len(self.symbols.origins)
        if (function := self.model.functions.get(node.op_identifier())) is not None:
            return self._seen_outside(self._call(function, node, call), known) + unknown
        if bodies(node):
            return self._seen_outside(self._control_flow(node, call, bound), known) + unknown
        if node.domain or not schema_of(node.op_type, opset):
            is_symbolic = any(isinstance(n, Size) for f in inputs if f for n in f.shape or ())
            named = self._named if node.graph is self.model.graph else {}
            return [_noted(value, is_symbolic, named) for value in node.outputs]
        if len(attributes) < len(node.attributes):
            return unknown
        if node.op_type == "Constant" and len(attributes) == 1:
            return [_stored(constant_of(attributes))]
        try:
            return self.inference.results(call)
        except IllTyped:
            self.faults.add(node)
            return unknown

    def _seen_outside(self, facts: list[Fact], known: int) -> list[Fact]:
        """Without the symbols after the first `known`, which only a body can work out."""
        inner = {*list(self.symbols.origins)[known:]}

        def outer(dim: Dim | None) -> Dim | None:
            return dim if inner.isdisjoint(self.symbols.unknowns([dim])) else None

        return [Fact(f.dtype, f.shape and tuple(map(outer, f.shape))) for f in facts]

    def _control_flow(self, node: ir.Node, call: Call, bound: _Attributes) -> list[Fact]:
        facts = [call.fact(i) for i in range(len(call.inputs))]
        match node.domain, node.op_type:
            case "", "If":
                branches = [self._walk(body, call.opset, bound) for body in bodies(node)]
                return list(map(joined, zip(*branches, strict=False)))
            case "", "Loop":
                body = call.get("body")
                for value in body.inputs[:2]:
                    self._set(value, _declared(value))
                carried, rest = self._iterate(body, call.opset, bound, facts[2:], 2, 1)
                return carried + list(map(_stacked, rest))
            case "", "Scan" if call.opset > 8 and len(call.attributes) == len(node.attributes):
                body, states = call.get("body"), len(facts) - call.get("num_scan_inputs")
                axes = call.get("scan_input_axes", [0] * len(facts))
                for value, fact, axis in zip(body.inputs[states:], facts[states:], axes):  # noqa: B905
                    dims = fact.shape and _without(fact.shape, axis)
                    self._set(value, Fact(fact.dtype, dims))
                carried, rest = self._iterate(body, call.opset, bound, facts[:states], 0, 0)
                return carried + list(map(_stacked, rest))
        for body in bodies(node):
            for value in body.inputs:
                self._set(value, _noted(value, True, {}))
            self._walk(body, call.opset, bound)
        return []

    def _iterate(
        self,
        body: ir.Graph,
        opset: int,
        bound: _Attributes,
        start: list[Fact],
        read: int,
        made: int,
    ) -> tuple[list[Fact], list[Fact]]:
        """What holds of the carried values in every round, and the body's outputs after them.

        They begin at position `read` among its inputs, and at `made` among its outputs.
        """
        carried = [joined([fact]) for fact in start]
        for value in body.inputs[read + len(start) :]:
            self.facts.setdefault(value, Fact())
        while True:
            for value, fact in zip(body.inputs[read:], carried, strict=False):
                self._set(value, fact)
            outputs = self._walk(body, opset, bound)[made:]
            after = list(map(joined, zip(carried, outputs, strict=False)))
            if after == carried:
                return carried, outputs[len(carried) :]
            carried = after

    def _call(self, function: ir.Function, node: ir.Node, call: Call) -> list[Fact]:
        facts = [call.fact(position) for position in range(len(function.inputs))]
        defaults = {n: a for n, a in function.attributes.items() if a.value is not None}
        bound = {n: a for n, a in defaults.items() if n not in node.attributes} | {
            **call.attributes
        }
        self._calls[function][node] = facts, bound
        for value, fact in zip(function.inputs, facts, strict=True):
            self._set(value, fact)
        return self._walk(function.graph, function.opset_imports.get("", 0), bound)

    def _walk_for_all_calls(self, function: ir.Function) -> None:
        """Its inputs get symbols of their own: one for the axes that are equal in every call."""
        arguments, bindings = zip(*self._calls[function].values(), strict=True)
        symbols: dict[tuple[Dim | None, ...], Size] = {}
        for value, facts in zip(function.inputs, zip(*arguments, strict=True), strict=True):
            fact = joined(facts)
            dims = list(fact.shape or ())
            for axis, dim in enumerate(dims):
                if not isinstance(dim, int):
                    if (sizes := tuple([f.shape[axis] for f in facts])) not in symbols:
                        symbols[sizes] = self.symbols.new(Origin(value, axis))
                    dims[axis] = symbols[sizes]
            is_one = all(f.is_static and repr(f.items) == repr(facts[0].items) for f in facts)
            content = facts[0].content if is_one and fact.shape == facts[0].shape else None
            self._set(value, Fact(fact.dtype, fact.shape and tuple(dims), content))
        agreed = {
            name: attribute
            for name, attribute in bindings[0].items()
            if all(name in own and _is_same(own[name], attribute) for own in bindings)
        }
        self._walk(function.graph, function.opset_imports.get("", 0), agreed)

    def _callers_first(self) -> list[ir.Function]:
        functions = self.model.functions
        called = {
            function: [
                functions[name]
                for node in function.all_nodes()
                if (name := node.op_identifier()) in functions
            ]
            for function in functions.values()
        }
        return list(graphlib.TopologicalSorter(called).static_order())[::-1]


def _resolved(node: ir.Node, bound: _Attributes) -> dict[str, ir.Attr]:
    """Its attributes, less those that refer to one of its function that is not known."""
    found = {}
    for name, attribute in node.attributes.items():
        if not attribute.is_ref():
            found[name] = attribute
        elif (given := bound.get(attribute.ref_attr_name or "")) is not None:
            found[name] = ir.Attr(name, given.type, given.value)
    return found


def _is_same(a: ir.Attr, b: ir.Attr) -> bool:
    return a is b or (isinstance(a.value, int | float | str | tuple | list) and a.value == b.value)


def _stored(tensor: ir.TensorProtocol) -> Fact:
    is_short = tensor.size <= LONGEST_CONTENT and len(tensor.shape) <= 2 and is_readable(tensor)
    is_plain = tensor.dtype != ir.DataType.STRING and tensor.dtype.numpy().isbuiltin == 1
    content = np.array(read(tensor)) if is_short and is_plain else None
    return Fact(tensor.dtype, tuple(tensor.shape.numpy()), content)


def _declared(value: ir.Value) -> Fact:
    if not isinstance(value.type, ir.TensorType):
        type = value.type and ir.serde.serialize_type(value.type)
        return Fact(container=type.SerializeToString() if type else b"")
    # Some files have -1 or 0 for a size that is not known.
    dims = [dim if isinstance(dim, int) and dim > 0 else None for dim in value.shape or ()]
    return Fact(value.dtype, None if value.shape is None else tuple(dims))


def _noted(value: ir.Value, follows_symbols: bool, named: Mapping[str, Size]) -> Fact:
    """Sizes that are all numbers, after ones that are not, date from before those were freed."""
    fact = _declared(value)
    if not fact.shape or value.shape is None:
        return fact
    if follows_symbols and None not in fact.shape:
        return fact._replace(shape=(None,) * len(fact.shape))
    names = [str(dim) for dim in value.shape]
    symbols = [named.get(name) if names.count(name) == 1 else None for name in names]
    return fact._replace(shape=tuple([n or s for n, s in zip(fact.shape, symbols, strict=True)]))


def transposed_rank(value: ir.Value) -> int:
    """A Transpose that is sure to run tells the rank of its operand."""
    for node in value.consumers():
        perm = (
            node.attributes.get("perm") if node.op_identifier()[:2] == ("", "Transpose") else None
        )
        if perm is not None and not perm.is_ref() and node.graph is value.graph:
            return len(perm.value)
    return 0


def _without(dims: Sequence[Dim | None], axis: int) -> tuple[Dim | None, ...]:
    return tuple([dim for i, dim in enumerate(dims) if i != axis % len(dims)])


def _stacked(fact: Fact) -> Fact:
    """After no round at all, a runtime can only guess the other sizes too."""
    return Fact(fact.dtype, None if fact.shape is None else (None,) * (len(fact.shape) + 1))

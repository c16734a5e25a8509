"""The facts of one op's results: ONNX's own inference, and then what symbols and contents add."""

import functools
from typing import Any

import onnx
import onnx_ir as ir

from rewrite_engine.errors import first_line
from rewrite_engine.ir.dialect import IllTyped
from rewrite_engine.ir.sizes import Dim, Size

from .contents import with_content
from .facts import Call, Fact, NotKnown
from .formulas import FORMULAS, OVERRULING
from .symbols import Symbols

_LIKE_THEIR_INPUT = ("GroupNormalization", "MeanVarianceNormalization")
"""ONNX has no inference for these."""
_MISJUDGED = ("STFT", "DFT", "MaxUnpool", "Upsample")
"""Releases of ONNX and runtimes differ on the sizes that these give, so only the rank counts."""
_FAULTS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


@functools.cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


class Inference:
    def __init__(self) -> None:
        self.symbols = Symbols()
        self._dims: dict[str, Dim] = {}
        """By the names under which ONNX's inference passes them on."""
        self._known: dict[Any, list[Fact]] = {}

    def results(self, call: Call) -> list[Fact]:
        """Raises `IllTyped` where ONNX finds fault with the call."""
        attributes = [ir.serde.serialize_attribute(a) for a in call.attributes.values()]
        inputs = [fact and (*fact[:2], repr(fact.items), *fact[3:]) for fact in call.inputs]
        key = (
            call.op,
            call.opset,
            call.results,
            *inputs,
            *[a.SerializeToString() for a in attributes],
        )
        if key not in self._known:
            facts = self._calculated(call, self._by_onnx(call, attributes))
            if len(facts) == 1:
                facts = [with_content(call, facts[0], self.symbols)]
            self._known[key] = facts
        return self._known[key]

    def _by_onnx(self, call: Call, attributes: list[onnx.AttributeProto]) -> list[Fact]:
        schema = schema_of(call.op, call.opset)
        if call.op in _LIKE_THEIR_INPUT:
            return [Fact(*call.fact(0)[:2])]
        if schema is None or any(f and f.dtype is None and not f.container for f in call.inputs):
            return [Fact()] * call.results
        inputs = {f"in{i}": fact for i, fact in enumerate(call.inputs) if fact is not None}
        outputs = [f"out{i}" for i in range(call.results)]
        names = [f"in{i}" if call.has(i) else "" for i in range(len(call.inputs))]
        node = onnx.NodeProto(op_type=call.op, input=names, output=outputs, attribute=attributes)
        formals = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(names))]
        kinds = {name: formal.type_str for name, formal in zip(names, formals, strict=True)}
        # A tensor of any element type takes that of its fellows, or stands in as a float.
        dtypes = {kinds[name]: fact.dtype for name, fact in inputs.items() if fact.dtype}
        open_kinds = {kinds[name] for name, fact in inputs.items() if not fact.container} - {
            *dtypes
        }
        types = {
            name: self._proto(fact, fact.dtype or dtypes.get(kinds[name]) or ir.DataType.FLOAT)
            for name, fact in inputs.items()
        }
        data = {
            name: onnx.numpy_helper.from_array(fact.content)
            for name, fact in inputs.items()
            if fact.content is not None and fact.is_static
        }
        opsets = [onnx.helper.make_opsetid("", call.opset)]
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
        except _FAULTS as error:
            raise IllTyped(first_line(error)) from None
        facts = [self._fact(found.get(name, onnx.TypeProto())) for name in outputs]
        return list(map(_without_stand_in, facts)) if open_kinds and call.op != "Cast" else facts

    def _calculated(self, call: Call, facts: list[Fact]) -> list[Fact]:
        if call.op in _MISJUDGED:
            return [f._replace(shape=f.shape and (None,) * len(f.shape)) for f in facts]
        overrules = call.op in OVERRULING
        is_open = any(fact.shape is None or None in fact.shape for fact in facts)
        if call.op not in FORMULAS or facts[0].dtype is None or not (is_open or overrules):
            return facts
        try:
            shapes = FORMULAS[call.op](call, self.symbols)
        except (NotKnown, ArithmeticError, IndexError, ValueError):
            # An op that would fail when it runs may lie in a branch that is never taken.
            return facts
        calculated = []
        for fact, shape in zip(facts, shapes, strict=False):
            dims = [_size(dim, self.symbols) for dim in shape]
            if fact.shape is not None and not overrules:
                dims = [b if a is None else a for a, b in zip(fact.shape, dims, strict=True)]
            calculated.append(fact._replace(shape=tuple(dims)))
        return calculated if len(calculated) == len(facts) else facts

    def _proto(self, fact: Fact, dtype: ir.DataType) -> onnx.TypeProto:
        if fact.container:
            container: onnx.TypeProto = onnx.TypeProto.FromString(fact.container)
            return container
        named = {f"#{dim!r}": dim for dim in fact.shape or () if isinstance(dim, Size)}
        self._dims.update(named)
        dims = [f"#{dim!r}" if isinstance(dim, Size) else dim for dim in fact.shape or ()]
        return onnx.helper.make_tensor_type_proto(dtype, None if fact.shape is None else dims)

    def _fact(self, type: onnx.TypeProto) -> Fact:
        if not type.HasField("tensor_type"):
            return Fact(container=type.SerializeToString())
        tensor = type.tensor_type
        dims = [
            _size(d.dim_value, self.symbols)
            if d.HasField("dim_value")
            else self._dims.get(d.dim_param)
            for d in tensor.shape.dim
        ]
        return Fact(
            ir.DataType(tensor.elem_type), tuple(dims) if tensor.HasField("shape") else None
        )


def _without_stand_in(fact: Fact) -> Fact:
    dtype = ir.DataType.UNDEFINED if fact.dtype == ir.DataType.FLOAT else fact.dtype
    return Fact(dtype, fact.shape)


def _size(dim: Dim | None, symbols: Symbols) -> Dim | None:
    if dim is None or (dim if isinstance(dim, int) else dim.coefficient) < 0:
        return None
    return symbols.as_size(dim)

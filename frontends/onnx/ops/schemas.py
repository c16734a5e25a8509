"""The arguments of each op: its inputs in the newest opset, and then its attributes by name."""

import functools
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rewrite_engine.ir.dialect import REQUIRED, Parameter
from rewrite_engine.ir.terms import DType

from ..shapes.inference import schema_of

OLDEST, NEWEST = 10, onnx.defs.onnx_opset_version()
"""The opsets that are rewritten. Before these, a Slice cannot take sizes from run time."""

_OPTION = onnx.defs.OpSchema.FormalParameterOption

_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}
_COMMON = "BOOL INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE"
DTYPES = {
    ir.DataType[name]: DType(_NAMES.get(name, name.lower()), ir.DataType[name].bitwidth // 8)
    for name in _COMMON.split()
} | {ir.DataType.UNDEFINED: DType("unknown", 4)}
"""Those that every runtime can transpose and reshape. Rules see no other."""
DATA_TYPES = {str(name): dtype for dtype, name in DTYPES.items()}

ENGINES_OWN = {
    "permute": (Parameter("self", is_tensor=True), Parameter("dims", is_list=True)),
    "view": (Parameter("self", is_tensor=True), Parameter("size", is_list=True)),
    "getitem": (Parameter("self", is_tensor=True), Parameter("index")),
    "free_input": (Parameter("order"),),
    "free_output": (Parameter("self", is_tensor=True), Parameter("order")),
    "Constant": (Parameter("value"), Parameter("dtype", "float32")),
}
SAME_AS = {"Transpose": "permute", "Reshape": "view"}
VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

_LISTS = {
    "Slice": ("starts", "ends", "axes", "steps"),
    "Pad": ("pads", "axes"),
    "Resize": ("roi", "scales", "sizes"),
    "Split": ("split",),
    "Tile": ("repeats",),
    "Expand": ("shape",),
}
_NUMBERS = {"CumSum": ("axis",), "CumProd": ("axis",), "Dropout": ("ratio", "training_mode")}


def is_list(op: str, name: str) -> bool:
    """Whether ONNX has as an input what rules see as a list of numbers."""
    return name in _LISTS.get(op, ()) or (op.startswith("Reduce") and name == "axes")


def is_number(op: str, name: str) -> bool:
    return name in _NUMBERS.get(op, ())


@functools.cache
def op_names() -> frozenset[str]:
    return frozenset(schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)


def newest(op: str) -> onnx.defs.OpSchema:
    schema = schema_of(op, NEWEST)
    assert schema is not None
    return schema


@functools.cache
def parameters(op: str) -> tuple[Parameter, ...]:
    if op in ENGINES_OWN:
        return ENGINES_OWN[op]
    schema = newest(op)
    inputs = [
        Parameter(
            formal.name,
            None if formal.option == _OPTION.Optional else REQUIRED,
            is_tensor=not is_list(op, formal.name) and not is_number(op, formal.name),
            is_axis=formal.name in ("axis", "axes") and op not in ("Pad", "DFT"),
            is_list=formal.option == _OPTION.Variadic or is_list(op, formal.name),
        )
        for formal in schema.inputs
    ]
    attributes = [
        Parameter(
            name,
            REQUIRED if formal.required else defaults(op, NEWEST).get(name),
            is_axis=name in ("axis", "axes") and op != "Resize",
            is_list=kind_of(formal).name.endswith("S"),
        )
        for name, formal in sorted(schema.attributes.items())
    ]
    return (*inputs, *attributes)


@functools.cache
def input_names(op: str, opset: int) -> tuple[str, ...]:
    """What rules call each input that the op has in this opset. Some have been renamed since."""
    own, latest = schema_of(op, opset), [formal.name for formal in newest(op).inputs]
    names = [formal.name for formal in own.inputs] if own else []
    return tuple(names if set(names) <= set(latest) else latest[: len(names)])


def is_variadic(op: str) -> bool:
    return any(formal.option == _OPTION.Variadic for formal in newest(op).inputs)


def is_optional(schema: onnx.defs.OpSchema, position: int, of_outputs: bool = False) -> bool:
    formals = schema.outputs if of_outputs else schema.inputs
    return position < len(formals) and formals[position].option == _OPTION.Optional


@functools.cache
def defaults(op: str, opset: int) -> dict[str, Any]:
    schema = schema_of(op, opset)
    protos = {name: a.default_value for name, a in schema.attributes.items()} if schema else {}
    return {
        name: plain(ir.serde.deserialize_attribute(proto).value)
        for name, proto in protos.items()
        if proto.type
    }


def kind_of(attribute: Any) -> ir.AttributeType:
    """That of a schema's attribute."""
    return ir.AttributeType[attribute.type.name]


def plain(value: Any) -> Any:
    """An attribute as rules see it. A float has the fewest digits that give its 32 bits."""
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return float(str(np.float32(value))) if isinstance(value, float) else value

"""Between a node as its opset spells it, and the arguments that rules see in any opset."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from rewrite_engine.ir.dialect import REQUIRED

from ..shapes.facts import Fact, content_of
from ..shapes.inference import schema_of
from . import schemas

Arguments = dict[str, Any]

_FLATTENING = ("Softmax", "LogSoftmax", "Hardmax")
"""Before opset 13 these work on all the axes from `axis` on, as one."""
_FLOAT_LISTS = ("roi", "scales", "ratio")
_PLAIN_TYPES = [
    ir.AttributeType[name + s] for name in ("INT", "FLOAT", "STRING") for s in ("", "S")
]


class Unspelled(Exception):
    """The node has no term, or the term no node in this opset."""


class Written(NamedTuple):
    inputs: list[Any]
    """Each is an operand, an array of numbers or of sizes, or `None`."""
    attributes: dict[str, ir.Attr]


def arguments_of(node: ir.Node, opset: int, facts: Mapping[ir.Value, Fact]) -> Arguments:
    """With an `ir.Value` for each operand."""
    op, names = node.op_type, schemas.input_names(node.op_type, opset)
    found: Arguments = {
        p.name: None if p.default is REQUIRED else p.default for p in schemas.parameters(op)
    }
    found |= {k: v for k, v in schemas.defaults(op, opset).items() if k in found}
    for name, attribute in node.attributes.items():
        if name not in found or attribute.is_ref() or attribute.type not in _PLAIN_TYPES:
            raise Unspelled
        found[name] = schemas.plain(attribute.value)
    inputs: list[Any] = list(node.inputs)
    if schemas.is_variadic(op):
        inputs[len(names) - 1 :] = [tuple(inputs[len(names) - 1 :])]
    for name, value in zip(names, inputs, strict=False):
        is_parameter = schemas.is_list(op, name) or schemas.is_number(op, name)
        found[name] = _parameter(op, name, value, facts) if is_parameter and value else value
    operand = facts[node.inputs[0]] if node.inputs and node.inputs[0] else Fact()
    rank = len(operand.shape or ())
    if op in _FLATTENING and opset < 13 and found["axis"] not in (-1, rank - 1):
        raise Unspelled
    if op == "Dropout" and found["training_mode"]:
        raise Unspelled
    if op == "Expand":
        found["shape"] = facts[node.outputs[0]].shape
    if op == "Cast":
        found["to"] = str(schemas.DTYPES.get(found["to"]))
    if op == "Pad":
        amounts, half = found["pads"], len(found["pads"]) // 2
        pairs = _by_axis(
            list(zip(amounts[:half], amounts[half:], strict=True)), found, rank, (0, 0)
        )
        found |= {"pads": sum(pairs, ()), "axes": None}
    if op == "Resize":
        found |= _resizing(found, operand.shape or (), opset)
    return completed(op, found, rank)


def completed(op: str, arguments: Arguments, rank: int) -> Arguments:
    """With the axes and the steps that go without saying."""
    if op.startswith("Reduce") and not arguments["axes"]:
        if arguments["noop_with_empty_axes"]:
            raise Unspelled
        return arguments | {"axes": tuple(range(rank))}
    if op.startswith("Reduce"):
        return arguments | {"noop_with_empty_axes": 0}
    if op == "Slice":
        if not isinstance(known := arguments["axes"] or arguments["starts"], tuple):
            raise Unspelled
        axes, steps = tuple(range(len(known))), (1,) * len(known)
        return arguments | {"axes": arguments["axes"] or axes, "steps": arguments["steps"] or steps}
    return arguments | {"training_mode": None} if op == "Dropout" else arguments


def _parameter(op: str, name: str, value: ir.Value, facts: Mapping[ir.Value, Fact]) -> Any:
    items = facts[value].items
    if op == "Slice" and name in ("starts", "ends") and not facts[value].is_static:
        return value
    may_be_symbolic = name in ("shape", "sizes", "pads")
    if items is None or None in items or not (may_be_symbolic or facts[value].is_static):
        raise Unspelled
    if schemas.is_list(op, name):
        return schemas.plain(items) or None
    if len(items) != 1:
        raise Unspelled
    return schemas.plain(items[0])


def _by_axis(items: Sequence[Any], arguments: Arguments, rank: int, neutral: Any) -> list[Any]:
    axes = arguments["axes"] or range(rank)
    if len(axes) != len(items) or not all(-rank <= axis < rank for axis in axes):
        raise Unspelled
    given = {axis % rank: item for axis, item in zip(axes, items, strict=True)}
    return [given.get(axis, neutral) for axis in range(rank)]


def _resizing(arguments: Arguments, shape: Sequence[Any], opset: int) -> Arguments:
    """With an entry for every axis."""
    is_cropped = arguments["coordinate_transformation_mode"] == "tf_crop_and_resize"
    if opset < 11 or is_cropped or arguments["keep_aspect_ratio_policy"] != "stretch":
        raise Unspelled
    found: Arguments = {"axes": None, "roi": None, "scales": None}
    if arguments["sizes"]:
        sizes = _by_axis(arguments["sizes"], arguments, len(shape), None)
        found["sizes"] = tuple([b if a is None else a for a, b in zip(sizes, shape, strict=True)])
    else:
        found["scales"] = tuple(_by_axis(arguments["scales"] or (), arguments, len(shape), 1.0))
    return found


def written(op: str, arguments: Arguments, opset: int, rank: int, given: Any = ()) -> Written:
    """`rank` is the first operand's. An attribute at its default is left out, unless `given`."""
    if (schema := schema_of(op, opset)) is None or schema.deprecated:
        raise Unspelled
    arguments = dict(arguments)
    if op in _FLATTENING and opset < 13 and arguments["axis"] not in (-1, rank - 1):
        raise Unspelled
    if op == "Cast" and arguments["to"] in schemas.DATA_TYPES:
        arguments["to"] = int(schemas.DATA_TYPES[arguments["to"]])
    if op == "Pad":
        arguments["pads"] = arguments["pads"][::2] + arguments["pads"][1::2]
    inputs: list[Any] = []
    for position, name in enumerate(schemas.input_names(op, opset)):
        value = arguments.pop(name)
        if schemas.is_list(op, name) or schemas.is_number(op, name):
            is_absent = value in (None, ()) and schemas.is_optional(schema, position)
            inputs.append(None if is_absent else _as_input(name, value))
        else:
            inputs += value if isinstance(value, tuple) else [value]
    while inputs and inputs[-1] is None:
        inputs.pop()
    latest, own = schemas.defaults(op, schemas.NEWEST), schemas.defaults(op, opset)
    attributes = {}
    for name, value in arguments.items():
        if name not in schema.attributes:
            if value != latest.get(name):
                raise Unspelled
        elif value not in (None, ()) and (name in given or value != own.get(name)):
            kind = schemas.kind_of(schema.attributes[name])
            attributes[name] = ir.Attr(name, kind, list(value) if type(value) is tuple else value)
    return Written(inputs, attributes)


def _as_input(name: str, value: Any) -> Any:
    dtype = ir.DataType.FLOAT if name in _FLOAT_LISTS else ir.DataType.INT64
    if value is None or isinstance(value, tuple):
        return content_of(value or (), dtype)
    return np.array(value, dtype.numpy()) if isinstance(value, int | float) else value

"""Between the graph that Arm's passes end with, one that the engine reads, and TOSA's bytes."""

import copy
from collections.abc import Collection
from typing import Any

import tosa_serializer
from executorch.backends.arm.operators.node_visitor import get_node_visitors
from executorch.backends.arm.process_node import (
    process_call_function,
    process_output,
    process_placeholder,
)
from executorch.backends.arm.tosa.mapping import TosaSpecialDtype
from executorch.backends.arm.tosa.specification import get_context_spec
from executorch.exir.dialects._ops import ops
from torch import fx
from torch.export import ExportedProgram

from ..pytorch.ops import qparams

_SPECIAL_DTYPE = TosaSpecialDtype.meta_key()
_SHAPE = ops.backend.tosa.CONST_SHAPE.default
_AS_ATEN = {
    ops.backend.tosa.TRANSPOSE.default: ops.edge.aten.permute_copy.default,
    ops.backend.tosa.RESHAPE.default: ops.edge.aten.view_copy.default,
}
_AS_TOSA = {aten: tosa for tosa, aten in _AS_ATEN.items()}

ShapeArguments = Collection[tuple[Any, int]]
"""Ops, each with the position of an argument that TOSA wants as a node."""


def readable(program: ExportedProgram) -> tuple[ExportedProgram, ShapeArguments]:
    """A copy with ATen's permutes and views, and with lists for shapes."""
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    shapes = {(ops.backend.tosa.RESHAPE.default, 1)}
    for node in program.graph.nodes:
        if node.target is _SHAPE:
            copies[node] = list(node.args[0])
            continue
        shapes |= {(node.target, i) for i, a in enumerate(node.args) if _is_shape(a)}
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        target = _AS_ATEN.get(node.target, node.target)
        new = copies[node] = graph.create_node(node.op, target, args, kwargs, node.name)
        new.meta = dict(node.meta)
        if node.target in _AS_ATEN:
            # These are left over from the op that it was made for. TOSA only moves the integers.
            new.meta.pop(qparams.INPUT, None)
            new.meta.pop(qparams.OUTPUT, None)
    result = copy.copy(program)
    result._graph_module = fx.GraphModule(program.graph_module, graph)
    result._verifiers = []
    return result, shapes


def _is_shape(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and argument.target is _SHAPE


def serializable(program: ExportedProgram, shapes: ShapeArguments) -> ExportedProgram:
    """The inverse of `readable`."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in program.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        target, args = _AS_TOSA.get(node.target, node.target), list(args)
        for index in [index for op, index in shapes if op is target]:
            sizes, name = list(args[index]), f"{node.name}_shape{index}"
            args[index] = graph.create_node("call_function", _SHAPE, (sizes,), name=name)
            args[index].meta = {"val": sizes, _SPECIAL_DTYPE: TosaSpecialDtype.SHAPE}
        copies[node] = graph.create_node(node.op, target, tuple(args), kwargs, node.name)
        copies[node].meta = dict(node.meta)
    result = copy.copy(program)
    result._graph_module = fx.GraphModule(program.graph_module, graph)
    return result


def serialized(program: ExportedProgram) -> bytes:
    """What the back end would hand to Vela, for a graph without control flow."""
    spec = get_context_spec()
    version, visitors = spec.version, get_node_visitors(spec, None)
    tosa = tosa_serializer.TosaSerializer(
        targetMajor=version.major, targetMinor=version.minor, targetDraft=version.minor > 0
    )
    for node in program.graph.nodes:
        if node.op == "call_function":
            process_call_function(node, tosa, visitors, spec)
        elif node.op == "output":
            process_output(node, tosa, spec)
        elif node.users:
            process_placeholder(node, tosa, program, None, spec)
    return bytes(tosa.serialize())

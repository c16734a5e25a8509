"""Groups of ops that a runtime runs as one. No conversion may come to stand inside one."""

from collections.abc import Callable

import onnx_ir as ir

from .ops.schemas import VIEWS

_OPENS, _CLOSES = "DequantizeLinear", "QuantizeLinear"
_FUSED_AT_THE_END = ("Relu", "Clip")


def sealed_values(graph: ir.Graph, is_member: Callable[[ir.Node, str], bool]) -> set[ir.Value]:
    """`is_member` tells whether the rules have a node's op in a family."""
    fused = {
        value
        for node in graph
        if is_member(node, "starts_fusion")
        for value in node.outputs
        if not value.is_graph_output()
        and all(is_member(reader, "joins_fusion") for reader in value.consumers())
    }
    return fused | _quantised(graph)


def _quantised(graph: ir.Graph) -> set[ir.Value]:
    """The values between an op and its dequantises, and between it and its quantise."""
    sealed: set[ir.Value] = set()
    grouped: set[ir.Node] = set()
    opened = [node.outputs[0] for node in graph if node.op_type == _OPENS]
    for node in dict.fromkeys(reader for value in opened for reader in value.consumers()):
        if node.op_type not in ("Transpose", *VIEWS, _CLOSES):
            results = [value for value in node.outputs if value.uses()]
            inside = [_up_to_the_quantise(value) for value in results]
            if inside and all(inside):
                sealed.update(*inside)
                grouped.add(node)
    return sealed | {value for value in opened if _is_only_for(value, grouped)}


def _is_only_for(value: ir.Value, nodes: set[ir.Node]) -> bool:
    return not value.is_graph_output() and nodes.issuperset(value.consumers())


def _up_to_the_quantise(value: ir.Value) -> list[ir.Value]:
    """Empty if anything else reads it."""
    readers = value.consumers()
    if value.is_graph_output() or not readers:
        return []
    if all(reader.op_type == _CLOSES for reader in readers):
        return [value]
    if len(readers) == 1 and readers[0].op_type in _FUSED_AT_THE_END:
        rest = _up_to_the_quantise(readers[0].outputs[0])
        return rest and [value, *rest]
    return []

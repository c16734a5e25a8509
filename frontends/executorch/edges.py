"""Another order of axes at a quantised model's inputs and outputs.

The permutes that this adds are on the integers, where Arm's partitioner takes them, so that they
cancel against the back end's own.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir.dialects._ops import ops
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from rewrite_engine.errors import ModelError
from rewrite_engine.frontend import Orders
from rewrite_engine.layouts.permutations import inverse, is_identity, permuted

from ..pytorch.emit import provenance
from ..pytorch.models.inputs import chosen
from ..pytorch.models.program import reordered_examples

_QUANTIZE = ops.edge.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = ops.edge.quantized_decomposed.dequantize_per_tensor.default
Edges = dict[int, fx.Node]


def _edges(
    program: ExportedProgram, inputs: Sequence[int], outputs: Sequence[int]
) -> tuple[Edges, Edges]:
    signature, graph = program.graph_signature, program.graph
    placeholders = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    given = [node for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    returned = [graph.output_node().args[0][slot] for slot in _user_slots(program)]
    return chosen(given, inputs, "input"), chosen(returned, outputs, "output")


def present_orders(
    program: ExportedProgram, inputs: Sequence[int], outputs: Sequence[int]
) -> list[Orders]:
    """The identity, for each of these inputs and for each of these outputs."""
    return [
        {position: tuple(range(_rank(node))) for position, node in side.items()}
        for side in _edges(program, inputs, outputs)
    ]


def _rank(node: Any) -> int:
    if not isinstance(value := getattr(node, "meta", {}).get("val"), torch.Tensor):
        raise ModelError(f"only a tensor has a layout to free, and `{node}` is none")
    return value.dim()


def quantized_edges(
    program: ExportedProgram, inputs: Sequence[int], outputs: Sequence[int]
) -> tuple[Edges, Edges]:
    """By position: the quantise that alone reads an input, and that which an output is of."""
    given, returned = _edges(program, inputs, outputs)
    entries = {
        position: reader
        for position, node in given.items()
        for reader in node.users
        if len(node.users) == 1 and _is(reader, _QUANTIZE)
    }
    exits = {
        position: node.all_input_nodes[0]
        for position, node in returned.items()
        if _is(node, _DEQUANTIZE) and _is(node.args[0], _QUANTIZE)
    }
    return entries, exits


def _user_slots(program: ExportedProgram) -> list[int]:
    specs = program.graph_signature.output_specs
    return [slot for slot, spec in enumerate(specs) if spec.kind == OutputKind.USER_OUTPUT]


def _is(node: Any, op: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is op


def reordered(program: ExportedProgram, inputs: Orders, outputs: Orders) -> ExportedProgram:
    """A program that takes `x.permute(order)` for these inputs, and gives the same of outputs."""
    result, graph = copy.copy(program), copy.deepcopy(program.graph)
    result._graph_module = fx.GraphModule(program.graph_module, graph)
    result._graph_module.meta.update(program.graph_module.meta)
    result._graph_signature = copy.deepcopy(program.graph_signature)
    result._example_inputs = reordered_examples(program.example_inputs, inputs)
    result._guards_code = []
    entries, exits = quantized_edges(result, list(inputs), list(outputs))
    for position, quantize in entries.items():
        if not is_identity(order := inputs[position]):
            readers = list(quantize.users)
            for node in (quantize, *quantize.all_input_nodes):
                node.meta["val"] = _like(node, permuted(node.meta["val"].shape, order))
                node.meta.pop("tensor_meta", None)
            restored = _permuted(quantize, inverse(order))
            for reader in readers:
                reader.replace_input_with(quantize, restored)
    output, slots = graph.output_node(), _user_slots(result)
    for position, quantize in exits.items():
        if not is_identity(order := outputs[position]):
            returned = list(output.args[0])
            old, moved = returned[slots[position]], _permuted(quantize, order)
            returned[slots[position]] = new = _after(moved, old.target, *old.args[1:], like=old)
            new.kwargs = old.kwargs
            output.args = (tuple(returned),)
            result.graph_signature.output_specs[slots[position]].arg.name = new.name
            if not old.users:
                graph.erase_node(old)
    result.graph_module.recompile()
    return result


def _permuted(quantize: fx.Node, order: tuple[int, ...]) -> fx.Node:
    new = _after(quantize, ops.edge.aten.permute_copy.default, list(order), like=quantize)
    new.meta["val"] = _like(new, permuted(new.meta["val"].shape, order))
    return new


def _after(operand: fx.Node, target: Any, *args: Any, like: Any) -> fx.Node:
    """A call in its operand's shape, with the dtype of `like`."""
    with operand.graph.inserting_after(operand):
        new = operand.graph.call_function(target, (operand, *args))
    provenance.derive(new, operand)
    new.meta["val"] = _like(like, operand.meta["val"].shape)
    return new


def _like(node: fx.Node, shape: Sequence[int]) -> torch.Tensor:
    value: torch.Tensor = node.meta["val"]
    return value.new_empty(shape)

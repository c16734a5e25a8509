"""The graphs of a model, and what a node does besides reading its inputs."""

from collections.abc import Iterator

import onnx_ir as ir

RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform")
"""How the names of the ops that draw random numbers begin."""


def graphs_of(model: ir.Model) -> Iterator[ir.Graph]:
    """Each comes before its bodies."""
    for graph in (model.graph, *[function.graph for function in model.functions.values()]):
        yield graph
        yield from graph.subgraphs()


def bodies(node: ir.Node) -> list[ir.Graph]:
    found = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            found.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            found += attribute.value
    return found


def is_pure(node: ir.Node) -> bool:
    """Whether it is sure to give the same for the same inputs."""
    return not (node.domain or bodies(node) or node.op_type.startswith((*RANDOM, "Dropout")))


def nodes_inside(node: ir.Node) -> list[ir.Node]:
    return [inner for body in bodies(node) for inner in body.all_nodes()]


def read_by(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and then the outer values that its bodies read."""
    inner = {graph for body in bodies(node) for graph in (body, *body.subgraphs())}
    read = [value for reader in nodes_inside(node) for value in reader.inputs if value is not None]
    outer = dict.fromkeys(value for value in read if value.graph not in inner)
    return [*filter(None, node.inputs), *outer]

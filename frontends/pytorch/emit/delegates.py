"""How an edge graph must be written for a delegate, where its values alone do not say."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import fx

from rewrite_engine.extract.orders import misread
from rewrite_engine.ir.sizes import Size
from rewrite_engine.ir.terms import OPAQUE, Graph, Node, unary_op
from rewrite_engine.language.evaluate import Context

from ..lower.lowering import Lowered
from . import provenance
from .builder import Builder


def with_respelled_marked(graph: Graph, lowered: Lowered) -> Graph:
    """The graph, with the nodes marked as new that the target wants written anew."""
    rules = lowered.dialect.rules
    if not lowered.is_edge:
        return graph
    marked = set(misread(graph, Context(rules, lowered.dialect)))
    if rules.target.plain_views:
        marked.update(i for i, node in enumerate(graph.nodes) if _is_odd_view(node, lowered))
    nodes = [
        replace(node, rules=node.rules or ("",))
        if index in marked and node.op.variant != OPAQUE
        else node
        for index, node in enumerate(graph.nodes)
    ]
    return Graph(nodes, graph.outputs) if marked else graph


def _is_odd_view(node: Node, lowered: Lowered) -> bool:
    """A `squeeze` or the like, or a view that reads a size which it could work out."""
    if node.op.name != "view" or node.op.variant == OPAQUE or node.rules:
        return False
    source = lowered.sources[node.origin]
    is_plain = lowered.annotated.calls[source].op is torch.ops.aten.view_copy.default
    unknown = sum(isinstance(size, Size) for size in node.type.shape)
    return unknown <= 1 and not (is_plain and len(source.all_input_nodes) == 1)


def put_channels_back(builder: Builder, graph: Graph, nodes: Mapping[int, fx.Node]) -> None:
    """Gives an idle view to each op that a delegate would otherwise run on the wrong axis."""
    context = Context(builder.dialect.rules, builder.dialect)
    for index in misread(graph, context) if builder.is_edge else ():
        if blind := nodes.get(index):
            operand, type = blind.all_input_nodes[0], graph.nodes[index].type
            with builder.graph.inserting_before(blind):
                view = builder.term(unary_op("view", "size", type.shape), [operand], type, None)
            provenance.derive(view, blind)
            builder.replace_operand(blind, operand, view)

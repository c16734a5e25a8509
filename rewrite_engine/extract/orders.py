"""The values that a delegate holds with their channels last, and the transposes that this takes.

A target's families say which ops put an image's channels last, and which put them back. Any other
op follows its operands if it can: they must all be images, and no weight.
"""

from collections.abc import Mapping
from typing import NamedTuple

from rewrite_engine.ir.terms import Graph
from rewrite_engine.language.evaluate import Context

PUTS_LAST, PUTS_BACK, BLIND = "puts_channels_last", "puts_channels_back", "blind_to_order"
_IMAGE = 4


class Orders(NamedTuple):
    channels_last: set[int]
    transposed: list[int]
    """For each transpose that the delegate adds, the node whose value it moves."""


def delegate_orders(graph: Graph, context: Context, partitions: Mapping[int, int]) -> Orders:
    """`partitions` has a number for each node that is in one."""
    last: set[int] = set()
    copies: dict[tuple[int, int], None] = {}
    """A value, and the partition that makes its copy in the other order."""
    passing: list[int] = []
    for index, node in enumerate(graph.nodes):
        own, names = partitions.get(index), context.names_of(node.op)
        operands = node.inputs[:1] if PUTS_LAST in names else node.inputs
        arriving = [i for i in operands if i in last and partitions[i] == own]
        types = [graph.nodes[i].type for i in operands]
        are_images = all(len((t.items or [t])[0].shape) == _IMAGE and not t.stored for t in types)
        wants_last = PUTS_LAST in names or (arriving and PUTS_BACK not in names)
        if own is not None and wants_last and are_images:
            last.add(index)
            copies |= {(i, own): None for i in operands if i not in arriving}
        elif own is not None and PUTS_LAST in names:
            passing += [operands[0], index]  # It is made an image for this one op.
        leaving = [i for i in operands if i in last and not (i in arriving and index in last)]
        copies |= {(i, partitions[i]): None for i in leaving}
    copies |= {(i, partitions[i]): None for i in graph.outputs if i in last}
    return Orders(last, [*(index for index, _ in copies), *passing])


def misread(graph: Graph, context: Context) -> list[int]:
    """The nodes that are blind to the order and might get channels last, however it is cut up."""
    if BLIND not in context.rules.families:
        return []
    blind = [i for i, node in enumerate(graph.nodes) if context.is_member(node.op, BLIND)]
    if not blind:
        return []
    whole = {index: 0 for index, node in enumerate(graph.nodes) if node.inputs}
    last = delegate_orders(graph, context, whole).channels_last
    return [index for index in blind if index in last]

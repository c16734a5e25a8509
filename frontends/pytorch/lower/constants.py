"""Marking the constants of a graph that may not be stored, so that the search pays for them."""

from collections import Counter
from collections.abc import Mapping

import torch

from rewrite_engine.ir.terms import OPAQUE, Ahead, Graph
from rewrite_engine.language.target import Target

from ..ops import fakes
from ..ops.ahead import CONVERSIONS, ahead_of, can_run_ahead, with_ahead
from ..ops.dialect import TorchDialect
from .groups import OPENS

_SPARE_BYTES = 1 << 16
"""So much may always be added, since a model with few weights has constants too."""


def room_in(graph: Graph, target: Target) -> float:
    """The bytes that folding may add to the weights."""
    weights = sum([node.type.nbytes for node in graph.nodes if node.type.stored])
    return max(max(weights, 1) * target.growth, _SPARE_BYTES)


def mark_constants(
    graph: Graph, weights: Mapping[int, torch.Tensor], dialect: TorchDialect, trains: bool
) -> None:
    """Sets `ahead` in their types. `weights` has the stored ones, by position."""
    target, has_groups = dialect.rules.target, OPENS in dialect.rules.families
    constants = {i: node for i, node in enumerate(graph.nodes) if node.type.constant}
    readers = Counter([i for node in graph.nodes for i in set(node.inputs) if i in constants])
    readers.update(graph.outputs)
    storages: Counter[object] = Counter()
    for index, tensor in weights.items():
        storages[fakes.storage_of(tensor), tensor.storage_offset()] += readers[index]
    growth = {}
    for index, node in constants.items():
        if index in weights:
            tensor = weights[index]
            is_shared = storages[fakes.storage_of(tensor), tensor.storage_offset()] > 1
            growth[index] = node.type.nbytes * is_shared
            if trains and tensor.requires_grad:
                has_hooks = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
                ahead = Ahead.NOTHING if is_shared or has_hooks else Ahead.LAYOUTS
                node.type = with_ahead(node.type, ahead)
        elif node.op.name not in ("view", "getitem"):
            freed = [constants[i].type.nbytes for i in set(node.inputs) if readers[i] == 1]
            growth[index] = node.type.nbytes - sum(freed)
    large = _past(growth, room_in(graph, target))
    unbounded: dict[int, Ahead] = {}
    for index, node in constants.items():
        operands = [constants[i].type._replace(ahead=unbounded[i]) for i in node.inputs]
        ahead = node.type.ahead
        if has_groups and (node.op.variant == OPAQUE or not can_run_ahead(node.op)):
            ahead = Ahead.ALL  # A delegate dequantises its weights as it compiles.
        elif node.op.variant != OPAQUE:
            is_possible = dialect.can_fold or node.op.name in (*CONVERSIONS, "clone")
            ahead = ahead_of(node.op, operands) if is_possible else Ahead.NOTHING
        elif index not in weights:
            ahead = Ahead.NOTHING
        unbounded[index], size = ahead, node.type.nbytes
        is_copies = node.op.name == "expand" and size > operands[0].nbytes
        if (is_copies and not target.stores_expands) or any(
            i in large and constants[i].type.nbytes <= size for i in node.inputs
        ):
            large.add(index)
        ahead = Ahead.NOTHING if index in large and not has_groups else ahead
        if ahead is not node.type.ahead:
            node.type = with_ahead(node.type, ahead)


def _past(growth: Mapping[int, int], room: float) -> set[int]:
    """The nodes for which no room is left, once the smaller ones have theirs."""
    large = set()
    for index in sorted([i for i in growth if growth[i] > 0], key=growth.__getitem__):
        if (room := room - growth[index]) < 0:
            large.add(index)
    return large

"""Doing work on constants now, and not at every run."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch

from rewrite_engine.ir.terms import OPAQUE, Graph, Node

from ..lower.constants import room_in
from ..lower.lowering import Lowered
from ..ops import fakes
from ..ops.ahead import CONVERSIONS, can_run_ahead
from ..ops.calls import attribute
from ..ops.dialect import run_op


@dataclass
class Folding:
    tensors: dict[int, torch.Tensor] = field(default_factory=dict)
    """The nodes that become stored constants."""
    recipes: dict[int, str] = field(default_factory=dict)
    """For each of them, what tells it from anything else that its weight could be folded to."""
    leaves: dict[int, int | None] = field(default_factory=dict)
    """For each node that could be folded, the largest stored constant behind it, if any."""
    skipped: set[int] = field(default_factory=set)
    """Nodes that only folded nodes read."""


def fold(graph: Graph, lowered: Lowered) -> Folding:
    tied = _tied(graph, lowered)
    too_large: set[int] = set()
    folding, chosen, read = _plan(graph, lowered, tied, set(), too_large)
    while excess := _excess(graph, lowered, folding, chosen, read):
        too_large.update(excess)
        folding, chosen, read = _plan(graph, lowered, tied, set(), too_large)
    if not lowered.is_edge and (
        split := _split_in_training(lowered, graph, folding, tied, chosen, read)
    ):
        folding, chosen, _ = _plan(graph, lowered, tied, split, too_large)
    digests: dict[int, str] = {}
    for index in chosen:
        with fakes.for_real(), torch.no_grad():
            folding.tensors[index] = _stored_form(_value(index, graph, lowered))
        folding.recipes[index] = _recipe(index, graph, lowered, digests)
    return folding


def _plan(
    graph: Graph,
    lowered: Lowered,
    tied: dict[int, list[int]],
    spared: set[int],
    too_large: set[int],
) -> tuple[Folding, list[int], set[int]]:
    """Also the nodes to store, and all that are read at run time. `spared` weights stay whole."""
    folding = Folding()
    leaves = folding.leaves
    saves_work: set[int] = set()
    trained: set[int] = set()
    for index, node in enumerate(graph.nodes):
        if node.type.stored:
            leaves.update({} if index in spared else {index: index})
            weight = lowered.annotated.stored[lowered.sources[node.origin]]
            trained.update([index] * (lowered.has_gradients and weight.requires_grad))
        elif node.type.constant and _is_foldable(node, graph, leaves, trained, lowered):
            weights = [i for i in node.inputs if leaves[i] is not None]
            largest = max(weights, key=lambda i: graph.nodes[i].type.nbytes, default=None)
            leaves[index] = None if largest is None else leaves[largest]
            is_work = node.op.name != "view" and (node.rules or lowered.dialect.prices_constants)
            if is_work or saves_work.intersection(node.inputs):
                saves_work.add(index)
            if trained.intersection(node.inputs):
                trained.add(index)

    read = set(graph.outputs)
    for index, node in enumerate(graph.nodes):
        if index not in leaves:
            read.update(node.inputs)
    # A pinned op sees strides, and would only have its operand copied back to them.
    kept = {i for node in graph.nodes if _is_pinned(node, lowered) for i in node.inputs}
    in_use = {
        twin
        for i, leaf in leaves.items()
        if leaf is not None and (i in kept or (i in read and leaf == i))
        for twin in tied[leaf]
    }

    chosen = []
    for index in sorted(leaves, reverse=True):
        if leaves[index] == index:
            continue
        if index not in read:
            folding.skipped.add(index)
        elif index in kept or (leaves[index] in in_use and index not in saves_work):
            read.update(graph.nodes[index].inputs)
            kept.update(graph.nodes[index].inputs)
        elif index in too_large or graph.nodes[index].type.items:
            read.update(graph.nodes[index].inputs)
        else:
            chosen.append(index)
    return folding, chosen, read


def _excess(
    graph: Graph, lowered: Lowered, folding: Folding, chosen: list[int], read: set[int]
) -> list[int]:
    """Of the constants that the search has paid for, those that had better not be stored."""
    if not (paid := [index for index in chosen if not graph.nodes[index].type.is_free]):
        return []
    target = lowered.dialect.rules.target
    if not target.stores_expands and (copies := [i for i in paid if _is_expanded(i, graph)]):
        return copies
    sizes = {index: graph.nodes[index].type.nbytes for index in folding.leaves}
    before = sum([node.type.nbytes for node in lowered.graph.nodes if node.type.stored])
    after = sum([sizes[i] for i in (*chosen, *(i for i in read if folding.leaves.get(i) == i))])
    over = after - before - room_in(lowered.graph, target)
    added = {}
    for index in paid:
        leaf = folding.leaves[index]
        freed = 0 if leaf is None or leaf in read else sizes[leaf]
        if sizes[index] > freed:
            added[index] = sizes[index] - freed
    excess = []
    for index in sorted(added, key=added.__getitem__, reverse=True):
        if over > 0:
            excess.append(index)
            over -= added[index]
    return excess


def _is_expanded(index: int, graph: Graph) -> bool:
    while (node := graph.nodes[index]).op.name in (*CONVERSIONS, "clone") and node.inputs:
        index = node.inputs[0]
    return node.op.name == "expand" and node.type.nbytes > graph.nodes[node.inputs[0]].type.nbytes


def _split_in_training(
    lowered: Lowered,
    graph: Graph,
    folding: Folding,
    tied: dict[int, list[int]],
    chosen: list[int],
    read: set[int],
) -> set[int]:
    """The trainable weights that would be stored in several forms, or lose their hooks."""
    annotated = lowered.annotated
    called = [
        attribute(annotated.module, n.target) for n in annotated.nodes if n.op == "call_module"
    ]
    in_modules = {fakes.storage_of(p) for module in called for p in module.parameters()}
    forms = defaultdict(list)
    for index in chosen:
        if (weight := folding.leaves[index]) is not None:
            forms[tied[weight][0]].append(index)
    split = set()
    for first, own in forms.items():
        tensors = [annotated.stored[lowered.sources[graph.nodes[i].origin]] for i in tied[first]]
        stays = not read.isdisjoint(tied[first]) or fakes.storage_of(tensors[0]) in in_modules
        has_hooks = any(t._backward_hooks or t._post_accumulate_grad_hooks for t in tensors)
        trains = any(tensor.requires_grad for tensor in tensors)
        if has_hooks or (trains and (stays or (own[1:] and not _are_parts(own, graph)))):
            split.update(tied[first])
    return split


def _are_parts(forms: list[int], graph: Graph) -> bool:
    """Whether they are cuts of one weight that have no element in common."""
    steps = sorted({step for form in forms for step in _steps(form, graph, ())})
    weight, *others = map(graph.nodes.__getitem__, steps)
    if not all(node.op.name in (*CONVERSIONS, "slice") for node in others):
        return False
    shape: Any = weight.type.shape
    with fakes.for_real():
        places = {steps[0]: torch.arange(math.prod(shape)).view(shape)}
        for step, node in zip(steps[1:], others, strict=True):
            places[step] = run_op(node.op, [places[index] for index in node.inputs])
        taken = torch.cat([places[form].flatten() for form in forms])
        return bool((taken.bincount() < 2).all())


def _recipe(index: int, graph: Graph, lowered: Lowered, digests: dict[int, str]) -> str:
    """The same in any graph that folds the same, so that methods may share weights by name."""
    node = graph.nodes[index]
    is_transpose = node.op.name == "permute" and node.op.params["dims"] == (1, 0)
    if is_transpose and graph.nodes[node.inputs[0]].type.stored:
        return ""
    for step in _steps(index, graph, digests):
        node = graph.nodes[step]
        own = lowered.sources[node.origin].target if node.type.stored else node.op
        text = repr([own, *map(digests.__getitem__, node.inputs)])
        digests[step] = hashlib.sha256(text.encode()).hexdigest()
    return f"_{digests[index][:8]}"


def _steps(index: int, graph: Graph, known: Container[int]) -> list[int]:
    """The node and all that it comes from, less what is known, in the graph's order."""
    found, pending = set(), [index]
    for step in pending:
        if step not in found and step not in known:
            found.add(step)
            pending += graph.nodes[step].inputs
    return sorted(found)


def _is_pinned(node: Node, lowered: Lowered) -> bool:
    return node.op.variant == OPAQUE and lowered.sources[node.origin] in lowered.effects.pinned


def _is_foldable(
    node: Node, graph: Graph, leaves: Container[int], trained: set[int], lowered: Lowered
) -> bool:
    if node.op.variant == OPAQUE or not all(index in leaves for index in node.inputs):
        return False
    if node.op.name in CONVERSIONS:
        # An empty constant has views of any size, symbolic ones too.
        return all(type(size) is int for size in node.type.shape)
    if lowered.dialect.can_fold and trained.isdisjoint(node.inputs):
        return can_run_ahead(node.op)
    # A cut or arithmetic that a rule has moved from run time onto weights, if they do not grow.
    return (
        bool(node.rules and node.inputs)
        and (node.op.name == "slice" or not lowered.graph.nodes[node.origin].type.constant)
        and (node.op.name == "slice" or lowered.dialect.has_tag(node.op, "pointwise"))
        and node.type.nbytes <= max(graph.nodes[index].type.nbytes for index in node.inputs)
    )


def _tied(graph: Graph, lowered: Lowered) -> dict[int, list[int]]:
    """For each stored constant, all that share its memory."""
    groups: dict[object, list[int]] = defaultdict(list)
    tied = {}
    for index, node in enumerate(graph.nodes):
        if node.type.stored:
            tensor = lowered.annotated.stored[lowered.sources[node.origin]]
            tied[index] = groups[fakes.storage_of(tensor), tensor.storage_offset()]
            tied[index].append(index)
    return tied


def _value(index: int, graph: Graph, lowered: Lowered) -> Any:
    known: dict[int, Any] = {}
    for step in _steps(index, graph, ()):
        node = graph.nodes[step]
        if node.type.stored:
            known[step] = lowered.annotated.stored[lowered.sources[node.origin]].detach()
        else:
            known[step] = run_op(node.op, [known[i] for i in node.inputs])
    return known[index]


def _stored_form(value: torch.Tensor) -> torch.Tensor:
    is_part = value.untyped_storage().nbytes() > value.nbytes
    value = value.clone() if value.is_inference() or is_part else value
    # `contiguous` ignores the strides of unit axes; serialisers read a memory order from them.
    return value.contiguous().view(-1).view(value.shape)

"""Doing the permutes and views of stored constants now, and not at every run."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch

from rewrite_engine.ir.terms import OPAQUE, Graph, Node

from ..lower.lowering import Lowered
from ..ops import fakes, schemas
from ..ops.calls import attribute
from ..ops.dialect import target_of

_CONVERSIONS = ("permute", "view")


@dataclass
class Folding:
    tensors: dict[int, torch.Tensor] = field(default_factory=dict)
    """The nodes that become stored constants."""
    recipes: dict[int, str] = field(default_factory=dict)
    """For each of them, what tells it from anything else that its weight could be folded to."""
    leaves: dict[int, int] = field(default_factory=dict)
    """For each node that could be folded, the stored constant that it chiefly comes from."""
    skipped: set[int] = field(default_factory=set)
    """Nodes that only folded nodes read."""


def fold(graph: Graph, lowered: Lowered) -> Folding:
    tied = _tied(graph, lowered)
    folding, chosen, read = _plan(graph, lowered, tied, set())
    if not lowered.is_edge and (
        split := _split_in_training(lowered, graph, folding, tied, chosen, read)
    ):
        folding, chosen, _ = _plan(graph, lowered, tied, split)
    for index in chosen:
        with fakes.for_real(), torch.no_grad():
            folding.tensors[index] = _stored_form(_value(index, graph, lowered, {}))
        folding.recipes[index] = _recipe(index, graph, lowered)
    return folding


def _plan(
    graph: Graph, lowered: Lowered, tied: dict[int, list[int]], spared: set[int]
) -> tuple[Folding, list[int], set[int]]:
    """Also the nodes to store, and all that are read at run time. `spared` weights stay whole."""
    folding = Folding()
    leaves = folding.leaves
    saves_work: set[int] = set()
    for index, node in enumerate(graph.nodes):
        if node.type.stored:
            leaves.update({} if index in spared else {index: index})
        elif node.type.constant and node.inputs and _is_foldable(node, graph, leaves, lowered):
            largest = max(node.inputs, key=lambda i: graph.nodes[i].type.nbytes)
            leaves[index] = leaves[largest]
            if (node.rules and node.op.name != "view") or saves_work.intersection(node.inputs):
                saves_work.add(index)

    read = set(graph.outputs)
    for index, node in enumerate(graph.nodes):
        if index not in leaves:
            read.update(node.inputs)
    # A pinned op sees strides, and would only have its operand copied back to them.
    kept = {i for node in graph.nodes if _is_pinned(node, lowered) for i in node.inputs}
    in_use = {
        leaf
        for i in leaves
        if i in kept or (i in read and leaves[i] == i)
        for leaf in tied[leaves[i]]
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
        else:
            chosen.append(index)
    return folding, chosen, read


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
    forms = Counter(tied[folding.leaves[index]][0] for index in chosen)
    split = set()
    for first, count in forms.items():
        tensors = [annotated.stored[lowered.sources[graph.nodes[i].origin]] for i in tied[first]]
        stays = not read.isdisjoint(tied[first]) or fakes.storage_of(tensors[0]) in in_modules
        has_hooks = any(t._backward_hooks or t._post_accumulate_grad_hooks for t in tensors)
        if has_hooks or (count + stays > 1 and any(tensor.requires_grad for tensor in tensors)):
            split.update(tied[first])
    return split


def _recipe(index: int, graph: Graph, lowered: Lowered) -> str:
    """The same in any graph that folds the same, so that methods may share weights by name."""
    node, steps = graph.nodes[index], [index]
    operand = graph.nodes[node.inputs[0]].type
    if operand.stored and node.op.name == "permute" and node.op.params["dims"] == (1, 0):
        return ""
    for step in steps:
        steps += graph.nodes[step].inputs
    text = [
        lowered.sources[node.origin].target if node.type.stored else node.op
        for node in map(graph.nodes.__getitem__, steps)
    ]
    return f"_{hashlib.sha256(repr(text).encode()).hexdigest()[:8]}"


def _is_pinned(node: Node, lowered: Lowered) -> bool:
    return node.op.variant == OPAQUE and lowered.sources[node.origin] in lowered.effects.pinned


def _is_foldable(node: Node, graph: Graph, leaves: dict[int, int], lowered: Lowered) -> bool:
    if node.op.variant == OPAQUE or not all(index in leaves for index in node.inputs):
        return False
    if node.op.name in _CONVERSIONS:
        return True
    # Arithmetic that a rule has moved from run time onto weights, if it makes them no larger.
    return (
        bool(node.rules)
        and not lowered.graph.nodes[node.origin].type.constant
        and lowered.dialect.has_tag(node.op, "pointwise")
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


def _value(
    index: int, graph: Graph, lowered: Lowered, known: dict[int, torch.Tensor]
) -> torch.Tensor:
    pending = [index]
    while pending:
        node = graph.nodes[pending[-1]]
        if missing := [i for i in node.inputs if i not in known]:
            pending += missing
            continue
        operands = [known[i] for i in node.inputs]
        if node.type.stored:
            value = lowered.annotated.stored[lowered.sources[node.origin]].detach()
        elif node.op.name == "view":
            value = operands[0].reshape(node.op.params["size"])
        else:
            op = target_of(node.op)
            args, kwargs = schemas.unbind(op, node.op.arguments(operands))
            value = op(*args, **kwargs)
        known[pending.pop()] = value
    return known[index]


def _stored_form(value: torch.Tensor) -> torch.Tensor:
    value = value.clone() if value.is_inference() else value
    # `contiguous` ignores the strides of unit axes; serialisers read a memory order from them.
    return value.contiguous().view(-1).view(value.shape)

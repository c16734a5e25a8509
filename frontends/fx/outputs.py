"""Keeping what a caller can see of an output besides its values: its memory and its strides."""

from collections import defaultdict

import torch
from torch import fx

from rewrite_engine.frontends.fx import fakes, schemas
from rewrite_engine.frontends.fx.builder import Builder, Style
from rewrite_engine.frontends.fx.calls import nodes_in
from rewrite_engine.frontends.fx.effects import aliased_arguments, is_item
from rewrite_engine.frontends.fx.lower import Boundary, Lowered
from rewrite_engine.frontends.fx.symbols import UNKNOWN

_COPY_IF_NEEDED = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"}


class Memory:
    """Which nodes of the new graph may share memory, and which of the old graph surely did."""

    def __init__(self, lowered: Lowered, builder: Builder) -> None:
        self.lowered = lowered
        self.builder = builder
        self.sources: dict[fx.Node, fx.Node | None] = defaultdict(lambda: None)
        """For a new node, the old one that it is a copy of."""
        self._same_strides: set[fx.Node] = set()

    def record(self, new: fx.Node, source: fx.Node | None, is_intact: bool) -> None:
        self.sources[new] = source
        if is_intact:
            self._same_strides.add(new)

    def viewed(self, new: fx.Node) -> list[fx.Node]:
        """The operands whose memory a new node may share."""
        values = self.builder.values
        if not new.op.startswith("call"):
            return []
        if op := schemas.unwrap(new.target):
            arguments = schemas.bind(schemas.parameters(op), new.args, new.kwargs) or {}
            found = nodes_in([arguments.get(name) for name in aliased_arguments(op)])
        elif new.op == "call_method" and new.target == "clone":
            found = []
        elif (source := self.sources[new]) in self.lowered.annotated.observed:
            found = new.all_input_nodes if self.lowered.annotated.observed[source].aliases else []  # type: ignore[index]
        elif call := self.lowered.annotated.calls.get(source):  # type: ignore[arg-type]
            found = new.all_input_nodes if aliased_arguments(call.op) else []
        else:
            found = new.all_input_nodes
        if is_item(new, values) or new in self._same_strides:
            return found
        if (
            self.builder.style is Style.PYTHON
            and getattr(new.target, "__name__", new.target) in _COPY_IF_NEEDED
        ):
            return found
        # This node's fake value is new, so it shares storage exactly where the real one will.
        return [node for node in found if _storages(values[node]) & _storages(values[new])]

    def is_fresh(self, new: fx.Node) -> bool:
        return new.op.startswith("call") and not self.viewed(new)

    def owners(self, new: fx.Node) -> tuple[set[fx.Node], bool]:
        """The nodes that make the memory of a new node, and whether the way there is as it was."""
        owners, is_intact = set(), True
        pending, seen = [new], {new}
        while pending:
            node = pending.pop()
            source, viewed = self.sources[node], self.viewed(node)
            is_intact &= source is not None and node in self._same_strides
            is_intact &= all(source and self.sources[v] in source.all_input_nodes for v in viewed)
            if not viewed or (is_item(node, self.builder.values) and self.is_fresh(viewed[0])):
                owners.add(node)
            else:
                pending += [v for v in viewed if v not in seen]
                seen.update(viewed)
        return owners, is_intact

    def old_owner(self, old: fx.Node) -> fx.Node:
        while (viewed := self._surely_viewed(old)) is not None:
            old = viewed
        return old

    def _surely_viewed(self, old: fx.Node) -> fx.Node | None:
        graph = self.lowered.annotated
        if is_item(old, graph.values):
            return old.args[0] if self._surely_viewed(old.args[0]) else None  # type: ignore[arg-type,return-value]
        call = graph.calls.get(old)
        if call and any(r.alias_info for r in call.op._schema.returns):
            is_sure = schemas.name_of(call.op) not in _COPY_IF_NEEDED
            if is_sure and (
                found := nodes_in([call.arguments[n] for n in aliased_arguments(call.op)])
            ):
                return found[0]
        own = _storages(graph.values.get(old))
        return next((n for n in old.all_input_nodes if own & _storages(graph.values.get(n))), None)


def _storages(value: object) -> set[int | None]:
    return set(map(fakes.storage_of, value if isinstance(value, list | tuple) else [value])) - {
        None
    }


def finish_outputs(
    slots: dict[int, fx.Node], memory: Memory, untouched: set[fx.Node], boundary: Boundary
) -> dict[int, fx.Node]:
    """Adds a copy wherever an output would newly share memory, or stop being contiguous."""
    builder, lowered = memory.builder, memory.lowered
    tensors = {slot: new for slot, new in slots.items() if builder.type_of(new).dtype}
    found = {slot: memory.owners(new) for slot, new in tensors.items()}

    def is_as_it_was(slot: int) -> bool:
        return found[slot][1] and memory.sources[slots[slot]] is lowered.outputs[slot]

    claimed: dict[fx.Node, fx.Node] = {}
    finished: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
    for slot in sorted(tensors, key=lambda slot: not is_as_it_was(slot)):
        new, old = slots[slot], lowered.outputs[slot]
        if (old, new) in finished:
            continue
        owner, old_value = memory.old_owner(old), lowered.annotated.values[old]
        is_shared = not is_as_it_was(slot) and any(
            claimed.get(node, owner) is not owner
            or (not node.op.startswith("call") and not _stands_for(node, owner, memory))
            for node in found[slot][0]
        )
        result = builder.copy(new) if is_shared else new
        if not is_shared:
            claimed.update(dict.fromkeys(found[slot][0], owner))
        if new not in untouched or memory.sources[new] is not old:
            if slot in boundary.free_outputs or fakes.is_contiguous(old_value):
                result = builder.contiguous(
                    result, is_sure=is_shared or builder.style is not Style.PYTHON
                )
            elif boundary.exact_strides and builder.type_of(result) != UNKNOWN:
                result = builder.restrided(result, old_value)
        finished[old, new] = result
    return {slot: finished.get((lowered.outputs[slot], new), new) for slot, new in slots.items()}


def _stands_for(leaf: fx.Node, old_owner: fx.Node, memory: Memory) -> bool:
    """Whether an output that is a view of this input or weight was one of it before."""
    if memory.sources[leaf] is None:
        return old_owner in memory.lowered.annotated.stored
    return (
        isinstance(memory.builder.values[leaf], torch.Tensor) and memory.sources[leaf] is old_owner
    )

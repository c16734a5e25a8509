"""Keeping what a caller can see of an output besides its values: its memory and its strides."""

from torch import fx

from rewrite_engine.frontends.fx import fakes
from rewrite_engine.frontends.fx.builder import Builder, Style
from rewrite_engine.frontends.fx.lower import Boundary
from rewrite_engine.frontends.fx.memory import Memory


def finish_outputs(
    slots: dict[int, fx.Node], memory: Memory, boundary: Boundary
) -> dict[int, fx.Node]:
    """Adds a copy wherever an output would newly share memory, or stop being contiguous."""
    builder, outputs = memory.builder, memory.builder.lowered.outputs
    found = {slot: memory.owners(new) for slot, new in slots.items() if builder.type_of(new).dtype}

    def is_as_it_was(slot: int) -> bool:
        return found[slot][1] and memory.sources.get(slots[slot]) is outputs[slot]

    def key(slot: int) -> tuple[fx.Node, fx.Node, bool]:
        return outputs[slot], slots[slot], slot in boundary.free_outputs

    updates = {slots[slot]: outputs[slot] for slot in boundary.updates}
    claimed: dict[fx.Node, fx.Node] = {}
    finished: dict[tuple[fx.Node, fx.Node, bool], fx.Node] = {}
    for slot in sorted(found, key=lambda slot: not is_as_it_was(slot)):
        if key(slot) in finished:
            continue
        old, new, is_free = key(slot)
        owners, old_owner = found[slot][0], memory.old_owner(old)
        is_shared = not is_as_it_was(slot) and any(
            claimed.get(node, old_owner) is not old_owner or _is_foreign(node, old_owner, memory)
            for node in owners
        )
        # An exported module returns the updated tensor itself for an output that is its update.
        is_shared |= slot not in boundary.updates and updates.get(new, old) is not old
        if is_shared:
            new = builder.copy(new)
        else:
            claimed.update(dict.fromkeys(owners, old_owner))
        if is_free or memory.untouched.get(new) is not old:
            new = _with_strides(builder, new, old, is_free, is_shared, boundary.exact_strides)
        finished[key(slot)] = new
    return {slot: finished.get(key(slot), new) for slot, new in slots.items()}


def _with_strides(
    builder: Builder, new: fx.Node, old: fx.Node, is_free: bool, is_copy: bool, is_exact: bool
) -> fx.Node:
    old_value = builder.lowered.annotated.values[old]
    may_have_been = builder.doubts_old_strides and not is_exact
    if is_free or may_have_been or fakes.is_contiguous(old_value):
        is_unsure = builder.doubts_strides or builder.style is Style.PYTHON
        return builder.contiguous(new, is_sure=is_copy or not is_unsure)
    if is_exact:
        return builder.restrided(new, old_value)
    # An expanded tensor cannot be written to.
    is_expanded = fakes.is_expanded(builder.values[new]) and not fakes.is_expanded(old_value)
    return builder.copy(new) if is_expanded else new


def _is_foreign(owner: fx.Node, old_owner: fx.Node, memory: Memory) -> bool:
    """Whether `owner` is an input or a weight that the output was no view of before."""
    if owner.op.startswith("call"):
        return False
    if owner not in memory.sources:
        return old_owner not in memory.annotated.stored
    return memory.sources[owner] is not old_owner

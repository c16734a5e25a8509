"""Keeping what a caller can see of an output besides its values: its memory and its strides."""

from collections import defaultdict

import torch
from torch import fx

from ..lower.boundary import Boundary
from ..ops import fakes, schemas, spelling
from ..ops.calls import tensors_in
from . import gradients
from .builder import Builder
from .memory import Trail

_SHARED = "it makes an output that shares memory, and must go on sharing it"
_STRIDES = "it decides the strides of an output"


def finish_outputs(
    slots: dict[int, fx.Node], builder: Builder, boundary: Boundary
) -> dict[int, fx.Node]:
    """Adds a copy wherever an output would newly share memory, or stop being contiguous."""
    return _Outputs(slots, builder, boundary).finished()


class _Outputs:
    def __init__(self, slots: dict[int, fx.Node], builder: Builder, boundary: Boundary) -> None:
        self.slots, self.builder, self.boundary = slots, builder, boundary
        self.olds = builder.lowered.outputs
        tensors = [slot for slot, new in slots.items() if fakes.is_strided(builder.values[new])]
        if builder.is_edge:
            tensors = [slot for slot in tensors if builder.type_of(slots[slot]).dtype]
        self.before = {slot: builder.old_memory.trail(self.olds[slot]) for slot in tensors}
        self.after = {slot: builder.memory.trail(slots[slot]) for slot in tensors}
        self.claims: dict[fx.Node, object] = {}
        """For the new nodes that make an output's memory, what they stand for in the old graph."""

    def finished(self) -> dict[int, fx.Node]:
        shared = self._shared_slots()
        updates = {self.slots[slot]: self.olds[slot] for slot in self.boundary.updates}
        done: dict[tuple[fx.Node, fx.Node, bool], fx.Node] = {}
        for slot in sorted(self.before, key=lambda s: (s not in shared, not self._is_own(s))):
            if self._key(slot) in done:
                continue
            old, new, _ = self._key(slot)
            # An exported module returns the updated tensor itself for an output that is its update.
            is_update = slot not in self.boundary.updates and updates.get(new, old) is not old
            if is_update or self._needs_own_memory(slot):
                new = self._apart(slot)
            new = done[self._key(slot)] = self._with_strides(slot, new)
            if slot in shared and (new is not self.slots[slot] or not self._shares(slot, shared)):
                trail, upstream = self.before[slot], self.builder.lowered.strides.upstream(old)
                self.builder.object(_SHARED, trail.forks, trail.nodes, upstream.union(trail.nodes))
        for slot in self.boundary.updates.keys() & self.before.keys():
            done[self._key(slot)] = self._after_readers(slot, done[self._key(slot)])
        if self.boundary.hides_views:
            done = {key: self._hidden(key[0], new) for key, new in done.items()}
        return {slot: done.get(self._key(slot), new) for slot, new in self.slots.items()}

    def _after_readers(self, slot: int, update: fx.Node) -> fx.Node:
        """`torch.export.unflatten` writes an update back as soon as it is made."""
        builder = self.builder
        if builder.is_edge:
            return update
        pending = {builder.inputs[old] for old in self.boundary.updates[slot]}
        readers: set[fx.Node] = set()
        while pending:
            readers.update(users := pending.pop().users.keys() - readers)
            pending.update(user for user in users if builder.memory.link(user).operands)
        if max(readers, default=update) > update:
            arguments = {"self": update}
            return builder.call(torch.ops.aten.alias.default, arguments, builder.type_of(update))
        return update

    def _hidden(self, old: fx.Node, new: fx.Node) -> fx.Node:
        """Autograd takes a detached view for a tensor of its own."""
        builder, call = self.builder, self.builder.lowered.annotated.calls.get(old)
        was_view = builder.old_memory.link(old).operands and (not call or call.op.is_view)
        if was_view or builder.untouched.get(new) is old or not builder.memory.link(new).operands:
            return new
        return builder.call(torch.ops.aten.detach.default, {"self": new}, builder.type_of(new))

    def _key(self, slot: int) -> tuple[fx.Node, fx.Node, bool]:
        return self.olds[slot], self.slots[slot], slot in self.boundary.free_outputs

    def _shared_slots(self) -> dict[int, list[int]]:
        """The outputs that were views of an input, a weight or each other, each with the others."""
        groups, boundary = defaultdict(list), self.boundary
        for slot, trail in self.before.items():
            is_freed = slot in boundary.free_outputs or trail.home in boundary.free_inputs
            if not is_freed and slot not in boundary.updates:
                groups[trail.home].append(slot)
        return {
            slot: group
            for home, group in groups.items()
            if not home.op.startswith("call") or len({self.olds[slot] for slot in group}) > 1
            for slot in group
        }

    def _shares(self, slot: int, shared: dict[int, list[int]]) -> bool:
        homes = {self.after[other].home for other in shared[slot]}
        return self._is_mirror(slot) and len(homes) == 1

    def _is_own(self, slot: int) -> bool:
        """Whether the same calls as before make its memory."""
        owners = {self.builder.sources.get(owner) for owner in self.after[slot].owners}
        return owners == self.before[slot].owners

    def _is_mirror(self, slot: int) -> bool:
        """Whether it is a view for just the strides that it was one for, and of the same inputs."""
        before, after = self.before[slot], self.after[slot]
        # A graph may read one attribute through several nodes.
        now = {self.builder.sources.get(leaf, leaf).target for leaf in _leaves(after)}
        is_same = now == {leaf.target for leaf in _leaves(before)}
        return is_same and [*after.forks.values()] == [*before.forks.values()]

    def _needs_own_memory(self, slot: int) -> bool:
        before, after, is_mirror = self.before[slot], self.after[slot], self._is_mirror(slot)
        meaning = before.owners if is_mirror else before.home
        if (_leaves(after) and not is_mirror) or self._is_overwritten_first(slot):
            return True
        made = after.owners - _leaves(after)
        if any(self.claims.get(owner, meaning) != meaning for owner in made):
            return True
        if self._is_newly_saved(slot):
            return True
        self.claims.update(dict.fromkeys(made, meaning))
        return False

    def _is_overwritten_first(self, slot: int) -> bool:
        """A runtime writes the updates back one by one, and makes a view without copying."""
        builder, node = self.builder, self.slots[slot]
        if slot not in self.boundary.updates or builder.untouched.get(node) is self.olds[slot]:
            return False
        while (call := builder.calls.get(node)) and "self" in call.arguments:
            if spelling.term_name(call.op) != "view" and not builder.memory.link(node)[0]:
                return False
            node = call.arguments["self"]
        return builder.sources.get(node) in self.boundary.changing

    def _is_newly_saved(self, slot: int) -> bool:
        """A caller may write an output before the backward pass, unless autograd has kept it."""
        builder, old, new = self.builder, self.olds[slot], self.slots[slot]
        if not builder.lowered.has_gradients or "int" in builder.type_of(new).dtype:
            return False
        if gradients.is_writable(new, builder.memory, builder.run, is_doubted=True):
            return False
        is_same = builder.untouched.get(new) is old
        if gradients.is_writable(old, builder.old_memory, builder.run, is_doubted=is_same):
            return True
        is_saved = gradients.is_surely_saved(new, builder.memory, builder.run)
        return is_saved and not gradients.is_surely_saved(old, builder.old_memory, builder.run)

    def _apart(self, slot: int) -> fx.Node:
        """The output in new memory, copied where that costs least."""
        builder, trail = self.builder, self.after[slot]
        if builder.is_edge:
            return builder.edge_copy(self.slots[slot], slot in self.boundary.updates)
        old_value = builder.lowered.annotated.values[self.olds[slot]]
        keeps_expansion = fakes.is_expanded(old_value) and slot not in self.boundary.free_outputs
        steps, node, start = [], self.slots[slot], 0
        while _is_spread(node, builder) and (operands := builder.memory.link(node).operands):
            if fakes.is_expanded(builder.values[node]) and not keeps_expansion:
                break
            steps.append(node)
            is_wider = builder.type_of(node).nbytes > builder.type_of(operands[0]).nbytes
            # A reshape that may copy would otherwise be followed by a second copy.
            if is_wider or node in trail.forks:
                start = len(steps)
            if node in trail.forks:
                break
            node = operands[0]
        steps = steps[:start]
        source = builder.memory.link(steps[-1]).operands[0] if steps else self.slots[slot]
        copied = builder.copy(source, self.olds[slot])
        for step in reversed(steps):
            source, copied = step, builder.again(step, source, copied, builder.type_of(step))
        return copied

    def _with_strides(self, slot: int, new: fx.Node) -> fx.Node:
        builder, old = self.builder, self.olds[slot]
        if slot in self.boundary.free_outputs:
            return builder.contiguous(new, old, is_output=True)
        if builder.is_edge or builder.is_as_before(new, old):
            return new
        # A view of an input has the same elements as before, and so the same strides.
        is_view = new is self.slots[slot] and not self.before[slot].home.op.startswith("call")
        if is_view and not self.boundary.free_inputs and self._is_mirror(slot):
            return new
        facts, old_value = builder.lowered.strides[old], builder.lowered.annotated.values[old]
        is_known, value = builder.strides[new].is_known, builder.values[new]
        if self.boundary.exact_strides:
            if is_known and fakes.same_layout(value, old_value):
                return new
            if builder.type_of(new).dtype:
                return builder.restrided(new, old, is_output=True)
            builder.object(_STRIDES, builder.lowered.strides.upstream(old))
            return new
        if fakes.is_contiguous(old_value) or not facts.is_known:
            is_for_any_input = facts.is_fixed or builder.lowered.annotated.sizes_are_guessed
            is_for_any_input |= self._comes_of_a_copy(old)
            is_enough = not is_for_any_input and is_known and fakes.is_contiguous(value)
            return new if is_enough else builder.contiguous(new, old, is_output=True)
        # An expanded tensor cannot be written to.
        is_expanded = fakes.is_expanded(value) and not fakes.is_expanded(old_value)
        return builder.copy(new, old) if is_expanded else new

    def _comes_of_a_copy(self, old: fx.Node) -> bool:
        """Whether a call that only lays its operand out anew had a say in the node's strides."""
        lowered = self.builder.lowered
        upstream = lowered.strides.upstream(old)
        is_laid_out = any(_lays_out(node, self.builder) for node in upstream)
        return is_laid_out and not all(map(lowered.strides.keeps_channels_last, upstream))


def _lays_out(node: fx.Node, builder: Builder) -> bool:
    lowered = builder.lowered
    if not (call := (graph := lowered.annotated).calls.get(node)):
        return False
    name = spelling.plain_name(schemas.name_of(call.op))
    if name in ("reshape", "flatten"):
        return not lowered.strides.can_view(node)
    is_copy = name == "contiguous" or call.arguments.get("memory_format")
    if not is_copy and name not in lowered.dialect.rules.families["lays_out"]:
        return False
    # The parts that it joins may be all the cuts of one tensor.
    sources = {n for x in node.all_input_nodes for n in builder.old_memory.trail(x).nodes}
    operands = tensors_in([graph.values.get(source) for source in sources])
    return any(fakes.same_count(graph.values[node], operand) for operand in operands)


def _leaves(trail: Trail) -> set[fx.Node]:
    return {owner for owner in trail.owners if not owner.op.startswith("call")}


def _is_spread(node: fx.Node, builder: Builder) -> bool:
    """Whether the node shows all its operand's elements, in another shape or several times."""
    call = builder.calls.get(node)
    name = schemas.name_of(call.op) if call else ""
    is_bitcast = call is not None and schemas.variant_of(call.op) == "dtype"
    return spelling.RESPELLED.get(name, name) in ("permute", "view", "expand") and not is_bitcast

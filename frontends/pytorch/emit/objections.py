"""What can be wrong with a graph of equal values, and which nodes to leave alone to mend it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable

from torch import fx

from rewrite_engine.extract.costs import kernel_cost
from rewrite_engine.ir.terms import Graph

from ..lower.lowering import Lowered
from ..ops import schemas
from ..ops.calls import Described
from .builder import Builder
from .memory import Memory
from .moved import Meter, permutes

_ALIASED = "it reads an input, which may share memory with one that is written"
_COPIES = "without it, a larger copy would have to be put back"
_COPYING = ("clone", "view", "copy", "_to_copy")


def check_aliased_inputs(builder: Builder) -> None:
    """Any input may be the tensor that is written, so each is read between the same writes."""
    lowered, writes = builder.lowered, builder.lowered.effects.external_writes
    if not writes:
        return
    old = _reads(lowered.annotated.nodes, builder.old_memory, writes)
    new_writes = {new for new, source in builder.sources.items() if source in writes}
    new = _reads(builder.graph.nodes, builder.memory, new_writes)
    for source, placeholder in builder.inputs.items():
        if source in lowered.annotated.stored or source in lowered.effects.written:
            continue
        before, after = old[source], new[placeholder]
        if len({*before.values(), *after.values()}) > 1:
            kept = {builder.sources.get(node): count for node, count in after.items()}
            if kept != before:
                views = [n for read in before for n in _viewing(read, builder.old_memory)]
                builder.object(_ALIASED, [*before, *views])


def _reads(
    nodes: Iterable[fx.Node], memory: Memory, writes: Collection[fx.Node]
) -> dict[fx.Node, dict[fx.Node, int]]:
    """For each input, the calls that read its elements, each with the count of writes before it."""
    reads: dict[fx.Node, dict[fx.Node, int]] = defaultdict(dict)
    inputs: dict[fx.Node, set[fx.Node]] = defaultdict(set)
    count = 0
    for node in nodes:
        if node.op == "placeholder":
            inputs[node] = {node}
        read = [source for source in node.all_input_nodes if inputs.get(source)]
        if read and node.op != "output":
            link = memory.link(node)
            inputs[node] = {leaf for source in link.operands for leaf in inputs[source]}
            if not (link.operands and link.is_sure) and not _reads_only_type(node, memory):
                for leaf in {leaf for source in read for leaf in inputs[source]}:
                    reads[leaf][node] = count
        count += node in writes
    return reads


def _reads_only_type(node: fx.Node, memory: Memory) -> bool:
    call = memory.graph.calls.get(node)
    name = schemas.name_of(call.op) if call else getattr(node.target, "__name__", node.target)
    return name in ("sym_size", "size", "dim", "getattr", "_assert_tensor_metadata", "_guards_fn")


def _viewing(read: fx.Node, memory: Memory) -> list[fx.Node]:
    return [node for source in read.all_input_nodes for node in memory.trail(source).nodes]


class _Movement:
    """The bytes of each permute, and of each call that for the traced inputs only copies."""

    def __init__(self, graph: Graph, described: Described, lowered: Lowered) -> None:
        meter = Meter(described, lowered)
        self.permutes = [*permutes(graph).values()]
        self.copies = [meter.moved(node, _COPYING) for node in described.calls]


def check_copies(builder: Builder, graph: Graph, gain: float) -> None:
    """The search takes copies to be free. `gain` is what it saved; they must not cost more."""
    lowered = builder.lowered
    replacements = {rule.name for rule in lowered.dialect.rules.rules if rule.replace}
    if not builder.put_back or any(replacements.intersection(node.rules) for node in graph.nodes):
        return
    old = _Movement(lowered.graph, lowered.annotated, lowered)
    new = _Movement(graph, builder, lowered)
    added, saved = sum(new.copies) - sum(old.copies), sum(old.permutes) - sum(new.permutes)
    largest = max(old.permutes + old.copies, default=0)
    if added <= 0 or (added <= saved and max(new.copies) <= largest):
        return
    # Rules may also have saved on other ops, and that can be worth a copy.
    other_gain = gain - _price(old.permutes) + _price(new.permutes)
    if math.isnan(other_gain) or other_gain >= 2 * added:
        return
    put_back = {new: old for new, old in builder.put_back.items() if new in builder.values}
    sizes = {old: builder.type_of(new).nbytes for new, old in put_back.items()}
    chief = [old for old, size in sizes.items() if size > largest] or [*sizes]
    trails = [node for old in chief for node in builder.old_memory.trail(old).nodes]
    builder.object(_COPIES, {n for node in trails for n in lowered.strides.upstream(node)})


def _price(permutes: list[int]) -> float:
    return math.fsum([kernel_cost(size, size, 0) for size in permutes])

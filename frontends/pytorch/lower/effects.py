"""Which nodes are more than a function of their operands' values, and so stay as they are."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import HigherOrderOperator

from ..ops import fakes, natures, schemas
from ..ops.calls import GUARDS, Annotated, Call, attribute, is_item, map_arg, nodes_in, tensors_in

CONTROL_FLOW = {"cond", "while_loop", "map_impl", "scan"}

_LEAVES = ("placeholder", "get_attr")
_SWITCHES_MODE = re.compile(r".*(autocast|grad_enabled|inference_mode|_nesting|_dual_level).*")


@dataclass(eq=False)
class _Memory:
    """Values that may share a storage."""

    last_read: int = -1
    is_external: bool = False
    is_written: bool = False
    is_suspect: bool = False
    """Unknown code may write it, though none was seen to."""
    is_exposed: bool = False
    """Some op reads the storage itself, and not a tensor's elements."""
    merged_into: "_Memory | None" = None

    def find(self) -> "_Memory":
        memory = self
        while memory.merged_into is not None:
            memory = memory.merged_into
        return memory

    def absorb(self, other: "_Memory") -> None:
        if other is not self:
            other.merged_into = self
            self.last_read = max(self.last_read, other.last_read)
            self.is_external |= other.is_external
            self.is_written |= other.is_written
            self.is_suspect |= other.is_suspect
            self.is_exposed |= other.is_exposed


@dataclass
class Effects:
    pinned: set[fx.Node] = field(default_factory=set)
    """Nodes that keep their operands, their order and their identity."""
    written: set[fx.Node] = field(default_factory=set)
    """Nodes whose memory may be written at some time."""
    overwritten: set[fx.Node] = field(default_factory=set)
    """Those of them for which that is known."""
    handed_out: set[fx.Node] = field(default_factory=set)
    """Those whose memory unknown code is given."""
    exposed: set[fx.Node] = field(default_factory=set)
    """Nodes whose storage is read as such."""
    sees_strides: set[fx.Node] = field(default_factory=set)
    """Pinned nodes whose operands' strides may change what the graph computes."""
    external_writes: set[fx.Node] = field(default_factory=set)
    """Calls that may write an input or a weight."""
    functional: dict[fx.Node, Call] = field(default_factory=dict)
    """In-place ops that nothing can tell from these ones, which make a new tensor."""


class _Behaviour(NamedTuple):
    writes: Sequence[fx.Node] = ()
    aliases: Sequence[fx.Node] = ()
    exposes: Sequence[fx.Node] = ()
    """The nodes whose storage it sees."""
    is_pinned: bool = False
    sees_strides: bool = False
    is_foreign: bool = False
    """It may write its operands, its result and any weight, now or at another call."""


_PLAIN = _Behaviour()


def find_effects(
    graph: Annotated,
    ignored: set[fx.Node],
    plain_views: Collection[fx.Node],
    kept: Collection[fx.Node],
) -> Effects:
    """`ignored` nodes read no tensor's elements, and `kept` ones stay as they are written."""

    def behaviour(node: fx.Node) -> _Behaviour:
        return _PLAIN if node.op in _LEAVES else _behaviour(node, graph, node in plain_views)

    # What a pure call aliases matters only if something is written or exposed.
    plain = {*ignored, *graph.placeholders, graph.nodes[-1]}
    for op, nodes in graph.by_op.items():
        if natures.is_always_pure(op) and not natures.sees_storage(op):
            plain.update(nodes)
    odd = {node: behaviour(node) for node in graph.nodes if node not in plain}
    for node in _unread_custom_ops(graph, ignored):
        odd[node] = behaviour(node)._replace(is_pinned=True)
    if not any(own.writes or own.exposes or own.is_foreign for own in odd.values()):
        pinned = {node for node, own in odd.items() if own.is_pinned}
        if not any(map(_switches_mode, pinned)):
            return Effects(pinned, sees_strides={n for n in pinned if odd[n].sees_strides})
    behaviours = {n: odd.get(n) or behaviour(n) for n in graph.nodes[:-1] if n not in ignored}
    in_place = dict(_functional_calls(graph, kept))
    while True:
        effects = _analyse(graph, ignored, behaviours, in_place)
        undone = [node for node in effects.functional if node in effects.pinned]
        if not undone:
            return effects
        for node in undone:
            while node in in_place:
                node = in_place.pop(node).arguments["self"]


def _unread_custom_ops(graph: Annotated, ignored: set[fx.Node]) -> list[fx.Node]:
    """One whose result reaches no output can only be there for an effect."""
    custom = graph.calls_of(lambda op: op.namespace != "aten")
    read = {graph.nodes[-1]}
    for node in reversed(graph.nodes) if custom else ():
        if node in read and node not in ignored:
            read.update(node._input_nodes)
    return [node for node in custom if node not in read]


def _functional_calls(
    graph: Annotated, kept: Collection[fx.Node]
) -> Iterator[tuple[fx.Node, Call]]:
    """For each call in place that has one, the call that gives its value as a new tensor."""
    values = graph.values
    dtypes: dict[tuple[Any, str], torch.dtype] = {}

    def promoted_as(node: fx.Node) -> Any:
        return (value.dtype, value.dim()) if torch.is_tensor(value := values[node]) else value

    for node, call in graph.calls_of(natures.functional_form).items():
        op, mode = natures.functional_form(call.op), fakes.mode_of([values.get(node)])
        if op is None or mode is None or node in kept or "self" not in call.arguments:
            continue
        if not natures.is_pure(op, call.arguments):
            continue
        if (key := (op, repr(map_arg(call.arguments, promoted_as)))) not in dtypes:
            args, kwargs = map_arg(schemas.unbind(op, call.arguments), values.__getitem__)
            with fakes.faking(mode):
                dtypes[key] = op(*args, **kwargs).dtype
        # In place, the result has the type of its first operand whatever the others are.
        if dtypes[key] == values[node].dtype:
            yield node, Call(op, (), call.arguments)


def _analyse(
    graph: Annotated,
    ignored: set[fx.Node],
    behaviours: dict[fx.Node, _Behaviour],
    in_place: dict[fx.Node, Call],
) -> Effects:
    effects = Effects()
    position = {node: index for index, node in enumerate(graph.nodes)}
    memory: dict[fx.Node, _Memory] = {}
    external: dict[Any, _Memory] = {}
    has_foreign = any(own.is_foreign for own in behaviours.values())
    for node, behaviour in behaviours.items():
        own = _Memory(max([-1, *[position[u] for u in node.users if u not in ignored]]))
        shared: list[_Memory] = []
        if node.op in _LEAVES:
            own.is_external, own.is_suspect = True, has_foreign and node in graph.stored
            storage = fakes.storage_of(graph.stored.get(node, graph.values.get(node)))
            shared = [external.setdefault(storage or node, own)]
        elif node in in_place and _is_last_use(
            memory[in_place[node].arguments["self"]], position[node]
        ):
            effects.functional[node] = in_place[node]
        else:
            written = [memory[source].find() for source in behaviour.writes if source in memory]
            for other in written:
                other.is_written = True
            for source in behaviour.exposes:
                memory.get(source, _Memory()).find().is_exposed = True
            own.is_suspect = behaviour.is_foreign
            shared = [memory[source] for source in behaviour.aliases if source in memory]
            if behaviour.is_foreign or any(other.is_external for other in written):
                effects.external_writes.add(node)
            if behaviour.is_pinned:
                effects.pinned.add(node)
            if behaviour.sees_strides:
                effects.sees_strides.add(node)
        for other in shared:
            other.find().absorb(own.find())
        memory[node] = own
    effects.overwritten = {node for node, own in memory.items() if own.find().is_written}
    effects.written = effects.overwritten | {n for n, m in memory.items() if m.find().is_suspect}
    foreign = [node for node, own in behaviours.items() if own.is_foreign]
    given = {memory[n].find() for node in foreign for n in node.all_input_nodes if n in memory}
    effects.handed_out = {node for node, own in memory.items() if own.find() in given}
    effects.exposed = {node for node, own in memory.items() if own.find().is_exposed}
    _pin_neighbours(effects, [node for node in behaviours if node.op not in _LEAVES], graph)
    return effects


def _pin_neighbours(effects: Effects, calls: list[fx.Node], graph: Annotated) -> None:
    """Pins what makes, views or reads memory that is written or exposed."""
    written, touchy = effects.written, effects.written | effects.exposed
    switches_mode = any(_switches_mode(node) for node in effects.pinned)
    readers = [node for node in calls if not written.isdisjoint(node.all_input_nodes)]
    effects.pinned.update(readers, (node for node in calls if switches_mode or node in touchy))
    # No copy can give written memory its strides back, so what makes it must keep them.
    if any(node in effects.sees_strides or _depends_on_strides(node, graph) for node in readers):
        effects.sees_strides.update(readers, written.intersection(calls))
    effects.sees_strides.update(effects.exposed.intersection(calls))


def _depends_on_strides(node: fx.Node, graph: Annotated) -> bool:
    if (call := graph.calls.get(node)) is None:
        return node in graph.observed and bool(graph.observed[node].aliases)
    name = schemas.name_of(call.op)
    is_reshape = name in natures.COPY_IF_NEEDED or name.startswith("view")
    return is_reshape or natures.may_refuse(call.op) or torch.Tag.inplace_view in call.op.tags


def _is_last_use(memory: _Memory, position: int) -> bool:
    memory = memory.find()
    is_seen = memory.is_external or memory.is_written or memory.is_suspect or memory.is_exposed
    return not is_seen and memory.last_read <= position


def _switches_mode(node: fx.Node) -> bool:
    """After such a call, every op means something else than before it."""
    name = str(getattr(node.target, "__name__", node.target))
    return not isinstance(node.target, HigherOrderOperator) and bool(_SWITCHES_MODE.fullmatch(name))


def _behaviour(node: fx.Node, graph: Annotated, is_plain_view: bool) -> _Behaviour:
    if call := graph.calls.get(node):
        return _of_call(node, call, is_plain_view)
    inputs = node.all_input_nodes
    if is_item(node, graph.values):
        return _Behaviour(aliases=inputs)
    if seen := graph.observed.get(node):
        is_pinned = not seen.is_pure
        sees_strides = is_pinned and seen.op is None
        return _Behaviour(seen.writes, seen.aliases, (), is_pinned, sees_strides, seen.is_foreign)
    if isinstance(node.target, HigherOrderOperator):
        writes = any(
            _may_write(attribute(graph.module, n.target)) for n in inputs if n.op == "get_attr"
        )
        aliases = [] if node.target.name() in CONTROL_FLOW and not writes else inputs
        return _Behaviour(inputs * writes, aliases, is_pinned=True, sees_strides=True)
    if node.target == GUARDS or not any(tensors_in(graph.values.get(n)) for n in inputs):
        return _Behaviour(is_pinned=not is_arithmetic(node))
    return _Behaviour(inputs, inputs, is_pinned=True, sees_strides=True)


def _of_call(node: fx.Node, call: Call, is_plain_view: bool) -> _Behaviour:
    op, arguments = call.op, call.arguments
    names = natures.aliased_arguments(op)
    aliases = nodes_in([arguments[name] for name in names]) if names else []
    sees_storage = natures.sees_storage(op) and not is_plain_view
    if not sees_storage and natures.is_pure(op, arguments):
        return _Behaviour(aliases=aliases) if aliases else _PLAIN
    # A random op deals its draws in the order of memory.
    sees_strides = sees_storage or natures.draws(op, arguments) or op.namespace != "aten"
    sees_strides |= not op._schema.returns and arguments.get("stride") is not None
    exposes = node.all_input_nodes if sees_storage else ()
    writes = nodes_in(natures.written_by(op, arguments))
    return _Behaviour(writes, aliases, exposes, True, sees_strides)


def is_arithmetic(node: fx.Node) -> bool:
    module = getattr(node.target, "__module__", None)
    return module in ("_operator", "math") or getattr(node.target, "__name__", "").startswith(
        "sym_"
    )


def _may_write(body: Any) -> bool:
    """Whether a sub-graph may write any tensor."""
    if not isinstance(body, fx.GraphModule):
        return False
    for module in body.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if op := schemas.unwrap(node.target):
                arguments = schemas.bind(schemas.parameters(op), node.args, node.kwargs)
                if arguments is None or natures.written_by(op, arguments):
                    return True
    return False

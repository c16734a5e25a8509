"""Which nodes are more than a function of their operands' values, and so stay as they are."""

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload

from rewrite_engine.frontends.fx import fakes, schemas
from rewrite_engine.frontends.fx.calls import Annotated, Call, attribute, nodes_in

CONTROL_FLOW = {"cond", "while_loop", "map_impl", "scan"}
GUARDS = "_guards_fn"
"""The submodule through which an exported module checks its inputs' sizes."""

_LEAVES = ("placeholder", "get_attr")
_SWITCHED_OFF_BY = ("train", "training", "dropout_p")
_UPDATES_STATISTICS = {"training", "use_input_stats"}
_SEES_STORAGE = re.compile(r"as_strided.*|_reshape_alias|sym_st(ride|orage_offset)|set_?|resize.*")
_SILENT_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "lift_fresh"}
# A composite op may return its operand without saying so in its schema. These never do.
_FRESH_COMPOSITES = re.compile(
    r"conv.*|linear|matmul|.*_norm|.*_pool\dd.*|(log_)?softmax|scaled_dot_product_attention"
    r"|upsample.*|pad|concat.*|prelu|var|std|.*_like"
)
_SWITCHES_MODE = re.compile(r".*(autocast|grad_enabled|inference_mode|_nesting|_dual_level).*")


def is_pure(op: OpOverload, arguments: Mapping[str, Any]) -> bool:
    is_function, is_random = _nature(op)
    if not is_function or _updates_statistics(arguments):
        return False
    if is_random:
        return any(arguments.get(name) in (False, 0) for name in _SWITCHED_OFF_BY)
    return op not in fx.node._side_effectful_functions


@functools.cache
def _nature(op: OpOverload) -> tuple[bool, bool]:
    is_function = not op._schema.is_mutable and bool(op._schema.returns)
    return is_function, torch.Tag.nondeterministic_seeded in op.tags


def _updates_statistics(arguments: Mapping[str, Any]) -> bool:
    return "running_mean" in arguments and any(map(arguments.get, _UPDATES_STATISTICS))


def written_by(op: OpOverload, arguments: Mapping[str, Any]) -> list[Any]:
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    if _updates_statistics(arguments):
        names += ["running_mean", "running_var"]
    return [arguments[name] for name in names]


@functools.cache
def aliased_arguments(op: OpOverload) -> list[str]:
    """The arguments whose memory the result may share."""
    name = schemas.name_of(op)
    is_silent = name in _SILENT_VIEWS or (
        schemas.is_composite(op)
        and not _FRESH_COMPOSITES.fullmatch(name)
        and (torch.Tag.pointwise not in op.tags or torch.Tag.maybe_aliasing_or_mutating in op.tags)
    )
    if not any(result.alias_info for result in op._schema.returns):
        return [p.name for p in schemas.parameters(op) if p.is_tensor and is_silent]
    return [a.name for a in op._schema.arguments if a.alias_info]


def is_item(node: fx.Node, values: Mapping[fx.Node, Any]) -> bool:
    """Whether the node takes one of several results."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and isinstance(values.get(source), list | tuple)


def is_plain_view(call: Call, values: Mapping[fx.Node, Any], node: fx.Node) -> bool:
    """An `as_strided` that takes a contiguous tensor whole, as pooling to one pixel leaves."""
    if schemas.name_of(call.op) not in ("as_strided", "as_strided_copy"):
        return False
    source, result = values[call.arguments["self"]], values[node]
    sizes, strides = call.arguments["size"], call.arguments["stride"]
    if nodes_in([sizes, strides]) or call.arguments["storage_offset"] is not None:
        return False
    seen = torch.empty_strided(sizes, strides, device="meta")
    is_whole = isinstance(source.numel(), int) and source.numel() == result.numel()
    return is_whole and fakes.is_contiguous(source) and seen.is_contiguous()


@dataclass(eq=False)
class _Memory:
    """Values that may share a storage."""

    last_read: int = -1
    is_external: bool = False
    is_written: bool = False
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
            self.is_exposed |= other.is_exposed


@dataclass
class Effects:
    pinned: set[fx.Node] = field(default_factory=set)
    """Nodes that keep their operands, their order and their identity."""
    written: set[fx.Node] = field(default_factory=set)
    """Nodes whose memory is written at some time."""
    exposed: set[fx.Node] = field(default_factory=set)
    """Nodes whose storage is read as such."""
    functional: dict[fx.Node, Call] = field(default_factory=dict)
    """In-place ops that nothing can tell from these ones, which make a new tensor."""


class _Behaviour(NamedTuple):
    writes: Sequence[fx.Node] = ()
    aliases: Sequence[fx.Node] = ()
    exposes: Sequence[fx.Node] = ()
    """The nodes whose storage it sees."""
    is_pinned: bool = False


_PLAIN = _Behaviour()


def find_effects(graph: Annotated, ignored: set[fx.Node]) -> Effects:
    """`ignored` nodes are left to the caller: they read no tensor's elements."""
    behaviours = {
        node: _PLAIN if node.op in _LEAVES else _behaviour(node, graph)
        for node in graph.nodes[:-1]
        if node not in ignored
    }
    if not any(own.writes or own.exposes for own in behaviours.values()):
        pinned = {node for node, own in behaviours.items() if own.is_pinned}
        if not any(map(_switches_mode, pinned)):
            return Effects(pinned)
    in_place = {
        node: functional
        for node, call in graph.calls.items()
        if call.op._schema.is_mutable and (functional := _functional(call, graph.values, node))
    }
    while True:
        effects = _analyse(graph, ignored, behaviours, in_place)
        undone = [node for node in effects.functional if node in effects.pinned]
        if not undone:
            return effects
        for node in undone:
            while node in in_place:
                node = in_place.pop(node).arguments["self"]


def _functional(call: Call, values: Mapping[fx.Node, Any], node: fx.Node) -> Call | None:
    name, variant = schemas.name_of(call.op), schemas.variant_of(call.op)
    op = getattr(schemas.packet(name[:-1]), variant, None) if name.endswith("_") else None
    is_elementwise = torch.Tag.pointwise in call.op.tags or name[:-1] in _UNTAGGED_POINTWISE
    if op is None or call.op.namespace != "aten" or not is_elementwise:
        return None
    arguments = schemas.bind(schemas.parameters(op), list(call.arguments.values()), {})
    mode = fakes.mode_of([values.get(node)])
    if arguments is None or "self" not in arguments or mode is None or not is_pure(op, arguments):
        return None
    args, kwargs = fx.node.map_arg(schemas.unbind(op, arguments), values.__getitem__)
    # In place, the result has the type of its first operand whatever the others are.
    with fakes.faking(mode):
        is_same = op(*args, **kwargs).dtype == values[node].dtype
    return Call(op, arguments) if is_same else None


_UNTAGGED_POINTWISE = {
    *("hardswish", "hardsigmoid", "hardtanh", "relu6", "leaky_relu", "elu", "celu", "selu"),
    *("gelu", "silu", "mish", "threshold", "masked_fill", "detach"),
}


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
    nodes = list(behaviours)
    for node in nodes:
        own = _Memory(max([-1, *[position[u] for u in node.users if u not in ignored]]))
        shared: list[_Memory] = []
        if node.op in _LEAVES:
            own.is_external = True
            storage = fakes.storage_of(graph.stored.get(node, graph.values.get(node)))
            shared = [external.setdefault(storage or node, own)]
        elif node in in_place and _is_last_use(
            memory[in_place[node].arguments["self"]], position[node]
        ):
            effects.functional[node] = in_place[node]
        else:
            writes, aliases, exposes, is_pinned = behaviours[node]
            for source in writes:
                memory.get(source, _Memory()).find().is_written = True
            for source in exposes:
                memory.get(source, _Memory()).find().is_exposed = True
            shared = [memory[source] for source in aliases if source in memory]
            if is_pinned:
                effects.pinned.add(node)
        for other in shared:
            other.find().absorb(own.find())
        memory[node] = own
    effects.written = {node for node in nodes if memory[node].find().is_written}
    effects.exposed = {node for node in nodes if memory[node].find().is_exposed}
    # If the inputs may have any strides, no copy can bring back those that an op saw.
    for node in reversed(nodes) if graph.sizes_are_guessed else ():
        if node in effects.exposed:
            effects.exposed.update(node.all_input_nodes)
    touchy = effects.written | effects.exposed
    switches_mode = any(_switches_mode(node) for node in effects.pinned)
    if touchy or switches_mode:
        effects.pinned.update(
            node
            for node in nodes
            if node.op.startswith("call")
            and (
                switches_mode
                or node in touchy
                or not effects.written.isdisjoint(node.all_input_nodes)
            )
        )
    return effects


def _is_last_use(memory: _Memory, position: int) -> bool:
    memory = memory.find()
    is_private = not (memory.is_external or memory.is_written or memory.is_exposed)
    return is_private and memory.last_read <= position


def _switches_mode(node: fx.Node) -> bool:
    """After such a call, every op means something else than before it."""
    name = str(getattr(node.target, "__name__", node.target))
    return not isinstance(node.target, HigherOrderOperator) and bool(_SWITCHES_MODE.fullmatch(name))


def _behaviour(node: fx.Node, graph: Annotated) -> _Behaviour:
    if call := graph.calls.get(node):
        op, arguments = call
        names = aliased_arguments(op)
        aliases = nodes_in([arguments[name] for name in names]) if names else []
        sees_storage = _sees_storage(op) and not is_plain_view(call, graph.values, node)
        if sees_storage or not is_pure(op, arguments):
            exposes = node.all_input_nodes if sees_storage else ()
            return _Behaviour(nodes_in(written_by(op, arguments)), aliases, exposes, is_pinned=True)
        # A custom op that nothing reads can only be there for an effect.
        is_pinned = not node.users and op.namespace != "aten"
        return _Behaviour(aliases=aliases, is_pinned=is_pinned) if aliases or is_pinned else _PLAIN
    inputs = node.all_input_nodes
    if is_item(node, graph.values):
        return _Behaviour(aliases=inputs)
    if observed := graph.observed.get(node):
        return _Behaviour(observed.writes, observed.aliases, is_pinned=not observed.is_pure)
    if isinstance(node.target, HigherOrderOperator):
        writes = any(
            _may_write(attribute(graph.module, n.target)) for n in inputs if n.op == "get_attr"
        )
        aliases = [] if node.target.name() in CONTROL_FLOW and not writes else inputs
        return _Behaviour(inputs * writes, aliases, is_pinned=True)
    if node.target == GUARDS or not any(_holds_tensor(graph.values.get(n)) for n in inputs):
        return _Behaviour(is_pinned=not is_arithmetic(node))
    return _Behaviour(inputs, inputs, is_pinned=True)


@functools.cache
def _sees_storage(op: OpOverload) -> bool:
    return bool(_SEES_STORAGE.fullmatch(schemas.name_of(op)))


def is_arithmetic(node: fx.Node) -> bool:
    module = getattr(node.target, "__module__", None)
    return module in ("_operator", "math") or getattr(node.target, "__name__", "").startswith(
        "sym_"
    )


def _holds_tensor(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in torch.utils._pytree.tree_leaves(value))


def _may_write(body: Any) -> bool:
    """Whether a sub-graph may write any tensor."""
    if not isinstance(body, fx.GraphModule):
        return False
    for module in body.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if op := schemas.unwrap(node.target):
                arguments = schemas.bind(schemas.parameters(op), node.args, node.kwargs)
                if arguments is None or written_by(op, arguments):
                    return True
    return False

"""Which of a node's metadata still holds after rewriting."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from torch import fx

from rewrite_engine.ir.terms import Graph

from ..lower.lowering import Lowered

ALWAYS_TRUE = ("from_node", "debug_handle", "stack_trace", "custom")
RECOGNISED_BY = ("nn_module_stack", "source_fn_stack", "torch_fn")
"""Back ends take the nodes that share these for one call of a known module or function."""
_OF_THE_OLD_VALUE = ("val", "tensor_meta", "spec", "example_value", "eager_input_vals")
_MUTABLE = {dict, list}
"""Later passes write into these, and the caller's graph must not see that."""


def _call_of(node: fx.Node) -> Hashable:
    sources, function = node.meta.get("source_fn_stack"), node.meta.get("torch_fn")
    if not sources and not function:
        return node
    modules = node.meta.get("nn_module_stack") or [None]
    return next(reversed(modules)), sources[-1][0] if sources else None, function and function[0]


def broken_calls(graph: Graph, lowered: Lowered, folded: Collection[int]) -> set[int]:
    """The lowered nodes of each call that became several nodes, and has since been changed."""
    members = defaultdict(list)
    for origin, source in enumerate(lowered.sources):
        if source.op.startswith("call"):
            members[_call_of(source)].append(origin)
    kept = {n.origin: n for i, n in enumerate(graph.nodes) if not n.rules and i not in folded}

    def is_intact(origin: int, own: set[int]) -> bool:
        if origin not in kept:
            return False
        now = map(graph.nodes.__getitem__, kept[origin].inputs)
        pairs = zip(lowered.graph.nodes[origin].inputs, now, strict=True)
        return all(old not in own or (old == new.origin and not new.rules) for old, new in pairs)

    broken: set[int] = set()
    for origins in members.values():
        if len(origins) > 1:
            own = set(origins)
            if not all(is_intact(origin, own) for origin in origins):
                broken |= own
    return broken


def inherit(new: fx.Node, source: fx.Node, keeps_value: bool, is_broken: bool = False) -> None:
    """The metadata of a node that is still the op that `source` was."""
    meta = new.meta
    meta.update(source.meta)
    for key, value in source.meta.items():
        if type(value) in _MUTABLE:
            meta[key] = value.copy()
    if is_broken or not keeps_value:
        for key in RECOGNISED_BY * is_broken + _OF_THE_OLD_VALUE * (not keeps_value):
            meta.pop(key, None)


def derive(new: fx.Node, source: fx.Node, keys: Sequence[str] = ALWAYS_TRUE) -> None:
    """The metadata of another op that does some of the work of `source`."""
    for key in keys:
        if key in source.meta:
            value = source.meta[key]
            new.meta[key] = value.copy() if type(value) in _MUTABLE else value

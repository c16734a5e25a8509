"""Which of a node's metadata still holds after rewriting."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from torch import fx

from rewrite_engine.ir.terms import Graph

from ..lower.lowering import Lowered

ALWAYS_TRUE = ("from_node", "debug_handle", "stack_trace", "custom")
RECOGNISED_BY = ("nn_module_stack", "source_fn_stack", "torch_fn")
"""Back ends take the nodes that share these for one call of a known module or function."""
_OF_THE_OLD_VALUE = ("val", "tensor_meta", "spec", "example_value", "eager_input_vals")
_MUTABLE = {dict, list}
"""Later passes write into these, and the caller's graph must not see that."""


def broken_calls(graph: Graph, lowered: Lowered, folded: Collection[int]) -> set[int]:
    """The lowered nodes of each call that became several nodes, and has since been changed."""
    members = defaultdict(list)
    for origin, source in enumerate(lowered.sources):
        meta = source.meta
        sources, function = meta.get("source_fn_stack"), meta.get("torch_fn")
        if (sources or function) and source.op not in ("placeholder", "get_attr"):
            module = next(reversed(meta.get("nn_module_stack") or [None]))
            members[module, sources[-1][0] if sources else None, function and function[0]].append(
                origin
            )
    nodes, olds = graph.nodes, lowered.graph.nodes
    kept = {n.origin: n for i, n in enumerate(nodes) if not n.rules and i not in folded}

    def is_intact(own: set[int]) -> bool:
        for origin in own:
            for old, new in zip(olds[origin].inputs, kept[origin].inputs):  # noqa: B905
                if old in own and (nodes[new].origin != old or nodes[new].rules):
                    return False
        return True

    groups = [set(origins) for origins in members.values() if len(origins) > 1]
    return set().union(*(own for own in groups if not (own <= kept.keys() and is_intact(own))))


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

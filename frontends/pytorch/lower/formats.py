"""Values in channels-last memory: where that matters, and where it is only a copy."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import fx

from rewrite_engine.extract.problem import components
from rewrite_engine.ir.terms import Op
from rewrite_engine.language.evaluate import DESCRIBED, Context

from ..ops import fakes, schemas, spelling
from ..ops.calls import Annotated, Call

_CHANNELS_LAST = ([0, 2, 3, 1], [0, 2, 3, 4, 1])
_FORMATS = (torch.channels_last, torch.channels_last_3d)
_FORMAT_ARGUMENTS = frozenset(["memory_format", "dim_order"])
_COPIES = ("clone", "_to_copy")


class Formats(NamedTuple):
    idle: set[fx.Node]
    """Channels-last values beside a permute, which no kernel that minds the format comes to see."""
    ends: list[fx.Node]
    """The copies that make any other contiguous. A runtime's kernels need dim orders to agree."""


def _asks_for_it(call: Call) -> bool:
    given = (*call.args, *call.kwargs.values())
    is_named = any(type(value) is torch.memory_format and value in _FORMATS for value in given)
    return is_named or list(call.kwargs.get("dim_order") or ()) in _CHANNELS_LAST


def formats(graph: Annotated, context: Context, wants_ends: bool) -> Formats:
    copies = graph.calls_of(lambda op: not _FORMAT_ARGUMENTS.isdisjoint(schemas.kinds(op)))
    asking = {node for node, call in copies.items() if _asks_for_it(call)}
    reordered = _reordered(graph, asking) if asking or wants_ends else {}
    neighbours = defaultdict(list)
    for node in reordered:
        for reader in node.users:
            neighbours[reordered[node]].append(number := reordered.get(reader, id(reader)))
            neighbours[number].append(reordered[node])
    regions = defaultdict(list)
    part = components(list(reordered.values()), neighbours)
    for node, number in reordered.items():
        regions[part[number]].append(node)
    idle = {node for own in regions.values() if _is_idle(own, graph, context) for node in own}
    readers = [reader for node in reordered.keys() - idle for reader in node.users]
    ends = [n for n in readers if n not in reordered and _name(n, graph) in _COPIES]
    return Formats(idle, ends if wants_ends else [])


def _reordered(graph: Annotated, asking: set[fx.Node]) -> dict[fx.Node, int]:
    """The inputs and copies that are channels-last, and the values that are so after those."""
    found: dict[fx.Node, int] = {}
    for node in graph.nodes:
        is_after = found and not found.keys().isdisjoint(node.all_input_nodes)
        is_asked = node in asking
        if is_after or is_asked or not node.op.startswith("call"):
            value: Any = graph.values.get(node)
            is_image = fakes.is_strided(value) and value.dim() > 3
            if is_image and (is_asked or fakes.memory_order(value) in _CHANNELS_LAST):
                found[node] = id(node)
    return found


def _name(node: fx.Node, graph: Annotated) -> str:
    return spelling.term_name(call.op) if (call := graph.calls.get(node)) else ""


def _is_idle(region: list[fx.Node], graph: Annotated, context: Context) -> bool:
    touching = {*region, *[reader for node in region for reader in node.users]}
    if not all(_takes_any_format(node, graph, context) for node in touching):
        return False
    sources = {source for node in region for source in node.all_input_nodes}
    return any(_name(node, graph) == "permute" for node in touching | sources)


def _takes_any_format(node: fx.Node, graph: Annotated, context: Context) -> bool:
    if (call := graph.calls.get(node)) is None:
        return False
    if (name := _name(node, graph)) in ("permute", "view", *_COPIES) or not call.op._schema.returns:
        return True
    names = context.names_of(Op(name, {}, schemas.variant_of(call.op)))
    return DESCRIBED in names and "minds_format" not in names

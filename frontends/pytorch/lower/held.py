"""Nodes that rules could rewrite by their types, but whose types do not tell all."""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from ..ops import fakes, natures, schemas
from ..ops.calls import Annotated, Call, nodes_in, tensors_in
from . import assumptions
from .boundary import Boundary

CASTS = ("to", "_to_copy", "type_as")


def reasons(graph: Annotated, boundary: Boundary, has_gradients: bool) -> dict[fx.Node, str]:
    found = dict.fromkeys(boundary.watched, "it is a preserved module's argument or result")
    if has_gradients:
        found |= dict.fromkeys(_snapshots(graph), "autograd may keep it")
    if graph.sizes_are_guessed:
        found |= dict.fromkeys(_idle_casts(graph), "under autocast it is a real cast")
    return found


def shaped_at_run_time(graph: Annotated, admits_one: bool) -> set[fx.Node]:
    """The calls that may give other shapes than they were traced with, and all after them."""
    calls = graph.calls_of(natures.has_dynamic_shape).items()
    found = {node for node, call in calls if _follows_data(node, call, graph)}
    if admits_one:
        found |= {node for node, call in graph.calls.items() if _differs_at_one(node, call, graph)}
    for node in graph.nodes[:-1] if found else ():
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _follows_data(node: fx.Node, call: Call, graph: Annotated) -> bool:
    """Tracing on real tensors records the sizes that the example's data led to."""
    tensors = [t for n in (node, *node.all_input_nodes) for t in tensors_in(graph.values.get(n))]
    if any(tensor._has_symbolic_sizes_strides for tensor in tensors):
        return False
    if schemas.name_of(call.op) == "index":
        return any(graph.values[i].element_size() == 1 for i in nodes_in(call.arguments["indices"]))
    return call.arguments.get("output_size") is None and call.arguments.get("num_classes", -1) < 0


def _differs_at_one(node: fx.Node, call: Call, graph: Annotated) -> bool:
    """Torch traces as if no dynamic size were 1, and then admits such inputs all the same."""
    operand = graph.values.get(call.arguments.get("self"))  # type: ignore[arg-type]
    if not fakes.is_strided(operand) or not operand._has_symbolic_sizes_strides:
        return False
    if not assumptions.is_piecewise(call.op, call.arguments):
        return False
    shape: list[Any] = [*operand.shape]
    sizes: list[Any] = [size.node for size in shape if isinstance(size, torch.SymInt)]
    for size in sizes:
        for symbol in size.expr.free_symbols:
            # An exported module checks a lower bound only if it is above 2.
            if size.shape_env.var_to_range[symbol].lower <= 2:
                try:
                    traced, real = _shapes_at_one(node, call, graph, symbol)
                except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
                    continue  # The graph cannot run there.
                if traced != real:
                    return True
    return False


def _shapes_at_one(node: fx.Node, call: Call, graph: Annotated, symbol: Any) -> tuple[Any, Any]:
    def number(size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        shapes: Any = size.node.shape_env
        return int(size.node.expr.xreplace({**shapes.backed_var_to_val, symbol: sympy.S.One}))

    def stand_in(source: fx.Node) -> Any:
        value = graph.values[source]
        if not isinstance(value, torch.Tensor):
            return number(value)
        return torch.empty([*map(number, value.shape)], dtype=value.dtype, device="meta")

    with fakes.for_real():
        args, kwargs = fx.node.map_arg(schemas.unbind(call.op, call.arguments), stand_in)
        real = [[*tensor.shape] for tensor in tensors_in(call.op(*args, **kwargs))]
    return [[*map(number, tensor.shape)] for tensor in tensors_in(graph.values[node])], real


def _snapshots(graph: Annotated) -> Iterator[fx.Node]:
    """Clones of inputs and buffers, which autograd may keep while the caller writes those."""
    for node, call in graph.calls_named("clone").items():
        if call.arguments["memory_format"] is None:
            source = _viewed(call.arguments["self"], graph)
            is_weight = isinstance(graph.stored.get(source), torch.nn.Parameter)
            if not (source.op.startswith("call") or is_weight or source in graph.literals):
                yield node


def _idle_casts(graph: Annotated) -> Iterator[fx.Node]:
    """Casts of a computed value to its own dtype, which under autocast may be another."""
    for node, call in graph.calls_named(*CASTS).items():
        operand = call.arguments["self"]
        is_idle = graph.values[operand].dtype == graph.values[node].dtype
        if is_idle and _viewed(operand, graph).op.startswith("call"):
            yield node


def _viewed(node: fx.Node, graph: Annotated) -> fx.Node:
    while (call := graph.calls.get(node)) and natures.is_view(call.op):
        node = next(iter(call.arguments.values()))
    return node

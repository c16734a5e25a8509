"""A `GraphModule` for a new graph, which shares the old one's weights and nothing that changes."""

import copy
import itertools
from collections.abc import Collection, Mapping

import torch
from torch import fx, nn

from ..comparing import is_inexact
from ..ops.calls import GUARDS, Annotated, attribute, is_made_by_tool
from ..ops.shells import private_copies, shell_of
from .emitting import Constant, Emitted


def with_attributes(graph: Annotated) -> Annotated:
    """Notes the weights of a graph that reads them as attributes."""
    for node in graph.module.graph.find_nodes(op="get_attr"):
        if isinstance(value := attribute(graph.module, node.target), torch.Tensor):
            graph.stored[node] = value
            if is_made_by_tool(node.target):
                graph.literals.add(node)
    return graph


def like_source(constant: Constant, source: torch.Tensor | None) -> torch.Tensor:
    """What was folded from a parameter is a parameter."""
    if isinstance(source, nn.Parameter):
        learns = source.requires_grad and is_inexact(constant.tensor)
        return nn.Parameter(constant.tensor, requires_grad=learns)
    return constant.tensor


def root_for(
    old: fx.GraphModule,
    emitted: Emitted,
    bodies: Mapping[str, fx.GraphModule],
    changing: Collection[torch.Tensor] = (),
) -> nn.Module:
    """What the new graph reads. `changing` tensors are written, so it gets its own."""
    tensors = itertools.chain(changing, old.parameters(), old.buffers())
    shell = shell_of(old, private_copies(changing, tensors), {})
    for target, body in bodies.items():
        owner, name = _owner(shell, target)
        setattr(owner, name, body)
    for constant in emitted.constants:
        if constant.node.op == "get_attr":
            while hasattr(shell, str(constant.node.target)):
                constant.node.target = f"{constant.node.target}_"
            source = attribute(old, constant.source.target) if constant.source else None
            tensor = like_source(constant, source)
            if isinstance(tensor, nn.Parameter):
                shell.register_parameter(str(constant.node.target), tensor)
            else:
                shell.register_buffer(str(constant.node.target), tensor, source is not None)
    _drop_attributes(shell, emitted)
    if emitted.input_orders and hasattr(shell, GUARDS):
        # Without them, an exported module checks its inputs against its placeholders.
        delattr(shell, GUARDS)
    return shell


def assemble(
    old: fx.GraphModule,
    emitted: Emitted,
    bodies: Mapping[str, fx.GraphModule],
    changing: Collection[torch.Tensor] = (),
) -> fx.GraphModule:
    shell = root_for(old, emitted, bodies, changing)
    new = fx.GraphModule(shell, emitted.graph, type(old).__name__)
    fresh = set(vars(new)) - set(vars(nn.Module()))
    vars(new).update(
        {k: v for k, v in vars(shell).items() if k not in fresh and not _is_bound(v, old)}
    )
    for name in [*new._parameters, *new._buffers, *new._modules]:
        vars(new).pop(name, None)
    new.meta = copy.copy(old.meta)
    return new


def _is_bound(value: object, module: nn.Module) -> bool:
    """A method of the old module would run the old graph."""
    return (
        getattr(value, "__self__", None) is module and getattr(value, "__name__", "") == "forward"
    )


def _owner(module: nn.Module, target: str) -> tuple[nn.Module, str]:
    path, _, name = target.rpartition(".")
    return (attribute(module, path) if path else module), name


def _drop_attributes(shell: nn.Module, emitted: Emitted) -> None:
    """A weight stays if any node reads it still, or calls a module that holds it."""
    used = {str(n.target) for n in emitted.graph.nodes if n.op in ("get_attr", "call_module")}
    for target in {str(node.target) for node in emitted.dropped if node.op == "get_attr"}:
        parts = target.split(".")
        if used.isdisjoint(".".join(parts[: i + 1]) for i in range(len(parts))):
            delattr(*_owner(shell, target))

"""A `GraphModule` for a new graph, which shares the old one's weights and nothing that changes."""

import collections
import copy
from collections.abc import Collection, Mapping

import torch
from torch import fx, nn

from rewrite_engine.frontends.fx.calls import attribute
from rewrite_engine.frontends.fx.emit import Constant, Emitted


def stored_attributes(module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    values = {n: attribute(module, n.target) for n in module.graph.find_nodes(op="get_attr")}
    return {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}


def like_source(constant: Constant, source: torch.Tensor) -> torch.Tensor:
    """What was folded from a parameter is a parameter."""
    if isinstance(source, nn.Parameter):
        return nn.Parameter(constant.tensor, requires_grad=source.requires_grad)
    return constant.tensor


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    copied = tensor.detach().clone()
    return (
        nn.Parameter(copied, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copied
    )


def _shell(
    module: nn.Module, changing: dict[int, torch.Tensor], memo: dict[int, nn.Module]
) -> nn.Module:
    """A copy of a module tree that holds the same tensors, but for those that will be written."""
    if id(module) in memo:
        return memo[id(module)]
    shell = memo[id(module)] = object.__new__(type(module))
    for name, value in vars(module).items():
        is_container = type(value) in (dict, collections.OrderedDict, set)
        vars(shell)[name] = value.copy() if is_container else changing.get(id(value), value)
    for tensors in (shell._parameters, shell._buffers):
        for name, tensor in tensors.items():
            tensors[name] = changing.get(id(tensor), tensor)  # type: ignore[assignment]
    for name, child in shell._modules.items():
        shell._modules[name] = None if child is None else _shell(child, changing, memo)
    return shell


def assemble(
    old: fx.GraphModule,
    emitted: Emitted,
    bodies: Mapping[str, fx.GraphModule],
    changing: Collection[torch.Tensor],
) -> fx.GraphModule:
    """`changing` tensors are written by the graph, so the new module gets its own."""
    shell = _shell(old, {id(tensor): private_copy(tensor) for tensor in changing}, {})
    for target, body in bodies.items():
        owner, name = _owner(shell, target)
        setattr(owner, name, body)
    for constant in emitted.constants:
        if constant.node.op == "get_attr":
            while hasattr(shell, str(constant.node.target)):
                constant.node.target = f"{constant.node.target}_"
            tensor = like_source(constant, attribute(old, constant.source.target))
            if isinstance(tensor, nn.Parameter):
                shell.register_parameter(str(constant.node.target), tensor)
            else:
                shell.register_buffer(str(constant.node.target), tensor)
    _drop_attributes(shell, emitted)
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

"""An FX graph with what is known of each node: its value, and the ATen op that it comes to."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._ops import OpOverload

from rewrite_engine.frontends.fx import schemas


class Call(NamedTuple):
    """An op and all its arguments by name. Tensors and sizes are FX nodes."""

    op: OpOverload
    arguments: dict[str, Any]


class Observed(NamedTuple):
    """What a Python function, method or module was seen to do when it ran on fake tensors."""

    writes: tuple[fx.Node, ...]
    aliases: tuple[fx.Node, ...]
    is_pure: bool


@dataclass
class Annotated:
    """Nothing here is written to the module, which is the caller's."""

    module: fx.GraphModule
    values: dict[fx.Node, Any]
    calls: dict[fx.Node, Call] = field(default_factory=dict)
    observed: dict[fx.Node, Observed] = field(default_factory=dict)
    stored: dict[fx.Node, torch.Tensor] = field(default_factory=dict)
    """The weights and buffers, by the nodes that stand for them."""
    sizes_are_guessed: bool = False
    """Whether the graph was made for any size, and only an example told us these."""
    hints: dict[Any, int] = field(default_factory=dict)
    """The example's value for each symbol, where that is not the symbol's own hint."""
    assumptions: list[Any] = field(default_factory=list)
    """Conditions on guessed sizes, without which the values may have other shapes."""

    def __post_init__(self) -> None:
        self.nodes: list[fx.Node] = list(self.module.graph.nodes)
        for node in self.nodes:
            if node.op == "call_function" and (op := schemas.unwrap(node.target)):
                arguments = schemas.bind(schemas.parameters(op), node.args, node.kwargs)
                if arguments is not None:
                    self.calls[node] = Call(op, arguments)

    @property
    def placeholders(self) -> list[fx.Node]:
        return [node for node in self.nodes if node.op == "placeholder"]


def nodes_in(argument: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(argument, found.append)
    return found


def attribute(module: torch.nn.Module, target: Any) -> Any:
    value: Any = module
    for name in target.split("."):
        value = getattr(value, name)
    return value

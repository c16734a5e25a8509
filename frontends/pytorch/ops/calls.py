"""An FX graph with what is known of each node: its value, and the ATen op that it comes to."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from . import schemas

GUARDS = "_guards_fn"
"""The submodule through which an exported module checks its inputs' sizes."""

_TOOLS_NAMES = re.compile(
    r"(_(lifted_|prop_)?tensor_constant|lifted_tensor_|_frozen_param|_scale_|_zero_point_)\d+"
)


map_arg: Callable[[Any, Callable[[fx.Node], Any]], Any] = torch._C._fx_map_arg
"""`fx.node.map_arg`, without the Python around it."""


class Call:
    """An op and arguments that fit its schema. Tensors and sizes are FX nodes."""

    __slots__ = ("_arguments", "args", "kwargs", "op")

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self._arguments: dict[str, Any] | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """All of them, by name. Most calls are never asked."""
        if self._arguments is None:
            self._arguments = schemas.bind(schemas.parameters(self.op), self.args, self.kwargs)
        return self._arguments or {}


class Observed(NamedTuple):
    """What a Python function, method or module was seen to do when it ran on fake tensors."""

    writes: tuple[fx.Node, ...]
    aliases: tuple[fx.Node, ...]
    is_pure: bool
    op: OpOverload | None = None
    """The one op that it comes to, if it is torch's own and there is only one."""
    is_foreign: bool = False
    """It is not torch's own, so at another call it may do anything."""
    alike: Call | None = None
    """A call that gives the same, unless an operand is written: it reads one of two equal nodes."""


class Described(Protocol):
    """What is known of the nodes of the old graph, or of the new one so far."""

    values: dict[fx.Node, Any]
    calls: dict[fx.Node, Call]
    observed: dict[fx.Node, Observed]


@dataclass
class Annotated:
    """Nothing here is written to the module, which is the caller's."""

    module: fx.GraphModule
    values: dict[fx.Node, Any]
    calls: dict[fx.Node, Call] = field(default_factory=dict)
    observed: dict[fx.Node, Observed] = field(default_factory=dict)
    stored: dict[fx.Node, torch.Tensor] = field(default_factory=dict)
    """The weights and buffers, by the nodes that stand for them."""
    literals: set[fx.Node] = field(default_factory=set)
    """Those of them that a tool has made of constants, and that no code of the model can name."""
    sizes_are_guessed: bool = False
    """Whether the graph was made for any size, and only an example told us these."""
    hints: dict[Any, int] = field(default_factory=dict)
    """The example's value for each symbol, where that is not the symbol's own hint."""
    assumptions: list[Any] = field(default_factory=list)
    """Conditions on guessed sizes, without which the values may have other shapes."""

    def __post_init__(self) -> None:
        self.nodes: list[fx.Node] = list(self.module.graph.nodes)
        self.placeholders = [node for node in self.nodes if node.op == "placeholder"]
        ops: dict[Hashable, OpOverload | None] = {}
        for node in self.nodes:
            if node.op == "call_function":
                args, kwargs = node.args, node.kwargs
                if (op := ops.get(key := (node.target, len(args), *kwargs), ...)) is ...:
                    op = schemas.unwrap(node.target)
                    fits = op and schemas.bind(schemas.parameters(op), args, kwargs) is not None
                    op = ops[key] = op if fits else None
                if op is not None:
                    self.calls[node] = Call(op, args, kwargs)

    @classmethod
    def as_recorded(cls, module: fx.GraphModule) -> "Annotated":
        """With the values that the graph's own metadata has."""
        return cls(module, {node: node.meta.get("val") for node in module.graph.nodes})

    @functools.cached_property
    def by_op(self) -> dict[OpOverload, list[fx.Node]]:
        """The nodes that call each op, so that a question about an op is asked once."""
        groups = defaultdict(list)
        for node, call in self.calls.items():
            groups[id(call.op)].append(node)  # An op is slow to hash.
        return {self.calls[nodes[0]].op: nodes for nodes in groups.values()}

    def calls_of(self, test: Callable[[OpOverload], object]) -> dict[fx.Node, Call]:
        """The calls of the ops that pass the test, op by op."""
        return {n: self.calls[n] for op, nodes in self.by_op.items() if test(op) for n in nodes}

    def calls_named(self, *names: str) -> dict[fx.Node, Call]:
        return self.calls_of(lambda op: schemas.name_of(op) in names)


def is_item(node: fx.Node, values: Mapping[fx.Node, Any]) -> bool:
    """Whether the node takes one of several results."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and isinstance(values.get(source), list | tuple)


def is_made_by_tool(name: object) -> bool:
    """Whether a weight has the name that tracing, lowering or quantising gives a constant."""
    return bool(_TOOLS_NAMES.fullmatch(str(name).rpartition(".")[2]))


def source_line(node: fx.Node) -> str:
    """The innermost frame of the user's code, as "file:line: code"."""
    return _innermost_line(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=256)
def _innermost_line(trace: str) -> str:
    lines = trace.strip().splitlines()
    frames = [i for i, line in enumerate(lines) if line.strip().startswith('File "')]
    own = [i for i in frames if "/torch/" not in lines[i].replace("\\", "/")] or frames
    if not own:
        return ""
    file, _, rest = lines[own[-1]].strip().removeprefix('File "').partition('", line ')
    code = lines[own[-1] + 1].strip() if own[-1] + 1 < len(lines) else ""
    return f"{file}:{rest.partition(',')[0]}: {code}"


def nodes_in(argument: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    map_arg(argument, found.append)
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def attribute(module: torch.nn.Module, target: Any) -> Any:
    value: Any = module
    for name in target.split("."):
        value = getattr(value, name)
    return value

"""A program as plain data, and the FX graphs that spell it."""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.ao.quantization.fx._decomposed  # Registers the quantise ops.
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor

DYNAMIC = 7
"""An extent that is a multiple of this one follows the program's symbolic size."""

MOVED, EXACT, ROUNDED = range(3)
"""How closely a value must be kept: bit for bit, as an equal number, or within rounding."""


@torch.library.custom_op("fuzzing::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    """An op that no rule knows, and that depends on the order of elements."""
    return (x.flatten() + x.flatten().roll(1)).view(x.shape).clone()


running_sum.register_fake(lambda x: x.new_empty(x.shape))


@torch.library.custom_op("fuzzing::halve_", mutates_args=["x"])
def _halve(x: torch.Tensor) -> None:
    x.div_(2)


def halve_quietly(x):
    """Python's spelling of `halve_`, whose write does not show on fake tensors."""
    if not isinstance(x, FakeTensor):
        x.div_(2)


@dataclass(frozen=True)
class Ref:
    index: int

    def __repr__(self):
        return f"v{self.index}"


@dataclass(frozen=True)
class Scaled:
    """A multiple of the symbolic size."""

    factor: int


class Leaf(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None
    """The axes in memory, from the outermost, if the tensor is not contiguous."""
    bounds: tuple[float, float] = (-2, 2)

    def tensor(self, seed, size=DYNAMIC):
        """No two floats are alike, so that no misplaced element goes unseen."""
        shape = [n if n % DYNAMIC else n // DYNAMIC * size for n in self.shape]
        count, (low, high) = math.prod(shape), self.bounds
        ranks = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
        if self.dtype.is_floating_point:
            values = low + (ranks + 0.1 + seed % 8 / 10) / max(count, 1) * (high - low)
        else:
            values = ranks % 2 if self.dtype == torch.bool else int(low) + ranks % int(high - low)
        values = values.to(self.dtype).view(shape)
        if self.order is None:
            return values
        return torch.empty_permuted(shape, self.order, dtype=self.dtype).copy_(values)


class Step(NamedTuple):
    op: str
    overload: str
    args: tuple
    kwargs: dict


def packet(name):
    namespace, _, short = name.rpartition("::")
    return getattr(getattr(torch.ops, namespace or "aten"), short)


def substitute(arguments, function):
    """`function` is given each `Ref` and `Scaled`."""
    if isinstance(arguments, list | tuple):
        return type(arguments)(substitute(item, function) for item in arguments)
    if isinstance(arguments, dict):
        return {key: substitute(value, function) for key, value in arguments.items()}
    return function(arguments) if isinstance(arguments, Ref | Scaled) else arguments


@dataclass
class Program:
    values: dict[int, Leaf | Step]
    outputs: list[Ref]
    closeness: dict[int, int]
    trains: bool = False

    def __repr__(self):
        lines = []
        for index, value in self.values.items():
            if isinstance(value, Step):
                keywords = [f"{key}={item!r}" for key, item in value.kwargs.items()]
                value = f"{value.op}({', '.join([*map(repr, value.args), *keywords])})"
            lines.append(f"v{index} = {value}")
        return "\n".join([*lines, f"return {self.outputs}", *["with gradients"] * self.trains])

    def leaves(self, *kinds):
        values = self.values.items()
        return {i: v for i, v in values if isinstance(v, Leaf) and v.kind in kinds}

    def inputs(self, size=DYNAMIC):
        return tuple(leaf.tensor(index, size) for index, leaf in self.leaves("input").items())

    def has(self, *ops):
        return any(isinstance(step, Step) and step.op in ops for step in self.values.values())

    def graph_module(self, as_python=False, is_dynamic=False):
        """With ATen's overloads, or with the methods and functions that `symbolic_trace` sees."""
        root, graph = nn.Module(), fx.Graph()
        nodes = {index: graph.placeholder(f"v{index}") for index in self.leaves("input")}

        def argument(item):
            if isinstance(item, Ref):
                return nodes[item.index]
            for index, leaf in self.leaves("input").items() if is_dynamic else ():
                if DYNAMIC in leaf.shape:
                    where = nodes[index], leaf.shape.index(DYNAMIC)
                    size = graph.call_method("size", where)
                    return graph.call_function(operator.mul, (size, item.factor))
            return DYNAMIC * item.factor

        for index, value in self.values.items():
            if isinstance(value, Step):
                args, kwargs = substitute((value.args, value.kwargs), argument)
                nodes[index] = graph.create_node(*_target(value, as_python), args, kwargs)
            elif value.kind != "input":
                if value.kind == "parameter":
                    trains = self.trains and value.dtype.is_floating_point
                    root.register_parameter(f"v{index}", nn.Parameter(value.tensor(index), trains))
                else:
                    root.register_buffer(f"v{index}", value.tensor(index))
                nodes[index] = graph.get_attr(f"v{index}")
        graph.output(tuple(nodes[output.index] for output in self.outputs))
        return fx.GraphModule(root, graph)


def _target(step, as_python):
    if step.op == "getitem":
        return "call_function", operator.getitem
    if as_python and step.op == "fuzzing::halve_":
        return "call_function", halve_quietly
    if as_python:
        is_method = callable(getattr(torch.Tensor, step.op, None)) and step.op not in _NO_METHODS
        if is_method and isinstance(step.args[0], Ref):
            return "call_method", step.op
        for home in (torch._C._VariableFunctions, torch._C._nn):
            if hasattr(home, step.op):
                return "call_function", getattr(home, step.op)
    return "call_function", getattr(packet(step.op), step.overload)


_NO_METHODS = {"where", "split", "unflatten", "tensor_split", "polygamma", "index"}

"""Plain Python functions as graphs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from rewrite_engine.errors import ModelError

from .arguments import Arguments
from .primitives import primitive
from .printing import format_function
from .recording import Recording, record
from .tensors import TensorSpec, TensorType, random_tensor, with_strides
from .trees import build, difference

__all__ = ["TensorSpec", "TracedFunction", "primitive", "trace"]


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "TracedFunction":
    """Record what `fn(*args, **kwargs)` computes, without computing it.

    Arguments and results are pytrees. Each tensor or `TensorSpec` among the arguments
    becomes an input of the graph, and so does each tensor that `fn` reaches in another
    way. Every other leaf is an immediate, fixed at its present value.
    """
    if not callable(fn):
        raise ModelError(f"trace() needs a function, not a {type(fn).__name__}")
    arguments, examples = Arguments.of(fn, args, kwargs)
    name = getattr(fn, "__name__", type(fn).__name__)
    return TracedFunction(name, arguments, examples, record(fn, arguments, examples))


class TracedFunction:
    """A function's graph, callable like the function. `trace` makes one."""

    def __init__(
        self,
        name: str,
        arguments: Arguments,
        examples: Sequence[torch.Tensor | TensorSpec],
        recording: Recording,
    ) -> None:
        self.__name__ = name
        self.__signature__ = arguments.signature
        self._arguments = arguments
        self._examples = tuple(e.detach() if isinstance(e, torch.Tensor) else e for e in examples)
        self._recording = recording

    @property
    def graph_module(self) -> fx.GraphModule:
        """The graph: from the arguments' tensors, then the captures, to a tuple of tensors."""
        return self._recording.graph_module

    @property
    def captures(self) -> tuple[torch.Tensor, ...]:
        """The tensors that the function uses besides its arguments, in order of first use."""
        return self._recording.captures

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = [*self._arguments.tensors_of_call(args, kwargs), *self.captures]
        inputs = self._as_traced(given)
        outputs = self.graph_module(*inputs)
        for graph_input, original, used in zip(self._recording.inputs, given, inputs, strict=True):
            if graph_input.is_mutated and used is not original:
                original.copy_(used)
        return build(self._recording.result, iter(outputs))

    def _as_traced(self, tensors: Sequence[Any]) -> list[torch.Tensor]:
        """Lay the tensors out as the traced ones were: the graph's views rely on it."""
        inputs = []
        for expected, tensor in zip(self._recording.inputs, tensors, strict=True):
            if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
                raise ModelError(f"argument {expected.path} must be a dense tensor in a call")
            if message := difference(expected.type, TensorType.of(tensor), expected.path):
                raise ModelError(f"{message}; trace the function again")
            inputs.append(with_strides(tensor, expected.strides))
        return inputs

    def example_inputs(self) -> tuple[torch.Tensor, ...]:
        """A tensor for each input of the graph; stand-ins get the same random values each time.

        They are copies, so a graph that writes to its inputs leaves the originals alone.
        """
        generator = torch.Generator().manual_seed(0)
        tensors = []
        for example in (*self._examples, *self.captures):
            if isinstance(example, FakeTensor):
                example = TensorSpec(example.shape, example.dtype, example.device)
            if isinstance(example, TensorSpec):
                example = random_tensor(example, generator)
            tensors.append(example.detach())
        return tuple(tensor.clone() for tensor in self._as_traced(tensors))

    def with_graph(self, graph_module: fx.GraphModule) -> "TracedFunction":
        """The same signature and captures over another graph with the same inputs and outputs."""
        expected, found = _arity(self.graph_module), _arity(graph_module)
        if expected != found:
            raise ModelError(f"the graph must have {expected}, but has {found}")
        recording = dataclasses.replace(self._recording, graph_module=graph_module)
        return TracedFunction(self.__name__, self._arguments, self._examples, recording)

    def inputs_match(self, other: "TracedFunction") -> bool:
        """Whether both take the same structure, immediates and tensor types, captures aside."""
        return self._arguments.match(_require_traced(other)._arguments)

    def outputs_match(self, other: "TracedFunction") -> bool:
        """Whether both return the same structure, immediates and tensor types."""
        theirs = _require_traced(other)._recording.result
        return difference(self._recording.result, theirs, "result") is None

    def format(self, *, types: bool = False) -> str:
        """The graph as text, with each value's dtype and shape if `types` is set."""
        result = self._recording.result
        return format_function(self.__name__, self._arguments, result, self.graph_module, types)

    def __repr__(self) -> str:
        return self.format()


def _require_traced(other: object) -> TracedFunction:
    if not isinstance(other, TracedFunction):
        raise ModelError(f"expected a traced function, not a {type(other).__name__}")
    return other


def _arity(module: fx.GraphModule) -> str:
    if not isinstance(module, fx.GraphModule):
        raise ModelError(f"expected an fx.GraphModule, not a {type(module).__name__}")
    inputs = len(module.graph.find_nodes(op="placeholder"))
    outputs = module.graph.output_node().args[0]
    if not isinstance(outputs, tuple | list):
        return f"{inputs} inputs and no tuple of outputs"
    return f"{inputs} inputs and {len(outputs)} outputs"

"""Costs on an Ethos-U. Each is the cycles that Vela gives for a graph of that one op.

They are infinite for what Vela cannot compile.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from rewrite_engine.errors import OptionError
from rewrite_engine.ir.sizes import hint
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import needs_context, register

from .vela import compile_tosa

Sizes = tuple[int, ...]

_SECONDS = 60
_INSTALL = "the Ethos-U targets need Vela and tosa-tools: install the `ethos-u` extra"


class _Graph:
    """Each `add` reads the results of the step before it, or at first the inputs."""

    def __init__(self, *shapes: Sizes, width: int = 1) -> None:
        import tosa_serializer as ts

        self.ts, self.dtype = ts, f"INT{8 * min(width, 4)}"
        self.graph = ts.TosaSerializer(targetMajor=1, targetMinor=0, targetDraft=False)
        self.last = []
        for index, shape in enumerate(shapes):
            dtype = getattr(ts.DType, self.dtype)
            tensor = ts.TosaSerializerTensor(f"input{index}", list(shape), dtype, data=None)
            self.graph.addInputTensor(tensor)
            self.last.append((tensor, shape))

    def constant(self, values: Any, dtype: str = "INT8") -> Any:
        return self.graph.addConst(list(np.shape(values)), getattr(self.ts.DType, dtype), values)

    def add(self, op: str, shape: Sizes, *settings: Any, more: Sequence[Any] = ()) -> Self:
        attribute = self.ts.TosaSerializerAttribute()
        words = op.title().replace("_", "").replace("2D", "2d").replace("Matmul", "MatMul")
        getattr(attribute, f"{words}Attribute")(*settings)
        result = self.graph.addIntermediate(list(shape), getattr(self.ts.DType, self.dtype))
        inputs = [tensor.name for tensor in [*[tensor for tensor, _ in self.last], *more]]
        self.graph.addOperator(getattr(self.ts.Op, op), inputs, [result.name], attribute)
        self.last = [(result, shape)]
        return self

    def rescaled(self, dtype: str) -> Self:
        source, self.dtype, results = self.dtype, dtype, []
        settings = True, self.ts.RoundingMode.SINGLE_ROUND, False, False, False
        for tensor, shape in self.last:
            scale = [self.constant([1 << 30], "INT32"), self.constant([30 + 8 * (dtype == "INT8")])]
            zeros = [self.constant([0], source), self.constant([0], dtype)]
            self.last = [(tensor, shape)]
            results += self.add("RESCALE", shape, *settings, more=scale + zeros).last
        self.last = results
        return self

    def product(self, op: str, shape: Sizes, *settings: Any, more: Sequence[Any] = ()) -> Self:
        """An op that sums in 32 bits, with the rescale that Vela makes a part of it."""
        self.dtype, zeros = "INT32", [self.constant([0]), self.constant([0])]
        return self.add(op, shape, *settings, more=[*more, *zeros]).rescaled("INT8")

    def serialized(self) -> bytes:
        self.graph.addOutputTensor(self.last[0][0])
        return bytes(self.graph.serialize())


def _probe(build: Callable[..., _Graph]) -> Callable[..., float]:
    """Registers the cost of what `build` makes. Symbolic sizes count at their example values."""

    @functools.lru_cache(maxsize=1 << 16)
    def cycles(flags: str, *arguments: Any) -> float:
        if not all(map(importlib.util.find_spec, ("ethosu", "tosa_serializer"))):
            raise OptionError(_INSTALL)
        return compile_tosa(build(*arguments).serialized(), flags.split(), _SECONDS).cycles

    @needs_context
    def cost(context: Context, *arguments: Any) -> float:
        return cycles(context.rules.target.flags, *map(_hinted, arguments))

    return register(name=build.__name__)(cost)


def _hinted(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_hinted, argument))
    return argument if isinstance(argument, str) else hint(argument)


@_probe
def vela_transpose(shape: Sizes, p: Sizes, width: int) -> _Graph:
    return _Graph(shape, width=width).add("TRANSPOSE", tuple([shape[a] for a in p]), list(p))


@_probe
def vela_pointwise(shape: Sizes, *operands: Sizes) -> _Graph:
    """Any op of one operand or two, together with the rescales around it."""
    widened = [(1,) * (len(shape) - len(operand)) + operand for operand in operands]
    graph = _Graph(*[*widened, (1,) * len(shape)][:2]).rescaled("INT32")
    return graph.add("MUL", shape, more=[graph.constant([0])]).rescaled("INT8")


@_probe
def vela_reduce(op: str, shape: Sizes, axis: int, width: int) -> _Graph:
    graph, result = _Graph(shape, width=width), (*shape[:axis], 1, *shape[axis + 1 :])
    mode = [graph.ts.NanPropagationMode.PROPAGATE] * (op == "REDUCE_MAX")
    return graph.add(op, result, axis, *mode)


@_probe
def vela_slice(shape: Sizes, size: Sizes, width: int) -> _Graph:
    graph = _Graph(shape, width=width)
    bounds = [graph.constant([0] * len(shape), "SHAPE"), graph.constant(list(size), "SHAPE")]
    return graph.add("SLICE", size, more=bounds)


@_probe
def vela_concat(shape: Sizes, axis: int, width: int, *parts: Sizes) -> _Graph:
    return _Graph(*parts, width=width).add("CONCAT", shape, axis)


@_probe
def vela_matmul(a: Sizes, b: Sizes) -> _Graph:
    return _Graph(a, b).product("MATMUL", (*a[:2], b[2]))


@_probe
def vela_convolution(
    op: str, x: Sizes, w: Sizes, y: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes
) -> _Graph:
    """In TOSA's layouts. The weights are random, since Vela compresses them."""
    graph, weights = _Graph(x), np.random.default_rng(0).normal(0, 32, w).clip(-127, 127)
    more = [graph.constant(weights.astype(np.int8)), graph.constant([0] * y[-1], "INT32")]
    settings = list(pad), list(stride), list(dilation), False, graph.ts.DType.INT32
    return graph.product(op, y, *settings, more=more)


@register
@needs_context
def vela_per_element(context: Context) -> float:
    """Of a pointwise op in a shape that suits the NPU."""
    return vela_pointwise(context, (64, 64), (64, 64)) / 64**2

"""New nodes for one graph: ops, constants, and the arithmetic that gives a symbolic size."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from rewrite_engine.ir.sizes import Dim, Shape, Size, Symbol

from .graphs import graphs_of
from .ops.reshapes import Reshape
from .shapes.facts import Array, content_of
from .shapes.symbols import Symbols

_AXES_AS_INPUTS = 13
"""The opset."""


class Names:
    """Gives names that nothing in the model has."""

    def __init__(self, model: ir.Model) -> None:
        self._taken: set[str | None] = set()
        for graph in graphs_of(model):
            values = [*graph.inputs, *graph.initializers.values()]
            values += [value for node in graph for value in node.outputs]
            self._taken.update(named.name for named in (*values, *graph))
        self._numbers = itertools.count(1)

    def new(self, like: str) -> str:
        name = like
        while name in self._taken:
            name = f"{like}_{next(self._numbers)}"
        self._taken.add(name)
        return name


class Builder:
    def __init__(self, opset: int, symbols: Symbols, names: Names, has_initializers: bool) -> None:
        """Without `has_initializers`, as in a function, constants are nodes."""
        self.opset, self.symbols, self.names = opset, symbols, names
        self.has_initializers = has_initializers
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self._axes: dict[Dim, tuple[ir.Value, int]] = {}
        self._made: dict[Any, ir.Value] = {}

    def node(
        self,
        op: str,
        inputs: Sequence[ir.Value | Array | None],
        attributes: Mapping[str, Any] | None = None,
        results: int = 1,
    ) -> ir.Node:
        """Neither it nor its results have a name yet."""
        values = [self.array(x) if isinstance(x, np.ndarray) else x for x in inputs]
        self.nodes.append(ir.node(op, values, attributes, num_outputs=results))
        return self.nodes[-1]

    def op(self, op: str, *inputs: ir.Value | Array, **attributes: Any) -> ir.Value:
        return self.node(op, inputs, attributes).outputs[0]

    def reshaped(self, x: ir.Value, how: Reshape) -> ir.Node:
        if how.op == "Flatten":
            return self.node(how.op, [x], dict(how.attributes))
        if how.op != "Reshape" and self.opset < _AXES_AS_INPUTS:
            return self.node(how.op, [x], {"axes": list(how.sizes)})
        return self.node(how.op, [x, _integers(how.sizes)], dict(how.attributes))

    def reshaped_by_a_copy(self, x: ir.Value, shape: Shape) -> ir.Node:
        """Right for a size of 0 in any opset: a spare axis is empty instead, and then goes."""
        roomy = [self.symbols.greatest(dim, 1) for dim in shape]
        x, zeros = self.op("Reshape", x, _integers([*roomy, -1])), _integers([0] * len(shape))
        return self.node("Reshape", [self.op("Slice", x, zeros, _integers(shape)), zeros])

    def constant(self, array: Array, like: str) -> ir.Value:
        tensor = ir.Tensor(array, name=self.names.new(like))
        if not self.has_initializers:
            return self.op("Constant", value=tensor)
        type, shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
        self.initializers.append(
            ir.Value(name=tensor.name, type=type, shape=shape, const_value=tensor)
        )
        return self.initializers[-1]

    def array(self, array: Array) -> ir.Value:
        """A short one, which may hold symbolic sizes. Equal ones are written once."""
        key = array.dtype, array.shape, repr(array.tolist())
        if key not in self._made:
            if array.dtype != object:
                self._made[key] = self.constant(array, "constant")
            elif not array.ndim:
                listed = self.array(array.reshape(1))
                self._made[key] = self.reshaped(listed, Reshape("Squeeze", (0,))).outputs[0]
            else:
                parts = self._parts(array.tolist())
                self._made[key] = self.op("Concat", *parts, axis=0) if parts[1:] else parts[0]
        return self._made[key]

    def offer(self, value: ir.Value, shape: Iterable[Dim | None]) -> None:
        """Symbolic sizes may be read from this value. The first that has one is asked for it."""
        for axis, dim in enumerate(shape):
            if isinstance(dim, Size):
                self._axes.setdefault(dim, (value, axis))

    def _parts(self, dims: Shape) -> list[ir.Value]:
        parts: list[ir.Value] = []
        for is_static, run in itertools.groupby(dims, lambda dim: isinstance(dim, int)):
            sizes = list(run)
            parts += [self.array(_integers(sizes))] if is_static else map(self._size, sizes)
        return parts

    def _size(self, dim: Dim) -> ir.Value:
        """As a list of one."""
        if isinstance(dim, int):
            return self.array(_integers([dim]))
        if dim not in self._made:
            is_alone = dim.coefficient == 1 and len(dim.symbols) == 1
            if dim in self._axes:
                self._made[dim] = self._measured(*self._axes[dim])
            elif is_alone:
                self._made[dim] = self._symbol(dim.symbols[0])
            else:
                factors: list[Dim] = [Size(1, (symbol,)) for symbol in dim.symbols]
                factors += [dim.coefficient] * (dim.coefficient != 1)
                multiply = functools.partial(self.op, "Mul")
                self._made[dim] = functools.reduce(multiply, map(self._size, factors))
        return self._made[dim]

    def _measured(self, value: ir.Value, axis: int) -> ir.Value:
        if value not in self._made:
            self._made[value] = self.op("Shape", value)
        return self.op("Gather", self._made[value], _integers([axis]), axis=0)

    def _symbol(self, symbol: Symbol) -> ir.Value:
        if (formula := self.symbols.formulas.get(symbol)) is None:
            return self._measured(*self.symbols.origins[symbol])
        combine = functools.partial(self._combined, formula.kind)
        return functools.reduce(combine, map(self._size, formula.operands))

    def _combined(self, kind: str, a: ir.Value, b: ir.Value) -> ir.Value:
        if kind in ("sum", "quotient"):
            return self.op("Add" if kind == "sum" else "Div", a, b)
        if kind == "broadcast":
            return self.op("Where", self.op("Equal", a, _integers([1])), b, a)
        # Older opsets have Min and Max only for floats.
        return self.op("Where", self.op("Less" if kind == "least" else "Greater", a, b), a, b)


def _integers(dims: Iterable[Dim]) -> Array:
    return content_of(dims, ir.DataType.INT64)

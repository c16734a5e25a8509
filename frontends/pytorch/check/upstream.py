"""Operands with a past, for the rules that look behind what they match."""

import math
from collections.abc import Callable
from typing import Any

import torch

from rewrite_engine.ir.terms import Value
from rewrite_engine.language.patterns import Var

from ..ops import schemas
from .arguments import ArgumentSource, Sizes
from .running import Computed, computed

aten = torch.ops.aten


def _call(op: Any, *args: Any) -> Computed:
    arguments = schemas.bind(schemas.parameters(op), args, {})
    assert arguments is not None
    return computed(op, arguments)


def _sizes(x: Value) -> Sizes:
    return x.shape  # type: ignore[return-value]


class UpstreamSource(ArgumentSource):
    """An op's first tensor comes of a few ops that move data, or of a product."""

    joined_axis: int | None = None

    def argument(self, op: str, name: str, kind: str, variable: Var | None = None) -> Any:
        if kind == "List[Tensor]":
            x = self._past(self.random.randrange(3))
            parts = self._tiles(x) if self.chance(0.7) else [x, self._beside(x, 0)]
            self.operands += map(_sizes, parts)
            self.joined_axis = self.random.randrange(max(parts[0].rank, 1))
            return tuple(parts)
        if kind == "Tensor" and not self.operands:
            x = self._past(self.random.randint(1, 4))
            self.operands[:] = [_sizes(x)]
            return x
        if kind == "Tensor" and name == "index" and len(self.operands) == 1:
            return self._index(min(self.operands[0], default=1))
        if name == "dim" and self.joined_axis is not None:
            return self.joined_axis
        return super().argument(op, name, kind, variable)

    def _fresh(self, shape: Sizes, is_constant: bool = False) -> Value:
        x = self.leaf(shape, self.style.dtype, is_constant)
        self.operands.pop()
        return x

    def _past(self, steps: int) -> Value:
        rank = max(self.style.rank, 1)
        x = self._fresh(tuple([2 * size for size in self._fresh_shape(min(rank, 4))]))
        choices: list[Callable[[Value], Value]] = [self._sliced, self._viewed, self._permuted]
        choices += [self._joined, self._gathered, self._weighed, self._weighed]
        for _ in range(steps):
            x = self.random.choice(choices)(x)
        return x

    def _sliced(self, x: Value) -> Value:
        axis, step = self.random.randrange(x.rank), self.random.choice([1, 1, 2])
        start = self.random.choice([0, 1, _sizes(x)[axis] // 2])
        return _call(aten.slice.Tensor, x, axis, start, self.random.choice([None, -1]), step)

    def _viewed(self, x: Value) -> Value:
        return _call(aten.view.default, x, tuple(self._reshaped(_sizes(x))))

    def _permuted(self, x: Value) -> Value:
        return _call(aten.permute.default, x, tuple(self._permutation(_sizes(x))))

    def _beside(self, x: Value, axis: int) -> Value:
        shape = list(_sizes(x))
        shape[axis] = self.random.choice([shape[axis], self._extent()])
        return self._fresh(tuple(shape))

    def _joined(self, x: Value) -> Value:
        axis = self.random.randrange(x.rank)
        parts = self.random.sample([x, self._beside(x, axis)], 2)
        return _call(aten.cat.default, tuple(parts), axis)

    def _index(self, size: int) -> Value:
        """Now and then one that does nothing."""
        index = self.leaf((size,), "int64", True)
        self.operands.pop()
        index.data = torch.arange(size) if self.chance(0.3) else index.data % max(size, 1)
        return index

    def _gathered(self, x: Value) -> Value:
        axis = self.random.randrange(x.rank)
        return _call(aten.index_select.default, x, axis, self._index(_sizes(x)[axis]))

    def _weighed(self, x: Value) -> Value:
        outputs, shape = 2 * self._extent(), _sizes(x)
        bias = self._fresh((outputs,), True)
        if x.rank == 4 and self.chance(0.5):
            y = _call(aten.conv2d.default, x, self._fresh((outputs, shape[1], 1, 1), True), bias)
        else:
            y = _call(aten.linear.default, x, self._fresh((outputs, shape[-1]), True), bias)
        return _call(aten.relu.default, y) if self.chance(0.3) else y

    def _tiles(self, x: Value) -> list[Value]:
        """Its halves, or its even and odd positions, along an axis or two; mostly in order."""
        parts = [x]
        for axis in self.random.sample(range(x.rank), min(x.rank, self.random.choice([1, 1, 2]))):
            half = math.ceil(_sizes(x)[axis] / 2)
            cuts: Any = self.random.choice(
                [[(0, half, 1), (half, None, 1)], [(0, None, 2), (1, None, 2)]]
            )
            parts = [_call(aten.slice.Tensor, part, axis, *cut) for cut in cuts for part in parts]
        return self.random.sample(parts, len(parts)) if self.chance(0.2) else parts

"""Torch's sizes and types as the checker's."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rewrite_engine.checker.symbols import Symbols
from rewrite_engine.checker.tensors import Shape, Source, Tensor, whole

from .calls import Kind

_EXACT = (operator.add, operator.sub, operator.mul, operator.neg, operator.pow)
_KINDS: dict[Any, str] = {operator.floordiv: "FloorDiv", operator.mod: "Mod"}
_KINDS |= {torch.sym_max: "Max", torch.sym_min: "Min"}
_SYNONYMS = {"CleanDiv": "FloorDiv", "PythonMod": "Mod"}


class Sizes:
    def __init__(self, symbols: Symbols, fixed: Mapping[Any, int]) -> None:
        """Torch's symbols that are `fixed` stand for these numbers, and others for any."""
        self._symbols = symbols
        self._numbers: dict[Any, int] = dict(fixed)
        self.differences: list[int] = []

    def number(self, size: Any) -> int:
        return size if type(size) is int else self._evaluated(size.node.expr)

    def shape(self, tensor: torch.Tensor) -> Shape:
        if not tensor._has_symbolic_sizes_strides:
            return tuple(tensor.shape)
        sizes = [self.number(size) for size in tensor.shape]
        self.differences += [size for size in sizes if size < 0]
        return tuple([size if size >= 0 else self._symbols.named(size) for size in sizes])

    def fresh(self, recorded: Any, name: str) -> Any:
        """A value like no other, of the type that was recorded."""
        if isinstance(recorded, torch.Tensor) and not recorded.is_nested:
            device = getattr(recorded, "fake_device", None) or recorded.device
            return whole(Source(name, Kind(recorded.dtype, device)), self.shape(recorded))
        if type(recorded) is Tensor:
            return whole(Source(name, recorded.source.kind), recorded.shape)
        if isinstance(recorded, list | tuple):
            return [self.fresh(item, f"{name}[{i}]") for i, item in enumerate(recorded)]
        if isinstance(recorded, torch.SymInt):
            return self.number(recorded)
        return whole(Source(name, None), ())

    def identify(self, recorded: Any, value: Any) -> None:
        """Each run on fake tensors gives new symbols to the sizes that depend on data."""
        if isinstance(recorded, torch.Tensor) and type(value) is Tensor and not recorded.is_nested:
            recorded, value = recorded.shape, list(value.shape)
        if isinstance(recorded, list | tuple) and type(value) is list:
            for pair in zip(recorded, value, strict=False):
                self.identify(*pair)
        elif isinstance(recorded, torch.SymInt) and recorded.node.expr.is_Symbol:
            self._numbers.setdefault(recorded.node.expr, value)

    def applied(self, function: Any, sizes: Sequence[int]) -> int | None:
        if function in _EXACT:
            return self._symbols.resolved(int(function(*sizes)))
        return self._function(_KINDS[function], sizes) if function in _KINDS else None

    def _evaluated(self, expression: Any) -> int:
        if expression not in self._numbers:
            self._numbers[expression] = self._symbols.resolved(self._worked_out(expression))
        return self._numbers[expression]

    def _worked_out(self, expression: Any) -> int:
        kind = _SYNONYMS.get(name := type(expression).__name__, name)
        if expression.is_Integer:
            return int(expression)
        is_power = kind == "Pow" and expression.exp.is_Integer and expression.exp > 0
        is_whole = not any(part.is_Number and not part.is_Integer for part in expression.args)
        if not (is_whole and (is_power or kind in ("Add", "Mul", *_KINDS.values()))):
            return self._symbols.named(expression)
        parts = [*map(self._evaluated, expression.args)]
        if kind in ("Add", "Mul"):
            return sum(parts) if kind == "Add" else math.prod(parts)
        return int(parts[0] ** parts[1]) if is_power else self._function(kind, parts)

    def _function(self, kind: str, sizes: Sequence[int]) -> int:
        if kind in ("Max", "Min"):
            return self._symbols.chosen(kind, sizes)
        return self._symbols.resolved(self._symbols.divided(kind, *sizes))

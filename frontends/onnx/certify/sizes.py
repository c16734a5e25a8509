"""The sizes and types of ONNX's values as the checker's."""

import math
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from rewrite_engine.checker.symbols import Symbols
from rewrite_engine.checker.tensors import Malformed, Source, Tensor, whole
from rewrite_engine.ir.sizes import Size, Symbol

from ..shapes import symbols
from ..shapes.facts import Fact

_CHOICES = {"least": "Min", "greatest": "Max", "broadcast": "Broadcast"}
_GREATER_OF_TWO = ("", "Where", ""), ("", "Greater", "")


class Sizes:
    def __init__(self, own: Symbols, inferred: symbols.Symbols) -> None:
        self._symbols, self._formulas = own, inferred.formulas
        self._numbers: dict[Symbol, int] = {}

    def plain(self, value: Any) -> Any:
        """With a number for each symbolic size in it."""
        if type(value) is Size:
            return value.coefficient * math.prod(map(self._number, value.symbols))
        return tuple(map(self.plain, value)) if isinstance(value, tuple | list) else value

    def listed(self, value: Any, facts: Mapping[ir.Value, Fact]) -> tuple[int, ...]:
        """The elements of a list of sizes. The greater of 1 and a size is that size."""
        if (items := facts[value].items) is not None and None not in items:
            return tuple(map(self.plain, items))
        if (node := value.producer()).op_identifier() == ("", "Concat", ""):
            return sum([self.listed(part, facts) for part in node.inputs], ())
        test, *choices = node.inputs
        ops = node.op_identifier(), test.producer().op_identifier()
        one, (size,) = [self.listed(part, facts) for part in choices]
        compared = [self.listed(part, facts) for part in test.producer().inputs]
        if ops != _GREATER_OF_TWO or compared != [one, (size,)] or one != (1,) or size < 1:
            raise Malformed
        return (size,)

    def fresh(self, fact: Fact, name: str) -> Tensor:
        """A value like no other. One of unknown rank has no kind, and no op looks into it."""
        if fact.shape is None:
            return whole(Source(name, None), ())
        shape = [n if n >= 0 else self._symbols.named(n) for n in self.plain(fact.shape)]
        return whole(Source(name, fact.dtype), tuple(shape))

    def identify(self, fact: Fact, x: Tensor) -> None:
        """Each model has symbols of its own for the sizes that no formula gives."""
        for dim, size in zip(fact.shape or (), x.shape, strict=False):
            is_alone = type(dim) is Size and dim.coefficient == len(dim.symbols) == 1
            if is_alone and isinstance(dim, Size) and dim.symbols[0] not in self._formulas:
                self._numbers.setdefault(dim.symbols[0], size)

    def _number(self, symbol: Symbol) -> int:
        if symbol not in self._numbers:
            self._numbers[symbol] = self._worked_out(symbol)
        return self._numbers[symbol]

    def _worked_out(self, symbol: Symbol) -> int:
        if (formula := self._formulas.get(symbol)) is None:
            return self._symbols.named(symbol)
        parts: tuple[int, ...] = self.plain(formula.operands)
        if formula.kind in _CHOICES:
            return self._symbols.chosen(_CHOICES[formula.kind], parts)
        if formula.kind == "sum":
            return sum(parts)
        if min(parts) <= 0:
            return self._symbols.named((formula.kind, parts))
        return self._symbols.divided("FloorDiv", *parts)

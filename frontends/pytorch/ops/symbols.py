"""Torch's types and symbolic sizes as the engine's, and back."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._sympy.functions import FloorDiv

from rewrite_engine.ir.sizes import Dim, Size, Symbol
from rewrite_engine.ir.terms import Type

from .schemas import DTYPES

UNKNOWN = Type()

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}

Apply = Callable[[Callable[..., Any], Any, Any], Any]


class Source(NamedTuple):
    """A symbol is `(size - offset) / factor`, for an input's axis or an input that is a size."""

    node: fx.Node
    axis: int | None
    value: torch.SymInt
    factor: int
    offset: int

    @property
    def hint(self) -> int:
        size: Any = self.value.node.hint
        return (int(size) - self.offset) // self.factor


class Symbols:
    """The symbolic sizes of one graph. Only those that its inputs determine are known."""

    def __init__(self, inputs: Iterable[tuple[fx.Node, Any]], hints: Mapping[Any, int]) -> None:
        self._hints = hints
        self.sources: dict[Any, Source] = {}
        self._expressions: dict[Symbol, Any] = {}
        self._dims: dict[Any, Dim | None] = {}
        for node, value in inputs:
            if isinstance(value, torch.Tensor) and not value._has_symbolic_sizes_strides:
                continue
            is_dense = isinstance(value, torch.Tensor) and not value.is_nested
            for axis, size in enumerate(value.shape) if is_dense else [(None, value)]:
                if isinstance(size, torch.SymInt):
                    self._add_source(node, axis, size)

    def _add_source(self, node: fx.Node, axis: int | None, size: torch.SymInt) -> None:
        offset, term = size.node.expr.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        is_linear = symbol.is_Symbol and factor.is_Integer and size.node.hint is not None
        if is_linear and (
            symbol not in self.sources or self.sources[symbol].value.node.expr != symbol
        ):
            self.sources[symbol] = Source(node, axis, size, int(factor), int(offset))

    def dim(self, size: int | torch.SymInt) -> Dim | None:
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if expression not in self._dims:
            self._dims[expression] = self._factored(expression)
        return self._dims[expression]

    def _factored(self, expression: Any) -> Dim | None:
        expression = expression.replace(FloorDiv, _divided)
        if expression.is_Integer:
            return int(expression)
        if not self.is_computable(expression):
            return None
        coefficient, factors = sympy.factor(expression).as_coeff_mul()
        if (
            not coefficient.is_Integer
            or coefficient < 0
            or not all(map(self.is_computable, factors))
        ):
            coefficient, factors = 1, (expression,)
        hints = {symbol: source.hint for symbol, source in self.sources.items()}
        symbols = []
        for factor in factors:
            base, power = factor.as_base_exp()
            name = str(base) if base.is_Symbol else f"({base})"
            symbol = Symbol(name, max(int(base.subs(self._hints).subs(hints)), 0))
            self._expressions[symbol] = base
            symbols += [symbol] * int(power)
        return Size(int(coefficient), tuple(sorted(symbols)))

    def is_computable(self, expression: Any) -> bool:
        if expression.is_Integer or expression in self.sources:
            return True
        if expression.is_Pow and not (expression.exp.is_Integer and expression.exp > 0):
            return False
        is_known = expression.is_Pow or type(expression).__name__ in _FUNCTIONS
        return is_known and all(map(self.is_computable, expression.args))

    def type(self, value: Any) -> Type:
        if not is_plain_tensor(value):
            items = tuple(map(self.type, value)) if isinstance(value, (list, tuple)) else ()
            return Type(items=items) if items and all(item.dtype for item in items) else UNKNOWN
        device = value.fake_device if type(value) is FakeTensor else value.device
        if value._has_symbolic_sizes_strides:
            shape: tuple[Any, ...] = tuple(map(self.dim, value.shape))
            return UNKNOWN if None in shape else Type(shape, DTYPES[value.dtype], str(device))
        return _fixed_type(value.shape, value.dtype, device)

    def compute(self, dim: Dim, read: Callable[[Source], Any], apply: Apply) -> Any:
        """Works a size out from the inputs, which `read` gives, by operations that `apply` does."""
        if isinstance(dim, int):
            return dim
        factors = [self.evaluate(self._expressions[s], read, apply) for s in dim.symbols]
        return _fold(apply, operator.mul, factors + [dim.coefficient] * (dim.coefficient != 1))

    def evaluate(self, expression: Any, read: Callable[[Source], Any], apply: Apply) -> Any:
        if expression.is_Integer:
            return int(expression)
        if source := self.sources.get(expression):
            value = read(source)
            value = apply(operator.sub, value, source.offset) if source.offset else value
            return apply(operator.floordiv, value, source.factor) if source.factor != 1 else value
        parts = [self.evaluate(part, read, apply) for part in expression.args]
        if expression.is_Pow:
            return _fold(apply, operator.mul, parts[:1] * parts[1])
        return _fold(apply, _FUNCTIONS[type(expression).__name__], parts)

    def source_of(self, dim: Dim) -> Source | None:
        """Where a size that is just one symbol is read."""
        if isinstance(dim, int) or dim.coefficient != 1 or len(dim.symbols) != 1:
            return None
        return self.sources.get(self._expressions[dim.symbols[0]])

    def in_words(self, expression: Any) -> str:
        words = {str(s): f"{o.node.name}.size({o.axis})" for s, o in self.sources.items()}
        return re.sub(r"\w+", lambda m: words.get(m[0], m[0]), str(expression))

    def symint(self, dim: Dim) -> Any:
        return self.compute(dim, lambda source: source.value, lambda function, a, b: function(a, b))


@functools.lru_cache(maxsize=1 << 12)
def _fixed_type(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Type:
    return Type(tuple(shape), DTYPES[dtype], str(device))


def _divided(whole: Any, part: Any) -> Any:
    """Torch leaves `s * s // s` as it is."""
    exact = sympy.cancel(whole / part)
    return exact if sympy.denom(exact) == 1 else FloorDiv(whole, part)


def _fold(apply: Apply, function: Callable[..., Any], values: list[Any]) -> Any:
    return functools.reduce(lambda a, b: apply(function, a, b), values)


def is_plain_tensor(value: Any) -> bool:
    """Subclasses, and sparse, nested, quantized or lazily conjugated tensors, are not values."""
    return (
        type(value) in (FakeTensor, torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )

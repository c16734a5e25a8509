"""Arithmetic on sizes. The engine knows only products, so any other result is a new symbol.

Equal formulas give one symbol, and each symbol remembers how a graph can work it out.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from rewrite_engine.ir.sizes import Dim, Size, Symbol, hint, quotient

_Polynomial = dict[tuple[Symbol, ...], int]
_GUESS = 128
"""What a size is priced at when no example tells. The first axis is taken for a batch of one."""


class Formula(NamedTuple):
    kind: str
    """`sum`, `quotient` (rounded towards 0), `least`, `greatest` or `broadcast`."""
    operands: tuple[Dim, ...]


class Origin(NamedTuple):
    """The axis whose size a symbol without a formula is."""

    value: ir.Value
    axis: int


class Symbols:
    def __init__(self) -> None:
        self.origins: dict[Symbol, Origin] = {}
        self.formulas: dict[Symbol, Formula] = {}
        self._by_formula: dict[Formula, Symbol] = {}
        self._signed: set[Symbol] = set()
        """Those that may be negative."""
        self._names: set[str] = set()

    def new(self, origin: Origin, name: str = "", example: int | None = None) -> Size:
        guess = example or (_GUESS if origin.axis else 1)
        symbol = self._symbol(name or f"{origin.value.name}[{origin.axis}]", guess)
        self.origins[symbol] = origin
        return Size(1, (symbol,))

    def unknowns(self, dims: Iterable[Dim | None]) -> set[Symbol]:
        """The symbols without a formula on which the sizes depend."""
        found: set[Symbol] = set()
        seen = {symbol for dim in dims if isinstance(dim, Size) for symbol in dim.symbols}
        pending = list(seen)
        for symbol in pending:
            if (formula := self.formulas.get(symbol)) is None:
                found.add(symbol)
                continue
            inner = {s for dim in formula.operands if isinstance(dim, Size) for s in dim.symbols}
            pending += inner - seen
            seen |= inner
        return found

    def is_size(self, dim: Dim | None) -> bool:
        """Whether it is sure not to be negative."""
        if isinstance(dim, Size):
            return dim.coefficient > 0 and self._signed.isdisjoint(dim.symbols)
        return dim is not None and dim >= 0

    def as_size(self, dim: Dim) -> Dim:
        """That of an axis, and so not negative wherever the model runs."""
        if isinstance(dim, Size) and len(dim.symbols) == 1:
            self._signed.discard(dim.symbols[0])
        return dim

    def add(self, *dims: Dim) -> Dim:
        if len(present := [dim for dim in dims if dim != 0]) < 2:
            return present[0] if present else 0
        total: Counter[tuple[Symbol, ...]] = Counter()
        for dim in present:
            total.update(self._expanded(dim))
        terms = {symbols: total[symbols] for symbols in sorted(total) if total[symbols]}
        if len(terms) < 2:
            return next((_monomial(n, symbols) for symbols, n in terms.items()), 0)
        # A common factor stays outside, where a reshape can find it.
        shared = functools.reduce(Counter.__and__, map(Counter, terms))
        factor = math.gcd(*terms.values())
        rest = [_monomial(n // factor, (Counter(s) - shared).elements()) for s, n in terms.items()]
        inner = self._derived(Formula("sum", tuple(rest)), sum(map(hint, rest)))
        return _monomial(factor, shared.elements()) * inner

    def subtract(self, a: Dim, b: Dim) -> Dim:
        return self.add(a, b * -1)

    def divide(self, a: Dim, b: Dim) -> Dim:
        if (exact := quotient(a, b)) is not None:
            return exact
        if isinstance(a, int) and isinstance(b, int):
            return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return self._derived(Formula("quotient", (a, b)), hint(a) // (hint(b) or 1))

    def least(self, a: Dim, b: Dim) -> Dim:
        if order := self._ordered(a, b):
            return order[0]
        return self._derived(Formula("least", _sorted([a, b])), min(hint(a), hint(b)))

    def greatest(self, a: Dim, b: Dim) -> Dim:
        if order := self._ordered(a, b):
            return order[1]
        return self._derived(Formula("greatest", _sorted([a, b])), max(hint(a), hint(b)))

    def broadcast(self, dims: Iterable[Dim]) -> Dim:
        parts = {part for dim in dims for part in self._parts(dim, "broadcast") or [dim]} - {1}
        if static := [part for part in parts if isinstance(part, int)]:
            return static[0]
        # A table that is cut to a length has that length, or else the broadcast fails.
        parts -= {part for part in parts if self._is_cut_to(part, parts)}
        if len(parts) < 2:
            return parts.pop() if parts else 1
        return self._derived(Formula("broadcast", _sorted(parts)), max(map(hint, parts)))

    def _is_cut_to(self, dim: Dim, others: set[Dim]) -> bool:
        both = self._parts(dim, "least")
        return any(isinstance(n, int) and n > 1 for n in both) and not others.isdisjoint(both)

    def _parts(self, dim: Dim, kind: str) -> tuple[Dim, ...]:
        """The operands of a size that is one formula of this kind."""
        if isinstance(dim, int) or dim.coefficient != 1 or len(dim.symbols) != 1:
            return ()
        formula = self.formulas.get(dim.symbols[0])
        return formula.operands if formula and formula.kind == kind else ()

    def _ordered(self, a: Dim, b: Dim) -> tuple[Dim, Dim] | None:
        pairs = [(a, b), (b, a)]
        return next((p for p in pairs if self.is_size(self.subtract(p[1], p[0]))), None)

    def _expanded(self, dim: Dim) -> _Polynomial:
        if isinstance(dim, int):
            return {(): dim}
        terms: list[Dim] = [dim.coefficient]
        for symbol in dim.symbols:
            alone = Size(1, (symbol,))
            parts = self._parts(alone, "sum") or (alone,)
            terms = [term * part for term in terms for part in parts]
        total: Counter[tuple[Symbol, ...]] = Counter()
        for term in terms:
            total.update({term.symbols: term.coefficient} if isinstance(term, Size) else {(): term})
        return total

    def _derived(self, formula: Formula, guess: int) -> Size:
        if formula not in self._by_formula:
            operands = list(map(repr, formula.operands))
            text = f"{formula.kind}({', '.join(operands)})"
            symbol = self._symbol(text if len(text) < 60 else formula.kind, guess)
            self._by_formula[formula], self.formulas[symbol] = symbol, formula
            is_size = any if formula.kind == "greatest" else all
            if not is_size(map(self.is_size, formula.operands)):
                self._signed.add(symbol)
        return Size(1, (self._by_formula[formula],))

    def _symbol(self, name: str, guess: int) -> Symbol:
        """Ops are compared as they print, so no two symbols may print alike."""
        if name in self._names or not name[:1].isalpha() or "*" in name:
            name = f"<{name} #{len(self._names)}>"
        self._names.add(name)
        return Symbol(name, max(guess, 1))


def _monomial(coefficient: int, symbols: Iterable[Symbol]) -> Dim:
    ordered = tuple(sorted(symbols))
    return Size(coefficient, ordered) if ordered else coefficient


def _sorted(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    return tuple(sorted(dims, key=repr))

"""Following one element of a side of a rule back, through the ops that only move data."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.proofs import arithmetic
from rewrite_engine.proofs.broadcasts import index_within
from rewrite_engine.proofs.facts import Facts
from rewrite_engine.proofs.integers import polynomial, unknown_integer
from rewrite_engine.proofs.meanings import Element, Movement, Number, Reshape, Symmetry
from rewrite_engine.proofs.paths import Unprovable
from rewrite_engine.proofs.polynomials import Polynomial, below_zero, minus
from rewrite_engine.proofs.positions import Position, index_in
from rewrite_engine.proofs.solver import AT_LEAST_ZERO, Statement


class Meanings(Protocol):
    """What the terms of one instance mean."""

    facts: Facts

    def resolve(self, value: Value) -> Value:
        """From a value as a rule sees it to the one in the instance."""

    def movements(self, term: Term) -> list[Movement] | None:
        """One for each result, if the op only moves data."""

    def symmetry(self, term: Term) -> Symmetry: ...

    def on_integers(self, term: Term) -> Callable[..., Any] | None:
        """What a pointwise op does to indices, from its arguments by name."""


class Origin(NamedTuple):
    """An element of an input, or of a result of an op that computes."""

    value: Value
    result: int
    position: Position

    @property
    def shape(self) -> tuple[Any, ...]:
        return (self.value.type.items or [self.value.type])[self.result].shape


class Differ(Exception):
    """The sides may differ: wherever the statement holds, or else anywhere on this path."""

    def __init__(self, reason: str, statement: Statement | None = None) -> None:
        self.reason, self.statement = reason, statement


class Reader:
    """The pattern runs, so its indices are in range. The output's must be shown to be."""

    def __init__(self, meanings: Meanings, other: "Reader | None" = None) -> None:
        self.meanings, self.facts = meanings, meanings.facts
        self._is_pattern = other is None
        self.indices: list[tuple[Value, Polynomial, Any]] = other.indices if other else []
        """Those that have been read from inputs, each with the offset at which it lies."""

    def origin(self, value: Value, position: Position) -> Origin | Number:
        while True:
            value, result = self.whole(value)
            movements = self.meanings.movements(value) if isinstance(value, Term) else None
            if movements is None:
                return Origin(value, result, position)
            if isinstance(movement := movements[result], Reshape):
                value = movement.operand
                continue
            source = movement.source(index_in(self.facts, position, movement.shape), self._lookup)
            if isinstance(source, Number):
                return source
            value, position = source.value, Position(source.value.shape, source.at)

    def whole(self, value: Value) -> tuple[Value, int]:
        """An op, and which of its results the value is."""
        value = self.meanings.resolve(value)
        if isinstance(value, Term) and value.name == "getitem":
            return self.meanings.resolve(value.operands[0]), value["index"]
        return value, 0

    def _lookup(self, element: Element, low: Any, end: Any) -> Any:
        number = self._integer(element.value, Position(element.value.shape, element.at))
        for room in map(polynomial, (number - low, end - 1 - number)):
            if self._is_pattern:
                self.facts.assume_at_least_zero(room)
            elif not self.facts.path.recall(arithmetic.is_surely_at_least_zero, self.facts, room):
                raise Differ(
                    "an index is out of range", Statement(AT_LEAST_ZERO, (below_zero(room),))
                )
        return number

    def _integer(self, value: Value, position: Position) -> Any:
        origin = self.origin(value, position)
        if isinstance(origin, Number):
            return origin.value
        if isinstance(term := origin.value, Term):
            return self._computed(term, origin.position)
        if term.type.number is not None:
            return term.type.number
        offset = origin.position.offset
        for leaf, known, number in self.indices:
            if leaf is term and arithmetic.is_surely_zero(self.facts, minus(offset, known), False):
                return number
        self.indices.append((term, offset, unknown_integer(self.facts)))
        self.facts.positions.add(len(self.facts.low) - 1)
        return self.indices[-1][2]

    def _computed(self, term: Term, position: Position) -> Any:
        if (function := self.meanings.on_integers(term)) is None:
            raise Unprovable(f"it takes indices from `{term.name}`, which has no meaning given")
        at, numbers = index_in(self.facts, position, term.shape), []
        for operand in term.operands:
            own = index_within(operand.shape, term.shape, at)
            numbers.append(self._integer(operand, Position(operand.shape, own)))
        return function(**term.op.arguments(numbers))

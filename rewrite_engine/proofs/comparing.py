"""Showing that two values have the same element at every index."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.layouts.spelling import PERMUTE, VIEW
from rewrite_engine.proofs import arithmetic
from rewrite_engine.proofs.integers import polynomial
from rewrite_engine.proofs.meanings import WRITTEN, Axes, Index, Number, Reshape, Symmetry
from rewrite_engine.proofs.paths import TooEarly
from rewrite_engine.proofs.polynomials import ONE, Polynomial, minus
from rewrite_engine.proofs.positions import Position, any_position, assume_filled, index_in
from rewrite_engine.proofs.reading import Differ, Meanings, Origin, Reader
from rewrite_engine.proofs.solver import NOT_ZERO, Statement
from rewrite_engine.proofs.unknowns import is_surely_same

_OTHER_ELEMENT = "the sides read different elements"


class _Enough(Exception):
    """The path has taken a tensor not to be empty. Another path sees to all that comes after it."""


class _Call(NamedTuple):
    """One element of the result of an op that computes."""

    term: Term
    symmetry: Symmetry
    result: Axes
    origin: Origin


class _Pairing(NamedTuple):
    """How the right's call may be the left's in another layout."""

    axes: dict[int, int]
    """For each labelled axis of the left, the right's."""
    pooled: Sequence[int]
    """The right's, in the order in which they list the left's elements."""
    operands: Sequence[int]
    reorders: dict[str, tuple[int, int]]
    """For features that come in another order: an operand and an axis that show in which."""


class Comparison:
    """Its methods raise `Differ` unless the two are equal."""

    def __init__(self, meanings: Meanings) -> None:
        self._meanings, self._facts = meanings, meanings.facts
        self._left = Reader(meanings)
        self._right = Reader(meanings, self._left)
        self._asks_solver = True
        self._is_trying = False
        """Whether another pairing is tried if this one fails."""
        self.indices = self._left.indices

    def everywhere(self, left: Value, right: Value) -> None:
        """For two tensors of one shape. It ends the path, on which they are then not empty."""
        if all(map(polynomial, left.shape)):
            assume_filled(self._facts, left.shape)
            position = any_position(self._facts, self._finest_shape(left))
            with contextlib.suppress(_Enough):
                self._elements(left, position, right, position)

    def _finest_shape(self, value: Value) -> tuple[Any, ...]:
        """Positions are best counted in the shape in which the first op needs them."""
        term, result = self._left.whole(value)
        movements = self._meanings.movements(term) if isinstance(term, Term) else None
        if movements and isinstance(movement := movements[result], Reshape):
            return self._finest_shape(movement.operand)
        return value.shape

    def _elements(self, left: Value, here: Position, right: Value, there: Position) -> None:
        a, b = self._left.origin(left, here), self._right.origin(right, there)
        if isinstance(a, Number) and isinstance(b, Number):
            if a.value is not b.value and a.value != b.value:
                raise Differ("the sides fill in different numbers")
        elif isinstance(a, Number) or isinstance(b, Number):
            raise Differ(_why(a, b))
        elif isinstance(a.value, Term) and isinstance(b.value, Term):
            self._calls(a.value, a, b.value, b)
        elif a.value is b.value:
            self._same_place(a.shape, a.position, b.position)
        else:
            raise Differ(_why(a, b))

    def _same_place(self, shape: tuple[Any, ...], here: Position, there: Position) -> None:
        if not arithmetic.spelled_out(self._facts, minus(here.offset, there.offset)):
            return
        shape = here.shape if here.is_in(there.shape) else shape
        indices = index_in(self._facts, here, shape), index_in(self._facts, there, shape)
        for size, a, b in zip(shape, *indices, strict=True):
            self._same_digit(a, b, size)

    def _same_digit(self, a: Any, b: Any, size: Any) -> None:
        """Both lie in `range(size)`, so that they cannot be a multiple of it apart."""
        gap = minus(polynomial(a), polynomial(b))
        if gap and not arithmetic.is_surely_multiple(self._facts, gap, polynomial(size)):
            self._zero(gap, _OTHER_ELEMENT)

    def _zero(self, gap: Polynomial, reason: str) -> None:
        facts = self._facts
        if gap and not facts.path.recall(arithmetic.is_surely_zero, facts, gap, self._asks_solver):
            raise Differ(reason, Statement(NOT_ZERO, (gap,)))

    def _same_size(self, a: Any, b: Any) -> None:
        self._zero(minus(polynomial(a), polynomial(b)), "an op acts on axes of other sizes")

    def _calls(self, left: Term, a: Origin, right: Term, b: Origin) -> None:
        first, second = self._meanings.symmetry(left), self._meanings.symmetry(right)
        is_alike = a.result == b.result and len(left.operands) == len(right.operands)
        if not is_alike or not is_surely_same(first.key, second.key):
            raise Differ(_why(a, b))
        here, there = first.results[a.result], second.results[b.result]
        if here is None or there is None:
            if any(map(self._is_other_value, left.operands, right.operands)):
                raise Differ(_why(a, b))
            self._same_place(a.shape, a.position, b.position)
            return
        calls = _Call(left, first, here, a), _Call(right, second, there, b)
        pairings = [*itertools.islice(self._pairings(*calls), self._facts.is_rough or None)]
        if not pairings:
            raise Differ(_why(a, b))
        if len(pairings) == 1:
            self._paired(*calls, pairings[0])
        elif not any(self._fits(*calls, p, asks) for asks in (False, True) for p in pairings):
            raise Differ(_why(a, b))

    def _fits(self, a: _Call, b: _Call, pairing: _Pairing, asks_solver: bool) -> bool:
        """One pairing must serve for all the elements that the call reads."""
        facts = self._facts
        before = self._asks_solver, self._is_trying, facts.first_universal
        self._asks_solver &= asks_solver
        self._is_trying = True
        free = set(a.result.shared) - {None} - a.symmetry.labels.keys()
        if any(axis not in free for own in a.symmetry.operands for axis in _shared(own)):
            facts.first_universal = min(facts.first_universal, len(facts.low))
        try:
            self._paired(a, b, pairing)
        except (Differ, TooEarly):
            return False
        finally:
            self._asks_solver, self._is_trying, facts.first_universal = before
        return True

    def _pairings(self, a: _Call, b: _Call) -> Iterator[_Pairing]:
        left, right = a.symmetry, b.symmetry
        if len(left.labels) != len(right.labels) or bool(left.pooled) != bool(right.pooled):
            return
        places = range(len(left.operands))
        orders = [places, *[[1, 0, *places[2:]]] * (left.commutes and len(places) > 1)]
        partners = [
            [axis for axis, other in right.labels.items() if is_surely_same(label, other)]
            for label in left.labels.values()
        ]
        shown: dict[str, list[tuple[int, int] | None]] = {}
        for place, axes in enumerate(right.operands):
            for axis, name in axes.features.items() if axes else ():
                if self._is_rearranged(a.term.operands[place], b.term.operands[place]):
                    shown.setdefault(name, [None]).append((place, axis))
        for axes_, pooled, order, reorders in itertools.product(
            [own for own in itertools.product(*partners) if len({*own}) == len(own)],
            itertools.permutations(right.pooled),
            orders,
            itertools.product(*shown.values()),
        ):
            by_name = {name: own for name, own in zip(shown, reorders, strict=True) if own}
            yield _Pairing(dict(zip(left.labels, axes_, strict=True)), pooled, order, by_name)

    def _is_rearranged(self, left: Value, right: Value) -> bool:
        """Whether `right` is views and permutes of `left`, which is an input."""
        left, right = self._meanings.resolve(left), self._meanings.resolve(right)
        return not isinstance(left, Term) and right is not left and self._base(right) is left

    def _is_other_value(self, left: Value, right: Value) -> bool:
        return self._base(left) is not self._base(right)

    def _base(self, value: Value) -> Value:
        value = self._meanings.resolve(value)
        is_layout = isinstance(value, Term) and value.name in (PERMUTE, VIEW)
        return self._base(value.operands[0]) if is_layout and isinstance(value, Term) else value

    def _paired(self, a: _Call, b: _Call, pairing: _Pairing) -> None:
        at = [index_in(self._facts, c.origin.position, c.origin.shape) for c in (a, b)]
        sizes = a.origin.shape, b.origin.shape
        for here, there in self._matched_axes(a.result, b.result, pairing, *sizes):
            if here is not None and there is not None and not _are_alike(a, here):
                place = self._reordered(a, b, pairing, a.result, here, sizes[0], at[1][there])
                self._same_digit(at[0][here], place, sizes[0][here])
        slices = [_slice(call, own) for call, own in zip((a, b), at, strict=True)]
        for place, other in enumerate(pairing.operands):
            self._operands(a, b, pairing, (place, other), slices)

    def _matched_axes(
        self, left: Axes, right: Axes, pairing: _Pairing, *shapes: tuple[Any, ...]
    ) -> list[tuple[int | None, int | None]]:
        """Of two tensors: those that the op takes whole. A missing one has size 1."""
        own = [[i for i, axis in enumerate(side.shared) if axis is None] for side in (left, right)]
        if len(own[0]) != len(own[1]):
            raise Differ("an op takes tensors of other ranks")
        pairs: list[tuple[int | None, int | None]] = [*zip(*own, strict=True)]
        pairs += [(_find(left, axis), _find(right, other)) for axis, other in pairing.axes.items()]
        for pair in pairs:
            self._same_size(*[1 if i is None else s[i] for i, s in zip(pair, shapes, strict=True)])
        return pairs

    def _operands(
        self,
        a: _Call,
        b: _Call,
        pairing: _Pairing,
        places: tuple[int, int],
        slices: Sequence[dict[int | None, Any]],
    ) -> None:
        x, y = a.term.operands[places[0]], b.term.operands[places[1]]
        left, right = a.symmetry.operands[places[0]], b.symmetry.operands[places[1]]
        if left is None or right is None:
            is_same = self._meanings.resolve(x) is self._meanings.resolve(y)
            if not is_same or WRITTEN in pairing.reorders:
                raise Differ(_OTHER_ELEMENT)
            return
        pairs = self._matched_axes(left, right, pairing, x.shape, y.shape)
        pooled = [
            [i for axis in order if (i := _find(own, axis)) is not None]
            for own, order in ((left, a.symmetry.pooled), (right, pairing.pooled))
        ]
        lists = tuple([x.shape[i] for i in pooled[0]]), tuple([y.shape[i] for i in pooled[1]])
        self._same_size(*map(math.prod, lists))
        if not pairs and not any(pooled) and _is_aligned(a, x, left) and _is_aligned(b, y, right):
            self._elements(x, a.origin.position, y, b.origin.position)
            return
        for _ in self._if_filled(x.shape):
            at_x, at_y = _along_free_axes(x, left, slices[0]), _along_free_axes(y, right, slices[1])
            for here, there in pairs:
                if here is not None and there is not None:
                    (at_y[there],) = any_position(self._facts, (y.shape[there],)).at
                    at_x[here] = self._reordered(a, b, pairing, left, here, x.shape, at_y[there])
            item = any_position(self._facts, lists[0])
            for at, axes, shape in zip((at_x, at_y), pooled, lists, strict=True):
                for axis, place in zip(axes, index_in(self._facts, item, shape), strict=True):
                    at[axis] = place
            self._elements(x, Position(x.shape, at_x), y, Position(y.shape, at_y))

    def _if_filled(self, shape: tuple[Any, ...]) -> Iterator[None]:
        """One turn if a tensor has elements. The operands' cases add up, and do not multiply."""
        if self._is_trying or all(self._facts.least(polynomial(size)) > 0 for size in shape):
            yield from [None] * all(size != 0 for size in shape)
        elif self._facts.path.choose(2):
            assume_filled(self._facts, shape)
            yield
            raise _Enough

    def _reordered(
        self, a: _Call, b: _Call, pairing: _Pairing, axes: Axes, axis: int, shape: Index, place: Any
    ) -> Any:
        """Where the left has the feature that the right has at this place."""
        if (shown := pairing.reorders.get(axes.features.get(axis, ""))) is None or shape[axis] == 1:
            return place
        x, y = a.term.operands[shown[0]], b.term.operands[shown[0]]
        name = axes.features[axis]
        weight = a.symmetry.operands[shown[0]]
        own = [i for i, other in weight.features.items() if other == name] if weight else []
        if not own or any(size == 0 for size in x.shape):
            raise Differ(_OTHER_ELEMENT)
        self._same_size(shape[axis], y.shape[shown[1]])
        self._same_size(shape[axis], x.shape[own[0]])
        at = [place if i == shown[1] else 0 for i in range(y.rank)]
        origin = self._right.origin(y, Position(y.shape, at))
        assert isinstance(origin, Origin)
        # A rearrangement that keeps this line of elements on one line reorders that line.
        found = list(index_in(self._facts, origin.position, x.shape))
        place = found.pop(own[0])
        for other in found:
            self._zero(polynomial(other), _OTHER_ELEMENT)
        return place


def _find(axes: Axes, axis: int) -> int | None:
    return axes.shared.index(axis) if axis in axes.shared else None


def _are_alike(call: _Call, axis: int) -> bool:
    """Whether the result's axis has features that no operand tells apart, as with empty weights."""
    if (name := call.result.features.get(axis)) is None:
        return False
    for x, axes in zip(call.term.operands, call.symmetry.operands, strict=True):
        if axes is None:
            return False
        sizes = [polynomial(x.shape[own]) for own in axes.features if axes.features[own] == name]
        if any(size != ONE for size in sizes) and all(map(polynomial, x.shape)):
            return False
    return True


def _shared(axes: Axes | None) -> tuple[int | None, ...]:
    return axes.shared if axes else (None,)


def _slice(call: _Call, at: Index) -> dict[int | None, Any]:
    """By free axis: the size and the place."""
    taken = {None, *call.symmetry.labels, *call.symmetry.pooled}
    each = zip(call.result.shared, call.origin.shape, at, strict=True)
    return {axis: (size, place) for axis, size, place in each if axis not in taken}


def _is_aligned(call: _Call, x: Value, axes: Axes) -> bool:
    return axes.shared == call.result.shared and Position(x.shape, ()).is_in(call.origin.shape)


def _along_free_axes(x: Value, axes: Axes, free: dict[int | None, Any]) -> list[Any]:
    def place(axis: int | None, size: Any) -> Any:
        is_along = axis in free and polynomial(size) != ONE and size == free[axis][0]
        return free[axis][1] if is_along else 0

    return list(map(place, axes.shared, x.shape))


def _why(*origins: Origin | Number) -> str:
    values = [origin.value for origin in origins if isinstance(origin, Origin)]
    return resting_on(values) or _OTHER_ELEMENT


def resting_on(values: Iterable[Value]) -> str:
    """Why there is no proof, if that is for lack of a meaning of these ops."""
    names = dict.fromkeys(f"`{value.name}`" for value in values if isinstance(value, Term))
    if not names:
        return ""
    return f"it rests on what {' and '.join(names)} compute{'s' * (len(names) == 1)}"

"""Sizes that broadcast against each other. Which of them are 1 stays open until a rule asks."""

from collections.abc import Sequence
from typing import Any

from rewrite_engine.proofs.facts import Facts, Stretch
from rewrite_engine.proofs.integers import (
    are_equal,
    either,
    facts_of,
    integer,
    polynomial,
    unknown_integer,
)
from rewrite_engine.proofs.meanings import Index, require
from rewrite_engine.proofs.polynomials import ONE, Polynomial, minus, variables
from rewrite_engine.proofs.solver import ZERO, any_of

_DIFFER = "the sizes do not broadcast"


def common_size(firm: Sequence[Any], loose: Sequence[Any]) -> Any:
    """What all the `firm` sizes are, and each of the `loose` ones unless it is 1."""
    loose = [size for size in loose if polynomial(size) != ONE]
    facts, own = facts_of(*loose), [*map(_variable, loose)]
    if facts is None or len(loose) + len(firm) < 2:
        return _decided(firm, loose)
    known = None if firm or own[0] is None else facts.stretches.get(own[0])
    if known and known.givers == [*map(polynomial, loose)]:
        return integer(facts, facts.normal(known.whole))
    if not facts.is_assuming:
        return _decided(firm, loose)
    taken = {None, *facts.stretches}.union(*[variables(polynomial(size)) for size in firm])
    if len({*own} - taken) < len(own):
        return _decided(firm, loose)
    whole = _decided(firm, ()) if firm else unknown_integer(facts, 0)
    stretch = Stretch(polynomial(whole), [] if firm else [*map(polynomial, loose)])
    facts.stretches |= {variable: stretch for variable in own if variable is not None}
    for size in map(polynomial, loose):
        _remark(facts, size, [ONE, stretch.whole])
    if not firm:
        _remark(facts, stretch.whole, stretch.givers)

    def catch_up() -> None:
        if not all(is_stretched_to(size, whole) for size in loose):
            require(are_equal(_decided(firm, loose), whole), _DIFFER)

    facts.postponed.append(catch_up)
    return whole


def _remark(facts: Facts, size: Polynomial, options: Sequence[Polynomial]) -> None:
    facts.remarks.append(any_of(ZERO, [minus(size, option) for option in options]))


def _decided(firm: Sequence[Any], loose: Sequence[Any]) -> Any:
    known = [ONE, *map(polynomial, firm)]
    others = []
    for size in loose:
        if polynomial(size) not in known:
            known.append(polynomial(size))
            others.append(size)
    sizes = [*firm, *(others if len(others) == 1 and not firm else [n for n in others if n != 1])]
    require(all(are_equal(size, sizes[0]) for size in sizes), _DIFFER)
    return sizes[0] if sizes else 1


def _variable(size: Any) -> int | None:
    p = polynomial(size)
    monomial = next(iter(p), ())
    return monomial[0] if len(monomial) == 1 and p == {monomial: 1} else None


def is_stretched_to(size: Any, whole: Any) -> bool:
    """Whether the size is known to be `whole` or 1, and it is still open which."""
    if (facts := facts_of(size)) is None or (variable := _variable(size)) is None:
        return False
    stretch = facts.stretches.get(variable)
    return stretch is not None and facts.normal(stretch.whole) == polynomial(whole)


def index_within(shape: Sequence[Any], whole: Sequence[Any], at: Index) -> Index:
    """Where a tensor of this shape is read, once it is broadcast to `whole`."""
    first = len(whole) - len(shape)
    return [*map(_place_along, shape, whole[first:], at[first:])]


def _place_along(size: Any, whole: Any, place: Any) -> Any:
    if polynomial(size) == polynomial(whole):
        return place
    if is_stretched_to(size, whole):
        return either(size - 2, place, 0)
    return 0 if size == 1 else place

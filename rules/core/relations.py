"""miniKanren relations on permutations and axes. Any argument may be the unknown one."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kanren import eq
from unification import isvar, reify

from rewrite_engine.language.registry import register
from rewrite_engine.layouts.permutations import Permutation, compose, inverse

Goal = Callable[[Any], Iterator[Any]]


def _relation(arguments: tuple[Any, ...], rows: Callable[..., Iterable[tuple[Any, ...]]]) -> Goal:
    """Unifies the arguments with each row that `rows` offers, given those known by then."""

    def goal(state: Any) -> Iterator[Any]:
        now = tuple([tuple(a) if isinstance(a, list) else a for a in reify(arguments, state)])
        for row in rows(*[a if _is_known(a) else None for a in now]):
            yield from eq(now, row)(state)

    return goal


def _is_known(argument: Any) -> bool:
    return not any(map(isvar, argument if isinstance(argument, tuple) else (argument,)))


def _are_permutations(*known: Any) -> bool:
    return all(p is None or (isinstance(p, tuple) and set(p) == set(range(len(p)))) for p in known)


def _all_like(*known: Permutation | None) -> Iterable[Permutation]:
    rank = next((len(p) for p in known if p is not None), None)
    return () if rank is None else itertools.permutations(range(rank))


@register(relation=True)
def composed(p: Any, q: Any, r: Any) -> Goal:
    """Permuting by `p` and then by `q` is permuting by `r`. One known gives every pair."""

    def rows(p: Any, q: Any, r: Any) -> Iterator[tuple[Any, ...]]:
        if not _are_permutations(p, q, r):
            return
        if len({len(known) for known in (p, q, r) if known is not None}) != 1:
            return
        if p is None and q is not None and r is not None:
            p = compose(r, inverse(q))
        for first in _all_like(q, r) if p is None else [p]:
            if q is None and r is not None:
                yield first, compose(inverse(first), r), r
            else:
                for second in _all_like(first) if q is None else [q]:
                    yield first, second, compose(first, second)

    return _relation((p, q, r), rows)


@register(relation=True)
def inverses(p: Any, q: Any) -> Goal:
    """Each of `p` and `q` undoes the other."""

    def rows(p: Any, q: Any) -> list[tuple[Any, ...]]:
        if not _are_permutations(p, q):
            return []
        return [(p, inverse(p))] if p is not None else [] if q is None else [(inverse(q), q)]

    return _relation((p, q), rows)


@register(relation=True)
def moves_axis(p: Any, before: Any, after: Any) -> Goal:
    """Axis `before` of `x` is axis `after` of `permute(x, p)`. `p` must be known."""

    def rows(p: Any, *_: Any) -> list[tuple[Any, ...]]:
        return [(p, old, new) for new, old in enumerate(p or ())] if _are_permutations(p) else []

    return _relation((p, before, after), rows)

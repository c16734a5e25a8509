"""Sizes that only run time knows, as integers."""

import itertools
from collections.abc import Hashable, Sequence

LARGEST_STATIC = 1 << 63
Case = tuple[tuple[int, int], ...]
"""Symbolic sizes, each with what it is known to equal, in the order in which that was learnt."""
_PRIMES: list[int] = []


def primes() -> list[int]:
    """Those that stand for some symbol."""
    return _PRIMES[:]


def _prime(number: int) -> int:
    while len(_PRIMES) <= number:
        start = pow(3, 1000 + (known := len(_PRIMES)), 1 << 80) | 1 << 80 | 1
        prime = next(n for n in itertools.count(start, 2) if pow(2, n - 1, n) == 1)
        _PRIMES[known : known + 1] = [prime]
    return _PRIMES[number]


class Symbols:
    """Each is a prime far above any real size, so that only equal polynomials give one number."""

    def __init__(self, case: Case = ()) -> None:
        self.case = case
        self._numbers: dict[Hashable, int] = {}
        self._choices: dict[tuple[str, int], frozenset[int]] = {}

    def given(self, more: Case) -> "Symbols":
        """In a narrower case. A prime means the same in all cases."""
        narrower = Symbols(self.case + more)
        narrower._numbers = self._numbers
        return narrower

    def named(self, key: Hashable) -> int:
        return self.resolved(self._numbers.setdefault(key, _prime(len(self._numbers))))

    def resolved(self, size: int) -> int:
        for unknown, value in self.case:
            while size and size % unknown == 0:
                size = size // unknown * value
        return size

    def chosen(self, kind: str, sizes: Sequence[int]) -> int:
        """The `Min`, the `Max` or the `Broadcast` of sizes."""
        every = frozenset().union(*[self._choices.get((kind, n), [n]) for n in sizes])
        if len(every) == 1 or max(map(abs, every)) < LARGEST_STATIC:
            return min(every) if kind == "Min" else max(every)
        self._choices[kind, (found := self.named((kind, every)))] = every
        return found

    def divided(self, kind: str, a: int, b: int) -> int:
        """`FloorDiv` or `Mod`. What depends on a symbol is never taken for a static size."""
        if not b:
            return self.named((kind, a, b))
        exact = divmod(a, b)[kind == "Mod"]
        is_static = max(abs(a), abs(b)) < LARGEST_STATIC
        is_quotient = kind == "FloorDiv" and (abs(exact) >= LARGEST_STATIC or not a % b)
        return exact if is_static or is_quotient else self.named((kind, a, b))

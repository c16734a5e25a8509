"""Other contents for an instance's tensors: the values on which plausible rules break."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

import torch

from .running import Inputs, Leaf

HALF = torch.finfo(torch.float16)
SINGLE = torch.finfo(torch.float32)

# Where exp overflows float16 and float32, and where a square does.
_THRESHOLDS = (24.0, 192.0, 768.0, 2.0**66)


@dataclass(frozen=True)
class ValueKind:
    """A kind of value, and how to judge a rule on it."""

    name: str
    fill: Callable[["_Filler", Leaf], torch.Tensor]
    has_gradients: bool = False
    takes_integers: bool = False
    tests_range: bool = False
    """Whether it is meant to make a step overflow or underflow."""


@dataclass(frozen=True)
class Trial:
    """One run of an instance. A leaf that is not in `inputs` keeps its contents."""

    kind: ValueKind
    inputs: Inputs


class _Filler:
    """The contents of one trial's tensors, which share a size so that they can tie or cancel."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._size = random.choice(_THRESHOLDS)
        self._levels = random.choice([(1,), (1, 2), (-1, 1), (-2, -1, 1, 2)])
        self._sign = random.choice([-1, 1])

    def ties(self, leaf: Leaf) -> torch.Tensor:
        if leaf.data.is_floating_point():
            return self._drawn(leaf, self._levels)
        # An integer may be an index, so it stays among the values that it had.
        return self._drawn(leaf, leaf.data.flatten()[:2].tolist())

    def zeros(self, leaf: Leaf) -> torch.Tensor:
        return self._sprinkled(leaf, [0])

    def infinities(self, leaf: Leaf) -> torch.Tensor:
        signs = self._random.choice([(1,), (-1,), (1, -1)])
        return self._sprinkled(leaf, [sign * math.inf for sign in signs])

    def nans(self, leaf: Leaf) -> torch.Tensor:
        return self._sprinkled(leaf, [math.nan])

    def large(self, leaf: Leaf) -> torch.Tensor:
        return self._around(leaf, min(self._size, _range_of(leaf).max))

    def largest(self, leaf: Leaf) -> torch.Tensor:
        return self._around(leaf, _range_of(leaf).max)

    def cancelling(self, leaf: Leaf) -> torch.Tensor:
        """Each tensor's sum is out of range, and the next one's sum takes it back."""
        self._sign = -self._sign
        share = min(1.5 / leaf.data.numel(), 0.75)
        return torch.full_like(leaf.data, self._sign * share * _range_of(leaf).max)

    def tiny(self, leaf: Leaf) -> torch.Tensor:
        return self._around(leaf, 2 * _range_of(leaf).smallest_normal)

    def _around(self, leaf: Leaf, size: float) -> torch.Tensor:
        signs = self._random.choice([(1,), (-1,), (1, -1), (1, -1)])
        return self._drawn(leaf, [s * size * share for s in signs for share in (0.5, 0.75, 1)])

    def _drawn(self, leaf: Leaf, values: Sequence[float]) -> torch.Tensor:
        picks = torch.randint(len(values), leaf.data.shape, generator=generator(self._random))
        return torch.tensor(values, dtype=leaf.data.dtype).take(picks)

    def _sprinkled(self, leaf: Leaf, values: Sequence[float]) -> torch.Tensor:
        """In one element, in some or in all."""
        count = leaf.data.numel()
        places = torch.randperm(count, generator=generator(self._random)).view(leaf.data.shape)
        changed = self._random.choice([1, 1, count // 2 + 1, count])
        return torch.where(places < changed, self._drawn(leaf, values), leaf.data)


ORDINARY = ValueKind("ordinary values", lambda _, leaf: leaf.data, has_gradients=True)
INFINITIES = ValueKind("infinities", _Filler.infinities)
NANS = ValueKind("NaN", _Filler.nans)
KINDS = (
    ORDINARY,
    ValueKind("ties", _Filler.ties, has_gradients=True, takes_integers=True),
    ValueKind("zeros", _Filler.zeros, has_gradients=True, takes_integers=True),
    INFINITIES,
    NANS,
    ValueKind("large values", _Filler.large, tests_range=True),
    ValueKind("values near the type's limit", _Filler.largest, tests_range=True),
    ValueKind("large values that cancel", _Filler.cancelling, tests_range=True),
    ValueKind("tiny values", _Filler.tiny, tests_range=True),
)


def generator(random: Random) -> torch.Generator:
    return torch.Generator().manual_seed(random.getrandbits(32))


def trials(kinds: Sequence[ValueKind], leaves: Sequence[Leaf], random: Random) -> Iterator[Trial]:
    """One of each kind that has a tensor to fill."""
    for kind in kinds:
        fitting = [leaf for leaf in leaves if _takes(leaf, kind)]
        if not fitting:
            continue
        # With every tensor extreme, the pattern itself often has no finite result to compare.
        count = random.choice([len(fitting), random.randint(1, len(fitting))])
        filler = _Filler(random)
        yield Trial(kind, {leaf: kind.fill(filler, leaf) for leaf in random.sample(fitting, count)})


def _takes(leaf: Leaf, kind: ValueKind) -> bool:
    # The rule may have read a constant of rank 0, and the match holds for that number only.
    is_free = leaf.type.number is None and leaf.data.numel() > 0
    return is_free and (kind.takes_integers or leaf.data.is_floating_point())


def _range_of(leaf: Leaf) -> torch.finfo:
    """float64 must have room left to be the judge. No trained weight is near float32's limits."""
    ranges = [torch.finfo(leaf.data.dtype), HALF if leaf.constant else SINGLE]
    return min(ranges, key=lambda limits: limits.max)

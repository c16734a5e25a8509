"""Layouts in which two calls of an op may have the same operands. Each guess is then checked."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from rewrite_engine.checker.forms import Frame, Layout, Shuffle
from rewrite_engine.checker.pieces import element
from rewrite_engine.checker.symbols import primes
from rewrite_engine.checker.tensors import Digits, address, by_axis, merged

_MOST_STEPS = 2000
_LARGEST_TRIED = 1 << 12


def guesses(old: Frame, new: Frame) -> Iterator[tuple[Layout, Layout]]:
    if (first := _by_strides(old)) and (second := _by_strides(new)):
        yield first, second
    sources = [x.source for frame in (old, new) for x in frame.operands]
    if not any(source.joint for source in sources):
        return
    tags, (free, mixed, *_) = [*old.form.ordered.values()], old.operands[0].shape
    as_it_is = Layout(Shuffle((free,), [0]), Shuffle((mixed,), [0]), range(len(tags)))
    runs = [[*run] for _, run in itertools.groupby(range(len(tags)), tags.__getitem__)]
    for one in _by_elements(old, new, 0):
        for other in _by_elements(old, new, 1):
            for axes in itertools.product(*map(itertools.permutations, runs)):
                yield Layout(one, other, sum(axes, ())), as_it_is


def joint_digits(axes: Sequence[Digits]) -> list[tuple[int, list[int]]] | None:
    """Of one axis in several tensors: digits that fit them all, each with its stride in each."""
    ends = {math.prod([n for n, _ in own[i:]]) for own in axes for i in range(len(own))}
    bounds = [*itertools.pairwise(sorted(ends | {1}))][::-1]
    if 0 in ends or any(high % low for low, high in bounds):
        return None
    return [(high // low, [address(own, low) for own in axes]) for low, high in bounds]


def _by_strides(frame: Frame) -> Layout | None:
    """Where the maps are affine, all layouts of a call come to one if the digits are sorted."""
    axes = [own for x in frame.operands if (own := by_axis(x.digits, x.shape))]
    shuffles = []
    for group in (0, 1):
        size = frame.operands[0].shape[group]
        digits = joint_digits([own[group] for own in axes if own[group][:1] != ((size, 0),)])
        digits = digits or [(size, [])]
        order = sorted(range(len(digits)), key=lambda i: digits[i][1], reverse=True)
        shuffles.append(Shuffle(tuple([extent for extent, _ in digits]), order))
    tags = [*frame.form.ordered.values()]
    keys = [(tag, [merged(own[2 + i]) for own in axes]) for i, tag in enumerate(tags)]
    return Layout(shuffles[0], shuffles[1], sorted(range(len(tags)), key=keys.__getitem__))


def _by_elements(old: Frame, new: Frame, group: int) -> Iterator[Shuffle]:
    """Matches the new call's digits, from the innermost, to the old one's by what they step to."""

    def probe(frame: Frame) -> Callable[[int], Hashable]:
        units = [(x, math.prod(x.shape[group + 1 :])) for x in frame.operands if 0 not in x.shape]
        return lambda position: tuple([element(x, position * unit) for x, unit in units])

    size, was, now = old.operands[0].shape[group], probe(old), probe(new)
    factors = _factors([*new.sizes.values()], size)
    strides = defaultdict(list)
    divisors = {1}
    for prime in factors:
        divisors |= {divisor * prime for divisor in divisors}
    for divisor in sorted(divisors - {size}):
        strides[was(divisor)].append(divisor)
    pending: list[list[tuple[int, int]]] = [[]]
    seen = set()
    for _ in range(_MOST_STEPS):
        if not pending:
            return
        digits = pending.pop()
        done = math.prod([extent for extent, _ in digits])
        if done == size or not size:
            placed = sorted(digits, key=lambda digit: -digit[1]) if size else [(0, 1)]
            yield Shuffle(tuple([n for n, _ in placed]), [*map(placed.index, digits or placed)])
            continue
        for stride, prime in itertools.product(strides[now(done)][::-1], {*factors}):
            is_apart = all(stride % (n * s) == 0 or s % (prime * stride) == 0 for n, s in digits)
            if is_apart and size % (done * prime) == size % (stride * prime) == 0:
                more = merged([(prime, stride), *digits])
                last = done * prime - 1
                if more not in seen and now(last) == was(address(more, last)):
                    seen.add(more)
                    pending.append([*more])


def _factors(sizes: Sequence[int], whole: int) -> list[int]:
    """Of `whole`, which is a product of some of the `sizes`. A large one may be no prime."""
    found, large = list[int](), list[int]()
    for size in (*sizes, whole):
        for factor in itertools.chain(primes(), large, range(2, _LARGEST_TRIED)):
            if size < 2:
                break
            while size % factor == 0:
                size //= factor
                found.append(factor)
        large += [size] * (size > 1)
    factors = []
    for factor in sorted({*found, *large}):
        while whole and whole % factor == 0:
            whole //= factor
            factors.append(factor)
    return factors

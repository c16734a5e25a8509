"""A tensor as a source and an index map, and the ops that only change the map."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Digits = tuple[tuple[int, int], ...]
"""Extents and strides, from the outermost, as in the strided view of a flat array."""

_SERIALS = itertools.count()


class Source:
    """A flat array: an input, a weight, or the result of an op."""

    __slots__ = ("copies", "joint", "kind", "name", "serial")

    def __init__(self, name: str, kind: Hashable, joint: "Joint | None" = None) -> None:
        self.name, self.serial = name, next(_SERIALS)
        self.kind = kind
        """Its dtype, and whatever else of its type is no shape."""
        self.joint = joint
        """Where its elements come from, if it only holds those of other tensors."""
        self.copies: dict[tuple[int, Digits], Source] | None = None


class Tensor(NamedTuple):
    """Its elements in row-major order are those of the source at `offset` and along `digits`."""

    source: Source
    offset: int
    digits: Digits
    shape: Shape


class Joint(NamedTuple):
    """Parts of shape `[outer, count, inner]`, joined along the middle. `picks` are taken of it."""

    inner: int
    parts: Sequence[Tensor]
    counts: Sequence[int]
    picks: Any = None


class Malformed(ValueError):
    """An op does not fit its operands."""


_new = tuple.__new__


@functools.cache
def _nothing(kind: Hashable) -> Source:
    return Source("nothing", kind)


def whole(source: Source, shape: Shape) -> Tensor:
    """All empty tensors of one type are equal."""
    if not (size := math.prod(shape)):
        source = _nothing(source.kind)
    return _new(Tensor, (source, 0, ((size, 1),) if size > 1 else (), shape))


def strided(x: Tensor, offset: int, digits: Sequence[tuple[int, int]], shape: Shape) -> Tensor:
    if 0 in shape:
        return whole(x.source, shape)
    return _new(Tensor, (x.source, offset, merged(digits), shape))


def merged(digits: Sequence[tuple[int, int]]) -> Digits:
    """The one form of a map: no extent is 1, and no digit goes on where the next ends."""
    found: list[tuple[int, int]] = []
    for extent, stride in digits:
        if found and found[-1][1] == extent * stride:
            found[-1] = found[-1][0] * extent, stride
        elif extent != 1:
            found.append((extent, stride))
    return tuple(found)


def address(digits: Digits, position: Any) -> Any:
    """Of a position in the tensor, or of an array of them."""
    total = position * 0
    for extent, stride in reversed(digits):
        total, position = total + position % extent * stride, position // extent
    return total


@functools.lru_cache(maxsize=1 << 12)
def by_axis(digits: Digits, shape: Shape) -> tuple[Digits, ...] | None:
    """`None` if an axis ends within a digit that it does not divide."""
    if 0 in shape:
        return tuple([((size, 0),) for size in shape])
    left, axes = list(digits), []
    for size in reversed(shape):
        own: list[tuple[int, int]] = []
        while size > 1:
            extent, stride = left.pop()
            if size % extent and extent % size:
                return None
            if extent > size:
                left.append((extent // size, stride * size))
            own.insert(0, (min(extent, size), stride))
            size //= own[0][0]
        axes.append(tuple(own))
    return tuple(axes[::-1])


def copied(x: Tensor) -> Tensor:
    """The same elements as a source of their own, for an op whose map does not compose with x's."""
    copies = x.source.copies = x.source.copies or {}
    if (key := (x.offset, x.digits)) not in copies:
        joint = Joint(math.prod(x.shape), [x], [1])
        copies[key] = Source(f"a copy of {x.source.name}", x.source.kind, joint)
    return whole(copies[key], x.shape)


def axes_of(x: Tensor) -> tuple[Tensor, tuple[Digits, ...]]:
    """An equal tensor, and the digits of each of its axes."""
    if (axes := by_axis(x.digits, x.shape)) is None:
        return axes_of(copied(x))
    return x, axes


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    size = math.prod(x.shape)
    if shape and min(shape) < 0:
        known = [n for n in shape if n >= 0]
        if len(known) + 1 != len(shape) or -1 not in shape or 0 in known:
            raise Malformed
        shape = [size // math.prod(known) if n == -1 else n for n in shape]
    if math.prod(shape) != size:
        raise Malformed
    return _new(Tensor, (x.source, x.offset, x.digits, tuple(shape)))


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    if (found := _permuted(x.digits, x.shape, tuple(order))) is None:
        return permuted(copied(x), order)
    return _new(Tensor, (x.source, x.offset, *found))


@functools.lru_cache(maxsize=1 << 12)
def _permuted(digits: Digits, shape: Shape, order: Shape) -> tuple[Digits, Shape] | None:
    if sorted(order) != list(range(len(shape))):
        raise Malformed
    if (axes := by_axis(digits, shape)) is None:
        return None
    digits = () if 0 in shape else merged([digit for axis in order for digit in axes[axis]])
    return digits, tuple([shape[axis] for axis in order])


def rearranged(x: Tensor, pieces: Sequence[int], order: Sequence[int], shape: Shape) -> Tensor:
    return reshaped(permuted(reshaped(x, pieces), order), shape)


def expanded(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    x, axes = axes_of(reshaped(x, (1,) * (len(shape) - len(x.shape)) + x.shape))
    digits: list[tuple[int, int]] = []
    for own, size, wanted in zip(axes, x.shape, shape, strict=True):
        if size not in (1, wanted) or wanted < 0:
            raise Malformed
        digits += own if size == wanted else [(wanted, 0)]
    return strided(x, x.offset, digits, shape)


def repeated(x: Tensor, counts: Sequence[int]) -> Tensor:
    pairs = list(zip(counts, (1,) * (len(counts) - len(x.shape)) + x.shape, strict=True))
    spaced = reshaped(x, [n for _, size in pairs for n in (1, size)])
    return reshaped(expanded(spaced, sum(pairs, ())), [count * size for count, size in pairs])


def sliced(x: Tensor, axis: int, taken: range) -> Tensor:
    """`taken` goes upwards."""
    count = max(0, -((taken.start - taken.stop) // taken.step))  # `len` takes no symbolic size.
    if count == x.shape[axis]:
        return x
    x, axes = axes_of(x)
    (_, stride), *inner = axes[axis] or [(1, 0)]
    unit = math.prod([extent for extent, _ in inner])
    if inner and (taken.step > 1 or taken.start % unit or count % unit):
        return sliced(copied(x), axis, taken)
    own = [*axes[:axis], ((count // unit, stride * taken.step), *inner), *axes[axis + 1 :]]
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return strided(x, x.offset + taken.start // unit * stride, sum(own, ()), shape)


def joint_of(parts: Sequence[Tensor], axis: int, picks: Any = None) -> Joint:
    """For a concatenation, or for a gather from one part."""
    inner, counts = math.prod(parts[0].shape[axis + 1 :]), [x.shape[axis] for x in parts]
    common = math.gcd(*counts) if picks is None else 1
    return Joint(inner * common, parts, [count // common for count in counts], picks)

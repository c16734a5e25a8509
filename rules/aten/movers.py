"""The index map of each ATen op that only moves data: what a proof takes the op to mean.

Each function takes the op's arguments, gives its result's shape and where each element comes from,
and refuses what torch refuses. Sizes and parameters may be unknown integers.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rewrite_engine.ir.terms import Value
from rewrite_engine.layouts.spelling import permute, view
from rewrite_engine.proofs.broadcasts import common_size, index_within
from rewrite_engine.proofs.helpers import clamped
from rewrite_engine.proofs.integers import are_equal, are_ordered, either
from rewrite_engine.proofs.meanings import (
    LONGEST_LIST,
    MOVERS,
    Copies,
    Element,
    Index,
    ListTooLong,
    Lookup,
    Movement,
    Mover,
    Number,
    Reshape,
    require,
)

F = TypeVar("F", bound=Callable[..., Any])
Sizes = tuple[Any, ...]


def moves(*names: str, **domains: str) -> Callable[[F], F]:
    def add(meaning: F) -> F:
        MOVERS.update(dict.fromkeys(names, Mover(meaning, domains)))
        return meaning

    return add


def counted(axis: Any, rank: int) -> int:
    """A tensor of rank 0 takes 0 and -1, though it has no axis."""
    require(-max(rank, 1) <= axis < max(rank, 1), "no such axis")
    return int(axis) % max(rank, 1)


def put(items: Sequence[Any], axis: int, *new: Any) -> Sizes:
    return *items[:axis], *new, *items[axis + 1 :]


def axis_of(x: Value, axis: Any) -> tuple[int, Any]:
    """The axis counted from 0, and its size."""
    require(x.rank, "it takes no tensor of rank 0")
    return (axis := counted(axis, x.rank)), x.shape[axis]


def not_negative(*numbers: Any) -> None:
    require(all(are_ordered(0, number) for number in numbers), "a size is negative")


def same_shapes(first: Sizes, second: Sizes) -> None:
    require(len(first) == len(second) and all(map(are_equal, first, second)), "the sizes differ")


def _copies(x: Value, shape: Sizes, source: Callable[[Index], Index]) -> Copies:
    return Copies(shape, lambda at, _: Element(x, source(at)))


@moves("clone", "alias", "contiguous")
def _clone(self: Value, **_: Any) -> Movement:
    return Reshape(self.shape, self)


@moves("view", size="sizes")
def viewed(self: Value, size: Sizes) -> Movement:
    count: Any = math.prod(self.shape)
    if any(n == -1 for n in size):
        rest = math.prod(put(size, size.index(-1)))
        not_negative(*put(size, size.index(-1)))
        require(rest != 0, "the size of -1 could be any")
        size = put(size, size.index(-1), count // rest)
    not_negative(*size)
    require(are_equal(count, math.prod(size)), "the number of elements differs")
    return Reshape(size, self)


@moves("permute", dims="permutation")
def permuted(self: Value, dims: Sizes) -> Movement:
    order = [counted(axis, self.rank) for axis in dims]
    require(sorted(order) == list(range(self.rank)), "it is no permutation of the axes")
    shape = tuple([self.shape[axis] for axis in order])
    return _copies(self, shape, lambda at: [at[order.index(axis)] for axis in range(len(at))])


@moves("cortex_m::transpose", perm="permutation")
def _transpose(input: Value, perm: Sizes) -> Movement:
    return permuted(input, perm)


@moves("flip", dims="distinct axes")
def _flip(self: Value, dims: Sizes) -> Movement:
    axes = {counted(axis, self.rank) for axis in dims}
    require(len(axes) == len(dims), "an axis is named twice")
    sizes: Sizes = self.shape
    return _copies(
        self, sizes, lambda at: [sizes[a] - 1 - i if a in axes else i for a, i in enumerate(at)]
    )


@moves("roll", dims="axes", shifts="one for each of dims")
def _roll(self: Value, shifts: Any, dims: Any) -> Movement:
    shifts, dims = (own if isinstance(own, tuple) else (own,) for own in (shifts, dims))
    require(len(shifts) == max(len(dims), 1), "it takes a shift for each axis")
    axes = [axis_of(self, axis)[0] for axis in dims]
    sizes: Sizes = self.shape

    def source(at: Index) -> Index:
        at = list(at)
        if not axes:
            offset = sum([i * math.prod(sizes[a + 1 :]) for a, i in enumerate(at)]) - shifts[0]
            for axis in reversed(range(len(at))):
                offset, at[axis] = divmod(offset, sizes[axis])
        for axis in dict.fromkeys(axes):
            total = sum([shift for shift, own in zip(shifts, axes, strict=True) if own == axis])
            at[axis] = (at[axis] - total) % sizes[axis]
        return at

    return _copies(self, sizes, source)


def _part(x: Value, axis: int, start: Any, count: Any, step: Any = 1) -> Movement:
    shape = put(x.shape, axis, count)
    return _copies(x, shape, lambda at: put(at, axis, start + at[axis] * step))


@moves("slice")
def sliced(self: Value, dim: Any, start: Any, end: Any, step: Any) -> Movement:
    axis, size = axis_of(self, dim)
    require(are_ordered(1, step), "the step must be positive")
    start, end = clamped(start, 0, size), clamped(end, size, size)
    length = either(end - start, end - start, 0)
    return _part(self, axis, start, length if step == 1 else (length + step - 1) // step, step)


@moves("narrow", dim="axis", start="indices")
def _narrow(self: Value, dim: Any, start: Any, length: Any) -> Movement:
    axis, size = axis_of(self, dim)
    if isinstance(start, Value):
        require(not start.rank, "it starts at one number")
        not_negative(length, size - length)

        def source(at: Index, lookup: Lookup) -> Element:
            origin = size if lookup(number := Element(start, ()), -size, size + 1) < 0 else 0
            first = origin + lookup(number, -origin, size - length - origin + 1)
            return Element(self, put(at, axis, first + at[axis]))

        return Copies(put(self.shape, axis, length), source)
    require(are_ordered(-size, start), "it starts outside")
    start = either(start, start, start + size)
    require(are_ordered(0, length) and are_ordered(start + length, size), "it ends outside")
    return _part(self, axis, start, length)


@moves("select")
def _select(self: Value, dim: Any, index: Any) -> Movement:
    axis, size = axis_of(self, dim)
    require(are_ordered(-size, index) and are_ordered(index, size - 1), "no such index")
    index = either(index, index, index + size)
    return _copies(self, put(self.shape, axis), lambda at: (*at[:axis], index, *at[axis:]))


@moves("split_with_sizes", split_sizes="some sizes")
def _split_with_sizes(self: Value, split_sizes: Sizes, dim: Any) -> list[Movement]:
    axis, size = axis_of(self, dim)
    not_negative(*split_sizes)
    require(are_equal(sum(split_sizes), size), "the sizes do not add up")
    return [_part(self, axis, sum(split_sizes[:i]), n) for i, n in enumerate(split_sizes)]


@moves("split", split_size="some sizes")
def _split(self: Value, split_size: Any, dim: Any) -> list[Movement]:
    if isinstance(split_size, tuple):
        return _split_with_sizes(self, split_size, dim)
    size = axis_of(self, dim)[1]
    require(are_ordered(int(size != 0), split_size), "the size must be positive")
    sizes: list[Any] = []
    while size - sum(sizes) > split_size:
        sizes.append(_one_more(sizes, split_size))
    return _split_with_sizes(self, (*sizes, size - sum(sizes)), dim)


@moves("chunk")
def _chunk(self: Value, chunks: Any, dim: Any) -> list[Movement]:
    size, sizes = axis_of(self, dim)[1], list[Any]()
    require(are_ordered(1, chunks), "the count must be positive")
    while len(sizes) < chunks:
        sizes.append(_one_more(sizes, 0))
    if size == 0:
        return _split_with_sizes(self, tuple(sizes), dim)
    return _split(self, (size + len(sizes) - 1) // len(sizes), dim)


@moves("unbind")
def _unbind(self: Value, dim: Any) -> list[Movement]:
    size, parts = axis_of(self, dim)[1], list[Movement]()
    while len(parts) < size:
        parts.append(_one_more(parts, _select(self, dim, len(parts))))
    return parts


def _one_more(results: Sequence[Any], item: Any) -> Any:
    if len(results) == LONGEST_LIST:
        raise ListTooLong
    return item


@moves("cat", "concat", "concatenate")
def _cat(tensors: Sequence[Value], dim: Any) -> Movement:
    require(tensors, "it takes a tensor or more")
    axis, first = axis_of(tensors[0], dim)[0], tensors[0].shape
    for part in tensors[1:]:
        require(part.rank == len(first), "the ranks differ")
        same_shapes(put(first, axis), put(part.shape, axis))

    def source(at: Index, _: Lookup) -> Element:
        place = at[axis]
        for part in tensors[:-1]:
            if place < part.shape[axis]:
                return Element(part, put(at, axis, place))
            place -= part.shape[axis]
        return Element(tensors[-1], put(at, axis, place))

    lengths: list[Any] = [part.shape[axis] for part in tensors]
    return Copies(put(first, axis, sum(lengths)), source)


@moves("stack", dim="new axis")
def _stack(tensors: Sequence[Value], dim: Any) -> Movement:
    require(tensors, "it takes a tensor or more")
    first = tensors[0].shape
    axis = counted(dim, len(first) + 1)
    for part in tensors[1:]:
        same_shapes(first, part.shape)
    shape = *first[:axis], len(tensors), *first[axis:]
    return Copies(shape, lambda at, _: Element(tensors[at[axis]], put(at, axis)))


@moves("constant_pad_nd", pad="pairs")
def padded(self: Value, pad: Sizes, value: Any) -> Movement:
    require(len(pad) % 2 == 0 and len(pad) <= 2 * self.rank, "it takes a pair for an axis")
    pairs = [(0, 0)] * (self.rank - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    sizes: Sizes = self.shape
    for size, (before, after) in zip(sizes, pairs, strict=True):
        # What a negative amount crops must be there.
        not_negative(size + before, size + after, size + before + after)

    def source(at: Index, _: Lookup) -> Element | Number:
        inner = [place - before for place, (before, _) in zip(at, pairs, strict=True)]
        is_inside = all(0 <= place < size for place, size in zip(inner, sizes, strict=True))
        return Element(self, inner) if is_inside else Number(value)

    return Copies(tuple([n + sum(pair) for n, pair in zip(sizes, pairs, strict=True)]), source)


@moves("expand", size="sizes")
def expanded(self: Value, size: Sizes, **_: Any) -> Movement:
    require((new := len(size) - self.rank) >= 0, "it cannot lose axes")
    kept = [old if n == -1 else n for old, n in zip(self.shape, size[new:], strict=True)]
    not_negative(*size[:new], *kept)
    stays = [old != 1 for old in self.shape]
    same_shapes(
        *(tuple([n for n, s in zip(own, stays, strict=True) if s]) for own in (self.shape, kept))
    )
    return _copies(
        self,
        (*size[:new], *kept),
        lambda at: [place if s else 0 for place, s in zip(at[new:], stays, strict=True)],
    )


@moves("repeat", repeats="sizes")
def _repeat(self: Value, repeats: Sizes) -> Movement:
    require((new := len(repeats) - self.rank) >= 0, "it cannot lose axes")
    not_negative(*repeats)
    shape = tuple([n * size for n, size in zip(repeats, (1,) * new + self.shape, strict=True)])
    return _copies(
        self, shape, lambda at: [i % size for i, size in zip(at[new:], self.shape, strict=True)]
    )


def _regrouped(x: Value, pieces: Sizes, order: Sequence[int], shape: Sizes) -> Movement:
    """The last axes of `x` viewed as `pieces`, permuted, and viewed as the last of `shape`."""
    outer = x.shape[: x.rank - 3]
    moved = permute(view(x, outer + pieces), (*range(len(outer)), *[len(outer) + a for a in order]))
    return Reshape(outer + shape, moved)


@moves("pixel_shuffle")
def _pixel_shuffle(self: Value, upscale_factor: Any) -> Movement:
    require(self.rank >= 3 and are_ordered(1, r := upscale_factor), "it takes images and a factor")
    channels, height, width = self.shape[-3:]
    c, left = divmod(channels, r * r)
    require(are_equal(left, 0), "the factor does not divide the channels")
    return _regrouped(self, (c, r, r, height, width), (0, 3, 1, 4, 2), (c, height * r, width * r))


@moves("pixel_unshuffle")
def _pixel_unshuffle(self: Value, downscale_factor: Any) -> Movement:
    require(
        self.rank >= 3 and are_ordered(1, r := downscale_factor), "it takes images and a factor"
    )
    c, (h, below), (w, beside) = self.shape[-3], *[divmod(size, r) for size in self.shape[-2:]]
    # For an empty tensor, torch's kernel and its fake one give different shapes.
    require(all(are_ordered(1, size) for size in self.shape), "it is empty")
    require(are_equal(below, 0) and are_equal(beside, 0), "the factor does not divide the image")
    return _regrouped(self, (c, h, r, w, r), (0, 2, 4, 1, 3), (c * r * r, h, w))


@moves("channel_shuffle")
def _channel_shuffle(self: Value, groups: Any) -> Movement:
    require(self.rank > 2 and are_ordered(1, groups), "it takes images and a count")
    each, left = divmod(self.shape[1], groups)
    require(are_equal(left, 0), "the count does not divide the channels")

    def source(at: Index) -> Index:
        place, group = divmod(at[1], groups)
        return put(at, 1, group * each + place)

    return _copies(self, self.shape, source)


@moves("index_select", index="indices")
def _index_select(self: Value, dim: Any, index: Value) -> Movement:
    require(index.rank < 2, "the index must be a vector")
    axis, count = counted(dim, self.rank), math.prod(index.shape)
    if not self.rank:
        require(are_equal(count, 1), "a number has one element")
        return Reshape((), self)
    require(count == 0 or are_ordered(1, self.shape[axis]), "there is nothing to pick")

    def source(at: Index, lookup: Lookup) -> Element:
        place = lookup(Element(index, at[axis : axis + index.rank]), 0, self.shape[axis])
        return Element(self, put(at, axis, place))

    return Copies(put(self.shape, axis, count), source)


@moves("embedding", indices="indices")
def _embedding(weight: Value, indices: Value, **_: Any) -> Movement:
    require(weight.rank == 2, "the weight must be a matrix")

    def source(at: Index, lookup: Lookup) -> Element:
        return Element(weight, (lookup(Element(indices, at[:-1]), 0, weight.shape[0]), at[-1]))

    return Copies((*indices.shape, weight.shape[1]), source)


@moves("index", indices="indices")
def _index(self: Value, indices: Sequence[Value | None]) -> Movement:
    taken = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(taken and len(indices) <= self.rank, "it takes an index for some of its axes")
    picked = broadcast([index.shape for index in taken.values()])
    kept = [axis for axis in range(self.rank) if axis not in taken]
    # The picked axes come first, unless the indices are neighbours.
    first = min(taken) if max(taken) - min(taken) == len(taken) - 1 else 0
    sizes: Sizes = self.shape

    def source(at: Index, lookup: Lookup) -> Element:
        own = at[first : first + len(picked)]
        places = dict(zip(kept, (*at[:first], *at[first + len(picked) :]), strict=True))
        for axis, index in taken.items():
            element = Element(index, index_within(index.shape, picked, own))
            place = lookup(element, -sizes[axis], sizes[axis])
            places[axis] = place % sizes[axis]
        return Element(self, [places[axis] for axis in range(self.rank)])

    rest = [sizes[axis] for axis in kept]
    return Copies((*rest[:first], *picked, *rest[first:]), source)


def broadcast(shapes: Sequence[Sizes]) -> Sizes:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple([common_size((), sizes) for sizes in columns][::-1])

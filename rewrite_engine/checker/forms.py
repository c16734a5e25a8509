"""What an op does with each axis of its tensors, and so in which layouts it is the same op."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from rewrite_engine.checker.tensors import (
    Malformed,
    Shape,
    Tensor,
    axes_of,
    rearranged,
    strided,
)

Labels = tuple[Hashable, ...]
"""One for each axis of a tensor, as in an einsum. `None` is an axis of size 1."""

LOST: Labels = ("lost",)
"""For a result that counts positions, and so means something else in any other layout."""


class Form:
    """An op with its parameters. A tensor whose labels are `None` has one layout.

    The op treats the positions of a label alike and each on its own, and broadcasts along it.
    Or the label is `mixed`: the op combines all positions of those labels, whatever their order.
    Or it is `ordered`: its positions stay as they are, and it has a tag, such as a pad's amounts.
    Ordered labels with equal tags may change places.
    """

    __slots__ = ("commutes", "key", "mixed", "operands", "ordered", "results")

    def __init__(
        self,
        name: object,
        operands: Sequence[Labels | None],
        results: Sequence[Labels | None] = (None,),
        mixed: Collection[Hashable] = (),
        ordered: Mapping[Hashable, object] | None = None,
        commutes: bool = False,
    ) -> None:
        """The last of `results` holds for any further ones. `commutes`: the first two operands."""
        self.operands, self.results, self.commutes = list(operands), results, commutes
        tags = {label: repr(tag) for label, tag in (ordered or {}).items()}
        self.mixed = list(mixed)
        self.ordered = dict(sorted(tags.items(), key=lambda pair: pair[1]))
        self.key = repr((name, [*self.ordered.values()], [own is None for own in operands]))

    def result(self, position: int) -> Labels | None:
        return self.results[min(position, len(self.results) - 1)]


class Shuffle(NamedTuple):
    """View an axis as `pieces`, and put those in this order."""

    pieces: Shape
    order: Sequence[int]

    def inverse(self) -> "Shuffle":
        back = sorted(range(len(self.order)), key=self.order.__getitem__)
        return Shuffle(tuple([self.pieces[i] for i in self.order]), back)


class Layout(NamedTuple):
    """A change to the tensors of a frame that leaves the op what it is."""

    free: Shuffle
    mixed: Shuffle
    axes: Sequence[int]

    def of(self, x: Tensor) -> Tensor:
        """A result that the mixed labels are summed out of has 1 in their place."""
        free, mixed = self.free, self.mixed if x.shape[1] != 1 else Shuffle((), ())
        pieces, start = (*free.pieces, *mixed.pieces, *x.shape[2:]), len(free.pieces)
        order = [*free.order, *[start + i for i in mixed.order]]
        order += [start + len(mixed.pieces) + i for i in self.axes]
        if order == sorted(order):
            return x
        return rearranged(x, pieces, order, (*x.shape[:2], *[x.shape[2 + i] for i in self.axes]))

    def inverse(self) -> "Layout":
        back = sorted(range(len(self.axes)), key=self.axes.__getitem__)
        return Layout(self.free.inverse(), self.mixed.inverse(), back)


class Frame:
    """One call, each tensor in the shape `[free positions, mixed positions, *ordered axes]`."""

    def __init__(self, form: Form, operands: Sequence[Tensor], swaps: bool = False) -> None:
        pairs = list(zip(operands, form.operands, strict=True))
        pairs[:2] = pairs[1::-1] if swaps else pairs[:2]
        self.form = form
        self.sizes: dict[Hashable, int] = {}
        for x, labels in pairs:
            for label, size in () if labels is None else zip(labels, x.shape, strict=True):
                if label not in form.ordered and self.sizes.get(label, 1) == 1:
                    self.sizes[label] = size
        # With the result's labels first, a call that has not moved has its result in order.
        named = dict.fromkeys([*(form.results[0] or ()), *self.sizes])
        self.free = [n for n in named if n in self.sizes and n not in form.mixed and n is not None]
        self.operands = [self.framed(x, own, True) for x, own in pairs if own is not None]
        self.fixed = [x for x, labels in pairs if labels is None]

    def framed(self, x: Tensor, labels: Labels, is_operand: bool = False) -> Tensor:
        x, axes = axes_of(x)
        own = dict(zip(labels, zip(x.shape, axes, strict=True), strict=True))
        own.pop(None, None)
        mixed = [label for label in self.form.mixed if is_operand or label in own]
        shape, digits, count = [1, 1], list[tuple[int, int]](), 1
        for group, members in enumerate((self.free, mixed, self.form.ordered)):
            for label in members:
                size, steps = own.pop(label, (1, ()))
                count *= size
                if group == 2:
                    shape.append(size)
                else:
                    shape[group] *= (wanted := self.sizes[label])
                    if size not in (1, wanted):
                        raise Malformed
                    steps = steps if size == wanted else ((wanted, 0),)
                digits += steps
        # Each axis has been taken once, but for those of size 1.
        if own or count != math.prod(x.shape):
            raise Malformed
        return strided(x, x.offset, digits, tuple(shape))

    def unframed(self, x: Tensor, labels: Labels) -> Tensor:
        """A result, from its framed shape."""
        sizes = {n: self.sizes[n] for n in (*self.free, *self.form.mixed) if n in labels}
        sizes |= {n: k for n, k in zip(self.form.ordered, x.shape[2:], strict=True) if n in labels}
        order = [[*sizes].index(label) for label in labels if label is not None]
        shape = tuple([1 if label is None else sizes[label] for label in labels])
        return rearranged(x, [*sizes.values()], order, shape)

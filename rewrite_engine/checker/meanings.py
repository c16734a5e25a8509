"""The forms of the kinds of op that any IR has, and the ops that join and gather."""

import string
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from rewrite_engine.checker.forms import LOST, Form, Labels
from rewrite_engine.checker.ledger import Ledger
from rewrite_engine.checker.tensors import (
    Joint,
    Malformed,
    Shape,
    Source,
    Tensor,
    copied,
    joint_of,
    reshaped,
    whole,
)

Shapes = Sequence[Shape | None]
"""Of an op's operands. `None` is one that has a single layout."""

MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)
"""What arguments that no kernel would take make a meaning raise."""
M = TypeVar("M")


class NoMeaning(Malformed):
    """The call may be right, but no form says what it does."""


def given_to(table: dict[str, Any], names: str) -> Callable[[M], M]:
    """Enters a meaning under each of the names."""

    def add(meaning: M) -> M:
        table.update(dict.fromkeys(names.split(), meaning))
        return meaning

    return add


def axis_of(axis: Any, rank: int) -> int:
    if type(axis) is not int or not -rank <= axis < rank:
        raise Malformed
    return axis % rank


def trailing(shape: Shape | None, labels: Labels) -> Labels | None:
    """The labels of a tensor that broadcasts against these."""
    if shape is not None and len(shape) > len(labels):
        raise Malformed
    return None if shape is None else labels[len(labels) - len(shape) :]


def counted(rank: int) -> Labels:
    return tuple(range(rank))


def pointwise(name: object, shapes: Shapes, commutes: bool = False) -> Form:
    labels = counted(max([len(shape) for shape in shapes if shape is not None]))
    return Form(name, [trailing(shape, labels) for shape in shapes], [labels], commutes=commutes)


def along(name: Hashable, shapes: Shapes, tags: Mapping[int, object], keeps: bool = True) -> Form:
    """An op that acts on the tagged axes. A tensor of a lower rank than the first lacks those."""
    first = shapes[0] or ()
    every, ordered = counted(len(first)), dict[Hashable, object](tags.items())
    rest = tuple([axis for axis in every if axis not in tags])
    labels = [
        shape if shape is None else rest if len(shape) < len(first) else every for shape in shapes
    ]
    for shape, own in zip(shapes, labels, strict=True):
        # Nothing broadcasts here, so positions along an axis of two sizes are not alike.
        sizes: Any = zip(own or (), shape or (), strict=True)
        ordered |= {a: "of two sizes" for a, n in sizes if a not in tags and n != first[a]}
    return Form(name, labels, [every if keeps else rest], ordered=ordered)


def reduction(name: Hashable, rank: int, axes: Sequence[int], keeps: bool) -> Form:
    mixed = sorted({axis_of(axis, rank) for axis in axes})
    result = [None if axis in mixed else axis for axis in range(rank) if keeps or axis not in mixed]
    return Form(name, [counted(rank)], [tuple(result)], mixed)


def per_channel(name: Hashable, shapes: Sequence[Shape], axis: int) -> Form:
    """A pointwise op whose other operands are lists along one axis of the first."""
    labels = counted(len(shapes[0]))
    lists = [trailing(shape, (axis_of(axis, len(labels)),)) for shape in shapes[1:]]
    return Form(name, [labels, *lists], [labels, None])


def normalisation(name: Hashable, shapes: Sequence[Shape], count: int) -> Form:
    """Over the last `count` axes. Further results are statistics."""
    labels = counted(len(shapes[0]))
    kept = len(labels) - count
    results = [labels, labels[:kept] + (None,) * count]
    return Form(name, [trailing(shape, labels) for shape in shapes], results, labels[kept:])


def product(
    name: Hashable, a: Shape, b: Shape, added: Sequence[Shape] = (), flips: str = ""
) -> Form:
    """As `numpy.matmul`. `flips` names the operands that come transposed."""
    batch = counted(max(len(a), len(b)) - 2)
    rows, columns = ("row",) * (len(a) > 1), ("column",) * (len(b) > 1)
    left = (*rows, "inner")[:: -1 if "a" in flips else 1]
    right = ("inner", *columns)[:: -1 if "b" in flips else 1]
    result = (*batch, *rows, *columns)
    labels = [trailing(a, batch + left), trailing(b, batch + right)]
    labels += [trailing(shape, result) for shape in added]
    return Form(name, labels, [result], ["inner"], commutes=True)


def einsum(equation: str, shapes: Sequence[Shape]) -> Form:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(c for c in sorted(string.ascii_letters) if left.count(c) == 1)

    def labels(text: str, count: int) -> Labels:
        before, dots, after = text.partition("...")
        return (*before, *range(-count * bool(dots), 0), *after)

    texts = zip(left.split(","), shapes, strict=True)
    operands = [labels(text, len(shape) - len(text) + 3) for text, shape in texts]
    every = dict.fromkeys(label for own in operands for label in own)
    result = labels(right, sum(type(label) is int for label in every))
    if any(len({*own}) < len(own) for own in operands):
        raise NoMeaning
    return Form("einsum", operands, [result], [label for label in every if label not in result])


def windowed(name: Hashable, rank: int, tags: Sequence[object]) -> Form:
    """A pool or a resize, with a tag for each of the last axes. A second result has positions."""
    ordered: dict[Hashable, object] = dict(enumerate(tags, rank - len(tags)))
    return Form(name, [counted(rank)], [counted(rank), LOST], ordered=ordered)


def convolution(
    name: Hashable,
    shapes: Sequence[Shape],
    tags: Sequence[object],
    groups: int,
    is_transposed: bool,
) -> Form:
    """`shapes` are those of a batch of images, of the weight, and perhaps of a bias."""
    (_, channels, *spatial), weight = shapes[:2]
    if not len(spatial) == len(tags) == len(weight) - 2:
        raise Malformed
    axes, ordered = counted(len(tags)), dict[Hashable, object](enumerate(tags))
    read, made, kernel = "in", "out", ("in", "out") if is_transposed else ("out", "in")
    if groups != 1 and weight[:2] == (channels, 1) == (groups, 1):
        read, kernel = made, (made, None)  # type: ignore[assignment]
    elif groups != 1:
        ordered |= {read: "grouped channels", made: "grouped filters"}
    labels = [("batch", read, *axes), (*kernel, *axes), (made,)][: len(shapes)]
    key = name, groups, is_transposed
    return Form(key, labels, [("batch", made, *axes)], [read] * (groups == 1), ordered)


def lookup(
    name: Hashable, rank: int, axes: Sequence[int], indices: Sequence[Shape], at: int
) -> Form:
    """`axes` are indexed by tensors that broadcast together. Their axes come in at `at`."""
    picked = tuple(range(-max(map(len, indices)), 0))
    rest = tuple([axis for axis in range(rank) if axis not in axes])
    labels = [counted(rank), *[trailing(shape, picked) for shape in indices]]
    ordered: dict[Hashable, object] = {axis: place for place, axis in enumerate(axes)}
    return Form(name, labels, [rest[:at] + picked + rest[at:]], ordered=ordered)


@lru_cache(maxsize=256)
def _joining(count: int, rank: int, axis: int, is_stack: bool) -> Form:
    """Parts of one size are stacked, which is the same call along whichever axis."""
    labels = counted(rank)
    if is_stack:
        result = (*labels[:axis], "part", *labels[axis:])
        return Form("stack", [labels] * count, [result], ordered={"part": ""})
    return Form("join", [labels] * count, [labels], ordered={axis: "joined"})


@lru_cache(maxsize=256)
def _gathering(rank: int, axis: int) -> Form:
    return lookup("gather", rank, [axis], [(1,)], axis)


def joined(ledger: Ledger, parts: Sequence[Tensor], axis: int, name: str) -> Tensor:
    first = parts[0].shape
    axis = axis_of(axis, len(first))
    before, after, kind = first[:axis], first[axis + 1 :], parts[0].source.kind
    if any(x.shape != (*before, *x.shape[axis : axis + 1], *after) for x in parts):
        raise Malformed
    shape = (*before, sum([x.shape[axis] for x in parts]), *after)
    if len(parts := [x for x in parts if 0 not in x.shape]) < 2:
        return parts[0] if parts else whole(Source(name, kind), shape)
    source, size = Source(name, kind, joint_of(parts, axis)), parts[0].shape[axis]
    is_stack = all(x.shape[axis] == size for x in parts)
    form = _joining(len(parts), len(shape), axis, is_stack)
    stack = (*before, len(parts), size, *after)
    return reshaped(_made_of(ledger, form, parts, source, stack if is_stack else shape), shape)


def gathered(ledger: Ledger, x: Tensor, axis: int, index: Tensor, picks: Any, name: str) -> Tensor:
    """`picks` are the contents of `index`, a list, if they are known."""
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    joint: Joint | None = None
    if (
        picks is not None
        and 0 not in shape
        and 0 <= picks.min() <= int(picks.max()) < x.shape[axis]
    ):
        joint = joint_of([x], axis, picks)
    source = Source(name, x.source.kind, joint)
    return _made_of(ledger, _gathering(len(shape), axis), [x, index], source, shape)


def _made_of(
    ledger: Ledger, form: Form, operands: Sequence[Tensor], source: Source, shape: Shape
) -> Tensor:
    found: Tensor = ledger.results(form, operands, lambda: [whole(source, shape)])[0]
    return found


def looked_through(x: Tensor, held: Tensor) -> Tensor:
    """`x`, with the elements of `held` in the places of those of its source."""
    if held.digits != whole(held.source, held.shape).digits:
        held = copied(held)
    return x._replace(source=held.source, offset=held.offset + x.offset)

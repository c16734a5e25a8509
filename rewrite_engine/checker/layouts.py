"""Whether one call is another in some layout, and if so, where its results are."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rewrite_engine.checker.forms import LOST, Form, Frame, Labels, Layout
from rewrite_engine.checker.guesses import guesses
from rewrite_engine.checker.pieces import same
from rewrite_engine.checker.tensors import (
    Malformed,
    Source,
    Tensor,
    axes_of,
    rearranged,
    whole,
)


class Made(NamedTuple):
    """A call and what it gave."""

    form: Form
    operands: Sequence[Tensor]
    results: Sequence[Any]


def renamed(old: Made, form: Form, operands: Sequence[Tensor]) -> list[Tensor] | None:
    """The results, if the call only has the old one's axes in other places. Most do."""
    before, after = _axes(old.form, old.operands), _axes(form, operands)
    if before[0] != after[0]:
        return None
    former = dict(zip(after[1], before[1], strict=True))

    def placed(y: Tensor, was: Labels, now: Labels) -> Tensor:
        places = [was.index(former[label]) if label in former else None for label in now]
        order = [axis for axis in places if axis is not None]
        order += [axis for axis in range(len(was)) if axis not in order]
        shape = tuple([1 if axis is None else y.shape[axis] for axis in places])
        return rearranged(y, y.shape, order, shape)

    return _results(old, form, placed)


def _axes(form: Form, operands: Sequence[Tensor]) -> tuple[Any, list[Hashable]]:
    """All that there is to a call but for the names of its labels; and those, in that order."""
    places: list[Any] = []
    steps: dict[Hashable, list[Any]] = {label: [] for label in form.ordered}
    for position, (x, labels) in enumerate(zip(operands, form.operands, strict=True)):
        if labels is None:
            places.append(x)
            continue
        x, axes = axes_of(x)
        places.append(x[:2])
        for label, size, digits in zip(labels, x.shape, axes, strict=True):
            if size != 1:
                steps.setdefault(label, []).append((size, position, digits))
    if None in steps:
        raise Malformed
    keys = {n: (form.ordered.get(n, ""), n in form.mixed, own) for n, own in steps.items()}
    names = sorted(keys, key=keys.__getitem__)
    return (places, [keys[label] for label in names]), names


def reshuffled(
    old: Made, form: Form, operands: Sequence[Tensor]
) -> tuple[list[Tensor] | None, bool]:
    """The results in any layout, and whether that needed no look at what a source is made of."""
    before = Frame(old.form, old.operands)
    for swaps in (False, True)[: 1 + form.commutes] if before.operands else ():
        after = Frame(form, operands, swaps)
        is_as_large = before.operands[0].shape[:2] == after.operands[0].shape[:2]
        for one, other in guesses(before, after) if is_as_large else ():
            expected = [*before.fixed, *map(one.of, before.operands)]
            found = [*after.fixed, *map(other.of, after.operands)]
            if all(map(same, expected, found)):
                placed = partial(_unshuffled, before, one, other.inverse(), after)
                return _results(old, form, placed), expected == found
    return None, False


def _unshuffled(
    before: Frame, there: Layout, back: Layout, after: Frame, y: Tensor, was: Labels, now: Labels
) -> Tensor:
    return after.unframed(back.of(there.of(before.framed(y, was))), now)


def _results(
    old: Made, form: Form, placed: Callable[[Tensor, Labels, Labels], Tensor]
) -> list[Tensor]:
    results = list(old.results)
    for i, y in enumerate(results):
        if (labels := form.result(i)) is LOST:
            results[i] = whole(Source(y.source.name, y.source.kind), y.shape)
        elif labels is not None:
            results[i] = placed(y, old.form.result(i) or (), labels)
    return results

"""What must hold of the sizes for a call of the input to run, and to give the recorded type."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator

from rewrite_engine.checker.cases import Equation
from rewrite_engine.checker.meanings import MISFITS

from .calls import Call, Computed, Operand
from .moves import VIEWS
from .plans import Plan

_KEEP_THE_COUNT = {*VIEWS.split(), "pixel_shuffle", "pixel_unshuffle"}
_JOINS = ("cat", "concat", "concatenate", "stack")


def equations_of(calls: Iterable[tuple[Call, Plan]]) -> list[Equation]:
    found: list[Equation] = []
    for call, plan in calls:
        with contextlib.suppress(*MISFITS):
            found += _of_call(call, plan.computed) if plan.move or plan.computed else ()
    return [(a, b) for a, b in found if all(type(size) is int for size in (*a, *b))]


def _of_call(call: Call, computed: Computed | None) -> Iterator[Equation]:
    if computed:
        yield from _of_labels(computed)
    if not isinstance(call.recorded, Operand) or not call.tensors:
        return
    name, made = call.name, call.recorded.shape
    pairs: list[tuple[int, int]] = []
    if name in _KEEP_THE_COUNT and "dtype" not in call.arguments:
        asked = call.get("size", call.get("shape", made))
        yield from [(call.shape, asked), (call.shape, made)]
        pairs += zip(asked, made, strict=True)
        if name == "unflatten":
            axis = call["dim"] % call.rank
            yield [call.shape[axis]], call["sizes"]
            pairs += zip(call["sizes"], made[axis:], strict=False)
    elif name in ("expand", "broadcast_to"):
        pairs += zip(call["size"], made, strict=True)
        pairs += [pair for pair in zip(call.shape[::-1], made[::-1], strict=False) if pair[0] != 1]
    elif name == "channel_shuffle":
        yield [call.shape[1]], [call["groups"], -1]
    elif name in _JOINS:
        axis = call["dim"] % len(made)
        others = made[:axis] + made[axis + 1 :]
        for shape in [shape for shape in call.shapes if 0 not in shape]:
            own = shape if name == "stack" else shape[:axis] + shape[axis + 1 :]
            pairs += zip(own, others, strict=False)
    elif "normalized_shape" in call.arguments:
        pairs += zip(call["normalized_shape"][::-1], call.shape[::-1], strict=False)
    yield from [([a], [b]) for a, b in pairs if a > 0]


def _of_labels(computed: Computed) -> Iterator[Equation]:
    """Axes of one label have one size, unless they are broadcast."""
    sizes: dict[Hashable, int] = {}
    for x, labels in zip(computed.operands, computed.form.operands, strict=True):
        for label, size in zip(labels or (), x.shape, strict=False):
            if size != 1 and label is not None and label not in computed.form.ordered:
                yield [sizes.setdefault(label, size)], [size]

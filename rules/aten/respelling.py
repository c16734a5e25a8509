"""The functions that the respellings of ATen's ops call, and their prices."""

from typing import Any

from rewrite_engine.extract.costs import CostModel
from rewrite_engine.ir.sizes import Shape, hint, product
from rewrite_engine.ir.terms import Term, Value
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.patterns import OpPattern
from rewrite_engine.language.registry import needs_context, register
from rewrite_engine.layouts.spelling import view

from ..core.rearrangements import widened

_LOWEST = {"float32": -3.4028234663852886e38, "float16": -65504.0}


@register
@needs_context
def can_fold(context: Context) -> bool:
    return context.dialect.can_fold


@register
@needs_context
def filled(context: Context, like: Value, shape: Shape, number: float) -> Term | None:
    """A constant of the dtype of `like`. Declines where it would be made anew at every run."""
    if not context.dialect.can_fold or not all(isinstance(size, int) for size in shape):
        return None
    options = {"dtype": like.dtype, "device": like.type.device}
    return context.dialect.build("full", (shape, number), options)


@register
def lowest(x: Value) -> float | None:
    """The least finite number."""
    return _LOWEST.get(x.dtype)


@register
def affine(x: Value, scale: Value | None, shift: Value | None) -> Any:
    scaled = x if scale is None else OpPattern("mul", x, scale)
    return scaled if shift is None else OpPattern("add", scaled, shift)


@register
def as_image(x: Value) -> Value:
    return x if x.rank == 4 else view(x, (*x.shape[:2], 1, product(x.shape[2:])))


@register
def stretches(x: Value, shape: Shape) -> Shape:
    """How many times an expand to this shape repeats each axis."""
    pairs = zip(widened(x.shape, len(shape)), shape, strict=True)
    return tuple([after if before == 1 else 1 for before, after in pairs])


@register
def first_index(part: Term) -> int | None:
    """Where a slice starts, counted from 0."""
    size, start = part.operands[0].shape[part["dim"]], part["start"]
    is_known = isinstance(size, int) and isinstance(start, int | None)
    return slice(start, None).indices(hint(size))[0] if is_known else None


@register
def pieces(x: Value, axis: int) -> int:
    """How many stretches of memory there are, each of all that lies from this axis on."""
    return hint(product(x.shape[:axis]))


@register
def broadcast_pieces(y: Term) -> int:
    """How often the inner loop of a broadcast starts: it ends where an operand's pattern does."""
    shapes = [widened(operand.shape, y.rank) for operand in y.operands]
    axes = [axis for axis in range(y.rank) if y.shape[axis] != 1]
    kinds = {axis: [shape[axis] == 1 for shape in shapes] for axis in axes}
    outer = [axis for axis in axes if kinds[axis] != kinds[axes[-1]]]
    return pieces(y, outer[-1] + 1) if outer else 1


@register
@needs_context
def is_taken(context: Context, y: Term) -> bool:
    """Whether the device takes the op, by the `on_device` and `refuse` lines."""
    return not CostModel(context, None).refusal(y.signature())


@register
def share_in(reduction: Term, count: int) -> float:
    """What each of so many elements is multiplied by."""
    return 1 / count if reduction.name == "mean" else 1.0

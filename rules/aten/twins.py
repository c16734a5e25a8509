"""The outputs of kernels.rules: the twin of an op that has a given layout."""

import itertools
import re
from typing import Any

from rewrite_engine.ir.sizes import Dim, Shape, hint, product
from rewrite_engine.ir.terms import Term, Value, is_symbolic
from rewrite_engine.language.evaluate import Context
from rewrite_engine.language.registry import needs_context, register
from rewrite_engine.layouts.index_maps import IndexMap, refine
from rewrite_engine.layouts.permutations import Permutation, permuted
from rewrite_engine.layouts.spelling import permute, view

from ..core.movement import moved
from ..core.moves import Conversion, Piece, restored
from ..core.rearrangements import rows, transposed

_IDLE = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
"""What a pool has along an axis that it leaves as it is."""


def _pieces(x: Value, m: IndexMap) -> tuple[list[Piece], Permutation]:
    """The pieces into which `m` cuts the axes of `x`, and their order. Empty if there are none."""
    if (refinement := refine(x.shape, m.atoms)) is None:
        return [], ()
    pieces = [Piece(a, refinement.pieces[i]) for a, own in enumerate(refinement.first) for i in own]
    return pieces, tuple([piece for atom in m.order for piece in refinement.second[atom]])


@register
def is_pixelwise(y: Term) -> bool:
    """Whether a convolution is dense, has a constant weight, and reads each pixel by itself."""
    x, w = y["input"], y["weight"]
    is_dense = y["groups"] == 1 and not y.arguments.get("transposed")
    is_single = x.rank == w.rank and set(w.shape[2:]) == {1} and x.shape[2:] == y.shape[2:]
    is_unpadded = not isinstance(y["padding"], tuple) or not any(y["padding"])
    return is_dense and is_single and is_unpadded and _has_plain_weights(y, x)


@register
def weighs_rows(y: Term) -> bool:
    """Whether a product is of rows with a constant matrix, and adds one bias to all if any."""
    x, w, bias = _factors(y)
    is_bias = bias is None or bias.shape in (w.shape[1:], (1, *w.shape[1:]))
    is_unscaled = y.arguments.get("alpha", 1) == y.arguments.get("beta", 1) == 1
    return w.rank == 2 and is_bias and is_unscaled and _has_plain_weights(y, x)


def _has_plain_weights(y: Term, x: Value) -> bool:
    weights = [w for w in y.operands if w is not x]
    is_stored = all(w.constant and not w.type.sealed and w.dtype == y.dtype for w in weights)
    return is_stored and y.op.is_plain and "float" in y.dtype and 0 not in (*x.shape, *y.shape)


def _factors(y: Term) -> tuple[Value, Value, Value | None]:
    if y.name == "linear":
        return y["input"], transposed(y["weight"]) or y["weight"], y["bias"]
    *bias, x, w = y.operands
    return x, w, bias[0] if bias else None


@register
@needs_context
def as_product(context: Context, y: Term) -> Value:
    """For a convolution of single pixels."""
    x, w, bias = y["input"], y["weight"], y["bias"]
    last = (0, *range(2, x.rank), 1)
    operands = rows(permute(x, last)), transposed(view(w, w.shape[:2]))
    name, biases = ("mm", ()) if bias is None else ("addmm", (bias,))
    pixels = view(context.dialect.build(name, (*biases, *operands), {}), permuted(y.shape, last))
    return permute(pixels, (0, x.rank - 1, *range(1, x.rank - 1)))


@register
@needs_context
def as_convolution(context: Context, y: Term, side: Value, m: IndexMap) -> Value | None:
    """A product, where `m` takes the last axis of its rows or of its result from the end."""
    (x, w, bias), (pieces, order) = _factors(y), _pieces(side, m)
    if [piece.axis for piece in pieces].count(side.rank - 1) != 1 or order[-1] == len(order) - 1:
        return None
    sizes, place = tuple([piece.size for piece in pieces[:-1]]), order.index(len(order) - 1)
    before, after = (product(permuted(sizes, own)) for own in (order[:place], order[place + 1 :]))
    reading, writing = (Conversion((*sizes, n), order, (before, n, 1, after)) for n in w.shape)
    kernel = view(permute(w, (1, 0)), (*w.shape[::-1], 1, 1))
    operands = reading.of(x), kernel, bias and view(bias, w.shape[1:])
    options = (1, 1), (0, 0), (1, 1), False, (0, 0), 1
    result = moved(context.dialect.build("convolution", (*operands, *options), {}))
    found: Value = restored(result, writing, y.shape)
    return found


@register
@needs_context
def pooled_in_place(context: Context, y: Term, f: Term, side: Value, m: IndexMap) -> Value | None:
    """`y`, by a pool in the layout that `m` gives `side`, with windows of 1 along other axes."""
    x, (pieces, order) = f.operands[0], _pieces(side, m)
    if y.type.items or not f.op.is_plain or context.description(f) is None:
        return None
    lists = _by_axis(f, y)
    pooled = [
        axis
        for axis in range(2, x.rank)
        if x.shape[axis] != y.shape[axis]
        or any(lists[n][axis] != _IDLE[n] for n in _IDLE & lists.keys())
    ]
    if not pooled or any([piece.axis for piece in pieces].count(axis) != 1 for axis in pooled):
        return None
    groups = itertools.groupby(permuted(pieces, order), lambda p: p.axis if p.axis in pooled else 0)
    runs = [Piece(axis, product([piece.size for piece in group])) for axis, group in groups]
    first, *runs = runs if not runs[0].axis else [Piece(0, 1), *runs]
    if [axis for axis, _ in runs if axis] != pooled and context.dialect.may_train:
        return None  # The gradient of a maximum's tie goes to the first of its elements.
    if len(runs) == len(pooled) or len(runs) > 3 or (len(runs) == 3 and not _fits_3d(x, lists)):
        return None

    def conversion(tensor: Value) -> Conversion:
        def sizes(own: list[Piece]) -> Shape:
            return tuple([tensor.shape[a] if a in pooled else size for a, size in own])

        return Conversion(sizes(pieces), order, (first.size, 1, *sizes(runs)))

    arguments = f.arguments | {"self": conversion(x).of(x)}
    for name, values in lists.items():
        arguments[name] = tuple([values[a] if a else _IDLE.get(name, size) for a, size in runs])
    if is_symbolic(tuple([arguments[name] for name in lists])):
        return None
    result = moved(context.dialect.build(re.sub(r"\d", str(len(runs)), f.name), (), arguments))
    if f.type.items:
        result = context.dialect.build("getitem", (result, 0), {})
    found: Value = restored(result, conversion(y), y.shape)
    return found


def _by_axis(f: Term, y: Value) -> dict[str, tuple[Any, ...]]:
    """A pool's lists, with an entry for each axis of its operand."""
    lists: dict[str, tuple[Dim, ...]] = (
        {"output_size": y.shape} if "output_size" in f.op.params else {}
    )
    for name in _IDLE.keys() & f.op.params.keys():
        values = f[name] if f[name] != () else f["kernel_size"]
        values = values if isinstance(values, tuple) else (values,)
        lists[name] = (_IDLE[name],) * 2 + values * ((y.rank - 2) // len(values))
    return lists


def _fits_3d(x: Value, lists: dict[str, tuple[Any, ...]]) -> bool:
    """Such kernels take no narrow floats, and no window larger than the image."""
    windows = zip(lists.get("kernel_size", ()), x.shape, strict=False)
    is_inside = all(n == 1 or (isinstance(size, int) and n <= hint(size)) for n, size in windows)
    return is_inside and x.dtype in ("float32", "float64")

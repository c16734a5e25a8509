"""The shapes that ONNX's own inference leaves open, since it cannot calculate with symbols."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rewrite_engine.ir.sizes import Dim, product

from .facts import Call, NotKnown
from .symbols import Symbols

Shapes = list[Sequence[Dim | None]]
"""One for each result."""
_Formula = Callable[[Call, Symbols], Shapes]

_ENDLESS = 2**31 - 1
"""Exporters write this, or more, for the end of an axis."""

FORMULAS: dict[str, _Formula] = {}
OVERRULING = {"Reshape", "Resize", "ConvTranspose", "AveragePool", "MaxPool", "LpPool"}
"""For these, a size that ONNX does infer may not be the one that a runtime gives."""


def _formula(*ops: str) -> Callable[[_Formula], _Formula]:
    def add(function: _Formula) -> _Formula:
        FORMULAS.update(dict.fromkeys(ops, function))
        return function

    return add


def _broadcast(shapes: Sequence[Sequence[Any]], symbols: Symbols) -> list[Dim | None]:
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes], strict=True)
    return [symbols.broadcast(c) if all(map(symbols.is_size, c)) else None for c in columns]


def _integers(items: Any) -> list[int]:
    if not all(isinstance(item, int) for item in items):
        raise NotKnown
    return list(items)


@_formula("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where")
@_formula("And", "Or", "Xor", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
@_formula("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
def _pointwise(call: Call, symbols: Symbols) -> Shapes:
    return [_broadcast([call.shape(i) for i in range(len(call.inputs))], symbols)]


@_formula("MatMul", "MatMulInteger")
def _product(call: Call, symbols: Symbols) -> Shapes:
    a, b = call.shape(0), call.shape(1)
    return [[*_broadcast([a[:-2], b[:-2]], symbols), *a[-2:-1], *(b[-1:] if b[1:] else ())]]


@_formula("Expand")
def _expand(call: Call, symbols: Symbols) -> Shapes:
    return [_broadcast([call.shape(0), call.listed(1)], symbols)]


@_formula("ConstantOfShape")
def _filled(call: Call, symbols: Symbols) -> Shapes:
    return [call.listed(0)]


@_formula("Reshape")
def _reshape(call: Call, symbols: Symbols) -> Shapes:
    target = call.listed(1)
    if 0 in target and not call.get("allowzero"):
        target = [call.shape(0)[axis] if n == 0 else n for axis, n in enumerate(target)]
    dims = [n if symbols.is_size(n) else None for n in target]
    if -1 in target and dims.count(None) == 1 and call.fact(0).shape is not None:
        rest = product([n for n in dims if n is not None])
        dims[dims.index(None)] = symbols.divide(product(call.shape(0)), rest)
    return [dims]


@_formula("Flatten")
def _flatten(call: Call, symbols: Symbols) -> Shapes:
    shape, axis = call.shape(0), call.get("axis", 1)
    return [[product(shape[:axis]), product(shape[axis:])]]


@_formula("Concat")
def _concat(call: Call, symbols: Symbols) -> Shapes:
    columns = list(zip(*[call.shape(i) for i in range(len(call.inputs))], strict=True))
    dims: list[Dim | None] = [column[0] for column in columns]
    dims[call.get("axis")] = symbols.add(*columns[call.get("axis")])
    return [dims]


@_formula("Split")
def _split(call: Call, symbols: Symbols) -> Shapes:
    shape, axis = call.shape(0), call.get("axis", 0) % len(call.shape(0))
    if (sizes := call.listed(1, "split")) is None:
        is_ragged = "num_outputs" in call.attributes
        each = _rounded_up(shape[axis], call.results, symbols, is_ragged)
        last = symbols.subtract(shape[axis], each * (call.results - 1)) if is_ragged else each
        sizes = [each] * (call.results - 1) + [last]
    return [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes]


def _rounded_up(dim: Dim, step: int, symbols: Symbols, is_needed: bool = True) -> Dim:
    """The quotient."""
    is_exact = not (dim if isinstance(dim, int) else dim.coefficient) % step
    return symbols.divide(symbols.add(dim, step - 1) if is_needed and not is_exact else dim, step)


@_formula("Slice")
def _slice(call: Call, symbols: Symbols) -> Shapes:
    dims = list(call.shape(0))
    (count,) = _integers(call.shape(1))
    starts, ends = (call.fact(position).items or [None] * count for position in (1, 2))
    axes = _integers(call.listed(3, default=range(count)))
    steps = call.listed(4, default=[1] * count)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        dims[axis] = _length(dims[axis], start, end, step, symbols)
    return [dims]


def _length(size: Dim, start: Any, end: Any, step: Any, symbols: Symbols) -> Dim | None:
    if step == -1 and start == -1 and isinstance(end, int) and end <= -_ENDLESS:
        return size
    first, last = _position(start, size, symbols), _position(end, size, symbols)
    if first is None or last is None or not isinstance(step, int) or step < 1:
        return None
    return _rounded_up(symbols.greatest(symbols.subtract(last, first), 0), step, symbols)


def _position(index: Any, size: Dim, symbols: Symbols) -> Dim | None:
    if isinstance(index, int) and index >= _ENDLESS:
        return size
    if isinstance(index, int) and index < 0:
        return symbols.greatest(symbols.add(size, index), 0)
    return symbols.least(index, size) if symbols.is_size(index) else None


@_formula("Pad")
def _pad(call: Call, symbols: Symbols) -> Shapes:
    dims, pads = list(call.shape(0)), call.listed(1, "pads")
    axes = _integers(call.listed(3, default=range(len(dims))))
    for axis, *amounts in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = None if None in amounts else symbols.add(dims[axis], *amounts)
    return [dims]


@_formula("Tile")
def _tile(call: Call, symbols: Symbols) -> Shapes:
    pairs = zip(call.shape(0), call.listed(1), strict=True)
    return [[None if times is None else size * times for size, times in pairs]]


@_formula("Range")
def _range(call: Call, symbols: Symbols) -> Shapes:
    (start,), (limit,), (step,) = (call.listed(i) for i in range(3))
    if None in (start, limit) or type(step) is not int or step < 1:
        raise NotKnown
    return [[_rounded_up(symbols.greatest(symbols.subtract(limit, start), 0), step, symbols)]]


@_formula("Resize")
def _resize(call: Call, symbols: Symbols) -> Shapes:
    dims = list(call.shape(0))
    axes = call.get("axes", range(len(dims)))
    is_plain = call.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    is_plain &= call.get("coordinate_transformation_mode") != "tf_crop_and_resize"
    sizes = call.listed(3)
    for position, axis in enumerate(axes):
        if not is_plain:
            dims[axis] = None
        elif sizes:
            dims[axis] = sizes[position]
        else:
            dims[axis] = _scaled(dims[axis], call.listed(2 if call.opset > 10 else 1)[position])
    return [dims]


def _scaled(size: Dim, scale: float) -> Dim | None:
    if not isinstance(size, int):
        return size * int(scale) if scale == int(scale) else None
    # Runtimes differ in the precision of this product.
    return int(size * scale) if int(size * scale) == int(np.float32(size * scale)) else None


@_formula("DepthToSpace", "SpaceToDepth")
def _blocks(call: Call, symbols: Symbols) -> Shapes:
    (n, c, h, w), b = call.shape(0), call.get("blocksize")
    if call.op == "DepthToSpace":
        return [[n, symbols.divide(c, b * b), h * b, w * b]]
    return [[n, c * b * b, symbols.divide(h, b), symbols.divide(w, b)]]


@_formula("Conv", "ConvInteger", "AveragePool", "MaxPool", "LpPool")
def _windows(call: Call, symbols: Symbols) -> Shapes:
    batch, channels, *sizes = call.shape(0)
    count, padding = len(sizes), call.get("auto_pad", "NOTSET")
    kernel = _integers(call.get("kernel_shape") or call.shape(1)[2:])
    pads = call.get("pads", [0] * 2 * count)
    dims: list[Dim | None] = [batch, call.shape(1)[0] if call.has(1) else channels]
    strides, dilations = call.get("strides", [1] * count), call.get("dilations", [1] * count)
    for axis, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        before, after = (pads[axis], pads[axis + count]) if padding == "NOTSET" else (0, 0)
        room = symbols.add(size, before + after - (kernel[axis] - 1) * dilation - 1)
        if padding.startswith("SAME"):
            dims.append(_rounded_up(size, stride, symbols) if dilation == 1 else None)
        elif isinstance(room, int) and room < 0:
            dims.append(None)
        elif not call.get("ceil_mode"):
            dims.append(symbols.divide(symbols.add(room, stride), stride))
        else:
            # Opsets and runtimes differ on a last window that starts in the padding.
            steps = _rounded_up(room, stride, symbols)
            if isinstance(steps, int) and padding == "NOTSET" and steps * stride < size + before:
                dims.append(steps + 1)
            else:
                dims.append(None)
    return [dims] * call.results


@_formula("ConvTranspose")
def _spread(call: Call, symbols: Symbols) -> Shapes:
    if call.get("output_shape"):
        raise NotKnown
    (batch, _, *sizes), (_, channels, *kernel) = call.shape(0), call.shape(1)
    count, padding = len(sizes), call.get("auto_pad", "NOTSET")
    pads = call.get("pads", [0] * 2 * count) if padding == "NOTSET" else [0] * 2 * count
    steps = call.get("strides", [1] * count), call.get("dilations", [1] * count)
    rows = zip(
        sizes, _integers(kernel), *steps, call.get("output_padding", [0] * count), strict=True
    )
    dims: list[Dim | None] = [batch, channels * call.get("group", 1)]
    for axis, (size, width, stride, dilation, extra) in enumerate(rows):
        beyond = (width - 1) * dilation + 1 + extra - stride
        if padding.startswith("SAME"):
            dims.append(size * stride if beyond >= 0 and not extra else None)
        else:
            dims.append(symbols.add(size * stride, beyond - pads[axis] - pads[axis + count]))
    return [dims]
